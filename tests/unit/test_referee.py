"""The host's deadline, against guests that stall or chatter."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from spacebox.control import referee
from spacebox.control.referee import OverruledError, Referee
from spacebox.model.lifecycle import State
from spacebox.model.values import Command, Output

NOTHING = Output([], 1, 0, None)


@pytest.fixture(autouse=True)
def no_grace(monkeypatch):
    monkeypatch.setattr(referee, "GRACE_SECONDS", 0)


def judging(*states):
    """The sandbox is found in each of these states in turn."""
    left = list(states)

    async def read():
        state, changed = left.pop(0)
        return SimpleNamespace(state=state, updated_at=time.time() if changed else 0)

    return Referee(Command(["x"], timeout=0.02), read), left


def test_a_pause_and_the_wake_after_it_each_start_the_clock_again():
    judge, left = judging((State.PAUSED, False), (State.RUNNING, True), (State.RUNNING, False))
    with pytest.raises(OverruledError) as verdict:
        asyncio.run(judge.in_time(asyncio.Event().wait()))
    assert (verdict.value.exit.reason, left) == ("timeout", [])


def test_a_guest_that_always_answers_at_once_is_held_to_it_too():
    judge, _ = judging((State.RUNNING, False), (State.RUNNING, False))

    async def chatter():
        while True:
            await judge.in_time(asyncio.sleep(0.001, NOTHING))

    with pytest.raises(OverruledError):
        asyncio.run(chatter())
