"""Accepts creates: finds what a request means, and room for it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import attrs

from spacebox.config.settings import Settings
from spacebox.control.accounts import quotas
from spacebox.control.network.policies import Policies, without_lost_credentials
from spacebox.control.operations.queue import (
    OperationQueue,
    audit_operation,
    enqueue_operation,
    replayed_operation,
)
from spacebox.control.ownership import (
    owned_dataset,
    owned_sandbox,
    owned_snapshot,
    sandbox_id_by_name,
)
from spacebox.control.sandboxes import shapes
from spacebox.control.sandboxes.admission_queue import AdmissionQueue, WaitOptions
from spacebox.control.sandboxes.keepalives import Keepalives
from spacebox.control.sandboxes.placement import Hosting, admit
from spacebox.control.templates import releases
from spacebox.model.errors import (
    CapacityError,
    ConflictError,
    FailedPreconditionError,
    InvalidRequestError,
)
from spacebox.model.ids import new_id
from spacebox.model.network.policy import DENY_ALL, NetworkPolicy
from spacebox.model.node import Node
from spacebox.model.operations import IdempotencyKey, Operation
from spacebox.model.records import Ingress, Sandbox, Session, Template
from spacebox.model.sandbox.commands import Command
from spacebox.model.sandbox.lifecycle import Action, State
from spacebox.model.sandbox.lifetime import Clocks, Lifetime
from spacebox.model.sandbox.spec import Metadata, Mount, SandboxSpec
from spacebox.model.templates.builds import SERVICE_ID, TemplateReference
from spacebox.store.database import Database, Transaction
from spacebox.store.queries import operations, sandboxes, sessions, snapshots, templates
from spacebox.util.vault import Vault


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
    # If neither `network_policy`, nor its template or snapshot, gives one.
    default_policy: NetworkPolicy | None = None
    # If a sandbox has its name already, that one is woken instead.
    reuse: bool = False
    # Their names, by where they are mounted.
    datasets: dict[str, str] = field(default_factory=dict)


def _as_its_snapshot_was(tx: Transaction, organization_id: str, new: NewSandbox) -> NewSandbox:
    snapshot = owned_snapshot(tx, organization_id, new.snapshot_id or "")
    if (heritage := snapshots.context(tx, snapshot.id)) is None:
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


@attrs.frozen(kw_only=True)
class Creation:
    _database: Database
    _node: Node
    _settings: Settings
    _vault: Vault
    _hosting: Hosting
    _policies: Policies
    _operations: OperationQueue
    _admission: AdmissionQueue
    _keepalives: Keepalives

    async def replay(self, once: IdempotencyKey | None) -> Operation | None:
        """Ask this first: its snapshot, its template or a limit may have changed meanwhile."""
        return await self._database.read(replayed_operation, once) if once else None

    async def create(
        self,
        organization_id: str,
        new: NewSandbox,
        once: IdempotencyKey | None,
        patience: WaitOptions | None = None,
    ) -> Operation:
        operation = await self.replay(once)
        if operation is None:
            attempt = partial(self._create, organization_id, new, once)
            if patience is None:
                operation = await attempt(None)
            else:
                key = once.key if once else None
                operation = await self._admission.admit(organization_id, key, patience, attempt)
        if new.ephemeral and operation.action is Action.CREATE:
            self._keepalives.expect(operation.sandbox_id)
        return operation

    async def _create(
        self,
        organization_id: str,
        new: NewSandbox,
        once: IdempotencyKey | None,
        refusal: CapacityError | None,
    ) -> Operation:
        found = None
        if new.snapshot_id:
            new = await self._database.read(_as_its_snapshot_was, organization_id, new)
        elif not releases.is_built_in(new.template, self._node.info.built_in_templates):
            # If there is none, the create is accepted all the same, and fails.
            found = await self._database.read(releases.find, organization_id, new.template)
        template, release = found or (None, None)
        policy, lifetime = self._defaults_of(template)
        policy = new.network_policy or policy or new.default_policy
        lifetime = new.lifetime(lifetime)
        built_in = self._node.info.built_in_templates.get(
            TemplateReference.parse(new.template).name
        )
        default = release.shape if release else built_in
        shape = shapes.resolve_shape(new.resources, self._settings, default)
        if new.hardware_only and self._node.info.accelerator != "kvm":
            message = "hardware isolation is required, but this server has no working KVM"
            raise FailedPreconditionError(message, field="require_isolation")
        try:
            self._hosting.check_could_fit(shape)
            await self._node.check_room(shape)
        except CapacityError as error:
            refusal = error  # Held back, because a replay needs no room.

        def accept(tx: Transaction) -> Operation:
            if new.reuse and (existing := sandbox_id_by_name(tx, organization_id, new.name or "")):
                return self._wake_by_name(tx, owned_sandbox(tx, organization_id, existing), refusal)
            spec = SandboxSpec(
                new_id("sbx"),
                new.template,
                shape,
                self._vault.env.seal(new.env),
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
                self._policies.validate(tx, organization_id, policy or DENY_ALL)
                raise refusal
            now = time.time()
            labels = (new.name, new.metadata, new.resources, new.ephemeral)
            times = (now, now, lifetime, Clocks(*[now] * 6))
            sandbox = Sandbox(spec, organization_id, *labels, *times, ingress=new.ingress)
            admit(tx, self._hosting, sandbox, policy or DENY_ALL)
            operation = operations.enqueue(tx, organization_id, spec.id, Action.CREATE, {})
            audit_operation(
                tx, operation, template=new.template, snapshot_id=new.snapshot_id, **vars(shape)
            )
            if policy:
                self._policies.store(tx, organization_id, spec.id, policy)
            if release and release.start_command:
                service = Command(release.start_command)
                sessions.insert(tx, Session(SERVICE_ID, spec.id, service, True, now, now))
            return operation

        return await self._operations.accept(accept, once)

    def _wake_by_name(
        self, tx: Transaction, sandbox: Sandbox, refusal: CapacityError | None
    ) -> Operation:
        """A lack of room is raised here, so that it can be waited for."""
        if sandbox.state in (State.SUSPENDED, State.STOPPED):
            if refusal:
                raise refusal
            policy, cold = sandboxes.get_policy(tx, sandbox.id), sandbox.state is State.STOPPED
            self._hosting.place(tx, sandbox, policy, cold=cold)
        return enqueue_operation(tx, sandbox.organization_id, sandbox.id, Action.WAKE)

    async def defaults(
        self, organization_id: str, sandbox_id: str
    ) -> tuple[NetworkPolicy, Lifetime]:
        """Those of its template."""

        def read(tx: Transaction) -> list[Template]:
            reference = TemplateReference.parse(
                owned_sandbox(tx, organization_id, sandbox_id).spec.template
            )
            return templates.find(tx, organization_id=organization_id, name=reference.name)

        policy, lifetime = self._defaults_of(next(iter(await self._database.read(read)), None))
        return policy or DENY_ALL, lifetime

    def _defaults_of(self, template: Template | None) -> tuple[NetworkPolicy | None, Lifetime]:
        lifetime = self._settings.default_lifetime
        if template is None:
            return None, lifetime
        policy = NetworkPolicy(**template.network_policy) if template.network_policy else None
        return policy, replace(lifetime, idle=template.idle or lifetime.idle)
