"""Organizations: who manages what, quotas, and rate limits."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from spacebox import QuotaExceededError, RateLimitedError, Sandbox
from spacebox.client.transport.api import Backoff
from spacebox.control.accounts import quotas
from spacebox.control.accounts.organizations import Organizations
from spacebox.control.accounts.rate_limits import RateLimiter
from spacebox.model.accounts import OrganizationLimits
from spacebox.model.records import Snapshot
from spacebox.model.sandbox.spec import MIB, SandboxConfig, Shape
from spacebox.store.connect import open_database
from spacebox.store.queries import snapshots
from tests.integration.api.tenants import ADMIN, Tenant, unique
from tests.support.home import WAIT, detail, eventually

KEYS, ORGANIZATIONS = f"{ADMIN}/keys", f"{ADMIN}/organizations"


@pytest.fixture
def tenant(server):
    with closing(Tenant(server)) as made:
        yield made


def test_an_admin_manages_keys_and_an_ordinary_key_works(server, tenant):
    made = tenant.call("POST", KEYS, {"name": "ci"})
    assert (made["organization"], made["admin"]) == (tenant.organization, False)
    listed = tenant.api.get(KEYS)
    assert [key["admin"] for key in listed.json()["data"]] == [True, False]
    assert made["secret"] not in listed.text
    with server.http(made["secret"]) as ordinary:
        assert ordinary.get("/v1/organization").json()["name"] == tenant.organization
        assert ordinary.post(f"{ADMIN}/templates", json={"name": "own"}).status_code == 201
        assert ordinary.post(KEYS, json={"admin": True}).status_code == 403
        tenant.call("DELETE", f"{KEYS}/{made['id']}")
        assert [ordinary.get(path).status_code for path in ("/v1/sandboxes", "/sandboxes")] == [
            401
        ] * 2
    assert tenant.call("GET", KEYS)["data"][1]["revoked_at"]


def test_only_an_admin_of_default_is_the_operator(server, api):
    for admin, status in ((False, 403), (True, 200)):
        with server.http(api.post(KEYS, json={"admin": admin}).json()["secret"]) as client:
            assert client.get(ORGANIZATIONS).status_code == status
            assert client.get(f"{ADMIN}/warm-pools").status_code == status


def test_limits_change_one_by_one_and_bad_ones_are_refused(api, tenant):
    tenant.limit(vcpu=4, sandboxes=2, requests_per_second=100, burst=200)
    limits = tenant.limit(sandboxes=None, requests_per_second=None)["limits"]
    assert (
        limits
        == vars(OrganizationLimits(vcpu=4))
        == tenant.call("GET", "/v1/organization")["limits"]
    )
    for field, value, status in (
        *(("vcpu", -1, 400), ("vcpu", 10**30, 400), ("vcpu", 1.5, 422), ("vcpus", 1, 422)),
        *(("requests_per_second", 0, 400), ("burst", 5, 400)),
    ):
        response = api.patch(f"{tenant.url}/limits", json={field: value})
        assert (response.status_code, detail(response, "field")) == (status, field)
    assert api.post(ORGANIZATIONS, json={"name": tenant.organization}).status_code == 409
    assert api.post(ORGANIZATIONS, json={"name": "a\0"}).status_code == 400
    assert api.post(f"{ORGANIZATIONS}/absent/keys", json={}).status_code == 404


@pytest.mark.slow
def test_the_commands_work_on_the_database(server):
    name = unique("org")
    server.cli("orgs", "create", name, "--sandboxes", "3", "--vcpu", "2")
    server.cli("orgs", "set", name, "--vcpu", "none", "--requests-per-second", "99.5")
    refused = server.cli("orgs", "set", name, "--requests-per-second", "nan", check=False)
    assert b"requests_per_second must be" in refused.stderr
    rows = [row.split() for row in server.cli("orgs", "ls").stdout.decode().splitlines()]
    assert [name, "0/3", "0", "0", "0", "99.5", "-"] in rows
    key = server.cli("keys", "create", "--admin", "--org", name).stdout.decode().strip()
    [listed] = json.loads(server.cli("keys", "ls", "--org", name, "--json").stdout)
    with server.http(key) as client:
        assert client.get(KEYS).json()["data"][0]["id"] == listed["id"]


@pytest.mark.in_memory
def test_each_quota_refuses_by_name_on_both_apis(server, tenant):
    for quota in ("sandboxes", "vcpu", "memory_mib", "storage_mib"):
        tenant.limit(**{quota: 0})
        with pytest.raises(QuotaExceededError, match=quota) as refusal:
            Sandbox.create(url=server.url, token=tenant.key)
        assert refusal.value.details == {"quota": quota, "used": "0", "limit": "0"}
        theirs = tenant.api.post("/sandboxes", json={"templateID": "seed"})
        assert (theirs.status_code, theirs.headers["should-retry"]) == (429, "false")
        assert "retry-after" not in theirs.headers
        tenant.limit(**{quota: None})
    assert not any(tenant.call("GET", "/v1/organization")["usage"].values())


@pytest.mark.in_memory
def test_a_quota_holds_for_racing_creates_and_forks_wakes_and_snapshots(tenant):
    def post(path):
        return tenant.api.post(f"/v1/sandboxes{path}", json={}, headers=WAIT)

    tenant.limit(vcpu=1)
    with ThreadPoolExecutor(6) as pool:
        replies = sorted(pool.map(post, [""] * 6), key=lambda reply: reply.status_code)
    assert [reply.status_code for reply in replies] == [202] + [429] * 5
    first = f"/{replies[0].json()['sandbox_id']}"
    assert detail(post(f"{first}:fork"), "quota") == "vcpu"
    assert post(f"{first}:wake").status_code == 202  # It is counted already.
    post(f"{first}:suspend")
    second = f"/{post('').json()['sandbox_id']}"
    assert "quota `vcpu` is 1" in post(f"{first}:wake").text
    usage = tenant.call("GET", "/v1/organization")["usage"]
    assert (usage["sandboxes"], usage["vcpu"]) == (2, 1)
    tenant.limit(storage_mib=usage["storage_mib"])
    assert detail(post(f"{second}:checkpoint"), "quota") == "storage_mib"
    tenant.call("DELETE", f"/v1/sandboxes{second}")
    assert post(f"{first}:wake").json()["sandbox"]["state"] == "running"


def test_storage_counts_only_the_snapshots_that_are_kept(tmp_path):
    def config(disk_mib):
        return SandboxConfig(template="seed", shape=Shape(1, 1, disk_mib))

    async def check(database):
        owner = await Organizations(database=database).create("own", {"storage_mib": 4})
        for kind, state in (("manual", "ready"), ("rest", "ready"), ("manual", "deleting")):
            row = (unique("snap"), owner.id, "sbx", kind, None, "seed", None, Shape(1, 1, 1), 0)
            await database.write(snapshots.insert, Snapshot(*row, state, size_bytes=2 * MIB + 1))
        await database.write(quotas.check_storage, owner.id)
        await database.write(quotas.check_sandbox, owner.id, config(disk_mib=1))
        with pytest.raises(QuotaExceededError, match="is 4, of which 3 is in use"):
            await database.write(quotas.check_sandbox, owner.id, config(disk_mib=2))

    with open_database(tmp_path / "db") as database:
        asyncio.run(check(database))


def test_a_bucket_refills_up_to_its_burst():
    now, limits = 0, OrganizationLimits(requests_per_second=0.25, burst=2)
    rates = RateLimiter(None, lambda: now)

    def waits(count):
        for _ in range(count):
            try:
                yield rates.count("own", limits)
            except RateLimitedError as error:
                yield error.retry_after

    assert list(waits(4)) == [None, None, 4, 4]
    now = 3.5
    assert list(waits(1)) == [1]
    now = 1000
    assert list(waits(3)) == [None, None, 4]


@pytest.mark.in_memory
def test_one_rate_limit_covers_both_apis_and_tokens(api, tenant):
    session, spare = tenant.process, tenant.key_id
    guest = {"e2b-sandbox-id": tenant.sandbox_id, "x-access-token": tenant.sandbox_token}
    bearer = {"authorization": f"Bearer {session['attach']['token']}"}
    tenant.limit(requests_per_second=0.01, burst=2)
    assert [tenant.api.get(path).status_code for path in ("/v1/sandboxes", "/sandboxes")] == [
        200
    ] * 2
    for path, headers in (
        *(("/v1/sandboxes", {}), ("/sandboxes", {}), ("/health", guest)),
        (f"/v1/sessions/{session['id']}/events", bearer),
    ):
        with tenant.api.stream("GET", path, headers=headers) as refused:
            assert refused.status_code == 429, path
            assert 50 < int(refused.headers["retry-after"]) <= 100
    assert api.get("/v1/sandboxes").status_code == 200
    with tenant.api.stream("GET", f"/v1/sandboxes/{tenant.sandbox_id}/hold") as hold:
        assert hold.status_code == 200
    tenant.call("DELETE", f"{KEYS}/{spare}")
    tenant.limit(requests_per_second=None)
    eventually(lambda: tenant.api.get("/health", headers=guest).status_code == 204)


@pytest.mark.in_memory
def test_the_sdk_waits_as_long_as_it_is_told(server, tenant, monkeypatch):
    box = Sandbox.connect(tenant.sandbox_id, url=server.url, token=tenant.key)
    path, refusals, after = tenant.written, [], Backoff.after
    monkeypatch.setattr(Backoff, "after", lambda self, e: refusals.append(e) or after(self, e))
    tenant.limit(requests_per_second=0.5)
    started = time.monotonic()
    # A stream is not tried again after any other error.
    assert [b"".join(box.files.stream(path)) for _ in range(2)] == [b"hi"] * 2
    assert len(refusals) <= 1
    assert time.monotonic() - started >= 2
    tenant.limit(requests_per_second=0.01)
    monkeypatch.setattr("spacebox.client.transport.api.RETRY_SECONDS", 0.5)
    with pytest.raises(RateLimitedError) as refusal:  # Too long to wait for.
        [box.files.stat(path) for _ in range(2)]
    assert refusal.value.retry_after >= 1
