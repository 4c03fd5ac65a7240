"""What a node writes down about a sandbox, so that the next server can take it over."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from spacebox.host import files
from spacebox.images.templates import Service
from spacebox.model.values import Boot, Shape

_FILE = "sandbox.json"


class Record(BaseModel, frozen=True):
    """Written once the sandbox is whole: a directory without one is a create that was cut off."""

    format: Literal[1] = 1
    shape: Shape
    user: str
    env: dict[str, str]
    workdir: str | None = None
    service: Service | None = None
    interpreter: list[str] | None = None
    hardware_only: bool
    boot: Boot
    # What a host must have in common with the one that started the VM, to restore its memory.
    compatibility: dict[str, str] = {}
    # "live" covers running and paused. Only the VMM knows which.
    state: Literal["live", "suspended", "stopped", "failed"] = "live"
    failure: str | None = None

    @classmethod
    def read(cls, directory: Path) -> Self | None:
        try:
            return cls.model_validate_json((directory / _FILE).read_bytes())
        except FileNotFoundError:
            return None

    @staticmethod
    def erase(directory: Path) -> None:
        (directory / _FILE).unlink(missing_ok=True)

    def write(self, directory: Path) -> None:
        files.write_atomic(directory / _FILE, self.model_dump_json().encode())
