"""A sandbox's page in Chromium, through the sandbox's life."""

import pytest
from playwright.sync_api import expect

from tests.integration.api.console.helpers import (
    MARKUP,
    confirm,
    expect_only_our_markup,
    go,
    output,
    press,
    rows,
    run,
    sign_in,
    state,
    watched,
)
from tests.support.home import eventually

pytestmark = pytest.mark.slow

# It asks only for what its policy denies, so the gateway dials nothing.
KNOCK = f"""
import socket
def send(host, port, data):
    with socket.create_connection((host, port)) as connection:
        connection.sendall(data)
        try: connection.recv(1)
        except OSError: pass
send("web.test", 80, b"GET /<script>alert(1)</script> HTTP/1.1\\r\\nHost: web.test\\r\\n\\r\\n")
send("db.test", 5432, b"\\0\\0\\0\\x08\\x04\\xd2\\x16\\x2f")
resolver = open("/etc/resolv.conf").read().split("nameserver")[1].split()[0]
with socket.socket(type=socket.SOCK_DGRAM) as dns:
    for label in ({MARKUP!r}.encode() + b"\\x1b[2J", b"*"):
        question = bytes([len(label)]) + label + b"\\4test\\0\\0\\1\\0\\1"
        dns.sendto(b"ab\\1\\0\\0\\1" + bytes(6) + question, (resolver, 53))
        dns.recv(512)
"""


def test_the_buttons_take_it_through_its_life(page, server, fresh):
    go(page, f"/sandboxes/{fresh.id}")
    for button, after in (
        *(("Pause", "paused"), ("Resume", "running")),
        *(("Suspend", "suspended"), ("Wake", "running")),
    ):
        press(page, button)
        expect(state(page)).to_have_text(after)
    expect(page.get_by_role("button", name="Wake")).to_be_disabled()

    page.get_by_label("Label of the new snapshot").fill(MARKUP)
    press(page, "Take snapshot")
    expect(rows(page, "Snapshots")).to_contain_text(f"{MARKUP}full")
    fresh.files.write("later", "")
    press(page, f"Roll back to {MARKUP}")
    expect_only_our_markup(page)
    with page.expect_response(lambda response: response.url.endswith(":rollback")):
        confirm(page, "Roll back")
    assert fresh.run("test -e later").exit_code == 1
    press(page, f"Delete {MARKUP}")
    confirm(page, "Delete")
    expect(page.get_by_text("None yet.")).to_be_visible()

    press(page, "Stop")
    confirm(page, "Stop")
    expect(state(page)).to_have_text("stopped")
    page.get_by_label("Command", exact=True).fill("true")
    press(page, "Run")
    expect(page.get_by_role("alert")).to_contain_text("the sandbox is stopped")
    press(page, "Start")
    expect(state(page)).to_have_text("running")
    press(page, "Delete")
    confirm(page, "Delete")
    expect(rows(page, "Sandboxes")).to_have_count(1)
    assert fresh.id not in [each.id for each in server.sandboxes()]


def test_looking_neither_keeps_it_awake_nor_wakes_it(page, server, api):
    box = server.create(idle_timeout=12)
    box.run("echo remembered")
    go(page, f"/sandboxes/{box.id}")
    expect(output(page)).to_contain_text("remembered")

    def is_asleep_though_looked_at():
        page.reload()
        return state(page).text_content() == "suspended"

    eventually(is_asleep_though_looked_at, 90)
    expect(page.get_by_text("Looking does not wake it.")).to_be_visible()
    for _ in range(2):
        page.wait_for_event("response", lambda response: "/sessions" in response.url)
    actions = server.query("SELECT action FROM operations WHERE sandbox_id = ?", box.id)
    assert sorted(actions) == [("create",), ("suspend",)]
    run(page, "echo $((6 * 7))")
    expect(output(page)).to_contain_text("42")


@pytest.mark.parametrize("flood", ["yes", "cat /dev/urandom", "tr '\\0' x < /dev/zero"])
def test_endless_output_leaves_the_tab_usable(page, fresh, flood):
    go(page, f"/sandboxes/{fresh.id}")
    run(page, flood)
    expect(output(page)).to_contain_text("Earlier output is not shown.")
    longest_stall = """async () => {
        let longest = 0;
        for (const end = performance.now() + 5000; performance.now() < end; ) {
            const before = performance.now();
            await new Promise(requestAnimationFrame);
            longest = Math.max(longest, performance.now() - before);
        }
        return longest;
    }"""
    assert page.evaluate(longest_stall) < 2000
    assert len(output(page).text_content()) < 350_000
    press(page, "Kill")
    expect(output(page).get_by_text("Exit code 137")).to_be_in_viewport()


def test_it_holds_one_stream_and_none_when_hidden(page, fresh):
    streams = set()
    page.on("request", lambda request: request.url.endswith("/tail") and streams.add(request))
    page.on("requestfailed", lambda request: streams.discard(request))

    def until_streams(count):
        eventually(lambda: page.title() and len(streams) == count)

    def set_hidden(hidden):
        page.evaluate(
            """(value) => {
                Object.defineProperty(document, "hidden", { value, configurable: true });
                document.dispatchEvent(new Event("visibilitychange"));
            }""",
            hidden,
        )

    go(page, f"/sandboxes/{fresh.id}")
    for number in range(7):
        run(page, f"echo is-$(({number})); until [ -e go ]; do sleep 1; done; echo on; sleep 600")
        expect(output(page)).to_have_text(f"is-{number}", use_inner_text=True)
    until_streams(1)
    set_hidden(True)
    until_streams(0)
    fresh.files.write("go", "")
    set_hidden(False)
    expect(output(page)).to_have_text("is-6 on", use_inner_text=True)
    rows(page, "Commands").last.get_by_role("button").first.click()
    expect(output(page)).to_have_text("is-0 on", use_inner_text=True)
    go(page, "/sandboxes")
    until_streams(0)


def test_allowing_a_denied_host_adds_one_rule_and_keeps_the_rest(chromium, make_home):
    hosts = dict.fromkeys(("web.test", "db.test", "kept.test"), "127.0.0.1")
    home = make_home(egress_hosts=hosts).start()
    box = home.create(allow=["kept.test"], deny=["no.test"], secrets={"T@kept.test": "a-secret"})
    expected = box.network.policy()
    with watched(chromium, home.url) as page:
        go(sign_in(page, home.token), f"/sandboxes/{box.id}")
        box.run(["python3", "-c", KNOCK]).check()
        decisions = page.get_by_role("table", name="Decisions")
        expect(decisions).to_contain_text("GET web.test:80/<script>alert(1)</script>")
        expect(decisions).to_contain_text(
            "<script>alert\\(2\\)</script>\\027[2J.test", ignore_case=True
        )
        expect(decisions).to_contain_text("dns A *.test")
        expect(rows(page, "Denied hosts")).to_have_count(2)
        for flag, rule in {
            "web.test": {"domain": "web.test"},
            "tcp://db.test:5432": {"domain": "db.test", "ports": [5432], "protocol": "tcp"},
        }.items():
            press(page, f"Allow this host: {flag}")
            confirm(page, "Allow")
            expect(rows(page, "Denied hosts").filter(has_text=flag)).to_contain_text("allowed")
            expected["egress"]["allow"].append(rule)
            assert box.network.policy() == expected
        expect_only_our_markup(page)


def test_no_host_that_a_guest_names_is_markup_or_a_pattern(page, fresh):
    """The server offers no rule for such a name, so here the page alone is put to the test."""
    denial = {"verdict": "denied", "protocol": "http", "port": 80, "reason": "not_allowed"}
    denials = [denial | {"host": h, "allow": h} for h in (MARKUP, "*.test", "127.0.0.9")]
    event = denials[0] | {"sequence": 1, "credentials": [], "created_at": "2026-01-01T00:00:00Z"}
    page.route("**/egress-summary", lambda route: route.fulfill(json={"destinations": denials}))
    events = {"data": [event], "next_cursor": None}
    page.route("**/egress-events*after=0", lambda route: route.fulfill(json=events))
    go(page, f"/sandboxes/{fresh.id}")
    expect(rows(page, "Decisions")).to_contain_text(MARKUP)
    for number, host in enumerate((MARKUP, "*.test"), 1):
        press(page, f"Allow this host: {host}")
        expect_only_our_markup(page)
        confirm(page, "Allow")
        expect(page.get_by_role("alert")).to_have_count(number)
    press(page, "Allow this host: 127.0.0.9")
    expect(page.get_by_role("dialog")).to_contain_text('{"ip":"127.0.0.9","ports":[80]}')
    confirm(page, "Cancel")
    assert fresh.network.policy()["egress"]["allow"] == []


def test_it_carries_on_after_the_server_is_killed(chromium, make_home):
    home = make_home(warm_pool_size=1).start()
    box = home.create()
    with watched(chromium, home.url) as page:
        go(sign_in(page, home.token), f"/sandboxes/{box.id}")
        run(page, "echo before; until [ -e go ]; do sleep 0.2; done; echo after")
        expect(output(page)).to_contain_text("before")
        home.kill()
        expect(page.locator("#trouble")).to_contain_text("the server does not answer")
        home.start()
        box.files.write("go", "")
        expect(output(page)).to_have_text("before after Exit code 0", use_inner_text=True)
        expect(page.locator("#trouble")).to_be_empty()
        go(page, "/fleet")
        expect(rows(page, "Warm pools")).to_contain_text(" of 1")
