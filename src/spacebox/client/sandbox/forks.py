"""Forks a sandbox."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from spacebox.client.transport.api import Api, check_operation
from spacebox.model.errors import InvalidRequestError, OperationFailedError, SpaceboxError

_Labels = Mapping[str, str | int | bool]
# For all of the forks, or for each in turn.
ForkMetadata = _Labels | Sequence[_Labels]


async def fork(
    api: Api,
    parent_path: str,
    count: int | None,
    names: Sequence[str] | None,
    metadata: ForkMetadata | None,
) -> list[Any]:
    """Return each fork as the API shows it. If any fails, delete them all and raise."""
    if isinstance(names, str):
        raise InvalidRequestError("names must be a list, with one for each fork", field="names")
    body: dict[str, Any] = {} if count is None else {"count": count}
    if names is not None:
        body["names"] = list(names)
    if metadata is not None:
        is_for_all = isinstance(metadata, Mapping)
        body["metadata"] = _plain(metadata) if is_for_all else list(map(_plain, metadata))
    accepted = await api.operate("POST", f"{parent_path}:fork", body)
    paths = [f"/sandboxes/{each}" for each in accepted["sandbox_ids"]]
    try:
        check_operation(accepted)
        for result in accepted["operation"]["result"]["results"]:
            if result["state"] != "running":
                raise OperationFailedError(f"a fork is {result['state']}: {result['error']}")
    except SpaceboxError:
        for path in paths:
            with suppress(SpaceboxError):
                await api.operate("DELETE", path)
        raise
    return [await api.call("GET", path) for path in paths]


def _plain(labels: object) -> object:
    """Anything but a mapping is left for the server to refuse."""
    return dict(labels) if isinstance(labels, Mapping) else labels
