"""E2B's control API, its envd and its code interpreter, as an ASGI application."""

from fastapi import FastAPI
from starlette.types import ASGIApp

from spacebox.api.common.errors import RERAISE_HANDLERS
from spacebox.api.common.json_limits import JsonLimits
from spacebox.api.e2b import secrets
from spacebox.api.e2b.envd import code, filesystem, processes, transfers, watches
from spacebox.api.e2b.errors import GUEST_ROOTS
from spacebox.api.e2b.middleware import E2bMiddleware
from spacebox.api.e2b.sandboxes import lifecycle, snapshots
from spacebox.api.e2b.templates import builds, templates
from spacebox.api.e2b.volumes import contents, volumes
from spacebox.control.services import Services

_ROOTS = {
    *("sandboxes", "snapshots", "secrets", "templates", "v2", "v3"),
    *("teams", "volumes", "volumecontent"),
}


def serves(path: str) -> bool:
    root = path[1:].partition("/")[0]
    return root in _ROOTS or root in GUEST_ROOTS


def create_app(services: Services) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers=RERAISE_HANDLERS)
    app.state.services = services
    for module in (
        *(processes, filesystem, transfers, watches, code),
        *(lifecycle, snapshots, secrets, builds, templates),
        *(volumes, contents),
    ):
        app.include_router(module.router)
    app.add_middleware(JsonLimits)
    app.add_middleware(E2bMiddleware, services=services)
    return app
