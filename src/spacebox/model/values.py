"""What passes between the API, control, a node and the SDK."""

from dataclasses import dataclass, field
from typing import Literal

from spacebox.model.commands import Limits, StreamName
from spacebox.model.lifecycle import State

MIB = 1024 * 1024
MAX_MOUNTS = 4

Accelerator = Literal["kvm", "tcg"]
BootMode = Literal["snapshot", "cold"]
ExitStatus = Literal["exited", "signaled", "timed_out"]
PassedLimit = Literal["cpu_limit", "output_limit"]
ExitReason = Literal["exited", "signaled", "timeout", "oom", PassedLimit]
Metadata = dict[str, str | int | bool]


@dataclass(frozen=True)
class Shape:
    vcpu: int
    memory_mib: int
    disk_mib: int


@dataclass(frozen=True)
class Mount:
    """A dataset in a sandbox. `key` names the upload that `dataset` led to."""

    path: str
    dataset: str
    key: str


@dataclass(frozen=True)
class SandboxSpec:
    id: str
    template: str
    shape: Shape
    sealed_env: str = ""
    hardware_only: bool = False
    # To start from, in place of the template.
    snapshot_id: str | None = None
    # The digest that `template` led to, unless it is built in.
    release: str | None = None
    datasets: tuple[Mount, ...] = ()


@dataclass(frozen=True)
class Boot:
    """What really ran."""

    runtime: str
    accelerator: Accelerator
    boot_mode: BootMode
    template_digest: str
    datasets: tuple[Mount, ...] = ()


@dataclass(frozen=True)
class SandboxReport:
    """A sandbox as its node sees it."""

    id: str
    state: State
    failure: str | None = None
    generation: int = 0


@dataclass(frozen=True)
class SnapshotInfo:
    has_memory: bool
    size_bytes: int


@dataclass(frozen=True)
class GuestActivity:
    """If two of these are equal and nothing runs, the guest was idle in between."""

    running: int
    started: int
    bytes_moved: int


@dataclass(frozen=True)
class Usage:
    cpu_max: str
    cpu_usage_usec: int
    memory_max: int
    memory_current: int
    pids_max: int
    pids_current: int
    network_tx_bytes: int
    network_rx_bytes: int


@dataclass(frozen=True)
class PoolSpec:
    """It holds as many VMs as were asked for in the last minute, from `least` to `most`."""

    template: str
    shape: Shape
    least: int
    most: int
    per_tick: int = 1
    warming_at_once: int = 1

    @property
    def key(self) -> tuple[str, Shape]:
        return self.template, self.shape


@dataclass(frozen=True)
class NodeInfo:
    id: str
    runtime: str
    accelerator: Accelerator
    memory_mib: int
    vm_overhead_mib: int
    # Why its guests have no network, if so.
    network_obstacle: str | None
    # Their default shapes, by name and by alias.
    built_in_templates: dict[str, Shape]


@dataclass(frozen=True)
class TerminalSize:
    cols: int = 80
    rows: int = 24


@dataclass(frozen=True)
class Command:
    argv: list[str]
    cwd: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    user: str | None = None
    timeout: float | None = None
    stdin: bool = False
    pty: TerminalSize | None = None
    # A name that its starter gave it.
    tag: str | None = None
    limits: Limits | None = None


@dataclass(frozen=True)
class CommandUsage:
    cpu_seconds: float
    wall_seconds: float
    peak_memory_bytes: int
    hit_process_limit: bool


@dataclass(frozen=True)
class Exit:
    code: int
    status: ExitStatus
    signal: int | None
    out_of_memory: bool
    ended_at: float
    limit: PassedLimit | None = None
    # None if the host had to end the command.
    usage: CommandUsage | None = None
    # That of the last chunk before it. None from the first release's agent: it keeps no later ones.
    last_seq: int | None = None

    @property
    def reason(self) -> ExitReason:
        if self.status == "timed_out":
            return "timeout"
        if self.out_of_memory:
            return "oom"
        return self.limit or self.status


@dataclass(frozen=True)
class ProcessStatus:
    id: str
    pid: int
    stdin_bytes: int
    exit: Exit | None
    # All that it wrote, if it ended while `start` lingered.
    output: "Output | None" = None
    last_seq: int = 0


@dataclass(frozen=True)
class Chunk:
    seq: int
    stream: StreamName
    data: bytes


@dataclass(frozen=True)
class Output:
    """Chunks after a cursor. They start later than asked if some were evicted."""

    chunks: list[Chunk]
    next_seq: int
    last_seq: int
    exit: Exit | None

    def up_to(self, seq: int) -> "Output":
        chunks = [chunk for chunk in self.chunks if chunk.seq <= seq]
        return Output(chunks, min(self.next_seq, seq + 1), min(self.last_seq, seq), self.exit)

    def until_exit(self, after: int) -> "Output":
        """Without what background children wrote later. `after` is the cursor that was asked."""
        if self.exit is None or self.exit.last_seq is None:
            return self
        return self.up_to(max(after, self.exit.last_seq))


@dataclass(frozen=True)
class Vitals:
    """As the guest sees itself. Sizes are in bytes."""

    cpu_percent: float
    memory_total: int
    memory_used: int
    memory_cached: int
    disk_total: int
    disk_used: int


@dataclass(frozen=True)
class FileDetails:
    owner: str
    group: str
    # Where it leads, if it is a link, and what is there.
    real_path: str
    real_type: str
    # Its extended attributes that start with `user.`.
    attributes: dict[str, str]


@dataclass(frozen=True)
class FileEntry:
    path: str
    name: str
    file_type: Literal["file", "directory", "symlink", "other"]
    size_bytes: int
    mode: int
    modified_at: float
    owner_uid: int
    owner_gid: int
    symlink_target: str | None
    link_count: int
    details: FileDetails | None = None


@dataclass(frozen=True)
class Once:
    """Marks a request that must take effect once, however often it is sent."""

    key: str
    fingerprint: str


@dataclass(frozen=True)
class Upload:
    path: str
    user: str | None = None
    append: bool = False
    parents: bool = False
    mode: int | None = None
    tar: bool = False
    # Unless None, they replace its extended attributes that start with `user.`.
    attributes: dict[str, str] | None = None


@dataclass(frozen=True)
class Download:
    path: str
    user: str | None = None
    offset: int = 0
    length: int | None = None
    tar: bool = False


@dataclass(frozen=True)
class Watch:
    path: str
    recursive: bool = False
    user: str | None = None


FileChange = Literal["created", "modified", "removed", "renamed", "chmod", "unknown"]


@dataclass(frozen=True)
class FileEvents:
    """Each is a path and what happened to it. With `lost`, others came too fast to keep."""

    events: list[tuple[str, FileChange]]
    lost: bool = False


PortProtocol = Literal["http", "tcp"]


@dataclass(frozen=True)
class Port:
    number: int
    protocol: PortProtocol
