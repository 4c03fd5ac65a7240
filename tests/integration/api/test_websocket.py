import json

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.home import b64, output


@pytest.fixture
def session(server, api, box):
    def create(*argv):
        body = {"command": argv, "stdin": True}
        attach = api.post(f"/v1/sandboxes/{box.id}/commands", json=body).json()["attach"]
        return server.url.replace("http", "ws") + attach["url"], attach["token"]

    return create


def send(socket, **frame):
    socket.send(json.dumps(frame))


def until(socket, kind):
    return next(frame for frame in map(json.loads, socket) if frame["type"] == kind)


@pytest.mark.parametrize("transport", ["frame", "header", "protocol"])
def test_input_goes_in_and_output_comes_out(session, transport):
    url, token = session("cat")
    options = {
        "frame": {},
        "header": {"additional_headers": {"authorization": f"Bearer {token}"}},
        "protocol": {"subprotocols": [token]},
    }[transport]
    with connect(url, proxy=None, **options) as socket:
        if transport == "frame":
            send(socket, type="attach", token=token)
        send(socket, type="input", seq=41, data_base64=b64(b"hello"))
        send(socket, type="close_stdin", seq=42)
        frames = [json.loads(text) for text in socket]
    assert frames[0]["type"] == "attached"
    assert {"type": "input_accepted", "seq": 41} in frames
    assert {"type": "control_accepted", "seq": 42} in frames
    assert output(frames) == b"hello"
    assert [frame["type"] for frame in frames[-2:]] == ["process_exited", "closed"]


def test_a_signal_overtakes_input_that_nobody_reads(session):
    url, token = session("sleep", "99")
    with connect(url, proxy=None, subprotocols=[token]) as socket:
        send(socket, type="input", seq=1, data_base64=b64(bytes(500_000)))
        send(socket, type="signal", seq=2, signal=15)
        assert until(socket, "process_exited")["exit_code"] == 143


def test_closing_the_socket_leaves_the_process_for_the_next(session):
    url, token = session("head", "-c", "2")
    with connect(url, proxy=None, subprotocols=[token]) as socket:
        send(socket, type="input", seq=1, data_base64=b64(b"a"))
        until(socket, "input_accepted")
        send(socket, type="close")
        assert until(socket, "closed")["reason"] == "client_closed"
    with connect(url, proxy=None, subprotocols=[token]) as socket:
        send(socket, type="input", seq=1, data_base64=b64(b"b"))
        assert output(map(json.loads, socket)) == b"ab"


@pytest.mark.parametrize(
    ("first", "code"),
    [
        (None, "attach_deadline_exceeded"),
        (b"binary", "binary_client_frames_not_supported"),
        ("{", "attach_frame_invalid"),
        ('{"type": "heartbeat", "seq": 1}', "attach_required"),
        ('{"type": "attach", "token": "dpt_wrong"}', "invalid_token"),
    ],
)
def test_a_bad_start_gets_an_error_frame(session, first, code):
    with connect(session("true")[0], proxy=None) as socket:
        if first:
            socket.send(first)
        assert [json.loads(text)["code"] for text in socket] == [code]


def test_a_wrong_token_in_the_handshake_is_a_401(session):
    with pytest.raises(InvalidStatus, match="401"):
        connect(session("true")[0], proxy=None, subprotocols=["dpt_" + "0" * 64])
