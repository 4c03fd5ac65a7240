"""Secrets reach their host, and nothing else: not the guest, another server, a file or a reply."""

import subprocess

import pytest

from spacebox import FailedPreconditionError, Template
from spacebox.verify import checks
from spacebox.verify.checks.canary import PLACEHOLDER, basic, new_canary, stored_rule
from tests.support.lab.checking import each_of, passes
from tests.support.lab.servers import response
from tests.support.lab.world import ALLOWED, FORBIDDEN


@pytest.fixture
def canary():
    return new_canary()


@each_of(checks.select(["credentials"]))
def test_the_canary_is_nowhere(lab, lab_server, check):
    passes(check, lab_server, lab=lab)


def test_run_reaches_one_host_with_a_token_that_it_never_holds(lab, lab_server, canary):
    lab_server.env["TOKEN"] = canary
    script = f'echo "$TOKEN"; curl -sS -H "Authorization: Bearer $TOKEN" https://{ALLOWED}'
    script += f'; curl -sSf -H "Authorization: Bearer $TOKEN" https://{FORBIDDEN}'
    options = ("--allow", ALLOWED, "--secret", f"TOKEN@{ALLOWED}")
    result = lab_server.cli("run", *options, "--", "sh", "-c", script, check=False)
    del lab_server.env["TOKEN"]
    assert (result.returncode, result.stdout.decode()) == (22, f"{PLACEHOLDER}\nok")
    assert [each.header("authorization") for each in lab.a.requests] == [f"Bearer {canary}"]
    assert lab.f.connections == []
    assert result.stderr.decode().endswith(f"spacebox: to allow: --allow {FORBIDDEN}\n")
    assert not lab_server.query("SELECT id FROM credentials WHERE ephemeral")


@pytest.mark.slow
def test_a_build_uses_a_secret_that_its_template_never_holds(lab, lab_server, canary, tmp_path):
    get = f'curl -sSf -H "Authorization: Bearer $TOKEN" https://{ALLOWED}'
    dockerfile = f"FROM seed\nRUN {get} > got; env > env; ! curl -sf https://{FORBIDDEN}\n"
    (tmp_path / "Dockerfile").write_text(dockerfile + f"CMD {get} || echo offline > at-start")
    where = {"url": lab_server.url, "token": lab_server.token}
    options = {"allow": ALLOWED, "secrets": {f"TOKEN@{ALLOWED}": canary}, "build_memory_mib": 256}
    Template.build("fetched", tmp_path, ready="test -s at-start", **options, **where)
    assert [each.header("authorization") for each in lab.a.requests] == [f"Bearer {canary}"]
    assert lab.f.connections == []

    box = lab_server.create(template="fetched")
    assert box.run("cat got; grep TOKEN env; echo $TOKEN").stdout == f"okTOKEN={PLACEHOLDER}\n\n"
    assert box.run(get).exit_code != 0
    Template.delete("fetched", **where)
    assert not lab_server.query("SELECT id FROM credentials WHERE ephemeral")


def test_injection_keeps_to_its_host_port_path_and_methods(lab, lab_server, guest, canary):
    scope = {
        "destination": {"exact_host": ALLOWED, "path_prefix": "/v1"},
        "supported_http_methods": ["GET", "PUT"],
    }
    guest.allow(
        f"{ALLOWED}:80,443,8443",
        FORBIDDEN,
        network_credential_rules=[stored_rule(lab_server, canary, **scope)[1]],
    )
    for url in (f"http://{ALLOWED}", f"https://{ALLOWED}:8443", f"https://{FORBIDDEN}"):
        assert guest.get(f"{url}/v1").status == 200
    connection = guest.connect(ALLOWED, 443, sni=ALLOWED)
    for method, path in (("GET", "/v2"), ("GET", "/v10"), ("DELETE", "/v1")):
        assert connection.request(path, ALLOWED, method).status == 200
    assert connection.request("/v1/../v2", ALLOWED).denial == "ambiguous_path"
    assert not lab.a.saw(canary) + lab.f.saw(canary)
    connection.request("/v1/x", ALLOWED, "PUT", x_api_key="the guest's own", connection="x-api-key")
    assert [v for n, v in lab.a.requests[-1].headers if n.lower() == "x-api-key"] == [canary]


def test_rotation_reaches_an_open_connection(lab, lab_server, guest, canary):
    credential, injecting = stored_rule(lab_server, "the-first-value")
    guest.allow(ALLOWED, network_credential_rules=[injecting])
    connection = guest.connect(ALLOWED, 443, sni=ALLOWED)
    connection.request("/", ALLOWED)
    credential.rotate(canary)
    connection.request("/", ALLOWED)
    with pytest.raises(FailedPreconditionError, match=guest.box.id):
        credential.delete()
    guest.allow(ALLOWED)
    credential.delete()
    connection.request("/", ALLOWED)
    assert [each.header("x-api-key") for each in lab.a.requests] == [
        "the-first-value",
        canary,
        None,
    ]


@pytest.mark.slow
def test_git_pushes_and_clones_with_a_brokered_token(lab, guest, canary, tmp_path):
    subprocess.run(["git", "init", "-q", "--bare", "-b", "main", tmp_path / "repo"], check=True)

    def git_over_http(request, connection):
        if request.header("authorization") != basic(f"git:{canary}"):
            return connection.sendall(response(b"", "401 Unauthorized", www_authenticate="Basic"))
        path, _, query = request.target.partition("?")
        env = {"GIT_PROJECT_ROOT": tmp_path, "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "git"}
        env |= {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": request.method}
        env |= {"CONTENT_TYPE": request.header("content-type") or "", "PATH": "/usr/bin"}
        output = subprocess.run(
            ["git", "http-backend"], env=env, input=request.body, capture_output=True
        ).stdout
        head, _, body = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ") for line in head.decode().splitlines())
        return connection.sendall(response(body, **headers))

    lab.a.routes["*"], lab.a.context = git_over_http, lab.http1_only
    guest.allow(ALLOWED, secrets={f"TOKEN@{ALLOWED}": canary})
    script = f"""
        cd $(mktemp -d); git init -qb main .; head -c 2M /dev/urandom > large; git add large
        git -c user.name=a -c user.email=a@example.com commit -qm large
        git push -q https://git:$TOKEN@{ALLOWED}/repo main
        git clone -q https://git:$TOKEN@{ALLOWED}/repo again; cmp large again/large
    """
    guest.box.run(["sh", "-ec", script]).check()
    assert max(len(each.body) for each in lab.a.requests) > 2 * 2**20
