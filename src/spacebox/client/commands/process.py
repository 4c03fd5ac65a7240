"""Starts a command in a sandbox, streams its output and writes its input."""

import base64
import codecs
import inspect
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any
from urllib.parse import quote

from spacebox.client.files.transfer.sources import (
    CHUNK_BYTES,
    Data,
    DataSource,
    as_bytes,
    chunks_of,
)
from spacebox.client.results import Output, ProcessInfo, Result, from_json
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
    """A command in a sandbox. Iterate over it for live output, or `wait` for its result.

    Each chunk of output is delivered once, to the iterator or to `wait`, whichever reads first.

    A slow reader misses output once the server's buffer is full. Set `lossless` before reading to
    make the command wait for this reader instead, as on a pipe.

    A reader waits while the sandbox is paused or suspended. Set `deadline` to a `time.monotonic()`
    value after which it raises NotRunningError instead.
    """

    deadline: float | None = None

    def __init__(self, api: Api, sandbox_path: str, process_id: str) -> None:
        self.id = process_id
        self.lossless = False
        self._api = api
        self._sandbox_path = sandbox_path
        # The request that starts the command. None once the server has answered it.
        self._start_request: dict[str, Any] | None = None
        self._last_event_id: str | None = None
        self._decoders = {"stdout": _Decoder("replace"), "stderr": _Decoder("replace")}
        self._exit: dict[str, Any] | None = None
        self._result: Result | None = None
        self._written = 0
        self._seq = 0
        self._with_background = False
        self._stdin_job: Background | None = None
        self._stdin_error: Exception | None = None
        self._stdin_complete = True

    def __repr__(self) -> str:
        return f"<Process {self.id}>"

    async def __aiter__(self) -> AsyncGenerator[Output, None]:
        """Yield the output. A gap raises OutputLostError, and iterating again resumes after it."""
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

    async def info(self) -> ProcessInfo:
        """Get its pid, and its exit code if it has ended, without waiting."""
        return from_json(ProcessInfo, await self._api.call("GET", self._path) | {"id": self.id})

    async def so_far(self) -> AsyncGenerator[Output, None]:
        """Yield the output that has been written so far, without waiting for more.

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
        """Wait for the command to end. With `capture=False`, its output is not kept in memory."""
        if self._result:
            return self._result
        captured: dict[str, list[bytes]] = {"stdout": [], "stderr": []}
        callbacks = {"stdout": on_stdout, "stderr": on_stderr}
        while self._exit is None:
            try:
                async with aclosing(aiter(self)) as outputs:
                    async for output in outputs:
                        if capture:
                            captured[output.stream].append(output.data)
                        if output.text and (callback := callbacks[output.stream]):
                            await run_callback(callback, output.text)
            except OutputLostError:
                if capture or on_stdout or on_stderr:  # Otherwise nobody misses the output.
                    raise
        if self._stdin_job:
            await self._stdin_job.join(1)  # Its last write may still await a reply.
            self._stdin_job.cancel()
        if self._stdin_error:
            raise self._stdin_error
        self._result = from_json(
            Result,
            {
                **(self._exit.get("usage") or {}),
                "exit_code": self._exit["exit_code"],
                "reason": self._exit["reason"],
                "stdout_bytes": b"".join(captured["stdout"]),
                "stderr_bytes": b"".join(captured["stderr"]),
                "stdin_truncated": not self._stdin_complete,
            },
        )
        return self._result

    async def write(self, data: Data) -> None:
        """Write to a process started with `stdin=True`. Raises ConflictError if stdin is closed."""
        whole = as_bytes(data)
        for start in range(0, len(whole), CHUNK_BYTES):
            chunk = whole[start : start + CHUNK_BYTES]
            # Others may type too, so an offset can't make a retry safe.
            if self.id.startswith("term_"):
                await self._post("/stdin", content=chunk, no_retry=True)
            else:
                await self._post("/stdin", content=chunk, query={"offset": self._written})
            self._written += len(chunk)

    async def close_stdin(self) -> None:
        """Close the process's stdin, so that it reads an end of file."""
        await self._post("/stdin", query={"close": True})

    async def resize(self, cols: int, rows: int) -> None:
        """Change the size of the process's terminal."""
        await self._post(":resize", body={"cols": cols, "rows": rows})

    async def signal(self, number: int, *, group: bool = False) -> None:
        """Send a signal to the process, or to its `group`. It is never retried, or sent twice."""
        body = {"signal": int(number), "group": group}
        await self._api.call_once("POST", f"{self._path}:signal", body=body)

    async def kill(self) -> None:
        """Kill the process and all its descendants."""
        await self._api.call("POST", f"{self._path}:kill")

    @property
    def _path(self) -> str:
        return f"{self._sandbox_path}/processes/{quote(self.id, safe='')}"

    async def _create(self, route: str) -> None:
        assert self._start_request
        try:
            created = await self._api.call(
                "POST", self._sandbox_path + route, **self._start_request
            )
        except BaseException as error:
            await self._abandon(error)
            raise
        self.id, self._start_request = created.get("process_id") or created["id"], None

    async def _abandon(self, cause: BaseException) -> None:
        """Kill a command that nobody will wait for. Try only once, since the caller is failing."""
        if self._stdin_job:
            self._stdin_job.cancel()
        path, headers = f"{self._path}:kill", {}
        if self._start_request:  # There is no id yet, and the request may still be in flight.
            if isinstance(cause, SpaceboxError) and not isinstance(cause, UnavailableError):
                return  # The server rejected the command, so nothing runs.
            path, headers = f"{self._sandbox_path}/commands:cancel", self._start_request["headers"]

        async def kill() -> None:
            with suppress(SpaceboxError):
                await self._api.call_once("POST", path, headers=headers)

        if self._exit is None:  # A separate job survives a second cancellation.
            await self._api.io.spawn(kill()).join(_ABANDON_SECONDS)

    async def _post(self, suffix: str, *, no_retry: bool = False, **options: Any) -> None:
        call = self._api.call_once if no_retry else self._api.call
        while True:
            try:
                await call("POST", self._path + suffix, slow=no_retry, **options)
                return
            except NotRunningError as error:
                await self._wait_while_asleep(error)
            except UnavailableError as error:
                if no_retry or error.details.get("reason") != "no_answer":
                    raise
                # The command may just not be reading. Check that the server still answers.
                await self._api.call("GET", self._path)

    async def _wait_while_asleep(self, error: NotRunningError, *, may_wake: bool = False) -> None:
        if error.details.get("state") not in ("paused", "pausing", "suspended", "suspending"):
            raise error
        if self.deadline is not None and time.monotonic() >= self.deadline and not may_wake:
            raise error
        await self._api.io.sleep(_PAUSED_POLL_SECONDS)

    def _send_stdin(self, source: DataSource) -> None:
        async def send() -> None:
            try:
                async for chunk in chunks_of(source, self._api.io):
                    await self.write(chunk)
                self._stdin_complete = True
                await self.close_stdin()
            except Exception as error:
                if (
                    isinstance(error, ConflictError)
                    and error.details.get("reason") == "stdin_closed"
                ):
                    return
                # Kill the command, so that it doesn't take partial input for the whole.
                self._stdin_error = None if self._stdin_complete and self._exit else error
                with suppress(SpaceboxError):
                    await self.kill()

        self._stdin_complete = False
        self._stdin_job = self._api.io.spawn(send())

    async def _events(self) -> AsyncGenerator[dict[str, Any], None]:
        """Yield each event once, reconnecting as needed."""
        backoff = Backoff(self._api)
        while self._exit is None:
            was_open = False
            try:
                async with aclosing(self._stream_events(backoff)) as events:
                    async for event in events:
                        was_open = True
                        yield event
            except NotRunningError as error:
                if self._start_request:
                    raise
                # An open stream doesn't wake a sandbox, but a new request may.
                await self._wait_while_asleep(error, may_wake=was_open)
            except SpaceboxError as error:
                if self._exit is None:
                    await backoff.after(error)

    async def _stream_events(self, backoff: Backoff) -> AsyncGenerator[dict[str, Any], None]:
        preferences = ["lossless"] if self.lossless else []
        if self.deadline is not None:
            preferences.append(f"deadline={min(max(self.deadline - time.monotonic(), 0), 1e8):.3f}")
        headers = {"prefer": ", ".join(preferences)}
        if self._start_request:
            path, body = f"{self._sandbox_path}/commands", self._start_request["body"]
            headers |= self._start_request["headers"]
            request = self._api.open("POST", path, events=True, body=body, headers=headers)
        else:
            headers |= {"last-event-id": self._last_event_id} if self._last_event_id else {}
            path, query = f"{self._path}/events", {"background": self._with_background or None}
            request = self._api.open("GET", path, events=True, query=query, headers=headers)
        parser = sse.Parser()
        opened = time.monotonic()
        async with request as chunks:
            async for chunk in chunks:
                for event_id, event in parser.feed(chunk):
                    self._apply(event)
                    self._last_event_id = event_id or self._last_event_id
                    yield event
                if time.monotonic() - opened > 1:
                    backoff.reset()
        if self._exit is None:
            raise UnavailableError("the stream ended before the command did")

    def _apply(self, event: dict[str, Any]) -> None:
        match event["type"]:
            case "command":
                self.id, self._start_request = event["command"]["process_id"], None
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
        process._send_stdin(stdin)
    return process


async def lossless_process(
    api: Api,
    sandbox_path: str,
    body: dict[str, Any],
    stdin: DataSource | None,
    timeout: float | None,
) -> AsyncProcess:
    """Return a process for a caller that will read all its output, and wait for `timeout`."""
    if stdin is None:
        process = deferred_process(api, sandbox_path, body)
    else:
        process = await start_process(api, sandbox_path, body, stdin)
    process.lossless, process.deadline = True, deadline_in(timeout)
    return process


async def start_terminal(api: Api, sandbox_path: str, body: dict[str, Any]) -> AsyncProcess:
    process = deferred_process(api, sandbox_path, body)
    await process._create("/terminal-sessions")
    return process


def deadline_in(seconds: float | None) -> float | None:
    return time.monotonic() + seconds if seconds else None


def deferred_process(api: Api, sandbox_path: str, body: dict[str, Any]) -> AsyncProcess:
    """Return a process that starts when it is first read, so that one request does both."""
    process = AsyncProcess(api, sandbox_path, "")
    process._start_request = {"body": body, "headers": idempotency_header()}
    return process


async def run_callback(callback: Callback, text: str) -> None:
    outcome = callback(text)
    if inspect.isawaitable(outcome):
        await outcome
