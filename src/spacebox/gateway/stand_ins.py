"""The synthetic addresses that stand for names in one sandbox.

Clients keep an address past its TTL, so none is ever given to a second name. Each is appended to a
file before the guest hears of it, and so outlasts the gateway and the server.
"""

import os
from ipaddress import IPv4Network


class StandIns:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        content = os.pread(fd, os.fstat(fd).st_size, 0)
        whole_lines = content[: content.rfind(b"\n") + 1]
        self._size = len(whole_lines)
        rows = (line.partition(" ") for line in whole_lines.decode(errors="replace").splitlines())
        self._names = {address: name for address, _, name in rows if name}
        self._addresses = {name: address for address, name in self._names.items()}

    def name_at(self, address: str) -> str | None:
        return self._names.get(address)

    def address_for(self, name: str, pool: IPv4Network, most: int) -> str | None:
        """None if that would make more than `most`."""
        if name not in self._addresses and len(self._names) < most:
            candidates = (str(pool[n]) for n in range(len(self._names) + 1, pool.num_addresses))
            address = next(each for each in candidates if each not in self._names)
            line = f"{address} {name}\n".encode()
            if os.pwrite(self._fd, line, self._size) < len(line):
                raise OSError("the disk is full")
            self._size += len(line)
            self._names[address], self._addresses[name] = name, address
        return self._addresses.get(name)
