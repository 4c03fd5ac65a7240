"""The jail, read from a live VMM, and what its guest can see."""

import os

from spacebox.host.isolation import cgroups
from spacebox.verify import checks
from tests.support.lab.checking import each_of, passes


@each_of(checks.select(["isolation"]))
def test_it_holds_and_warns_only_of_what_this_host_lacks(server, box, check):
    lacking = {
        "isolation.accelerator": box.info.accelerator != "kvm",
        "isolation.uid": os.geteuid() != 0,
        "isolation.seccomp": "has no seccomp filter" in server.log,
        "isolation.limits": cgroups.discover().missing,
    }
    outcome = passes(check, server, box=box, may_warn=True)
    assert outcome.status == ("warning" if lacking.get(check.name) else "pass"), outcome.reasons
