"""The console's files. They are read once, so no request names a path on the host."""

import hashlib
from pathlib import Path

from starlette.datastructures import Headers
from starlette.responses import Response

_ROOT = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_TYPES[".svg"] = "image/svg+xml"
# With Trusted Types on and no policy allowed, the browser refuses to parse any string as markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


class Assets:
    def __init__(self) -> None:
        self._files = {
            f"/{path.relative_to(_ROOT)}": (path.read_bytes(), _TYPES[path.suffix])
            for path in _ROOT.rglob("*")
            if path.suffix in _TYPES
        }
        self._files[""] = self._files["/"] = self._files.pop("/index.html")

    def response(self, path: str, headers: Headers) -> Response | None:
        if path not in self._files:
            return None
        content, media_type = self._files[path]
        reply_headers = _HEADERS | {"etag": f'"{hashlib.sha256(content).hexdigest()[:32]}"'}
        if headers.get("if-none-match") == reply_headers["etag"]:
            return Response(status_code=304, headers=reply_headers)
        return Response(content, headers=reply_headers, media_type=media_type)
