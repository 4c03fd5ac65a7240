"""Facts about the current request, for code that is many calls below its handler."""

from contextvars import ContextVar

from spacebox.model.audit import SERVER

# Who is acting. Authentication sets it, and a transaction copies it from the task that starts it.
ACTOR = ContextVar("actor", default=SERVER)
# False during a request that deletes nothing: the last of the spare disk space is kept for deletes.
MAY_USE_ALL_SPARE_SPACE: ContextVar[bool] = ContextVar("may_use_all_spare_space", default=True)
