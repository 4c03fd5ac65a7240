"""Every check can fail: with its guard weakened it goes red, and the checks beside it don't."""

import shutil
from pathlib import Path

import pytest

import spacebox
from spacebox.verify import checks
from tests.system.verify.running import having, outcomes, root_only
from tests.system.verify.weakenings import WEAKENINGS

SOURCE = Path(spacebox.__file__).parent
QUICK = "network.framing"


def weakened(verifier, directory, edits):
    copy = directory / "weakened/spacebox"
    shutil.copytree(SOURCE, copy)
    for file, old, new in edits:
        (copy / file).write_text((copy / file).read_text().replace(old, new))
    verifier.set(runtime="qemu").env["PYTHONPATH"] = str(copy.parent)
    return verifier


def with_its_neighbours(name):
    """Those of its section that run just before and after it."""
    section = [each.name for each in checks.select([name.partition(".")[0]])]
    place = section.index(name)
    return section[max(place - 1, 0) : place + 2]


def test_each_check_has_a_weakening_that_fits_the_source():
    assert [each.red for each in WEAKENINGS] == [each.name for each in checks.ALL]
    for file, old, _ in (edit for each in WEAKENINGS for edit in each.edits):
        assert (SOURCE / file).read_text().count(old) == 1, (file, old)


@root_only
@pytest.mark.parametrize(
    "weakening",
    [
        pytest.param(each, id=each.red, marks=() if each.red == QUICK else pytest.mark.slow)
        for each in WEAKENINGS
    ],
)
def test_exactly_that_check_goes_red(verifier, tmp_path, weakening):
    chosen = with_its_neighbours(weakening.red)
    code, report = weakened(verifier, tmp_path, weakening.edits).report(*chosen)
    found = outcomes(report)
    red = {name: found[name]["reasons"] for name in having("fail", report)}
    assert (code, set(red), having("skipped", report)) == (1, {weakening.red}, set()), red
    broken_guards = [why for why in red[weakening.red] if why.startswith("not so")]
    assert weakening.telltale in "\n".join(broken_guards)
    assert found[weakening.red]["fix"]


@root_only
@pytest.mark.slow
def test_a_secret_in_the_environment_is_found_wherever_it_goes(verifier, tmp_path):
    old = "return egress.ruleset.placeholders if egress else {}"
    new = "return egress.ruleset.placeholders | {'X': ''.join(egress.secrets.values())}"
    chosen = {"network.placeholders", "credentials.guest", "credentials.snapshot"}
    _, report = weakened(verifier, tmp_path, [("node/network/manager.py", old, new)]).report(
        *chosen, "credentials.database"
    )
    assert having("fail", report) == chosen
