"""The route by which the console reads output."""

import pytest

from tests.support.home import act, events, output


def start(api, box, script, **fields):
    body = {"command": ["sh", "-c", script], "start": True} | fields
    process = api.post(f"/v1/sandboxes/{box.id}/commands", json=body).json()["process_id"]
    return f"/v1/sandboxes/{box.id}/processes/{process}"


def test_it_gives_output_and_the_exit_and_can_be_taken_up(api, box):
    path = start(api, box, "echo one; read _; echo two >&2; exit 3", stdin=True)
    with api.stream("GET", f"{path}/tail") as response:
        first = next(events(response))
    api.post(f"{path}/stdin", content=b"\n")
    rest = list(events(api.get(f"{path}/tail", headers={"last-event-id": str(first["_id"])})))
    assert (output([first]), output(rest), output(rest, "stderr")) == (b"one\n", b"", b"two\n")
    assert rest[-1] == {"type": "process_exited", "exit_code": 3, "reason": "exited"}
    assert output(events(api.get(f"{path}/tail", headers={"last-event-id": "999"}))) == b"one\n"


def test_it_starts_no_pending_command(api, box):
    assert api.get(f"{start(api, box, 'true', start=False)}/tail").status_code == 404


@pytest.mark.slow
def test_it_jumps_to_the_end_of_long_output_and_says_so(api, box):
    path = start(api, box, "head -c 6000000 /dev/zero; echo end")
    api.get(f"{path}/events")
    stream = list(events(api.get(f"{path}/tail")))
    assert output(stream).endswith(b"\0end\n")
    assert len(output(stream)) < 2_000_000
    assert {"type": "skipped"} in stream


@pytest.mark.slow
def test_it_is_no_access(api, server):
    box = server.create(idle_timeout=600)
    path = start(api, box, "echo hi")
    api.get(f"{path}/events")
    before = api.get(f"/v1/sandboxes/{box.id}").json()["expires_at"]
    assert output(events(api.get(f"{path}/tail"))) == b"hi\n"
    assert api.get(f"/v1/sandboxes/{box.id}").json()["expires_at"] == before
    act(api, box, "suspend")
    assert api.get(f"{path}/tail").status_code == 409
    assert api.get(f"{path}/events").status_code == 200  # The control: attaching wakes it.
