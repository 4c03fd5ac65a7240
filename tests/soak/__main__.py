"""Run with `make soak`, as root. It all happens in a network namespace with no route out."""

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

from spacebox.verify.lab.namespaces import leave_the_hosts_network
from tests.soak.client import MEMORY_MIB, Client
from tests.support import Home, eventually, status

# The last server lives for this share of the run, so that a leak has time to show in it.
_CALM_SHARE = 0.3
_MEMORY_GROWTH = 1.5
_DISK_GROWTH_MIB = 1


class Chaos:
    def __init__(self, home, seed):
        self.home, self.random = home, random.Random(seed)
        self.strikes, self.killed = Counter(), Counter()

    def strike(self, *, spare_the_server):
        blows = [self.vmm, self.vmm, self.gateway, *[self.server] * (not spare_the_server)]
        blow = self.random.choice(blows)
        self.strikes[blow.__name__] += bool(blow())

    def server(self):
        self.home.kill()
        return self.home.start()

    def gateway(self):
        return self._kill(self.home.gateway)

    def vmm(self):
        """Not one that is being created: its client has no id by which to excuse that."""
        settled = [each.id for each in self.home.sandboxes() if each.name and each.runtime]
        if settled:
            self.killed[victim := self.random.choice(settled)] += 1
            return self._kill(self.home.jail(victim))
        return False

    def _kill(self, jail):
        if program := jail and jail.program:
            program.send(signal.SIGKILL)
        return program


def footprint(home):
    """The database and the log have retentions of their own, which are longer than a soak."""
    files = (path for path in home.paths.home.rglob("*") if path.is_file())
    kept = (home.paths.database.name, home.paths.server_log.name)
    blocks = sum(path.stat().st_blocks for path in files if not path.name.startswith(kept))
    return {
        "jails": home.jailed_programs(),
        "descriptors": len(home.descriptors()),
        "memory_mib": int(status(home.process.pid)["VmRSS"].split()[0]) // 1024,
        "disk_mib": blocks // 2048,
    }


def warm_up(home):
    """So that what is made once, such as a base snapshot, does not pass for a leak."""
    with home.create(memory_mib=MEMORY_MIB) as box:
        box.fork()[0].delete()
        box.run("true").check()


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
                chaos.strike(spare_the_server=elapsed > seconds * (1 - _CALM_SHARE))
        finally:
            stop.set()
    print("killed:", dict(chaos.strikes))
    print("done:", dict(sum((client.done for client in clients), Counter())))
    for job in jobs:
        job.result()

    requests = [json.loads(line) for line in home.log.splitlines() if '"request"' in line]
    statuses = Counter(each["status"] for each in requests)
    print("statuses:", dict(sorted(statuses.items())))
    assert statuses[202], "the log names no requests, so it proves nothing"
    assert not statuses[500]
    assert not home.sandboxes()
    eventually(lambda: len(home.descriptors()) <= before["descriptors"])
    home.delete_all_and_check()
    print("before:", before)
    print("after: ", after := footprint(home))
    assert after["jails"] <= before["jails"]
    assert after["memory_mib"] <= before["memory_mib"] * _MEMORY_GROWTH
    assert after["disk_mib"] <= before["disk_mib"] + _DISK_GROWTH_MIB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1, help="fixes the choices, not their timing")
    options = parser.parse_args()
    if os.geteuid() != 0:
        sys.exit("The soak needs root, for its network namespace and its guests' taps.")
    leave_the_hosts_network()
    home = Home(Path(tempfile.mkdtemp(prefix="soak-", dir="/var/tmp")), log_format="json").start()
    print("If it fails, the server's log stays in", home.paths.home, flush=True)
    try:
        soak(home, options)
    finally:
        home.close()
    shutil.rmtree(home.paths.home)
    print("Nothing was lost, and nothing leaked.")


main()
