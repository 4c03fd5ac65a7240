"""A command's timeout, when the server stalls, its stream is reopened or its sandbox sleeps."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from spacebox import NotRunningError
from spacebox.control.commands.limit_enforcer import GRACE_SECONDS
from tests.support.home import EVENTS, WAIT, events, eventually


def ignoring_its_timeout(server, box, seconds):
    """The host holds it to a timeout that the guest knows nothing of."""
    process = box.start("while true; do echo tick; sleep 0.5; done", timeout=999)
    eventually(lambda: server.query("SELECT 1 FROM sessions WHERE id = ? AND started", process.id))
    change = f"json_set(target, '$.timeout', {seconds})"
    server.query(f"UPDATE sessions SET target = {change} WHERE id = ?", process.id)
    return process


def test_a_stall_of_the_server_does_not_turn_a_success_into_a_timeout(server, box):
    def stall(text):
        if "begun" in text:
            server.process.send_signal(signal.SIGSTOP)
            try:
                time.sleep(3 + GRACE_SECONDS + 0.5)
            finally:
                server.process.send_signal(signal.SIGCONT)

    result = box.run("echo begun; sleep 1; echo fine", timeout=3, on_stdout=stall)
    assert (result.reason, result.stdout) == ("exited", "begun\nfine\n")


@pytest.mark.in_memory
def test_a_suspend_does_not_put_off_the_hosts_deadline(server, fresh):
    process = ignoring_its_timeout(server, fresh, 3)

    def has_ended_after_a_sleep():
        fresh.suspend()
        fresh.wake()
        return wait([result], timeout=2).done

    with ThreadPoolExecutor() as pool:
        result = pool.submit(process.wait)
        try:
            eventually(has_ended_after_a_sleep, 40)
        finally:
            fresh.delete()
    assert result.result().reason == "timeout"


@pytest.mark.in_memory
def test_neither_a_reconnect_nor_a_patch_puts_off_the_hosts_deadline(server, api, fresh):
    process = ignoring_its_timeout(server, fresh, 0.1)
    path = f"/v1/sandboxes/{fresh.id}"

    def listen_for_a_moment():
        api.patch(path, json={"metadata": {"at": str(time.time())}}, headers=WAIT)
        until = time.monotonic() + 1
        with api.stream("GET", f"{path}/processes/{process.id}/events", headers=EVENTS) as reply:
            for event in events(reply):
                if event["type"] == "process_exited" or time.monotonic() > until:
                    return event.get("reason")
        return None

    assert eventually(listen_for_a_moment, 30) == "timeout"


@pytest.mark.in_memory
@pytest.mark.parametrize(("verb", "stdin"), [("suspend", None), ("pause", "input")])
def test_a_run_ends_at_its_timeout_while_its_sandbox_sleeps(fresh, verb, stdin):
    def fall_asleep(_):
        getattr(fresh, verb)()

    with pytest.raises(NotRunningError, match=f"spacebox wake {fresh.id}"):
        fresh.run("echo begun; sleep 999", stdin=stdin, timeout=1, on_stdout=fall_asleep)
    assert fresh.refresh().state == {"suspend": "suspended", "pause": "paused"}[verb]


@pytest.mark.in_memory
def test_a_run_waits_out_a_sleep_that_ends_before_its_timeout(fresh):
    def nap(text):
        if "begun" in text:
            fresh.suspend()
            fresh.wake()

    result = fresh.run("echo begun; sleep 0.5; echo done", timeout=60, on_stdout=nap)
    assert result.stdout == "begun\ndone\n"


@pytest.mark.in_memory
def test_a_run_ends_when_the_server_suspends_its_sandbox(server):
    box = server.create(max_lifetime=1)
    assert box.run("sleep 999", timeout=2.5).reason == "timeout"


@pytest.mark.in_memory
def test_exec_ends_at_its_timeout_while_its_sandbox_sleeps(server, fresh):
    with ThreadPoolExecutor() as pool:
        args = "exec", "--timeout", "2", fresh.id, "sleep", "999"
        ended = pool.submit(server.cli, *args, check=False)
        eventually(fresh.processes)
        fresh.pause()
    assert (ended.result().returncode, b"is paused" in ended.result().stderr) == (125, True)
