"""What a node writes down about a sandbox, so that the next server can take it over."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from spacebox.guest.net import trust_paths
from spacebox.host import files
from spacebox.images.templates import IMAGE, Config, Service
from spacebox.model.sandbox.spec import BootInfo, Shape, VolumeMounts
from spacebox.node.storage.drives import Mounts
from spacebox.runtime import drivers
from spacebox.runtime.base import Driver, Layout
from spacebox.util.vault import EnvVault

_FILE = "sandbox.json"
_FROM_TEMPLATE = ("user", "workdir", "service", "interpreter", "daemon", "shell", "entrypoint")


class Record(BaseModel, frozen=True):
    """Written once the sandbox is whole."""

    # In format 1, `env` holds the user's variables too.
    format: Literal[1, 2] = 2
    shape: Shape
    user: str
    # Its template's variables, and its user's.
    env: dict[str, str]
    sealed_env: str = ""
    workdir: str | None = None
    service: Service | None = None
    interpreter: list[str] | None = None
    daemon: Service | None = None
    # For a template that is committed from it.
    shell: list[str] | None = None
    entrypoint: list[str] | None = None
    hardware_only: bool
    boot: BootInfo
    # What a host must have in common with the one that started the VM, to restore its memory.
    compatibility: dict[str, str] = {}
    # Of the read-only files that it links to, by name. The first release recorded none.
    checksums: dict[str, str] = {}
    # "live" covers running and paused. Only the instance knows which.
    state: Literal["live", "suspended", "stopped", "failed"] = "live"
    failure: str | None = None
    # Whether its base memory is a fork's, which its organization wrote, and not a template's.
    forked: bool = False
    # Each with the size that its filesystem has.
    volumes: VolumeMounts = ()
    # Whether its guest has closed its volumes since it last ran, so that they need no recovery.
    flushed: bool = False
    # False for a disk of an earlier release, whose format the guest's kernel can't grow.
    can_grow: bool = False

    @property
    def mounts(self) -> Mounts:
        return Mounts(self.boot.datasets, self.volumes)

    @property
    def driver(self) -> Driver:
        """The driver that last started it. Raises FailedPreconditionError if we don't have it."""
        return drivers.named(self.boot.runtime)

    @property
    def layout(self) -> Layout:
        return self.driver.layout

    @property
    def image_files(self) -> tuple[str, ...]:
        """The names of the read-only files that it boots from."""
        return *self.layout.system, IMAGE, *self.mounts.read_only

    @staticmethod
    def fields_from(config: Config) -> dict[str, Any]:
        """Return the fields that a new record takes from its template."""
        fields = {name: getattr(config, name) for name in _FROM_TEMPLATE}
        return fields | {"env": trust_paths.ENVIRONMENT | config.env}

    def template_config(self, env: dict[str, str]) -> Config:
        return Config(env=env, **{name: getattr(self, name) for name in _FROM_TEMPLATE})

    def full_env(self, vault: EnvVault) -> dict[str, str]:
        return self.env | vault.open(self.sealed_env)

    def with_env(self, sealed_env: str, vault: EnvVault) -> Self:
        """Return a copy with these variables added to its own."""
        if self.sealed_env and sealed_env:
            sealed_env = vault.seal(vault.open(self.sealed_env) | vault.open(sealed_env))
        return self.model_copy(update={"sealed_env": sealed_env or self.sealed_env, "format": 2})

    @classmethod
    def read(cls, directory: Path) -> Self | None:
        try:
            return cls.model_validate_json((directory / _FILE).read_bytes())
        except FileNotFoundError:
            return None

    @classmethod
    def is_readable(cls, directory: Path) -> bool:
        try:
            return cls.read(directory) is not None
        except (ValidationError, OSError):
            return False

    @staticmethod
    def erase(directory: Path) -> None:
        (directory / _FILE).unlink(missing_ok=True)

    def write(self, directory: Path) -> None:
        files.write_atomic(directory / _FILE, self.model_dump_json().encode())
