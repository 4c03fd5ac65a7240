"""Accepts lifecycle requests, and shows an organization its sandboxes and operations."""

import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import structlog

from spacebox.control import capacity, quotas, releases
from spacebox.control.activity import Activity
from spacebox.control.changes import Changes
from spacebox.control.hosting import Hosting, admit
from spacebox.control.policies import Policies, without_lost_credentials
from spacebox.control.runner import Runner
from spacebox.control.waiting import Patience, WaitingRoom
from spacebox.model.builds import SERVICE_ID, TemplateReference
from spacebox.model.errors import (
    CapacityError,
    ConflictError,
    FailedPreconditionError,
    InvalidRequestError,
    NotFoundError,
    RateLimitedError,
    error_for,
)
from spacebox.model.ids import new_id
from spacebox.model.lifecycle import Action, State, not_running
from spacebox.model.lifetime import Clocks, Lifetime
from spacebox.model.node import Node
from spacebox.model.policy import DENY_ALL, NetworkPolicy
from spacebox.model.records import (
    Dataset,
    Ingress,
    Operation,
    OperationEvent,
    Sandbox,
    Session,
    Snapshot,
    Template,
)
from spacebox.model.search import Search
from spacebox.model.settings import Settings
from spacebox.model.text import storable
from spacebox.model.traffic import Counters
from spacebox.model.values import Command, Metadata, Mount, Once, SandboxSpec, Usage
from spacebox.store import (
    audit,
    datasets,
    idempotency,
    operations,
    sandboxes,
    sessions,
    snapshots,
    templates,
)
from spacebox.store import policies as stored_policies
from spacebox.store.database import Database, Transaction, after_commit

log = structlog.get_logger()

MAX_QUEUED_OPERATIONS = 256
_RECHECK_SECONDS = 60


@dataclass(frozen=True)
class NewSandbox:
    template: str
    name: str | None
    env: dict[str, str]
    metadata: Metadata
    resources: dict[str, int]
    hardware_only: bool
    ephemeral: bool
    network_policy: NetworkPolicy | None
    # From its template's default.
    lifetime: Callable[[Lifetime], Lifetime]
    snapshot_id: str | None = None
    ingress: Ingress | None = None
    # If a sandbox has its name already, that one is woken instead.
    reuse: bool = False
    # Their names, by where they are mounted.
    datasets: dict[str, str] = field(default_factory=dict)


def owned(tx: Transaction, organization_id: str, sandbox_id: str) -> Sandbox:
    sandbox = sandboxes.get(tx, sandbox_id)
    if sandbox is None or sandbox.organization_id != organization_id:
        raise NotFoundError("there is no such sandbox", resource="sandbox")
    return sandbox


def _named(tx: Transaction, organization_id: str, name: str) -> str | None:
    found = sandboxes.named(tx, organization_id, name, 5) if storable(name) == name else []
    if len(found) > 1:
        message = f"several sandboxes have that name, so use an id: {', '.join(sorted(found))}"
        raise ConflictError(message, reason="ambiguous_name")
    return next(iter(found), None)


def owned_snapshot(tx: Transaction, organization_id: str, snapshot_id: str) -> Snapshot:
    for snapshot in snapshots.page(tx, organization_id, None, 1, id=snapshot_id):
        return snapshot
    raise NotFoundError("there is no such snapshot", resource="snapshot")


def owned_dataset(tx: Transaction, organization_id: str, name: str) -> Dataset:
    for dataset in datasets.ready(tx, organization_id, name=name):
        return dataset
    raise NotFoundError(f"there is no dataset {name}", resource="dataset")


def _as_its_snapshot_was(tx: Transaction, organization_id: str, new: NewSandbox) -> NewSandbox:
    snapshot = owned_snapshot(tx, organization_id, new.snapshot_id or "")
    if (heritage := snapshots.heritage(tx, snapshot.id)) is None:
        raise ConflictError(f"the snapshot is {snapshot.state}", field="snapshot_id")
    for name, value in new.resources.items():
        if value != (fixed := getattr(snapshot.shape, name)):
            raise InvalidRequestError(
                f"the snapshot's {name} is {fixed}", field=f"resources.{name}"
            )
    policy = new.network_policy or without_lost_credentials(
        tx, organization_id, NetworkPolicy.model_validate(heritage.network_policy)
    )
    return replace(
        new, template=snapshot.template, resources=vars(snapshot.shape), network_policy=policy
    )


def enqueue(
    tx: Transaction, organization_id: str, sandbox_id: str, action: Action, **arguments: Any
) -> Operation:
    owned(tx, organization_id, sandbox_id)
    queue = operations.unfinished(tx, sandbox_id)
    if action is Action.WAKE and queue and queue[-1].action is Action.WAKE:
        return queue[-1]
    queued = len(queue)
    if queued >= MAX_QUEUED_OPERATIONS + (action is Action.DELETE):
        raise RateLimitedError(f"the sandbox already has {queued} operations queued")
    operation = operations.enqueue(tx, organization_id, sandbox_id, action, arguments)
    _record(tx, operation, **{name: arguments.get(name) for name in ("snapshot_id", "sandbox_ids")})
    return operation


def _record(tx: Transaction, operation: Operation, **details: Any) -> None:
    what = operation.organization_id, f"sandbox.{operation.action}", operation.id
    audit.record(tx, *what, sandbox_id=operation.sandbox_id, **details)


@dataclass(frozen=True)
class Sandboxes:
    database: Database
    node: Node
    settings: Settings
    changes: Changes
    runner: Runner
    policies: Policies
    activity: Activity
    hosting: Hosting
    waiting: WaitingRoom

    async def create(
        self,
        organization_id: str,
        new: NewSandbox,
        once: Once | None,
        patience: Patience | None = None,
    ) -> Operation:
        attempt = partial(self._create, organization_id, new, once)
        if patience is None:
            return await attempt(None)
        key = once.key if once else None
        return await self.waiting.admit(organization_id, key, patience, attempt)

    async def id_of(self, organization_id: str, name: str) -> str:
        if found := await self.database.read(_named, organization_id, name):
            return found
        raise NotFoundError("there is no such sandbox", resource="sandbox")

    async def _create(
        self,
        organization_id: str,
        new: NewSandbox,
        once: Once | None,
        refusal: CapacityError | None,
    ) -> Operation:
        found = None
        if new.snapshot_id:
            new = await self.database.read(_as_its_snapshot_was, organization_id, new)
        elif not releases.is_built_in(new.template, self.node.info.built_in_templates):
            # If there is none, the create is accepted all the same, and fails.
            found = await self.database.read(releases.find, organization_id, new.template)
        template, release = found or (None, None)
        policy, lifetime = self._defaults_of(template)
        policy, lifetime = new.network_policy or policy, new.lifetime(lifetime)
        built_in = self.node.info.built_in_templates.get(TemplateReference.parse(new.template).name)
        default = release.shape if release else built_in
        shape = capacity.resolve_shape(new.resources, self.settings, default)
        if new.hardware_only and self.node.info.accelerator != "kvm":
            message = "hardware isolation is required, but this server has no working KVM"
            raise FailedPreconditionError(message, field="require_isolation")
        try:
            self.hosting.check_could_fit(shape)
            await self.node.check_room(shape)
        except CapacityError as error:
            refusal = error  # Held back, because a replay needs no room.

        def accept(tx: Transaction) -> Operation:
            if new.reuse and (existing := _named(tx, organization_id, new.name or "")):
                return self._wake_by_name(tx, owned(tx, organization_id, existing), refusal)
            spec = SandboxSpec(
                new_id("sbx"),
                new.template,
                shape,
                new.env,
                new.hardware_only,
                new.snapshot_id,
                release.digest if release else None,
                tuple(
                    Mount(path, name, owned_dataset(tx, organization_id, name).key)
                    for path, name in sorted(new.datasets.items())
                ),
            )
            if refusal:  # What no wait would mend is told first.
                quotas.check_sandbox(tx, organization_id, shape)
                quotas.check_vm(tx, organization_id, shape)
                self.policies.vet(tx, organization_id, policy or DENY_ALL)
                raise refusal
            now = time.time()
            labels = (new.name, new.metadata, new.resources, new.ephemeral)
            times = (now, now, lifetime, Clocks(*[now] * 6))
            sandbox = Sandbox(spec, organization_id, *labels, *times, ingress=new.ingress)
            admit(tx, self.hosting, sandbox, policy or DENY_ALL)
            operation = operations.enqueue(tx, organization_id, spec.id, Action.CREATE, {})
            _record(
                tx, operation, template=new.template, snapshot_id=new.snapshot_id, **vars(shape)
            )
            if policy:
                self.policies.store(tx, organization_id, spec.id, policy)
            if release and release.start_command:
                service = Command(release.start_command)
                sessions.insert(tx, Session(SERVICE_ID, spec.id, service, True, now, now))
            return operation

        return await self.accept(accept, once)

    def _wake_by_name(
        self, tx: Transaction, sandbox: Sandbox, refusal: CapacityError | None
    ) -> Operation:
        """A lack of room is raised here, so that it can be waited for."""
        if sandbox.state in (State.SUSPENDED, State.STOPPED):
            if refusal:
                raise refusal
            policy, cold = stored_policies.get(tx, sandbox.id), sandbox.state is State.STOPPED
            self.hosting.place(tx, sandbox, policy, cold=cold)
        return enqueue(tx, sandbox.organization_id, sandbox.id, Action.WAKE)

    async def defaults(
        self, organization_id: str, sandbox_id: str
    ) -> tuple[NetworkPolicy, Lifetime]:
        """Those of its template."""

        def read(tx: Transaction) -> list[Template]:
            reference = TemplateReference.parse(
                owned(tx, organization_id, sandbox_id).spec.template
            )
            return templates.find(tx, organization_id=organization_id, name=reference.name)

        policy, lifetime = self._defaults_of(next(iter(await self.database.read(read)), None))
        return policy or DENY_ALL, lifetime

    def _defaults_of(self, template: Template | None) -> tuple[NetworkPolicy | None, Lifetime]:
        lifetime = self.settings.default_lifetime
        if template is None:
            return None, lifetime
        policy = NetworkPolicy(**template.network_policy) if template.network_policy else None
        return policy, replace(lifetime, idle=template.idle or lifetime.idle)

    async def act(
        self, organization_id: str, sandbox_id: str, action: Action, once: Once | None = None
    ) -> Operation:
        return await self.accept(lambda tx: enqueue(tx, organization_id, sandbox_id, action), once)

    async def delete_page(
        self, organization_id: str, last: str | None, limit: int, search: Search
    ) -> tuple[list[Operation], str | None]:
        """Also returns the last id that it came to, if there are more."""

        def accept(tx: Transaction) -> tuple[list[Operation], str | None]:
            found = sandboxes.page(
                tx, organization_id, last, limit + 1, ascending=False, search=search
            )
            ids = [each.id for each in found[:limit]]
            for each in ids:
                after_commit(tx, partial(self.runner.nudge, each))
            accepted = [enqueue(tx, organization_id, each, Action.DELETE) for each in ids]
            return accepted, ids[-1] if len(found) > limit else None

        return await self.database.write(accept)

    async def update(
        self,
        organization_id: str,
        sandbox_id: str,
        once: Once | None,
        *,
        policy: NetworkPolicy | None = None,
        metadata: Metadata | None = None,
        lifetime: Callable[[Lifetime], Lifetime] | None = None,
        action: Action = Action.UPDATE,
    ) -> Operation:
        """A policy waits in no queue: it binds open connections by the time that this returns."""

        def accept(tx: Transaction) -> Operation:
            operation = enqueue(tx, organization_id, sandbox_id, action)
            if lifetime:
                before = owned(tx, organization_id, sandbox_id).lifetime
                sandboxes.set_lifetime(tx, sandbox_id, lifetime(before))
                audit.record(tx, organization_id, "lifetime.set", sandbox_id=sandbox_id)
            if policy:
                self.policies.store(tx, organization_id, sandbox_id, policy)
            if metadata is not None:
                sandboxes.set_metadata(tx, sandbox_id, metadata)
            return operation

        operation = await self.accept(accept, once)
        await self.policies.enforce(sandbox_id)
        return operation

    async def set_timeout(
        self, organization_id: str, sandbox_id: str, seconds: float, once: Once | None
    ) -> None:
        """It restarts the clock, and wakes nothing."""

        def change(before: Lifetime) -> Lifetime:
            if (stage := before.idle.timeout) is None:
                raise FailedPreconditionError("the sandbox's idle policy is not a single timeout")
            return replace(
                before, idle=replace(before.idle, stages=(replace(stage, after=seconds),))
            )

        self.activity.note_use((await self.get(organization_id, sandbox_id)).id, "access")
        await self.update(organization_id, sandbox_id, once, lifetime=change)

    async def usage(self, organization_id: str, sandbox_id: str) -> tuple[Usage, Counters | None]:
        sandbox = await self.get(organization_id, sandbox_id)
        if sandbox.boot is None:
            raise not_running(sandbox_id, sandbox.state)
        return await self.node.usage(sandbox_id)

    async def get(self, organization_id: str, sandbox_id: str) -> Sandbox:
        return self.activity.up_to_date(
            await self.database.read(owned, organization_id, sandbox_id)
        )

    async def get_any(self, sandbox_id: str) -> Sandbox:
        """For a caller who has shown a token of this very sandbox's."""
        if sandbox := await self.database.read(sandboxes.get, sandbox_id):
            return sandbox
        raise NotFoundError("there is no such sandbox", resource="sandbox")

    async def reachable_ids(self) -> list[str]:
        """Of every organization: all that have a VM, and as many again that sleep."""
        return await self.database.read(sandboxes.newest_ids, 2 * self.settings.max_sandboxes)

    async def page(
        self,
        organization_id: str,
        last: str | None,
        limit: int,
        *,
        ascending: bool = False,
        search: Search | None = None,
    ) -> list[Sandbox]:
        found = await self.database.read(
            sandboxes.page, organization_id, last, limit, ascending=ascending, search=search
        )
        return list(map(self.activity.up_to_date, found))

    async def operation(self, organization_id: str, operation_id: str, wait: float) -> Operation:
        async def read() -> Operation:
            operation = await self.database.read(operations.get, operation_id)
            if operation is None or operation.organization_id != organization_id:
                raise NotFoundError("there is no such operation", resource="operation")
            return operation

        return await self.changes.until(operation_id, read, lambda found: found.done, wait)

    async def outcome(self, operation: Operation) -> Operation:
        """Wait for its end, and raise its error if it has one."""
        while not operation.done:
            operation = await self.operation(
                operation.organization_id, operation.id, _RECHECK_SECONDS
            )
        if cause := operation.error:
            raise error_for(cause["code"], cause["message"], cause["details"])
        return operation

    async def events(self, operation: Operation, after: int) -> list[OperationEvent]:
        return await self.database.read(operations.events, operation.id, after)

    async def follow(self, operation: Operation, after: int) -> AsyncIterator[OperationEvent]:
        def read(tx: Transaction) -> tuple[list[OperationEvent], bool]:
            now = operations.get(tx, operation.id)
            return operations.events(tx, operation.id, after), now is None or now.done

        done = False
        while not done:
            events, done = await self.changes.until(
                operation.id, partial(self.database.read, read), any, _RECHECK_SECONDS
            )
            for event in events:
                after = event.sequence
                yield event

    async def until_deleted(self, sandbox_id: str) -> None:
        read = partial(self.database.read, sandboxes.get, sandbox_id)
        await self.changes.eventually(sandbox_id, read, lambda found: not found)

    async def history(self, sandbox_id: str, position: int) -> AsyncIterator[Operation]:
        """Each of its operations from that position on, as it is accepted, until it is deleted."""

        def read(tx: Transaction) -> tuple[list[Operation], bool]:
            return operations.from_position(tx, sandbox_id, position, 100), not sandboxes.state_of(
                tx, sandbox_id
            )

        while found := (
            await self.changes.eventually(sandbox_id, partial(self.database.read, read), any)
        )[0]:
            for operation in found:
                position = operation.position + 1
                yield operation

    async def accept(
        self, accept: Callable[[Transaction], Operation], once: Once | None
    ) -> Operation:
        def accept_once(tx: Transaction) -> Operation:
            earlier = idempotency.recall(tx, once)
            if earlier and (operation := operations.get(tx, earlier)):
                return operation
            operation = accept(tx)
            idempotency.remember(tx, once, operation.id)
            for each in (operation.sandbox_id, *operation.arguments.get("sandbox_ids", ())):
                after_commit(tx, partial(self.runner.nudge, each))
            return operation

        accepted = await self.database.write(accept_once)
        ids = {"operation_id": accepted.id, "sandbox_id": accepted.sandbox_id}
        log.info("operation accepted", **ids, action=accepted.action)
        return accepted
