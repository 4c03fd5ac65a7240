"""The JSON that describes an image: indexes, manifests, and the platform in a configuration."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from spacebox.images.oci import budget
from spacebox.model.errors import InvalidRequestError

T = TypeVar("T")

MAX_DOCUMENT_BYTES = 4 * 1024 * 1024
MAX_INDEX_DEPTH = 4

_DIGEST = re.compile(r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}")
# The variants that every processor of the architecture can run.
_BASELINE_VARIANTS = ("", "v1", "v8")


@dataclass(frozen=True)
class Platform:
    os: str
    architecture: str
    variant: str

    @classmethod
    def parse(cls, document: object) -> Self:
        """Parse an index's `platform`, or an image's configuration."""
        keys = ("os", "architecture", "variant")
        return cls(*(member(document, key, str, "")[:32] for key in keys))

    def __str__(self) -> str:
        parts = (self.os or "unknown", self.architecture or "unknown", self.variant)
        return "/".join(filter(None, parts))

    def runs_on(self, architecture: str) -> bool:
        return (self.os, self.architecture) == ("linux", architecture)


@dataclass(frozen=True)
class Descriptor:
    digest: str
    size: int
    platform: Platform | None

    @classmethod
    def parse(cls, document: object) -> Self:
        if (size := member(document, "size", int)) < 0:
            raise _malformed("size")
        platform = member(document, "platform", dict, {})
        named = Platform.parse(platform) if platform else None
        return cls(digest(member(document, "digest", str)), size, named)


@dataclass(frozen=True)
class Manifest:
    config: Descriptor
    layers: list[Descriptor]

    @classmethod
    def parse(cls, document: object) -> Self:
        if member(document, "schemaVersion", int) != 2:
            raise InvalidRequestError("the image's manifest is not of schema 2; push it again")
        layers = member(document, "layers", list, [])
        budget.check_layer_count(len(layers))
        config = Descriptor.parse(member(document, "config", dict))
        return cls(config, list(map(Descriptor.parse, layers)))


def load(data: bytes) -> object:
    if len(data) > MAX_DOCUMENT_BYTES:
        raise InvalidRequestError("one of the image's JSON documents is over 4 MiB")
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise InvalidRequestError("the image's manifest or configuration is not JSON") from None


def member(document: Any, key: str, kind: type[T], default: T | None = None) -> T:
    if not isinstance(document, dict):
        raise _malformed(key)
    value = default if document.get(key) is None else document[key]
    if not isinstance(value, kind) or isinstance(value, bool):
        raise _malformed(key)
    return value


def digest(text: object) -> str:
    if not isinstance(text, str) or not _DIGEST.fullmatch(text):
        raise _malformed("digest")
    return text


def listed(document: object) -> list[Descriptor]:
    """Return the manifests that an index lists. For a manifest, the list is empty."""
    return list(map(Descriptor.parse, member(document, "manifests", list, [])))


def for_architecture(candidates: Iterable[tuple[Platform, T]], architecture: str) -> list[T]:
    """Return the candidates that this host can run, preferring baseline variants, or raise."""
    offered = list(candidates)
    ours = [(platform, each) for platform, each in offered if platform.runs_on(architecture)]
    if not ours:
        names = {str(platform) for platform, _ in offered}
        # Attestations are listed as images of no platform.
        found = ", ".join(sorted(names - {"unknown/unknown"} or names)[:20]) or "nothing"
        raise InvalidRequestError(
            f"the image is for {found}, and this host is linux/{architecture}"
        )
    baseline = [each for platform, each in ours if platform.variant in _BASELINE_VARIANTS]
    return baseline or [each for _, each in ours]


def _malformed(key: str) -> InvalidRequestError:
    return InvalidRequestError(f"the image's manifest or configuration has no valid {key!r}")
