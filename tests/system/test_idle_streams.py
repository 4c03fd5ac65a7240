import time

import pytest

from tests.support.lab.servers import chunk, response
from tests.support.lab.world import ALLOWED

pytestmark = pytest.mark.slow


def test_a_stream_that_is_silent_for_over_a_minute_is_not_cut(lab, guest):
    def events(_, connection):
        connection.sendall(response(None, transfer_encoding="chunked") + chunk(b"data: one\n\n"))
        time.sleep(65)  # The silence is what is tested.
        connection.sendall(chunk(b"data: two\n\n"))

    lab.a.routes["/"] = events
    guest.allow(ALLOWED)
    seen = guest.connect(ALLOWED, 443, sni=ALLOWED).ask("/", ALLOWED).until(b"data: two")
    assert b"data: one" in seen
