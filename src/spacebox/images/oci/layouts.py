"""Finds the one image for this host in an OCI layout, in `docker save` output or in a download."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from spacebox.images.oci import budget, manifests
from spacebox.images.oci.archive import Archive
from spacebox.images.oci.config import ImageConfig
from spacebox.images.oci.manifests import Descriptor, Manifest, Platform, member
from spacebox.images.oci.streams import DigestReader, FileSlice
from spacebox.model.errors import InvalidRequestError

_NAMED_BY_DIGEST = re.compile(r"(?:.*[/:])?([0-9a-f]{64})(?:\.json)?")
_MAX_IMAGES = 256

Open = Callable[[str], FileSlice]


@dataclass(frozen=True)
class Layer:
    open: Callable[[], FileSlice]
    # The digests of the layer as it is stored, and of its uncompressed tar.
    digest: str | None = None
    diff_id: str | None = None


@dataclass(frozen=True)
class Image:
    config: ImageConfig
    layers: list[Layer]


@dataclass(frozen=True)
class _ImageFiles:
    """An image as the names of its files, each with its digest if that is known."""

    config: tuple[str, str | None]
    layers: tuple[tuple[str, str | None], ...]


def in_archive(archive: Archive, architecture: str) -> Image:
    index = manifests.listed(_read(archive.open, "index.json")) if archive.has("index.json") else []
    if index:
        candidates = list(_in_layout(archive, index, architecture))
    elif archive.has("manifest.json"):
        candidates = list(_in_docker_save(archive))
    else:
        raise InvalidRequestError(
            "the archive is neither an OCI layout nor the output of `docker save`: "
            "no index.json or manifest.json at its top lists an image"
        )
    found = {
        each.config: each for each in manifests.for_architecture(candidates, architecture) if each
    }
    if len(found) > 1:
        raise InvalidRequestError(
            f"the archive is ambiguous: it has {len(found)} images for linux/{architecture}; "
            "save just one"
        )
    return _image(archive.open, found.popitem()[1], architecture)


def in_download(open_file: Open, digest: str, architecture: str) -> Image:
    """Read an image whose files are each named by the hex digits of their digest."""
    manifest = Manifest.parse(_read(open_file, digest.partition(":")[2], digest))
    stored = _image_files(manifest, lambda each: each.partition(":")[2])
    return _image(open_file, stored, architecture)


def _in_layout(
    archive: Archive, index: list[Descriptor], architecture: str
) -> Iterator[tuple[Platform, _ImageFiles | None]]:
    pending, seen = index[::-1], set()
    while pending:
        entry = pending.pop()
        if entry.digest in seen:
            continue
        if entry.platform and not entry.platform.runs_on(architecture):
            yield entry.platform, None  # Its files are often left out.
            continue
        seen.add(entry.digest)
        _check_image_count(len(seen) + len(pending))
        document = _read(archive.open, _blob(entry.digest), entry.digest)
        if nested := manifests.listed(document):
            pending += nested[::-1]
        else:
            stored = _image_files(Manifest.parse(document), _blob)
            yield entry.platform or Platform.parse(_read(archive.open, *stored.config)), stored


def _in_docker_save(archive: Archive) -> Iterator[tuple[Platform, _ImageFiles | None]]:
    images = member({"images": _read(archive.open, "manifest.json")}, "images", list)
    _check_image_count(len(images))
    for image in images:
        config, layers = member(image, "Config", str), member(image, "Layers", list, [])
        budget.check_layer_count(len(layers))
        named = _NAMED_BY_DIGEST.fullmatch(config[:200])
        stored = _ImageFiles(
            (config, f"sha256:{named[1]}" if named else None),
            tuple((str(each), None) for each in layers),
        )
        yield Platform.parse(_read(archive.open, *stored.config)), stored


def _check_image_count(count: int) -> None:
    if count > _MAX_IMAGES:
        raise InvalidRequestError(f"the archive lists over {_MAX_IMAGES} images; save just one")


def _blob(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


def _image_files(manifest: Manifest, name_of: Callable[[str], str]) -> _ImageFiles:
    config, *layers = ((name_of(e.digest), e.digest) for e in (manifest.config, *manifest.layers))
    return _ImageFiles(config, tuple(layers))


def _image(open_file: Open, stored: _ImageFiles, architecture: str) -> Image:
    document = _read(open_file, *stored.config)
    manifests.for_architecture([(Platform.parse(document), stored)], architecture)
    diff_ids = member(member(document, "rootfs", dict), "diff_ids", list, [])
    if len(diff_ids) != len(stored.layers):
        raise InvalidRequestError("the image's manifest and configuration list different layers")
    layers = [
        Layer(partial(open_file, name), digest, manifests.digest(diff_id))
        for (name, digest), diff_id in zip(stored.layers, diff_ids, strict=True)
    ]
    return Image(ImageConfig.parse(member(document, "config", dict, {})), layers)


def _read(open_file: Open, name: str, digest: str | None = None) -> object:
    file, limit = open_file(name), manifests.MAX_DOCUMENT_BYTES
    if digest is None or file.size > limit:
        return manifests.load(file.read(limit + 1))
    verified = DigestReader(file, digest)
    data = verified.read(limit)
    verified.check()
    return manifests.load(data)
