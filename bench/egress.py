"""The gateway's cost. All of it runs in the tests' lab, which has no route out."""

import asyncio
import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

from bench import origin, peers
from bench.floor import bare_agent
from bench.report import at_least, compare, gibibyte
from spacebox.model.sandbox.commands import Command
from spacebox.node.agent.processes import GuestProcesses
from spacebox.verify.lab.namespaces import Namespace
from tests.support.home import eventually
from tests.support.lab.world import Lab

NAME, ADDRESS = "bench.example.com", "11.22.33.99"
ROUNDS = 7
SPEED = [
    "curl",
    "-sSf",
    "-o",
    "/dev/null",
    "-w",
    "%{size_download} %{time_total}",
]


def _mib_per_second(printed):
    size, seconds = map(float, printed.split())
    return size / 2**20 / seconds


def _download(box, url):
    return _mib_per_second(box.run([*SPEED, url]).check().stdout)


def tls_download(home):
    url = f"https://{NAME}/{48 * 2**20}"
    terminated = home.create(allow=NAME)
    passed = home.create(allow=NAME, network_policy={"tls_interception": "off"})
    ours, theirs = zip(
        *([_download(box, url) for box in (terminated, passed)] for _ in range(ROUNDS)), strict=True
    )
    compare(
        "A guest's download, TLS terminated", ours, "Passed through", theirs, at_least(0.8), "MiB/s"
    )


async def plain_download(home):
    """The floor is a guest whose tap leads straight to the web server's code, with no gateway."""
    size, box, ours, bare = 128 * 2**20, home.create(allow=NAME), [], []
    async with bare_agent(home) as (machine, agent):
        listener, dns = machine.network_namespace.listen()
        os.close(dns)
        processes = GuestProcesses(agent, "user", {})
        async with await asyncio.start_server(origin.answer, sock=socket.socket(fileno=listener)):
            for number in map(str, range(ROUNDS)):
                await processes.run(number, Command([*SPEED, f"http://{ADDRESS}/{size}"]))
                bare.append(
                    _mib_per_second((await processes.output(number, "r", 0)).chunks[0].data)
                )
                ours.append(await asyncio.to_thread(_download, box, f"http://{NAME}/{size}"))
    compare("The same, plain HTTP", ours, "A bare socket on the tap", bare, at_least(0.8), "MiB/s")


def gateway_alone(home, lab, stack, h2load, mitmdump, quick):
    """The client takes the guest's place: it is wired into the sandbox's namespace."""
    box = home.create(allow=NAME)
    stand_in = box.run(["getent", "ahostsv4", NAME]).stdout.split()[0]
    box.pause()
    client, sandbox = Namespace(), Namespace(home.jail(box.id).program.pid)
    client.wire_to(sandbox)
    sandbox.ip("address add 10.0.0.1/30 dev wire", "link set wire up")
    client.ip(
        "address add 10.0.0.2/30 dev wire", "link set wire up", "route add default via 10.0.0.1"
    )
    options = [
        f"confdir={home.paths.home}/mitmproxy",
        f"ssl_verify_upstream_trusted_ca={lab.authority.file}",
    ]
    argv = [mitmdump, "-q", "--mode", f"reverse:https://{ADDRESS}@127.0.0.1:9443"]
    _start(stack, [*argv, *(f"--set={each}" for each in options)])
    eventually(lambda: _answers(9443))

    def requests_per_second(namespace, address):
        with namespace.entered():
            load = [
                h2load,
                "--h1",
                "-c16",
                "-n5000",
                f"--connect-to={address}",
                f"https://{NAME}/100",
            ]
            said = subprocess.run(
                load, check=True, capture_output=True, text=True, timeout=120
            ).stdout
        assert "status codes: 5000 2xx" in said, said
        return float(re.search(r"([\d.]+) req/s", said)[1])

    both = ((client, f"{stand_in}:443"), (lab.host, "127.0.0.1:9443"))
    ours, theirs = zip(
        *([requests_per_second(*each) for each in both] for _ in range(5)), strict=True
    )
    compare("The gateway alone, HTTPS", ours, "mitmproxy", theirs, at_least(2), "requests/s")
    for version in () if quick else ("--http1.1", "--http2"):
        curl = [
            *SPEED,
            "-k",
            version,
            "--resolve",
            f"{NAME}:443:{stand_in}",
            f"https://{NAME}/{2**30}",
        ]
        with client.entered():
            gibibyte(
                f"through the gateway ({version[2:]})",
                home.gateway.program.pid,
                lambda curl=curl: int(subprocess.check_output(curl).split()[0]),
            )


def _answers(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


def _start(stack, argv, **options):
    process = stack.enter_context(subprocess.Popen(argv, stdin=subprocess.DEVNULL, **options))
    stack.callback(process.kill)
    return process


def run(scratch, quick):
    h2load = peers.from_debian("h2load", "nghttp2-client")
    mitmdump = peers.from_pypi("mitmproxy", "mitmproxy") / "mitmdump"
    lab = Lab(scratch)
    lab.internet.ip(f"address add {ADDRESS} dev wire")
    with ExitStack() as stack:
        with lab.internet.entered():
            argv = [
                sys.executable,
                "-m",
                "bench.origin",
                ADDRESS,
                lab.authority.issue(NAME, ADDRESS),
            ]
            _start(stack, argv, stdout=subprocess.PIPE).stdout.readline()
        stack.enter_context(lab.host.entered())
        settings = {
            "egress_hosts": {NAME: ADDRESS},
            "egress_mib_per_second": 100_000,
        }
        home = lab.home(scratch / "egress", **settings).start()
        stack.callback(home.close)
        tls_download(home)
        asyncio.run(plain_download(home))
        gateway_alone(home, lab, stack, h2load, mitmdump, quick)
