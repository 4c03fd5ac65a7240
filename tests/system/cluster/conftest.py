from contextlib import closing

import pytest

from tests.support.cluster.services import Postgres


@pytest.fixture(scope="session")
def shared_postgres(tmp_path_factory):
    """For tests that each make a database of their own, and leave the server running."""
    with closing(Postgres(tmp_path_factory.mktemp("postgres"))) as service:
        yield service.start()
