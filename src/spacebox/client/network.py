"""A sandbox's network policy, and what the gateway decided under it."""

from collections.abc import AsyncGenerator
from typing import Any

from spacebox.client import policies, sse
from spacebox.client.api import Api, Backoff, check_operation
from spacebox.client.policies import Destinations, PolicySource, Secrets
from spacebox.client.results import EgressDestination, EgressEvent, EgressSummary, pick
from spacebox.model.errors import NotFoundError, SpaceboxError


class AsyncNetwork:
    """What a sandbox may reach. A destination is written as for `spacebox run --allow`."""

    def __init__(self, api: Api, sandbox_path: str) -> None:
        self._api = api
        self._path = sandbox_path

    async def set(
        self,
        policy: PolicySource | None = None,
        *,
        allow: Destinations = (),
        deny: Destinations = (),
        secrets: Secrets | None = None,
    ) -> None:
        """Replace the whole policy. Connections that it forbids are closed before this returns."""
        built = await policies.build(self._api, policy, allow, deny, secrets)
        body = {"network_policy": {"mode": "set", "policy": built}}
        check_operation(await self._api.operate("PATCH", self._path, body))

    async def policy(self) -> dict[str, Any]:
        return dict(await self._api.call("GET", f"{self._path}/network-policy"))

    async def suggest(self, *, denied: bool = False) -> dict[str, Any]:
        """The narrowest policy that covers what the sandbox did; with `denied`, or tried to."""
        path = f"{self._path}/suggested-network-policy"
        return dict(await self._api.call("GET", path, query={"denied": denied}))

    async def summary(self) -> EgressSummary:
        """Each destination once, however long ago it was tried."""
        body = await self._api.call("GET", f"{self._path}/egress-summary")
        found = [pick(EgressDestination, each) for each in body["destinations"]]
        return EgressSummary(found, body["complete"])

    async def events(self, *, after: int = 0) -> list[EgressEvent]:
        """The latest decisions, the oldest first. `after` is an event's `sequence`."""
        found = await self._api.all(f"{self._path}/egress-events", after=after)
        return [pick(EgressEvent, each) for each in found]

    async def follow(self, *, after: int = 0) -> AsyncGenerator[EgressEvent, None]:
        """Those, and then each new one, until the sandbox is deleted."""
        backoff, path, found = Backoff(self._api), f"{self._path}/egress-events", False
        while True:
            parser = sse.Parser()
            try:
                async with self._api.open(
                    "GET", path, query={"after": after}, events=True
                ) as pieces:
                    found = True
                    backoff.reset()
                    async for piece in pieces:
                        for event in parser.feed(piece):
                            after = event.data["sequence"]
                            yield pick(EgressEvent, event.data)
            except SpaceboxError as error:
                if found and isinstance(error, NotFoundError):
                    return
                await backoff.after(error)
