"""Why a pull failed and what would fix it, from the registry's reply and the gateway's record."""

import re
from collections.abc import Sequence

from spacebox.model.errors import ForbiddenError, NotFoundError, SpaceboxError, UnavailableError
from spacebox.model.network import hostnames
from spacebox.model.network.traffic import EgressEvent
from spacebox.model.templates.references import ImageReference


def stalled(reference: ImageReference, seconds: float) -> UnavailableError:
    return UnavailableError(f"{reference.registry} gave no answer for {seconds:g} s")


def explain(
    reference: ImageReference,
    has_login: bool,
    status: int,
    problem: str,
    untrusted: bool,
    events: Sequence[EgressEvent],
) -> SpaceboxError:
    """`status` is 0 if there was no reply. Then `problem` says why, and may blame TLS."""
    registry = reference.registry
    if denial := next((e for e in events if e.verdict == "denied" and e.port), None):
        return ForbiddenError(f"{reference} can't be pulled: {_denied(denial)}")
    if status in (401, 403):
        fix = "check the login, and that it may read" if has_login else "give a login that may read"
        return ForbiddenError(
            f"{registry} refused {'the login' if has_login else 'a pull with no login'}; "
            f"{fix} {reference.repository}, and check that this repository exists"
        )
    if status == 404:
        return NotFoundError(
            f"there is no image {reference}; check its name and tag", field="image"
        )
    if status == 429:
        fix = "try later" if has_login else "log in to it, try later"
        return UnavailableError(
            f"{registry} limits pulls (429); {fix}, or have the operator set registry_mirrors"
        )
    if failed := [each.message for each in events if each.verdict == "failed"]:
        return UnavailableError(f"{reference} could not be pulled: {failed[-1]}")
    if untrusted:
        return ForbiddenError(
            f"{reference} is not served with a trusted certificate ({problem}); the operator would "
            f"have to add its CA to SSL_CERT_FILE, or list {registry} in insecure_registries"
        )
    why = f"{registry} answered {status}" if status else problem
    return UnavailableError(f"{reference} could not be pulled: {why}")


def _denied(denial: EgressEvent) -> str:
    if denial.reason not in ("refused_range", "unnamed_range"):
        return denial.message or "the gateway denied it"
    cause = (denial.message or "").partition(";")[0]  # The rest is advice for sandboxes.
    if re.search(r"\((metadata|link-local|multicast|unspecified)\)", cause):
        return f"{cause}, which private_registries can't open"
    where = hostnames.join_authority(denial.host, denial.port)
    return f"{cause}; the operator would have to list {where} in private_registries"
