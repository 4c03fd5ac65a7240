"""What spacebox does differently in a container, tested without Kubernetes."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from spacebox.host.isolation import cgroups
from tests.support.home import CACHE, REPOSITORY, Home, eventually

# A privileged container as containerd makes one: an init, and the whole tree in view.
CONTAINER = """
mkdir -p /tmp/tree && mount -t cgroup2 none /tmp/tree && cd /tmp/tree
mkdir pod && echo +cpu +memory +pids > cgroup.subtree_control && echo 0 > pod/cgroup.procs
for start in first second; do python3 /tmp/probe.py; done
"""
PROBE = """
import cgroups
(join,) = cgroups.discover().create("vm", cgroups.JailLimits(1, 2**28, 7, 0))
join.write_text("0")
print(open("/proc/self/cgroup").read().strip(), join.with_name("pids.max").read_text().strip())
"""


def test_on_cgroup_v2_a_pods_vms_stay_in_its_own_group(fresh):
    """In a guest, which has v2 whatever this host has."""
    fresh.files.write("/tmp/cgroups.py", Path(cgroups.__file__).read_bytes())
    fresh.files.write("/tmp/probe.py", PROBE)
    unshare = ["sudo", "unshare", "--pid", "--fork", "--mount-proc"]
    result = fresh.run([*unshare, "sh", "-ec", CONTAINER], timeout=120).check()
    assert result.stdout.splitlines() == ["0::/pod/spacebox/vm 7"] * 2


def test_images_only_leaves_the_home_alone(tmp_path):
    home = Home(tmp_path / "home", runtime="qemu")
    assert b"ready: the images are in" in home.cli("setup", "--images-only").stderr
    assert not home.paths.home.exists()


def test_images_only_fails_rather_than_leave_firecracker_out(tmp_path):
    (tmp_path / "images").symlink_to(CACHE / "images")
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        releases = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        settings = {"runtime": "auto", "firecracker": "", "firecracker_releases": releases}
        home = Home(tmp_path / "home", cache=tmp_path, **settings)
        result = home.cli("setup", "--images-only", check=False)
    assert result.returncode != 0
    assert b"SPACEBOX_RUNTIME=qemu leaves it out" in result.stderr


@pytest.fixture
def node(tmp_path):
    """Starts the node's entry point, with a shell script in the server's place."""
    source = (REPOSITORY / "deploy/spacebox-node").read_text()
    source = source.replace("=/var/cache/spacebox", f"={tmp_path}/baked")
    places = {f"SPACEBOX_{name.upper()}": tmp_path / name for name in ("home", "cache")}

    def start(server):
        (tmp_path / "spacebox").write_text(f"#!/bin/sh\n{server}\n")
        (tmp_path / "spacebox").chmod(0o755)
        env = places | {"PATH": f"{tmp_path}:{os.defpath}"}
        return subprocess.Popen(["bash", "-c", source], env=env, cwd=tmp_path)

    return start


def test_a_server_that_fails_at_once_ends_the_container(node):
    assert node("exit 3").wait(30) == 3


def test_the_container_ends_only_once_the_server_has_drained(node, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    process = node("trap 'read x < gate; exit 5' TERM; touch up; while :; do sleep 0.05; done")
    eventually((tmp_path / "up").exists)
    process.send_signal(signal.SIGTERM)
    gate.write_text("\n")
    assert process.wait(30) == 5


def test_a_new_images_guests_replace_the_machines(node, tmp_path):
    contents = {
        "baked": {"kernel": "new", "seed": "same"},
        "cache": {"kernel": "old", "seed": "same"},
        "home": {"kernel": "old", "seed": "same"},
    }
    for place, images in contents.items():
        for name, text in images.items():
            (folder := tmp_path / place / "images" / name).mkdir(parents=True)
            (folder / "file").write_text(text)
    assert node("exit 0").wait(30) == 0
    assert (tmp_path / "cache/images/kernel/file").read_text() == "new"
    assert [path.name for path in (tmp_path / "home/images").iterdir()] == ["seed"]
