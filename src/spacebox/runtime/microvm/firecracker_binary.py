"""Finds a usable Firecracker binary, or downloads the official one."""

import hashlib
import re
import shutil
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

import httpx

from spacebox.config.settings import Settings
from spacebox.host import programs
from spacebox.host.arch import Arch
from spacebox.host.artifact_cache import ArtifactCache
from spacebox.model.errors import HostError
from spacebox.model.sandbox.spec import MIB

RELEASE = "v1.15.1"
ARCHIVE_SHA256 = {
    "x86_64": "d4a32ab2322d887ca1bc4a4e7afa9cc35393e6362dfc2b3becb389d362e4275a",
    "aarch64": "00654ac1e702a22744121ea9f10a4f792ebd7c3a744cba587dfac9fcb79b41a5",
}
_OLDEST = (1, 15, 0)
_BREAKS_VSOCK = {(1, 16, 0), (1, 16, 1)}
_MAX_ARCHIVE_BYTES = 64 * MIB
_FILE = "firecracker"


@dataclass(frozen=True)
class Binary:
    path: Path
    version: str
    static: bool
    digest: str

    @classmethod
    def inspect(cls, path: Path) -> Self:
        """Describe a binary. Raises HostError if it must not be used."""
        try:
            banner = programs.run(str(path), "--version").decode(errors="replace")
            with path.open("rb") as file:
                static = b"/ld-" not in file.read(4096)
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise HostError(f"{path} can't be run: {error.strerror}") from error
        if not (match := re.match(r"Firecracker v(\d+)\.(\d+)\.(\d+)\S*", banner)):
            raise HostError(f"{path} is not Firecracker")
        number = tuple(map(int, match.groups()))
        if number in _BREAKS_VSOCK:
            raise HostError(f"{match[0]} hangs vsock after a pause and resume; use {RELEASE}")
        if number < _OLDEST:
            raise HostError(f"{match[0]} is older than any that spacebox drives; use {RELEASE}")
        return cls(path, match[0], static, digest)


def find(arch: Arch, settings: Settings, cache: ArtifactCache, notes: list[str]) -> Binary | None:
    """Return the binary that the settings name, or else a usable one on PATH or in the cache."""
    if settings.firecracker:
        path = programs.find(str(Path(settings.firecracker).expanduser()))
        if path is None:
            raise HostError(f"the setting `firecracker` names no program: {settings.firecracker}")
        return Binary.inspect(Path(path).resolve())
    if on_path := programs.find(_FILE):
        try:
            return Binary.inspect(Path(on_path).resolve())
        except HostError as error:
            if not cache.find(_key(arch)):
                notes.append(error.message)
    if cache.find(_key(arch)):
        return Binary.inspect(download(arch, settings, cache))
    notes.append("Firecracker is not installed; `spacebox setup` downloads it where KVM works")
    return None


def download(arch: Arch, settings: Settings, cache: ArtifactCache) -> Path:
    """Return the official binary, and fetch it unless it is cached. Raises HostError."""
    name = f"firecracker-{RELEASE}-{arch.name}"
    url = f"{settings.firecracker_releases.rstrip('/')}/{RELEASE}/{name}.tgz"

    def fetch(folder: Path) -> None:
        with tempfile.TemporaryFile(dir=folder) as archive:
            digest = _save(url, archive)
            if digest != ARCHIVE_SHA256[arch.name]:
                raise HostError(f"{name}.tgz is not the official one: its SHA-256 is {digest}")
            archive.seek(0)
            with tarfile.open(fileobj=archive) as tar, (folder / _FILE).open("wb") as binary:
                member = tar.extractfile(f"release-{RELEASE}-{arch.name}/{name}")
                assert member
                shutil.copyfileobj(member, binary)
        (folder / _FILE).chmod(0o755)

    return cache.get(_key(arch), fetch) / _FILE


def _key(arch: Arch) -> str:
    return f"firecracker-{RELEASE}-{arch.name}"


def _save(url: str, file: IO[bytes]) -> str:
    digest = hashlib.sha256()
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=30) as response:
            if not response.is_success:
                raise HostError(f"downloading Firecracker failed: HTTP {response.status_code}")
            for piece in response.iter_raw():
                digest.update(piece)
                file.write(piece)
                if file.tell() > _MAX_ARCHIVE_BYTES:
                    raise HostError("downloading Firecracker failed: the archive is far too large")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise HostError(f"downloading Firecracker failed: {error or 'it timed out'}") from error
    return digest.hexdigest()
