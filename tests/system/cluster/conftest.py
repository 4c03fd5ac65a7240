import asyncio
from contextlib import closing

import pytest

from spacebox.store.connect import open_database
from tests.support.cluster.services import Postgres
from tests.support.cluster.stage import staged


@pytest.fixture(scope="session")
def shared_postgres(tmp_path_factory):
    """For tests that each make a database of their own, and leave the server running."""
    with closing(Postgres(tmp_path_factory.mktemp("postgres"))) as service:
        yield service.start()


@pytest.fixture
def play(shared_postgres, tmp_path):
    def run(scene, **settings):
        async def main():
            async with staged(database, tmp_path, **settings) as stage:
                await scene(stage)

        with open_database(shared_postgres.new_database()) as database:
            asyncio.run(main())

    return run
