"""Each tool, over stdio, in the long-lived sandbox."""

import base64
import re

import pytest

from spacebox.mcp.replies import MAX_IMAGE_BYTES
from tests.integration.mcp.helpers import onward, over_stdio
from tests.support.home import eventually

PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk"
    "YPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
)


@pytest.fixture(scope="module")
def model(shared_server):
    box = shared_server.resident
    with over_stdio(shared_server, "--sandbox", box.id) as connected:
        yield connected
    box.run("rm -rf /tmp/mcp-*").check()


@pytest.fixture
def resident(shared_server):
    return shared_server.resident


def test_the_tools_are_described_and_none_takes_a_policy_or_a_sandbox(model):
    tools = model.tools()
    assert {name: set(each.input_schema["properties"]) for name, each in tools.items()} == {
        "run_command": {"command", "cwd", "timeout", "background"},
        "run_code": {"code", "language", "timeout"},
        "read_file": {"path", "offset", "limit"},
        "write_file": {"path", "content", "append"},
        "list_files": {"path", "depth"},
        "snapshot": {"name"},
        "rollback": {"name"},
    }
    assert all(each.description and each.title for each in tools.values())
    harmless = {name for name, each in tools.items() if each.annotations.read_only_hint}
    assert harmless == {"read_file", "list_files"}


def test_a_command_gives_its_code_and_both_streams(model):
    text = model.error("run_command", command="echo {a,b} $PWD; echo no >&2; exit 3", cwd="/etc")
    assert text == "Exit code 3.\n[stdout]\na b /etc\n[stderr]\nno"
    assert "/missing" in model.error("run_command", command="true", cwd="/missing")
    assert "timeout" in model.error("run_command", command="true", timeout=0)


def test_a_timeout_says_what_to_do(model):
    text = model.error("run_command", command="tail -f /dev/null", timeout=0.3)
    assert "killed after 0.3 s. Give it a longer timeout, or set background" in text


def test_the_rest_of_long_output_can_be_read_as_the_note_says(model):
    text = model.sh("seq 12000")
    assert len(text) < 12_500
    assert text.endswith("\n11999\n12000")
    lines = []
    while "read_file(" in text:
        lines += text.partition("\n[")[0].split()
        text = model.ok("read_file", **onward(text))
    assert lines + text.split() == [str(each) for each in range(1, 12001)]


def test_a_background_command_runs_on_until_it_is_stopped(model, resident):
    text = model.ok("run_command", command="echo up >&2; tail -f /dev/null | cat", background=True)
    log, stop, group = re.search(r"goes to (\S+):.* run: (kill -- -(\d+))", text).groups()
    eventually(lambda: model.ok("read_file", path=log) == "up\n")
    model.sh(stop)
    eventually(lambda: resident.run(f"kill -0 -{group}").exit_code)


def test_a_cancelled_call_kills_its_command(model, resident):
    call = model.begin("run_command", command="echo $$ >/tmp/mcp-pid; exec tail -f /dev/null")
    pid = eventually(lambda: resident.run("cat /tmp/mcp-pid").stdout.strip())
    call.cancel()
    eventually(lambda: resident.run(f"kill -0 {pid}").exit_code, 20)


def test_files_are_written_read_and_listed(model):
    path = "/tmp/mcp-files/deep/a.json"
    assert model.ok("write_file", path=path, content='["é"]') == f"Wrote 6 bytes to {path}."
    model.ok("write_file", path=path, content="\n", append=True)
    assert model.ok("read_file", path=path) == '["é"]\n'
    assert onward(model.ok("read_file", path=path, limit=4)) == {"path": path, "offset": 4}
    assert "nothing at offset 99" in model.ok("read_file", path=path, offset=99)
    listing = model.ok("list_files", path="/tmp/mcp-files", depth=2)
    assert listing == f"/tmp/mcp-files/deep/\n{path}  7 bytes"
    assert "use list_files" in model.error("read_file", path="/tmp")
    assert "/missing" in model.error("read_file", path="/missing")
    assert "denied" in model.error("write_file", path="/etc/mcp", content="").lower()


def test_pictures_come_as_images_and_other_binary_files_are_named(model, resident):
    resident.files.write("/tmp/mcp-small", base64.b64decode(PIXEL))
    resident.files.write("/tmp/mcp-large", base64.b64decode(PIXEL) + bytes(MAX_IMAGE_BYTES))
    _, image = model.call("read_file", path="/tmp/mcp-small").content
    assert (image.type, image.mime_type, image.data) == ("image", "image/png", PIXEL)
    assert "too large to show" in model.error("read_file", path="/tmp/mcp-large")
    assert "is a binary file of" in model.ok("read_file", path="/bin/bash")


def test_run_code_without_an_interpreter_names_the_flag(model):
    assert "--template code-interpreter" in model.error("run_code", code="1")


def test_text_that_looks_like_json_stays_text_and_an_unknown_argument_is_refused(model):
    model.ok("write_file", path="/tmp/mcp-kept", content='{"a":  1}')
    refusal = model.error("write_file", path="/tmp/mcp-kept", content="more", mode="append")
    assert "no argument mode" in refusal
    assert model.ok("read_file", path="/tmp/mcp-kept") == '{"a":  1}'
    assert model.tools()["write_file"].input_schema["additionalProperties"] is False
