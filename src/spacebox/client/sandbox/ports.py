"""Opens a sandbox's ports to browsers."""

import builtins

from spacebox.client.results import PortInfo, from_json
from spacebox.client.transport.api import Api


class AsyncPorts:
    """A sandbox's ports. An open port has a preview URL, even if it listens only on loopback."""

    def __init__(self, api: Api, sandbox_path: str) -> None:
        self._api = api
        self._path = f"{sandbox_path}/ports"

    async def open(self, port: int, *, public: bool = False) -> PortInfo:
        """Open a port. Unless it is `public`, its `preview_url` holds a token valid for an hour."""
        body = {"protocol": "http", "visibility": "public" if public else "private"}
        opened = await self._api.call("POST", f"{self._path}/{int(port)}/open", body=body)
        return from_json(PortInfo, opened["exposure"])

    async def close(self, port: int) -> None:
        """Close a port, which ends its connections and invalidates its preview URLs."""
        await self._api.call("POST", f"{self._path}/{int(port)}/close")

    async def list(self) -> builtins.list[PortInfo]:
        """List the open ports."""
        found = (await self._api.call("GET", self._path))["exposures"]
        return [from_json(PortInfo, each) for each in found if each["desired_state"] == "open"]
