"""What `import spacebox` offers. A name listed here is kept in every later release."""

from spacebox.client.coding.lines import Line, Page
from spacebox.client.coding.matches import Match
from spacebox.client.coding.search import Found
from spacebox.client.coding.shell import AsyncShell
from spacebox.client.commands.code import AsyncContexts, Display, Execution
from spacebox.client.commands.process import AsyncProcess
from spacebox.client.credentials import AsyncCredential
from spacebox.client.datasets import AsyncDataset
from spacebox.client.files.changes import Changes
from spacebox.client.files.sandbox_files import AsyncFiles
from spacebox.client.files.watch import AsyncWatch
from spacebox.client.pools import AsyncPools
from spacebox.client.results import (
    CommandError,
    DatasetInfo,
    EgressDestination,
    EgressEvent,
    EgressSummary,
    FileEvent,
    FileInfo,
    Output,
    PoolInfo,
    PortInfo,
    ProcessInfo,
    ReleaseInfo,
    Result,
    SandboxInfo,
    SessionInfo,
    SnapshotInfo,
    Stats,
    TemplateInfo,
    VolumeInfo,
    VolumeMountInfo,
)
from spacebox.client.sandbox.network import AsyncNetwork
from spacebox.client.sandbox.ports import AsyncPorts
from spacebox.client.sandbox.sandbox import AsyncSandbox
from spacebox.client.sync import (
    Contexts,
    Credential,
    Dataset,
    Files,
    Network,
    Pools,
    Ports,
    Process,
    Sandbox,
    Shell,
    Template,
    Volume,
    VolumeFiles,
    Watch,
)
from spacebox.client.templates import AsyncTemplate
from spacebox.client.volumes import AsyncVolume, AsyncVolumeFiles
from spacebox.model.errors import (
    BuildError,
    CapacityError,
    ConflictError,
    FailedPreconditionError,
    ForbiddenError,
    HostError,
    IdempotencyConflictError,
    InvalidRequestError,
    NotFoundError,
    NotRunningError,
    OperationFailedError,
    OutputLostError,
    QuotaExceededError,
    RateLimitedError,
    SpaceboxError,
    UnauthorizedError,
    UnavailableError,
)
from spacebox.model.sandbox.code import CodeContext, CodeError
from spacebox.model.sandbox.command_limits import Limits
from spacebox.model.sandbox.files import Edited

__all__ = [
    "AsyncContexts",
    "AsyncCredential",
    "AsyncDataset",
    "AsyncFiles",
    "AsyncNetwork",
    "AsyncPools",
    "AsyncPorts",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncShell",
    "AsyncTemplate",
    "AsyncVolume",
    "AsyncVolumeFiles",
    "AsyncWatch",
    "BuildError",
    "CapacityError",
    "Changes",
    "CodeContext",
    "CodeError",
    "CommandError",
    "ConflictError",
    "Contexts",
    "Credential",
    "Dataset",
    "DatasetInfo",
    "Display",
    "Edited",
    "EgressDestination",
    "EgressEvent",
    "EgressSummary",
    "Execution",
    "FailedPreconditionError",
    "FileEvent",
    "FileInfo",
    "Files",
    "ForbiddenError",
    "Found",
    "HostError",
    "IdempotencyConflictError",
    "InvalidRequestError",
    "Limits",
    "Line",
    "Match",
    "Network",
    "NotFoundError",
    "NotRunningError",
    "OperationFailedError",
    "Output",
    "OutputLostError",
    "Page",
    "PoolInfo",
    "Pools",
    "PortInfo",
    "Ports",
    "Process",
    "ProcessInfo",
    "QuotaExceededError",
    "RateLimitedError",
    "ReleaseInfo",
    "Result",
    "Sandbox",
    "SandboxInfo",
    "SessionInfo",
    "Shell",
    "SnapshotInfo",
    "SpaceboxError",
    "Stats",
    "Template",
    "TemplateInfo",
    "UnauthorizedError",
    "UnavailableError",
    "Volume",
    "VolumeFiles",
    "VolumeInfo",
    "VolumeMountInfo",
    "Watch",
]
