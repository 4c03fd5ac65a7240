import re
import signal
import termios

import pytest

from spacebox import ConflictError, InvalidRequestError
from tests.integration.api.sessions.helpers import (
    Conversation,
    Screen,
    session,
    socket_for,
    token_of,
)
from tests.support.home import detail, events, eventually, installed


def test_a_terminal_takes_keys_sizes_and_signals_and_can_be_come_back_to(server, api, box):
    made = session(api, box, "terminal", size={"cols": 100, "rows": 30}, env={"PS1": "> "})
    assert (made["kind"], made["state"], made["scopes"]) == (
        "terminal",
        "pending",
        ["terminal:connect"],
    )
    with socket_for(server, made) as socket:
        talk = Conversation(socket)
        talk.type("kept=4$((1+1)); stty size; echo $TERM; echo on-a-t''ty > /dev/tty\n")
        talk.expect("30 100\r\nxterm-256color\r\non-a-tty")
        talk.send("resize", cols=132, rows=50)
        talk.type("stty size\n")
        talk.expect("50 132")
        talk.send("resize", cols=0, rows=50)
        assert talk.until("error")["code"] == "invalid_resize"
        talk.send("close_stdin")
        assert talk.until("error")["code"] == "input_not_supported"
        talk.type("sh -c 'echo be''gun; exec sleep 1000'\n")
        talk.expect("begun")
        talk.type("\x03echo status=$?\n")
        talk.expect("status=130")
        last = max(frame["seq"] for frame in talk.frames if frame["type"] == "stdout")

    with socket_for(server, made, f"?after={last}") as socket:
        talk = Conversation(socket)
        talk.type("echo $kept; exit 7\n")
        assert talk.until("process_exited")["exit_code"] == 7
    assert "42" in talk.text
    assert "status=130" not in talk.text
    after = api.get(f"/v1/sandboxes/{box.id}/sessions/{made['id']}").json()
    assert (after["state"], after["reconnect_count"], after["attach"]) == ("closed", 1, None)


def test_a_terminal_loses_no_output_at_its_end(box):
    result = box.terminal(["seq", "30000"]).wait()
    assert result.stdout.split() == [str(n) for n in range(1, 30001)]


def test_only_a_websocket_or_start_starts_a_command_with_a_pty(server, api, box):
    body = {"command": ["tty"], "pty": {"cols": 80, "rows": 24}}
    made = session(api, box, "process", **body)
    refused = api.get(made["attach"]["events_url"], headers=token_of(made))
    assert (refused.status_code, detail(refused, "field")) == (400, "pty")
    with socket_for(server, made) as socket:
        Conversation(socket).expect("/dev/pts/")
    bad = api.post(f"/v1/sandboxes/{box.id}/commands", json=body | {"pty": {"cols": 0}})
    assert (bad.status_code, detail(bad, "field")) == (400, "pty.cols")

    plain = box.start("sleep 100")
    with pytest.raises(InvalidRequestError, match="no terminal"):
        plain.resize(1, 1)
    plain.kill()


def test_revoking_closes_streams_and_voids_tokens(server, api, fresh):
    path = f"/v1/sandboxes/{fresh.id}"
    request = {"json": {"command": ["sleep", "1000"]}, "headers": {"idempotency-key": "k"}}
    process = api.post(f"{path}/process-sessions", **request).json()
    terminal = session(api, fresh, "terminal")
    with (
        api.stream("GET", process["attach"]["events_url"], headers=token_of(process)) as response,
        socket_for(server, terminal) as socket,
    ):
        talk = Conversation(socket)
        talk.until("stdout")
        first = api.get(f"{path}/sessions", params={"limit": 1}).json()
        second = api.get(f"{path}/sessions", params={"cursor": first["next_cursor"]}).json()
        assert [s["id"] for s in first["data"] + second["data"]] == [terminal["id"], process["id"]]
        assert len(api.get(f"{path}/sessions", params={"kind": "terminal"}).json()["data"]) == 1

        for made in (process, terminal):
            assert api.delete(f"{path}/sessions/{made['id']}").json()["state"] == "revoked"
        assert list(events(response))[-1] == {"type": "closed", "reason": "revoked"}
        assert talk.until("closed")["reason"] == "revoked"

    assert api.get(process["attach"]["events_url"], headers=token_of(process)).status_code == 401
    assert detail(api.post(f"{path}/process-sessions", **request), "reason") == "session_ended"
    with pytest.raises(ConflictError):
        fresh.process(process["id"]).wait()
    # The terminal was hung up, and the process runs on.
    eventually(lambda: len(api.get(f"{path}/processes").json()["data"]) == 1)
    assert {each.state for each in fresh.sessions()} == {"revoked"}

    asleep = fresh.terminal()
    fresh.pause()
    fresh.revoke_session(asleep.id)
    fresh.wake()
    eventually(lambda: len(api.get(f"{path}/processes").json()["data"]) == 1)


def test_the_shell_runs_vim_top_and_ctrl_c_through_a_real_pty(server, fresh):
    fresh.files.upload(installed("vim.tiny", "vim-tiny"), "/usr/local/bin/vim", user="root")
    with Screen(server, "shell", fresh.id) as screen:
        screen.expect("$ ")
        screen.type("vim -u NONE -N note.txt\r")
        screen.expect("[New]")
        screen.type("iwritten in vim\x1b:wq\r")
        screen.expect("$ ")
        assert fresh.files.read_text("note.txt") == "written in vim\n"

        screen.resize(120, 40)
        eventually(lambda: fresh.run("stty -F /dev/pts/0 size").stdout == "40 120\n")
        screen.type("top\r")
        screen.expect("load average")
        screen.type("q")
        screen.expect("$ ")

        screen.type("sh -c 'echo be''gun; exec sleep 1000'\r")
        screen.expect("begun")
        screen.type("\x03")
        screen.expect("$ ")
        screen.type("echo status=$?; mark=kept\r")
        screen.expect("status=130")
        screen.type("~.")
        screen.expect("detached")
        assert screen.process.wait() == 0
        assert termios.tcgetattr(screen.slave) == screen.modes
        terminal = re.search(r"term_\S+", screen.expect("\n"))[0]

    with Screen(server, "shell", fresh.id, "--attach", terminal) as screen:
        screen.expect("status=130")
        screen.type("echo $mark-$mark; exit 3\r")
        screen.expect("kept-kept")
        assert screen.process.wait() == 3


def test_exec_it_gives_a_terminal_and_leaves_none_behind(server, box):
    with Screen(server, "exec", "-it", box.id, "sh", "-c", "stty size; exec cat") as screen:
        screen.expect("30 100")
        screen.type("\x03")
        assert screen.process.wait() == 130
    with Screen(server, "exec", "-it", box.id, "sh", "-c", "echo up; exec sleep 777") as screen:
        screen.expect("up")
        screen.process.send_signal(signal.SIGTERM)
        assert screen.process.wait() == 143
        assert termios.tcgetattr(screen.slave) == screen.modes
    eventually(lambda: box.run(["pgrep", "-f", "sleep 777"]).exit_code == 1)
