"""Bundles, in a real S3 and in a folder."""

import asyncio
import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
import zstandard

from spacebox.blobs import layout, pieces
from spacebox.blobs import storage as storage_module
from spacebox.blobs.backend import TransientError
from spacebox.blobs.catalog import Catalog
from spacebox.blobs.storage import Storage
from spacebox.blobs.transfers import Transfers
from spacebox.host import files
from spacebox.model.errors import (
    FailedPreconditionError,
    HostError,
    InvalidRequestError,
    NotFoundError,
    UnavailableError,
)
from tests.support.cluster.services import Seaweed
from tests.support.lab.authority import Authority

pytestmark = pytest.mark.cluster

MIB = 1024 * 1024
DAY = 24 * 3600
NAME = "templates/sha256:abc"
KERNEL = os.urandom(5 * MIB + 17)


@pytest.fixture(autouse=True)
def no_cloud(monkeypatch):
    """obstore reads the developer's own variables too."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    with closing(Seaweed(tmp_path_factory.mktemp("seaweed"))) as service:
        yield service.start()


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


class World:
    """Two machines with one storage, which notes what is put and got."""

    def __init__(self, directory, storage):
        self.directory, self.storage = directory, storage
        self.catalog = Catalog(storage)
        self.here, self.there = (Transfers(storage, directory / each) for each in ("here", "there"))
        self.target = directory / "fetched/target"
        self.puts, self.gets = [], []
        self.before_put = self.before_get = None
        put, get = storage._backend.put, storage._backend.get

        async def noted_put(key, data):
            self.puts.append(key)
            if self.before_put:
                await self.before_put(key)
            await put(key, data)

        async def noted_get(key, limit):
            self.gets.append(key)
            if self.before_get:
                await self.before_get(key)
            return await get(key, limit)

        storage._backend.put, storage._backend.get = noted_put, noted_get

    def folder(self, name="source", **contents):
        (folder := self.directory / name).mkdir()
        for file, data in (contents or {"kernel": KERNEL, "disk": b"disk"}).items():
            (folder / file).write_bytes(data)
        return folder

    async def keys(self, *folders):
        folders = folders or ("manifests", "bundles", "shared")
        return sorted([key for each in folders for key in await self.storage.listing(each)])

    async def forge(self, change):
        data = await self.storage.get(layout.manifest(NAME), MIB)
        change(manifest := json.loads(data.partition(b"\n")[2]))
        text = json.dumps(manifest).encode()
        data = hashlib.sha256(text).hexdigest().encode() + b"\n" + text
        await self.storage.put(layout.manifest(NAME), data)


@pytest.fixture
def s3(seaweed, tmp_path):
    return World(tmp_path, Storage.open(f"{seaweed.new_bucket()}/a/prefix", seaweed.env))


@pytest.fixture
def local(tmp_path):
    return World(tmp_path, Storage.open((tmp_path / "the storage").as_uri(), {}))


@pytest.fixture(params=["local", "s3"])
def world(request):
    return request.getfixturevalue(request.param)


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mode) for path in folder.iterdir()}


def age(world, days):
    for path in (world.directory / "the storage").rglob("*"):
        os.utime(path, (when := path.stat().st_mtime - days * DAY, when))


def test_a_bundle_comes_back_as_it_went(world, run):
    source = world.folder(kernel=KERNEL, empty=b"", zeros=bytes(9000), **{"é ?#%": b"\0odd\0"})
    (source / "kernel").chmod(0o444)
    (source / "empty").chmod(0o700)
    run(world.storage.check())
    assert not run(world.catalog.exists(NAME))
    with pytest.raises(NotFoundError):
        run(world.there.fetch(NAME, world.target))
    run(world.here.publish(NAME, source, ["kernel", "empty", "absent"]))
    assert world.puts[-1] == layout.manifest(NAME)
    assert run(world.catalog.exists(NAME))
    run(world.there.fetch(NAME, world.target))
    assert contents(world.target) == contents(source)
    assert world.target.stat().st_mode == source.stat().st_mode
    with pytest.raises(FileExistsError):
        run(world.there.fetch(NAME, world.target))
    run(world.there.fetch(NAME, part := world.directory / "part", only=["zeros", "absent"]))
    assert os.listdir(part) == ["zeros"]


def test_holes_cost_nothing_and_the_rest_is_compressed(local, run):
    source = local.folder(disk=b"")
    written = {0: b"start", 3 * 2**30 + 5: b"text " * MIB, 2**40 - 3: b"end"}
    with (source / "disk").open("r+b") as disk:
        for offset, data in written.items():
            os.pwrite(disk.fileno(), data, offset)
    run(local.here.publish(NAME, source))
    run(local.there.fetch(NAME, local.target))
    with (local.target / "disk").open("rb") as disk:
        assert os.fstat(fd := disk.fileno()).st_size == 2**40
        assert sum(end - start for start, end in files.extents(fd)) < 6 * MIB
        assert all(os.pread(fd, len(data), at) == data for at, data in written.items())
    stored = (local.directory / "the storage").rglob("[0-9]")
    assert sum(path.stat().st_size for path in stored) < MIB / 10


def test_the_catalog_lists_and_deletes_by_name(world, run):
    source, names = world.folder(disk=b"disk"), ["uploads/o", "uploads/o/d", "uploads/other/d"]
    for name in names:
        run(world.here.publish(name, source))
    found = run(world.catalog.names("uploads/"))
    assert sorted(found) == sorted(run(world.catalog.names(""))) == names
    assert all(abs(when - time.time()) < 60 for when in found.values())
    assert list(run(world.catalog.names("uploads/o/"))) == ["uploads/o/d"]
    for name in ("uploads/o", "uploads/o", "uploads/other/d"):
        run(world.catalog.delete(name))
    run(world.there.fetch("uploads/o/d", world.target))
    run(world.catalog.delete("uploads/o/d"))
    assert run(world.keys()) == []


@pytest.mark.parametrize("name", ["", "/a", "a/", "a/../b", "a/_b", "a.manifest/b", "a\n"])
def test_a_bad_name_is_refused(local, run, name):
    with pytest.raises(InvalidRequestError):
        run(local.catalog.delete(name))


def test_publishing_again_stores_nothing_new_but_mends_a_loss(world, run):
    run(world.here.publish(NAME, source := world.folder(), ["kernel"]))
    before = run(world.keys())
    run(world.there.publish(NAME, source, ["kernel"]))
    assert run(world.keys()) == before
    run(world.storage.delete([key for key in before if key.endswith("/0")]))
    run(world.here.publish(NAME, source, ["kernel"]))
    run(Transfers(world.storage, world.directory / "new").fetch(NAME, world.target))
    assert contents(world.target) == contents(source)


def test_a_shared_file_is_read_sent_and_received_once(world, run, monkeypatch):
    source, reads, cut = world.folder(kernel=KERNEL), [], pieces.cut
    monkeypatch.setattr(pieces, "cut", lambda fd: reads.append(fd) or cut(fd))
    places = [world.directory / name for name in "abc"]

    async def main():
        await asyncio.gather(*(world.here.publish(p.name, source, ["kernel"]) for p in places))
        await Transfers(world.storage, world.directory / "here").publish("d", source, ["kernel"])
        await asyncio.gather(*(world.there.fetch(place.name, place) for place in places))
        await world.there.publish("e", places[0], ["kernel"])
        await world.here.fetch("e", world.target)

    run(main())
    assert len(reads) == 2  # For its digest, and then to send it.
    for moved in (world.puts, world.gets):
        assert sum(key.startswith("shared/") and key.endswith("/0") for key in moved) == 1
    assert len({(place / "kernel").stat().st_ino for place in places}) == 1
    assert (world.target / "kernel").samefile(source / "kernel")


def test_a_cached_file_that_was_written_to_is_not_used(local, run):
    run(local.here.publish(NAME, source := local.folder(), ["kernel"]))
    (source / "kernel").write_bytes(b"changed")
    run(local.here.fetch(NAME, local.target))
    assert (local.target / "kernel").read_bytes() == KERNEL


def test_trimming_drops_the_least_recently_used_that_nothing_links_to(local, run):
    def downloads(name):
        local.gets.clear()
        run(local.here.fetch(name, local.target))
        files.remove_tree(local.target)
        return len(local.gets) > 1

    for name in ("linked", "used", "old", "new"):
        run(local.here.publish(name, local.folder(name, big=os.urandom(MIB)), ["big"]))
        if name != "linked":
            files.remove_tree(local.directory / name)
    assert not downloads("used")
    local.here.trim(int(2.5 * MIB))
    assert [downloads(name) for name in ("linked", "used", "new", "old")] == [0, 0, 0, 1]
    local.here.trim(0)
    assert len(os.listdir(local.directory / "here")) == 2
    local.there.trim(0)


@pytest.mark.parametrize("file", ["disk", "kernel"])
@pytest.mark.parametrize(
    "damage",
    [None, b"junk", zstandard.compress(b"other"), zstandard.compress(bytes(64 * MIB))],
    ids=["missing", "junk", "other", "bomb"],
)
def test_damage_is_named_and_leaves_nothing(world, run, file, damage):
    run(world.here.publish(NAME, source := world.folder(), ["kernel"]))
    key = run(world.keys("shared" if file == "kernel" else "bundles"))[0]
    run(world.storage.put(key, damage) if damage else world.storage.delete([key]))
    with pytest.raises(FailedPreconditionError, match=f"`{file}`") as failure:
        run(world.there.fetch(NAME, world.target))
    assert failure.value.details == {"reason": "snapshot_damaged"}
    assert os.listdir(world.target.parent) == []
    run(world.here.publish("later", source, ["kernel"]))
    run(world.there.fetch("later", world.target))


@pytest.mark.parametrize(
    "change",
    [
        *(
            lambda m, name=name: m["files"].update({name: m["files"]["disk"]})
            for name in ("../escaped", "a/b", "..", "", "a\0")
        ),
        lambda m: m["files"]["disk"].update(mode=0o4755),
        lambda m: m["files"]["disk"].update(copy_id="../../other"),
        lambda m: m["files"]["disk"]["content"].update(size=1),
        lambda m: m.clear(),
    ],
)
def test_a_manifest_is_not_trusted(local, run, change):
    run(local.here.publish(NAME, local.folder(disk=b"disk")))
    run(local.forge(change))
    with pytest.raises(FailedPreconditionError, match="damaged"):
        run(local.there.fetch(NAME, local.target))
    assert list(local.target.parent.glob("*")) == []


def test_a_newer_manifest_is_refused_and_keeps_its_files(local, run):
    run(local.here.publish(NAME, local.folder(), ["kernel"]))
    run(local.forge(lambda m: m.update(format=2, files=[m["files"]])))
    with pytest.raises(FailedPreconditionError, match="newer spacebox"):
        run(local.there.fetch(NAME, local.target))
    before = run(local.keys())
    age(local, 9)
    run(local.catalog.collect())
    assert run(local.keys()) == before


def test_collection_takes_only_what_is_old_and_unnamed(world, run, monkeypatch):
    run(world.here.publish(NAME, world.folder(), ["kernel"]))
    kept = run(world.keys())
    run(world.here.publish("gone", world.folder("gone", a=b"a", b=b"b"), ["a"]))
    run(world.storage.delete([layout.manifest("gone")]))  # As if its publish had not ended.
    run(world.storage.put("scratch/left", b"x"))
    everything = run(world.keys())
    run(world.catalog.collect())
    assert run(world.keys()) == everything
    monkeypatch.setattr(layout, "COLLECT_SECONDS", -60)
    run(world.catalog.collect())
    assert (run(world.keys()), run(world.keys("scratch"))) == (kept, [])


@pytest.mark.parametrize("manifest", [None, b"half of it"], ids=["missing", "damaged"])
def test_a_bundle_whose_manifest_is_lost_keeps_its_pieces(local, run, manifest):
    run(local.here.publish(NAME, source := local.folder(), ["kernel"]))
    good = run(local.storage.get(key := layout.manifest(NAME), 2**20))
    run(local.storage.put(key, manifest) if manifest else local.storage.delete([key]))
    age(local, 9)
    run(local.catalog.collect([] if manifest else [NAME]))
    run(local.storage.put(key, good))
    run(local.there.fetch(NAME, local.target))
    assert contents(local.target) == contents(source)


@pytest.mark.parametrize(("days", "copies"), [(0.9, 1), (1.1, 2)])
def test_a_collector_never_takes_the_copy_of_a_publish_under_way(local, run, days, copies):
    run(local.here.publish("first", source := local.folder(), ["kernel"]))
    run(local.catalog.delete("first"))
    age(local, days)

    async def collect_much_later(key):
        if key == layout.manifest(NAME):
            assert sum(each.endswith("/used") for each in await local.keys()) == copies
            age(local, 1.5)
            await local.catalog.collect()

    local.before_put = collect_much_later
    run(local.here.publish(NAME, source, ["kernel"]))
    assert sum(key.endswith("/used") for key in run(local.keys())) == 1
    run(local.there.fetch(NAME, local.target))


def test_a_publish_that_meets_a_delete_is_whole_all_the_same(world, run):
    async def delete_once(key):
        if key == layout.manifest(NAME):
            world.before_put = None
            await world.catalog.delete(NAME)

    world.before_put = delete_once
    run(world.here.publish(NAME, source := world.folder()))
    run(world.there.fetch(NAME, world.target))
    assert contents(world.target) == contents(source)


def test_a_cancelled_transfer_leaves_nothing_that_shows(world, run):
    source = world.folder()

    async def cancelled(transfer, hook):
        reached = asyncio.Event()

        async def hang(key):
            if key.endswith("/1"):
                reached.set()
                await asyncio.Future()

        setattr(world, hook, hang)
        task = asyncio.create_task(transfer)
        await reached.wait()
        task.cancel()
        await asyncio.wait([task])
        setattr(world, hook, None)
        return task.cancelled()

    assert run(cancelled(world.here.publish(NAME, source), "before_put"))
    assert not run(world.catalog.exists(NAME))
    run(world.here.publish(NAME, source, ["kernel"]))
    (world.target.parent / ".fetching-by-a-killed-process").mkdir(parents=True)
    assert run(cancelled(world.there.fetch(NAME, world.target), "before_get"))
    assert os.listdir(world.target.parent) == []
    run(world.there.fetch(NAME, world.target))


def test_each_request_is_retried(local, run):
    async def fail_once(key):
        if (local.puts + local.gets).count(key) % 2:
            raise TransientError("flaky")

    local.before_put = local.before_get = fail_once
    run(local.here.publish(NAME, source := local.folder(), ["kernel"]))
    run(local.there.fetch(NAME, local.target))
    assert contents(local.target) == contents(source)


def test_memory_does_not_grow_with_a_file(seaweed, tmp_path):
    program = """if True:
        import asyncio, os, pathlib, re, sys
        from spacebox.blobs.storage import Storage
        from spacebox.blobs.transfers import Transfers

        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024

        async def main(here=pathlib.Path()):
            await (storage := Storage.open(sys.argv[1], os.environ)).check()
            transfers, before = Transfers(storage, here / "cache"), peak()
            await transfers.publish("big", here / "source")
            await transfers.fetch("big", here / "target")
            print(peak() - before)

        asyncio.run(main())
    """
    (tmp_path / "source").mkdir()
    with (tmp_path / "source/big").open("wb") as big:
        big.writelines([KERNEL] * 50)
    argv = [sys.executable, "-c", program, seaweed.new_bucket()]
    # malloc keeps some of what was freed for each thread, and those depend on the machine.
    env = os.environ | seaweed.env | {"MALLOC_ARENA_MAX": "2"}
    assert int(subprocess.check_output(argv, cwd=tmp_path, env=env)) < 64
    files.remove_tree(tmp_path)


def test_when_s3_hangs_a_whole_queue_fails_soon(s3, seaweed, run, monkeypatch):
    monkeypatch.setattr(storage_module, "RETRY_SECONDS", 3)
    source, count = s3.folder(), 40

    async def main():
        async def freeze(key):
            seaweed.signal(signal.SIGSTOP)

        s3.before_put = freeze
        queue = (s3.here.publish(f"n{each}", source, ["kernel"]) for each in range(count))
        return await asyncio.gather(*queue, return_exceptions=True)

    began = time.monotonic()
    try:
        assert all(isinstance(each, UnavailableError) for each in run(main()))
    finally:
        seaweed.signal(signal.SIGCONT)
    assert time.monotonic() - began < 10


def test_a_bundle_outlives_an_outage(s3, seaweed, run, monkeypatch):
    run(s3.here.publish(NAME, source := s3.folder(), ["kernel"]))
    seaweed.stop()
    try:
        with monkeypatch.context() as patch:
            patch.setattr(storage_module, "RETRY_SECONDS", 0.5)
            for work in (s3.there.fetch(NAME, s3.target), s3.catalog.names("")):
                with pytest.raises(UnavailableError):
                    run(work)
            with pytest.raises(HostError, match="refused"):
                run(s3.storage.check())
    finally:
        seaweed.start()
    run(s3.there.fetch(NAME, s3.target))
    assert contents(s3.target) == contents(source)


def test_a_check_names_the_cause(seaweed, run, tmp_path, monkeypatch):
    wrong = Storage.open(seaweed.new_bucket(), seaweed.env | {"AWS_SECRET_ACCESS_KEY": "wrong"})
    with pytest.raises(HostError, match="SignatureDoesNotMatch"):
        run(wrong.check())
    with pytest.raises(UnavailableError, match="NoSuchBucket"):
        run(Catalog(Storage.open("s3://no-such-bucket", seaweed.env)).exists(NAME))
    monkeypatch.setattr(storage_module, "RETRY_SECONDS", 0.5)
    (tmp_path / "file").touch()
    with pytest.raises(HostError, match="Not a directory"):
        run(Storage.open((tmp_path / "file/folder").as_uri(), {}).check())


@pytest.mark.parametrize("url", ["", "/path", "file://path", "gs://b", "s3://", "s3://k:hunter@b"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(HostError, match=r"must be like s3://BUCKET/PREFIX or file:///PATH$"):
        Storage.open(url, {})


def test_a_web_identity_is_traded_for_keys(seaweed, run, tmp_path, monkeypatch):
    class Sts(BaseHTTPRequestHandler):
        def do_POST(self):
            query = parse_qs(urlsplit(self.path).query)
            known = (query["WebIdentityToken"], query["RoleArn"]) == (["hunter"], ["role"])
            keys = f"""<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult>
                <Credentials><SessionToken></SessionToken>
                <AccessKeyId>{seaweed.env["AWS_ACCESS_KEY_ID"]}</AccessKeyId>
                <SecretAccessKey>{seaweed.env["AWS_SECRET_ACCESS_KEY"]}</SecretAccessKey>
                <Expiration>2999-01-01T00:00:00Z</Expiration></Credentials>
                </AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"""
            body = (keys if known else "<Error><Code>AccessDenied</Code></Error>").encode()
            self.send_response(200 if known else 403)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    authority = Authority(tmp_path, "root")
    (tmp_path / "token").write_text("hunter")
    with ThreadingHTTPServer(("127.0.0.1", 0), Sts) as sts:
        tls = authority.context("127.0.0.1", h2=False)
        sts.socket = tls.wrap_socket(sts.socket, server_side=True)
        threading.Thread(target=sts.serve_forever, daemon=True).start()
        address = f"https://127.0.0.1:{sts.server_port}"
        environ = {
            "AWS_ENDPOINT_URL": seaweed.env["AWS_ENDPOINT_URL"],
            "AWS_ENDPOINT_URL_STS": address,
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": address,  # So that no fallback leaves the test.
            "AWS_CA_BUNDLE": str(authority.file),
            "AWS_WEB_IDENTITY_TOKEN_FILE": str(tmp_path / "token"),
            "AWS_ROLE_ARN": "role",
        }
        try:
            run(Storage.open(url := seaweed.new_bucket(), environ).check())
            monkeypatch.setattr(storage_module, "RETRY_SECONDS", 2)
            with pytest.raises(HostError, match="AccessDenied") as failure:
                run(Storage.open(url, environ | {"AWS_ROLE_ARN": "other"}).check())
            assert "hunter" not in failure.value.message
        finally:
            sts.shutdown()


def test_the_catalog_needs_nothing_of_a_host():
    program = "import sys, spacebox.blobs.catalog; sys.exit('spacebox.host' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
