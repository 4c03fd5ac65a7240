"""What a user is told when an operation fails."""

import structlog

from spacebox.model.errors import OperationFailedError, SpaceboxError
from spacebox.model.records import Operation

log = structlog.get_logger()


def explain(error: Exception, operation: Operation) -> SpaceboxError:
    if isinstance(error, SpaceboxError):
        log.warning("operation failed", operation=operation.id, why=error.message)
        return error if error.code != "internal" else OperationFailedError(error.message)
    cause = error.strerror if isinstance(error, OSError) else None
    log.error(
        "operation failed", operation=operation.id, why=cause, exc_info=None if cause else error
    )
    return OperationFailedError(f"the host failed: {cause or 'its log says why'}")
