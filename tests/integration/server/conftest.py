from contextlib import closing

import pytest

from tests.integration.api.tenants import Tenant


@pytest.fixture
def tenant(server):
    with closing(Tenant(server)) as made:
        yield made
