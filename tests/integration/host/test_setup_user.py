"""`setup --user`, in a throwaway overlay of this machine."""

import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from spacebox.host.setup import apparmor
from tests.integration.host import programs
from tests.support.home import REPOSITORY, SPACEBOX

root_only = pytest.mark.skipif(os.geteuid() != 0, reason="needs root: sudo make test")
DEVICES = ("-w", "/dev/kvm", "-a", "-w", "/dev/net/tun")
SHOW_OBSTACLE = "from spacebox.host.setup import kvm; print(kvm.obstacle())"


class PrivateRoot:
    def __init__(self, pid):
        self._enter = ["nsenter", f"--target={pid}", "--mount", "--net", "--root", "--wd"]
        self.root = Path(f"/proc/{pid}/root")

    def run(self, *argv, user=None, groups="--init-groups", stdin=subprocess.DEVNULL):
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", groups] if user else []
        env = {"PATH": "/stand-ins:/usr/sbin:/usr/bin:/sbin:/bin", "PYTHONPATH": REPOSITORY / "src"}
        # Root's umask must not decide who can read what it writes.
        options = {"env": env, "stdin": stdin, "umask": 0o077, "capture_output": True, "text": True}
        return subprocess.run([*self._enter, *become, *argv], **options)

    def setup(self, *flags, name="alice", **options):
        return self.run(*SPACEBOX, "setup", "--user", name, *flags, **options)

    def may(self, user, *test, **options):
        return self.run("/usr/bin/test", *test, user=user, **options).returncode == 0

    def read(self, path):
        return (self.root / path).read_text()


@pytest.fixture
def host(tmp_path):
    script = Path(__file__).with_name("private_root.sh")
    folders = {Path(sys.base_prefix), Path(sys.prefix), REPOSITORY} - {Path("/usr")}
    needed = [each for each in folders if folders.isdisjoint(each.parents)]
    argv = ["unshare", "--mount", "--net", "sh", script, tmp_path, programs.setfacl(), *needed]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"ready\n"
        yield PrivateRoot(holder.pid)


@root_only
def test_setup_makes_the_changes_that_it_lists_and_only_once(host):
    assert not host.may("alice", *DEVICES)
    done = host.setup("--yes")
    assert done.returncode == 0, done.stderr
    assert "usermod --append --groups kvm alice" in done.stdout
    assert host.may("alice", *DEVICES, groups="--clear-groups")  # In a session from before.
    assert "kvm" in host.run("id", "--groups", "--name", "alice").stdout.split()
    assert not host.may("bob", "-w", "/dev/kvm")
    assert 'GROUP="kvm"' in host.read("etc/udev/rules.d/99-spacebox-kvm.rules")
    assert host.run(apparmor.LAUNCHER, "echo", "in", user="alice").stdout == "in\n"
    assert not host.may("bob", "-x", apparmor.LAUNCHER)
    calls = host.read("calls")
    for call in ("uidmap", "daemon-reload", "enable-linger alice", f"--replace {apparmor.PROFILE}"):
        assert call in calls
    again = host.setup()
    assert (again.returncode, again.stdout, host.read("calls")) == (0, "", calls)


@root_only
@pytest.mark.slow
def test_subordinate_ids_overlap_nobodys_and_a_second_user_leaves_the_first_alone(host):
    for name in ("alice", "bob"):
        assert host.setup("--yes", name=name).returncode == 0
    for table in ("etc/subuid", "etc/subgid"):
        assert host.read(table).split()[1:] == ["alice:231072:65536", "bob:296608:65536"]
    assert all(host.may(name, "-x", apparmor.LAUNCHER, "-a", *DEVICES) for name in ("alice", "bob"))


@root_only
@pytest.mark.slow
def test_nothing_changes_without_consent(host):
    def on_a_terminal(answer):
        ours, theirs = pty.openpty()
        with open(ours, "wb", buffering=0) as keyboard, open(theirs, "rb") as terminal:
            keyboard.write(answer)
            return host.setup(stdin=terminal)

    listed, unasked, refused = host.setup("--dry-run"), host.setup(), on_a_terminal(b"n\n")
    assert [each.returncode for each in (listed, unasked, refused)] == [0, 1, 1]
    assert "userns," in listed.stdout
    assert listed.stdout == unasked.stdout
    assert "pass --yes" in unasked.stderr
    assert "needs root: sudo " in host.setup("--yes", user="alice").stderr
    assert "no user 'carol'" in host.setup("--yes", name="carol").stderr
    assert not (host.root / "calls").exists()
    assert not host.may("alice", *DEVICES)
    assert on_a_terminal(b"y\n").returncode == 0
    assert host.may("alice", *DEVICES)


@root_only
@pytest.mark.slow
def test_a_change_that_failed_is_made_by_the_next_run(host):
    (host.root / "systemctl-fails").touch()
    assert "CPU, memory and tasks: systemctl failed" in host.setup("--yes").stderr
    (host.root / "systemctl-fails").unlink()
    again = host.setup("--yes")
    assert again.returncode == 0
    assert "systemctl daemon-reload" in again.stdout
    assert "use KVM" not in again.stdout


@root_only
@pytest.mark.slow
def test_kvm_that_is_not_permitted_gets_the_fix_that_fits(host):
    def refusal(**options):
        return host.run(sys.executable, "-c", SHOW_OBSTACLE, user="alice", **options).stdout

    assert "setup --user alice" in refusal()
    host.setup("--yes")
    assert refusal() == "None\n"
    host.run("setfacl", "--remove-all", "/dev/kvm")
    assert "log in again" in refusal(groups="--clear-groups")


@root_only
@pytest.mark.slow
def test_commands_that_make_jails_go_through_the_launcher_once(host):
    host.setup("--yes")
    noting = apparmor.LAUNCHER_TEXT.replace("exec", 'echo "launched $*"; exec')
    (host.root / apparmor.LAUNCHER.relative_to("/")).write_text(noting)
    for user, command, times in (("alice", "serve", 1), ("alice", "ls", 0), ("bob", "serve", 0)):
        said = host.run(*SPACEBOX, command, "--help", user=user).stdout
        assert "Usage: spacebox" in said
        assert said.count("launched") == times


@pytest.mark.slow
def test_apparmors_own_parser_takes_the_profile():
    def compiled(text):
        # Nothing is loaded: it has a root of its own, with no kernel interface in it.
        jail = ["bwrap", "--unshare-all", "--ro-bind", programs.apparmor_4(), "/"]
        options = ["--skip-kernel-load", "--skip-cache", "--stdout"]
        options += ["--kernel-features", "/etc/apparmor.d/abi/4.0"]
        argv = [*jail, "/sbin/apparmor_parser", *options]
        return subprocess.run(argv, input=text.encode(), capture_output=True)

    ours = compiled(apparmor.PROFILE_TEXT)
    assert ours.returncode == 0, ours.stderr
    assert b"spacebox" in ours.stdout
    assert compiled(apparmor.PROFILE_TEXT.replace("userns,", "usrens,")).returncode != 0
