"""A real Kubernetes of one node, in namespaces and cgroups of its own, with no route out."""

import asyncio
import json
import os
import secrets
import subprocess
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from spacebox.host.isolation import cgroups
from tests.support.home import eventually, lines
from tests.support.lab.namespaces import Namespace
from tests.system.kubernetes.images import PAUSE
from tests.system.kubernetes.programs import run

NODE, ADDRESS, PODS, SERVICES = "machine", "10.200.0.1", "10.244.0.0/24", "10.96.0.0/16"

_JOIN = 'while [ "$1" != -- ]; do echo 0 > "$1/cgroup.procs"; shift; done; shift; exec "$@"'
_CONTAINERD = """
version = 2
[grpc]
address = "{socket}"
[plugins."io.containerd.internal.v1.opt"]
path = "/run/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{cni}"
conf_dir = "{directory}/cni"
"""
_COREFILE = """
.:53 {{
    bind {address}
    kubernetes cluster.local {{
        kubeconfig {kubeconfig} test
    }}
}}
"""


class Cluster:
    def __init__(self, directory, programs):
        self.directory, self._programs = directory, programs
        self._socket, self._kubeconfig = directory / "containerd.sock", directory / "kubeconfig"
        self.env = {"PATH": programs.path, "HOME": directory, "KUBECONFIG": self._kubeconfig}
        self.network = Namespace()
        self._groups, self._process = [], None

    def start(self):
        self._configure()
        self.network.ip(
            "link add machine type bridge",
            f"address add {ADDRESS}/32 dev machine",
            "link set machine up",
            f"route add {SERVICES} dev machine src {ADDRESS}",
        )
        self._make_groups()
        namespaces = ("--mount", "--uts", "--ipc", "--cgroup", "--pid", "--mount-proc")
        unshare = ("unshare", *namespaces, "--fork", "--kill-child")
        script = Path(__file__).with_name("machine.sh")
        plan = {"NODE": NODE, "ADDRESS": ADDRESS, "PODS": PODS, "SERVICES": SERVICES}
        with self.network.entered(), (self.directory / "machine.log").open("wb") as log:
            self._process = subprocess.Popen(
                ["sh", "-ec", _JOIN, "-", *self._groups, "--", *unshare, "bash", script],
                cwd=self.directory,
                env=self.env | plan,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            eventually(self._ready, 180)
        except AssertionError as error:
            logs = sorted(self.directory.glob("*.log"))
            error.add_note("\n".join(f"{p.name}: {x}" for p in logs for x in lines(p)[-8:]))
            raise
        return self

    def close(self):
        if self._process:
            self._process.stdin.close()
            self._process.wait(120)
        for group in self._groups:
            for directory, _, _ in os.walk(group, topdown=False):
                asyncio.run(cgroups.remove(Path(directory)))
        os.close(self.network.fd)

    def run(self, *argv, **options):
        with self.network.entered():
            return run(*argv, env=self.env, **options)

    def kubectl(self, *args, **options):
        return self.run("kubectl", *args, **options)

    def helm(self, *args, **options):
        return self.run("helm", *args, **options)

    def get(self, *args):
        return json.loads(self.kubectl("get", *args, "--output=json"))

    def load(self, archive):
        self.run("ctr", "--address", self._socket, "-n", "k8s.io", "images", "import", archive)

    def _ready(self):
        assert self._process.poll() is None, "the machine has ended"
        if not (self.directory / "kubelet.log").exists():
            return False
        nodes = self.get("nodes")["items"]
        return nodes and not nodes[0]["spec"].get("taints") and self.get("serviceaccounts")["items"]

    def _make_groups(self):
        """Beneath our own, so that whatever limits us limits the cluster."""
        own = set(cgroups._own_groups(Path("/proc/self")).values())
        for mount, parent in own:
            if len(own) == 1:  # On v2 alone, a group that holds processes passes no controller on.
                parent = mount
            group = parent / f"spacebox-kubernetes-{os.getpid()}"
            group.mkdir()
            self._groups.append(group)
            for name in ("cpuset.cpus", "cpuset.mems"):
                if len(own) > 1 and (group / name).exists():
                    (group / name).write_text((parent / name).read_text())

    def _configure(self):
        token = secrets.token_hex(16)
        server = {"server": f"https://{ADDRESS}:6443", "insecure-skip-tls-verify": True}
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": f"unix://{self._socket}",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "cgroupDriver": "cgroupfs",
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "oomScoreAdj": int(Path("/proc/self/oom_score_adj").read_text()),
            "failSwapOn": False,
            "evictionHard": {"nodefs.available": "100Mi"},
            "imageGCHighThresholdPercent": 100,
            "clusterDNS": [ADDRESS],
            "clusterDomain": "cluster.local",
            "resolvConf": "",
            "volumePluginDir": "/run/volumes",
        }
        addresses = {"type": "host-local", "subnet": PODS, "routes": [{"dst": "0.0.0.0/0"}]}
        bridge = {"type": "bridge", "isGateway": True, "hairpinMode": True, "ipam": addresses}
        key = rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        files = {
            "kubeconfig": json.dumps(kubeconfig),
            "kubelet.json": json.dumps(kubelet),
            "tokens.csv": f"{token},admin,admin,system:masters\n",
            "accounts.key": key.decode(),
            "cni/pods.conflist": json.dumps(
                {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}
            ),
            "containerd.toml": _CONTAINERD.format(
                socket=self._socket, pause=PAUSE, cni=self._programs.cni, directory=self.directory
            ),
            "Corefile": _COREFILE.format(address=ADDRESS, kubeconfig=self._kubeconfig),
        }
        (self.directory / "cni").mkdir()
        for name, text in files.items():
            (self.directory / name).write_text(text)
        self._kubeconfig.chmod(0o600)
