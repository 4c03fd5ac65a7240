"""Output that a command's descendants write as it ends, and afterwards."""

import pytest

from spacebox import Limits
from tests.support.home import eventually

THROUGH_TEE = ["bash", "-c", "exec > >(tee /tmp/tee-$$.log) 2>&1; echo failed"]
# More than the pipes hold, so most is passed on after the first process has gone.
THROUGH_SORT = ["bash", "-c", "exec > >(sort -n 2>/dev/null | cat); seq 20000 -1 1; exit 3"]


@pytest.mark.parametrize("limits", [None, Limits(memory_mib=64)])
def test_output_that_passes_through_a_descendant_arrives(box, limits):
    assert [box.run(THROUGH_TEE, limits=limits).stdout for _ in range(5)] == ["failed\n"] * 5


def test_the_exit_code_is_the_first_processs_and_the_output_is_whole(box):
    result = box.run(THROUGH_SORT)
    assert (result.exit_code, result.stdout.split()) == (3, [str(n + 1) for n in range(20000)])


def test_a_terminal_is_hung_up_only_after_its_descendants_have_written(box):
    script = "trap '' HUP; exec > >(tee /tmp/tee-$$.log) 2>&1; echo failed"
    assert box.terminal(["bash", "-c", script]).wait().stdout == "failed\r\n"


def test_an_idle_child_is_not_waited_for(box):
    process = box.start("(sleep 1.8; echo late) & echo hi")
    assert process.wait().stdout == "hi\n"
    process.kill()


def test_a_child_that_is_never_idle_holds_the_result_for_a_while_only(box):
    process = box.start("(while :; do :; done) & echo $!", timeout=1.5)
    result = process.wait()
    assert (result.reason, result.exit_code) == ("exited", 0)
    assert box.run(f"kill {result.stdout}").exit_code == 0


def test_the_cpu_that_a_child_uses_during_that_wait_changes_no_verdict(box):
    result = box.run("(while :; do :; done) & echo ok", limits=Limits(cpu_time=1))
    assert (result.reason, result.exit_code, result.stdout) == ("exited", 0, "ok\n")


def test_what_background_children_write_later_is_in_the_logs_but_not_the_result(server, box):
    box.run("mkfifo /tmp/go-on").check()
    process = box.start("(cat /tmp/go-on; echo later >&2) & echo hi")
    assert process.wait().stdout == "hi\n"
    box.run("echo late > /tmp/go-on; rm /tmp/go-on").check()
    late = []
    eventually(lambda: late.extend(each.text for each in process.so_far()) or len(late) == 2)
    assert sorted(late) == ["late\n", "later\n"]
    for flags in ((), ("-f",)):
        logs = server.cli("logs", *flags, box.id, process.id)
        assert (logs.stdout, logs.stderr) == (b"hi\nlate\n", b"later\n")
    assert box.process(process.id).wait().stdout == "hi\n"


def test_a_child_that_writes_for_ever_holds_neither_the_result_nor_the_logs(box):
    process = box.start("(while echo tick; do sleep 0.02; done) &")
    before = process.wait().stdout
    eventually(lambda: list(process.so_far()))
    assert "".join(each.text for each in box.process(process.id).so_far()) > before
    process.kill()
