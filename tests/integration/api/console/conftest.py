import pytest
from playwright.sync_api import sync_playwright

from tests.integration.api.console.helpers import sign_in, watched
from tests.support.home import installed

_LOOPBACK_ALONE = [
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    "--host-resolver-rules=MAP localhost 127.0.0.1, MAP *.localhost 127.0.0.1, "
    "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def chromium():
    """Not for the whole session: while Playwright runs, no other event loop can."""
    program = installed("chromium", "chromium")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=_LOOPBACK_ALONE) as running,
    ):
        yield running


@pytest.fixture
def tab(chromium, server):
    with watched(chromium, server.url) as page:
        yield page


@pytest.fixture
def page(tab, server):
    """Signed in as the operator."""
    return sign_in(tab, server.token)
