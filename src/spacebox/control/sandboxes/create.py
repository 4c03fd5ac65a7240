"""Accepts creates: finds what a request means, and room for it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from spacebox.control.accounts import quotas
from spacebox.control.network.policies import without_lost_credentials
from spacebox.control.sandboxes import shapes
from spacebox.control.sandboxes.admission_queue import AdmissionQueue, WaitOptions
from spacebox.control.sandboxes.placement import admit
from spacebox.control.sandboxes.service import (
    Sandboxes,
    enqueue,
    named,
    owned,
    owned_dataset,
    owned_snapshot,
    record,
    replayed,
)
from spacebox.control.templates import releases
from spacebox.model.errors import (
    CapacityError,
    ConflictError,
    FailedPreconditionError,
    InvalidRequestError,
)
from spacebox.model.ids import new_id
from spacebox.model.network.policy import DENY_ALL, NetworkPolicy
from spacebox.model.operations import IdempotencyKey, Operation
from spacebox.model.records import Ingress, Sandbox, Session, Template
from spacebox.model.sandbox.commands import Command
from spacebox.model.sandbox.lifecycle import Action, State
from spacebox.model.sandbox.lifetime import Clocks, Lifetime
from spacebox.model.sandbox.spec import Metadata, Mount, SandboxSpec
from spacebox.model.templates.builds import SERVICE_ID, TemplateReference
from spacebox.store.database import Transaction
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


@dataclass(frozen=True)
class Creation:
    service: Sandboxes
    waiting: AdmissionQueue
    vault: Vault

    async def replay(self, once: IdempotencyKey | None) -> Operation | None:
        """Ask this first: its snapshot, its template or a limit may have changed meanwhile."""
        return await self.service.database.read(replayed, once) if once else None

    async def create(
        self,
        organization_id: str,
        new: NewSandbox,
        once: IdempotencyKey | None,
        patience: WaitOptions | None = None,
    ) -> Operation:
        if earlier := await self.replay(once):
            return earlier
        attempt = partial(self._create, organization_id, new, once)
        if patience is None:
            return await attempt(None)
        key = once.key if once else None
        return await self.waiting.admit(organization_id, key, patience, attempt)

    async def _create(
        self,
        organization_id: str,
        new: NewSandbox,
        once: IdempotencyKey | None,
        refusal: CapacityError | None,
    ) -> Operation:
        found = None
        if new.snapshot_id:
            new = await self.service.database.read(_as_its_snapshot_was, organization_id, new)
        elif not releases.is_built_in(new.template, self.service.node.info.built_in_templates):
            # If there is none, the create is accepted all the same, and fails.
            found = await self.service.database.read(releases.find, organization_id, new.template)
        template, release = found or (None, None)
        policy, lifetime = self._defaults_of(template)
        policy = new.network_policy or policy or new.default_policy
        lifetime = new.lifetime(lifetime)
        built_in = self.service.node.info.built_in_templates.get(
            TemplateReference.parse(new.template).name
        )
        default = release.shape if release else built_in
        shape = shapes.resolve_shape(new.resources, self.service.settings, default)
        if new.hardware_only and self.service.node.info.accelerator != "kvm":
            message = "hardware isolation is required, but this server has no working KVM"
            raise FailedPreconditionError(message, field="require_isolation")
        try:
            self.service.hosting.check_could_fit(shape)
            await self.service.node.check_room(shape)
        except CapacityError as error:
            refusal = error  # Held back, because a replay needs no room.

        def accept(tx: Transaction) -> Operation:
            if new.reuse and (existing := named(tx, organization_id, new.name or "")):
                return self._wake_by_name(tx, owned(tx, organization_id, existing), refusal)
            spec = SandboxSpec(
                new_id("sbx"),
                new.template,
                shape,
                self.vault.env.seal(new.env),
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
                self.service.policies.vet(tx, organization_id, policy or DENY_ALL)
                raise refusal
            now = time.time()
            labels = (new.name, new.metadata, new.resources, new.ephemeral)
            times = (now, now, lifetime, Clocks(*[now] * 6))
            sandbox = Sandbox(spec, organization_id, *labels, *times, ingress=new.ingress)
            admit(tx, self.service.hosting, sandbox, policy or DENY_ALL)
            operation = operations.enqueue(tx, organization_id, spec.id, Action.CREATE, {})
            record(tx, operation, template=new.template, snapshot_id=new.snapshot_id, **vars(shape))
            if policy:
                self.service.policies.store(tx, organization_id, spec.id, policy)
            if release and release.start_command:
                service = Command(release.start_command)
                sessions.insert(tx, Session(SERVICE_ID, spec.id, service, True, now, now))
            return operation

        return await self.service.accept(accept, once)

    def _wake_by_name(
        self, tx: Transaction, sandbox: Sandbox, refusal: CapacityError | None
    ) -> Operation:
        """A lack of room is raised here, so that it can be waited for."""
        if sandbox.state in (State.SUSPENDED, State.STOPPED):
            if refusal:
                raise refusal
            policy, cold = sandboxes.get_policy(tx, sandbox.id), sandbox.state is State.STOPPED
            self.service.hosting.place(tx, sandbox, policy, cold=cold)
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

        policy, lifetime = self._defaults_of(
            next(iter(await self.service.database.read(read)), None)
        )
        return policy or DENY_ALL, lifetime

    def _defaults_of(self, template: Template | None) -> tuple[NetworkPolicy | None, Lifetime]:
        lifetime = self.service.settings.default_lifetime
        if template is None:
            return None, lifetime
        policy = NetworkPolicy(**template.network_policy) if template.network_policy else None
        return policy, replace(lifetime, idle=template.idle or lifetime.idle)
