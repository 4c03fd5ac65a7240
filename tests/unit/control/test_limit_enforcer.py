"""The host's deadline, against guests that stall or chatter, and servers that stall."""

import asyncio
import time
from contextlib import closing

import pytest

from spacebox.control.commands import limit_enforcer
from spacebox.control.commands.limit_enforcer import LimitEnforcer, LimitExceededError
from spacebox.model.sandbox.commands import Command, Exit, Output, ProcessStatus
from spacebox.node.agent.command_clock import CommandClock

NOTHING = Output([], 1, 0, None)
ENDED = Output([], 1, 0, Exit(0, "exited", None, False, 0))


@pytest.fixture(autouse=True)
def short_times(monkeypatch):
    for name, seconds in {"GRACE": 0.05, "DRAIN": 0.05, "TICK": 0.002}.items():
        monkeypatch.setattr(limit_enforcer, f"{name}_SECONDS", seconds)


class Guest:
    def __init__(self, *, exit=None, silent=False):
        self.exit, self.silent = exit, silent
        self.clock = CommandClock()
        self.clock.set_running(True)
        self.clock.note_start("p")

    async def reach(self):
        return self

    async def seconds_run(self, process_id):
        return self.clock.seconds_run(process_id)

    async def status(self, process_id):
        await asyncio.sleep(999 if self.silent else 0)
        return ProcessStatus(process_id, 1, 0, self.exit)

    def stream(self):
        return closing(LimitEnforcer("p", Command(["x"], timeout=0.02), self.reach))


def run(job):
    return asyncio.run(asyncio.wait_for(job, 20))


@pytest.mark.parametrize("guest", [{}, {"silent": True}, {"exit": ENDED.exit}])
@pytest.mark.parametrize("answers_after", [0.001, 999])
def test_no_guest_holds_a_stream_for_ever(guest, answers_after):
    async def read():
        with Guest(**guest).stream() as judge:
            while True:
                await judge.in_time(asyncio.sleep(answers_after, NOTHING))

    with pytest.raises(LimitExceededError) as verdict:
        run(read())
    assert verdict.value.exit.reason == "timeout"


def test_a_new_stream_starts_no_new_count():
    async def reconnect_again_and_again(guest):
        while True:
            with guest.stream() as judge:
                await judge.in_time(asyncio.sleep(0.015, NOTHING))

    with pytest.raises(LimitExceededError):
        run(reconnect_again_and_again(Guest()))


def test_time_in_which_the_vm_does_not_run_is_not_counted():
    async def read(guest):
        guest.clock.set_running(False)
        with guest.stream() as judge:
            return await judge.in_time(asyncio.sleep(0.2, ENDED))

    assert run(read(Guest(silent=True))) is ENDED


@pytest.mark.parametrize("stalls_after", [0.01, 0.03])
def test_a_stall_of_the_server_is_not_held_against_the_guest(stalls_after):
    async def answer_behind_a_stall():
        await asyncio.sleep(stalls_after)
        time.sleep(0.2)
        return await asyncio.sleep(0.005, ENDED)

    async def read():
        with Guest(silent=True).stream() as judge:
            return await judge.in_time(answer_behind_a_stall())

    assert run(read()) is ENDED
