"""Rate limits: a token bucket for each organization, in this replica's memory."""

import math
import time
from collections.abc import Callable

from spacebox.model.accounts import OrganizationLimits
from spacebox.model.errors import RateLimitedError
from spacebox.store.database import Database
from spacebox.store.queries import accounts

_FRESH_SECONDS = 1


class RateLimiter:
    def __init__(self, database: Database, clock: Callable[[], float] = time.monotonic) -> None:
        self._database = database
        self._clock = clock
        # Each by organization, with the time at which it was true.
        self._tokens: dict[str, tuple[float, float]] = {}
        self._limits: dict[str, tuple[OrganizationLimits, float]] = {}

    def count(self, organization_id: str, limits: OrganizationLimits) -> None:
        """Count one request, or refuse it. One that is refused costs nothing."""
        if (rate := limits.requests_per_second) is None:
            return
        now, burst = self._clock(), limits.burst or math.ceil(rate)
        tokens, then = self._tokens.get(organization_id, (burst, now))
        if (tokens := min(burst, tokens + (now - then) * rate)) < 1:
            error = RateLimitedError(
                f"the organization is over its limit of {rate:g} requests a second",
                reason="request_rate",
            )
            error.retry_after = math.ceil((1 - tokens) / rate)
            raise error
        self._tokens[organization_id] = tokens - 1, now

    async def count_without_key(self, organization_id: str) -> None:
        """A token brings no limits along as a key does, so they are read, at most once a second."""
        known = self._limits.get(organization_id)
        if known is None or self._clock() - known[1] >= _FRESH_SECONDS:
            known = await self._database.read(accounts.limits, organization_id), self._clock()
            self._limits[organization_id] = known
        self.count(organization_id, known[0])
