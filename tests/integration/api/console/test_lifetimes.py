"""Waking and deletion times, in Chromium."""

from datetime import datetime

import pytest
from playwright.sync_api import expect

from tests.integration.api.console.helpers import go, output, press, rows, run, state
from tests.integration.api.test_waking import idle_out

pytestmark = pytest.mark.in_memory


def test_a_command_wakes_an_idle_sandbox_but_not_one_that_a_user_suspended(page, fresh):
    idle_out(fresh)
    go(page, f"/sandboxes/{fresh.id}")
    expect(state(page)).to_have_text("suspended")
    run(page, "echo woken")
    expect(output(page)).to_contain_text("woken")
    press(page, "Suspend")
    expect(state(page)).to_have_text("suspended")
    page.get_by_label("Command", exact=True).fill("true")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text(f"wake it with `spacebox wake {fresh.id}`")


def test_the_list_and_the_page_show_when_a_sandbox_is_deleted(page, server):
    box = server.create(name="doomed", max_lifetime=3 * 3600, max_lifetime_action="delete")
    listed = rows(page, "Sandboxes").filter(has_text="deletes")
    expect(listed).to_have_count(1)
    expect(listed).to_contain_text("deletes in 3 h")
    go(page, f"/sandboxes/{box.id}")
    shown = page.locator(".facts div", has_text="Deletes").locator("time")
    assert datetime.fromisoformat(shown.get_attribute("datetime")) == box.info.deletes_at
