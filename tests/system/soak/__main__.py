"""Run with `make soak`, as root. It all happens in network namespaces with no route out."""

import argparse
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

from spacebox.client.transport import api
from tests.support.home import Home, eventually, open_files, status
from tests.support.lab.world import ALLOWED, Lab
from tests.system.soak.client import MEMORY_MIB, Client

# The last server and gateway live for this share of the run, so that a leak has time to show.
_CALM_SHARE = 0.3
# The SDK's minute covers one restart. Here a request can meet several in a row, on a busy host.
_RETRY_SECONDS = 300
_MEMORY_GROWTH = 1.25
_DISK_GROWTH_MIB = 1


class Chaos:
    def __init__(self, home, seed):
        self.home, self.random = home, random.Random(seed)
        self.strikes, self.killed = Counter(), Counter()

    def strike(self, *, only_vmms):
        blows = [self.vmm, self.vmm, self.gateway, self.server]
        blow = self.vmm if only_vmms else self.random.choice(blows)
        self.strikes[blow.__name__] += bool(blow())

    def server(self):
        self.home.kill()
        return self.home.start()

    def gateway(self):
        if program := _program_of(self.home.gateway):
            program.send(signal.SIGKILL)
        return program

    def vmm(self):
        """Not one that is being created: its client has no id by which to excuse that."""
        settled = [each.id for each in self.home.sandboxes() if each.name and each.runtime]
        if program := settled and _program_of(self.home.jail(box := self.random.choice(settled))):
            self.killed[box] += 1
            program.send(signal.SIGKILL)
        return program


def _program_of(jail):
    return jail and jail.program


def _descriptors(pid):
    """Connections count, but not the shared bases that the server caches."""
    return sum(not each.startswith("/memfd:memory") for each in open_files(pid))


def _memory_mib(pid):
    return int(status(pid)["VmRSS"].split()[0]) // 1024


def footprint(home):
    """The database and the log have retentions of their own, which are longer than a soak."""
    files = (path for path in home.paths.home.rglob("*") if path.is_file())
    kept = (home.paths.database.name, home.paths.server_log.name)
    blocks = sum(path.stat().st_blocks for path in files if not path.name.startswith(kept))
    pids = {"server": home.process.pid, "gateway": home.gateway.program.pid}
    return {
        "jails": home.jailed_programs(),
        "descriptors": {name: _descriptors(pid) for name, pid in pids.items()},
        "memory_mib": {name: _memory_mib(pid) for name, pid in pids.items()},
        "disk_mib": blocks // 2048,
    }


def grew(before, after, factor=1):
    return [name for name in before if after[name] > before[name] * factor]


def warm_up(home):
    """So that what is made once, such as a base snapshot, does not pass for a leak."""
    volume = home.create_volume()
    with home.create(memory_mib=MEMORY_MIB, volumes={"/data": volume}, allow=[ALLOWED]) as box:
        box.fork()[0].delete()
        # At the gateway's first connection, libuv sets one descriptor aside for good.
        box.run(f"curl -s http://denied.example.test https://{ALLOWED}").check()
    volume.files.write("file", "")
    volume.files.read_bytes("file")
    volume.delete()


def soak(home, options):
    warm_up(home)
    before, chaos, stop = footprint(home), Chaos(home, options.seed), threading.Event()
    clients = [Client(n, options.seed, home, chaos.killed) for n in range(options.clients)]
    seconds, began = options.minutes * 60, time.monotonic()
    with ThreadPoolExecutor(len(clients)) as threads:
        jobs = [threads.submit(client.work, stop) for client in clients]
        try:
            while (elapsed := time.monotonic() - began) < seconds:
                if wait(jobs, chaos.random.uniform(5, 25), FIRST_EXCEPTION).done:
                    break
                chaos.strike(only_vmms=elapsed > seconds * (1 - _CALM_SHARE))
        finally:
            stop.set()
    print("killed:", dict(chaos.strikes))
    print("done:", dict(sum((client.done for client in clients), Counter())))
    for job in jobs:
        job.result()
    assert len(+chaos.strikes) == 3, "the run was too short to kill one of each"

    requests = [json.loads(line) for line in home.log.splitlines() if '"request"' in line]
    statuses = Counter(each["status"] for each in requests)
    print("statuses:", dict(sorted(statuses.items())))
    assert statuses[202], "the log names no requests, so it proves nothing"
    assert not statuses[500]
    assert not home.sandboxes()
    assert not home.volumes()
    home.delete_all_and_check()
    print("before:", before)
    try:  # The clients' idle connections have to time out.
        eventually(lambda: not grew(before["descriptors"], footprint(home)["descriptors"]), 120)
    finally:
        print("after: ", after := footprint(home))
    assert after["jails"] <= before["jails"]
    assert not grew(before["memory_mib"], after["memory_mib"], _MEMORY_GROWTH)
    assert after["disk_mib"] <= before["disk_mib"] + _DISK_GROWTH_MIB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1, help="fixes the choices, not their timing")
    options = parser.parse_args()
    if os.geteuid() != 0:
        sys.exit("The soak needs root, for its network namespace and its guests' taps.")
    api.RETRY_SECONDS = _RETRY_SECONDS
    place = Path(tempfile.mkdtemp(prefix="soak-", dir="/var/tmp"))
    Home.default_settings = {"warm_pool_size": 0}  # So that two footprints can be compared.
    lab = Lab(place)
    with lab.host.entered():
        # The log is large, so that no 500 is rotated away.
        home = lab.home(place / "home", log_format="json", log_file_mib=4096)
        print("If it fails, the server's log stays in", home.start().paths.home, flush=True)
        try:
            soak(home, options)
        finally:
            home.close()
    shutil.rmtree(place)
    print("Nothing was lost, and nothing leaked.")


main()
