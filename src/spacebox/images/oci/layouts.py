"""Finds the one image for this host in an OCI layout, in `docker save` output or in a download."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from spacebox.images.oci import budget, manifests
from spacebox.images.oci.archive import Archive
from spacebox.images.oci.config import ImageConfig
from spacebox.images.oci.manifests import Descriptor, Manifest, Platform, member
from spacebox.images.oci.streams import Verified, Window
from spacebox.model.errors import InvalidRequestError

_NAMED_BY_DIGEST = re.compile(r"(?:.*[/:])?([0-9a-f]{64})(?:\.json)?")
_MAX_IMAGES = 256

Open = Callable[[str], Window]


@dataclass(frozen=True)
class Layer:
    open: Callable[[], Window]
    # Of it as it is stored, and of its tar.
    digest: str | None = None
    diff_id: str | None = None


@dataclass(frozen=True)
class Image:
    config: ImageConfig
    layers: list[Layer]


@dataclass(frozen=True)
class _Stored:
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
    found = {each.config: each for each in manifests.suitable(candidates, architecture) if each}
    if len(found) > 1:
        raise InvalidRequestError(
            f"the archive is ambiguous: it has {len(found)} images for linux/{architecture}; "
            "save just one"
        )
    return _image(archive.open, found.popitem()[1], architecture)


def in_download(open_file: Open, digest: str, architecture: str) -> Image:
    """As skopeo's `dir` transport writes it."""
    manifest = Manifest.parse(_read(open_file, "manifest.json", digest))
    stored = _stored(manifest, lambda each: each.partition(":")[2])
    return _image(open_file, stored, architecture)


def _in_layout(
    archive: Archive, index: list[Descriptor], architecture: str
) -> Iterator[tuple[Platform, _Stored | None]]:
    pending, seen = index[::-1], set()
    while pending:
        if (entry := pending.pop()).digest in seen:
            continue
        if entry.platform and not entry.platform.suits(architecture):
            yield entry.platform, None  # Its files are often left out.
            continue
        seen.add(entry.digest)
        _check_image_count(len(seen) + len(pending))
        document = _read(archive.open, _blob(entry.digest), entry.digest)
        if nested := manifests.listed(document):
            pending += nested[::-1]
        else:
            stored = _stored(Manifest.parse(document), _blob)
            yield entry.platform or Platform.parse(_read(archive.open, *stored.config)), stored


def _in_docker_save(archive: Archive) -> Iterator[tuple[Platform, _Stored | None]]:
    images = member({"images": _read(archive.open, "manifest.json")}, "images", list)
    _check_image_count(len(images))
    for image in images:
        config, layers = member(image, "Config", str), member(image, "Layers", list, [])
        budget.check_layer_count(len(layers))
        named = _NAMED_BY_DIGEST.fullmatch(config[:200])
        stored = _Stored(
            (config, f"sha256:{named[1]}" if named else None),
            tuple((str(each), None) for each in layers),
        )
        yield Platform.parse(_read(archive.open, *stored.config)), stored


def _check_image_count(count: int) -> None:
    if count > _MAX_IMAGES:
        raise InvalidRequestError(f"the archive lists over {_MAX_IMAGES} images; save just one")


def _blob(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


def _stored(manifest: Manifest, name_of: Callable[[str], str]) -> _Stored:
    config, *layers = ((name_of(e.digest), e.digest) for e in (manifest.config, *manifest.layers))
    return _Stored(config, tuple(layers))


def _image(open_file: Open, stored: _Stored, architecture: str) -> Image:
    document = _read(open_file, *stored.config)
    manifests.suitable([(Platform.parse(document), stored)], architecture)
    diff_ids = member(member(document, "rootfs", dict), "diff_ids", list, [])
    if len(diff_ids) != len(stored.layers):
        raise InvalidRequestError("the image's manifest and configuration list different layers")
    layers = [
        Layer(partial(open_file, name), digest, manifests.digest(diff_id))
        for (name, digest), diff_id in zip(stored.layers, diff_ids, strict=True)
    ]
    return Image(ImageConfig.parse(member(document, "config", dict, {})), layers)


def _read(open_file: Open, name: str, digest: str | None = None) -> object:
    file, most = open_file(name), manifests.MAX_DOCUMENT_BYTES
    if digest is None or file.size > most:
        return manifests.load(file.read(most + 1))
    verified = Verified(file, digest)
    data = verified.read(most)
    verified.check()
    return manifests.load(data)
