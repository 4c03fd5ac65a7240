import os
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.home import lines
from tests.system.kubernetes.cluster import Cluster
from tests.system.kubernetes.images import Builder
from tests.system.kubernetes.programs import Programs, run


def machine_state():
    """What Kubernetes would change, given the chance."""
    settings = ("vm/overcommit_memory", "kernel/panic", "kernel/panic_on_oops", "kernel/hostname")
    found = {name: Path("/proc/sys", name).read_text() for name in settings}
    found["forwarding"] = Path("/proc/sys/net/ipv4/ip_forward").read_text()
    found["rules"] = [x for x in run("iptables-save").splitlines() if "KUBE" in x or "CNI" in x]
    found["mounts"] = [x for x in lines(Path("/proc/self/mounts")) if "kube" in x]
    found["files"] = [*Path("/var/lib").glob("kubelet"), *Path("/var/log").glob("pods")]
    return found


@pytest.fixture(scope="session")
def scratch():
    if os.geteuid() != 0:
        pytest.skip("Kubernetes needs root")
    # Sockets need a short path, and images need a disk.
    directory = Path(tempfile.mkdtemp(prefix="spacebox-kubernetes-", dir="/var/tmp"))
    directory.chmod(0o755)  # apt downloads as a user of its own.
    yield directory
    shutil.rmtree(directory)


@pytest.fixture(scope="session")
def programs(scratch):
    return Programs(scratch / "programs").fetch()


@pytest.fixture(scope="session")
def archives(scratch, programs):
    builder = Builder(scratch / "images")
    builder.base()
    return builder.pause(programs.busybox), builder.spacebox()


@pytest.fixture(scope="module")
def cluster(scratch, programs):
    before = machine_state()
    with closing(Cluster(Path(tempfile.mkdtemp(dir=scratch)), programs)) as cluster:
        yield cluster.start()
    shutil.rmtree(cluster.directory)
    assert machine_state() == before
