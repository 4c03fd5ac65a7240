import secrets

import pytest

from tests.integration.api.tenants import ADMIN
from tests.integration.server.reading import Metrics, metrics, scrape
from tests.support.home import eventually


def test_only_the_operator_may_read_them_unless_there_is_a_token(server, api, tenant):
    ordinary = api.post(f"{ADMIN}/keys", json={}).json()["secret"]
    offers = (None, "None", ordinary, tenant.key, server.token)
    assert [scrape(server.url, each).status_code for each in offers] == [401, 401, 403, 403, 200]


@pytest.mark.in_memory
def test_operations_and_capacity_are_measured(server):
    before = metrics(server)
    box = server.create(memory_mib=512)
    box.run("true")
    during = metrics(server)
    box.stop()
    after = metrics(server)

    def rise(later, name, **labels):
        return later(name, **labels) - before(name, **labels)

    created = {"action": "create", "boot_mode": "snapshot", "outcome": "succeeded"}
    assert rise(during, "operation_seconds_count", **created) == 1
    assert rise(during, "operation_seconds_sum", **created) > 0
    assert rise(after, "operation_seconds_count", action="stop", boot_mode="none") == 1
    commands = {"method": "POST", "route": "/v1/sandboxes/{sandbox_id}/commands"}
    assert rise(during, "http_request_seconds_count", **commands) == 1
    assert rise(during, "http_requests_total", **commands, status="2xx") == 1
    assert rise(during, "capacity_sandboxes", kind="used") == 1
    assert rise(during, "capacity_memory_bytes", kind="used") >= 512 * 2**20
    assert rise(after, "capacity_memory_bytes", kind="used") == 0
    assert rise(after, "sandboxes", state="stopped") == 1


def test_no_request_makes_a_series_of_its_own(server, api):
    def ask():
        word = f"word{secrets.token_hex(8)}"
        for path in (f"/{word}", f"/v1/templates/{word}", f"/sandboxes/{word}", f"/v1/{word}"):
            api.get(path, params={word: word}, headers={"x-request-id": word})
            api.get(path, headers={"authorization": word})
        api.request(secrets.choice(["PURGE", "REPORT", "MERGE", "SEARCH"]), "/v1/sandboxes")
        api.get("/", headers={"host": f"80-sbx-{secrets.token_hex(18)}.localhost"})
        found = metrics(server)
        assert word not in found.text
        return {(each.name, *each.labels.items()) for each in found.samples}

    metrics(server)
    assert ask() == ask() == ask()


@pytest.mark.slow
def test_a_scraper_s_token_sees_pools_and_boot_modes_and_opens_nothing_else(make_home):
    token = secrets.token_hex(16)
    home = make_home(metrics_token=token, warm_pool_size=1).start()
    assert home.http(token).get("/v1/sandboxes").status_code == 401
    assert scrape(home.url, token[:-1]).status_code == 401
    eventually(lambda: Metrics(home.url, token)("warm_pool_vms", kind="ready"), 240)
    box = home.create()
    home.create(memory_mib=256).delete()
    box.stop()
    box.wake()
    found = Metrics(home.url, token)
    results = [found("warm_pool_requests_total", result=r) for r in ("hit", "miss", "no_pool")]
    assert results == [1, 0, 1]
    assert found("operation_seconds_count", boot_mode="cold") == 1
    assert token not in home.log
