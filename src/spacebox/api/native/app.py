"""The native API as an ASGI application."""

from importlib.metadata import version
from typing import Any, NoReturn

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.routing import Route, WebSocketRoute

from spacebox.api.native import (
    builds,
    commands,
    credentials,
    data_plane,
    errors,
    files,
    meta,
    monitoring,
    network,
    operations,
    pools,
    ports,
    sandboxes,
    sessions,
    snapshots,
    templates,
    websocket,
)
from spacebox.api.native.edge import Edge
from spacebox.api.proxy.previews import Previews
from spacebox.control.services import Services


def create_app(services: Services) -> FastAPI:
    app = FastAPI(
        title="spacebox",
        version=version("spacebox"),
        openapi_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: _pass_on, RequestValidationError: _pass_on},
    )
    app.state.services = services
    app.state.unauthenticated_sockets = set()
    for module in (
        *(commands, snapshots, sandboxes, files, operations),
        *(templates, network, credentials, monitoring, pools),
        *(sessions, ports, builds),
    ):
        app.include_router(module.router, responses=_failure(errors.Error))
    app.include_router(data_plane.router, responses=_failure(errors.DataPlaneError))
    app.include_router(websocket.router)
    app.include_router(meta.router)
    proxy = ports.SessionProxy(services)
    for path in ports.PROXY_PATHS:
        app.router.routes += [Route(path, proxy), WebSocketRoute(path, proxy)]
    app.add_middleware(Edge, keys=services.keys)
    app.add_middleware(Previews, services=services)
    return app


def _failure(model: type) -> dict[int | str, dict[str, Any]]:
    return {"default": {"model": model, "description": "An error"}}


async def _pass_on(_: Request, error: Exception) -> NoReturn:
    """In place of FastAPI's own handlers: the edge gives every error the same envelope."""
    raise error
