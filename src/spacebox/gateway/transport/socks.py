"""Dials through a sandbox's own SOCKS5 proxy (RFC 1928 and 1929), with no direct fallback."""

import asyncio
from collections.abc import Callable
from functools import partial

from spacebox.gateway.http import credentials
from spacebox.gateway.policy import decisions
from spacebox.gateway.policy.decisions import Target
from spacebox.gateway.policy.errors import DeniedError, EgressError, UpstreamError
from spacebox.gateway.records.usage_counters import UsageCounters
from spacebox.gateway.transport.dialer import Approve, Connection, Dialer
from spacebox.gateway.transport.streams import Stream
from spacebox.model.network.policy import SocksProxy
from spacebox.model.network.rules import EgressConfig

_TIMEOUT_SECONDS = 30
_VERSION, _LOGIN_VERSION = b"\5", b"\1"
_ANONYMOUS, _BY_PASSWORD = b"\0", b"\2"
_CONNECT = b"\5\1\0"
_IPV4, _NAME, _IPV6 = 1, 3, 4
_FIELD_BYTES = 255


class SocksDialer:
    def __init__(
        self, dialer: Dialer, egress: EgressConfig, proxy: SocksProxy, usage: UsageCounters
    ) -> None:
        self._usage = usage
        self._dialer = dialer
        self._egress = egress
        self._proxy = proxy
        self._at = Target(proxy.host, proxy.port)
        self.secure = dialer.secure

    async def dial(
        self, target: Target, approve: Approve, *, plain_http: bool = False
    ) -> Connection:
        """Dial the target. The SOCKS proxy itself is reached through any operator's proxy."""
        operator, login = self._dialer.operator, self._login()
        peers = await self._dialer.approve_all(target, approve)
        by_name = decisions.is_allowed_by_name(self._egress.ruleset, target)
        # The proxy might resolve a name differently, so send it only names that a rule allows.
        if peers[0] and (not by_name or target.host in operator.pins):
            target = Target(str(peers[0].address), target.port)
        try:
            connection = await self._dialer.dial(
                self._at, partial(decisions.check_proxy_peer, operator, self._at)
            )
        except EgressError as error:
            message = f"the sandbox's proxy can't be used: {error.message}"
            kind = DeniedError if isinstance(error, DeniedError) else UpstreamError
            # Use a separate reason, so that no allow rule for the destination is suggested.
            raise kind("proxy_unusable", message, "egress_proxy") from error
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                await _log_in(connection.stream, login, self._count_login)
                await _connect(connection.stream, target)
        except BaseException as error:
            connection.stream.tcp.abort()
            if isinstance(error, OSError):
                message = f"the sandbox's proxy {self._at} failed: {str(error) or 'no answer'}"
                raise UpstreamError("proxy_refused", message, "egress_proxy") from error
            raise
        return Connection(connection.stream, peers)

    def _count_login(self) -> None:
        self._usage.count((each, self._proxy.host) for each in self._proxy.reference_ids)

    def _login(self) -> bytes | None:
        ids = self._proxy.reference_ids
        if not ids:
            return None
        fields = [credentials.reveal(self._egress, each, "egress_proxy") for each in ids]
        if max(map(len, fields)) > _FIELD_BYTES:
            message = f"the proxy's username and password may each have {_FIELD_BYTES} bytes"
            raise DeniedError("credential_unavailable", message, "egress_proxy")
        username, password = fields[0], fields[1] if len(fields) > 1 else b""
        return _LOGIN_VERSION + _length_prefixed(username) + _length_prefixed(password)


async def _log_in(stream: Stream, login: bytes | None, count: Callable[[], None]) -> None:
    stream.write(_VERSION + _length_prefixed(_ANONYMOUS + _BY_PASSWORD if login else _ANONYMOUS))
    choice = await _read_exactly(stream, 2)
    if login and choice == _VERSION + _BY_PASSWORD:
        count()
        stream.write(login)
        if (await _read_exactly(stream, 2))[1]:
            raise ConnectionError("it refused the login")
    elif choice != _VERSION + _ANONYMOUS:
        speaks_socks = choice.startswith(_VERSION)
        raise ConnectionError("it wants another login" if speaks_socks else "it is not SOCKS5")


async def _connect(stream: Stream, target: Target) -> None:
    if address := target.address:
        where = bytes([_IPV4 if address.version == 4 else _IPV6]) + address.packed
    else:
        where = bytes([_NAME]) + _length_prefixed(target.host.encode())
    stream.write(_CONNECT + where + target.port.to_bytes(2))
    version, status, _, kind = await _read_exactly(stream, 4)
    if version != _VERSION[0] or status or kind not in (_IPV4, _NAME, _IPV6):
        raise ConnectionError(f"it gave reply {status} for {target}")
    size = (await _read_exactly(stream, 1))[0] if kind == _NAME else 4 if kind == _IPV4 else 16
    await _read_exactly(stream, size + 2)


def _length_prefixed(field: bytes) -> bytes:
    return bytes([len(field)]) + field


async def _read_exactly(stream: Stream, size: int) -> bytes:
    """Read exactly `size` bytes and leave the rest, since the server may speak first."""
    await stream.tcp.drain()
    data = b""
    while len(data) < size:
        if not (more := await stream.read()):
            raise ConnectionError("it hung up")
        data += more
    stream.unread(data[size:])
    return data[:size]
