"""What `import spacebox` offers. A name listed here is kept in every later release."""

from spacebox.client.credentials import AsyncCredential
from spacebox.client.files import AsyncFiles
from spacebox.client.network import AsyncNetwork
from spacebox.client.pools import AsyncPools
from spacebox.client.process import AsyncProcess
from spacebox.client.results import (
    CommandError,
    EgressDestination,
    EgressEvent,
    EgressSummary,
    FileInfo,
    Output,
    PoolInfo,
    Result,
    SandboxInfo,
    SnapshotInfo,
    Stats,
)
from spacebox.client.sandbox import AsyncSandbox
from spacebox.client.sync import Credential, Files, Network, Pools, Process, Sandbox
from spacebox.model.errors import (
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
    RateLimitedError,
    SpaceboxError,
    UnauthorizedError,
    UnavailableError,
)

__all__ = [
    "AsyncCredential",
    "AsyncFiles",
    "AsyncNetwork",
    "AsyncPools",
    "AsyncProcess",
    "AsyncSandbox",
    "CapacityError",
    "CommandError",
    "ConflictError",
    "Credential",
    "EgressDestination",
    "EgressEvent",
    "EgressSummary",
    "FailedPreconditionError",
    "FileInfo",
    "Files",
    "ForbiddenError",
    "HostError",
    "IdempotencyConflictError",
    "InvalidRequestError",
    "Network",
    "NotFoundError",
    "NotRunningError",
    "OperationFailedError",
    "Output",
    "OutputLostError",
    "PoolInfo",
    "Pools",
    "Process",
    "RateLimitedError",
    "Result",
    "Sandbox",
    "SandboxInfo",
    "SnapshotInfo",
    "SpaceboxError",
    "Stats",
    "UnauthorizedError",
    "UnavailableError",
]
