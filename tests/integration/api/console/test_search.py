"""Filters on the list of sandboxes, in SQL on both databases and over HTTP."""

import asyncio
from contextlib import closing
from dataclasses import replace

import pytest

from spacebox.model.accounts import OrganizationLimits
from spacebox.model.records import SandboxFilter
from spacebox.model.sandbox.lifecycle import State
from spacebox.store.connect import open_database
from spacebox.store.queries import accounts, sandboxes
from tests.integration.api.console.helpers import without_a_vm
from tests.support.cluster.services import Postgres
from tests.support.cluster.simulated import new_sandbox

ROWS = {
    "Web_1": (State.RUNNING, {"team": "search", "run": 7, "ci": True}),
    "web 100%": (State.PAUSED, {"team": "Search-2", "run": "7", "ci": 1}),
    None: (State.FAILED, {'a."b"': "é=\\", "ci": False}),
}
FOUND = {
    SandboxFilter(): set(ROWS),
    SandboxFilter(states=(State.PAUSED, State.FAILED)): {"web 100%", None},
    SandboxFilter(text="WEB"): {"Web_1", "web 100%"},
    SandboxFilter(text="b_1"): {"Web_1"},
    SandboxFilter(text="%"): {"web 100%"},
    SandboxFilter(text="search-"): {"web 100%"},
    SandboxFilter(text="\\"): {None},
    SandboxFilter(text="seed"): set(ROWS),
    SandboxFilter(text="sbx_"): set(ROWS),
    SandboxFilter(text="team"): set(),
    SandboxFilter(metadata=(("team", "search"),)): {"Web_1"},
    SandboxFilter(metadata=(("run", "7"),)): {"Web_1", "web 100%"},
    SandboxFilter(metadata=(("run", "7"), ("ci", "true"))): {"Web_1"},
    SandboxFilter(metadata=(("ci", "1"),)): {"web 100%"},
    SandboxFilter(metadata=(("team", "7"),)): set(),
    SandboxFilter(metadata=(('a."b"', "é=\\"),)): {None},
    SandboxFilter((State.RUNNING,), "100"): set(),
}


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def location(request, tmp_path):
    if request.param == "sqlite":
        yield tmp_path / "db"
        return
    with closing(Postgres(tmp_path / "postgres")) as service:
        yield service.start().new_database()


def test_a_search_finds_the_same_on_either_database(location):
    def search_all(tx):
        for organization in ("theirs", "ours"):
            owner = accounts.add_organization(tx, organization, OrganizationLimits()).id
            for number, (name, (state, metadata)) in enumerate(ROWS.items()):
                new = replace(new_sandbox(owner), id=f"sbx_{organization}{number}")
                sandboxes.insert(tx, replace(new, name=name, state=state, metadata=metadata))
        return {s: sandboxes.page(tx, owner, None, 9, ascending=False, search=s) for s in FOUND}

    with open_database(location) as database:
        for search, found in asyncio.run(database.write(search_all)).items():
            assert ({each.name for each in found}, len(found)) == (
                FOUND[search],
                len(FOUND[search]),
            )


def test_filters_and_pages_go_together(api):
    made = [without_a_vm(api, metadata={"odd": bool(n % 2), "sum": "a=b"}) for n in range(6)]
    query = {"state": ["failed", "paused"], "metadata": ["odd=true", "sum=a=b"], "limit": 2}
    first = api.get("/v1/sandboxes", params=query).json()
    rest = api.get("/v1/sandboxes", params=query | {"cursor": first["next_cursor"]}).json()
    assert [each["id"] for each in first["data"] + rest["data"]] == made[::-2]
    assert rest["next_cursor"] is None
    for bad in ({"state": "asleep"}, {"metadata": "odd"}, {"search": "\0"}, {"metadata": "a=\0"}):
        assert api.get("/v1/sandboxes", params=bad).status_code == 400
