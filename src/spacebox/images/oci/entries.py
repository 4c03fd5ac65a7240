"""One entry of a tar, and what a Linux filesystem can hold of it."""

from dataclasses import dataclass

from spacebox.model.errors import InvalidRequestError

# The type flags of a tar header.
FILE, HARD_LINK, SYMLINK, CHARACTER, BLOCK, DIRECTORY, FIFO = (b"%d" % n for n in range(7))

MAX_PATH = 4095
_MAX_NAME = 255
_MAX_ID = 2**32 - 2
_MAX_TIME = 2**32 - 1
_MAX_MAJOR, _MAX_MINOR = 2**12 - 1, 2**20 - 1
_MAX_XATTR_BYTES = 64 * 1024
_XATTR_OVERHEAD = 24
# squashfs can't store others, such as POSIX ACLs.
_KEPT_XATTRS = (b"user.", b"security.", b"trusted.")
# These are dropped, because the guest's overlay would act on them.
_OVERLAY_XATTRS = b"trusted.overlay."


@dataclass(slots=True, eq=False)
class Inode:
    kind: bytes
    mode: int = 0o755
    uid: int = 0
    gid: int = 0
    mtime: int = 0
    size: int = 0
    # Where a file's content lies in the spool.
    offset: int = 0
    link: bytes = b""
    device: tuple[int, int] = (0, 0)
    xattrs: tuple[tuple[bytes, bytes], ...] = ()


def invalid_entry(path: bytes, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"the entry {path[:200].decode(errors='replace')!r} {problem}")


def split(path: bytes) -> list[bytes]:
    """Split a path into names. Absolute and relative paths both start at the image's root."""
    parts = [part for part in path.split(b"/") if part and part != b"."]
    if b".." in parts:
        raise invalid_entry(path, "has .. in its name")
    if b"\0" in path:
        raise invalid_entry(path, "has a NUL in its name")
    if len(path) > _MAX_NAME:
        if len(path) > MAX_PATH:
            raise invalid_entry(path, f"has a path of over {MAX_PATH} bytes")
        for part in parts:
            check_name(part.removeprefix(b".wh."))
    return parts


def check_name(name: bytes) -> None:
    if len(name) > _MAX_NAME:
        raise invalid_entry(name, f"has a name of over {_MAX_NAME} bytes")


def sanitize(path: bytes, inode: Inode) -> None:
    """Drop the attributes that an image must not have, and reject what Linux can't represent."""
    if not (0 <= inode.uid <= _MAX_ID and 0 <= inode.gid <= _MAX_ID):
        raise invalid_entry(path, "has an owner or group that Linux can't represent")
    if not (0 <= inode.device[0] <= _MAX_MAJOR and 0 <= inode.device[1] <= _MAX_MINOR):
        raise invalid_entry(path, "has a device number that Linux can't represent")
    if inode.kind == SYMLINK and (not 0 < len(inode.link) <= MAX_PATH or b"\0" in inode.link):
        raise invalid_entry(path, "is a symbolic link with an impossible target")
    inode.mtime = min(max(inode.mtime, 0), _MAX_TIME)
    if inode.xattrs:
        inode.xattrs = tuple(sorted(each for each in inode.xattrs if _is_kept(each[0])))
        if any(len(name) > _MAX_NAME or b"\0" in name for name, _ in inode.xattrs):
            raise invalid_entry(path, "has an extended attribute with an impossible name")
        if xattr_bytes(inode) > _MAX_XATTR_BYTES:
            raise invalid_entry(
                path, f"has over {_MAX_XATTR_BYTES // 1024} KiB of extended attributes"
            )


def xattr_bytes(inode: Inode) -> int:
    return sum(len(name) + len(value) + _XATTR_OVERHEAD for name, value in inode.xattrs)


def _is_kept(name: bytes) -> bool:
    named = name.startswith(_KEPT_XATTRS) and name not in _KEPT_XATTRS
    return named and not name.startswith(_OVERLAY_XATTRS)
