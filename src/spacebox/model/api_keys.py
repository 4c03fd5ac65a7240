"""An API key has two spellings, since some of E2B's SDKs insist on their own prefix."""

PREFIX, _E2B_PREFIX = "sbk_", "e2b_"


def for_e2b(key: str) -> str:
    return _E2B_PREFIX + key.removeprefix(PREFIX)


def from_e2b(key: str) -> str:
    return PREFIX + key.removeprefix(_E2B_PREFIX) if key.startswith(_E2B_PREFIX) else key
