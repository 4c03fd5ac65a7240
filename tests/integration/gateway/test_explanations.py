"""What a user learns of a sandbox's traffic."""

import json

import pytest

from tests.support.home import EVENTS, events
from tests.support.lab.guest import Guest
from tests.support.lab.namespaces import INWARD
from tests.support.lab.world import ALLOWED, FORBIDDEN


def test_each_decision_is_an_event_in_pages_and_as_a_stream(lab_server):
    guest = Guest(lab_server.create(allow="*.example.com", deny="blocked.example.com"))
    guest.get(f"https://{ALLOWED}/path?token=private")
    reply = guest.get("http://blocked.example.com")
    assert b"blocked.example.com:80 is denied by the rule egress.deny[0]" in reply.body
    assert guest.get("http://missing.example.com").status == 502
    route = f"/v1/sandboxes/{guest.box.id}/egress-events"
    with lab_server.http() as api:
        first = api.get(route, params={"limit": 2}).json()
        rest = api.get(route, params={"cursor": first["next_cursor"]}).json()["data"]
        found = [
            (e["verdict"], e["protocol"], e["host"], e["path"], e["rule"])
            for e in first["data"] + rest
        ]
        assert found == [
            ("allowed", "dns", ALLOWED, None, "egress.allow[0]"),
            ("allowed", "https", ALLOWED, "/path", "egress.allow[0]"),
            ("denied", "dns", "blocked.example.com", None, "egress.deny[0]"),
            ("denied", "http", "blocked.example.com", "/", "egress.deny[0]"),
            ("allowed", "dns", "missing.example.com", None, "egress.allow[0]"),
            ("failed", "http", "missing.example.com", "/", None),
        ]
        with api.stream("GET", route, headers=EVENTS | {"last-event-id": "5"}) as response:
            stream = events(response)
            assert next(stream)["reason"] == "no_such_host"
            guest.dig(FORBIDDEN, "TXT")
            assert (next(stream)["_id"], guest.box.delete(), list(stream)) == (7, None, [])


@pytest.mark.parametrize(
    "rules", [["*"], ["*.example.com", f"tcp://{ALLOWED}:22"]], ids=["open", "restricted"]
)
def test_a_suggested_policy_covers_what_was_done_and_no_more(lab_server, tmp_path, rules):
    def work(guest):
        replies = [
            guest.get(f"https://{ALLOWED}/v1/{x}", m) for m, x in (("GET", "a/b"), ("HEAD", "c"))
        ]
        return [each.status for each in replies] + [guest.connect(ALLOWED, 22).recv()[:3]]

    guest = Guest(lab_server.create(allow=rules))
    assert work(guest) == [200, 200, b"SSH"]
    policy = lab_server.cli("egress", "suggest", guest.box.id).stdout
    narrow = {"methods": ["GET", "HEAD"], "path_prefix": "/v1"} if rules != ["*"] else {}
    assert json.loads(policy)["egress"]["allow"] == [
        {"domain": ALLOWED, "ports": [22], "protocol": "tcp"},
        {"domain": ALLOWED, "ports": [443], **narrow},
    ]
    (tmp_path / "policy").write_bytes(policy)
    lab_server.cli("egress", "set", guest.box.id, "--network-policy", tmp_path / "policy")
    assert work(guest) == [200, 200, b"SSH"]
    assert guest.get(f"https://{FORBIDDEN}").status == 403
    assert FORBIDDEN not in lab_server.cli("egress", "suggest", guest.box.id).stdout.decode()
    assert (
        FORBIDDEN in lab_server.cli("egress", "suggest", "--denied", guest.box.id).stdout.decode()
    )
    last = lab_server.cli("egress", "log", guest.box.id).stdout.decode().splitlines()[-1]
    assert last.split()[1:5] == ["denied", "https", "GET", f"{FORBIDDEN}:443/"]


def test_run_ends_with_the_flags_that_would_allow_it(lab_server):
    script = f"""
        curl -sf http://{ALLOWED}:8080 && echo; curl -sf https://{FORBIDDEN} && echo
        head -n1 < /dev/tcp/{ALLOWED}/22; curl -s http://{INWARD["private"]} > /dev/null
    """
    said = lab_server.cli(
        "run", "--allow", INWARD["private"], "--", "bash", "-c", script
    ).stderr.decode()
    assert "SPACEBOX_EGRESS_ALLOW_RANGES" in said
    flags = said.splitlines()[-1].removeprefix("spacebox: to allow: ").split()
    assert flags[1::2] == [f"{ALLOWED}:8080", FORBIDDEN, f"tcp://{ALLOWED}:22"]
    assert (
        lab_server.cli("run", *flags, "--", "bash", "-c", script).stdout
        == b"ok\nok\nSSH-2.0-lab\r\n"
    )
