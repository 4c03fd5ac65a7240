"""The ways in which allow-lists have failed, tried by root in a guest.

They are the checks of `spacebox verify`, which `tests/system/verify` shows to be able to fail.
"""

from spacebox.verify import checks
from tests.support.lab.checking import each_of, passes


@each_of(checks.select(["network", "recovery.gateway"]))
def test_it_is_stopped_and_its_control_gets_through(lab, lab_server, guest, check):
    opened = check.name == "network.inward"  # The lab lists a private range.
    outcome = passes(check, lab_server, lab=lab, guest=guest, may_warn=opened)
    assert {each.kind for each in outcome.observations} == {"guard", "control"}
