"""What E2B means by a template's id: a template with a tag or a build, or a snapshot."""

import re
import uuid
from contextlib import suppress

from spacebox.api.common.context import Call
from spacebox.model.errors import FailedPreconditionError, NotFoundError, UnavailableError
from spacebox.model.records import Snapshot
from spacebox.model.templates.builds import LATEST, TemplateReference
from spacebox.util.tasks import with_timeout

DEFAULT_TAG = "default"
# The SDKs give up on a request after a minute.
_BUILD_WAIT_SECONDS = 50
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def native_tag(tag: str) -> str:
    return LATEST if tag == DEFAULT_TAG else tag


def e2b_tag(tag: str) -> str:
    return DEFAULT_TAG if tag == LATEST else tag


def release_id(digest: str) -> str:
    """The SDKs want a UUID. This one serves as a tag too, as a build's own does."""
    return str(uuid.UUID(digest.removeprefix("sha256:")[:32]))


async def reference_for(call: Call, text: str) -> str:
    """Ours, for a release that exists."""
    wanted, owner = TemplateReference.parse(text), call.organization_id
    if await call.services.templates.is_built_in(owner, wanted.name):
        if native_tag(wanted.tag) != LATEST:
            message = f"{wanted.name} is built in, and has no tag but {DEFAULT_TAG}"
            raise NotFoundError(message, resource="template")
        return text if wanted.digest else wanted.name
    digest = wanted.digest
    if _UUID.fullmatch(wanted.tag):
        digest = f"sha256:{wanted.tag.replace('-', '')}"
        with suppress(NotFoundError):
            build = await call.services.builds.get(owner, wanted.name, f"build_{wanted.tag}")
            digest = build.digest or digest
    reference = f"{wanted.name}@{digest}" if digest else f"{wanted.name}:{native_tag(wanted.tag)}"
    try:
        await call.services.builds.release(owner, reference)
    except FailedPreconditionError as error:
        raise NotFoundError(error.message, resource="template") from None
    return reference


async def snapshot_for(call: Call, text: str) -> Snapshot | None:
    """Find a snapshot by its id, or the newest that has this name."""
    name = text.removesuffix(f":{DEFAULT_TAG}")
    for column in ("id", "label"):
        found = await call.services.snapshots.page(
            call.organization_id, None, None, 1, state="ready", **{column: name}
        )
        if found:
            return found[0]
    return None


async def ensure_built(call: Call, reference: str) -> None:
    templates, name = call.services.templates, TemplateReference.parse(reference).name
    if await templates.is_built_in(call.organization_id, name):
        try:
            await with_timeout(templates.ensure_built_in(name), _BUILD_WAIT_SECONDS)
        except TimeoutError:
            message = (
                f"the template {name} is being built for its first use, which takes some minutes; "
                f"try again, or wait for it with `spacebox setup --with {name}`"
            )
            raise UnavailableError(message) from None
