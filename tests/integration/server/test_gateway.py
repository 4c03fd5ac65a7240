"""What the gateway adds: decisions, and the uses of credentials. No secret comes with them."""

import json
import secrets
import signal

import pytest

from spacebox import BuildError, Credential, NotFoundError, Template
from spacebox.model.network.rules import placeholder_for
from tests.integration.server.reading import actions, logged, metrics, trail
from tests.support.home import eventually
from tests.support.lab.guest import Guest
from tests.support.lab.namespaces import PROXY
from tests.support.lab.world import ALLOWED, FORBIDDEN

BEARER = {"authorization": f"Bearer {placeholder_for('TOKEN')}"}


def canary():
    return f"canary{secrets.token_hex(12)}"


def uses(api, **filters):
    found = trail(api, action="credential.use", **filters)
    return [(each["details"]["host"], each["details"]["requests"]) for each in found]


def test_a_credential_s_uses_are_summed_and_no_secret_is_shown(lab, lab_server):
    names = "credential", "env", "argument", "program", "path", "query", "header", "metadata"
    hidden = {name: canary() for name in names}
    before, api = metrics(lab_server), lab_server.http()
    box = lab_server.create(
        allow=ALLOWED,
        secrets={f"TOKEN@{ALLOWED}": hidden["credential"], f"UNUSED@{ALLOWED}": canary()},
        env={"SECRET": hidden["env"]},
        metadata={"secret": hidden["metadata"]},
    )
    url = f"https://{ALLOWED}/{hidden['path']}?key={hidden['query']}"
    script = f"""
        curl -sf -H "Authorization: Bearer $TOKEN" -H "X-Other: {hidden["header"]}" \\
            {url} {url} {url}
        curl -sf {url}; curl -sf http://{FORBIDDEN}/{hidden["path"]}; : {hidden["argument"]}
    """
    assert box.run(script, env={"SECRET": hidden["env"]}).stdout == "ok" * 4
    assert lab.a.saw(hidden["credential"])
    with pytest.raises(NotFoundError):
        box.run([hidden["program"]])
    tokens = [lab_server.token, api.get(f"/sandboxes/{box.id}").json()["envdAccessToken"]]
    for each in (*hidden.values(), *tokens):
        headers = dict.fromkeys(("cookie", "user-agent", "e2b-sandbox-id", "x-api-key"), each)
        for path in (f"/v1/sandboxes/{box.id}/files", f"/sandboxes/{each}", "/files", f"/{each}"):
            api.get(path, params={"path": each, "signature": each}, headers=headers)
    pasted = {"x-request-id": lab_server.token}
    api.post(f"/v1/sandboxes/{box.id}:wake", headers=pasted).raise_for_status()
    box.delete()

    eventually(lambda: uses(api, sandbox_id=box.id) == [(ALLOWED, 3)])
    [use] = trail(api, sandbox_id=box.id, actor="gateway")
    assert sorted(actions(trail(api, target=use["target"]))) == [
        f"credential.{each}" for each in ("bind", "create", "delete", "unbind", "use")
    ]
    after = metrics(lab_server)
    for labels, least in (
        ({"verdict": "allowed", "protocol": "https"}, 4),
        ({"verdict": "denied"}, 1),
    ):
        name = "egress_decisions_total"
        assert after(name, **labels) - before(name, **labels) >= least
    assert [each for each in (ALLOWED, FORBIDDEN, box.id) if each in after.text] == []
    assert logged(lab_server, request_id="sbk_[redacted]")
    shown = after.text + lab_server.log + json.dumps(trail(api))
    assert [each for each in (*hidden.values(), *tokens, "dpt_") if each in shown] == []


@pytest.mark.slow
def test_uses_are_counted_once_whatever_is_killed(make_lab_home):
    home = make_lab_home().start()
    guest = Guest(home.create(allow=ALLOWED, secrets={f"TOKEN@{ALLOWED}": canary()}))
    fetch = f'curl -sf -H "Authorization: Bearer $TOKEN" https://{ALLOWED}'
    guest.get(f"https://{ALLOWED}", **BEARER)
    eventually(lambda: uses(home.http()) == [(ALLOWED, 1)])
    guest.get(f"https://{ALLOWED}", **BEARER)
    home.kill()
    home.start()
    guest.box.run(fetch).check()
    home.kill()
    home.gateway.program.send(signal.SIGKILL)
    home.start()
    eventually(lambda: guest.box.run(fetch).exit_code == 0)
    guest.box.delete()
    eventually(lambda: not any(home.paths.credential_usage.iterdir()))
    assert uses(home.http()) == [(ALLOWED, 3), (ALLOWED, 1)]


@pytest.mark.slow
def test_header_rules_and_a_proxy_s_login_are_uses_too(lab, lab_server, guest):
    where, api = {"url": lab_server.url, "token": lab_server.token}, lab_server.http()
    lab.socks.login = canary(), canary()
    user, password, key = (Credential.create(v, **where) for v in (*lab.socks.login, canary()))
    login = {"username_reference_id": user.id, "password_reference_id": password.id}
    rule = {"host": "*.example.com", "headers": {"x-key": [{"credential_reference_id": key.id}]}}
    guest.allow(ALLOWED, egress_proxy={"host": PROXY, "port": 1080} | login, header_rules=[rule])
    assert guest.get(f"https://{ALLOWED}").body == b"ok"
    eventually(lambda: uses(api, target=key.id) == [("*.example.com", 1)])
    assert uses(api, target=user.id) == uses(api, target=password.id) == [(PROXY, 1)]


@pytest.mark.slow
def test_a_failed_build_leaves_its_uses_and_none_of_its_text(lab, lab_server, tmp_path):
    where, api, word = (
        {"url": lab_server.url, "token": lab_server.token},
        lab_server.http(),
        canary(),
    )
    fetch = f'curl -sf -H "Authorization: Bearer $TOKEN" https://{ALLOWED}'
    (tmp_path / "Dockerfile").write_text(f"FROM seed\nRUN : {word}; {fetch}; false")
    options = {"allow": ALLOWED, "secrets": {f"TOKEN@{ALLOWED}": word}, "build_memory_mib": 256}
    with pytest.raises(BuildError, match=word):
        Template.build("failing", tmp_path, **options, **where)
    Template.delete("failing", **where)
    [started] = trail(api, target="failing", action="template.build")
    [ended] = trail(api, target="failing", action="template.build_end")
    assert (started["actor"], ended["actor"], ended["details"]["state"]) == (
        "key",
        "server",
        "failed",
    )
    [credential] = started["details"]["credentials"]
    [use] = eventually(lambda: trail(api, target=credential, action="credential.use"))
    assert use["details"]["build_id"] == started["details"]["build_id"]
    assert word not in lab_server.log + json.dumps(trail(api))
