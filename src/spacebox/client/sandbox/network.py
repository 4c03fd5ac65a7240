"""A sandbox's network policy, and what the gateway decided under it."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import Any

from spacebox.client.policy import policies
from spacebox.client.policy.policies import Destinations, PolicySource, Secrets
from spacebox.client.results import EgressDestination, EgressEvent, EgressSummary, from_json
from spacebox.client.transport import sse
from spacebox.client.transport.api import Api, Backoff, check_operation
from spacebox.model.errors import (
    FailedPreconditionError,
    InvalidRequestError,
    NotFoundError,
    SpaceboxError,
    UnavailableError,
)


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
        await self._put(await policies.build(self._api, policy, allow, deny, secrets))

    async def add(
        self, *, allow: Destinations = (), deny: Destinations = (), secrets: Secrets | None = None
    ) -> None:
        """Add rules to the policy, without losing changes that others make at the same time."""
        await self._update(lambda policy: policies.build(self._api, policy, allow, deny, secrets))

    async def update(self, change: Callable[[dict[str, Any]], Mapping[str, Any]]) -> None:
        """Replace the policy by `change(policy)`. A concurrent change makes it run again."""

        async def changed(policy: dict[str, Any]) -> dict[str, Any]:
            if not isinstance(new := change(policy), Mapping):
                raise InvalidRequestError("change must return the new policy", field="change")
            return await policies.build(self._api, new, (), (), None)

        await self._update(changed)

    async def policy(self) -> dict[str, Any]:
        """Get the current policy."""
        return dict(await self._api.call("GET", f"{self._path}/network-policy"))

    async def suggest(self, *, denied: bool = False) -> dict[str, Any]:
        """Suggest the narrowest policy for the traffic so far, with `denied` traffic if asked."""
        path = f"{self._path}/suggested-network-policy"
        return dict(await self._api.call("GET", path, query={"denied": denied}))

    async def summary(self) -> EgressSummary:
        """List each destination that the sandbox has tried, once, with its verdict."""
        body = await self._api.call("GET", f"{self._path}/egress-summary")
        found = [from_json(EgressDestination, each) for each in body["destinations"]]
        return EgressSummary(found, body["complete"])

    async def events(self, *, after: int = 0) -> list[EgressEvent]:
        """List the gateway's latest decisions, oldest first. `after` is an event's `sequence`."""
        found = await self._api.list_all(f"{self._path}/egress-events", after=after)
        return [from_json(EgressEvent, each) for each in found]

    async def follow(self, *, after: int = 0) -> AsyncGenerator[EgressEvent, None]:
        """Yield the latest decisions and then each new one, until the sandbox is deleted."""
        backoff, path = Backoff(self._api), f"{self._path}/egress-events"
        has_connected = False
        while True:
            parser = sse.Parser()
            try:
                async with self._api.open(
                    "GET", path, query={"after": after}, events=True
                ) as chunks:
                    has_connected = True
                    backoff.reset()
                    async for chunk in chunks:
                        for event in parser.feed(chunk):
                            after = event.data["sequence"]
                            yield from_json(EgressEvent, event.data)
            except SpaceboxError as error:
                if has_connected and isinstance(error, NotFoundError):
                    return
                await backoff.after(error)

    async def _update(self, change: Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]) -> None:
        backoff, path = Backoff(self._api), f"{self._path}/network-policy"
        while True:
            headers: dict[str, str] = {}
            policy = await self._api.call("GET", path, on_headers=headers.update)
            try:
                await self._put(await change(policy), {"if-match": headers["etag"]})
                return
            except FailedPreconditionError as error:
                if error.details.get("reason") != "policy_changed":
                    raise
                await backoff.after(UnavailableError(error.message, **error.details))

    async def _put(self, policy: dict[str, Any], headers: dict[str, str] | None = None) -> None:
        body = {"network_policy": {"mode": "set", "policy": policy}}
        check_operation(await self._api.operate("PATCH", self._path, body, headers))
