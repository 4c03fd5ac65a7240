"""Plans and applies the changes that root must make so that a user can run a server."""

import grp
import os
import pwd
import shlex
import stat
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from spacebox.host import files, programs
from spacebox.host.arch import Arch
from spacebox.host.isolation import cgroups, netns_helper
from spacebox.host.setup import apparmor, kvm, requirements, systemd

_RULES = Path("/etc/udev/rules.d")
_KVM_GROUP = "kvm"
_KVM_RULE = f'KERNEL=="kvm", GROUP="{_KVM_GROUP}", MODE="0660"\n'
# This is systemd's default. Creating an interface still needs privilege in the network namespace.
_TUN_RULE = 'KERNEL=="tun", MODE="0666", OPTIONS+="static_node=net/tun"\n'
_DELEGATION = f"[Service]\nDelegate={' '.join(cgroups.CONTROLLERS)}\n"
_FIRST_SUBORDINATE_ID, _SUBORDINATE_IDS = 100_000, 65_536


@dataclass(frozen=True)
class Write:
    path: Path
    text: str
    mode: int = 0o644

    def __str__(self) -> str:
        lines = (f"    {line}".rstrip() for line in self.text.splitlines())
        return "\n".join([f"write {self.path}", *lines])

    @property
    def is_done(self) -> bool:
        return self.path.is_file() and self.path.read_bytes() == self.text.encode()

    def apply(self) -> None:
        for folder in reversed(self.path.parents):
            if not folder.exists():
                folder.mkdir()
                folder.chmod(0o755)  # Override the umask that sudo passed on.
        files.write_atomic(self.path, self.text.encode())
        self.path.chmod(self.mode)


class Run:
    def __init__(self, *argv: str | Path) -> None:
        self._argv = list(map(str, argv))

    def __str__(self) -> str:
        return shlex.join(self._argv)

    def apply(self) -> None:
        programs.run(*self._argv)


@dataclass(frozen=True)
class Install:
    packages: Sequence[str]

    def __str__(self) -> str:
        return f"apt-get install {' '.join(self.packages)}"

    def apply(self) -> None:
        programs.install(self.packages)


Step = Write | Run | Install


@dataclass(frozen=True)
class Change:
    """A change to the host, which can be shown before it is applied."""

    purpose: str
    steps: Sequence[Step]

    def __str__(self) -> str:
        lines = (line for step in self.steps for line in str(step).splitlines())
        return "\n".join([f"{self.purpose}:", *(f"    {line}".rstrip() for line in lines)])

    def apply(self) -> None:
        """Apply the steps. On failure, remove new files, or the next run would skip the change."""
        with ExitStack() as undo:
            for step in self.steps:
                if isinstance(step, Write) and not step.path.exists():
                    undo.callback(step.path.unlink, missing_ok=True)
                step.apply()
            undo.pop_all()


class Plan:
    """The `changes` still to make, and the `limits` that will remain. Planning changes nothing."""

    def __init__(self, user: pwd.struct_passwd, arch: Arch) -> None:
        self._user, self._name, self._arch = user, user.pw_name, arch
        self.limits: list[str] = []
        steps = {
            "Install system packages": self._packages(),
            "Let guests have a network": self._tun(),
        }
        if user.pw_uid:
            steps |= {
                f"Let {self._name} use KVM": self._kvm(),
                f"Give {self._name} ids to build images with": self._subordinate_ids(),
                f"Let {self._name} limit VMs' CPU, memory and tasks": self._delegation(),
            }
        steps[f"Let {self._name}'s spacebox make user namespaces"] = self._user_namespaces()
        planned = (Change(purpose, list(each)) for purpose, each in steps.items())
        self.changes = [change for change in planned if change.steps]

    def _packages(self) -> Iterator[Step]:
        missing = [
            *requirements.missing_to_run(self._arch),
            *requirements.missing_to_build(),
            *requirements.missing_for_network(),
            *requirements.missing_for_templates(),
            *requirements.missing_to_verify(),
            *(requirements.missing_for_a_plain_user() if self._user.pw_uid else ()),
        ]
        if missing:
            yield Install(list(dict.fromkeys(missing)))

    def _tun(self) -> Iterator[Step]:
        device = Path(netns_helper.TUN)
        if not device.exists() and not programs.find("modprobe"):
            self.limits.append(f"{device} does not exist, so guests will have no network")
            return
        if not device.exists():
            yield Write(Path("/etc/modules-load.d/spacebox.conf"), "tun\n")
            yield Run("modprobe", "tun")
        # Root doesn't need this: each of its VMMs gets a device node of its own.
        if self._user.pw_uid and not (device.exists() and _allows(device, stat.S_IRWXO)):
            yield from self._udev_rule("tun", _TUN_RULE)
            yield Run("chmod", "0666", device)

    def _kvm(self) -> Iterator[Step]:
        if not kvm.DEVICE.exists():
            self.limits.append(f"{kvm.DEVICE} does not exist, so guests will be emulated")
            return
        if _allows(kvm.DEVICE, stat.S_IRWXO):
            return
        try:
            gid = grp.getgrnam(_KVM_GROUP).gr_gid
        except KeyError:
            gid = None
            yield Run("groupadd", "--system", _KVM_GROUP)
        if kvm.DEVICE.stat().st_gid != gid or not _allows(kvm.DEVICE, stat.S_IRWXG):
            yield from self._udev_rule("kvm", _KVM_RULE)
            yield Run("chgrp", _KVM_GROUP, kvm.DEVICE)
            yield Run("chmod", "0660", kvm.DEVICE)
        if gid not in self._groups():
            yield Run("usermod", "--append", "--groups", _KVM_GROUP, self._name)
            # The group applies from the next login. The ACL covers sessions that are already open.
            yield Run("setfacl", "-m", f"user:{self._name}:rw", kvm.DEVICE)

    def _udev_rule(self, device: str, text: str) -> Iterator[Step]:
        if not Path("/run/udev").is_dir():
            self.limits.append(f"udev is not running, so access to {device} may end at a reboot")
        if not (rule := Write(_RULES / f"99-spacebox-{device}.rules", text)).is_done:
            yield rule

    def _subordinate_ids(self) -> Iterator[Step]:
        if removal := requirements.removal_of_small_ranges(self._name, self._user.pw_uid):
            self.limits.append(
                f"{self._name}'s first range of subordinate ids is too small to build images "
                f"with; to remove it: {removal}"
            )
        in_use = {
            "uid": [each.pw_uid for each in pwd.getpwall()],
            "gid": [each.gr_gid for each in grp.getgrall()],
        }
        for kind, ids in in_use.items():
            table = requirements.SUBORDINATE_TABLES[kind]
            given = requirements.subordinate_ranges(table)
            own = requirements.ranges_of(self._name, self._user.pw_uid, table)
            if all(map(requirements.is_too_small, own)):
                if not table.exists():
                    yield Write(table, "")
                free = _free_range([*(each for _, each in given), *(range(n, n + 1) for n in ids)])
                yield Run("usermod", f"--add-sub{kind}s", f"{free[0]}-{free[-1]}", self._name)

    def _delegation(self) -> Iterator[Step]:
        if not systemd.can_delegate():
            self.limits.append(
                "only systemd on cgroup v2 can give a plain user cgroups, so VMs will have no "
                "limits beyond their own size"
            )
            return
        if not (drop_in := Write(systemd.delegation_file(self._user.pw_uid), _DELEGATION)).is_done:
            yield drop_in
            yield Run("systemctl", "daemon-reload")
        # Without lingering, the last logout would remove those cgroups and kill their VMs.
        if not Path("/var/lib/systemd/linger", self._name).exists():
            yield Run("loginctl", "enable-linger", self._name)

    def _user_namespaces(self) -> Iterator[Step]:
        if switch := requirements.closed_user_namespace_switch():
            self.limits.append(f"this host forbids user namespaces; to allow them: {switch}")
        if not apparmor.restricts():
            return
        if not (launcher := Write(apparmor.LAUNCHER, apparmor.LAUNCHER_TEXT, 0o700)).is_done:
            yield launcher
        if self._user.pw_uid and not (launcher.is_done and self._may_run(apparmor.LAUNCHER)):
            yield Run("setfacl", "-m", f"user:{self._name}:rx", apparmor.LAUNCHER)
        if not (profile := Write(apparmor.PROFILE, apparmor.PROFILE_TEXT)).is_done:
            yield profile
        if not (profile.is_done and apparmor.is_loaded()):
            yield Run("apparmor_parser", "--replace", apparmor.PROFILE)

    def _groups(self) -> list[int]:
        return os.getgrouplist(self._name, self._user.pw_gid)

    def _may_run(self, path: Path) -> bool:
        uid, gid, groups = self._user.pw_uid, self._user.pw_gid, self._groups()
        test = ["/usr/bin/test", "-x", str(path)]
        return subprocess.run(test, user=uid, group=gid, extra_groups=groups).returncode == 0


def _allows(device: Path, mode_mask: int) -> bool:
    return device.stat().st_mode & mode_mask & 0o666 == mode_mask & 0o666


def _free_range(taken: list[range]) -> range:
    starts = count(_FIRST_SUBORDINATE_ID, _SUBORDINATE_IDS)
    ranges = (range(start, start + _SUBORDINATE_IDS) for start in starts)
    return next(r for r in ranges if all(t.stop <= r.start or r.stop <= t.start for t in taken))
