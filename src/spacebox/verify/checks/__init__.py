"""Every check, in the order in which they run."""

from collections.abc import Sequence

from spacebox.model.errors import InvalidRequestError
from spacebox.verify.checks import (
    brokering,
    credentials,
    guests,
    jail,
    names,
    policies,
    recovery,
    requests,
    routing,
)
from spacebox.verify.context import Check

_MODULES = jail, guests, names, requests, policies, routing, brokering, credentials, recovery
ALL = [each for module in _MODULES for each in vars(module).values() if isinstance(each, Check)]
SECTIONS = list(dict.fromkeys(each.section for each in ALL))


def select(wanted: Sequence[str]) -> list[Check]:
    """Return the checks with these names or in these sections, or all if none is named."""
    if unknown := set(wanted) - {*SECTIONS, *(each.name for each in ALL)}:
        raise InvalidRequestError(
            f"there is no section or check {', '.join(sorted(unknown))}; "
            "`spacebox verify --list` names them"
        )
    return [each for each in ALL if not wanted or each.name in wanted or each.section in wanted]
