"""Running code in a sandbox's interpreter, and its contexts."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

import attrs

from spacebox.control.sandboxes.access import Access
from spacebox.model.errors import InvalidRequestError
from spacebox.model.records import Sandbox
from spacebox.model.sandbox.code import CodeContext, CodeEvent, CodeRun, check_language
from spacebox.store.database import Database
from spacebox.store.queries import audit

_MAX_PATH = 4096


@attrs.frozen(kw_only=True)
class Code:
    _database: Database
    _access: Access

    async def execute(self, sandbox: Sandbox, run: CodeRun) -> AsyncGenerator[CodeEvent, None]:
        """Closing it interrupts the code, and keeps the context's state."""
        _check(run)
        if not run.context_id:
            run = replace(run, context_id=None, language=check_language(run.language))
        interpreter = await self._access.interpreter(sandbox, "command")
        await self._database.write_unsynced(
            lambda tx: audit.record(
                tx,
                sandbox.organization_id,
                "code.run",
                sandbox_id=sandbox.id,
                language=run.language,
            )
        )
        async with aclosing(interpreter.execute(run)) as events:
            async for event in events:
                yield event

    async def contexts(self, sandbox: Sandbox) -> list[CodeContext]:
        return await (await self._access.interpreter(sandbox, "access")).contexts()

    async def create_context(
        self, sandbox: Sandbox, language: str | None, cwd: str | None
    ) -> CodeContext:
        language = check_language(language)
        if cwd and (len(cwd) > _MAX_PATH or "\0" in cwd):
            raise InvalidRequestError("cwd is not a path", field="cwd")
        interpreter = await self._access.interpreter(sandbox, "command")
        return await interpreter.create_context(language, cwd)

    async def restart_context(self, sandbox: Sandbox, context_id: str) -> None:
        await (await self._access.interpreter(sandbox, "command")).restart_context(context_id)

    async def delete_context(self, sandbox: Sandbox, context_id: str) -> None:
        await (await self._access.interpreter(sandbox, "access")).delete_context(context_id)


def _check(run: CodeRun) -> None:
    if run.context_id and run.language:
        raise InvalidRequestError("give a context or a language, not both", field="language")
    if run.timeout is not None and not 0 < run.timeout < float("inf"):
        raise InvalidRequestError("timeout must be a positive number", field="timeout")
    if any(not name or "=" in name or "\0" in name + value for name, value in run.env.items()):
        raise InvalidRequestError("env holds a name or a value that can't be set", field="env")
