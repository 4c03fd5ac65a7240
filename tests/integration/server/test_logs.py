import json
import os
import pty
import socket
import subprocess
import sys
import textwrap

import pytest

from tests.integration.server.reading import logged
from tests.support.home import WAIT, eventually

_PRELUDE = """
import asyncio, logging, pathlib, structlog
from spacebox.server import logs
from spacebox.model import errors
from spacebox.util.redaction import CONSOLE_FOLLOWS, loggable
from spacebox.config.settings import Settings
log = structlog.get_logger()
"""
HOSTILE = 'a\n{"level":"error"}\r\x1b[2J\x9b\x7f\u2028\ud800'


def run(program, stderr=subprocess.PIPE, **settings):
    source = f"{_PRELUDE}logs.configure(Settings(**{settings!r}))\n{textwrap.dedent(program)}"
    return subprocess.run([sys.executable, "-c", source], stderr=stderr).stderr


def test_a_request_can_be_followed_by_its_id(server, api, box):
    headers = WAIT | {"x-request-id": "follow-me"}
    operation = api.post(f"/v1/sandboxes/{box.id}:wake", headers=headers).json()["operation_id"]
    accepted, answered = logged(server, request_id="follow-me", sandbox_id=box.id)
    assert (accepted["event"], accepted["operation_id"]) == ("operation accepted", operation)
    assert (answered["route"], answered["status"]) == ("/v1/sandboxes/{sandbox_id}:wake", 202)
    assert answered["key_id"].startswith("key_")
    [ended] = eventually(lambda: logged(server, event="operation ended", operation_id=operation))
    assert (ended["sandbox_id"], "request_id" in ended) == (box.id, False)
    # The next request on the connection has nothing of this one's.
    api.get("/v1/sandboxes", headers={"x-request-id": "stranger", "authorization": "Bearer no"})
    [refused] = logged(server, request_id="stranger")
    assert (refused["status"], {"key_id", "sandbox_id"} & set(refused)) == (401, set())


def test_each_event_is_one_line_of_json_that_holds_no_secret():
    said = run(f"""
        secret = "can" + "ary"
        log.warning({HOSTILE!r}, why={HOSTILE!r})
        log.info("pasted", name="sbk_" + "ab" * 32)
        log.warning("failed", why="it died" + CONSOLE_FOLLOWS + secret)
        log.warning("failed", why=loggable(errors.BuildError(secret)))
        logging.getLogger("library").warning("first\\n%s", secret)
        try:
            try:
                {{}}[secret]
            except KeyError as error:
                raise ExceptionGroup(secret, [ValueError(secret), OSError(28, "full")]) from error
        except Exception:
            log.exception("caught")
        int(secret)
    """)
    assert all(0x20 <= each < 0x7F for each in said.replace(b"\n", b""))
    assert b"canary" not in said
    odd, pasted, vm, build, library, caught, crash = map(json.loads, said.splitlines())
    assert odd["event"] == odd["why"] == HOSTILE
    assert (pasted["name"], vm["why"], build["why"]) == ("sbk_[redacted]", "it died", "BuildError")
    assert (library["event"], library["library"]) == ("first", "library")
    for word in ("Traceback", "KeyError", "ValueError", "OSError: [Errno 28] full", "line "):
        assert word in caught["exception"]
    assert (crash["level"], crash["exception"][-10:]) == ("critical", "ValueError")


@pytest.mark.parametrize(("log_format", "as_json"), [("auto", False), ("json", True)])
def test_a_terminal_gets_text_that_cannot_steer_it(log_format, as_json):
    ours, theirs = pty.openpty()
    program = f"log.info('unwanted'); log.warning({HOSTILE!r}, why={HOSTILE!r})"
    run(program, theirs, log_format=log_format, log_level="warning")
    line = os.read(ours, 65536).decode().removesuffix("\r\n")
    os.close(ours), os.close(theirs)
    assert (line.isprintable(), line.startswith("{"), "unwanted" in line) == (True, as_json, False)


def test_the_file_is_rotated_and_loses_no_line_in_between(tmp_path):
    with (path := tmp_path / "server.log").open("ab") as file:
        program = f"""
            logs.rotate(pathlib.Path({str(path)!r}), 10_000)
            for number in range(2000):
                log.info("line", number=number)
        """
        run(program, file)
    newer, older = sorted(tmp_path.iterdir())
    assert newer.stat().st_size <= 10_000
    assert 9_000 < older.stat().st_size <= 10_000
    lines = (older.read_text() + newer.read_text()).splitlines()
    assert [json.loads(each)["number"] for each in lines] == list(range(2000 - len(lines), 2000))


@pytest.mark.slow
def test_a_detached_server_s_log_stays_small_and_a_failed_start_says_why(make_home):
    home = make_home(log_file_mib=0.01)
    home.paths.home.mkdir()
    home.paths.server_log.write_text("an old line\n" * 2000)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        failed = home.cli("serve", "--detach", "--listen", address, check=False)
    assert f"the server did not start: can't listen on {address}" in failed.stderr.decode()
    home.cli("serve", "--detach", "--listen", address)
    home.url = f"http://{address}"
    with home.http("wrong") as api:
        for _ in range(300):
            api.get("/v1/sandboxes")
    sizes = [each.stat().st_size for each in home.paths.home.glob("server.log*")]
    assert (len(sizes), max(sizes) <= 0.01 * 2**20) == (2, True)
    assert logged(home, status=401)
