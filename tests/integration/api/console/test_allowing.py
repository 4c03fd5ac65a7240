"""The button that allows a denied host."""

import pytest
from playwright.sync_api import expect

from tests.integration.api.console.helpers import confirm, go, press, rows

pytestmark = pytest.mark.in_memory


def test_a_change_that_is_made_between_its_read_and_its_write_is_kept(page, fresh):
    denial = {"verdict": "denied", "protocol": "http", "port": 80, "reason": "not_allowed"}
    summary = {"destinations": [denial | {"host": "web.test", "allow": "web.test"}]}
    page.route("**/egress-summary", lambda route: route.fulfill(json=summary))
    writes = []

    def get_in_first(route):
        if route.request.method == "PATCH":
            if not writes:
                fresh.network.add(deny="meanwhile.test")
            writes.append(route.request.post_data)
        route.continue_()

    page.route(f"**/v1/sandboxes/{fresh.id}", get_in_first)
    go(page, f"/sandboxes/{fresh.id}")
    press(page, "Allow this host: web.test")
    confirm(page, "Allow")
    expect(rows(page, "Denied hosts")).to_contain_text("allowed")
    egress = fresh.network.policy()["egress"]
    assert egress["allow"] == [{"domain": "web.test"}]
    assert egress["deny"] == [{"domain": "meanwhile.test"}]
    assert len(writes) == 2
