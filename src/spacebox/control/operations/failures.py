"""What a user is told when an operation or a build fails."""

import errno

import structlog

from spacebox.model.errors import CapacityError, OperationFailedError, SpaceboxError
from spacebox.util.redaction import loggable

log = structlog.get_logger()


def explain(error: Exception, job_id: str) -> SpaceboxError:
    if isinstance(error, SpaceboxError):
        log.warning("operation failed", operation_id=job_id, why=loggable(error))
        if error.code == "internal":
            return OperationFailedError(error.message, **error.details)
        return error
    cause = error.strerror if isinstance(error, OSError) else None
    log.error("operation failed", operation_id=job_id, why=cause, exc_info=None if cause else error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        message = "the host's disk has no room left; free some space, and try again"
        return CapacityError(message, resource="disk")
    return OperationFailedError(f"the host failed: {cause or 'its log says why'}")
