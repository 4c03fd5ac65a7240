"""Secrets reach their host, and nothing else: not the guest, another server, a file or a reply."""

import base64
import gzip
import secrets
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from spacebox import Credential, FailedPreconditionError, Template
from spacebox.model.rules import placeholder_for
from tests.lab.guest import Guest, Http2
from tests.lab.servers import answering, chunk, response
from tests.lab.world import ALLOWED, FORBIDDEN
from tests.support import lines

HELD = placeholder_for("TOKEN")
BEARER = {"authorization": f"Bearer {HELD}"}


@pytest.fixture
def canary():
    return f"canary-{secrets.token_hex(16)}"


def basic(login):
    return f"Basic {base64.b64encode(login.encode()).decode()}"


def rule(lab_server, value, bindings="header", **fields):
    credential = Credential.create(value, url=lab_server.url, token=lab_server.token)
    name = {"header_name": "X-Api-Key"} if bindings == "header" else {"env_name": "TOKEN"}
    bound = {f"credential_{bindings}_bindings": [name | {"credential_reference_id": credential.id}]}
    return credential, {"rule_id": "key", "destination": {"exact_host": ALLOWED}} | bound | fields


def test_run_reaches_one_host_with_a_token_that_it_never_holds(lab, lab_server, canary):
    lab_server.env["TOKEN"] = canary
    script = f'echo "$TOKEN"; curl -sS -H "Authorization: Bearer $TOKEN" https://{ALLOWED}'
    script += f'; curl -sSf -H "Authorization: Bearer $TOKEN" https://{FORBIDDEN}'
    options = ("--allow", ALLOWED, "--secret", f"TOKEN@{ALLOWED}")
    result = lab_server.cli("run", *options, "--", "sh", "-c", script, check=False)
    del lab_server.env["TOKEN"]
    assert (result.returncode, result.stdout.decode()) == (22, f"{HELD}\nok")
    assert [each.header("authorization") for each in lab.a.requests] == [f"Bearer {canary}"]
    assert lab.f.connections == []
    assert result.stderr.decode().endswith(f"spacebox: to allow: --allow {FORBIDDEN}\n")
    assert not lab_server.query("SELECT id FROM credentials WHERE ephemeral")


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
    assert box.run("cat got; grep TOKEN env; echo $TOKEN").stdout == f"okTOKEN={HELD}\n\n"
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
        network_credential_rules=[rule(lab_server, canary, **scope)[1]],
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


def test_a_placeholder_is_replaced_in_headers_alone(lab, guest, canary):
    guest.allow("*", secrets={f"TOKEN@{ALLOWED}": canary})
    assert guest.box.run("echo $TOKEN").stdout == f"{HELD}\n"
    guest.get(f"https://{ALLOWED}", authorization=basic(f"git:{HELD}"))
    assert lab.a.requests[-1].header("authorization") == basic(f"git:{canary}")
    # An agent's transcript may well hold it.
    connection = guest.connect(ALLOWED, 443, sni=ALLOWED)
    connection.ask(
        f"/?q={HELD}", ALLOWED, "POST", content_length=len(HELD), x_amz_meta_key=HELD, **BEARER
    )
    assert connection.send(HELD.encode()).reply().status == 200
    seen = lab.a.requests[-1]
    assert seen.header("x-amz-meta-key") == HELD
    assert (seen.target, seen.body) == (f"/?q={HELD}", HELD.encode())
    assert seen.header("authorization") == f"Bearer {canary}"
    assert guest.get(f"https://{FORBIDDEN}", **BEARER).status == 200
    assert lab.f.saw(HELD)


def test_an_echoed_secret_is_masked(lab, guest, canary):
    begun, masked = threading.Event(), "*" * len(canary)

    def split(_, connection):
        connection.sendall(
            response(None, transfer_encoding="chunked") + chunk(f"key: {canary[:20]}".encode())
        )
        begun.wait(280)
        connection.sendall(chunk(canary[20:].encode()) + f"0\r\nEcho: {canary}\r\n\r\n".encode())

    login = basic(f"me:{canary}").encode()
    lab.a.routes = {
        "/plain": answering(canary.encode(), f"200 {canary}", echo=canary),
        "/base64": answering(login),
        "/gzip": answering(gzip.compress(canary.encode()) * 2, content_encoding="gzip"),
        "/brotli": answering(b"opaque", content_encoding="br"),
        "/split": split,
    }
    guest.allow(ALLOWED, secrets={f"TOKEN@{ALLOWED}": canary})
    connection = guest.connect(ALLOWED, 443, sni=ALLOWED)
    plain = connection.ask("/plain", ALLOWED, accept_encoding="br").until(
        f"\r\n\r\n{masked}".encode()
    )
    assert plain.count(masked.encode()) == 3
    assert lab.a.requests[0].header("accept-encoding") == "identity"
    assert connection.request("/base64", ALLOWED).body.count(b"*") >= len(canary)
    assert connection.request("/gzip", ALLOWED).body.decode() == masked * 2
    assert connection.request("/brotli", ALLOWED).denial == "unscrubbable"
    seen = connection.ask("/split", ALLOWED).until(b"key: ")
    begun.set()
    assert b"canary" not in seen + connection.until(f"Echo: {masked}".encode())
    client = Http2(guest.connect(ALLOWED, 443, sni=ALLOWED, alpn=["h2"]))
    assert (
        client.reply(client.open("/", ALLOWED, "GET", *BEARER.items())).trailers["echo"]
        == f"Bearer {masked}"
    )


def test_no_secret_follows_a_redirect_or_goes_to_an_impostor(lab, lab_server, guest, canary):
    guest.allow(ALLOWED, FORBIDDEN, network_credential_rules=[rule(lab_server, canary)[1]])
    lab.a.routes["/"] = answering(b"", "302 Found", location=f"https://{FORBIDDEN}/")
    assert (
        guest.sh(f"curl -sSL --http1.1 --location-trusted https://{ALLOWED}").check().stdout == "ok"
    )
    assert (len(lab.a.saw(canary)), len(lab.f.requests), lab.f.saw(canary)) == (1, 1, [])
    for impostor in (lab.stranger.context(ALLOWED), lab.authority.context(FORBIDDEN)):
        lab.a.context = impostor
        assert guest.get(f"https://{ALLOWED}").denial == "bad_certificate"
    assert len(lab.a.requests) == 1


@pytest.mark.parametrize("bindings", ["header", "placeholder"])
def test_a_foreign_key_is_refused(lab, lab_server, guest, canary, bindings):
    scope = {"exact_host": ALLOWED, "path_prefix": "/v1/messages"}
    _, required = rule(lab_server, canary, bindings, destination=scope, require_credential=True)
    guest.allow(ALLOWED, network_credential_rules=[required])
    ours = BEARER if bindings == "placeholder" else {}
    connection = guest.connect(ALLOWED, 443, sni=ALLOWED)
    for foreign in (
        {"x_api_key": "mine"},
        {"Authorization": "Bearer mine"},
        {"cookie": "session=mine"},
        {"x_auth": basic(f"mine:{HELD}")},
    ):
        assert (
            connection.request("/v1/messages", ALLOWED, **ours, **foreign).denial == "foreign_key"
        )
    assert connection.request("/v1/messages?api_key=mine", ALLOWED, **ours).denial == "foreign_key"
    assert connection.request("/v1/files", ALLOWED).denial == "credential_required"
    assert guest.get(f"http://{ALLOWED}/v1/messages", x_api_key="mine").status == 403
    assert lab.a.connections == []
    assert connection.request("/v1/messages", ALLOWED, **ours).status == 200
    assert lab.a.saw(canary)


def test_rotation_reaches_an_open_connection(lab, lab_server, guest, canary):
    credential, injecting = rule(lab_server, "the-first-value")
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


def memory_of(pid):
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for row in lines(Path(f"/proc/{pid}/maps")):
            start, end = (int(each, 16) for each in row.split()[0].split("-"))
            for offset in range(start, end, 2**24) if row.split()[1].startswith("rw") else ():
                with suppress(OSError):
                    memory.seek(offset)
                    yield memory.read(min(2**24 + 100, end - offset))


def contents_of(path):
    with path.open("rb") as file:
        offset = 0
        with suppress(OSError):  # No data follows.
            while data := file.read(2**22) if file.seek(offset, 3) >= 0 else b"":
                yield data
                offset = max(file.tell() - 100, offset + 1) if len(data) == 2**22 else file.tell()


def test_the_canary_is_nowhere(lab, lab_server, canary):
    guest = Guest(lab_server.create(allow=ALLOWED, secrets={f"TOKEN@{ALLOWED}": canary}))
    lab.a.routes["/"] = answering(canary.encode())
    guest.sh(
        f'env > /kept; curl -sS --http1.1 -H "X-Key: $TOKEN" https://{ALLOWED} >> /kept; sync'
    ).check()
    assert lab.a.saw(canary)
    directory = lab_server.paths.sandboxes / guest.box.id
    ca_key = (directory / "authority.pem").read_bytes().splitlines()[-3]
    with lab_server.http() as api:
        routes = (
            "",
            "/network-policy",
            "/egress-events",
            "/egress-summary",
            "/suggested-network-policy",
        )
        replies = [api.get(f"/v1/sandboxes/{guest.box.id}{each}") for each in routes]
        replies.append(api.get("/v1/credential-references"))
    images = ("kernel", "initrd", "tools", "template", "memory")  # Made before the canary was.
    files = [p for p in lab_server.paths.home.rglob("*") if p.is_file() and p.name not in images]

    def found_in(pieces, *needles):
        return {needle for piece in pieces for needle in needles if needle in piece}

    needles = canary.encode(), HELD.encode(), ca_key  # The placeholder shows that the search works.
    assert found_in(memory_of(lab_server.jail(guest.box.id).program.pid), *needles) == {
        HELD.encode()
    }
    assert found_in(contents_of(directory / "disk"), *needles) == {HELD.encode()}
    database = lab_server.database_files()
    assert any(found_in(contents_of(path), guest.box.id.encode()) for path in database)
    files += database
    assert not [path for path in files if found_in(contents_of(path), canary.encode())]
    assert not found_in([each.raise_for_status().content for each in replies], canary.encode())
