"""A sandbox's ports."""

import builtins

from spacebox.client.results import PortInfo, from_json
from spacebox.client.transport.api import Api


class AsyncPorts:
    """An open port has a preview URL, which a browser can use. It reaches loopback servers too."""

    def __init__(self, api: Api, sandbox_path: str) -> None:
        self._api = api
        self._path = f"{sandbox_path}/ports"

    async def open(self, port: int, *, public: bool = False) -> PortInfo:
        """A private port's `preview_url` holds a pass that is good for an hour."""
        body = {"protocol": "http", "visibility": "public" if public else "private"}
        opened = await self._api.call("POST", f"{self._path}/{int(port)}/open", body=body)
        return from_json(PortInfo, opened["exposure"])

    async def close(self, port: int) -> None:
        """Cut its connections, and void its links."""
        await self._api.call("POST", f"{self._path}/{int(port)}/close")

    async def list(self) -> builtins.list[PortInfo]:
        """The open ones."""
        found = (await self._api.call("GET", self._path))["exposures"]
        return [from_json(PortInfo, each) for each in found if each["desired_state"] == "open"]
