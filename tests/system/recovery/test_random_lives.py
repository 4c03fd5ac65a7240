"""Random operations, several at once, against the transition table and a real VM."""

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from spacebox import ConflictError
from spacebox.model.sandbox import lifecycle
from spacebox.model.sandbox.lifecycle import Action, State
from tests.support.home import WAIT

# A stop costs a cold boot, so it is drawn seldom.
VERBS = st.sampled_from(
    ["pause", "resume", "suspend", "restore", "wake", "start", "checkpoint"] * 3 + ["stop"]
)


@pytest.mark.slow
def test_random_lives(server, api):
    class Life(RuleBasedStateMachine):
        @initialize()
        def create(self):
            self.box, self.state, self.memory, self.disk = server.create(), State.RUNNING, "", ""

        @rule(verbs=st.lists(VERBS, min_size=1, max_size=4))
        def ask_at_once(self, verbs):
            """Each is accepted before the one before it has ended, and they must run in order."""
            accepted = [api.post(f"/v1/sandboxes/{self.box.id}:{verb}").json() for verb in verbs]
            for verb, reply in zip(verbs, accepted, strict=True):
                outcome = api.get(f"/v1/operations/{reply['operation_id']}", headers=WAIT).json()
                try:
                    step = (
                        None if verb == "checkpoint" else lifecycle.step(Action(verb), self.state)
                    )
                except ConflictError:
                    assert outcome["terminal_error_code"] == "conflict"
                    continue
                self.state = step.after if step else self.state
                self.memory *= self.state is not State.STOPPED
                assert outcome["result"]["state"] == self.state, outcome

        @rule()
        def write(self):
            self.box.wake()
            self.state, self.memory, self.disk = State.RUNNING, self.memory + "m", self.disk + "d"
            said = self.box.run("printf m >> /dev/shm/f; printf d >> f; cat /dev/shm/f f").stdout
            assert said == self.memory + self.disk

        @invariant()
        def the_host_agrees(self):
            assert self.box.refresh().state == self.state
            assert (server.jail(self.box.id) is None) == (self.state in lifecycle.WITHOUT_VM)

        def teardown(self):
            if hasattr(self, "box"):
                self.box.delete()

    limits = settings(
        max_examples=4,
        stateful_step_count=12,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(5)(Life), settings=limits)
