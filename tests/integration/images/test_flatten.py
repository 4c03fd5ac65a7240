"""Layers become a squashfs, in real jails."""

import asyncio
import itertools
import os
import random
import shutil
import subprocess
import tarfile
import time

import pytest

from spacebox.config.settings import Settings
from spacebox.host.isolation.jail import Jail
from spacebox.images.debian import squashfs_command
from spacebox.images.oci.convert import Converter
from spacebox.model.errors import HostError, InvalidRequestError
from spacebox.model.sandbox.spec import MIB
from spacebox.node.host_assets import host_arch
from tests.integration.images.reading import content, extract, listing, paths
from tests.support.oci import (
    device,
    directory,
    entry,
    file,
    hard_link,
    layer,
    opaque,
    symlink,
    whiteout,
)

CAPABILITY = b"\1\0\0\2\0\x20" + bytes(14)
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can extract these")


@pytest.fixture
def flatten(jailer, work, tmp_path):
    numbers = itertools.count()

    def run(*layers, base=None, **settings):
        files = [tmp_path / f"layer{next(numbers)}" for _ in layers]
        for path, data in zip(files, layers, strict=True):
            path.write_bytes(layer(*data) if isinstance(data, list) else data)
            path.chmod(0o400)
        target = tmp_path / f"image{next(numbers)}"
        converter = Converter(jailer, host_arch(), Settings(**settings))
        try:
            asyncio.run(converter.flatten(base, files, work, target))
        except Exception:
            assert not target.exists()
            raise
        return target

    return run


def header_only(name, size, kind=tarfile.REGTYPE, **fields):
    return entry(name, kind, size=size, **fields)[0].tobuf(tarfile.PAX_FORMAT)


def test_nothing_makes_an_empty_root_that_is_ours(flatten):
    image = flatten()
    assert [each[:3] for each in listing(image).values()] == [("drwxr-xr-x", 0, 0)]
    assert (image.stat().st_uid, image.stat().st_mode & 0o777) == (os.geteuid(), 0o444)
    assert b"Compression lz4" in subprocess.check_output(["unsquashfs", "-s", image])
    assert paths(flatten([file("a")], base=image)) == {"a"}


@needs_root
@pytest.mark.parametrize("through_a_base", [False, True])
def test_metadata_survives(flatten, through_a_base):
    long_name, odd_name = "/".join(["d" * 255] * 4), "caf\udce9 \n" + "x" * 120
    xattrs = {"security.capability": CAPABILITY, "user.binary": b"\0\xff\n=", "user.empty": b""}
    xattrs |= {f"user.{n}": b"v" * n for n in range(70, 82)}  # Records of around 100 bytes.
    overlay = {"trusted.overlay.opaque": b"y", "system.posix_acl_access": b"?"}
    image = flatten(
        [
            directory(".", 0o700, uid=5),
            file("z/su", "su", mode=0o6755, uid=4_000_000_000, gid=3_000_000, mtime=1234.5),
            file("ping", "ping", xattrs=xattrs | overlay),
            directory("tmp", 0o1777, xattrs={"trusted.kept": b"1"} | overlay, mtime=-5),
            *(hard_link("a", "z/su"), hard_link(long_name, "/a"), hard_link("pong", "ping")),
            *(file(odd_name, "odd"), symlink("far", "t" * 4000), hard_link("further", "far")),
            *(device("disk", 300, 70000, tarfile.BLKTYPE), entry("fifo", tarfile.FIFOTYPE)),
        ]
    )
    root = extract(flatten(base=image) if through_a_base else image)

    def attributes(path):
        return {name: os.getxattr(root / path, name) for name in os.listxattr(root / path)}

    su = (root / "z/su").stat()
    assert (su.st_mode, su.st_uid, su.st_gid) == (0o106755, 4_000_000_000, 3_000_000)
    assert (su.st_mtime, su.st_nlink) == (1234, 3)
    assert (root / long_name).samefile(root / "a")
    assert attributes("ping") == attributes("pong") == xattrs
    assert attributes("tmp") == {"trusted.kept": b"1"}
    assert ((root / "tmp").stat().st_mode, (root / "tmp").stat().st_mtime) == (0o41777, 0)
    assert (root / odd_name).read_text() == "odd"
    assert os.readlink(root / "further") == "t" * 4000
    assert (root / "disk").stat().st_rdev == os.makedev(300, 70000)
    assert (root / "fifo").is_fifo()
    assert (root.stat().st_mode, root.stat().st_uid, root.stat().st_mtime) == (0o40755, 0, 0)


def test_the_same_tree_gives_the_same_bytes_however_it_was_layered(flatten):
    first = [file(f"d{n % 7}/{n}", os.urandom(n * 700)) for n in range(300)]
    second = [whiteout("d3"), file("new", "new"), hard_link("link", "d1/1")]
    at_once = flatten(first, second).read_bytes()
    assert flatten(second, base=flatten(first)).read_bytes() == at_once
    assert flatten(first).read_bytes() != at_once


def test_whiteouts_hide_lower_layers_alone(flatten):
    names = ["gone", "tree/a/b", "early/old", "late/old", "late/sub/old", "both/old", "zero", "k"]
    image = flatten(
        [
            *(whiteout("gone"), whiteout("tree"), whiteout("never/was"), whiteout("k/below")),
            *(opaque("early"), file("early/new"), file("late/sub/new"), opaque("late")),
            *(file("both/new"), whiteout("both"), file("own"), whiteout("own")),
            *(device("zero", 0, 0), device("null", 1, 3), file(".wh..wh.plnk/1")),
        ],
        base=flatten([file(name) for name in names]),
    )
    assert paths(image) == {
        *("early", "early/new", "late", "late/sub", "late/sub/new", "both", "both/new"),
        *("own", "null", "k"),
    }
    assert paths(flatten([file("new"), opaque(".")], base=image)) == {"new"}


def test_a_hard_link_outlives_its_target(flatten):
    image = flatten(
        [file("a", "first"), hard_link("b", "a"), file("c", "kept"), hard_link("d", "c")],
        [file("a", "second"), hard_link("e", "c"), hard_link("d", "d")],
        [whiteout("c")],
    )
    found = {name: content(image, name) for name in paths(image)}
    assert found == {"a": b"second", "b": b"first", "d": b"kept", "e": b"kept"}


def test_entries_replace_those_of_other_kinds(flatten):
    image = flatten(
        [file("x/old"), file("y"), file("kept/old"), file("twice", "1"), file("twice", "2")],
        [file("x"), file("y/implied"), directory("kept", 0o700, uid=9)],
        [directory("x"), file("x/new"), file("kept/new")],
    )
    assert paths(image) == {"x", "x/new", "y", "y/implied", "kept", "kept/old", "kept/new", "twice"}
    assert listing(image)["kept"][:2] == ("drwx------", 9)
    assert listing(image)["y"][:2] == ("drwxr-xr-x", 0)
    assert content(image, "twice") == b"2"


def test_symbolic_links_are_followed_inside_the_image_alone(flatten, tmp_path):
    (outside := tmp_path / "outside").mkdir(mode=0o777)
    (outside / "secret").write_text("secret")
    lower = [
        *(file("usr/lib/old"), file("usr/lib/gone"), symlink("lib", "usr/lib")),
        *(symlink("lib2", "/usr/lib"), symlink("lib3", "usr/lib"), symlink("up", "../../..")),
        symlink("out", str(outside)),
    ]
    upper = [
        *(file("lib/new"), whiteout("lib/gone"), hard_link("same", "lib/old"), file("up/top")),
        *(directory("lib2"), opaque("lib2"), opaque("lib3"), file("/absolute")),
        *(file("out/planted"), whiteout("out/secret")),
    ]
    found = listing(flatten(lower, upper))
    assert {path for path in found if "lib" in path} == {
        *("lib", "lib2", "lib3", "usr/lib", "usr/lib/old", "usr/lib/new")
    }
    assert [found[name].mode[0] for name in ("lib", "lib2", "lib3")] == ["l", "d", "d"]
    assert {"top", "absolute", "same", f"{outside}/planted"[1:]} <= set(found)
    assert os.listdir(outside) == ["secret"]
    with pytest.raises(InvalidRequestError, match="hard link to something that is no file"):
        flatten(lower, [hard_link("stolen", "out/secret")])


@pytest.mark.parametrize("options", ["gnu", "pax 0.0", "pax 0.1", "pax 1.0"])
def test_sparse_files_are_filled_in_and_count_in_full(flatten, tmp_path, options):
    with (source := tmp_path / ("s" * 120)).open("wb") as sparse:
        for n in range(1, 60):
            os.pwrite(sparse.fileno(), b"%d" % n, n * 32768)
        sparse.truncate(3 * MIB)
    format, *version = options.split()
    argv = ["tar", "-cS", f"--format={format}", *(f"--sparse-version={v}" for v in version)]
    tar = subprocess.check_output([*argv, "-C", tmp_path, source.name])
    assert len(tar) < MIB
    assert content(flatten(tar), source.name) == source.read_bytes()
    with pytest.raises(InvalidRequestError, match="max_image_mib"):
        flatten(tar, max_image_mib=2)


REFUSED = {
    "has .. in its name": layer(file("a/../../b")),
    "whiteout of no name": layer(file("a/.wh...")),
    "too many symbolic links": layer(symlink("a", "b"), symlink("b", "a"), file("a/c")),
    "hard link to something": layer(directory("d"), hard_link("a", "d")),
    "over 255 bytes": layer(file("n" * 256)),
    "over 4095 bytes": layer(symlink("s", "d/" * 1500), file("s/" + "e/" * 1000 + "f")),
    "owner or group": layer(file("a", uid=2**32)),
    "impossible target": layer(symlink("a", "")),
    "unknown type": layer(entry("a", b"M")),
    "KiB of extended attributes": layer(file("a", xattrs={"user.a": bytes(70_000)})),
    "not a tar": layer(file("a"))[:512] + b"x" * 512,
    "cut short": layer(file("a", bytes(5000)))[:2000],
    "malformed": header_only("a", 0, pax_headers={"size": "-512"}),
    "1 MiB of extended headers": header_only("a", 2**32, tarfile.XHDTYPE),
    r"larger than 32768 MiB \(max_image_mib\)": header_only("bomb", 2**50),
}


@pytest.mark.parametrize("problem", REFUSED)
def test_a_bad_layer_is_refused_by_name(flatten, problem):
    with pytest.raises(InvalidRequestError, match=problem):
        flatten([file("sound")], REFUSED[problem])


def test_limits_cover_the_base_and_all_layers_together(flatten):
    base = flatten([file("a", bytes(MIB)), file("b")])
    assert len(paths(flatten([file("c/d")], base=base, max_image_entries=4, max_image_mib=1))) == 4
    with pytest.raises(InvalidRequestError, match=r"layer 1: .* 4 entries \(max_image_entries\)"):
        flatten([file("c/d/e")], base=base, max_image_entries=4)
    with pytest.raises(InvalidRequestError, match="max_image_mib"):
        flatten([file("c", "1")], base=base, max_image_mib=1)


def test_a_thousand_layers_and_no_more(flatten):
    layers = [[file(str(n)), whiteout(str(n - 1))] for n in range(1000)]
    assert paths(flatten(*layers)) == {"999"}
    with pytest.raises(InvalidRequestError, match="the limit is 1000"):
        flatten(*layers, [])


def test_a_damaged_base_is_not_taken_for_an_empty_one(flatten, tmp_path):
    (base := tmp_path / "base").write_bytes(b"hsqs")
    base.chmod(0o444)
    with pytest.raises(HostError, match="sqfs2tar"):
        flatten([file("a")], base=base)


def test_a_base_that_is_damaged_within_a_file_is_not_blamed_on_the_layers(flatten):
    base = flatten([file("sound", bytes(range(256)) * 64), file("z", b"spacebox" * MIB)])
    base.chmod(0o644)
    base.write_bytes(base.read_bytes().replace(b"spacebox\x08\0", b"spacebox\xff\xff"))
    with pytest.raises(HostError, match="sqfs2tar: z: "):
        flatten([file("a")], base=base)


def test_a_refusal_midway_through_the_base_is_not_blamed_on_its_reader(flatten):
    base = flatten([file("a", bytes(8 * MIB))])
    with pytest.raises(InvalidRequestError, match="max_image_mib"):
        flatten([file("b")], base=base, max_image_mib=1)


def test_built_in_images_keep_files_that_differ_only_at_their_ends(tmp_path):
    """Such files set off a race in mksquashfs, so one sound image would prove little."""
    draw = random.Random(0).randbytes
    start = draw(256 * 1024)
    written = {f"{n:03}": start + draw(100_000) for n in range(100)}
    tar, image = layer(*(file(name, data) for name, data in written.items())), tmp_path / "image"
    for _ in range(20):
        subprocess.run([*squashfs_command("-", image), "-tar"], input=tar, check=True)
        root = extract(image)
        assert paths(image) == set(written)
        assert not [name for name, data in written.items() if (root / name).read_bytes() != data]
        shutil.rmtree(root)


@pytest.mark.parametrize("jails", [1, 2])
def test_cancelling_again_and_again_leaves_nothing(jailer, work, tmp_path, jails):
    with (slow := tmp_path / "slow").open("wb") as tar:
        tar.truncate(tar.write(header_only("zeros", 2**32)) + 2**32)

    async def cancel():
        converter = Converter(jailer, host_arch(), Settings())
        task = asyncio.create_task(converter.flatten(None, [slow], work, tmp_path / "image"))
        deadline = time.monotonic() + 60
        while sum(bool(Jail.find(each)) for each in work.iterdir()) < jails:
            assert not (await asyncio.wait([task], timeout=0.001))[0]
        while task.cancel():
            await asyncio.wait([task], timeout=0.001)
            assert time.monotonic() < deadline
        return task

    assert asyncio.run(cancel()).cancelled()
    assert not (tmp_path / "image").exists()
