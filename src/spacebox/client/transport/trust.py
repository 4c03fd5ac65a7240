"""Decides which TLS certificates the client accepts from a server."""

import functools
import os
import ssl
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from spacebox.client.transport import local
from spacebox.config.paths import Paths
from spacebox.model.errors import InvalidRequestError

CA_VARIABLE = "SPACE_CA_FILE"


@dataclass(frozen=True)
class Trust:
    """What to trust. With neither field set, that is the public certificate authorities."""

    # The local server's exact certificate, accepted whatever names it covers.
    pinned: str | None = None
    ca_file: str | None = None


def trust_for(url: httpx.URL) -> Trust | None:
    """Return what to trust for a URL, or None for plain HTTP."""
    if url.scheme != "https":
        return None
    if sys.platform == "linux":
        with suppress(OSError, RuntimeError):  # A client may have no home directory.
            server = local.find(Paths.from_environment(os.environ))
            if server and server.certificate:
                ours = (httpx.URL(each) for each in (server.url, server.named_url) if each)
                if any((each.host, each.port) == (url.host, url.port) for each in ours):
                    return Trust(pinned=server.certificate)
    return Trust(ca_file=os.environ.get(CA_VARIABLE, "").strip() or None)


@functools.cache
def context(trust: Trust) -> ssl.SSLContext:
    if not (trust.pinned or trust.ca_file):
        return httpx.create_ssl_context()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # The trusted certificate need not be a root.
    tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if trust.pinned:
        tls.check_hostname = False
        tls.load_verify_locations(cadata=trust.pinned)
        return tls
    try:
        tls.load_verify_locations(Path(str(trust.ca_file)).expanduser())
    except OSError as error:
        why = "it holds no certificate in PEM form"
        why = why if isinstance(error, ssl.SSLError) else str(error.strerror)
        raise InvalidRequestError(f"{CA_VARIABLE}: {trust.ca_file}: {why}") from None
    return tls
