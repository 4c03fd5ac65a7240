"""The jailed program that talks to a registry. It has one login, and no way out but the gateway.

Each request is a JSON message on CONTROL_FD, with a socket. The reply on that socket is one line of
JSON, and then the body. The server checks all of it.
"""

import base64
import http.client
import json
import re
import shutil
import socket
import ssl
import threading
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urljoin, urlsplit

JOB = "/job.json"
CONTROL_FD = 3

_MAX_REDIRECTS = 10
_MAX_SMALL_BODY = 1024 * 1024
_REDIRECTS = (301, 302, 303, 307, 308)
_PARAMETER = re.compile(r'(\w+)=(?:"([^"]*)"|([^\s,]*))')


class _Registry:
    def __init__(self, job: dict[str, Any]) -> None:
        self._host: str = job["host"]
        self._repository: str = job["repository"]
        self._insecure: bool = job["insecure"]
        self._scheme = "https"
        login = base64.b64encode(":".join(job["login"] or ()).encode(errors="replace")).decode()
        self._basic = f"Basic {login}" if job["login"] else None
        self._authorization: str | None = None
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self._insecure:
            self._tls.check_hostname, self._tls.verify_mode = False, ssl.CERT_NONE
        else:
            self._tls.load_verify_locations(cadata=job["roots"])

    def answer(self, request: dict[str, str], reply: socket.socket) -> None:
        # If the body breaks off, the server sees that it is short.
        with reply, suppress(OSError, http.client.HTTPException), reply.makefile("wb") as output:
            try:
                response = self._request(request["method"], request["path"], request["accept"])
            except (OSError, ValueError, http.client.HTTPException) as error:
                head = {"problem": str(error), "untrusted": _is_untrusted(error)}
                output.write(json.dumps(head).encode() + b"\n")
                return
            with response:
                digest = response.getheader("docker-content-digest", "")[:200]
                output.write(json.dumps({"status": response.status, "digest": digest}).encode())
                output.write(b"\n")
                output.flush()
                if response.status == 200:
                    shutil.copyfileobj(response, output, 256 * 1024)

    def _request(self, method: str, path: str, accept: str) -> http.client.HTTPResponse:
        def send() -> http.client.HTTPResponse:
            url = f"{self._scheme}://{self._host}/v2/{self._repository}/{path}"
            return self._follow(method, url, {"accept": accept}, self._authorization)

        try:
            response = send()
        except (ssl.SSLError, ConnectionError):
            if not self._insecure:
                raise
            self._scheme = "http"
            response = send()
        if response.status != 401:
            return response
        # The first request gets the challenge. So does one whose token has expired.
        scheme, _, parameters = response.getheader("www-authenticate", "").partition(" ")
        if scheme.lower() == "bearer":
            found = {name.lower(): a or b for name, a, b in _PARAMETER.findall(parameters)}
            if (grant := self._ask_for_token(found)).status != 200:
                return grant
            self._authorization = f"Bearer {_token_in(grant)}"
        elif self._basic:
            self._authorization = self._basic
        else:
            return response
        return send()

    def _ask_for_token(self, challenge: dict[str, str]) -> http.client.HTTPResponse:
        realm = challenge.get("realm", "")
        if not (realm.startswith("https://") or self._insecure):
            raise ValueError("its token service is not served over HTTPS")
        query = {"scope": f"repository:{self._repository}:pull"}
        query |= {"service": challenge["service"]} if "service" in challenge else {}
        url = f"{realm}{'&' if '?' in realm else '?'}{urlencode(query)}"
        return self._follow("GET", url, {}, self._basic)

    def _follow(
        self, method: str, url: str, headers: dict[str, str], authorization: str | None
    ) -> http.client.HTTPResponse:
        """Follow redirects. Other origins get no `authorization`, and can't ask for a login."""
        origin = urlsplit(url)[:2]
        for _ in range(_MAX_REDIRECTS):
            parts, sent = urlsplit(url), headers | {"user-agent": "spacebox", "connection": "close"}
            if parts.scheme != "https" and not self._insecure:
                raise ValueError("it redirected to plain HTTP")
            if authorization and parts[:2] == origin:
                sent["authorization"] = authorization
            connection = (
                http.client.HTTPSConnection(parts.netloc, context=self._tls)
                if parts.scheme == "https"
                else http.client.HTTPConnection(parts.netloc)
            )
            connection.request(method, parts._replace(scheme="", netloc="").geturl(), headers=sent)
            response = connection.getresponse()
            if parts[:2] != origin:
                del response.headers["www-authenticate"]
            if response.status not in _REDIRECTS:
                return response
            with closing(connection), response:
                url = urljoin(url, response.getheader("location", ""))
        raise ValueError(f"it redirected more than {_MAX_REDIRECTS} times")


def _token_in(grant: http.client.HTTPResponse) -> str:
    with grant:
        match json.loads(grant.read(_MAX_SMALL_BODY)):
            case {"token": str(token)} | {"access_token": str(token)}:
                return token
    raise ValueError("its token service sent no token")


def _is_untrusted(error: Exception) -> bool:
    """Whether its certificate is not trusted, or it speaks plain HTTP."""
    return isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError)


def main() -> None:
    registry = _Registry(json.loads(Path(JOB).read_bytes()))
    control = socket.socket(fileno=CONTROL_FD)
    while (message := socket.recv_fds(control, 4096, 1))[0]:
        arguments = json.loads(message[0]), socket.socket(fileno=message[1][0])
        threading.Thread(target=registry.answer, args=arguments, daemon=True).start()
