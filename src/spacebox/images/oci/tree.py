"""The filesystem that layers add up to, in memory. No path in it is ever given to the kernel."""

from collections.abc import Iterator
from dataclasses import dataclass

from spacebox.images.oci import entries
from spacebox.images.oci.budget import Budget
from spacebox.images.oci.entries import Inode

_WHITEOUT, _RESERVED, _OPAQUE = b".wh.", b".wh..wh.", b".wh..wh..opq"
_MAX_LINKS_FOLLOWED = 40
_MAX_STEPS = 4096
# The time that mksquashfs takes grows with the square of this.
_MAX_CHILDREN = 200_000
_IMPLIED_DIRECTORY = Inode(entries.DIRECTORY)


@dataclass(slots=True)
class _Node:
    """A name. Hard links are names that share an inode, so any of them can outlive the others."""

    inode: Inode
    # The last layer that wrote it or anything below it. A layer's whiteouts spare its own entries.
    layer: int
    children: dict[bytes, "_Node"] | None = None
    # The last layer that hid all that lower ones had put below it.
    opaque_in: int = -1


class Tree:
    def __init__(self, budget: Budget, *, whiteouts: bool = True) -> None:
        """Without `whiteouts`, no name has a special meaning."""
        self._budget = budget
        self._whiteouts = whiteouts
        self._layer = 0
        self._root = _Node(_IMPLIED_DIRECTORY, 0, {})

    def begin_layer(self) -> None:
        self._layer += 1

    def apply(self, path: bytes, inode: Inode) -> None:
        # The root keeps its owner and mode, as in Docker. Below a whiteout is AUFS's bookkeeping.
        if not (parts := entries.split(path)):
            return
        *parents, name = parts
        if not self._whiteouts:
            self._add(path, parents, name, inode)
        elif _WHITEOUT in path and any(each.startswith(_WHITEOUT) for each in parents):
            return
        elif name == _OPAQUE:
            self._hide_lower(self._directory_itself(path, parents))
        elif name.startswith(_RESERVED):
            return
        elif name.startswith(_WHITEOUT):
            self._white_out(path, parents, name.removeprefix(_WHITEOUT))
        elif inode.kind == entries.CHARACTER and inode.device == (0, 0):  # Overlay's whiteout.
            self._white_out(path, parents, name)
        else:
            self._add(path, parents, name, inode)

    def walk(self) -> Iterator[tuple[bytes, Inode]]:
        """In order of name, with each directory before what it holds."""
        pending = [(b"", iter(sorted((self._root.children or {}).items())))]
        while pending:
            prefix, siblings = pending[-1]
            for name, node in siblings:
                if len(path := prefix + name) > entries.MAX_PATH:
                    raise entries.refusal(path, f"has a path of over {entries.MAX_PATH} bytes")
                yield path, node.inode
                if node.children:
                    pending.append((path + b"/", iter(sorted(node.children.items()))))
                    break
            else:
                pending.pop()

    def _add(self, path: bytes, parents: list[bytes], name: bytes, inode: Inode) -> None:
        entries.fit(path, inode)
        if inode.kind == entries.HARD_LINK:
            inode = self._linked(path, inode.link)
        self._put(self._made(path, parents), name, inode)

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
            raise entries.refusal(name, f"is in a directory of over {_MAX_CHILDREN} entries")
        return node

    def _linked(self, path: bytes, target: bytes) -> Inode:
        *parents, name = entries.split(target) or [b""]
        node = self._children(path, parents).get(name)
        if node is None or node.children is not None:
            raise entries.refusal(path, "is a hard link to something that is no file in the image")
        return node.inode

    def _white_out(self, path: bytes, parents: list[bytes], name: bytes) -> None:
        if name in (b"", b".", b".."):
            raise entries.refusal(path, "is a whiteout of no name")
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

    def _directory_itself(self, path: bytes, parts: list[bytes]) -> _Node:
        """A link there is replaced: to follow it would empty some other directory."""
        if not parts:
            return self._root
        parent = self._made(path, parts[:-1])
        old = (parent.children or {}).get(parts[-1])
        inode = old.inode if old and old.children is not None else _IMPLIED_DIRECTORY
        return self._put(parent, parts[-1], inode)

    def _children(self, path: bytes, parts: list[bytes]) -> dict[bytes, _Node]:
        directory = self._descend(path, parts, making=False)
        return (directory and directory.children) or {}

    def _made(self, path: bytes, parts: list[bytes]) -> _Node:
        directory = self._descend(path, parts, making=True)
        assert directory
        return directory

    def _descend(self, path: bytes, parts: list[bytes], *, making: bool) -> _Node | None:
        """Follows symbolic links as the guest would, so never above the image's root."""
        trail, pending, followed = [self._root], parts[::-1], 0
        for _ in range(_MAX_STEPS):
            if not pending:
                for each in trail if making else ():
                    each.layer = self._layer
                return trail[-1]
            if (name := pending.pop()) == b"..":
                del trail[max(len(trail) - 1, 1) :]
                continue
            node = (trail[-1].children or {}).get(name)
            if node and node.children is not None:
                trail.append(node)
            elif node and node.inode.kind == entries.SYMLINK:
                if (followed := followed + 1) > _MAX_LINKS_FOLLOWED:
                    break
                if node.inode.link.startswith(b"/"):
                    del trail[1:]
                pending += (p for p in node.inode.link.split(b"/")[::-1] if p not in (b"", b"."))
            elif making:
                self._budget.spend_entry(len(name))
                trail.append(self._put(trail[-1], name, _IMPLIED_DIRECTORY))
            else:
                return None
        raise entries.refusal(path, "lies below too many symbolic links")
