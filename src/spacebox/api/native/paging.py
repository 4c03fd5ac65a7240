"""Pages. A cursor names the last item seen and the collection that it belongs to."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Generic, TypeVar

from fastapi import Depends, Query, Request
from pydantic import BaseModel

from spacebox.model.errors import InvalidRequestError

T = TypeVar("T")

DEFAULT_LIMIT = 100
MAX_LIMIT = 1000
_CURSOR = re.compile(r"pc1_([A-Za-z0-9_-]{1,510})\.[0-9a-f]{16}")


class Page(BaseModel, Generic[T]):
    data: list[T]
    next_cursor: str | None


@dataclass(frozen=True)
class Window:
    collection: str
    after: str | None
    limit: int

    def page(self, items: Sequence[T], key: Callable[[T], str]) -> Page[T]:
        """`items` follow `after`, and hold one more than `limit` if there is more."""
        more = len(items) > self.limit
        cursor = _cursor(self.collection, key(items[self.limit - 1])) if more else None
        return Page(data=list(items[: self.limit]), next_cursor=cursor)

    def page_up_to(self, items: list[T], last: str | None) -> Page[T]:
        """Build a page for a search that reports how far it got. `last` is None at the end."""
        return Page(data=items, next_cursor=_cursor(self.collection, last) if last else None)

    def page_of_all(self, items: Sequence[T], key: Callable[[T], str]) -> Page[T]:
        """`items` are the whole collection, in rising order of `key`."""
        return self.page([item for item in items if key(item) > (self.after or "")], key)


def _cursor(collection: str, last: str) -> str:
    return f"pc1_{last}.{hashlib.sha256(f'{collection} {last}'.encode()).hexdigest()[:16]}"


async def window_of(
    request: Request, cursor: str | None = None, limit: Annotated[int, Query(ge=0)] = 0
) -> Window:
    collection = f"{request.state.organization_id} {request.scope['path']}"
    after = None
    if cursor:
        match = _CURSOR.fullmatch(cursor)
        if match is None or cursor != _cursor(collection, match[1]):
            raise InvalidRequestError("the cursor is not one of this collection's", field="cursor")
        after = match[1]
    return Window(collection, after, min(limit or DEFAULT_LIMIT, MAX_LIMIT))


Paging = Annotated[Window, Depends(window_of)]
