import pwd

import pytest

from spacebox.host.setup import requirements
from spacebox.host.setup.user_setup import Plan
from spacebox.node.host_assets import host_arch

ALICE = pwd.struct_passwd(("alice", "x", 4321, 4321, "", "/home/alice", "/bin/sh"))
REMOVAL = "sudo usermod --del-subuids=100000-100999 --del-subgids=100000-100999 alice"


@pytest.mark.parametrize(
    ("rows", "adds", "removes"),
    [
        ("alice:100000:1001", False, False),
        ("4321:100000:65536 alice:300000:1", False, False),
        ("bob:100000:65536", True, False),
        ("alice:100000:1000", True, True),
        ("alice:100000:1000 alice:300000:65536", False, True),
    ],
)
def test_the_first_range_must_hold_each_owner(tmp_path, monkeypatch, rows, adds, removes):
    (table := tmp_path / "table").write_text(rows.replace(" ", "\n"))
    monkeypatch.setattr(requirements, "SUBORDINATE_TABLES", {"uid": table, "gid": table})
    plan = Plan(ALICE, host_arch())
    assert any("--add-subuids" in str(change) for change in plan.changes) is adds
    assert any(REMOVAL in limit for limit in plan.limits) is removes
    monkeypatch.setattr("os.geteuid", lambda: ALICE.pw_uid)
    monkeypatch.setattr("pwd.getpwuid", lambda _: ALICE)
    fix = requirements.subordinate_ids_fix() or ""
    assert ("setup --user alice" in fix) is (adds or removes)
    assert fix.startswith(REMOVAL) is removes
