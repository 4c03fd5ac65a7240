"""Parses the name of an image in a registry, as Docker does."""

import re
from dataclasses import dataclass, field

from spacebox.model.errors import InvalidRequestError
from spacebox.model.network import hostnames

DOCKER_HUB = "docker.io"
DIGEST = re.compile(r"sha256:[0-9a-f]{64}")

_HUB_ALIASES = ("index.docker.io", "registry-1.docker.io")
_PART = re.compile(r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*")
_TAG = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_HOST = re.compile(r"[a-z0-9](?:[a-z0-9.-]*[a-z0-9])?")
_MAX_NAME = 255
_MAX_TEXT = 512


@dataclass(frozen=True)
class ImageReference:
    # HOST or HOST:PORT.
    registry: str
    repository: str
    # At least one is set. With both, the digest decides.
    tag: str | None
    digest: str | None

    def __str__(self) -> str:
        tag = f":{self.tag}" if self.tag else ""
        digest = f"@{self.digest}" if self.digest else ""
        return f"{self.registry}/{self.repository}{tag}{digest}"


# A username and a password.
Login = tuple[str, str]


@dataclass(frozen=True)
class ImagePull:
    """An organization's request for an image."""

    owner: str
    reference: str
    login: Login | None = field(default=None, repr=False)
    # Ask the registry even if it was asked just now, or the reference has a digest.
    always_check: bool = False
    # The owner's storage quota. No unpacked image may be larger.
    quota_mib: int | None = None


def parse(text: str) -> ImageReference:
    try:
        if len(text) > _MAX_TEXT:
            raise ValueError("it is too long")
        return _parse(text.removeprefix("docker://"))
    except ValueError as error:
        raise InvalidRequestError(
            f"{text[:200]!r} is not an image reference such as example.com/team/app:1.0: {error}"
        ) from None


def canonical_registry(text: str) -> str:
    """Normalize a registry's host and port. Raises ValueError."""
    try:
        host, port = hostnames.split_authority(text)
    except ValueError:
        host, port = "", None
    if not _HOST.fullmatch(host):
        raise ValueError("its registry must be a host name or IPv4 address, with or without a port")
    registry = hostnames.join_authority(host, port)
    return DOCKER_HUB if registry in _HUB_ALIASES else registry


def _parse(text: str) -> ImageReference:
    name, at, digest = text.partition("@")
    if at and not DIGEST.fullmatch(digest):
        raise ValueError("a digest is sha256: and 64 lower-case hexadecimal digits")
    registry = DOCKER_HUB
    head, slash, rest = name.partition("/")
    if slash and _names_a_host(head):
        registry, name = canonical_registry(head), rest
        if not _names_a_host(registry):  # It would be parsed again as a Docker Hub user.
            raise ValueError("its registry needs a dot or a port")
    repository, colon, tag = name.partition(":")
    if colon and not _TAG.fullmatch(tag):
        raise ValueError("a tag is up to 128 letters, digits, dots, dashes and underscores")
    if not all(map(_PART.fullmatch, repository.split("/"))):
        raise ValueError("a repository is lower-case letters and digits, joined by . _ - or /")
    if registry == DOCKER_HUB and "/" not in repository:
        repository = f"library/{repository}"
    if len(f"{registry}/{repository}") > _MAX_NAME:
        raise ValueError(f"its name is over {_MAX_NAME} characters")
    return ImageReference(registry, repository, tag or (None if at else "latest"), digest or None)


def _names_a_host(text: str) -> bool:
    return "." in text or ":" in text or text.lower() == "localhost"
