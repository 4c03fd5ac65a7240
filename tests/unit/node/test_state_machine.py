import asyncio

import pytest

from spacebox.model.errors import NotRunningError
from spacebox.model.sandbox.lifecycle import State
from spacebox.model.sandbox.spec import BootInfo, Shape
from spacebox.node.sandbox.state_file import Record
from spacebox.node.sandbox.state_machine import (
    LIVE,
    TRANSIENT,
    TRANSITIONS,
    Event,
    Phase,
    StateMachine,
)

RECORD = Record(
    shape=Shape(1, 128, 64),
    user="user",
    env={},
    hardware_only=False,
    boot=BootInfo("qemu", "tcg", "cold", "", ()),
)


def after(directory, *events):
    machine = StateMachine(directory, RECORD)
    for event in events:
        machine.apply(event)
    return machine


def test_every_phase_is_reachable_and_every_live_one_can_end():
    reached = {phase for steps in TRANSITIONS.values() for phase in steps.values()}
    assert reached == set(Phase)
    for event in (Event.STOP, Event.FAIL, Event.FINISH):
        assert set(LIVE) <= TRANSITIONS[event].keys()
    assert not set(TRANSITIONS[Event.FINISH].values()) & set(TRANSIENT)


@pytest.mark.parametrize(
    ("before", "state", "phase"),
    [
        (Event.RESUME, State.RUNNING, Phase.RUNNING),
        (Event.PAUSE, State.PAUSED, Phase.PAUSED),
        (Event.DISK_FULL, State.PAUSED, Phase.WAITING_FOR_DISK),
    ],
)
def test_the_next_server_knows_where_a_capture_returns_to(tmp_path, before, state, phase):
    assert after(tmp_path, before, Event.CAPTURE).state is state
    assert after(tmp_path, Event.FINISH).phase is phase


def test_a_full_disk_never_makes_a_users_pause_end_by_itself(tmp_path):
    events = Event.PAUSE, Event.CAPTURE, Event.DISK_FULL, Event.FINISH
    assert after(tmp_path, *events).phase is Phase.PAUSED


@pytest.mark.parametrize(
    ("marker", "phase"), [("should-run", Phase.RUNNING), ("should-pause", Phase.PAUSED)]
)
def test_a_capture_that_the_first_release_left_is_finished_once(tmp_path, marker, phase):
    (tmp_path / marker).touch()
    assert after(tmp_path).phase in TRANSIENT
    assert after(tmp_path, Event.FINISH).phase is phase
    assert after(tmp_path).phase is phase


def test_a_sandbox_that_has_failed_is_not_suspended_after_all(tmp_path):
    machine = after(tmp_path, Event.CAPTURE)
    machine.apply(Event.FAIL, "it crashed")
    with pytest.raises(NotRunningError, match="failed: it crashed"):
        asyncio.run(machine.commit(Event.SUSPEND, RECORD))
    assert Record.read(tmp_path) is None


def test_a_commit_that_cannot_be_written_changes_nothing(tmp_path):
    machine = after(tmp_path, Event.CAPTURE)
    (tmp_path / "sandbox.json").mkdir()
    with pytest.raises(IsADirectoryError):
        asyncio.run(machine.commit(Event.SUSPEND, RECORD))
    assert (machine.phase, machine.record.state) == (Phase.CAPTURING_RUNNING, "live")
