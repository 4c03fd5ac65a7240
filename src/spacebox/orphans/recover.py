"""Gives an orphan a record again, from what its files say of it.

Its name, owner and network policy were in the database alone. So it gets those that are asked
for, and a policy that denies everything.
"""

import asyncio
import re
import time
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import ValidationError

from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.control.templates.service import publish
from spacebox.images import templates as images
from spacebox.model.cluster import Placement, compatibility_key
from spacebox.model.errors import (
    ConflictError,
    FailedPreconditionError,
    InvalidRequestError,
    NotFoundError,
)
from spacebox.model.ids import new_id
from spacebox.model.network.policy import DENY_ALL
from spacebox.model.records import (
    Dataset,
    Sandbox,
    Snapshot,
    SnapshotContext,
    Template,
    TemplateRelease,
)
from spacebox.model.sandbox.lifecycle import State
from spacebox.model.sandbox.lifetime import Clocks
from spacebox.model.sandbox.spec import MIB, SandboxConfig
from spacebox.model.templates import built_in
from spacebox.model.templates.builds import LATEST
from spacebox.model.volumes import Volume
from spacebox.node.cluster.generations import Generations
from spacebox.node.sandbox.state_file import Record
from spacebox.node.storage import snapshot_format
from spacebox.node.volumes.folder import DATA, RECORD, VolumeRecord
from spacebox.orphans import records
from spacebox.orphans.find import Orphan
from spacebox.runtime import drivers
from spacebox.store import env_sealing
from spacebox.store.database import Database, Transaction
from spacebox.store.queries import (
    accounts,
    audit,
    datasets,
    sandboxes,
    snapshots,
    templates,
    volumes,
)
from spacebox.store.queries.cluster import placements

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,254}")
_UNKNOWN_TEMPLATE = "unknown"
_RECOVERED = "it was recovered, and waits for `spacebox start`"


@dataclass(frozen=True)
class Recovery:
    paths: Paths
    settings: Settings
    database: Database
    organization: str
    name: str | None

    async def recover(self, orphan: Orphan, folder: Path) -> str:
        """Returns what it is called now. `folder` has at least the files that describe it."""
        if self.name is not None and not _NAME.fullmatch(self.name):
            raise InvalidRequestError(
                "--name takes 1 to 255 letters, digits, dots, dashes or underscores"
            )
        if orphan.kind == "sandbox":
            return await self._sandbox(folder)
        add = {
            "snapshot": self._snapshot,
            "template": self._release,
            "dataset": self._dataset,
            "volume": self._volume,
        }

        def change(tx: Transaction) -> str:
            name = add[orphan.kind](tx, owner := self._owner(tx), orphan, folder)
            audit.record(tx, owner, f"{orphan.kind}.recover", name)
            return name

        return await self.database.write(change)

    def _dataset(self, tx: Transaction, owner: str, orphan: Orphan, _: Path) -> str:
        if datasets.ready(tx, owner, name=(name := self._name_for(orphan))):
            raise ConflictError(f"there is a dataset {name} already; choose another --name")
        datasets.insert(tx, Dataset(orphan.id, owner, name, orphan.modified_at, orphan.size_bytes))
        return name

    def _volume(self, tx: Transaction, owner: str, orphan: Orphan, folder: Path) -> str:
        if volumes.named(tx, owner, name := self.name or f"recovered-{orphan.id[-12:]}"):
            raise ConflictError(f"there is a volume {name} already; choose another --name")
        if orphan.path:  # One host keeps no versions apart.
            version, size_mib = 1, (folder / DATA).stat().st_size // MIB
        else:
            record = VolumeRecord.model_validate_json((folder / RECORD).read_bytes())
            version, size_mib = int(orphan.bundle.rpartition("/")[2]), record.size_mib
        volume = Volume(
            id=orphan.id,
            organization_id=owner,
            name=name,
            size_mib=size_mib,
            created_at=orphan.modified_at,
            version=version,
            issued_version=version,
            used_bytes=orphan.size_bytes,
        )
        volumes.insert(tx, volume)
        return name

    def _release(self, tx: Transaction, owner: str, orphan: Orphan, folder: Path) -> str:
        try:
            manifest = images.Manifest.read(folder)
        except (ValidationError, FileNotFoundError):
            raise FailedPreconditionError("its manifest.json is damaged; build it again") from None
        name, now = self._name_for(orphan), time.time()
        if name in (built_in.SEED, *built_in.ON_DEMAND, *built_in.ALIASES):
            raise ConflictError(f"{name} is built in; choose another --name")
        if not templates.find(tx, organization_id=owner, name=name):
            new = Template(
                id=new_id("tpl"), organization_id=owner, name=name, created_at=now, updated_at=now
            )
            templates.insert(tx, new)
        [template] = templates.find(tx, organization_id=owner, name=name)
        taken = any(LATEST in each.tags for each in templates.releases(tx, template.id))
        release = TemplateRelease(
            template_id=template.id,
            digest=orphan.id,
            shape=self.settings.default_shape,
            start_command=manifest.service.command if manifest.service else None,
            built_at=manifest.built_at,
            tags=[] if taken else [LATEST],
            size_bytes=orphan.size_bytes,
        )
        publish(tx, release)
        return f"{name}@{orphan.id}" if taken else name

    def _snapshot(self, tx: Transaction, owner: str, orphan: Orphan, folder: Path) -> str:
        record = (manifest := snapshot_format.Manifest.read(folder)).record
        snapshot = Snapshot(
            id=orphan.id,
            organization_id=owner,
            sandbox_id=new_id("sbx"),
            kind="manual",
            label=self.name,
            template=_UNKNOWN_TEMPLATE,
            template_digest=record.boot.template_digest,
            shape=record.shape,
            created_at=orphan.modified_at,
            volumes=record.volumes,
        )
        snapshots.insert(tx, snapshot)
        snapshots.change(
            tx,
            orphan.id,
            state="ready",
            has_memory=manifest.has_memory,
            size_bytes=orphan.size_bytes,
            context=SnapshotContext(DENY_ALL.as_json(), []),
            datasets=[each.key for each in record.boot.datasets],
            compatibility=None if orphan.path else compatibility_key(record.compatibility),
        )
        return orphan.id

    async def _sandbox(self, place: Path) -> str:
        paths = self.paths
        node_id = paths.node_id.read_text().strip() if paths.node_id.exists() else None
        row = await self.database.read(sandboxes.get, place.name)
        if rebuilt := not Record.is_readable(place):
            if row and not await self.database.read(env_sealing.is_sealed):
                raise FailedPreconditionError("start the server once, to finish the upgrade")
            (await asyncio.to_thread(records.rebuild, place, row, paths, self.settings)).write(
                place
            )
        record = Record.read(place)
        assert record
        set_aside, sandbox_id = place.parent == paths.orphans, place.name
        if set_aside and row:
            awaited = row.placement.node_id == node_id and row.state is State.FAILED
            if not awaited or (paths.sandboxes / sandbox_id).exists():
                sandbox_id = new_id("sbx")  # The sandbox has carried on from another copy.
        # Only a start makes the server look at a directory again.
        served = not (rebuilt or set_aside or drivers.find(place)) and record.state != "live"
        state, why = (State(record.state), record.failure) if served else (State.FAILED, _RECOVERED)

        def change(tx: Transaction) -> int:
            if (sandbox := sandboxes.get(tx, sandbox_id)) is None:
                sandbox = self._row(self._owner(tx), sandbox_id, record, node_id)
                sandboxes.insert(tx, sandbox)
            sandboxes.set_state(tx, sandbox_id, state, failure=why, boot=record.boot)
            placements.change(tx, sandbox_id, fully_saved=False)
            audit.record(tx, sandbox.organization_id, "sandbox.recover", sandbox_id=sandbox_id)
            return sandbox.placement.generation

        generation = await self.database.write(change)
        if set_aside:
            Generations(paths).set(sandbox_id, generation)
            place.rename(paths.sandboxes / sandbox_id)
        return sandbox_id

    def _row(self, owner: str, sandbox_id: str, record: Record, node_id: str | None) -> Sandbox:
        config = SandboxConfig(
            template=_UNKNOWN_TEMPLATE,
            shape=record.shape,
            sealed_env=record.sealed_env,
            hardware_only=record.hardware_only,
            datasets=record.boot.datasets,
            # It holds no volume, so any that it has a file of is its own.
            volumes=tuple(replace(e, private=e.version is not None) for e in record.volumes),
        )
        now = time.time()
        return Sandbox(
            id=sandbox_id,
            organization_id=owner,
            config=config,
            name=self.name,
            created_at=now,
            updated_at=now,
            lifetime=replace(self.settings.default_lifetime, suspended_expiry=None),
            clocks=Clocks.all_at(now),
            state=State.FAILED,
            placement=Placement(node_id),
        )

    def _owner(self, tx: Transaction) -> str:
        if found := accounts.organization_id(tx, self.organization):
            return found
        raise NotFoundError(f"there is no organization {self.organization}; see `spacebox orgs`")

    def _name_for(self, orphan: Orphan) -> str:
        return self.name or f"recovered-{orphan.id.partition(':')[2][:12]}"
