import asyncio

import pytest
from structlog.testing import capture_logs

from spacebox.model.errors import UnavailableError
from spacebox.util.tasks import periodic, with_timeout


def test_periodic_logs_outages_and_ends_at_a_bug():
    errors = iter([UnavailableError("no database"), OSError("no space"), KeyError("a bug")])

    async def job():
        raise next(errors)

    with capture_logs() as logs, pytest.raises(KeyError):
        asyncio.run(periodic(0, job, warning="could not do it"))
    assert [(each["event"], each["why"]) for each in logs] == [
        ("could not do it", "no database"),
        ("could not do it", "no space"),
    ]


def test_periodic_without_a_warning_ends_at_the_first_error():
    async def job():
        raise UnavailableError("no database")

    with pytest.raises(UnavailableError):
        asyncio.run(with_timeout(periodic(3600, job, first=0), 5))
