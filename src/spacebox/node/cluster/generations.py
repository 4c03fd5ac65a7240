"""Which generation of each sandbox this node has. One with no file here has the first."""

from dataclasses import dataclass
from pathlib import Path

from spacebox.config.paths import Paths
from spacebox.host import files
from spacebox.model.ids import check_id, is_id


@dataclass(frozen=True)
class Generations:
    paths: Paths

    def of(self, sandbox_id: str) -> int:
        try:
            return int(self._file(sandbox_id).read_text())
        except (FileNotFoundError, ValueError):
            return 0

    def on_disk(self) -> dict[str, int]:
        found = (place.name for place in self.paths.sandboxes.glob("*"))
        return {name: self.of(name) for name in found if is_id("sbx", name)}

    def has_copy(self, sandbox_id: str) -> bool:
        return (self.paths.sandboxes / sandbox_id).exists()

    def set(self, sandbox_id: str, generation: int) -> None:
        """Record a sandbox's generation. Call this only while the node has no copy of it."""
        (file := self._file(sandbox_id)).parent.mkdir(mode=0o700, exist_ok=True)
        files.write_atomic(file, str(generation).encode())

    def forget(self, sandbox_id: str) -> None:
        self._file(sandbox_id).unlink(missing_ok=True)

    def _file(self, sandbox_id: str) -> Path:
        return self.paths.home / "generations" / check_id("sbx", sandbox_id, "sandbox_id")
