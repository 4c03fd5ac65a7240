"""Changes to the host, as values that can be shown before they are made."""

import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from spacebox.host import files, programs


@dataclass(frozen=True)
class Write:
    path: Path
    text: str
    mode: int = 0o644

    def __str__(self) -> str:
        lines = (f"    {line}".rstrip() for line in self.text.splitlines())
        return "\n".join([f"write {self.path}", *lines])

    @property
    def is_done(self) -> bool:
        return self.path.is_file() and self.path.read_bytes() == self.text.encode()

    def apply(self) -> None:
        for folder in reversed(self.path.parents):
            if not folder.exists():
                folder.mkdir()
                folder.chmod(0o755)  # Override the umask that sudo passed on.
        files.write_atomic(self.path, self.text.encode())
        self.path.chmod(self.mode)


class Run:
    def __init__(self, *argv: str | Path) -> None:
        self._argv = list(map(str, argv))

    def __str__(self) -> str:
        return shlex.join(self._argv)

    def apply(self) -> None:
        programs.run(*self._argv)


@dataclass(frozen=True)
class Install:
    packages: Sequence[str]

    def __str__(self) -> str:
        return f"apt-get install {' '.join(self.packages)}"

    def apply(self) -> None:
        programs.install(self.packages)


Step = Write | Run | Install


@dataclass(frozen=True)
class Change:
    purpose: str
    steps: Sequence[Step]

    def __str__(self) -> str:
        lines = (line for step in self.steps for line in str(step).splitlines())
        return "\n".join([f"{self.purpose}:", *(f"    {line}".rstrip() for line in lines)])

    def apply(self) -> None:
        """Apply the steps. On failure, remove new files, or the next run would skip the change."""
        with ExitStack() as undo:
            for step in self.steps:
                if isinstance(step, Write) and not step.path.exists():
                    undo.callback(step.path.unlink, missing_ok=True)
                step.apply()
            undo.pop_all()
