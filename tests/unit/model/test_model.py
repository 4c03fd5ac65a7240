import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spacebox import ConflictError
from spacebox.control.commands.cursors import Cursor
from spacebox.model.ids import is_id, new_id
from spacebox.model.sandbox import lifecycle
from spacebox.model.sandbox.lifecycle import Action, State


def test_ids_are_uuid7_and_sort_by_age():
    ids = [new_id("sbx") for _ in range(1000)]
    assert ids == sorted(set(ids))
    assert all(is_id("sbx", each) and uuid.UUID(each[4:]).version == 7 for each in ids)


def test_every_step_can_be_taken_up_again_after_a_crash():
    for action, steps in lifecycle.TRANSITIONS.items():
        for step in steps.values():
            assert lifecycle.step(action, step.during) == step
            if action not in (Action.ROLLBACK, Action.MOVE):  # These may end where they began.
                assert lifecycle.step(action, step.after) is None


@pytest.mark.parametrize("state", [State.STOPPED, State.FAILED, State.DELETED])
def test_only_a_live_sandbox_can_be_paused(state):
    with pytest.raises(ConflictError, match=f"cannot pause a sandbox that is {state}"):
        lifecycle.step(Action.PAUSE, state)


@given(st.integers(1, 2**14 - 2), st.integers(0, 2**38 - 2))
def test_event_ids_rise_and_lead_back_to_their_place(generation, seq):
    cursor = Cursor(generation, seq)
    assert cursor.id < cursor.resync_id < cursor.at(seq + 1).id < cursor.rewound().resync_id < 2**53
    assert Cursor.parse(cursor.id) == Cursor.parse(cursor.resync_id) == cursor
