"""What a kernel must change before an execution, since it may be older than its sandbox."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Changes:
    is_clone: bool
    # None removes the variable.
    env: dict[str, str | None]
    once: dict[str, str]


@dataclass
class Surroundings:
    """Only what the host has changed is applied, so that what the code sets stays set."""

    identity: str = ""
    env: dict[str, str] = field(default_factory=dict)

    def move_to(self, request: dict[str, Any]) -> Changes:
        now = request["metadata"]["spacebox"]
        names = self.env.keys() | now["env"].keys()
        env = {k: now["env"].get(k) for k in names if now["env"].get(k) != self.env.get(k)}
        is_clone = now["identity"] != self.identity
        self.identity, self.env = now["identity"], now["env"]
        return Changes(is_clone, env, now["once"])
