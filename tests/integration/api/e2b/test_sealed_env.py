"""`env` reaches the guest by either API, and is nowhere in the home as plain text."""

import secrets

from spacebox.node.storage.drives import DISK
from spacebox.runtime.microvm.vm import DEVICES, MEMORY, PAGES, STATE
from tests.support.home import WAIT, events, output

# What a guest was told is in its own memory, and on its disk if it wrote it there.
GUESTS_OWN = {DEVICES, DISK, MEMORY, PAGES, STATE}


def files_with(server, text):
    return {
        path.name
        for path in server.paths.home.rglob("*")
        if path.is_file() and path.name not in GUESTS_OWN and path.stat().st_size < 50 << 20
        if text.encode() in path.read_bytes()
    }


def test_no_env_is_stored_or_logged_as_plain_text(server, api, create):
    canary, label = secrets.token_hex(12), secrets.token_hex(12)
    box = server.create(env={"OURS": canary}, metadata={"label": label})
    assert box.run("echo $OURS $ONCE", env={"ONCE": canary}).stdout.split() == [canary] * 2
    terminal = box.terminal("echo $TYPED", env={"TYPED": canary})
    assert terminal.wait().stdout.strip() == canary
    # Not started yet, so the server has to keep its env.
    body = {"command": ["sh", "-c", "echo $LATER"], "env": {"LATER": canary}}
    waiting = api.post(f"/v1/sandboxes/{box.id}/commands", json=body).json()["process_id"]
    theirs = create(envs={"THEIRS": canary})
    assert theirs.commands.run("echo $THEIRS $B", envs={"B": canary}).stdout.split() == [canary] * 2
    assert files_with(server, canary) == set()

    with api.stream("GET", f"/v1/sandboxes/{box.id}/processes/{waiting}/events") as stream:
        assert output(list(events(stream))).decode().strip() == canary
    clone = server.create(snapshot=box.checkpoint(), env={"MORE": canary})
    box.suspend()
    assert clone.run("echo $OURS $MORE").stdout.split() == [canary] * 2
    assert files_with(server, canary) == set()

    api.delete(f"/v1/sandboxes/{clone.id}", headers=WAIT)
    assert files_with(server, canary) == set()
    assert files_with(server, label), "the search finds what is stored as plain text"
