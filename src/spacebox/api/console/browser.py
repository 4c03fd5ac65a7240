"""What the console asks of a browser's request, and the cookie that it keeps there."""

from starlette.datastructures import Headers
from starlette.responses import Response

from spacebox.api.console.sessions import SESSION_SECONDS
from spacebox.control.accounts.keys import hash_secret
from spacebox.model.errors import ForbiddenError

TOKEN_HEADER = "x-console-token"
_HOST_ONLY = "__Host-"


def session_token(headers: Headers) -> str:
    """No link, form or tag can send the header, and another origin's script needs CORS for it.

    SameSite is not enough, since a guest's preview may be of the same site.
    """
    site, origin = headers.get("sec-fetch-site"), headers.get("origin")
    if site:
        same_origin = site == "same-origin"
    else:  # Browsers name the site only over HTTPS and on localhost.
        same_origin = origin is None or origin.partition("://")[2] == headers.get("host")
    if not same_origin or TOKEN_HEADER not in headers:
        raise ForbiddenError("only the console's own page may ask this; programs use /v1")
    return headers[TOKEN_HEADER]


def cookies(headers: Headers, token: str) -> list[str]:
    names = _cookie_name(token), _HOST_ONLY + _cookie_name(token)
    pairs = (each.strip().partition("=") for each in ";".join(headers.getlist("cookie")).split(";"))
    return [value for name, _, value in pairs if name in names]


def set_cookie(response: Response, headers: Headers, token: str, value: str | None) -> None:
    """None removes it. TLS may end at a proxy, so only the page's origin tells of it."""
    secure = headers.get("origin", "").startswith("https://")
    response.set_cookie(
        _HOST_ONLY * secure + _cookie_name(token),
        value or "",
        max_age=SESSION_SECONDS if value else 0,
        path="/" if secure else "/console/api",
        secure=secure,
        httponly=True,
        samesite="strict",
    )


def _cookie_name(token: str) -> str:
    """Each session's own, so that servers on two ports of one host don't sign each other out."""
    return f"spacebox_console_{hash_secret(token)[:12]}"
