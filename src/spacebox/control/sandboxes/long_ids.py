"""A sandbox's long id, which E2B's API returns. Ports that are public by default need it.

Its suffix is derived from the secret key, so it is stored nowhere and differs for each sandbox.
"""

import base64

import attrs

from spacebox.control.accounts.signed_tokens import is_same
from spacebox.model.errors import NotFoundError
from spacebox.model.ids import LONG_ID
from spacebox.model.records import Sandbox
from spacebox.util.vault import Vault

# 16 characters. With them, `65535-ID` takes all 63 characters of a DNS label.
_SUFFIX_BYTES = 10


@attrs.frozen(kw_only=True)
class LongIds:
    _vault: Vault

    def of(self, sandbox: Sandbox) -> str:
        """The plain id, for a sandbox of the first release, whose URLs must not change."""
        return self._long(sandbox.id) if sandbox.has_long_id else sandbox.id

    def plain(self, text: str) -> str:
        """The plain id for a long one. Any other text stays as it is."""
        if (match := LONG_ID.fullmatch(text)) is None:
            return text
        if not is_same(text, self._long(sandbox_id := f"sbx_{match[1]}")):
            raise NotFoundError("there is no such sandbox", resource="sandbox")
        return sandbox_id

    def is_suffix(self, sandbox_id: str, offered: str) -> bool:
        return is_same(offered, self._long(sandbox_id).rpartition("-")[2])

    def _long(self, sandbox_id: str) -> str:
        secret = bytes.fromhex(self._vault.fingerprint(f"long id {sandbox_id}"))[:_SUFFIX_BYTES]
        return f"{sandbox_id.replace('_', '-')}-{base64.b32encode(secret).decode().lower()}"
