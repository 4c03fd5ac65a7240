"""Tells the model what the network policy denied, and who can change that."""

import shlex

from spacebox import AsyncSandbox, EgressEvent, SpaceboxError
from spacebox.mcp.truncate import shortened

_MAX_LISTED = 5
_WHO_DECIDES = (
    "The person who started this MCP server decides what the sandbox may reach. No tool changes "
    "that, so don't try other ways out."
)


class Denials:
    def __init__(self, box: AsyncSandbox, *, owned: bool) -> None:
        self._box = box
        self._how_to_allow = (
            "by starting it with" if owned else f"with `spacebox egress set {box.id}` and"
        )
        self._last_sequence = 0

    async def skip_earlier(self) -> None:
        await self._new_denials()

    async def report(self) -> str:
        """Describe the denials since the last report, or return "" if there are none."""
        try:
            denied = await self._new_denials()
            known = (await self._box.network.summary()).destinations if denied else []
        except SpaceboxError:  # The command's own output matters more.
            return ""
        # Skip a DNS lookup if the connection that followed it is reported.
        connected = {each.host for each in denied if each.port}
        latest = {(e.host, e.port): e for e in denied if e.port or e.host not in connected}
        if not latest:
            return ""
        listed = list(latest)[:_MAX_LISTED]
        lines = [f"- {latest[each].message or each[0]}" for each in listed]
        if len(latest) > len(listed):
            lines.append(f"- and {len(latest) - len(listed)} more")
        flags = dict.fromkeys(
            f"--allow {shlex.quote(each.allow)}"
            for each in known
            if each.allow and (each.host, each.port) in listed
        )
        advice = (
            f"If you need this, ask them to allow it, {self._how_to_allow}: {' '.join(flags)}"
            if flags
            else "No --allow would lift this: a --deny, the policy or the host's own rules bar it."
        )
        return "\n".join(
            ["[network]", *map(shortened, lines), f"{_WHO_DECIDES} {shortened(advice)}"]
        )

    async def _new_denials(self) -> list[EgressEvent]:
        events = await self._box.network.events(after=self._last_sequence)
        self._last_sequence = max([self._last_sequence, *(each.sequence for each in events)])
        return [each for each in events if each.verdict == "denied"]
