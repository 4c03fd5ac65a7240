import pytest

from tests.console.helpers import sign_in, watched
from tests.sessions.helpers import browser


@pytest.fixture(scope="module")
def chromium():
    """Not for the whole session: while Playwright runs, no other event loop can."""
    with browser() as running:
        yield running


@pytest.fixture
def tab(chromium, server):
    with watched(chromium, server.url) as page:
        yield page


@pytest.fixture
def page(tab, server):
    """Signed in as the operator."""
    return sign_in(tab, server.token)
