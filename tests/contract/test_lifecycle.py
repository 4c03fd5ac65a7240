"""What any runtime does. `make test`, `test-kvm` and `test-firecracker` all run this folder."""

import asyncio
import os

from spacebox.guest import wire
from spacebox.runtime import drivers
from tests.support.home import act, cpu_ticks


def test_create_stream_move_files_pause_wake_and_delete(server, request):
    with server.create(env={"WORD": "streamed"}) as box:
        assert box.info.boot_mode == "snapshot"
        if expected := request.config.getoption("expect_runtime"):
            assert f"{box.info.runtime}/{box.info.accelerator}" == expected
        process = box.start("echo $WORD; read reply; echo $reply; exit 3", stdin=True)
        outputs = iter(process)
        assert next(outputs).text == "streamed\n"
        data = os.urandom(3 * 2**20)
        box.files.write("/tmp/data", data)
        box.pause()
        assert box.info.state == "paused"
        box.wake()
        assert box.files.read_bytes("/tmp/data") == data
        process.write("after the pause\n")
        assert [output.text for output in outputs] == ["after the pause\n"]
        assert process.wait().exit_code == 3
    assert box.id not in [info.id for info in server.sandboxes()]


def test_a_paused_guest_stands_still(server, fresh):
    def ticks():
        return cpu_ticks(server.jail(fresh.id).program.pid)

    def ticks_while_a_neighbour_sleeps():
        before = ticks()
        server.resident.run(["sleep", "1"])
        return ticks() - before

    fresh.start("while :; do :; done")
    busy = ticks_while_a_neighbour_sleeps()
    fresh.pause()
    assert ticks_while_a_neighbour_sleeps() < busy / 4


def test_the_next_server_adopts_each_vm_even_after_half_a_frame(server, fresh):
    paused = server.create()
    paused.run("echo kept > /dev/shm/memory").check()
    paused.pause()
    process = fresh.start(["cat"], stdin=True)
    server.kill()
    frame = wire.encode(1, {"op": "stdin", "process": process.id}, b"never sent whole" * 1000)
    machine = drivers.named(fresh.info.runtime).adopt(server.jail(fresh.id).directory)
    with asyncio.run(machine.connect()) as connection:
        connection.setblocking(True)
        connection.sendall(wire.encode(2, {"op": "ping"}) + frame[:100])
        assert connection.recv(1)  # So the agent is reading, and half a reply is left over too.
    server.start()
    process.write("whole")
    process.close_stdin()
    assert process.wait().stdout == "whole"
    assert paused.refresh().state == "paused"
    paused.wake()
    assert paused.files.read_text("/dev/shm/memory") == "kept\n"


def test_runtime_and_accelerator_are_what_runs(server, box):
    program = server.jail(box.id).program
    with open(f"/proc/{program.pid}/cmdline") as command, open(f"/proc/{program.pid}/maps") as maps:
        assert box.info.runtime in command.read().split("\0")[0]
        assert ("kvm-vcpu" in maps.read()) == (box.info.accelerator == "kvm")


def test_wake_starts_a_stopped_sandbox_from_its_disk(server, api):
    box = server.create(env={"KEPT": "yes"})
    name = box.run("echo unsynced > file; cat /etc/hostname").stdout
    box.pause()
    assert act(api, box, "stop")["result"]["state"] == "stopped"
    assert server.jail(box.id) is None
    assert act(api, box, "pause")["terminal_error_code"] == "conflict"
    box.wake()
    assert box.info.boot_mode == "cold"
    assert box.run("cat file; echo $KEPT; uname -n").stdout == f"unsynced\nyes\n{name}"


def test_pausing_mid_stream_and_reattaching_gives_every_byte_once(fresh):
    process = fresh.start("for n in $(seq 30); do echo $n; sleep 0.05; done")
    text = ""
    for _ in range(3):
        for output in process:  # Each loop is a new connection.
            text += output.text
            fresh.pause()
            fresh.wake()
            break
    assert text + process.wait().stdout == "".join(f"{n}\n" for n in range(1, 31))


def test_the_guest_has_the_shape_that_was_asked_for(server):
    box = server.create(vcpu=2, memory_mib=256, disk_mib=64)
    assert box.run("nproc").stdout == "2\n"
    assert 192 < int(box.run("free -m").stdout.split()[7]) < 256
    assert 48 < int(box.run("df -m --output=size /").stdout.split()[1]) < 64


def test_the_guest_cannot_virtualise(box):
    flags = set(box.run(["cat", "/proc/cpuinfo"]).stdout.split())
    assert "processor" in flags
    assert not flags & {"vmx", "svm"}
