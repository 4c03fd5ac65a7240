"""Requests at, just past and far past the limits of docs/limits.md, to a server with little memory.

Most name a sandbox or a template that is not there, so that one within its limit starts nothing.
"""

import itertools
import json
import resource
import shutil
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest
from websockets.exceptions import ConnectionClosed

from spacebox import FailedPreconditionError
from spacebox.api.common.context import Call
from tests.integration.api.sessions.helpers import serve, session, socket_for, token_of
from tests.support.home import Home, b64, detail, eventually, status

KIB, MIB = 2**10, 2**20
HEADROOM = 256 * MIB
JSON = {"content-type": "application/json"}
CONNECT = {"content-type": "application/connect+json"}
UUID = "01900000-0000-7000-8000-000000000000"
BOX = f"/v1/sandboxes/sbx_{UUID}"
TEMPLATES = "/admin/api/v1/templates"
BUILDS = f"{TEMPLATES}/missing/builds"
SECRETS = "/v1/credential-references"
PORT = 8100
_serial = itertools.count()


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    """The cap is set once the one VM runs, which would otherwise inherit it."""
    home = Home(tmp_path_factory.mktemp("capped") / "home", max_snapshots=1).start()
    try:
        home.resident = home.create()
        serve(home.resident, PORT)
        cap = int(status(home.process.pid)["VmData"].split()[0]) * KIB + HEADROOM
        resource.prlimit(home.process.pid, resource.RLIMIT_DATA, (cap, cap))
        yield home
        assert home.process.poll() is None, home.log[-2000:]
        assert home.resident.run("echo alive").stdout == "alive\n"
        home.delete_all_and_check()
    finally:
        home.close()
    shutil.rmtree(home.paths.home)


@pytest.fixture(scope="module")
def api(capped):
    with capped.http() as client:
        yield client


@pytest.fixture
def box(capped):
    return capped.resident


def text(size):
    return "x" * size


def keys(count, value=""):
    return {f"k{n}": value for n in range(count)}


def pieces(total, each):
    return [text(min(each, total - start)) for start in range(0, total, each)]


def pairs(total, each):
    """Keys and values of `total` bytes together."""
    return {f"k{n:03}": piece[4:] for n, piece in enumerate(pieces(total + 4, each))} | {
        "k000": text(each - 8)
    }


def variables(total):
    """Their NAME=VALUE strings have `total` bytes together."""
    return {f"k{n:03}": piece[len("k000=") :] for n, piece in enumerate(pieces(total, 100_000))}


def post(path, /, **body):
    return {"method": "POST", "url": path, "content": json.dumps(body), "headers": JSON}


def listing(**query):
    return {"method": "GET", "url": "/v1/sandboxes", "params": query}


def create(**body):
    return post("/v1/sandboxes", **{"template": "missing"} | body)


def command(**body):
    return post(f"{BOX}/commands", **{"command": ["true"]} | body)


def batch(*sizes):
    entries = [{"path": "f", "data_base64": b64(bytes(size))} for size in sizes]
    return post(f"{BOX}/files:write_batch", entries=entries)


def idle(count):
    stages = [
        {"condition_set": "access_idle", "at": f"{n + 1}s", "action": "pause"} for n in range(count)
    ]
    sets = {"access_idle": {"kind": "inactivity", "activity_source": "access"}}
    return create(auto_lifecycle={"condition_sets": sets, "stages": stages})


def secret(**body):
    return post(SECRETS, **{"provider": "stored", "request_id": f"r{next(_serial)}"} | body)


def pool(**body):
    body = {"template_name": "seed", "enabled": False, "target_ready_slots": 0} | body
    return post("/admin/api/v1/warm-pools", **body) | {"method": "PUT"}


def policy(egress=None, **rest):
    return build(network_policy={"egress": {"default_action": "deny", **(egress or {})}, **rest})


def hosts(count):
    return [f"h{n}.test" for n in range(count)]


def domains(count):
    return [{"domain": each} for each in hosts(count)]


def bindings(*counts):
    def rule(index, count):
        bound = [{"header_name": each, "credential_reference_id": UUID} for each in keys(count)]
        where = {"rule_id": f"r{index}", "destination": {"exact_host": "a.test"}}
        return where | {"credential_header_bindings": bound}

    return policy(network_credential_rules=[rule(*each) for each in enumerate(counts)])


def headers(**by_name):
    return policy(header_rules=[{"host": "a.test", "headers": by_name}])


SCRATCH = {"origin": {"from_scratch": {}}}


def build(recipe=None, **body):
    return post(BUILDS, recipe=SCRATCH | (recipe or {}), **body)


def step(**one):
    return build({"steps": [one], "stages": [SCRATCH]})


def logins(names, **login):
    return build(registry_logins=dict.fromkeys(names, {"username": "u", "password": "p"} | login))


# What is limited, the limit, a size far past it, the field that is named, and a request of a size.
# fmt: off
LIMITS = [
    ("a variable", 131_071, MIB, "env", lambda n: create(env={"A": text(n - len("A="))})),
    ("variables in all", 2 * MIB, 20 * MIB, "env", lambda n: create(env=variables(n))),
    ("labels", 64, 10_000, "metadata", lambda n: create(metadata=keys(n))),
    ("a label", KIB, MIB, "metadata", lambda n: create(metadata={"k": text(n)})),
    ("labels in all", 16 * KIB, 60_000, "metadata", lambda n: create(metadata=pairs(n, 1000))),
    ("a template's name", 255, MIB, "template", lambda n: create(template=text(n))),
    ("a tag", 128, MIB, "template", lambda n: create(template=f"missing:{text(n)}")),
    ("the wait for room", 300, 10**8, "wait_for_capacity",
     lambda n: create(wait_for_capacity=f"{n}s")),
    ("datasets", 4, 10_000, "datasets",
     lambda n: create(datasets={f"/{each}": "d" for each in keys(n)})),
    ("idle stages", 100, 10_000, "auto_lifecycle.stages", idle),
    ("a search", 1024, 50_000, "search", lambda n: listing(search=text(n))),
    ("filters", 64, 3000, "metadata", lambda n: listing(metadata=["a=b"] * n)),
    ("an argument", 131_071, MIB, "command[0]", lambda n: command(command=[text(n)])),
    ("arguments in all", 2 * MIB, 20 * MIB, "command", lambda n: command(command=pieces(n, 9999))),
    ("a user", 64, MIB, "user", lambda n: command(user=text(n))),
    ("a path", 4096, MIB, "path", lambda n: post(f"{BOX}/files:stat", path=text(n))),
    ("a write", 16 * MIB, 17 * MIB, "data_base64",
     lambda n: post(f"{BOX}/files:write", path="f", data_base64=b64(bytes(n)))),
    ("a batch's entries", 256, 10_000, "entries", lambda n: batch(*[0] * n)),
    ("a batch", 3 * MIB, 16 * MIB, "entries", lambda n: batch(n - len("f"))),
    ("children", 100, 10**30, "count", lambda n: post(f"{BOX}:fork", count=n)),
    ("periodic snapshots", 100, 10**30, "keep", lambda n: post(f"{BOX}:enable_snapshots", keep=n)),
    ("a secret", 8192, MIB, "value", lambda n: secret(value=text(n))),
    ("a secret's hosts", 100, 10_000, "hosts", lambda n: secret(value="v", hosts=hosts(n))),
    ("a pool's slots", 1000, 10**30, "target_ready_slots", lambda n: pool(target_ready_slots=n)),
    ("a pool's rate", 64, 10**30, "refill_per_tick", lambda n: pool(refill_per_tick=n)),
    ("denials", 1000, 10_000, "network_policy.egress.deny", lambda n: policy({"deny": domains(n)})),
    ("exemptions", 100, 10_000, "network_policy.tls_interception_exemptions",
     lambda n: policy(tls_interception_exemptions=domains(n))),
    ("name servers", 10, 10_000, "network_policy.egress.name_servers",
     lambda n: policy({"name_servers": ["192.0.2.1"] * n})),
    ("a rule's ports", 64, 10_000, "network_policy.egress.allow[0].ports",
     lambda n: policy({"allow": [{"domain": "a.test", "ports": [1] * n}]})),
    ("a rule's methods", 32, 10_000, "network_policy.egress.allow[0].methods",
     lambda n: policy({"allow": [{"domain": "a.test", "methods": ["GET"] * n}]})),
    ("a rule's bindings", 16, 10_000,
     "network_policy.network_credential_rules[0].credential_header_bindings", bindings),
    ("bindings", 64, 1024, "network_policy", lambda n: bindings(*map(len, pieces(n, 16)))),
    ("header rules", 100, 10_000, "network_policy.header_rules",
     lambda n: policy(header_rules=[{"host": each} for each in hosts(n)])),
    ("a rule's headers", 32, 10_000, "network_policy.header_rules[0].headers",
     lambda n: headers(**keys(n, []))),
    ("headers' parts", 256, 10_000, "network_policy",
     lambda n: headers(a=[{"credential_reference_id": UUID}] * n)),
    ("a build's tags", 64, 10_000, "publish_tags", lambda n: build(publish_tags=[*keys(n)])),
    ("logins", 100, 5000, "registry_logins", lambda n: logins(hosts(n))),
    ("a password", 64 * KIB, MIB, "registry_logins.a.test.password",
     lambda n: logins(["a.test"], password=text(n))),
    ("stages", 100, 5000, "recipe.stages", lambda n: build({"stages": [SCRATCH] * n})),
    ("steps", 1000, 10_000, "recipe.steps", lambda n: build({"steps": [{"user": "u"}] * n})),
    ("a step's value", 131_071, 20 * MIB, "recipe.steps[0].arg.value",
     lambda n: step(arg={"name": "a", "value": text(n)})),
    ("a step's variables", 256, 10_000, "recipe.steps[0].env.vars",
     lambda n: step(env={"vars": keys(n)})),
    ("a step's sources", 256, 10_000, "recipe.steps[0].copy.sources",
     lambda n: step(copy={"dest": "/", "from_stage": 0, "sources": ["a"] * n})),
    ("a step's packages", 1000, 10_000, "recipe.steps[0].package_install.packages",
     lambda n: step(package_install={"manager": "apt", "packages": ["a"] * n})),
    ("readiness", 3600, 10**30, "recipe.steps[0].set_runtime.ready_timeout_seconds",
     lambda n: step(set_runtime={"ready_timeout_seconds": n})),
]
# fmt: on


@pytest.mark.parametrize(
    ("limit", "far", "field", "of_size"), [pytest.param(*row[1:], id=row[0]) for row in LIMITS]
)
def test_a_request_past_a_limit_is_refused_by_its_field(api, limit, far, field, of_size):
    within = api.request(**of_size(limit))
    assert within.status_code in (200, 201, 202, 404), within.text
    refused = 422 if field.startswith("network_policy") else 400
    for size in (limit + 1, far):
        response = api.request(**of_size(size))
        assert (response.status_code, detail(response, "field")) == (refused, field), response.text
        assert len(response.content) < KIB


@pytest.mark.parametrize(
    ("path", "mib"),
    [
        (f"{BOX}/files:stat", 2),
        (f"{BOX}/commands", 24),
        (f"{BOX}/files:write", 24),
        (f"{BOX}/files:write_batch", 24),
        (f"{BOX}/code/executions", 24),
        (BUILDS, 24),
    ],
    ids=lambda value: str(value).rpartition("/")[2],
)
def test_a_body_past_its_limit_is_refused_and_not_kept(api, path, mib):
    assert api.post(path, content=b"{}".ljust(mib * MIB), headers=JSON).status_code == 422
    endless = itertools.repeat(b" " * MIB, HEADROOM // MIB + 1)
    for content in (b"{}".ljust(mib * MIB + 1), endless):
        response = api.post(path, content=content, headers=JSON)
        assert (response.status_code, f"{mib} MiB" in response.text) == (413, True)


@pytest.mark.parametrize(
    ("path", "mib", "shape", "item"),
    [
        ("/v1/sandboxes", 24, b'{"env":{%s}}', b'"%d":0'),
        ("/v1/sandboxes", 24, b'{"network_policy":{%s}}', b'"%d":0'),
        (f"{BOX}/commands", 24, b'{"command":[%s]}', b"%d"),
        (f"{BOX}/code/executions", 24, b"{%s}", b'"%d":0'),
        (BUILDS, 24, b'{"recipe":{"steps":[{"env":{"vars":{%s}}}]}}', b'"%d":0'),
    ],
    ids=["env", "policy", "command", "code", "build"],
)
def test_a_body_full_of_tiny_mistakes_is_refused(api, path, mib, shape, item):
    def answer(items):
        return api.post(path, content=shape % items, headers=JSON)

    items = b",".join(item % n for n in range(49_990))
    assert answer(items).status_code in (400, 422)
    refused = answer(b",".join([items] * (mib * MIB // (len(items) + 100))))
    assert (refused.status_code, "50000 JSON values" in refused.text) == (413, True)


def test_so_is_one_for_e2bs_api_or_its_agent(api, box):
    body = json.dumps({"envVars": [1] * 500_000}).encode()
    connected = api.post(f"/sandboxes/{box.id}/connect", json={"timeout": 600}).json()
    envd = {"e2b-sandbox-id": box.id, "x-access-token": connected["envdAccessToken"]}
    message = b"\0" + len(body).to_bytes(4) + body
    for refused in (
        api.post("/sandboxes", content=body, headers=JSON),
        api.post("/process.Process/Start", content=message, headers=envd | CONNECT),
    ):
        assert "50000 JSON values" in refused.text


def test_so_is_a_websocket_frame_from_someone_with_no_token(capped, api, box):
    made = session(api, box, "terminal")
    with socket_for(capped, made, additional_headers={}) as client:
        client.send(json.dumps({"type": "attach", "token": [[]] * 400_000}))
        assert "50000 JSON values" in client.recv(60)


def test_neither_text_nor_a_file_counts_as_values(api, box):
    assert api.request(**post(f"{BOX}/code/executions", code="," * MIB)).status_code == 404
    options = {"params": {"path": "/tmp/commas"}, "content": b"," * 60_000, "headers": JSON}
    assert api.put(f"/v1/sandboxes/{box.id}/files", **options).json()["bytes_written"] == 60_000


def test_a_whole_head_past_the_limit_is_refused(capped):
    def answer(size):
        head = b"GET /healthz HTTP/1.1\r\nx: ".ljust(size - 4, b"x") + b"\r\n\r\n"
        with socket.create_connection(("127.0.0.1", httpx.URL(capped.url).port)) as connection:
            connection.sendall(head)
            return connection.recv(12)

    assert [answer(64 * KIB), answer(64 * KIB + 1)] == [b"HTTP/1.1 200", b"HTTP/1.1 400"]


def test_a_longer_wait_is_cut_to_the_limit():
    def wait(seconds):
        request = SimpleNamespace(headers=SimpleNamespace(getlist=lambda _: [f"wait={seconds}"]))
        return Call(request, None, None).wait

    assert [wait(299), wait(301), wait("9" * 5000)] == [299, 300, 300]


def copy_row(home, table, where, count, **changed):
    """Faster than that many requests. `changed` is SQL, in which `n` counts the copies."""
    columns = [row[1] for row in home.query(f"PRAGMA table_info({table})")]
    values = ", ".join(changed.get(name, name) for name in columns)
    home.query(
        "WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < ?) "
        f"INSERT INTO {table} SELECT {values} FROM copies, (SELECT * FROM {table} WHERE {where})",
        count,
    )


@pytest.fixture
def tenant(capped, api):
    """An organization of the test's own, to fill."""
    name = f"tenant{next(_serial)}"
    key = capped.cli("keys", "create", "--admin", "--org", name).stdout.decode().strip()
    with capped.http(key) as client:
        yield client


@pytest.mark.slow
def test_an_organizations_credentials_and_a_page_of_them(capped, tenant):
    first = tenant.request(**secret(value="v")).json()["credential_reference_id"]
    numbered = {"id": "'copy' || n", "request_id": "'copy' || n"}
    copy_row(capped, "credentials", f"id = '{first}'", 99_998, **numbered)
    assert tenant.request(**secret(value="v")).status_code == 201
    refused = tenant.request(**secret(value="v"))
    assert (refused.status_code, "100000 credentials" in refused.text) == (412, True)
    for limit in (1001, 10**30):
        page = tenant.get(SECRETS, params={"limit": limit}).json()
        assert (len(page["data"]), bool(page["next_cursor"])) == (1000, True)


@pytest.mark.slow
def test_an_organizations_templates_and_the_releases_of_one(capped, tenant):
    tenant.post(TEMPLATES, json={"name": "full"}).raise_for_status()
    copy_row(capped, "templates", "name = 'full'", 998, id="'copy' || n", name="'copy' || n")
    assert tenant.post(TEMPLATES, json={"name": "last"}).status_code == 201
    refused = tenant.post(TEMPLATES, json={"name": "more"})
    assert (refused.status_code, "1000 templates" in refused.text) == (412, True)

    shape = json.dumps({"vcpu": 1, "memory_mib": 128, "disk_mib": 16})
    digest = f"sha256:{'0' * 64}"
    releases = "template_releases (template_id, digest, shape, built_at)"
    capped.query(f"INSERT INTO {releases} VALUES ('copy1', ?, ?, 0)", digest, shape)
    copy_row(capped, "template_releases", "true", 999, digest="printf('sha256:%064d', n)")
    tags = "template_tags (template_id, tag, digest)"
    capped.query(f"INSERT INTO {tags} SELECT 'copy1', rowid, digest FROM template_releases")
    refused = tenant.post(f"{TEMPLATES}/copy1/builds", json={"recipe": SCRATCH})
    assert (refused.status_code, "1000 releases" in refused.text) == (412, True)
    refused = tenant.post(f"{TEMPLATES}/copy1:1/tags", json={"tag": "more"})
    assert (refused.status_code, "1000 tags" in refused.text) == (412, True)
    capped.query("DELETE FROM template_tags")
    capped.query("DELETE FROM template_releases")


@pytest.mark.slow
def test_an_organizations_datasets(capped, tenant):
    def put(name):
        return tenant.put(f"/v1/datasets/{name}", content=bytes(10240))

    put("first").raise_for_status()
    copy_row(capped, "datasets", "name = 'first'", 998, key="'copy' || n", name="'copy' || n")
    assert put("last").is_success
    refused = put("more")
    assert (refused.status_code, "1000 datasets" in refused.text) == (412, True)
    assert put("last").is_success  # Replacing one needs no room.
    capped.query("DELETE FROM datasets WHERE key LIKE 'copy%'")


@pytest.mark.slow
def test_warm_pools(api):
    *_, refused = (api.request(**pool(disk_mib=16 + number)) for number in range(101))
    assert (refused.status_code, "100 pools" in refused.text) == (412, True)
    stored = api.get("/admin/api/v1/warm-pools").json()["data"]
    assert len([each for each in stored if each["id"] != "default"]) == 100


def test_an_organizations_snapshots(box):
    box.checkpoint("only")
    with pytest.raises(FailedPreconditionError, match="max_snapshots"):
        box.checkpoint("more")


@pytest.mark.slow
def test_open_ports(api, box):
    ports = [f"/v1/sandboxes/{box.id}/ports/{number}" for number in range(1, 130)]
    *opened, refused = (api.post(f"{port}/open") for port in ports)
    for port in ports[:-1]:
        api.post(f"{port}/close").raise_for_status()
    assert {each.status_code for each in opened} == {200}
    assert (refused.status_code, "128 open ports" in refused.text) == (412, True)


def test_watches(api, box):
    with ExitStack() as stack:

        def watch():
            made = session(api, box, "file-watch", path="/etc")
            url = made["attach"]["events_url"]
            return stack.enter_context(api.stream("GET", url, headers=token_of(made)))

        assert {watch().status_code for _ in range(64)} == {200}
        assert ((refused := watch()).status_code, b"64 file" in refused.read()) == (429, True)


@pytest.fixture
def proxy(api, box):
    yield session(api, box, "port", port=PORT, protocol="http")
    box.ports.close(PORT)


@pytest.mark.slow
def test_connections_to_ports(capped, api, proxy):
    url = capped.url + proxy["attach"]["url"]
    unlimited = httpx.Limits(max_connections=None)
    options = {"headers": token_of(proxy), "limits": unlimited, "timeout": 60, "trust_env": False}
    with httpx.Client(**options) as client, ExitStack() as stack:

        def connect():
            return stack.enter_context(client.stream("GET", f"{url}/forever"))

        assert {connect().status_code for _ in range(256)} == {200}
        assert ((refused := connect()).status_code, b"256 conn" in refused.read()) == (429, True)
    eventually(lambda: api.get(f"{url}/echo", headers=token_of(proxy)).status_code == 200)


@pytest.mark.parametrize(
    ("size", "answer"),
    [(63 * KIB, 200), (64 * KIB + 1, 502), (4 * MIB, 502)],
)
def test_a_guests_response_head(api, proxy, size, answer):
    response = api.get(f"{proxy['attach']['url']}/head/{size}", headers=token_of(proxy))
    assert response.status_code == answer


def test_websocket_messages_to_and_from_a_guest(capped, proxy):
    with socket_for(capped, proxy, "/ws") as client:
        client.recv(60)
        client.send(bytes(2 * MIB + 1))
        with pytest.raises(ConnectionClosed) as closed:
            client.recv(60)
    assert closed.value.rcvd.code == 1009
    for size in (16 * MIB + 1, 2**40):
        with (
            socket_for(capped, proxy, f"/announce/{size}") as client,
            pytest.raises(ConnectionClosed) as closed,
        ):
            client.recv(60)
        assert closed.value.rcvd.code == 1011
