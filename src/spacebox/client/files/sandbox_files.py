"""A sandbox's files. Unlike a volume's, they can be edited, searched and watched."""

from contextlib import aclosing

from spacebox.client.coding.globs import Glob
from spacebox.client.coding.lines import Page, read_page
from spacebox.client.coding.matches import Match
from spacebox.client.coding.search import Found, Search, grep_flags
from spacebox.client.files.changes import AsyncChanges
from spacebox.client.files.file_tree import AsyncFileTree
from spacebox.client.files.watch import AsyncWatch
from spacebox.client.results import from_json
from spacebox.client.transport.api import idempotency_header
from spacebox.model.sandbox.files import Edited


class AsyncFiles(AsyncFileTree, AsyncChanges):
    """A sandbox's files. `user` defaults to the sandbox's user.

    A relative path starts at the template's WORKDIR, or else at the user's home.
    """

    async def read_lines(
        self,
        path: str,
        start: int = 1,
        count: int = 2000,
        *,
        column: int = 1,
        max_characters: int = 1_000_000,
        user: str | None = None,
    ) -> Page:
        """Read up to `count` lines from line `start`, the first of them from its `column`."""
        async with aclosing(self.stream(path, user=user)) as chunks:
            return await read_page(
                chunks, start=start, count=count, column=column, max_characters=max_characters
            )

    async def edit(
        self, path: str, old: str, new: str, *, replace_all: bool = False, user: str | None = None
    ) -> Edited:
        """Replace the exact text `old` in a file with `new`.

        If the file lacks `old`, or has it more than once without `replace_all`, this raises
        ConflictError and changes nothing.
        """
        body = {"path": path, "old": old, "new": new, "replace_all": replace_all, "user": user}
        return from_json(Edited, await self._call("edit", **body))

    async def grep(
        self,
        pattern: str,
        path: str = ".",
        *,
        glob: str | None = None,
        literal: bool = False,
        ignore_case: bool = False,
        context: int = 0,
        max_per_file: int | None = None,
        include_ignored: bool = False,
        limit: int = 1000,
        timeout: float = 60,
        user: str | None = None,
    ) -> Found[Match]:
        """Find the lines that match a regular expression, in a file or a directory's text files.

        It skips `.git`, and unless `include_ignored` is set, what .gitignore files name.
        """
        flags = grep_flags(
            pattern, literal=literal, ignore_case=ignore_case, context=context, most=max_per_file
        )
        wanted = None if glob is None else Glob(glob, "glob")
        search = await self._search(path, include_ignored, limit, timeout, user)
        return await search.lines(flags, wanted)

    async def glob(
        self,
        pattern: str,
        path: str = ".",
        *,
        include_ignored: bool = False,
        limit: int = 10_000,
        timeout: float = 60,
        user: str | None = None,
    ) -> Found[str]:
        """Find the files under `path` that match a pattern, such as `*.py` or `src/**/*.{js,ts}`.

        It skips what `grep` does.
        """
        wanted = Glob(pattern, "pattern")
        return await (await self._search(path, include_ignored, limit, timeout, user)).files(wanted)

    async def _search(
        self, path: str, include_ignored: bool, limit: int, timeout: float, user: str | None
    ) -> Search:
        target = await self._stat_target(path, user)
        return Search(
            api=self._api,
            sandbox_path=self._owner_path,
            path=path,
            real_path=target.path,
            is_directory=target.file_type == "directory",
            include_ignored=include_ignored,
            limit=limit,
            timeout=timeout,
            user=user,
        )

    async def watch(
        self, path: str = ".", *, recursive: bool = False, user: str | None = None
    ) -> AsyncWatch:
        """Watch a path for every change after this returns. Close the watch when you are done."""
        body, sandbox = {"path": path, "recursive": recursive, "user": user}, self._owner_path
        session = await self._api.call(
            "POST", f"{sandbox}/file-watch-sessions", body=body, headers=idempotency_header()
        )
        watch = AsyncWatch(self._api, f"{sandbox}/sessions/{session['id']}", path)
        await watch._connect()
        return watch
