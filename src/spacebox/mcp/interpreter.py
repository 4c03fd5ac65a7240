"""Runs code in the sandbox's interpreter, and puts its results as a model can use them."""

import re
from functools import partial

from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult

from spacebox import FailedPreconditionError
from spacebox.mcp.replies import MAX_IMAGES, can_show, image_kind, labelled, reply
from spacebox.mcp.sandbox_provider import Workspace
from spacebox.mcp.truncate import KEPT_BYTES, Capture

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class _FloodError(Exception):
    """The SDK keeps all that is printed. Raising this hangs up, which interrupts the code."""


async def run(workspace: Workspace, code: str, language: str, timeout: float) -> CallToolResult:
    streams = {"stdout": Capture(), "stderr": Capture()}
    try:
        execution = await workspace.box.run_code(
            code,
            language=language,
            timeout=timeout,
            on_stdout=partial(_take, streams["stdout"]),
            on_stderr=partial(_take, streams["stderr"]),
        )
    except _FloodError:
        return reply(
            f"It was interrupted, having printed over {KEPT_BYTES} bytes. Write to a file instead.",
            *[labelled(name, await workspace.saved.cut(each)) for name, each in streams.items()],
            failed=True,
        )
    except FailedPreconditionError as error:
        raise ToolError(
            f"{error.message}\nUse run_command instead. Only the person who started this server "
            "can choose a template with an interpreter: --template code-interpreter"
        ) from error
    texts, pictures = [], []
    for result in execution.results:
        if picture := result.png or result.jpeg:
            pictures.append(picture)
        # The plain form of a mere display object is its class's name.
        opaque = not result.text or result.text.startswith("<IPython.")
        rich = result.markdown or result.latex or result.html or result.svg
        texts.append((rich if opaque and not picture else None) or result.text or "")
    failure = ""
    if problem := execution.error:
        summary, failure = f"{problem.name}: {problem.value}", _COLOURS.sub("", problem.traceback)
        if summary not in failure:
            failure = f"{failure}\n{summary}".lstrip()
    sections = {
        "stdout": execution.stdout,
        "stderr": execution.stderr,
        "result": "\n".join(filter(None, texts)),
        "error": failure,
    }
    parts = [labelled(name, await workspace.saved.cut_text(t)) for name, t in sections.items()]
    shown, notes = await _sort_out(workspace, pictures)
    parts += [*notes, await workspace.denials.report()]
    if not any(parts):
        parts = ["It ran, with no output."]
    return reply(*parts, images=shown, failed=problem is not None)


def _take(capture: Capture, text: str) -> None:
    capture.add(text.encode(errors="replace"))
    if capture.size > KEPT_BYTES:
        raise _FloodError


async def _sort_out(workspace: Workspace, pictures: list[bytes]) -> tuple[list[bytes], list[str]]:
    """Those that fit in the reply, and what became of the others."""
    shown: list[bytes] = []
    left: list[bytes] = []
    for picture in pictures:
        (shown if can_show(picture, shown) else left).append(picture)
    if not left:
        return shown, []
    paths = [await workspace.saved.save(p, image_kind(p) or "bin") for p in left[:MAX_IMAGES]]
    return shown, [
        f"[Pictures that this reply has no room for: {len(left)}. Draw fewer or smaller ones, or "
        f"use read_file on those that are saved: {', '.join(filter(None, paths)) or 'none'}]"
    ]
