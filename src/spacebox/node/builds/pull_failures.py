"""Why a pull failed and what would fix it, from skopeo's last words and the gateway's record."""

import re
from collections.abc import Sequence

from spacebox.host.isolation.oneshot_jail import JailResult
from spacebox.model.errors import (
    CapacityError,
    ForbiddenError,
    HostError,
    InvalidRequestError,
    NotFoundError,
    SpaceboxError,
    UnavailableError,
)
from spacebox.model.network import hostnames
from spacebox.model.network.traffic import EgressEvent
from spacebox.model.templates.references import ImageReference

_SHOWN_CHARACTERS = 400
_LAST_WORDS = re.compile(r'.*level=fatal msg="(.*)"')
_ADDRESS = re.compile(r"\w+://\S+")
_NOT_FOUND = re.compile(r"(manifest|name|blob) unknown|not found|(status|code):? 404\b", re.I)
_NO_ENTRY = re.compile(
    r"unauthorized|denied|forbidden|authentication required|username/password", re.I
)
_UNVERIFIED = re.compile(r"x509:|HTTP response to HTTPS client")


def oversent(reference: ImageReference) -> InvalidRequestError:
    return InvalidRequestError(f"{reference.registry} sent more than the image's manifest declares")


def explain(
    reference: ImageReference,
    login: tuple[str, str] | None,
    outcome: JailResult,
    events: Sequence[EgressEvent],
) -> SpaceboxError:
    if outcome.status is None:
        return HostError(f"skopeo's jail did not start: {outcome.output}")
    if denial := next((e for e in events if e.verdict == "denied" and e.port), None):
        return ForbiddenError(f"{reference} can't be pulled: {_denied(denial)}")
    said = match[1] if (match := _LAST_WORDS.match(outcome.output)) else outcome.output
    if login and login[1]:
        said = said.replace(login[1], "***")
    shown = said[-_SHOWN_CHARACTERS:]
    # The caller chose these words, and they must not pass for a cause.
    said = _ADDRESS.sub("", said).replace(f"{reference.registry}/{reference.repository}", "")
    said = said.replace(f"manifest {reference.tag} in", "")
    if "file too large" in said:
        return oversent(reference)
    if "no space left on device" in said:
        return CapacityError(f"the host's disk filled up while {reference} was being pulled")
    if "Digest did not match" in said or "does not match provided manifest digest" in said:
        return InvalidRequestError(f"a part of {reference} does not match its digest: {shown}")
    if _UNVERIFIED.search(said):
        return ForbiddenError(
            f"{reference} is not served with a trusted certificate ({shown}); the operator would "
            f"have to add its CA to SSL_CERT_FILE, or list {reference.registry} in "
            "insecure_registries"
        )
    if _NO_ENTRY.search(said):
        fix = "check the login, and that it may read" if login else "give a login that may read"
        return ForbiddenError(
            f"{reference.registry} refused {'the login' if login else 'a pull with no login'}; "
            f"{fix} {reference.repository}, and check that this repository exists"
        )
    if _NOT_FOUND.search(said):
        return NotFoundError(f"there is no image {reference}; check its name and tag")
    failures = [each.message for each in events if each.verdict == "failed"]
    if "no such host" in said or not failures:
        return UnavailableError(f"{reference} could not be pulled: {shown}")
    return UnavailableError(f"{reference} could not be pulled: {failures[-1]}")


def _denied(denial: EgressEvent) -> str:
    if denial.reason not in ("refused_range", "unnamed_range"):
        return denial.message or "the gateway denied it"
    cause = (denial.message or "").partition(";")[0]  # The rest is advice for sandboxes.
    if re.search(r"\((metadata|link-local|multicast|unspecified)\)", cause):
        return f"{cause}, which private_registries can't open"
    where = hostnames.join_authority(denial.host, denial.port)
    return f"{cause}; the operator would have to list {where} in private_registries"
