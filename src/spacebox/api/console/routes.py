"""The native routes that a session opens. None gives a key or a guest's raw bytes."""

import re

_SANDBOX = r"/v1/sandboxes/[\w-]+"
_OFFERED = re.compile(
    "|".join(
        [
            r"GET /v1/(organization|sandboxes|operations/[\w-]+|volumes|templates(/[^/]+)?)",
            rf"(GET|PATCH|DELETE) {_SANDBOX}",
            rf"POST {_SANDBOX}:(pause|suspend|wake|stop|start|checkpoint|rollback)",
            rf"GET {_SANDBOX}/(stats|sessions|snapshots|network-policy|egress-(events|summary))",
            rf"GET {_SANDBOX}/processes/[\w-]+/tail",
            rf"POST {_SANDBOX}/(commands|processes/[\w-]+:kill)",
            r"DELETE /v1/snapshots/[\w-]+",
            r"GET /admin/api/v1/(nodes|warm-pools|templates/[^/]+/builds(/[\w-]+/logs)?)",
        ]
    )
)


def is_offered(method: str, path: str) -> bool:
    return _OFFERED.fullmatch(f"{method} {path}") is not None
