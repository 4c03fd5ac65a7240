"""`spacebox verify` as a command: what it touches, what it skips, and how it ends."""

import json
import os
import signal
import socket
import subprocess
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

from spacebox.config.paths import Paths
from spacebox.host import files, programs
from spacebox.host.isolation.jail import Jail
from spacebox.verify import checks
from spacebox.verify.lab.world import ALLOWED, F
from spacebox.verify.scratch import link_images, scratch_folder
from tests.support.home import CACHE, SPACEBOX, environment, eventually, view_for_a_plain_user
from tests.system.verify.running import having, outcomes, root_only

pytestmark = root_only
slow = pytest.mark.slow


def copy_of_the_cache(directory):
    link_images(Paths(directory / "no-home", CACHE), directory / "cache")
    return directory / "cache"


def listing(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


@slow
@pytest.mark.timeout(900)
def test_a_whole_run_passes_and_warns_of_emulation(verifier, tmp_path):
    junit = tmp_path / "report.xml"
    code, printed = verifier.set(accelerator="tcg").run("--junit", junit)
    verdicts = ["Isolation: WARNING", "Network: PASS", "Credentials: PASS", "Recovery: PASS"]
    assert (code, [each for each in verdicts if each in printed]) == (0, verdicts), printed
    assert "a self-test, not an audit" in printed
    assert "An allowed site that relays" in printed
    cases = {case.get("name"): case for case in ElementTree.parse(junit).iter("testcase")}
    assert list(cases) == [each.name for each in checks.ALL]
    assert "emulated" in cases["isolation.accelerator"].find("skipped").get("message")


def test_on_a_clusters_node_it_uses_the_settings_and_none_of_the_services(verifier, tmp_path):
    cache = copy_of_the_cache(tmp_path)
    verifier.home.mkdir()
    (verifier.home / "spacebox.toml").write_text(
        'jail_uid_base = 1_500_000_000\negress_allow_ranges = ["100.64.0.0/10"]\n'
        '[egress_profiles]\nours = ["GET a.example.com/v1", "tcp://a.example.com:22"]\n'
    )
    before = listing(verifier.home), listing(cache)
    with socket.create_server(("127.0.0.1", 0)) as service:
        at = f"127.0.0.1:{service.getsockname()[1]}"
        real = {
            "role": "node",
            "cluster_join": at,
            "database_url": f"postgresql://me:hunter2@{at}/real",
            "storage_url": f"file://{tmp_path}/storage",
            "cluster_key_file": tmp_path / "no-such-key",
            "secret_key_file": tmp_path / "no-such-key",
        }
        verifier.set(cache=cache, **real).env["HTTPS_PROXY"] = f"http://me:hunter2@{at}"
        code, report = verifier.report("isolation.uid", "network.inward")
        service.setblocking(False)
        with pytest.raises(BlockingIOError):
            service.accept()
    found = outcomes(report)
    assert (code, found["isolation.uid"]["status"]) == (0, "pass"), found
    assert found["isolation.uid"]["facts"][0].startswith("uid 150")
    assert found["network.inward"]["status"] == "warning"
    assert "100.64.0.0/10" in found["network.inward"]["reasons"][0]
    assert {*real, "HTTPS_PROXY", "listen"} <= {each["name"] for each in report["overrides"]}
    assert "hunter2" not in json.dumps(report)
    assert "failover" in report["not_tested"][-1]
    assert len(report["not_selected"]) == len(checks.ALL) - 2
    assert (listing(verifier.home), listing(cache)) == before


def under_way(verifier, process):
    """The jails of a run that has a guest and a gateway."""
    assert "network.forged_dns: pass" in process.stderr.readline()
    jails = [Jail.find(path.parent) for path in verifier.scratch.rglob("jail.json")]
    assert len(jails) == 2
    return jails, [each for jail in jails for each in (jail.monitor, jail.console, jail.program)]


def check_gone(jails, processes):
    eventually(lambda: not any(each.exists() for each in processes))  # They are init's to reap.
    assert not [group for jail in jails for group in jail.groups if Path(group).exists()]


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=slow)])
def test_it_has_no_way_out_and_a_signal_leaves_nothing(verifier, number):
    with verifier.start("network") as process:
        try:
            started = under_way(verifier, process)
            for pid in (process.pid, *verifier.processes()):
                rows = Path(f"/proc/{pid}/net/dev").read_text().splitlines()[2:]
                assert {row.split(":")[0].strip() for row in rows} == {"lo", "wire"}
        finally:
            process.send_signal(number)
        eventually(lambda: process.send_signal(number) or process.poll() is not None)  # Impatient.
        assert process.stdout.read() == ""
        assert "interrupted" in process.stderr.read()
    assert process.returncode in (128 + number, -number)  # The last may come as Python exits.
    verifier.check_nothing_is_left()
    check_gone(*started)


@slow
def test_the_next_run_clears_away_one_that_was_killed(verifier):
    with verifier.start("network") as process:
        try:
            started = under_way(verifier, process)
        finally:
            process.kill()
    assert verifier.run("isolation.capabilities")[0] == 0
    check_gone(*started)


def test_a_run_leaves_alone_a_live_one_and_what_is_not_a_runs(tmp_path):
    (other := tmp_path / "spacebox-verify-reports").mkdir()
    with scratch_folder(tmp_path) as first, scratch_folder(tmp_path):
        assert first.exists()
    assert list(tmp_path.iterdir()) == [other]


@slow
def test_a_control_that_fails_fails_its_check(verifier):
    code, report = verifier.set(egress_hosts={ALLOWED: F}).report("network.dot_segments")
    (found,) = outcomes(report).values()
    assert (code, found["status"]) == (1, "fail")
    assert {why.partition(":")[0] for why in found["reasons"]} == {"control failed"}


def test_with_no_images_all_is_skipped_with_the_fix(verifier, tmp_path):
    code, report = verifier.set(cache=tmp_path / "empty").report()
    assert (code, report["verdict"]) == (3, "incomplete")
    assert len(having("skipped", report)) == len(checks.ALL)
    assert {each["fix"] for each in outcomes(report).values()} == {"run `spacebox setup`"}
    assert not (tmp_path / "empty").exists()


@slow
def test_a_server_that_does_not_start_is_quoted(verifier):
    code, report = verifier.set(accelerator="tcg", runtime="firecracker").report("recovery.vmm")
    assert code == 3
    assert "asks for firecracker" in outcomes(report)["recovery.vmm"]["reasons"][0]


@slow
def test_with_no_lab_only_the_checks_that_need_one_are_skipped(verifier, tmp_path):
    (wrapper := tmp_path / "bin/ip").parent.mkdir()
    wrapper.write_text("#!/bin/sh\nprintf 'Unknown \\033[2Jdevice type' >&2; exit 1\n")
    wrapper.chmod(0o755)
    verifier.env["PATH"] = f"{wrapper.parent}:{verifier.env['PATH']}"
    code, printed = verifier.run("isolation.namespaces", "network.relay")
    assert code == 3
    assert all(each in printed for each in ("Isolation: PASS", "Network: INCOMPLETE", "veth"))
    assert "Unknown \\x1b[2Jdevice type" in printed


def test_names_are_listed_and_a_wrong_one_is_refused(verifier):
    code, printed = verifier.run("--list", "credentials", "recovery.vmm")
    assert (code, len(printed.splitlines())) == (0, 6)
    assert verifier.run("network.nothing") == (2, "")


@slow
@pytest.mark.parametrize("user_namespaces", [True, False])
def test_as_a_plain_user(user_namespaces):
    nobody = 65534
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        top = Path(name)
        for path in list(copy_of_the_cache(top).rglob("*/*/*")):  # Or the links would be chowned.
            files.copy_sparse(path, top / "copy")
            (top / "copy").chmod(path.stat().st_mode)
            (top / "copy").replace(path)
        for path in (top, *top.rglob("*")):
            assert path.is_dir() or path.stat().st_nlink == 1
            os.chown(path, nobody, nobody)
        argv = view_for_a_plain_user()
        argv += [programs.require("setpriv"), f"--reuid={nobody}", f"--regid={nobody}"]
        argv += ["--clear-groups", "--inh-caps=-all"]
        if not user_namespaces:
            argv += ["bwrap", "--dev-bind", "/", "/", "--unshare-user", "--disable-userns"]
        chosen = ["isolation.uid", "isolation.namespaces", "network.address_rules"]
        result = subprocess.run(
            [*argv, *SPACEBOX, "verify", "--json", *chosen, "credentials.guest"],
            env=environment(top / "home", cache=top / "cache", accelerator="tcg"),
            cwd="/",
            capture_output=True,
            text=True,
        )
        assert not list(top.glob("cache/spacebox-verify-*"))
    assert result.stdout, result.stderr
    found = outcomes(json.loads(result.stdout))
    statuses = [each["status"] for each in found.values()]
    if user_namespaces:
        online = "pass" if Path("/dev/net/tun").stat().st_mode & 0o002 else "skipped"
        assert statuses == ["warning", "pass", online, online], found
    else:
        assert (result.returncode, statuses) == (3, ["skipped"] * 4)
        assert "as root" in found["isolation.uid"]["fix"]
