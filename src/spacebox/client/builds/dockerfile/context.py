"""The files that a Dockerfile may copy: those in its context that are not ignored."""

import os
import posixpath
from collections.abc import Iterator
from pathlib import Path

from spacebox.client.builds.dockerfile.patterns import IgnoreRules, Matches
from spacebox.client.builds.dockerfile.source import SourceFile
from spacebox.model.errors import InvalidRequestError
from spacebox.util.path_patterns import has_wildcards, name_pattern, path_pattern, split_at_pivot


class BuildContext:
    def __init__(self, directory: Path, dockerfile: Path, scratch: Path) -> None:
        if not directory.is_dir():
            raise InvalidRequestError(f"the context {directory} is not a directory")
        self._root = directory.resolve()
        self._scratch = scratch.resolve()
        candidates = (Path(f"{dockerfile}.dockerignore"), directory / ".dockerignore")
        chosen = next(filter(os.path.exists, candidates), None)
        source = SourceFile.read(chosen) if chosen else SourceFile("", b"")
        self._rules = IgnoreRules.of_file(source)

    def find(self, source: str, *, wildcards: bool = True) -> list[tuple[str, Path]]:
        """Return the name and real path of each match. Only a wildcard may match nothing."""
        # As in BuildKit, `..` stops at the top of the context.
        relative = posixpath.normpath(f"/{source}").lstrip("/") or "."
        if wildcards and has_wildcards(source):
            return [(path.name, self._real(path)) for path in self._matching(relative)]
        path = self._root / relative
        real = self._real(path)
        if not real.exists():
            raise InvalidRequestError(
                f"{source} is not in the context {self._root}; make it first, or give the "
                "directory that holds it as the context"
            )
        if not self._is_included(path):
            message = f"{source} is excluded by {self._rules.name}; add !{relative} there"
            raise InvalidRequestError(message)
        return [(path.name, real)]

    def find_with_parents(self, source: str) -> Iterator[tuple[str, Path]]:
        """For COPY --parents: yield all that matches, named by its path below the pivot."""
        pivot, pattern = split_at_pivot(source)
        for _, top in self.find(pivot):
            if has_wildcards(pattern):
                compiled = path_pattern(pattern)
                names = (path.relative_to(top).as_posix() for path in self.below(top))
                matches = [name for name in names if compiled.fullmatch(name)]
            else:
                self.find(f"{self._relative(top)}/{pattern}")  # It raises if that is missing.
                matches = [pattern]
            for match in (top / each for each in matches):
                above = [each for each in reversed(match.parents) if top in each.parents]
                inside = self.below(match) if is_directory(match) else ()
                yield from ((each.relative_to(top).as_posix(), self._real(each)) for each in above)
                for path in (match, *inside):
                    if path != top:
                        yield path.relative_to(top).as_posix(), path

    def below(self, directory: Path) -> Iterator[Path]:
        """Yield the paths that aren't ignored, parents first, without following symlinks."""
        # An ignored directory is yielded only if a ! rule includes something inside it.
        pending = [(directory, self._matches(directory), list[Path]())]
        yielded = set()
        while pending:
            parent, parent_matches, ignored_parents = pending.pop()
            for path in parent.iterdir():
                if path == self._scratch:
                    continue
                relative = self._relative(path)
                matches = self._rules.matches(relative, parent_matches)
                ignored = self._rules.ignores(matches)
                if not ignored:
                    yield from (each for each in ignored_parents if each not in yielded)
                    yielded.update(ignored_parents)
                    yield path
                if not self._rules.ignores_all_below(relative, matches) and is_directory(path):
                    pending.append((path, matches, [*ignored_parents, path] if ignored else []))

    def _matching(self, relative: str) -> list[Path]:
        paths = [self._root]
        for pattern in map(name_pattern, relative.split("/")):
            paths = [
                path
                for parent in map(self._real, filter(Path.is_dir, paths))
                for path in sorted(parent.iterdir(), key=lambda path: path.name)
                if pattern.fullmatch(path.name)
                and path != self._scratch
                and self._is_included(path)
            ]
        return paths

    def _real(self, path: Path) -> Path:
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(self._root) or not path.is_relative_to(self._root):
            raise InvalidRequestError(f"{path} leads outside the context; copy its target in")
        if real != path and real.exists() and not self._is_included(real):
            raise InvalidRequestError(f"{path} leads to a path excluded by {self._rules.name}")
        return real

    def _is_included(self, path: Path) -> bool:
        matches = self._matches(path)
        if not self._rules.ignores(matches):
            return True
        if self._rules.ignores_all_below(self._relative(path), matches):
            return False
        return is_directory(path) and any(self.below(path))

    def _matches(self, path: Path) -> Matches:
        return self._rules.matches_along(self._relative(path))

    def _relative(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix()


def is_directory(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()
