"""Fills a server with one of each thing that it stores. An earlier release's Python runs this.

It reads its inputs from stdin and prints the ids of what it made, both as JSON.
"""

import json
import sys
from pathlib import Path

from spacebox import Credential, Dataset, Sandbox, Template

# It holds its first line in memory until it gets a second one.
REMEMBER = 'read first; echo waiting; read second; echo "$first $second $OF_COMMAND"'
DAY = 24 * 3600


def populate(canary, archive, host, secret, scratch):
    sandboxes, processes = {}, {}

    def create(name, template="seed", **options):
        box = Sandbox.create(template, name=name, env={"OF_SANDBOX": f"{canary}-{name}"}, **options)
        box.run(f"echo {name} > /var/tmp/disk; echo {name} > /dev/shm/memory").check()
        process = box.start(REMEMBER, stdin=True, env={"OF_COMMAND": f"{canary}-command"})
        process.write("before\n")
        assert next(iter(process)).text == "waiting\n"
        sandboxes[name], processes[name] = box.id, process.id
        return box

    release = Template.build("busybox", archive=archive)
    (data := Path(scratch, "data")).mkdir()
    (data / "rows.csv").write_text("a,b\n1,2\n")
    Dataset.upload("rows", data)
    credential = Credential.create(secret)
    policy = {"allow": [host], "secrets": {f"TOKEN@{host}": credential}}

    running = create("running", datasets={"/data": "rows"}, **policy)
    snapshots = {"running": running.checkpoint("good").id}
    running.run("echo later > /var/tmp/later").check()
    create("suspended", datasets={"/data": "rows"}, **policy).suspend()
    create("expiring", suspended_expiry=40 * DAY).suspend()
    create("paused", "busybox").pause()
    (stopped := create("stopped")).stop()
    snapshots["stopped"] = stopped.checkpoint().id
    snapshots["deleted"] = (deleted := create("deleted")).checkpoint().id
    deleted.delete()
    del sandboxes["deleted"]
    return {
        "sandboxes": sandboxes,
        "processes": processes,
        "snapshots": snapshots,
        "credential": credential.id,
        "digest": release.content_hash,
    }


if __name__ == "__main__":
    print(json.dumps(populate(**json.load(sys.stdin))))
