"""Checks folders from the first release, which recorded no checksums, as far as possible."""

import hashlib
import json
import struct
from pathlib import Path

from spacebox.host.checksums.hashing import SHA256
from spacebox.host.checksums.verify import MISMATCH, MISSING, Checksums, Faults

_BUILD_ID, _IMAGE, _MANIFEST = "build-id", "template", "manifest.json"
# A squashfs starts with its magic number, and stores its length at byte 40.
_SUPERBLOCK = struct.Struct("<4s36xQ")


def faults(folder: Path, checksums: Checksums) -> Faults:
    """Find damage in a folder, given the current `checksums` of its files."""
    plain = {name: checksum.removeprefix(SHA256) for name, checksum in checksums.items()}
    if plain.pop(_BUILD_ID, None):  # In a built-in image, it hashes the other hashes.
        digest = hashlib.sha256(bytes.fromhex("".join(plain[name] for name in sorted(plain))))
        if (folder / _BUILD_ID).read_bytes() != digest.hexdigest().encode():
            return {_BUILD_ID: "does not match the other files"}
    elif folder.name.startswith((SHA256, "dataset:")):
        if _IMAGE not in plain:
            return {_IMAGE: MISSING}
        if fault := squashfs_fault(folder / _IMAGE):
            return {_IMAGE: fault}
        if folder.name.startswith(SHA256):
            return _release_faults(folder, plain[_IMAGE])
    return {}


def squashfs_fault(image: Path) -> str | None:
    with image.open("rb") as file:
        magic, length = _SUPERBLOCK.unpack(file.read(_SUPERBLOCK.size).ljust(_SUPERBLOCK.size))
    if magic != b"hsqs":
        return "is not an image"
    return "is cut short" if image.stat().st_size < length else None


def _release_faults(folder: Path, image_sha256: str) -> Faults:
    """Check the folder's name: a hash of the image, the configuration and any service's owner."""
    try:
        config = json.loads((folder / _MANIFEST).read_bytes())
        for name in ("description", "digest", "built_at"):
            del config[name]
    except (ValueError, LookupError, TypeError):
        return {_MANIFEST: "is not valid"}
    inputs = json.dumps([image_sha256, config, None], sort_keys=True).encode()
    if config.get("service") or folder.name == SHA256 + hashlib.sha256(inputs).hexdigest():
        return {}
    return {_IMAGE: MISMATCH}
