"""Storage in S3, or in anything that speaks its protocol."""

import re
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from obstore import exceptions
from obstore.store import S3Store

from spacebox.blobs.backend import RefusedError, TransientError
from spacebox.model.errors import HostError

_ENDPOINT = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
# obstore's settings, each from the first of its variables that is set.
_SETTINGS = {
    "endpoint": _ENDPOINT,
    "aws_endpoint_url_s3": _ENDPOINT,
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
    "endpoint_url_sts": ("AWS_ENDPOINT_URL_STS", "AWS_STS_ENDPOINT"),
    "metadata_endpoint": ("AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_METADATA_ENDPOINT"),
    **{
        name: (f"AWS_{name.upper()}",)
        for name in (
            *("access_key_id", "secret_access_key", "session_token"),
            *("web_identity_token_file", "role_arn", "role_session_name"),
            *("container_credentials_full_uri", "container_credentials_relative_uri"),
            *("container_authorization_token_file", "virtual_hosted_style_request"),
            *("server_side_encryption", "sse_kms_key_id"),
        )
    },
}


class Bucket:
    def __init__(self, bucket: str, prefix: str, environ: Mapping[str, str]) -> None:
        config: Any = {
            setting: value
            for setting, names in _SETTINGS.items()
            if (value := next(filter(None, map(environ.get, names)), None))
        }
        if not re.fullmatch(r"https?://[^\s/@]+(/\S*)?", config.get("endpoint", "https://aws")):
            raise HostError("S3's endpoint must be like https://HOST:PORT")
        client: Any = {"allow_http": config.get("endpoint", "").startswith("http://")}
        try:
            if bundle := environ.get("AWS_CA_BUNDLE"):
                client["root_certificate"] = Path(bundle).read_bytes()
            self._store = S3Store(
                bucket,
                prefix=prefix or None,
                config=config,
                client_options=client,
                retry_config={"max_retries": 0},  # Storage does it, under one deadline.
            )
        except (exceptions.BaseError, OSError, ValueError) as error:
            raise HostError(f"the AWS_* variables are wrong: {_explain(error)}") from None

    async def put(self, key: str, data: bytes) -> None:
        with _translated():
            await self._store.put_async(key, data, use_multipart=False)

    async def get(self, key: str, limit: int) -> bytes | None:
        with _translated():
            try:
                found = await self._store.get_async(key)
            except FileNotFoundError as error:
                if "NoSuchBucket" in str(error):
                    raise
                return None
            return bytes(await found.bytes_async()) if found.meta["size"] <= limit else b""

    async def delete(self, keys: list[str]) -> None:
        with _translated():
            await self._store.delete_async(keys)

    async def pages(self, folder: str) -> AsyncGenerator[dict[str, float], None]:
        with _translated():
            async for page in self._store.list(folder, chunk_size=1000):
                yield {each["path"]: each["last_modified"].timestamp() for each in page}


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (
        FileNotFoundError,
        exceptions.PermissionDeniedError,
        exceptions.UnauthenticatedError,
    ) as error:
        raise RefusedError(_explain(error)) from None
    except (exceptions.BaseError, OSError) as error:
        raise TransientError(_explain(error)) from None


def _explain(error: Exception) -> str:
    """Describe an error, leaving out a URL's query and most of a reply: both can hold a token."""
    text, _, debug = str(error).partition("\n\nDebug source:")
    said = [re.sub(r"\?\S+", "", text.partition("<")[0]).strip(" \n:")]
    said += re.findall(r"<(?:Code|Message)>([^<]*)<", text)
    said += re.findall(r'(?:message: "|InvalidCertificate\()([^")]*)', debug)[-1:]
    return " ".join(": ".join(said).split())[:600]
