"""Passes to a private preview: one in a link, which a browser exchanges for one in a cookie."""

import re
import time
from typing import Literal

import attrs

from spacebox.control.accounts.signed_tokens import Tokens, is_same
from spacebox.model.records import Exposure

PreviewTokenKind = Literal["link", "cookie"]
PREVIEW_TOKEN_SECONDS: dict[PreviewTokenKind, int] = {"link": 3600, "cookie": 24 * 3600}

_PASS = re.compile(r"([0-9]{1,12})\.([0-9a-f]+)")


@attrs.frozen(kw_only=True)
class PreviewTokens:
    _tokens: Tokens

    def issue(self, exposure: Exposure, kind: PreviewTokenKind, key_ids: list[str]) -> str:
        """Sign a token for one key. Only a link from the first release can stand for several."""
        expiry = int(time.time()) + PREVIEW_TOKEN_SECONDS[kind]
        subject = _subject(exposure, kind, expiry)
        if len(key_ids) == 1:
            return f"{expiry}.{self._tokens.sign(subject, key_ids[0])}"
        return f"{expiry}.{self._unnamed(subject)}"

    async def accept(
        self, organization_id: str, exposure: Exposure, kind: PreviewTokenKind, offered: list[str]
    ) -> list[str]:
        """The keys behind the first valid pass, which the request then depends on."""
        for match in filter(None, map(_PASS.fullmatch, dict.fromkeys(offered))):
            expiry, signature = int(match[1]), match[2]
            if expiry < time.time():
                continue
            if is_same(signature, self._unnamed(subject := _subject(exposure, kind, expiry))):
                issued = expiry - PREVIEW_TOKEN_SECONDS[kind]
                start = issued - (PREVIEW_TOKEN_SECONDS["link"] if kind == "cookie" else 0)
                key_ids = await self._tokens.accept_legacy(organization_id, start, issued + 1)
            else:
                key_ids = await self._tokens.accept(subject, signature)
            if key_ids:
                return key_ids
        return []

    def _unnamed(self, subject: str) -> str:
        return self._tokens.fingerprint(subject)[:40]


def _subject(exposure: Exposure, kind: PreviewTokenKind, expiry: int) -> str:
    return f"preview {kind} {exposure.nonce} {expiry}"
