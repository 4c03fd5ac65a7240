"""The registry client in its jail, the real gateway and a real registry, all inside the lab."""

import asyncio
import base64
import functools
import json
import os
import re
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.gateway.policy import decisions
from spacebox.gateway.policy.errors import DeniedError
from spacebox.host import files
from spacebox.host.isolation.jail import Jail
from spacebox.images.oci.convert import Converter
from spacebox.images.templates import Manifest
from spacebox.model.errors import (
    FailedPreconditionError,
    ForbiddenError,
    InvalidRequestError,
    NotFoundError,
    SpaceboxError,
    UnavailableError,
)
from spacebox.model.network import hostnames
from spacebox.model.network.policy import NetworkPolicy
from spacebox.model.network.rules import compile_policy
from spacebox.model.sandbox.spec import MIB
from spacebox.model.templates.references import ImagePull, parse
from spacebox.node.host_assets import host_arch
from spacebox.node.network.gateway_process import GatewayProcess
from spacebox.node.network.manager import Network
from spacebox.node.network.upstream_config import operator_rules
from spacebox.node.pulls.image_cache import ImageCache
from spacebox.node.pulls.puller import Puller
from spacebox.node.pulls.registry import Registries
from tests.integration.images.reading import paths
from tests.support import oci
from tests.support.lab.namespaces import INWARD, LISTED, PROXY, A
from tests.support.lab.servers import answering, response
from tests.support.lab.world import ALLOWED, API_PORT, SETTINGS
from tests.support.oci import FOREIGN, LOGIN, Image, Index, Registry, file, layer, whiteout

IMAGE = Image([layer(file("a"), file("b")), layer(whiteout("b"))], {"User": "app"})
LOCAL, GUARDED, PUBLIC = "127.0.0.1:5000", "localhost:5001", f"{ALLOWED}:5000"
TAG = "/v2/app/manifests/latest"
OPENED = {"private_registries": [LOCAL, GUARDED], "insecure_registries": [LOCAL, GUARDED]}


@pytest.fixture(scope="module")
def registries(shared_lab, tmp_path_factory):
    home, certificate = tmp_path_factory.mktemp("registries"), shared_lab.authority.issue(ALLOWED)
    public = Registry(home / "public", certificate=certificate, listen=f"{A}:5000")
    local = Registry(home / "local", listen=LOCAL)
    guarded = Registry(home / "guarded", login=True, listen="127.0.0.1:5001")
    with ExitStack() as stack:
        for registry in (public, local, guarded):
            with (shared_lab.internet if registry is public else shared_lab.host).entered():
                stack.enter_context(registry).push("team/app:1", IMAGE)
        yield SimpleNamespace(local=local, guarded=guarded)


@pytest.fixture
def host(lab, registries, jailer, work, tmp_path):
    """Makes a puller, with a gateway, for these settings."""

    @asynccontextmanager
    async def make(environment=None, roots=lab.authority, **options):
        settings, pem = Settings(**SETTINGS | options), roots.file.read_text()
        process = GatewayProcess(tmp_path / "gateway", jailer, 512, 60)
        network = Network(process, operator_rules(settings, environment or {}, API_PORT, pem))
        async with network.running():
            yield Host(Registries(jailer, network, settings, pem), work)
        assert Jail.find(process.directory) is None, "a pull is still plugged in"
        assert not list(work.glob("builds/*"))
        for path in work.iterdir():
            files.remove_tree(path)

    return make


class Host:
    def __init__(self, registries, home):
        self.paths, settings = Paths(home, home), registries.settings
        converter = Converter(registries.jailer, host_arch(), settings)
        cache = ImageCache(self.paths, settings.max_image_mib)
        self.puller, self.lines = Puller(registries, converter, cache), []

    async def pull(self, text, login=None, *, always_check=True, owner="org"):
        """The converted image is then `target`."""
        pull = ImagePull(owner, str(parse(text)), login, always_check)
        async with self.puller.image(pull, self.lines.append) as (key, pulled):
            self.target = self.paths.pulled_images / key / "template"
            return pulled

    async def resolve(self, text, login=None):
        return (await self.pull(text, login)).digest

    def clear(self):
        self.puller.cache.clear("org")


def synchronously(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run


def serve(lab, site, image):
    """Makes a site a registry whose answers a test can change."""
    site.context = lab.http1_only
    headers = {"content_type": image.media_type, "docker_content_digest": image.digest}
    for label in ("latest", image.digest):
        site.routes[f"/v2/app/manifests/{label}"] = answering(image.manifest, **headers)
    for blob in image.blobs:
        site.routes[f"/v2/app/blobs/{oci.digest_of(blob)}"] = answering(blob)
    return f"/v2/app/blobs/{oci.digest_of(image.stored_layers[0])}"


@synchronously
async def test_a_tag_a_digest_and_an_index_are_pulled(host, registries):
    ours = Image([layer(file("ours"))], compression="zstd")
    theirs = Image([layer(file("theirs"))], architecture=FOREIGN)
    index = Index([theirs, ours])
    async with host(**OPENED) as at:
        assert await at.resolve(f"{LOCAL}/team/app:1") == IMAGE.digest
        await at.pull(f"{LOCAL}/team/app:other@{IMAGE.digest}")
        assert (paths(at.target), Manifest.read(at.target.parent).user) == ({"a"}, "app")
        assert at.lines[0].endswith("2 of 2 layers, 0.0 MiB")
        name = registries.local.push("both", index)
        assert await at.resolve(name) == index.digest
        await at.pull(name)
        assert paths(at.target) == {"ours"}
        for image in (theirs, Index([theirs])):
            with pytest.raises(InvalidRequestError, match=f"is for linux/{FOREIGN}"):
                await at.pull(registries.local.push("foreign", image))
        for name in ("team/app:denied", "unauthorized", f"team/app@{ours.digest}"):
            with pytest.raises(NotFoundError, match="there is no image"):
                await at.resolve(f"{LOCAL}/{name}")


@synchronously
async def test_only_the_given_login_is_used(host, tmp_path, monkeypatch):
    secret = base64.b64encode(":".join(LOGIN).encode()).decode()
    (logins := tmp_path / "auth.json").write_text(
        json.dumps({"auths": {GUARDED: {"auth": secret}}})
    )
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(logins))
    name = f"{GUARDED}/team/app@{IMAGE.digest}"
    async with host(**OPENED) as at:
        await at.pull(name, LOGIN)
        assert paths(at.target) == {"a"}
        with pytest.raises(ForbiddenError, match="refused a pull with no login"):
            await at.resolve(name)
        with pytest.raises(ForbiddenError, match="refused the login"):
            await at.resolve(name, (LOGIN[0], "wrong"))


@synchronously
async def test_refused_addresses_stay_refused(host, lab, registries):
    metadata, own_api = INWARD["metadata"], f"127.0.0.1:{API_PORT}"
    listed = {"private_registries": [metadata, own_api, "127.0.0.1:8080", "127.0.0.1:1"]}
    before = registries.local.log
    async with host(**listed, insecure_registries=[LOCAL, "127.0.0.1:8080"]) as at:
        for registry, problem in {
            LOCAL: rf"\(loopback\).* list {LOCAL} in private_registries",
            "localhost:5000": "list localhost:5000 in private_registries",
            "listed.example.com": "in private_registries",  # egress_allow_ranges is not enough.
            metadata: r"\(metadata\), which private_registries can't open",
            own_api: "spacebox's own API",
        }.items():
            with pytest.raises(ForbiddenError, match=problem):
                await at.resolve(f"{registry}/team/app:1")
        assert registries.local.log == before
        assert lab.inside.connections == []
        with pytest.raises(UnavailableError, match="Connection refused"):
            await at.resolve("127.0.0.1:1/app")
        with pytest.raises(UnavailableError, match=r"not known|resolution"):
            await at.resolve("absent.example.com/app")


@synchronously
async def test_mirrors_pins_and_listed_names_are_reached(host, lab):
    for site in (lab.inside, lab.a):
        serve(lab, site, IMAGE)
    async with host(private_registries=["listed.example.com"]) as at:
        for name in ("mirror", "pinned", "listed"):
            assert await at.resolve(f"{name}.example.com/app") == IMAGE.digest
        with pytest.raises(ForbiddenError, match="private_registries"):
            await at.resolve("listed.example.com:8443/app")


def test_private_registries_open_nothing_to_sandboxes():
    operator = operator_rules(Settings(private_registries=[LISTED]), {}, API_PORT, "")
    ruleset = compile_policy(NetworkPolicy(egress={"default_action": "allow"}))
    dial = (
        operator,
        decisions.Target(LISTED, 443),
        None,
        decisions.Peer(hostnames.as_address(LISTED)),
    )
    decisions.check_peer(replace(ruleset, registries=((LISTED, None),)), *dial)
    with pytest.raises(DeniedError):
        decisions.check_peer(ruleset, *dial)


@synchronously
async def test_a_registry_cannot_send_a_pull_inward(host, lab):
    inward = "https://beside-the-mirror.example.com"
    blob = serve(lab, lab.a, IMAGE)
    serve(lab, lab.f, IMAGE)
    async with host() as at:
        outward = f"https://f.example.net{blob}"
        lab.a.routes[blob] = answering(b"", "307 Elsewhere", location=outward)
        await at.pull(f"{ALLOWED}/app")
        assert lab.f.saw(blob)

        at.clear()
        lab.a.routes[blob] = answering(b"", "307 Elsewhere", location=f"{inward}{blob}")
        with pytest.raises(ForbiddenError, match="beside-the-mirror"):
            await at.pull(f"{ALLOWED}/app")

        foreign, manifest = replace(IMAGE), json.loads(IMAGE.manifest)
        manifest["layers"][0]["urls"] = ["http://127.0.0.1:8080/layer"]
        foreign.manifest = json.dumps(manifest).encode()
        lab.a.routes[serve(lab, lab.a, foreign)] = answering(b"", "404 Not Found")
        with pytest.raises(NotFoundError):
            await at.pull(f"{ALLOWED}/app")

        realm = f'Bearer realm="{inward}/token"'
        lab.a.routes[TAG] = answering(b"", "401 Unauthorized", www_authenticate=realm)
        with pytest.raises(ForbiddenError, match="beside-the-mirror"):
            await at.resolve(f"{ALLOWED}/app")
    assert lab.inside.connections == lab.own.connections == []


@synchronously
async def test_a_certificate_is_verified_unless_the_registry_is_listed(host, lab):
    async with host(private_registries=[LOCAL]) as at:
        await at.pull(f"{PUBLIC}/team/app:1")
        with pytest.raises(ForbiddenError, match=f"list {LOCAL} in insecure_registries"):
            await at.resolve(f"{LOCAL}/team/app:1")
    async with host(roots=lab.stranger, insecure_registries=[f"{A}:5000"]) as at:
        with pytest.raises(ForbiddenError, match="certificate verify failed"):
            await at.resolve(f"{PUBLIC}/team/app:1")
        assert await at.resolve(f"{A}:5000/team/app:1") == IMAGE.digest


@synchronously
async def test_the_operators_proxy_carries_a_pull(host, lab):
    async with host({"HTTPS_PROXY": f"http://user:p%40ss@{PROXY}:3128"}) as at:
        assert await at.resolve(f"{PUBLIC}/team/app:1") == IMAGE.digest
    assert set(lab.proxy.lines) == {f"CONNECT {PUBLIC}"}


@synchronously
async def test_a_registry_cannot_fill_the_disk_or_forge_a_layer(host, lab):
    def endless(limit):
        def route(_, connection):
            connection.sendall(response(None) + bytes(limit))
            connection.recv(1)

        return route

    async with host(max_image_mib=2) as at:
        blob = serve(lab, lab.a, Image([layer(file("a", bytes(2 * MIB)))], compression=None))
        with pytest.raises(InvalidRequestError, match="max_image_mib"):
            await at.pull(f"{ALLOWED}/app")
        assert not lab.a.saw(blob)

        image = Image([layer(file("big", bytes(MIB))), layer(file("small"))], compression=None)
        blob = serve(lab, lab.a, image)
        lab.a.routes[blob] = answering(image.layers[0].replace(b"big", b"bog"))
        with pytest.raises(InvalidRequestError, match="does not match its digest"):
            await at.pull(f"{ALLOWED}/app")
        lab.a.routes[blob] = endless(4 * MIB)
        with pytest.raises(InvalidRequestError, match="more than the image's manifest"):
            await at.pull(f"{ALLOWED}/app")


@synchronously
async def test_a_token_goes_to_the_registry_alone(host, lab):
    blob, routes = serve(lab, lab.a, IMAGE), dict(lab.a.routes)
    serve(lab, lab.f, IMAGE)
    routes[blob] = answering(b"", "307 Elsewhere", location=f"https://f.example.net{blob}")
    challenge = f'Bearer realm="https://{ALLOWED}/token",service="hub",scope="other"'
    refuse = answering(b"", "401 Unauthorized", www_authenticate=challenge)

    def guarded(request, connection):
        granted = request.header("authorization") == "Bearer granted"
        return (routes[request.target] if granted else refuse)(request, connection)

    lab.a.routes = {"*": guarded, "/token": answering(b'{"access_token": "granted"}')}
    async with host() as at:
        await at.pull(f"{ALLOWED}/app", LOGIN)
    asked = lab.a.saw("/token")[0]
    assert asked.target == "/token?scope=repository%3Aapp%3Apull&service=hub"
    assert base64.b64decode(asked.header("authorization")[6:]).decode() == ":".join(LOGIN)
    assert [each.header("authorization") for each in lab.f.requests] == [None]


@synchronously
async def test_a_redirect_cannot_ask_for_the_login_or_drop_tls(host, lab):
    blob, lab.f.context = serve(lab, lab.a, IMAGE), lab.http1_only
    challenge = 'Bearer realm="https://f.example.net/token"'
    lab.f.routes["*"] = answering(b"", "401 Unauthorized", www_authenticate=challenge)
    async with host() as at:
        for scheme, problem in (("https", "refused the login"), ("http", "to plain HTTP")):
            location = f"{scheme}://f.example.net/blob"
            lab.a.routes[blob] = answering(b"", "307 Elsewhere", location=location)
            with pytest.raises(SpaceboxError, match=problem):
                await at.pull(f"{ALLOWED}/app", LOGIN)
    assert {(x.target, x.header("authorization")) for x in lab.f.requests} == {("/blob", None)}


@synchronously
async def test_a_cached_image_does_not_wait_behind_pulls(host, lab, registries, monkeypatch):
    monkeypatch.setattr("spacebox.node.pulls.puller._CHECKS_AT_ONCE", 1)
    asked, loop = asyncio.Event(), asyncio.get_running_loop()

    def stall(_, connection):
        loop.call_soon_threadsafe(asked.set)
        return not connection.recv(1)

    lab.a.routes[serve(lab, lab.a, IMAGE)] = stall
    async with host(**OPENED, max_pulls=1) as at:
        await at.pull(cached := f"{LOCAL}/team/app:1")
        pulls = [asyncio.create_task(at.pull(f"{ALLOWED}/app", owner=each)) for each in "ab"]
        await asyncio.wait_for(asked.wait(), 60)
        assert await at.resolve(cached) == IMAGE.digest
        assert all(each.cancel() for each in pulls)
        await asyncio.wait(pulls)


@synchronously
async def test_callers_share_one_pull_and_a_tag_is_checked_by_head(host, lab):
    def asked():
        seen, lab.a.requests = lab.a.requests, []
        return sorted(f"{each.method} {each.target.split('/')[3]}" for each in seen)

    name, moved = f"{ALLOWED}/app", replace(IMAGE, layers=[*IMAGE.layers, layer(file("c"))])
    serve(lab, lab.a, IMAGE)
    async with host() as at:
        await asyncio.gather(*(at.pull(name, always_check=False) for _ in range(20)))
        assert asked() == [*["GET blobs"] * 3, "GET manifests", *["HEAD manifests"] * 2]
        assert at.lines.count("unpacking the layers") == 20
        await at.pull(name)
        await at.pull(f"{name}@{IMAGE.digest}", always_check=False)
        assert asked() == ["HEAD manifests"]

        serve(lab, lab.a, moved)
        assert (await at.pull(name, always_check=False)).digest == IMAGE.digest
        assert (await at.pull(name)).digest == moved.digest
        assert asked().count("GET blobs") == 2, "its config and its one new layer"
        await at.pull(name, owner="another")
        assert asked().count("GET blobs") == 4


@synchronously
async def test_the_cache_stands_in_for_a_registry_that_is_down_or_limits_pulls(host, lab):
    name, moved = f"{ALLOWED}/app", replace(IMAGE, config={"User": "newer"})
    serve(lab, lab.a, IMAGE)
    async with host(image_check_seconds=0) as at:
        assert (await at.pull(name)).warning is None
        serve(lab, lab.a, moved)
        for path, route, why in (
            (f"/v2/app/manifests/{moved.digest}", answering(b"", "429 Slow"), "limits pulls"),
            (TAG, answering(b"", "503 Away"), "answered 503"),
            (TAG, lambda *_: True, "closed connection"),
        ):
            lab.a.routes[path] = route
            pulled = await at.pull(name, always_check=False)
            assert pulled.digest == IMAGE.digest
            assert re.match(
                f"using the cached {name}:latest, last confirmed .*{why}", pulled.warning
            )
        with pytest.raises(UnavailableError):
            await at.pull(name, owner="another")
        lab.a.routes[TAG] = answering(b"", "404 Not Found")
        with pytest.raises(NotFoundError):
            await at.pull(name)


@synchronously
async def test_a_download_that_breaks_off_is_tried_again(host, lab):
    blob, data = serve(lab, lab.a, IMAGE), IMAGE.stored_layers[0]

    def break_off(_, connection):
        lab.a.routes[blob] = answering(data)
        return not connection.sendall(response(data)[:-5])

    lab.a.routes[blob] = break_off
    async with host() as at:
        await at.pull(f"{ALLOWED}/app")
    assert len(lab.a.saw(blob)) == 2


@synchronously
async def test_mirrors_come_first_and_get_no_login(host, lab, registries):
    serve(lab, lab.a, IMAGE)
    mirrored = registries.local.push("proxy/app", Image([layer(file("mirrored"))]))
    mirrors = {ALLOWED: ["https://f.example.net", mirrored.removesuffix("/app")]}
    lab.f.routes["*"] = answering(b"", "401 Unauthorized", www_authenticate="Basic")
    async with host(registry_mirrors=mirrors, insecure_registries=[LOCAL]) as at:
        await at.pull(f"{ALLOWED}/app", LOGIN)
        assert (paths(at.target), lab.a.requests) == ({"mirrored"}, [])
        await at.pull(f"{ALLOWED}/app@{IMAGE.digest}", LOGIN)
        assert paths(at.target) == {"a"}
        with pytest.raises(ForbiddenError, match="private_registries"):
            await at.pull(mirrored)
    assert {each.header("authorization") for each in lab.f.requests} == {None}


@synchronously
async def test_a_pull_hides_its_login_and_can_be_cancelled(host, lab, work):
    asked, loop = asyncio.Event(), asyncio.get_running_loop()

    def stall(_, connection):
        loop.call_soon_threadsafe(asked.set)
        return not connection.recv(1)

    lab.a.routes[serve(lab, lab.a, IMAGE)] = stall
    async with host() as at:
        pull = asyncio.create_task(at.pull(f"{ALLOWED}/app", LOGIN))
        await asyncio.wait_for(asked.wait(), 60)
        (jail,) = filter(None, map(Jail.find, work.glob("builds/*/*")))
        secret = base64.b64encode(":".join(LOGIN).encode())
        assert LOGIN[1] in jail.reach("/job.json").read_text()
        assert set(os.listdir(jail.reach("/etc"))) == {"ld.so.cache", "resolv.conf"}
        processes = (Path(f"/proc/{each.pid}") for each in (jail.monitor, jail.program))
        public = [each / name for each in processes for name in ("cmdline", "environ")]
        for path in (*public, *filter(Path.is_file, work.rglob("*"))):
            with suppress(FileNotFoundError):
                assert not re.search(b"%s|%s" % (secret, LOGIN[1].encode()), path.read_bytes())
        while pull.cancel():
            await asyncio.wait([pull], timeout=0.001)
        assert pull.cancelled()
        assert not list(at.paths.pulled_images.glob("*"))


@synchronously
async def test_a_host_that_cannot_pull_says_so(jailer, tmp_path):
    at = Host(Registries(jailer, Network(None, None), Settings(), ""), tmp_path)
    with pytest.raises(FailedPreconditionError, match="no gateway"):
        await at.resolve(f"{LOCAL}/app")
