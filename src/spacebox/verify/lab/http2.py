"""An HTTP/2 client that does not validate what it sends."""

from collections.abc import Callable
from typing import cast

import h2.config
import h2.connection
import h2.events

from spacebox.verify.lab.guest import Connection, Reply
from spacebox.verify.lab.messages import Fields


class Http2:
    def __init__(self, connection: Connection) -> None:
        self.peer = h2.connection.H2Connection(
            h2.config.H2Configuration(
                header_encoding="utf-8",
                validate_outbound_headers=False,
                normalize_outbound_headers=False,
            )
        )
        self.peer.initiate_connection()
        self._connection = connection
        self.replies: dict[int, Reply] = {}
        self.ended: set[int] = set()

    def open(
        self,
        path: str,
        authority: str,
        method: str = "GET",
        *headers: tuple[str, str],
        end: bool = True,
    ) -> int:
        stream = self.peer.get_next_available_stream_id()
        start = {":method": method, ":scheme": "https", ":authority": authority, ":path": path}
        self.peer.send_headers(stream, [*start.items(), *headers], end_stream=end)
        self.replies[stream] = Reply(0)
        return stream

    def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            if outgoing := self.peer.data_to_send():
                self._connection.send(outgoing)
            if not (data := self._connection.recv()):
                raise ConnectionResetError
            for event in self.peer.receive_data(data):
                self._handle(event)

    def reply(self, stream: int) -> Reply:
        self.until(lambda: stream in self.ended)
        return self.replies[stream]

    def _handle(self, event: h2.events.Event) -> None:
        match event:
            case h2.events.ResponseReceived():
                reply = self.replies[event.stream_id]
                reply.headers = dict(cast(Fields, event.headers))
                reply.status = int(reply.headers[":status"])
            case h2.events.DataReceived():
                self.replies[event.stream_id].body += event.data
                self.peer.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            case h2.events.TrailersReceived():
                self.replies[event.stream_id].trailers = dict(cast(Fields, event.headers))
            case h2.events.StreamEnded() | h2.events.StreamReset():
                self.ended.add(event.stream_id)
