"""The server's settings. `docs/configuration.md` lists them for operators."""

import ipaddress
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from spacebox.model.values import Shape

MIN_MEMORY_MIB = 128
MIN_DISK_MIB = 16

Count = Annotated[int, Field(ge=1)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)

    listen: str = "127.0.0.1:8080"
    allow_emulation: bool = False
    accelerator: Literal["auto", "kvm", "tcg"] = "auto"
    runtime: Literal["auto", "firecracker", "qemu"] = "auto"
    firecracker: str | None = None
    firecracker_releases: str = (
        "https://github.com/firecracker-microvm/firecracker/releases/download"
    )
    debian_suite: Annotated[str, Field(pattern=r"^[a-z]+$")] | None = None

    default_vcpu: Count = 1
    default_memory_mib: Annotated[int, Field(ge=MIN_MEMORY_MIB)] = 512
    default_disk_mib: Annotated[int, Field(ge=MIN_DISK_MIB)] = 4096
    max_vcpu: Annotated[int, Field(ge=1, le=32)] = 32  # Firecracker's limit.
    max_memory_mib: Count = 8192
    max_disk_mib: Count = 131072

    max_sandboxes: Count = 1000
    capacity_memory_mib: Count | None = None
    min_free_disk_mib: Annotated[int, Field(ge=0)] = 2048
    max_base_snapshots: Count = 16
    disk_mib_per_second: Count = 500
    disk_iops: Count = 20000

    output_cap_mib: Count = 64
    reader_stall_seconds: Seconds = 10
    agent_timeout_seconds: Seconds = 60
    boot_timeout_seconds: Seconds = 180
    trial_boot_timeout_seconds: Seconds = 15
    ephemeral_grace_seconds: Seconds = 5
    idle_exit_seconds: Seconds = 300

    jail_uid_base: Count = 0x7000_0000

    @field_validator("listen")
    @classmethod
    def _check_listen(cls, value: str) -> str:
        host, _, port = value.rpartition(":")
        if not host or not port.isdecimal() or int(port) > 65535:
            raise ValueError("must be HOST:PORT, such as 127.0.0.1:8080")
        return value

    @field_validator("accelerator", "runtime", "debian_suite", mode="before")
    @classmethod
    def _fold_case(cls, value: object) -> object:
        return value.strip().lower() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _defaults_fit(self) -> Self:
        for name in ("vcpu", "memory_mib", "disk_mib"):
            if getattr(self, f"default_{name}") > getattr(self, f"max_{name}"):
                raise ValueError(f"default_{name} is above max_{name}")
        return self

    @property
    def default_shape(self) -> Shape:
        return Shape(self.default_vcpu, self.default_memory_mib, self.default_disk_mib)

    @property
    def address(self) -> tuple[str, int]:
        host, _, port = self.listen.rpartition(":")
        return host.strip("[]"), int(port)

    @property
    def listens_on_loopback(self) -> bool:
        host, _ = self.address
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"
