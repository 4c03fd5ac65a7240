"""A writer's hold through orders of events that real VMs would seldom hit, on a real PostgreSQL."""

import asyncio

import pytest
from structlog.testing import capture_logs

from spacebox import UnavailableError
from spacebox.control.cluster import failover
from spacebox.control.sandboxes.placement import place_and_insert
from spacebox.control.volumes import holds
from spacebox.model.errors import OutageError
from spacebox.model.network.policy import DENY_ALL
from spacebox.model.sandbox.lifecycle import Action, State
from spacebox.model.volumes import MountRequest
from spacebox.store.queries import snapshots
from tests.support.cluster.simulated import new_sandbox
from tests.support.cluster.stage import nothing

pytestmark = pytest.mark.cluster


async def new_writer(stage, *actions):
    def insert(tx):
        mount = holds.resolve(tx, stage.owner, MountRequest(path="/data", volume="data"))
        sandbox = new_sandbox(stage.owner, volumes=(mount,))
        place_and_insert(tx, stage.hosting, sandbox, DENY_ALL)
        return holds.acquire(tx, sandbox).id

    await stage.services.volumes.create(stage.owner, "data", 16, None)
    await succeed(stage, writer := await stage.database.write(insert), *actions)
    return writer


async def succeed(stage, sandbox_id, *actions):
    for action in actions:
        assert (await stage.act(sandbox_id, action)).error is None
    await stage.settled()


async def version_and_holders(stage):
    volume, holders = await stage.services.volumes.get(stage.owner, "data")
    return volume.version, [each.sandbox_id for each in holders]


async def begin_checkpoint(stage, sandbox_id):
    return await stage.services.snapshots.checkpoint(stage.owner, sandbox_id, None, None)


async def storage_is_down(*_):
    raise UnavailableError("storage is down")


def test_a_create_that_loses_its_node_and_finds_no_other_lets_go(play):
    async def scene(stage):
        await stage.node("a")
        writer = await new_writer(stage)
        await stage.database.write(failover.mark_lost, "a")
        assert (await stage.act(writer, Action.CREATE)).error
        await succeed(stage, writer, Action.DELETE)
        assert await version_and_holders(stage) == (0, [])

    play(scene)


def test_a_stop_that_storage_refuses_still_outdates_the_saved_memory(play):
    async def scene(stage):
        vms = (await stage.node("a")).vms
        writer = await new_writer(stage, Action.CREATE, Action.SUSPEND)
        vms.publish_volumes = storage_is_down
        assert (await stage.act(writer, Action.STOP)).error
        vms.publish_volumes = nothing
        await succeed(stage, writer, Action.RELEASE)
        await stage.heartbeat("a")
        await stage.settled()
        saved = await stage.database.read(
            snapshots.get, (await stage.get(writer)).placement.durable_id
        )
        assert not saved.has_memory

    play(scene)


def test_a_node_that_is_given_up_during_a_release_commits_nothing(play):
    async def scene(stage):
        vms = (await stage.node("a")).vms
        writer = await new_writer(stage, Action.CREATE, Action.SUSPEND, Action.WAKE)
        await stage.node("b")
        vms.publish_volumes = lambda: stage.database.write(failover.mark_lost, "a")
        assert (await stage.act(writer, Action.STOP)).error
        await stage.settled()
        assert await version_and_holders(stage) == (0, [writer])

    play(scene)


def test_memory_from_an_earlier_hold_is_given_up_and_the_volume_is_not(play):
    async def scene(stage):
        vms = (await stage.node("a")).vms
        writer = await new_writer(stage, Action.CREATE, Action.SUSPEND, Action.WAKE)
        vms.states[writer] = State.FAILED
        await stage.heartbeat("a")
        await stage.settled()
        await succeed(stage, writer, Action.RELEASE, Action.START)
        await stage.node("b")
        await stage.database.write(failover.mark_lost, "a")
        assert (await stage.get(writer)).state is State.STOPPED
        await succeed(stage, writer, Action.WAKE)
        assert await version_and_holders(stage) == (1, [writer])

    play(scene)


def test_a_snapshot_after_a_failed_start_has_the_volume_that_the_node_never_took(play):
    async def scene(stage):
        vms = (await stage.node("a")).vms
        writer = await new_writer(stage, Action.CREATE, Action.STOP)
        vms.before_boot = storage_is_down
        assert (await stage.act(writer, Action.START)).error
        take, asked_for = vms.snapshot, []

        async def snapshot(*ids, volumes, **options):
            asked_for.extend((each.name, each.version) for each in volumes)
            return await take(*ids, **options)

        vms.snapshot = snapshot
        await begin_checkpoint(stage, writer)
        await stage.settled()
        assert asked_for == [("data", 1)]
        assert await version_and_holders(stage) == (1, [writer])

    play(scene)


def test_a_stopped_sandbox_s_snapshot_holds_the_volume_through_an_outage(play):
    async def node_is_away(*_, **__):
        raise OutageError("the node is away")

    async def scene(stage):
        vms = (await stage.node("a")).vms
        writer = await new_writer(stage, Action.CREATE, Action.STOP)
        vms.snapshot = node_is_away
        with capture_logs() as logs:
            operation = await begin_checkpoint(stage, writer)
            while not any(each["event"] == "operations are held up" for each in logs):
                await asyncio.sleep(0.01)
        assert await version_and_holders(stage) == (1, [writer])
        del vms.snapshot
        assert (await stage.services.operations.get(stage.owner, operation.id, 60)).done
        assert await version_and_holders(stage) == (1, [])

    play(scene)
