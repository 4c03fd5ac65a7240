"""The console in Chromium: signing in, the lists, and running a command."""

import re
import shlex

import pytest
from playwright.sync_api import expect

from tests.integration.api.console.helpers import (
    ESCAPES,
    ESCAPES_SHOWN,
    MARKUP,
    expect_only_our_markup,
    go,
    new_organization,
    output,
    press,
    rows,
    run,
    sign_in,
    watched,
    without_a_vm,
)
from tests.support.home import WAIT, eventually


def test_signing_in_and_out(tab, server, box):
    go(tab, f"/sandboxes/{box.id}")
    tab.get_by_label("API key").fill("sbk_wrong")
    tab.keyboard.press("Enter")
    expect(tab.get_by_role("alert")).to_have_text("the API key is wrong or revoked")
    sign_in(tab, server.token).reload()
    expect(tab.get_by_role("region", name="Details")).to_contain_text(box.id)
    readable = tab.evaluate("JSON.stringify([localStorage, sessionStorage, location])")
    assert server.token[4:] not in readable + tab.content()
    assert [each["httpOnly"] for each in tab.context.cookies()] == [True]
    second = tab.context.new_page()
    second.goto(tab.url)
    press(second, "Sign out")
    expect(tab.get_by_label("API key")).to_be_visible()
    assert (tab.context.cookies(), tab.evaluate("localStorage.length")) == ([], 0)


def test_the_list_is_live_and_filters_and_pages(page, api, box):
    hostile = without_a_vm(api, name=MARKUP + ESCAPES, metadata={MARKUP: ESCAPES})
    for number in range(26):
        without_a_vm(api, name=f"job-{number}", metadata={"even": number % 2 == 0})
    listed = rows(page, "Sandboxes")
    expect(listed.first).to_contain_text("job-25")
    expect(listed).to_have_count(25)
    press(page, "Older")
    expect(listed).to_have_count(3)
    expect(listed.nth(1)).to_contain_text(MARKUP + ESCAPES_SHOWN)
    expect(listed.nth(1)).to_contain_text(f"{MARKUP}={ESCAPES_SHOWN}")
    expect_only_our_markup(page)
    page.keyboard.press("/")
    page.keyboard.type("JOB-2 even=true")
    expect(listed.get_by_role("link")).to_have_text(["job-24", "job-22", "job-20", "job-2"])
    page.reload()
    expect(listed).to_have_count(4)
    page.get_by_label("State").select_option("running")
    expect(page.get_by_text("No sandbox matches.")).to_be_visible()
    page.get_by_label("Filter").clear()
    expect(listed).to_have_text([re.compile(f"{box.id[-8:]}running")])

    go(page, f"/sandboxes/{hostile}")
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP + ESCAPES_SHOWN)
    expect(page.locator(".failure")).to_contain_text("missing")
    expect_only_our_markup(page)
    api.delete(f"/v1/sandboxes/{hostile}", headers=WAIT)
    expect(page.get_by_role("heading", level=1)).to_have_text("This sandbox was deleted")


def test_a_commands_output_is_live_and_only_text(page, box):
    go(page, f"/sandboxes/{box.id}")
    hostile = shlex.quote(f"\x1b[31m{MARKUP}\x1b[0m{ESCAPES}")
    box.files.write("/tmp/hostile.sh", f"printf '%s\\r\\n' {hostile}; printf '\\377é\\n' >&2")
    run(page, f"sh /tmp/hostile.sh; sleep 600 # {MARKUP}")
    expect(output(page)).to_contain_text(MARKUP + ESCAPES_SHOWN)
    expect(output(page).locator(".stderr")).to_have_text("\ufffdé")
    newest = rows(page, "Commands").first
    expect(newest).to_contain_text(MARKUP)
    expect_only_our_markup(page)
    press(newest, "Kill")
    expect(output(page)).to_contain_text("Exit code 137")
    expect(newest).to_contain_text("signaled")
    expect(page.get_by_role("figure", name="CPU").locator("strong")).to_contain_text("%")
    expect(page.get_by_role("figure", name="Memory").locator("strong")).to_contain_text("MiB")


@pytest.mark.slow
def test_nodes_and_pools_are_the_operators(page, server):
    page.get_by_role("link", name="Nodes and pools").click()
    expect(page.get_by_text("A single server has none")).to_be_visible()
    press(page, "Sign out")
    sign_in(page, new_organization(server)[1])
    expect(page.get_by_text("These are the operator's")).to_be_visible()
    sections = page.get_by_role("navigation").get_by_role("link")
    expect(sections).to_have_text(["Sandboxes", "Volumes", "Templates"])


@pytest.mark.slow
def test_the_keyboard_is_enough_and_a_refresh_keeps_its_place(page, api, box):
    def tab_to(locator):
        eventually(
            lambda: page.keyboard.press("Tab") or locator.and_(page.locator(":focus")).count()
        )

    link = rows(page, "Sandboxes").get_by_role("link", name=box.id[-8:])
    tab_to(link)
    without_a_vm(api)
    expect(rows(page, "Sandboxes")).to_have_count(2)
    expect(link).to_be_focused()
    page.keyboard.press("Enter")
    delete = page.get_by_role("button", name="Delete", exact=True)
    tab_to(delete)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Cancel")).to_be_focused()
    page.keyboard.press("Escape")
    expect(delete).to_be_focused()
    page.keyboard.type("/echo $((6 * 7))\n")
    expect(output(page)).to_contain_text("42")
    page.keyboard.press("ArrowUp")
    expect(page.locator(":focus")).to_have_value("echo $((6 * 7))")


@pytest.mark.slow
def test_light_dark_and_narrow(chromium, server, api):
    long = without_a_vm(api, name="W" * 256, metadata={"k" * 128: "v" * 1024})
    options = {"color_scheme": "dark", "viewport": {"width": 360, "height": 700}}
    with watched(chromium, server.url, **options) as page:

        def is_dark():
            colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
            return int(re.findall(r"\d+", colour)[0]) < 64

        assert is_dark()
        page.get_by_label("Theme").select_option("light")
        sign_in(page, server.token).reload()
        assert not is_dark()
        for place, text in {
            "/sandboxes": "WWW",
            f"/sandboxes/{long}": "None yet.",
            "/templates": "seed",
            "/templates/seed": "No builds",
            "/templates/nothing": "no such template",
            "/fleet": "seed",
            "/elsewhere": "No such page",
        }.items():
            go(page, place)
            expect(page.get_by_role("main")).to_contain_text(text)
            assert page.evaluate("document.documentElement.scrollWidth") <= 360, place


@pytest.mark.slow
def test_a_build_log_is_live_and_only_text(page, api):
    route = "/admin/api/v1/templates"
    api.post(route, json={"name": "hostile", "description": MARKUP + ESCAPES})
    step = f"echo {shlex.quote(MARKUP + ESCAPES)}; echo $((6 * 7))th; sleep 600"
    recipe = {"origin": {"from_template": {"base": "seed"}}, "steps": [{"run": {"command": step}}]}
    job = api.post(f"{route}/hostile/builds", json={"recipe": recipe}).json()["job_id"]
    go(page, "/templates")
    expect(rows(page, "Templates").filter(has_text="hostile")).to_contain_text(MARKUP)
    page.get_by_role("link", name="hostile").click()
    log = page.get_by_role("region", name="Build log")
    expect(log).to_contain_text("42th", timeout=240_000)
    expect(log).to_contain_text(MARKUP + ESCAPES_SHOWN)
    expect(rows(page, "Builds")).to_contain_text("running")
    expect_only_our_markup(page)
    api.post(f"{route}/hostile/builds/{job}:cancel")
    expect(log).to_contain_text("The build was canceled.")
    expect(rows(page, "Builds")).to_contain_text("canceled")
    api.delete(f"{route}/hostile")


@pytest.mark.slow
@pytest.mark.parametrize(
    "slip",
    [
        "document.body.innerHTML = '<b>'",
        "document.body.setAttribute('style', 'color: red')",
        "fetch(`http://other.localhost:${location.port}/healthz`)",
    ],
)
def test_the_browser_would_refuse_a_slip_and_these_tests_would_notice(chromium, server, slip):
    with (
        pytest.raises(AssertionError, match="CSP: "),
        watched(chromium, server.url) as page,
        page.expect_console_message(lambda message: message.text.startswith("CSP: ")),
    ):
        page.evaluate(f"async () => {{ try {{ await ({slip}) }} catch {{}} }}")


def test_volumes_show_who_holds_them(page, server):
    server.create_volume("idle")
    holder = server.create(volumes={"/data": server.create_volume("work", 2048)})
    holder.resize(memory_mib=1024)
    go(page, "/volumes")
    expect(rows(page, "Volumes")).to_have_text(
        [re.compile("idlefree"), re.compile("workrunning.*rw.*2 GiB")]
    )
    rows(page, "Volumes").get_by_role("link").click()
    details = page.get_by_role("region", name="Details")
    expect(details).to_contain_text("work:/data:rw")
    expect(details).to_contain_text("Next boot1 vCPU · 1 GiB")
