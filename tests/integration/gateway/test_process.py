"""The gateway as a process: its jail, its life beside the server's, and its caps."""

import signal
from pathlib import Path

import pytest

from tests.support.home import cpu_ticks, eventually, lines, open_files, status
from tests.support.lab.guest import Guest, Http2
from tests.support.lab.servers import answering
from tests.support.lab.world import ALLOWED, FORBIDDEN

FLOOD = f"""
import socket, threading, time
def flood():
    while True:
        with socket.create_connection(("{FORBIDDEN}", 80)) as connection:
            connection.sendall(b"PRI * HTTP/2.0\\r\\n\\r\\nSM\\r\\n\\r\\n")
            connection.sendall(b"\\0\\0\\0\\4\\0\\0\\0\\0\\0")
            while True:
                connection.sendall(b"\\0\\0\\0\\xff\\0\\0\\0\\0\\0" * 100000)
for _ in range(4):
    threading.Thread(target=flood).start()
"""


def test_the_gateway_is_unprivileged_and_cannot_see_the_home(lab_server):
    gateway = Path(f"/proc/{lab_server.gateway.program.pid}")
    fields = status(gateway.name)
    assert (fields["CapEff"], fields["CapBnd"]) == ("0" * 16,) * 2
    assert (fields["NoNewPrivs"], fields["Seccomp"]) == ("1", "2")
    assert int(fields["Uid"].split()[0]) > 65535
    assert not Path(f"{gateway}/root{lab_server.paths.home}").exists()
    mounts = [row.split() for row in lines(gateway / "mountinfo")]
    assert {m[4] for m in mounts if m[5].startswith("rw")} <= {"/proc", "/dev/null", "/dev/urandom"}
    paths, held = lab_server.paths, map(Path, open_files(gateway.name))
    ours = [each for each in held if each.is_relative_to(paths.home)]
    assert {each.name for each in ours if each.parent != paths.credential_usage} == {
        "names",
        "egress",
    }


def test_the_gateway_outlives_the_server(lab, make_lab_home):
    home = make_lab_home().start()
    box = home.create(
        allow=[ALLOWED, f"tcp://{ALLOWED}:5432"], secrets={f"KEY@{ALLOWED}": "kept-in-memory"}
    )
    guest, gateway = Guest(box), home.gateway
    connection = guest.connect(ALLOWED, 5432)
    box.start(f'while :; do curl -s -H "X-Key: $KEY" https://{ALLOWED}; done')
    home.kill()
    before = len(lab.a.requests)
    eventually(lambda: len(lab.a.saw("kept-in-memory")) >= before + 2)
    home.start()
    assert connection.send(b"still here").recv() == b"still here"
    assert len([e for e in box.network.events() if e.credentials]) >= before + 2
    assert home.gateway == gateway

    home.kill()
    gateway.program.send(signal.SIGKILL)
    eventually(lambda: not lab.a.open)
    before = len(lab.a.requests)
    home.start()
    eventually(lambda: len(lab.a.saw("kept-in-memory")) > before)


@pytest.mark.slow
def test_a_hung_gateway_is_replaced_before_a_change_is_acknowledged(lab, make_lab_home):
    home = make_lab_home(agent_timeout_seconds=10).start()
    guest = Guest(home.create(allow=f"tcp://{ALLOWED}:22"))
    guest.connect(ALLOWED, 22).recv()
    (hung := home.gateway.program).send(signal.SIGSTOP)
    guest.allow(FORBIDDEN)
    assert not hung.exists()
    assert guest.get(f"https://{FORBIDDEN}").status == 200


def test_the_gateway_exits_with_a_server_that_leaves_no_sandbox(lab, make_lab_home):
    home = make_lab_home().start()
    home.create().delete()
    gateway = home.gateway.program
    home.kill()
    eventually(lambda: not gateway.exists())


def test_caps_on_connections_names_and_bandwidth(lab, make_lab_home):
    home = make_lab_home(
        egress_max_connections=3, egress_max_names=8, egress_mib_per_second=1
    ).start()
    guest, neighbour = (
        Guest(home.create(allow=["*.example.com", f"tcp://{ALLOWED}:22"])) for _ in range(2)
    )
    denied = [guest.dig(f"{n}.example.net").rcode().name for n in range(3)]
    assert denied == ["NOERROR", "NOERROR", "REFUSED"]
    for _ in range(3):
        guest.connect(ALLOWED, 22).recv()
    with pytest.raises(ConnectionResetError):
        guest.connect(ALLOWED, 22).recv()
    assert "too_many_connections" in [event.reason for event in guest.box.network.events()]
    assert len(lab.a.connections) == 3

    (forgotten,) = neighbour.resolve(ALLOWED)
    later = {neighbour.resolve(f"{n}.example.com")[0] for n in range(8)}
    assert len(later - {forgotten}) == 8
    assert "look the name up again" in neighbour.sh(f"curl -sS http://{forgotten}").stdout

    client = Http2(neighbour.connect(ALLOWED, 80))
    streams = [client.open("/", ALLOWED, "POST", end=False) for _ in range(3)]
    assert client.reply(streams[-1]).status == 0  # Refused, and so nothing is held for it.
    neighbour.call("close_all")
    eventually(lambda: len(lab.a.open) == 3)

    lab.a.routes["/"] = answering(bytes(3 * 2**20))
    speed = (
        neighbour.sh(f"curl -sS -o /dev/null -w '%{{speed_download}}' http://{ALLOWED}")
        .check()
        .stdout
    )
    assert 0 < float(speed) < 1.3 * 2**20  # Only a cap can fail this: a slow machine passes.


def test_a_flood_from_one_guest_does_not_starve_another(lab, lab_server, guest):
    def ticks():
        return cpu_ticks(lab_server.gateway.program.pid)

    guest.allow(ALLOWED)
    idle = ticks()
    flooder = lab_server.create().start(["python3", "-c", FLOOD])
    eventually(lambda: ticks() > idle + 100)
    connection, busy = guest.connect(ALLOWED, 80), ticks()
    for _ in range(20):
        assert connection.request("/", ALLOWED).status == 200
    # In the gateway's own CPU time. One unfair read of the flood would cost 50 ticks or more.
    assert ticks() - busy < 20 * 50
    flooder.kill()
