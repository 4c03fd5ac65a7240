"""When each sandbox was last used. It is kept here, and only now and then in the database."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from spacebox.model.ids import is_id
from spacebox.model.records import Sandbox
from spacebox.model.sandbox.lifetime import Clocks, Use


class Activity:
    def __init__(self) -> None:
        self._clocks: defaultdict[str, dict[str, float]] = defaultdict(dict)
        # The sandboxes whose state or lifetime has changed since the timekeeper looked.
        self.changed: set[str] = set()
        self.any_changed = asyncio.Event()

    def note_use(self, sandbox_id: str, use: Use) -> None:
        self.note(sandbox_id, "accessed", *(["commanded"] if use == "command" else []))

    def note(self, sandbox_id: str, *clocks: str) -> None:
        self._clocks[sandbox_id].update(dict.fromkeys(clocks, time.time()))

    def note_changes(self, ids: Iterable[str]) -> None:
        """Any that is no sandbox's is passed over."""
        if found := {each for each in ids if is_id("sbx", each)}:
            self.changed |= found
            self.any_changed.set()

    def noted_since(self, when: float) -> dict[str, Clocks]:
        never = Clocks.all_at(0)
        recent = ((k, noted) for k, noted in self._clocks.items() if max(noted.values()) >= when)
        return {sandbox_id: replace(never, **noted) for sandbox_id, noted in recent}

    def forget_older(self, when: float) -> None:
        for sandbox_id in self._clocks.keys() - self.noted_since(when).keys():
            self.forget(sandbox_id)

    def up_to_date(self, sandbox: Sandbox) -> Sandbox:
        # A copy, since a transaction may call this from the database's thread.
        noted, stored = dict(self._clocks.get(sandbox.id, {})), vars(sandbox.clocks)
        newer = {name: when for name, when in noted.items() if when > stored[name]}
        return replace(sandbox, clocks=replace(sandbox.clocks, **newer)) if newer else sandbox

    def forget(self, sandbox_id: str) -> None:
        self._clocks.pop(sandbox_id, None)
