"""A command in a sandbox."""

import base64
import codecs
import inspect
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any
from urllib.parse import quote

from spacebox.client.results import Output, Result, from_json
from spacebox.client.transfer.sources import CHUNK_BYTES, Data, DataSource, as_bytes, chunks_of
from spacebox.client.transport import sse
from spacebox.client.transport.api import Api, Backoff, error_from, idempotency_header
from spacebox.client.transport.io import Background
from spacebox.model.errors import (
    ConflictError,
    NotRunningError,
    OutputLostError,
    SpaceboxError,
    UnavailableError,
)

Callback = Callable[[str], object]

_PAUSED_POLL_SECONDS = 0.5
# How long an interrupted call waits for its command to be killed.
_ABANDON_SECONDS = 10
_Decoder = codecs.getincrementaldecoder("utf-8")


class AsyncProcess:
    """Iterate over it for live output, or `wait` for its result.

    Each chunk of output is delivered once: to whichever of the two comes for it first.

    A reader that stalls is left behind, once the server's cap of output has built up. Set
    `lossless` before reading to make the command wait for this reader instead, as on a pipe.

    A reader waits while the sandbox sleeps. Set `deadline` to a `time.monotonic()` from which that
    raises NotRunningError instead.
    """

    deadline: float | None = None

    def __init__(self, api: Api, sandbox_path: str, process_id: str) -> None:
        self.id = process_id
        self.lossless = False
        self._api = api
        self._sandbox_path = sandbox_path
        # The request that will create the command, until it has been answered.
        self._creation: dict[str, Any] | None = None
        self._last_event_id: str | None = None
        self._decoders = {"stdout": _Decoder("replace"), "stderr": _Decoder("replace")}
        self._exit: dict[str, Any] | None = None
        self._result: Result | None = None
        self._written = 0
        self._seq = 0
        self._with_background = False
        self._feeder: Background | None = None
        self._feed_error: Exception | None = None
        self._fed = True

    def __repr__(self) -> str:
        return f"<Process {self.id}>"

    async def __aiter__(self) -> AsyncGenerator[Output, None]:
        """Raises OutputLostError at a gap. Iterating again goes on after it."""
        async with aclosing(self._events()) as events:
            async for event in events:
                kind = event["type"]
                if kind in self._decoders:
                    data = base64.b64decode(event["data_base64"])
                    yield Output(kind, data, self._decoders[kind].decode(data))
                elif kind == "resync_required":
                    raise OutputLostError("some of the output was evicted before it was read")
        for stream in ("stdout", "stderr"):
            if rest := self._decoders[stream].decode(b"", final=True):
                yield Output(stream, b"", rest)

    async def so_far(self) -> AsyncGenerator[Output, None]:
        """As iterating does, but it ends at what had been written when it was called.

        That includes what the command's background children have written since it ended.
        """
        newest = (await self._api.call("GET", self._path))["last_seq"]
        if self._seq >= newest:
            return
        ended, self._exit, self._with_background = self._exit, None, True
        try:
            async with aclosing(aiter(self)) as outputs:
                async for output in outputs:
                    yield output
                    if self._seq >= newest:
                        return
        finally:
            self._exit, self._with_background = self._exit or ended, False

    async def wait(
        self,
        *,
        on_stdout: Callback | None = None,
        on_stderr: Callback | None = None,
        capture: bool = True,
    ) -> Result:
        """Wait for the end. Without `capture`, no output is kept, and memory stays flat."""
        if self._result:
            return self._result
        captured: dict[str, list[bytes]] = {"stdout": [], "stderr": []}
        callbacks = {"stdout": on_stdout, "stderr": on_stderr}
        while self._exit is None:
            # A gap matters only to someone who wants the output.
            with suppress(*[] if capture or on_stdout or on_stderr else [OutputLostError]):
                async with aclosing(aiter(self)) as outputs:
                    async for output in outputs:
                        if capture:
                            captured[output.stream].append(output.data)
                        if output.text and (callback := callbacks[output.stream]):
                            await run_callback(callback, output.text)
        if self._feeder:
            await self._feeder.join(1)  # For the write that may be on its way back.
            self._feeder.cancel()
        if self._feed_error:
            raise self._feed_error
        stdout, stderr = (b"".join(chunks) for chunks in captured.values())
        ending = {"exit_code": self._exit["exit_code"], "reason": self._exit["reason"]}
        streams = {"stdout_bytes": stdout, "stderr_bytes": stderr, "stdin_truncated": not self._fed}
        self._result = from_json(Result, (self._exit.get("usage") or {}) | ending | streams)
        return self._result

    async def write(self, data: Data) -> None:
        """Write to a process started with `stdin=True`. ConflictError: it reads no more."""
        whole = as_bytes(data)
        for start in range(0, len(whole), CHUNK_BYTES):
            chunk = whole[start : start + CHUNK_BYTES]
            if self.id.startswith("term_"):  # Others may type too, so no offset can guard a retry.
                await self._post("/stdin", content=chunk, once=True)
            else:
                await self._post("/stdin", content=chunk, query={"offset": self._written})
            self._written += len(chunk)

    async def close_stdin(self) -> None:
        await self._post("/stdin", query={"close": True})

    async def resize(self, cols: int, rows: int) -> None:
        """For a terminal."""
        await self._post(":resize", body={"cols": cols, "rows": rows})

    async def signal(self, number: int, *, group: bool = False) -> None:
        """Sent once, with no retry: a second signal could mean something else."""
        body = {"signal": int(number), "group": group}
        await self._api.call_once("POST", f"{self._path}:signal", body=body)

    async def kill(self) -> None:
        """End the process and all its descendants."""
        await self._api.call("POST", f"{self._path}:kill")

    @property
    def _path(self) -> str:
        return f"{self._sandbox_path}/processes/{quote(self.id, safe='')}"

    async def _create(self, route: str) -> None:
        assert self._creation
        try:
            made = await self._api.call("POST", self._sandbox_path + route, **self._creation)
        except BaseException as error:
            await self._abandon(error)
            raise
        self.id, self._creation = made.get("process_id") or made["id"], None

    async def _abandon(self, why: BaseException) -> None:
        """Kill a command that nobody will wait for. One try: the caller is on its way out."""
        if self._feeder:
            self._feeder.cancel()
        path, headers = f"{self._path}:kill", {}
        if self._creation:  # We have no id, and the request may still be on its way.
            if isinstance(why, SpaceboxError) and not isinstance(why, UnavailableError):
                return  # It was refused.
            path, headers = f"{self._sandbox_path}/commands:cancel", self._creation["headers"]

        async def kill() -> None:
            with suppress(SpaceboxError):
                await self._api.call_once("POST", path, headers=headers)

        if self._exit is None:  # In a job of its own, which a second cancellation spares.
            await self._api.io.spawn(kill()).join(_ABANDON_SECONDS)

    async def _post(self, suffix: str, *, once: bool = False, **options: Any) -> None:
        call = self._api.call_once if once else self._api.call
        while True:
            try:
                await call("POST", self._path + suffix, slow=once, **options)
                return
            except NotRunningError as error:
                await self._wait_out_pause(error)
            except UnavailableError as error:
                if once or error.details.get("reason") != "no_answer":
                    raise
                # A command may leave its input unread for any time. This fails if the server hangs.
                await self._api.call("GET", self._path)

    async def _wait_out_pause(self, error: NotRunningError, *, may_wake: bool = False) -> None:
        if error.details.get("state") not in ("paused", "pausing", "suspended", "suspending"):
            raise error
        if self.deadline is not None and time.monotonic() >= self.deadline and not may_wake:
            raise error
        await self._api.io.sleep(_PAUSED_POLL_SECONDS)

    def _feed(self, source: DataSource) -> None:
        async def feed() -> None:
            try:
                async for chunk in chunks_of(source, self._api.io):
                    await self.write(chunk)
                self._fed = True
                await self.close_stdin()
            except Exception as error:
                if (
                    isinstance(error, ConflictError)
                    and error.details.get("reason") == "stdin_closed"
                ):
                    return
                # Half an input must not pass for a whole one.
                self._feed_error = None if self._fed and self._exit else error
                with suppress(SpaceboxError):
                    await self.kill()

        self._fed = False
        self._feeder = self._api.io.spawn(feed())

    async def _events(self) -> AsyncGenerator[dict[str, Any], None]:
        """Every event once, across any number of connections."""
        backoff = Backoff(self._api)
        while self._exit is None:
            was_open = False
            try:
                async with aclosing(self._connection(backoff)) as events:
                    async for event in events:
                        was_open = True
                        yield event
            except NotRunningError as error:
                if self._creation:
                    raise
                # An open stream wakes no sandbox, but a new request may.
                await self._wait_out_pause(error, may_wake=was_open)
            except SpaceboxError as error:
                if self._exit is None:
                    await backoff.after(error)

    async def _connection(self, backoff: Backoff) -> AsyncGenerator[dict[str, Any], None]:
        wishes = ["lossless"] if self.lossless else []
        if self.deadline is not None:
            wishes.append(f"deadline={min(max(self.deadline - time.monotonic(), 0), 1e8):.3f}")
        headers = {"prefer": ", ".join(wishes)}
        if self._creation:
            path, body = f"{self._sandbox_path}/commands", self._creation["body"]
            headers |= self._creation["headers"]
            opening = self._api.open("POST", path, events=True, body=body, headers=headers)
        else:
            headers |= {"last-event-id": self._last_event_id} if self._last_event_id else {}
            path, query = f"{self._path}/events", {"background": self._with_background or None}
            opening = self._api.open("GET", path, events=True, query=query, headers=headers)
        parser = sse.Parser()
        opened = time.monotonic()
        async with opening as chunks:
            async for chunk in chunks:
                for event_id, event in parser.feed(chunk):
                    self._note(event)
                    self._last_event_id = event_id or self._last_event_id
                    yield event
                if time.monotonic() - opened > 1:
                    backoff.reset()
        if self._exit is None:
            raise UnavailableError("the stream ended before the command did")

    def _note(self, event: dict[str, Any]) -> None:
        match event["type"]:
            case "command":
                self.id, self._creation = event["command"]["process_id"], None
            case "stdout" | "stderr":
                self._seq = event["seq"]
            case "process_exited":
                self._exit = event
            case "error":
                raise error_from(event)


async def start_process(
    api: Api, sandbox_path: str, body: dict[str, Any], stdin: DataSource | bool | None
) -> AsyncProcess:
    body = body | {"stdin": stdin is not None and stdin is not False}
    process = deferred_process(api, sandbox_path, body)
    await process._create("/commands")
    if stdin is not None and not isinstance(stdin, bool):
        process._feed(stdin)
    return process


async def start_terminal(api: Api, sandbox_path: str, body: dict[str, Any]) -> AsyncProcess:
    process = deferred_process(api, sandbox_path, body)
    await process._create("/terminal-sessions")
    return process


def deadline_in(seconds: float | None) -> float | None:
    return time.monotonic() + seconds if seconds else None


def deferred_process(api: Api, sandbox_path: str, body: dict[str, Any]) -> AsyncProcess:
    """A process that starts when it is first read, so that one request does both."""
    process = AsyncProcess(api, sandbox_path, "")
    process._creation = {"body": body, "headers": idempotency_header()}
    return process


async def run_callback(callback: Callback, text: str) -> None:
    if inspect.isawaitable(outcome := callback(text)):
        await outcome
