"""Limits on a command, what it used, and guests that lie about it."""

import pytest

from spacebox import InvalidRequestError, Limits
from tests.support.home import detail, eventually

MIB = 2**20
# Root can trace the agent, which stops it.
STOP_THE_AGENT = """
import ctypes, sys, time
sys.stdin.read()
assert ctypes.CDLL(None).ptrace(16, 1, 0, 0) == 0
time.sleep(999)
"""


def python(box, code, user="runner", **limits):
    return box.run(["python3", "-c", code], user=user, limits=Limits(**limits), timeout=120)


def test_any_result_says_what_was_used(box):
    small = box.run("sleep 1")
    assert small.cpu_seconds < 1 <= small.wall_seconds
    burn = "import time; x = b'x' * (64 << 20)\nwhile time.process_time() < 1: pass"
    for limits in (None, Limits()):
        large = box.run(["python3", "-c", burn], limits=limits)
        assert (large.reason, large.hit_process_limit) == ("exited", False)
        assert large.cpu_seconds >= 0.99
        assert small.peak_memory_bytes < 64 * MIB < large.peak_memory_bytes < 128 * MIB


def test_cpu_time_counts_children_that_nobody_waits_for_and_not_sleep(box):
    spin = "(setsid sh -c 'while :; do :; done' &); sleep 999"
    result = box.run(spin, user="runner", limits=Limits(cpu_time=0.5), timeout=120)
    assert (result.reason, result.exit_code) == ("cpu_limit", 137)
    assert result.cpu_seconds >= 0.5
    assert box.run("sleep 1", limits=Limits(cpu_time=0.9)).reason == "exited"


def test_memory_is_limited_and_the_next_command_is_not(box):
    result = python(box, "x = b'x' * (64 << 20)", memory_mib=32)
    assert (result.reason, result.peak_memory_bytes >> 20) in {("oom", 31), ("oom", 32)}
    assert box.run(["python3", "-c", "x = b'x' * (64 << 20)"]).reason == "exited"


def test_processes_are_counted_exactly_and_none_is_left(box):
    code = """
import os, time
made = 0
try:
    while os.fork(): made += 1
    os.setsid(); time.sleep(999)
except BlockingIOError:
    print(made)
"""
    result = python(box, code, processes=5)
    assert (result.stdout, result.reason, result.hit_process_limit) == ("4\n", "exited", True)
    eventually(lambda: box.run("pgrep -u runner").exit_code == 1)
    assert box.run(["true"], limits=Limits(processes=1)).exit_code == 0


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("yes", "output_limit"),
        ("head -c 1000 /dev/zero", "exited"),
        ("head -c 600 /dev/zero; head -c 401 /dev/zero >&2", "output_limit"),
    ],
)
def test_output_is_cut_at_the_limit(box, command, reason):
    result = box.run(command, limits=Limits(output_bytes=1000))
    assert (result.reason, len(result.stdout_bytes + result.stderr_bytes)) == (reason, 1000)
    assert (result.exit_code == 0) == (reason == "exited")


def test_the_cli_takes_limits_and_says_which_was_passed(server, box):
    ended = server.cli(
        "exec", "--max-output", "4", "--max-memory", "32M", box.id, "yes", check=False
    )
    assert (ended.returncode, ended.stdout) == (137, b"y\ny\n")
    assert b"printed more" in ended.stderr


def test_the_user_without_sudo_can_lift_nothing(box):
    group = "/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)"
    attempts = [
        "sudo -n true",
        f"echo max > {group}/memory.max",
        "echo 0 | tee /proc/1/fd/*/agent/cgroup.procs",
        "head -c1 /proc/1/environ",
    ]
    script = "; ".join(f"({each}) >/dev/null 2>&1 && echo {n}" for n, each in enumerate(attempts))
    limits = Limits(memory_mib=64)
    assert box.run(script, user="runner", limits=limits).stdout == ""
    assert box.run(script, user="root", limits=limits).stdout.split() == ["0", "1", "2", "3"]


def test_a_command_that_stops_every_process_does_not_stop_the_agent(fresh):
    stopper = fresh.start(
        "while :; do kill -STOP -1 2>/dev/null; done", user="runner", limits=Limits(cpu_time=3)
    )
    for _ in range(10):
        fresh.start(["true"], user="runner").kill()
    assert stopper.wait().reason == "cpu_limit"


@pytest.mark.parametrize("limits", [{"memory": 1}, {"processes": 0}, {"cpu_time": 2}])
def test_a_wrong_limit_is_refused_by_name(api, box, limits):
    body = {"command": ["true"], "limits": limits}
    reply = api.post(f"/v1/sandboxes/{box.id}/commands", json=body)
    assert reply.is_client_error
    assert detail(reply, "field") == f"limits.{next(iter(limits))}"
    with pytest.raises(InvalidRequestError, match="cpu_time"):
        box.run("true", limits=Limits(cpu_time=0))


def test_the_host_ends_a_result_at_the_deadline_when_root_has_stopped_the_agent(fresh):
    command = ["python3", "-uc", f"print('ready')\n{STOP_THE_AGENT}"]
    process = fresh.start(command, user="root", stdin=True, timeout=4)
    result = process.wait(on_stdout=lambda text: "\n" in text and process.close_stdin())
    assert (result.reason, result.cpu_seconds) == ("timeout", None)


def test_the_host_cuts_output_that_the_guest_let_through(server, fresh):
    process = fresh.start("yes", limits=Limits(output_bytes=2**40))
    # The host now holds it to a limit that the guest knows nothing of, as if the guest ignored it.
    eventually(lambda: server.query("SELECT 1 FROM sessions WHERE id = ? AND started", process.id))
    change = "json_set(target, '$.limits.output_bytes', 5000)"
    server.query(f"UPDATE sessions SET target = {change} WHERE id = ?", process.id)
    result = process.wait()
    assert (result.reason, result.stdout) == ("output_limit", "y\n" * 2500)
    eventually(lambda: not fresh.processes())
