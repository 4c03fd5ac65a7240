"""Commands over the wire: sessions, SSE, resuming and retention."""

import hashlib
import re

import pytest

from tests.support.home import EVENTS, detail, events, eventually, output

COUNT = "for n in 1 2 3 4 5; do echo $n; echo e$n >&2; sleep 0.1; done; exit 3"
NUMBERS = ["python3", "-c", "import os\nfor n in range(384): os.write(1, b'%8d' % n * 4096)"]
NUMBERS_OUTPUT = b"".join(b"%8d" % n * 4096 for n in range(384))  # 12 MiB


def command(api, box, argv, headers=None, **more):
    argv = ["sh", "-c", argv] if isinstance(argv, str) else argv
    path = f"/v1/sandboxes/{box.id}/commands"
    response = api.post(path, json={"command": argv, **more}, headers=headers)
    assert response.status_code == 201, response.text
    return response.json()


def attach(api, created, last_event_id=None):
    headers = {"authorization": f"Bearer {created['attach']['token']}"}
    if last_event_id is not None:
        headers["last-event-id"] = str(last_event_id)
    return api.stream("GET", created["attach"]["events_url"], headers=headers)


def read_all(api, created, last_event_id=None):
    with attach(api, created, last_event_id) as response:
        assert response.status_code == 200
        return list(events(response))


def refusal(api, created, last_event_id=None):
    with attach(api, created, last_event_id) as response:
        response.read()
        return response


def process_path(created):
    return f"/v1/sandboxes/{created['sandbox_id']}/processes/{created['process_id']}"


def test_a_process_starts_at_its_first_attach_and_only_then(api, box):
    created = command(api, box, "echo once >> attached; cat attached")
    assert created["state"] == "pending"
    assert re.fullmatch("dpt_[0-9a-f]{64}", created["attach"]["token"])
    assert api.get(process_path(created)).status_code == 404
    for _ in range(2):
        stream = read_all(api, created)
        kinds = [event["type"] for event in stream]
        assert kinds == ["attached", "process_started", "stdout", "process_exited", "closed"]
        assert [event["type"] for event in stream if "_id" in event] == ["stdout"]
        assert output(stream) == b"once\n"


def test_a_create_can_answer_with_the_stream(api, box):
    path, body = f"/v1/sandboxes/{box.id}/commands", {"command": ["sh", "-c", COUNT]}
    with api.stream("POST", path, json=body, headers=EVENTS) as response:
        assert (response.status_code, response.headers["cache-control"]) == (201, "no-cache")
        stream = list(events(response))
    assert stream[0]["command"]["sandbox_id"] == box.id
    assert output(stream, "stderr") == b"e1\ne2\ne3\ne4\ne5\n"
    seqs = [event["seq"] for event in stream if "seq" in event]
    assert seqs == list(range(1, len(seqs) + 1))
    assert (stream[-2]["exit_code"], stream[-2]["status"]) == (3, "exited")


def test_resuming_from_each_event_gives_exactly_the_rest(api, box):
    created = command(api, box, COUNT)
    chunks = [event for event in read_all(api, created) if "_id" in event]
    for index, chunk in enumerate(chunks):
        resumed = read_all(api, created, chunk["_id"])
        assert [event for event in resumed if "_id" in event] == chunks[index + 1 :]
        assert resumed[-2]["exit_code"] == 3


def test_a_bad_cursor_is_announced_and_followed_by_a_full_replay(api, box):
    created = command(api, box, "echo all")
    last = max(event.get("_id", 0) for event in read_all(api, created))
    for cursor, reason in ((5, "cursor_replay_unavailable"), (last + 999, "cursor_out_of_window")):
        stream = read_all(api, created, cursor)
        assert (stream[2]["type"], stream[2]["reason"]) == ("resync_required", reason)
        assert output(stream) == b"all\n"
        assert cursor < stream[2]["_id"] < stream[3]["_id"] < 2**53
    for cursor in ("-1", "x", 2**63):
        assert refusal(api, created, cursor).status_code == 400


def test_a_replayed_create_gives_the_same_session_and_a_fresh_token(api, box):
    first, second = (command(api, box, "echo hi", {"idempotency-key": "c"}) for _ in range(2))
    assert first["session_id"] == second["session_id"]
    assert first["attach"]["token"] != second["attach"]["token"]
    assert output(read_all(api, first)) == output(read_all(api, second)) == b"hi\n"


def test_a_token_opens_one_session_for_a_while(server, api, box):
    mine, other = command(api, box, "true"), command(api, box, "true")
    url = mine["attach"]["events_url"]
    assert api.get(url).status_code == 400  # An API key.
    assert api.get(url, params={"token": mine["attach"]["token"]}).status_code == 400
    other["attach"]["events_url"] = url
    assert refusal(api, other).json()["error"]["code"] == "unauthorized"
    with server.http(mine["attach"]["token"]) as holder:
        assert holder.get("/v1/sandboxes").status_code == 401
    server.query(
        "UPDATE session_tokens SET expires_at = 0 WHERE session_id = ?", mine["session_id"]
    )
    assert refusal(api, mine).status_code == 401


def test_a_missing_executable_or_directory_is_a_404_that_names_it(api, box):
    response = refusal(api, command(api, box, ["no-such-program"]))
    assert (response.status_code, detail(response, "reason")) == (404, "executable_not_found")
    response = refusal(api, command(api, box, ["true"], cwd="/no/such/place"))
    assert response.status_code == 404
    assert "/no/such/place" in response.json()["error"]["message"]


def test_stdin_is_empty_when_an_event_stream_starts_the_process(api, box):
    assert output(read_all(api, command(api, box, ["wc", "-c"], stdin=True))) == b"0\n"


def test_retried_input_is_written_once(api, box):
    created = command(api, box, ["cat"], stdin=True, start=True)
    path = f"{process_path(created)}/stdin"
    for offset, data in ((0, b"abc"), (0, b"abc"), (2, b"cde")):
        assert api.post(path, content=data, params={"offset": offset}).status_code == 200
    assert api.post(path, content=b"gap", params={"offset": 9}).status_code == 409
    api.post(path, params={"close": True})
    assert output(read_all(api, created)) == b"abcde"


@pytest.mark.parametrize(("verb", "number"), [("kill", 9), ("signal", 15)])
def test_listing_and_ending_a_process(api, fresh, verb, number):
    created = command(api, fresh, ["sleep", "99"], start=True)
    (listed,) = api.get(f"/v1/sandboxes/{fresh.id}/processes").json()["data"]
    assert set(listed) == {
        *("process_id", "pid", "command", "cwd", "user", "tag"),
        *("stdin_bytes", "last_seq", "created_at"),
    }
    assert api.post(f"{process_path(created)}:signal", json={"signal": 65}).status_code == 400
    assert api.post(f"{process_path(created)}:{verb}", json={"signal": 15}).json() == {"ok": True}
    assert read_all(api, created)[-2]["exit_code"] == 128 + number
    ended = api.get(process_path(created)).json()
    assert (ended["state"], ended["exit_status"], ended["signal"]) == ("exited", "signaled", number)
    assert api.get(f"/v1/sandboxes/{fresh.id}/processes").json()["data"] == []


def test_a_stream_says_why_it_ends_when_its_sandbox_is_deleted(api, fresh):
    with attach(api, command(api, fresh, ["sleep", "99"])) as response:
        fresh.delete()
        *_, error, closed = events(response)
    assert (error["type"], error["code"], closed["reason"]) == ("error", "conflict", "error")


class TestRetention:
    @pytest.fixture
    def small(self, make_home):
        home = make_home(output_cap_mib=2, reader_stall_seconds=3).start()
        with home.http() as api:
            yield api, home.create()

    def test_two_live_readers_get_everything_at_many_times_the_cap(self, small):
        api, box = small
        created = command(api, box, NUMBERS)
        with attach(api, created) as one, attach(api, created) as two:
            pairs = list(zip(events(one), events(two), strict=True))
        for stream in zip(*pairs, strict=True):
            assert hashlib.md5(output(stream)).digest() == hashlib.md5(NUMBERS_OUTPUT).digest()
            assert stream[-2]["output_truncated"] is False

    def test_a_stalled_reader_blocks_nobody_and_learns_of_its_gap(self, small):
        api, box = small
        created = command(api, box, "head -c 32M /dev/zero")
        with attach(api, created) as stalled:
            assert len(output(read_all(api, created))) == 32 * 2**20
            stream = list(events(stalled))
        assert "cursor_out_of_window" in [event.get("reason") for event in stream]
        assert stream[-2]["output_truncated"] is True

    @pytest.mark.slow
    def test_with_no_reader_the_command_runs_on_and_its_tail_is_kept(self, small):
        api, box = small
        created = command(api, box, NUMBERS, start=True)
        eventually(lambda: "exit_code" in api.get(process_path(created)).json())
        stream = read_all(api, created)
        assert stream[2]["type"] == "resync_required"
        assert 2 * 2**20 <= len(output(stream)) < 3 * 2**20
        assert NUMBERS_OUTPUT.endswith(output(stream))

    @pytest.mark.slow
    def test_a_reader_that_asks_for_it_is_waited_for_however_long_it_stalls(self, small):
        _, box = small
        process = box.start("head -c 24M /dev/zero; touch done")
        process.lossless = True
        outputs = iter(process)
        size = len(next(outputs).data)
        assert box.run("sleep 8; test -e done").exit_code == 1
        assert size + sum(len(output.data) for output in outputs) == 24 * 2**20


@pytest.mark.slow
def test_output_larger_than_a_small_disks_share_keeps_its_tail(server, api):
    box = server.create(memory_mib=128, disk_mib=16)
    created = command(api, box, NUMBERS, start=True)
    eventually(lambda: "exit_code" in api.get(process_path(created)).json())
    box.run(["sleep", "2"])  # The agent tidies a second after a command.
    tail = output(read_all(api, created))
    assert len(tail) > 2**20
    assert NUMBERS_OUTPUT.endswith(tail)
