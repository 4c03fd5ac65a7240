"""Applies layers to a directory tree in memory. Its paths are never given to the kernel."""

from collections.abc import Iterator
from dataclasses import dataclass

from spacebox.images.oci import entries
from spacebox.images.oci.budget import ImageBudget
from spacebox.images.oci.entries import Inode

_WHITEOUT, _RESERVED, _OPAQUE = b".wh.", b".wh..wh.", b".wh..wh..opq"
_MAX_LINKS_FOLLOWED = 40
_MAX_STEPS = 4096
# The time that mksquashfs takes grows with the square of this.
_MAX_CHILDREN = 200_000
_IMPLIED_DIRECTORY = Inode(entries.DIRECTORY)


@dataclass(slots=True)
class _Node:
    """A directory entry. Hard links share an inode, so any of them can outlive the others."""

    inode: Inode
    # The last layer that wrote it or anything below it. A layer's whiteouts spare its own entries.
    layer: int
    children: dict[bytes, "_Node"] | None = None
    # The last layer that made it opaque, hiding what lower layers had put in it.
    opaque_in: int = -1


class Tree:
    def __init__(self, budget: ImageBudget, *, whiteouts: bool = True) -> None:
        """Without `whiteouts`, no name has a special meaning."""
        self._budget = budget
        self._whiteouts = whiteouts
        self._layer = 0
        self._root = _Node(_IMPLIED_DIRECTORY, 0, {})

    def begin_layer(self) -> None:
        self._layer += 1

    def apply(self, path: bytes, inode: Inode) -> None:
        # The root keeps its owner and mode, as in Docker.
        if not (parts := entries.split(path)):
            return
        *parents, name = parts
        if not self._whiteouts:
            self._add(path, parents, name, inode)
        elif _WHITEOUT in path and any(each.startswith(_WHITEOUT) for each in parents):
            return  # AUFS keeps its own metadata below whiteout names.
        elif name == _OPAQUE:
            self._hide_lower(self._directory_no_follow(path, parents))
        elif name.startswith(_RESERVED):
            return
        elif name.startswith(_WHITEOUT):
            self._white_out(path, parents, name.removeprefix(_WHITEOUT))
        elif inode.kind == entries.CHARACTER and inode.device == (0, 0):  # Overlay's whiteout.
            self._white_out(path, parents, name)
        else:
            self._add(path, parents, name, inode)

    def walk(self) -> Iterator[tuple[bytes, Inode]]:
        """Yield every entry in order of name, with each directory before its content."""
        pending = [(b"", iter(sorted((self._root.children or {}).items())))]
        while pending:
            prefix, siblings = pending[-1]
            for name, node in siblings:
                if len(path := prefix + name) > entries.MAX_PATH:
                    raise entries.invalid_entry(
                        path, f"has a path of over {entries.MAX_PATH} bytes"
                    )
                yield path, node.inode
                if node.children:
                    pending.append((path + b"/", iter(sorted(node.children.items()))))
                    break
            else:
                pending.pop()

    def _add(self, path: bytes, parents: list[bytes], name: bytes, inode: Inode) -> None:
        entries.sanitize(path, inode)
        if inode.kind == entries.HARD_LINK:
            inode = self._link_target(path, inode.link)
        self._put(self._make_directories(path, parents), name, inode)

    def _put(self, directory: _Node, name: bytes, inode: Inode) -> _Node:
        assert directory.children is not None
        entries.check_name(name)
        old, children = directory.children.get(name), None
        if inode.kind == entries.DIRECTORY:
            if old and old.children is not None:
                old.inode, old.layer = inode, self._layer
                return old
            children = dict[bytes, _Node]()
        directory.children[name] = node = _Node(inode, self._layer, children)
        if len(directory.children) > _MAX_CHILDREN:
            raise entries.invalid_entry(name, f"is in a directory of over {_MAX_CHILDREN} entries")
        return node

    def _link_target(self, path: bytes, target: bytes) -> Inode:
        *parents, name = entries.split(target) or [b""]
        node = self._children(path, parents).get(name)
        if node is None or node.children is not None:
            raise entries.invalid_entry(
                path, "is a hard link to something that is no file in the image"
            )
        return node.inode

    def _white_out(self, path: bytes, parents: list[bytes], name: bytes) -> None:
        if name in (b"", b".", b".."):
            raise entries.invalid_entry(path, "is a whiteout of no name")
        siblings = self._children(path, parents)
        if node := siblings.get(name):
            if node.layer < self._layer:
                del siblings[name]
            else:
                self._hide_lower(node)

    def _hide_lower(self, top: _Node) -> None:
        pending = [top]
        while pending:
            node = pending.pop()
            if node.children and node.opaque_in < self._layer:
                node.opaque_in = self._layer
                node.children = {k: v for k, v in node.children.items() if v.layer == self._layer}
                pending += node.children.values()

    def _directory_no_follow(self, path: bytes, parts: list[bytes]) -> _Node:
        """Return the directory at `parts`. A link is replaced: following it would empty another."""
        if not parts:
            return self._root
        parent = self._make_directories(path, parts[:-1])
        old = (parent.children or {}).get(parts[-1])
        inode = old.inode if old and old.children is not None else _IMPLIED_DIRECTORY
        return self._put(parent, parts[-1], inode)

    def _children(self, path: bytes, parts: list[bytes]) -> dict[bytes, _Node]:
        directory = self._descend(path, parts, create=False)
        return (directory and directory.children) or {}

    def _make_directories(self, path: bytes, parts: list[bytes]) -> _Node:
        directory = self._descend(path, parts, create=True)
        assert directory
        return directory

    def _descend(self, path: bytes, parts: list[bytes], *, create: bool) -> _Node | None:
        """Find a directory, following links as the guest would, and never above the root."""
        trail, pending, followed = [self._root], parts[::-1], 0
        for _ in range(_MAX_STEPS):
            if not pending:
                for each in trail if create else ():
                    each.layer = self._layer
                return trail[-1]
            if (name := pending.pop()) == b"..":
                del trail[max(len(trail) - 1, 1) :]
                continue
            node = (trail[-1].children or {}).get(name)
            if node and node.children is not None:
                trail.append(node)
            elif node and node.inode.kind == entries.SYMLINK:
                followed += 1
                if followed > _MAX_LINKS_FOLLOWED:
                    break
                if node.inode.link.startswith(b"/"):
                    del trail[1:]
                pending += (p for p in node.inode.link.split(b"/")[::-1] if p not in (b"", b"."))
            elif create:
                self._budget.spend_entry(len(name))
                trail.append(self._put(trail[-1], name, _IMPLIED_DIRECTORY))
            else:
                return None
        raise entries.invalid_entry(path, "lies below too many symbolic links")
