"""The interpreter while its caller, its sandbox's policy and its sandbox itself change."""

import pytest

from tests.support.home import events, eventually

TEMPLATE = "code-interpreter"


def test_hanging_up_interrupts_and_a_withdrawn_placeholder_goes(server, api):
    box = server.create(template=TEMPLATE, secrets={"TOKEN@api.example.test": "a-value"})
    code = "import os, threading; held = 'TOKEN' in os.environ; print(flush=True)"
    body = {"code": f"{code}; threading.Event().wait()"}
    with api.stream("POST", f"/v1/sandboxes/{box.id}/code/executions", json=body) as response:
        assert any(event["type"] == "output" for event in events(response))
    box.network.set()
    assert box.run_code("held, 'TOKEN' in os.environ", timeout=60).text == "(True, False)"


def test_only_a_call_keeps_a_sandbox_awake_and_the_next_wakes_it(server):
    box = server.create(template=TEMPLATE)
    box.set_timeout(2)
    assert box.run_code("import threading; kept = threading.Event().wait(5)").error is None
    eventually(lambda: box.refresh().state == "suspended")
    assert box.run_code("kept").text == "False"


@pytest.mark.slow
def test_it_starts_again_once_killed_and_at_a_boot(server):
    box = server.create(template=TEMPLATE, env={"WHOSE": "mine"})
    probe = "import os; 'parent' in dir(), os.getenv('WHOSE')"
    pid = int(box.run_code("import os; parent = os.getppid(); parent").text)
    box.run(f"kill -9 {pid}; while kill -0 {pid}; do :; done", user="root").check()
    assert box.run_code(probe).text == "(False, 'mine')"
    box.stop()
    box.boot()
    box.run(["pgrep", "-f", "launch.py service"]).check()
    assert box.run_code(probe).text == "(False, 'mine')"
