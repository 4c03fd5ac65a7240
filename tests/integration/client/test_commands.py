import asyncio
import gc
import hashlib
import io
import os
import signal

import pytest

from spacebox import (
    AsyncSandbox,
    CommandError,
    ConflictError,
    ForbiddenError,
    NotFoundError,
    Sandbox,
    UnauthorizedError,
    UnavailableError,
)
from spacebox.client.transport.io import BlockingIo
from tests.support.home import eventually


def test_text_bytes_and_the_exit_code(box):
    result = box.run(r"printf 'a\377'; echo oops >&2; exit 7")
    assert (result.stdout_bytes, result.stdout, result.stderr) == (b"a\xff", "a\ufffd", "oops\n")
    assert (result.exit_code, result.reason) == (7, "exited")
    with pytest.raises(CommandError, match=r"code 7 .*oops"):
        result.check()


def test_a_list_is_never_seen_by_a_shell(box):
    words = ["$HOME; `id`", "", "é\n*"]
    assert box.run(["printf", "%s|", *words]).stdout == "|".join(words) + "|"


def test_the_seed_template(box):
    assert box.run("id -un; pwd; sudo -n id -u").stdout == "user\n/home/user\n0\n"
    box.run("bash --version && git --version && curl --version").check()
    assert (
        "pip" in box.run("python3 -m pip --version && python3 -c 'import venv, ensurepip'").stdout
    )


def test_user_and_working_directory(box):
    assert box.run("id -u; pwd", user="root").stdout == "0\n/root\n"
    assert box.run("id -u; id -g; pwd", user="1234:56", cwd="/etc").stdout == "1234\n56\n/etc\n"
    assert box.run("echo fine > /dev/stderr").stderr == "fine\n"
    with pytest.raises(ForbiddenError, match="/root"):
        box.run("true", cwd="/root")
    with pytest.raises(NotFoundError, match="/no/such/place"):
        box.run("true", cwd="/no/such/place")


def test_the_commands_variables_beat_the_sandboxs_beat_the_templates(server, box):
    assert box.run("echo $LANG").stdout == "C.UTF-8\n"
    other = server.create(env={"LANG": "sandbox", "B": "sandbox"})
    other.pause()
    other.wake()
    assert other.run("echo $LANG $B", env={"B": "command"}).stdout == "sandbox command\n"


@pytest.mark.slow
def test_500_quick_commands_are_complete(box):
    for n in range(500):
        result = box.run(f"echo out{n}; echo err{n} >&2")
        assert (result.stdout, result.stderr) == (f"out{n}\n", f"err{n}\n")


def test_a_background_child_neither_holds_the_call_nor_dies(fresh):
    assert fresh.run("(while echo tick; do sleep 0.1; done) & echo $! > pid").exit_code == 0
    assert fresh.run("sleep 0.5; kill -0 $(cat pid)").exit_code == 0


def test_a_timeout_leaves_no_descendant(fresh):
    result = fresh.run("sleep 999 & setsid sleep 999 & sleep 999", timeout=1)
    assert (result.exit_code, result.reason) == (137, "timeout")
    assert fresh.run("pgrep sleep").stdout == ""


def test_a_character_written_byte_by_byte_arrives_whole(box):
    code = "import os, time\nfor byte in '🙂'.encode(): os.write(1, bytes([byte])); time.sleep(0.1)"
    seen = []
    assert box.run(["python3", "-c", code], on_stdout=seen.append).stdout == "🙂"
    assert seen == ["🙂"]


def test_50_mib_of_input_is_counted_exactly(box):
    result = box.run(["wc", "-c"], stdin=bytes(50 * 2**20))
    assert (int(result.stdout), result.stdin_truncated) == (50 * 2**20, False)


def test_input_and_output_flow_at_once(box):
    data = os.urandom(5 * 2**20)
    assert box.run(["cat"], stdin=io.BytesIO(data)).stdout_bytes == data
    assert box.run(["cat"], stdin=iter(["a", b"b"])).stdout == "ab"
    assert box.run(["cat"], stdin="").exit_code == 0


def test_an_early_exit_is_reported(box):
    result = box.run(["head", "-c", "3"], stdin=b"x" * 2**23)
    assert (result.stdout, result.stdin_truncated) == ("xxx", True)
    process = box.start(["true"], stdin=True)
    process.wait()
    with pytest.raises(ConflictError, match="input is closed"):
        process.write("late")


def test_input_that_fails_does_not_pass_for_whole(box):
    def source():
        yield b"half"
        raise OSError("disk error")

    with pytest.raises(OSError, match="disk error"):
        box.run(["cat"], stdin=source())


def test_a_conversation_with_a_background_command(box):
    process = box.start(
        "trap 'echo bye; exit 5' TERM; while read x; do echo $x$x; done", stdin=True
    )
    outputs = iter(process)
    process.write("ab\n")
    assert next(outputs).text == "abab\n"
    outputs.close()
    process.signal(signal.SIGTERM)
    result = process.wait()
    assert (result.stdout, result.exit_code) == ("bye\n", 5)


def test_a_commands_id_works_for_a_week(server, fresh):
    process_id = fresh.start("echo kept; exit 4").id
    fresh.process(process_id).wait()

    def age_by(hours):
        # The agent tidies a second after each command.
        fresh.run(["date", "-s", f"+{hours} hours"], user="root").check()
        fresh.run(["sleep", "1.5"])

    age_by(7 * 24 - 1)
    result = server.connect(fresh.id).process(process_id).wait()
    assert (result.stdout, result.exit_code) == ("kept\n", 4)
    age_by(2)
    with pytest.raises(NotFoundError):
        fresh.process(process_id)


def test_an_interrupted_run_kills_its_command(fresh):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fresh.run("echo go; sleep 999", on_stdout=interrupt)
    assert fresh.run("pgrep sleep").stdout == ""


def test_the_async_sdk(server):
    where = {"url": server.url, "token": server.token}
    data = os.urandom(2**21)

    async def source():
        yield data

    async def main():
        seen = []

        async def note(text):
            seen.append(text)

        async with await AsyncSandbox.create(ephemeral=True, **where) as box:
            results = await asyncio.gather(*(box.run(["echo", str(n)]) for n in range(20)))
            assert [int(result.stdout) for result in results] == list(range(20))
            await box.run(["md5sum"], stdin=source(), on_stdout=note)
            assert "".join(seen).split()[0] == hashlib.md5(data).hexdigest()
            await box.files.write("f", source())
            assert await box.files.read_bytes("f") == data
            assert [output.text async for output in await box.start("echo hi")] == ["hi\n"]
        assert box.id not in [info.id for info in await AsyncSandbox.list(**where)]

    asyncio.run(main())


def test_errors_of_reaching_the_server(server):
    with pytest.raises(UnauthorizedError):
        Sandbox.list(url=server.url, token="sbk_wrong")
    with pytest.raises(UnavailableError, match=r"no answer from http://127\.0\.0\.1:1"):
        Sandbox.list(url="http://127.0.0.1:1", token="sbk_any")


def test_a_second_handle_writes_on_where_the_first_left_off(box):
    first = box.start(["cat"], stdin=True)
    first.write("hello ")
    second = box.process(first.id)
    second.write("world")
    second.close_stdin()
    assert second.wait().stdout == "hello world"


def test_kill_reaches_the_children_of_a_command_that_has_ended(fresh):
    process = fresh.start("sleep 999 &")
    process.wait()
    process.kill()
    assert fresh.run("pgrep sleep").stdout == ""


def test_an_abandoned_stream_is_collected_while_httpx_holds_its_lock(box):
    process = box.start("echo begun; read _", stdin=True)
    cycle = [iter(process)]
    next(cycle[0])
    cycle.append(cycle)
    pool = BlockingIo._clients[os.getpid(), (None, True)]._transport._pool
    before = len(pool._requests)
    with pool._optional_thread_lock:
        del cycle
        gc.collect()
    eventually(lambda: len(pool._requests) < before)
    process.kill()
