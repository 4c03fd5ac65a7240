"""Runs code in a sandbox's interpreter."""

import base64
import builtins
from dataclasses import dataclass, field
from typing import Any

from spacebox.client.commands.process import Callback, run_callback
from spacebox.client.results import from_json
from spacebox.client.transport import sse
from spacebox.client.transport.api import Api, error_from, segment
from spacebox.model.errors import UnavailableError
from spacebox.model.sandbox.code import CodeContext, CodeError


@dataclass(frozen=True)
class Display:
    """A value in each of its formats. `is_main` marks the value of the last expression."""

    is_main: bool
    text: str | None = None
    html: str | None = field(default=None, repr=False)
    markdown: str | None = field(default=None, repr=False)
    svg: str | None = field(default=None, repr=False)
    latex: str | None = field(default=None, repr=False)
    javascript: str | None = field(default=None, repr=False)
    png: bytes | None = field(default=None, repr=False)
    jpeg: bytes | None = field(default=None, repr=False)
    pdf: bytes | None = field(default=None, repr=False)
    json: Any = field(default=None, repr=False)
    # A table's columns, by name.
    data: dict[str, list[Any]] | None = field(default=None, repr=False)
    # A figure's type, axes and points.
    chart: dict[str, Any] | None = field(default=None, repr=False)
    # Any other format, by MIME type.
    extra: dict[str, Any] | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Execution:
    """The results, output and error of one `run_code` call."""

    results: list[Display]
    stdout: str
    stderr: str
    error: CodeError | None
    execution_count: int | None

    @property
    def text(self) -> str | None:
        """The value of the last expression, as plain text."""
        return next((each.text for each in self.results if each.is_main), None)


class AsyncContexts:
    """A sandbox's interpreter contexts. Each is a kernel with its own variables."""

    def __init__(self, api: Api, sandbox_path: str) -> None:
        self._api = api
        self._path = f"{sandbox_path}/code/contexts"

    async def create(self, language: str = "python", *, cwd: str | None = None) -> CodeContext:
        """Start a new context, which `run_code(context=...)` can use."""
        body = {"language": language, "cwd": cwd}
        created = await self._api.call_once("POST", self._path, body=body, slow=True)
        return from_json(CodeContext, created)

    async def list(self) -> builtins.list[CodeContext]:
        """List the sandbox's contexts."""
        page = await self._api.call("GET", self._path, query={"limit": 1000}, slow=True)
        return [from_json(CodeContext, each) for each in page["data"]]

    async def restart(self, context: str | CodeContext) -> None:
        """Restart a context's kernel, which loses its variables."""
        await self._api.call(
            "POST", f"{self._path}/{segment(context_id(context))}:restart", slow=True
        )

    async def delete(self, context: str | CodeContext) -> None:
        """Stop a context's kernel and delete the context."""
        await self._api.call("DELETE", f"{self._path}/{segment(context_id(context))}", slow=True)


def context_id(context: str | CodeContext) -> str:
    return context if isinstance(context, str) else context.id


async def execute(
    api: Api, sandbox_path: str, body: dict[str, Any], callbacks: dict[str, Callback | None]
) -> Execution:
    """Run code and collect its events. There is no retry: the code may have run already."""
    results: list[Display] = []
    error, count = None, None
    printed: dict[str, list[str]] = {"stdout": [], "stderr": []}
    parser, path = sse.Parser(), f"{sandbox_path}/code/executions"
    async with api.open("POST", path, body=body, events=True) as chunks:
        async for chunk in chunks:
            for _, event in parser.feed(chunk):
                match event["type"]:
                    case "output":
                        printed[event["stream"]].append(event["text"])
                        if callback := callbacks[event["stream"]]:
                            await run_callback(callback, event["text"])
                    case "result":
                        results.append(_display(event["is_main"], event["formats"]))
                    case "exception":
                        error = from_json(CodeError, event)
                    case "count":
                        count = event["execution_count"]
                    case "error":
                        raise error_from(event)
                    case "end":
                        return Execution(
                            results=results,
                            stdout="".join(printed["stdout"]),
                            stderr="".join(printed["stderr"]),
                            error=error,
                            execution_count=count,
                        )
    raise UnavailableError("the connection ended before the code did, which interrupts it")


def _display(is_main: bool, formats: dict[str, Any]) -> Display:
    known = {name: formats[name] for name in formats.keys() & Display.__dataclass_fields__.keys()}
    for name in known.keys() & {"png", "jpeg", "pdf"}:
        known[name] = base64.b64decode(known[name])
    return Display(is_main, **known)
