"""The bodies of E2B's requests about a sandbox."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from spacebox.api.common import fields, mounts
from spacebox.api.e2b.envd.context import CamelModel
from spacebox.api.e2b.errors import not_offered
from spacebox.api.e2b.sandboxes.network import EgressFields
from spacebox.model.sandbox.lifecycle import Action
from spacebox.model.sandbox.lifetime import IdlePolicy, Lifetime
from spacebox.model.sandbox.spec import MIN_MEMORY_MIB, Ingress
from spacebox.model.volumes import MountRequest

DEFAULT_TIMEOUT = 300
Seconds = Annotated[int, Field(ge=0, le=100 * 366 * 86400)]
Memory = Annotated[int | None, Field(alias="memoryMB", ge=MIN_MEMORY_MIB)]
Cpus = Annotated[int | None, Field(ge=1)]


class Network(EgressFields):
    allow_public_traffic: bool | None = Field(default=None, alias="allowPublicTraffic")
    expose_localhost_ports: bool | None = Field(default=None, alias="exposeLocalhostPorts")
    https_ports: list[int] | None = Field(default=None, alias="httpsPorts")
    host_mask: str | None = Field(default=None, alias="maskRequestHost", pattern=r"^[!-~]{1,255}$")

    def ingress(self) -> Ingress:
        if self.https_ports:
            raise not_offered("httpsPorts; serve plain HTTP in the sandbox")
        if self.expose_localhost_ports is False:
            raise not_offered("turning exposeLocalhostPorts off; use allowPublicTraffic")
        return Ingress(self.allow_public_traffic is not False, self.host_mask)


class UpdateNetwork(EgressFields):
    allow_internet_access: bool | None = Field(default=None, alias="allow_internet_access")


class ResourceFields(CamelModel):
    cpu_count: Cpus = None
    memory_mb: Memory = None

    @property
    def resources(self) -> dict[str, int]:
        asked = {"vcpu": self.cpu_count, "memory_mib": self.memory_mb}
        return {name: value for name, value in asked.items() if value}


class AutoResume(CamelModel):
    enabled: bool = False


class Retention(CamelModel):
    paused_retention_seconds: Annotated[Seconds, Field(ge=1)] | None = None


class VolumeMount(CamelModel):
    name: mounts.VolumeReference
    path: mounts.MountPoint


class Create(ResourceFields, Retention):
    template_id: Annotated[str, Field(alias="templateID", max_length=512)] = "base"
    timeout: Seconds = DEFAULT_TIMEOUT
    metadata: fields.Labels | None = None
    env_vars: fields.SandboxEnv | None = None
    auto_pause: bool | None = None
    auto_pause_memory: bool | None = None
    auto_resume: AutoResume | None = None
    allow_internet_access: bool | None = None
    network: Network | None = None
    mcp: Any = None
    iam: Any = None
    volume_mounts: list[VolumeMount] | None = None

    @model_validator(mode="after")
    def _check_supported(self) -> Self:
        if self.mcp is not None:
            raise not_offered("it; see `spacebox mcp`", "Failed to start MCP gateway: ")
        if self.iam:
            raise not_offered("IAM")
        mounts.check_together((), self.volumes, "volumeMounts")
        if self.resumes and self.auto_pause and self.auto_pause_memory is False:
            raise ValueError("autoResume needs a pause that keeps memory")
        return self

    @property
    def volumes(self) -> tuple[MountRequest, ...]:
        return tuple(MountRequest(path=e.path, volume=e.name) for e in self.volume_mounts or ())

    @property
    def sets_egress(self) -> bool:
        """The SDKs send `allow_internet_access: true` unasked, so that says nothing."""
        given = (getattr(self.network, name, None) for name in EgressFields.model_fields)
        return self.allow_internet_access is False or any(each is not None for each in given)

    @property
    def resumes(self) -> bool:
        return bool(self.auto_resume and self.auto_resume.enabled)

    def lifetime(self, default: Lifetime) -> Lifetime:
        action = Action.STOP if self.auto_pause_memory is False else Action.SUSPEND
        chosen = "paused_retention_seconds" in self.model_fields_set
        return Lifetime(
            IdlePolicy(
                wake_on=("access",) if self.resumes else (),
                wake_chosen=self.auto_resume is not None,
            ),
            # What a run gets that no request gives a timeout to. The first one is given its own.
            max(self.timeout, DEFAULT_TIMEOUT if self.resumes else 1),
            action if self.auto_pause else Action.DELETE,
            self.paused_retention_seconds if chosen else default.suspended_expiry,
        )


class Connect(ResourceFields):
    timeout: Seconds | None = None
    memory: bool | None = None
    auto_pause: bool | None = None


class Timeout(CamelModel):
    timeout: Seconds


class Refresh(CamelModel):
    duration: Seconds = 15


class Pause(CamelModel):
    memory: bool | None = None
    require_healthy_guest: bool | None = None


class Fork(CamelModel):
    count: Annotated[int, Field(ge=1, le=100)] = 1
    timeout: Seconds | None = None
