"""Placement and lost nodes, with simulated nodes on a real PostgreSQL."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace

import pytest

from spacebox import CapacityError, FailedPreconditionError
from spacebox.config.settings import Settings
from spacebox.control.cluster import failover
from spacebox.control.cluster.remote_lifecycle import RemoteLifecycle
from spacebox.control.cluster.scheduler import Scheduler
from spacebox.control.sandboxes.placement import make_room, place_and_insert
from spacebox.model.accounts import OrganizationLimits
from spacebox.model.errors import OutageError
from spacebox.model.network.policy import DENY_ALL, NetworkPolicy
from spacebox.model.records import Snapshot
from spacebox.model.sandbox.lifecycle import Action, State
from spacebox.store.connect import open_database
from spacebox.store.queries import accounts, operations, sandboxes, snapshots
from spacebox.store.queries.cluster import leases, nodes, placements
from tests.support.cluster.simulated import add_node, new_sandbox

OPEN = NetworkPolicy(egress={"default_action": "allow"})


class World:
    def __init__(self, url, database):
        self.url, self.database = url, database
        self.hosting = RemoteLifecycle(
            None, Scheduler(Settings(memory_overcommit=1.5, cpu_overcommit=4)), "us", None
        )
        self.owner = self.do(accounts.add_organization, "o", OrganizationLimits()).id

    def do(self, change, *args, **options):
        return asyncio.run(self.database.write(change, *args, **options))

    def create(self, policy=DENY_ALL, **options):
        self.do(
            place_and_insert, self.hosting, sandbox := new_sandbox(self.owner, **options), policy
        )
        self.do(sandboxes.set_state, sandbox.id, State.RUNNING)
        return self.get(sandbox)

    def get(self, sandbox):
        return self.do(sandboxes.get, sandbox.id)

    def suspend(self, sandbox, compatibility):
        what = (
            self.owner,
            sandbox.id,
            "rest",
            None,
            "seed",
            None,
            sandbox.config.shape,
            1,
            "ready",
        )
        self.do(snapshots.insert, Snapshot("snap", *what, compatibility=compatibility))
        self.do(placements.set_durable, sandbox.id, "snap", fully_saved=True)
        self.do(sandboxes.set_state, sandbox.id, State.SUSPENDED)

    def wake(self, sandbox, **options):
        self.do(make_room, self.hosting, self.get(sandbox), **options)
        return self.get(sandbox).placement.node_id


@pytest.fixture
def world(shared_postgres):
    with open_database(url := shared_postgres.new_database()) as database:
        yield World(url, database)


@pytest.mark.parametrize(("vcpu", "fit"), [(1, 12), (4, 4)])
def test_creates_at_once_on_four_replicas_never_pass_a_ratio(world, vcpu, fit):
    for name in "abc":
        world.do(add_node, name)

    async def race(replicas):
        attempts = [
            each.write(place_and_insert, world.hosting, new_sandbox(world.owner, vcpu), DENY_ALL)
            for each in replicas * 15
        ]
        return await asyncio.gather(*attempts, return_exceptions=True)

    with ExitStack() as stack:
        outcomes = asyncio.run(
            race([stack.enter_context(open_database(world.url)) for _ in "1234"])
        )
    assert {type(each) for each in outcomes} == {type(None), CapacityError}
    assert [len(world.do(placements.on_node, name)) for name in "abc"] == [fit] * 3


def test_the_emptiest_node_wins_unless_another_has_the_template(world):
    for name in "ab":
        world.do(add_node, name)
    assert [world.create().placement.node_id for _ in range(4)] == ["a", "b", "a", "b"]
    world.do(nodes.set_templates, "b", ["seed"])
    assert "".join(world.create().placement.node_id for _ in range(6)).count("b") in (4, 5)


def test_a_node_must_offer_what_the_sandbox_needs(world):
    world.do(add_node, "offline", memory_mib=10**6, obstacle="no tun")
    with pytest.raises(CapacityError, match="no node is ready that has KVM"):
        world.create(hardware_only=True)
    with pytest.raises(CapacityError, match="that gives guests a network"):
        world.create(OPEN)
    world.do(add_node, "full", accelerator="kvm")
    assert world.create(OPEN, hardware_only=True).placement.node_id == "full"
    world.do(nodes.change, "full", crowded=True)
    with pytest.raises(CapacityError, match="no node has room"):
        world.create(OPEN)


def test_memory_wakes_only_where_it_can_be_restored_and_a_disk_anywhere(world):
    world.do(add_node, "home")
    world.suspend(sandbox := world.create(), "a")
    world.do(add_node, "unlike", memory_mib=10**6, kind="b")
    assert world.wake(sandbox) == "home"
    world.do(nodes.change, "home", drain="operator")
    with pytest.raises(CapacityError, match="can restore its memory"):
        world.wake(sandbox)
    assert world.wake(sandbox, cold=True) == "unlike"
    world.do(add_node, "alike")
    assert world.wake(sandbox, cold=True) == "alike"


def test_a_lost_node_s_operations_can_record_nothing_more(world):
    world.do(add_node, "a")
    unsaved, saved = world.create(), world.create()
    world.suspend(saved, "a")

    def begin(tx, sandbox, action):
        return operations.claim(tx, operations.enqueue(tx, world.owner, sandbox.id, action), "us")

    suspending, waking = (
        world.do(begin, unsaved, Action.SUSPEND),
        world.do(begin, saved, Action.WAKE),
    )
    world.do(leases.grant, ["a"], "a", 60)
    assert (world.do(failover.overdue), world.do(failover.mark_lost, "a")) == ([], None)
    world.do(leases.release_all, "a")
    assert world.do(failover.overdue) == ["a"]
    world.do(failover.mark_lost, "a")

    for operation in (suspending, waking):
        with pytest.raises(OutageError):
            world.do(operations.succeed, operation, State.RUNNING, changed=True)
    assert world.do(operations.get, suspending.id).error["details"] == {"reason": "node_lost"}
    assert world.do(operations.get, waking.id) == replace(waking, runner=None)
    assert (world.get(unsaved).state, world.get(saved).placement.node_id) == (State.FAILED, None)
    with pytest.raises(FailedPreconditionError, match="its node was lost"):
        world.wake(unsaved, cold=True)
