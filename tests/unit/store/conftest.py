from contextlib import closing

import pytest

from tests.support.cluster.services import Postgres


@pytest.fixture(scope="module")
def postgres(tmp_path_factory):
    with closing(Postgres(tmp_path_factory.mktemp("postgres"))) as service:
        yield service.start()


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    if request.param == "sqlite":
        return tmp_path / "db"
    return request.getfixturevalue("postgres").new_database()
