"""Where things are in storage.

    manifests/NAME.manifest     written last, so a bundle that has one is whole
    bundles/NAME/_COPY/0, 1...  the pieces of one of the bundle's own files
    shared/DIGEST/COPY/0, 1...  the pieces of a file that many bundles name
    shared/DIGEST/COPY/used     written last, and again by each publisher that names this copy
    scratch/                    half-written objects

Each upload of a file is a new COPY, so nothing that is being collected is ever written again.
"""

import re

from spacebox.model.errors import InvalidRequestError

MANIFESTS, BUNDLES, SHARED, SCRATCH = "manifests", "bundles", "shared", "scratch"
PIECE_BYTES = 2 * 1024 * 1024
MARKER = "used"
COPY = r"[0-9a-f]{32}"

# A publisher names a copy only if it was marked within the first span, and the collector takes it
# only after the second. So they never meet, unless a publish or a clock is out by the difference.
REUSE_SECONDS = 24 * 3600
COLLECT_SECONDS = 2 * REUSE_SECONDS

_SUFFIX = ".manifest"
_PART = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,199}")


def manifest(name: str) -> str:
    return f"{MANIFESTS}/{checked(name)}{_SUFFIX}"


def name_of(manifest_key: str) -> str | None:
    name = manifest_key.removeprefix(f"{MANIFESTS}/")
    return name.removesuffix(_SUFFIX) if name.endswith(_SUFFIX) else None


def own(name: str) -> str:
    return f"{BUNDLES}/{checked(name)}"


def own_copy(name: str, copy: str) -> str:
    """No part of a name begins with an underscore, so this is no other bundle's folder."""
    return f"{own(name)}/_{copy}"


def shared(digest: str) -> str:
    return f"{SHARED}/{digest}"


def checked(name: str) -> str:
    parts = name.split("/")
    if len(name) > 512 or any(not _PART.fullmatch(p) or p.endswith(_SUFFIX) for p in parts):
        raise InvalidRequestError(f"{name[:100]!r} is not a bundle's name")
    return name
