"""An HTTP/1.1 parser for a peer that is not trusted."""

from typing import Any

import h11

MAX_HEAD_BYTES = 64 * 1024


class BoundedConnection(h11.Connection):
    """h11's own limit is only for a head that has yet to arrive whole."""

    def __init__(self, role: Any) -> None:
        super().__init__(role, max_incomplete_event_size=MAX_HEAD_BYTES)

    def next_event(self) -> Any:
        event = super().next_event()
        if isinstance(event, h11.Request | h11.Response | h11.InformationalResponse):
            line = event.target if isinstance(event, h11.Request) else event.reason
            if len(line) + sum(len(k) + len(v) + 4 for k, v in event.headers) > MAX_HEAD_BYTES:
                raise h11.RemoteProtocolError("the head is too large", 431)
        return event
