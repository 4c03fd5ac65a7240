"""What must be true of the things that `populate.py` made, wherever they have got to."""

from spacebox import Credential, Dataset, Sandbox, Template
from spacebox.images.templates import IMAGE
from spacebox.model.templates.built_in import ON_DEMAND
from spacebox.node.storage.drives import DISK, READ_ONLY_DRIVES
from spacebox.runtime.microvm.vm import LAYOUT, MEMORY, PAGES

DAY = 24 * 3600
PORT = 8000

_STATUS = 'curl -s -o /dev/null -w "%{http_code}"'


def states(server):
    return {each.id: each.state for each in server.sandboxes()}


def listing(server):
    where = {"url": server.url, "token": server.token}
    return {
        "sandboxes": states(server),
        "snapshots": {each.id for each in Sandbox.list_snapshots(**where)},
        "templates": {each.name for each in Template.list(**where)} - ON_DEMAND.keys(),
        "datasets": {each.name for each in Dataset.list(**where)},
        "secrets": {each.id for each in Credential.list(**where)},
    }


def files_holding(home, text):
    """But for guests' own memory and disks, and the images that they boot from."""
    guests = {DISK, MEMORY, PAGES, IMAGE, *READ_ONLY_DRIVES, *LAYOUT.scratch, *LAYOUT.system}
    paths = (path for path in home.rglob("*") if path.name not in guests and path.is_file())
    # A node's cache has the same files again, named by their digests.
    paths = (path for path in paths if path.parent != home / "shared")
    return [str(path.relative_to(home)) for path in paths if text.encode() in path.read_bytes()]


def check_disk(site, box, name):
    said = box.run("cat /var/tmp/disk; echo $OF_SANDBOX").check().stdout
    assert said.split() == [name, f"{site.canary}-{name}"]


def check_memory(site, box, name):
    """It ends the sandbox's process."""
    check_disk(site, box, name)
    assert box.files.read_text("/dev/shm/memory") == f"{name}\n"
    process = box.process(site.made.processes[name])
    process.write("after\n")
    assert process.wait().check().stdout == f"waiting\nbefore after {site.canary}-command\n"


def check_dataset_secret_and_policy(site, box):
    assert box.files.read_text("/data/rows.csv") == "a,b\n1,2\n"
    url = f"{site.git.url}/HEAD"
    script = f"""
        echo $TOKEN
        {_STATUS} -u "x-access-token:$TOKEN" {url}; echo
        {_STATUS} -u x-access-token:wrong {url}; echo
        {_STATUS} http://denied.example.com/
    """
    placeholder, *answers = box.run(script).stdout.split()
    assert placeholder != site.git.token
    assert answers[:2] == ["200", "401"]
    assert answers[2] in ("000", "403")
    assert "denied.example.com" in str(box.network.summary().destinations)
