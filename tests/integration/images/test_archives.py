"""Images come out of OCI archives and the output of `docker save`."""

import asyncio
import gzip
import json
import subprocess
from functools import partial

import pytest

from spacebox.config.settings import Settings
from spacebox.images.oci.config import ImageConfig
from spacebox.images.oci.convert import Converter
from spacebox.model.errors import InvalidRequestError
from spacebox.model.sandbox.spec import MIB
from spacebox.node.host_assets import host_arch
from tests.integration.images.reading import content, paths
from tests.support import oci
from tests.support.oci import ARCHITECTURE, FOREIGN, Image, Index, file, layer, symlink, whiteout

NOTHING = layer()
LAYERS = [layer(file("a", "a" * 900_000), file("b")), NOTHING, layer(whiteout("b")), NOTHING]
CONFIG = {"User": "1:2", "Env": ["A=b=c", "E="], "WorkingDir": "/app", "Shell": ["sh", "-c"]}
OURS, THEIRS = Image([layer(file("ours"))]), Image([layer(file("theirs"))], architecture=FOREIGN)


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "archive"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "image"


@pytest.fixture
def convert(jailer, work, target):
    def run(archive, **settings):
        converter = Converter(jailer, host_arch(), Settings(**settings))
        return asyncio.run(converter.from_archive(archive, work, target))

    return run


@pytest.mark.parametrize(
    ("write", "layers", "whole"),
    [
        (oci.oci_archive, None, None),
        (oci.oci_archive, "gzip", "gzip"),
        (oci.oci_archive, "zstd", None),
        (oci.docker_archive, None, None),
        (oci.docker_archive, None, "gzip"),
        (partial(oci.docker_archive, modern=True), None, "zstd"),
    ],
)
def test_each_format_gives_the_files_and_the_config(convert, archive, target, write, layers, whole):
    config = convert(write(archive, Image(LAYERS, CONFIG, layers), compression=whole))
    assert config == ImageConfig("1:2", {"A": "b=c", "E": ""}, "/app", ["sh", "-c"])
    assert paths(target) == {"a"}
    assert content(target, "a") == b"a" * 900_000


@pytest.mark.parametrize("transport", ["oci-archive", "docker-archive"])
def test_what_skopeo_writes_is_read(convert, archive, target, tmp_path, transport):
    layout = oci.oci_layout(tmp_path / "layout", Image([oci.busybox_layer()]))
    skopeo = [oci.installed("skopeo", "skopeo"), "--insecure-policy", "copy", "--quiet"]
    subprocess.run([*skopeo, f"oci:{layout}", f"{transport}:{archive}"], check=True)
    assert convert(archive) == ImageConfig("", {}, "", None)
    assert {"bin/sh", "etc/passwd", "tmp"} <= paths(target)


def test_our_architecture_is_picked(convert, archive, target):
    attestation = Image([b"{}"], os="unknown", architecture="unknown")
    files = oci.layout_files(Index([THEIRS, OURS, attestation]))
    del files[oci.blob_name(THEIRS.manifest)]  # As when only one platform was pulled.
    for write in (
        lambda: oci.archive(archive, files),
        lambda: oci.oci_archive(archive, THEIRS, OURS, OURS),
        lambda: oci.docker_archive(archive, THEIRS, OURS),
    ):
        convert(write())
        assert paths(target) == {"ours"}


@pytest.mark.parametrize(
    ("write", "images", "problem"),
    [
        (oci.oci_archive, [Index([THEIRS])], f"is for linux/{FOREIGN}, and this host is linux/"),
        (oci.docker_archive, [Image([], os="windows")], f"is for windows/{ARCHITECTURE}"),
        (oci.oci_archive, [OURS, Image([])], "ambiguous: it has 2 images"),
        (oci.docker_archive, [OURS, Image([])], "ambiguous: it has 2 images"),
        (oci.oci_archive, [], "neither an OCI layout nor"),
        (oci.oci_archive, [Image([], {"Env": ["=A"]})], "Env has '=A', which is not NAME=VALUE"),
    ],
)
def test_an_unusable_image_is_refused_by_name(convert, archive, write, images, problem):
    with pytest.raises(InvalidRequestError, match=problem):
        convert(write(archive, *images))


@pytest.mark.parametrize(
    "section",
    [
        *([], {"User": 0}, {"User": "a\0"}, {"WorkingDir": "/" * 5000}, {"WorkingDir": "\ud800"}),
        *({"Env": "A=b"}, {"Env": ["=b"]}, {"Env": ["A=" + "b" * 70_000] * 30}, {"Shell": [None]}),
    ],
)
def test_a_config_is_parsed_strictly(section):
    with pytest.raises(InvalidRequestError, match="the image's"):
        ImageConfig.parse(section)


def test_every_digest_is_verified(convert, archive):
    stored, configuration, manifest = OURS.blobs
    for blob, forged in (
        (stored, gzip.compress(OURS.layers[0], mtime=1)),
        (configuration, configuration + b" "),
        (manifest, manifest + b" "),
    ):
        with pytest.raises(InvalidRequestError, match=f"{oci.digest_of(blob)} does not match"):
            convert(oci.archive(archive, oci.layout_files(OURS) | {oci.blob_name(blob): forged}))
    saved = oci.docker_archive(archive, Image([layer(file("a", "genuine"))])).read_bytes()
    archive.write_bytes(saved.replace(b"genuine", b"altered"))
    with pytest.raises(InvalidRequestError, match=r"layer 1: .* does not match"):
        convert(archive)


def test_an_archive_cannot_name_a_file_of_the_host(convert, archive, tmp_path, target):
    (outside := tmp_path / "layer.tar").write_bytes(OURS.layers[0])

    def naming(name, *more):
        listed = json.dumps([{"Config": "config", "Layers": [name]}])
        return oci.archive(archive, {"config": OURS.configuration, "manifest.json": listed}, *more)

    for name in (str(outside), f"../../..{outside}", "link"):
        with pytest.raises(InvalidRequestError, match="the archive has no file"):
            convert(naming(name, symlink("link", str(outside))))
    convert(naming("link", symlink("link", "inside"), file("inside", OURS.layers[0])))
    assert paths(target) == {"ours"}


@pytest.mark.parametrize("compression", ["gzip", "zstd"])
def test_compressed_bombs_and_stumps_are_refused(convert, archive, compression):
    bomb = Image([layer(file("zeros", bytes(8 * MIB)))], compression=compression)
    with pytest.raises(InvalidRequestError, match=r"layer 1: .*max_image_mib"):
        convert(oci.oci_archive(archive, bomb), max_image_mib=4)
    oci.docker_archive(archive, bomb, compression=compression)
    with pytest.raises(InvalidRequestError, match=r"the archive: .*max_image_mib"):
        convert(archive, max_image_mib=4)
    archive.write_bytes(archive.read_bytes()[:-3])
    with pytest.raises(InvalidRequestError, match=f"the {compression} data is"):
        convert(archive)
    with pytest.raises(InvalidRequestError, match="long after its last entry"):
        convert(oci.oci_archive(archive, Image([bytes(17 * MIB)], compression=compression)))
