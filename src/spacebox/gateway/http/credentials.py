"""Injects secrets into requests that will be sent over verified TLS. It does no I/O."""

import base64
import re
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes

from spacebox.gateway.http.messages import Request
from spacebox.gateway.policy import paths
from spacebox.gateway.policy.decisions import RequestLine, Target
from spacebox.gateway.policy.errors import DeniedError
from spacebox.model.network.policy import (
    CredentialRule,
    HeaderRule,
    PlaceholderBinding,
    suggests_credential,
)
from spacebox.model.network.rules import EgressConfig, placeholder_for
from spacebox.util.http1 import Headers, without

_KEY_HEADER = re.compile(rb"auth|api.?key|access.?key|subscription.?key|token|secret|cookie")
_KEY_PARAMETER = re.compile(rb"^key$|(api.?key|access.?token|auth)$")
_SCHEME = re.compile(rb"^(bearer|token|bot|key|api-?key) +", re.IGNORECASE)
# Some servers read the key from the user name and ignore the password, so allow only these names.
_PLAIN_USERS = (b"", b"git", b"token", b"x-access-token", b"x-token-auth", b"oauth2", b"__token__")
_BASIC = re.compile(rb"basic +([A-Za-z0-9+/]+=*)", re.IGNORECASE)


@dataclass(frozen=True)
class Injection:
    headers: Headers = field(repr=False)
    rule_ids: tuple[str, ...] = ()
    # Secrets to mask in the response. A server may echo one long after it was sent.
    secrets: tuple[bytes, ...] = field(default=(), repr=False)
    # The (credential id, host of its rule) of each credential in `headers`.
    uses: frozenset[tuple[str, str]] = frozenset()


def inject(
    egress: EgressConfig,
    target: Target,
    request_line: RequestLine,
    request: Request,
    *,
    secure: bool,
) -> Injection:
    for_host = [r for r in egress.ruleset.credentials if r.destination.exact_host == target.host]
    header_rule = egress.ruleset.header_rule_for(target.host)
    if not for_host and not header_rule:
        return Injection(request.headers)
    rules = [rule for rule in for_host if secure and _in_scope(rule, target, request_line)]
    if required := next((rule for rule in for_host if rule.require_credential), None):
        _refuse_foreign_keys(required, rules, request)
    headers, applied, uses = request.headers, [], set()
    if header_rule and secure and target.port == 443:
        applied.append(f"headers@{header_rule.host}"[:128])
        headers = _set_headers(egress, header_rule, applied[0], headers)
        uses |= {(each, header_rule.host) for each in header_rule.reference_ids}
    for rule in rules:
        headers, used = _apply(egress, rule, headers)
        if used:
            applied.append(rule.rule_id)
            uses |= {(each, target.host) for each in used}
    ids = {each for rule in for_host for each in rule.reference_ids}
    if header_rule:
        ids |= {part.credential_reference_id for part in header_rule.parts if part.masked}
    if not ids:
        return Injection(headers, tuple(applied), uses=frozenset(uses))
    # Ask for an uncompressed response, so that it can be searched for secrets.
    headers = without(
        headers, b"accept-encoding", b"sec-websocket-extensions", b"grpc-accept-encoding"
    )
    headers.append((b"Accept-Encoding", b"identity"))
    hidden = (
        egress.secrets[each].strip().encode() for each in sorted(ids) if each in egress.secrets
    )
    return Injection(headers, tuple(applied), tuple(hidden), frozenset(uses))


def reveal(egress: EgressConfig, reference_id: str, rule_id: str) -> bytes:
    if reference_id not in egress.secrets:
        message = f"a credential of the rule {rule_id} is deleted, or can't be read until rotated"
        raise DeniedError("credential_unavailable", message, rule_id)
    return egress.secrets[reference_id].encode()


def _set_headers(egress: EgressConfig, rule: HeaderRule, rule_id: str, headers: Headers) -> Headers:
    ours = {
        name.encode(): b"".join(reveal(egress, p.credential_reference_id, rule_id) for p in parts)
        for name, parts in rule.headers.items()
    }
    return [*without(headers, *ours), *((name, value.strip()) for name, value in ours.items())]


def _in_scope(rule: CredentialRule, target: Target, request_line: RequestLine) -> bool:
    prefix, methods = rule.destination.path_prefix, rule.supported_http_methods
    return (
        rule.destination.port == target.port
        and (not methods or request_line.method in methods)
        and (not prefix or paths.surely_under(prefix, request_line.path))
    )


def _apply(
    egress: EgressConfig, rule: CredentialRule, headers: Headers
) -> tuple[Headers, list[str]]:
    """Apply a rule. Returns the new headers, and the ids of the credentials it injected."""

    def secret(reference_id: str) -> bytes:
        return reveal(egress, reference_id, rule.rule_id)

    used = [bound.credential_reference_id for bound in rule.credential_header_bindings]
    for binding in rule.credential_placeholder_bindings:
        swap = placeholder_for(binding.env_name).encode(), secret(binding.credential_reference_id)
        swapped = [(n, _substitute(v, *swap) if _carries(binding, n) else v) for n, v in headers]
        if swapped != headers:
            used.append(binding.credential_reference_id)
        headers = swapped
    for bound in rule.credential_header_bindings:
        name = bound.header_name.encode()
        value = (bound.value_prefix or "").encode() + secret(bound.credential_reference_id)
        headers = [*without(headers, name), (name, value)]
    return headers, used


def _carries(binding: PlaceholderBinding, name: bytes) -> bool:
    if binding.header_names:
        return name.lower().decode("latin-1") in binding.header_names
    return suggests_credential(name.decode("latin-1"))


def _substitute(value: bytes, placeholder: bytes, secret: bytes) -> bytes:
    login = _basic_login(value)
    if login is None or placeholder not in login:
        return value.replace(placeholder, secret, 1)
    return b"Basic " + base64.b64encode(login.replace(placeholder, secret, 1))


def _basic_login(value: bytes) -> bytes | None:
    try:
        return base64.b64decode(match[1]) if (match := _BASIC.fullmatch(value)) else None
    except ValueError:
        return None


def _refuse_foreign_keys(
    required: CredentialRule, in_scope: list[CredentialRule], request: Request
) -> None:
    """Deny other keys, which would let the guest upload to its own account on an allowed host."""
    placeholders = {
        placeholder_for(binding.env_name).encode()
        for rule in in_scope
        for binding in rule.credential_placeholder_bindings
    }
    bound = {b.header_name.encode() for rule in in_scope for b in rule.credential_header_bindings}

    def is_ours(value: bytes) -> bool:
        if (login := _basic_login(value)) is not None:
            user, _, password = login.partition(b":")
            if password:
                return user in _PLAIN_USERS and password in placeholders
            return user in placeholders
        return _SCHEME.sub(b"", value) in placeholders

    keys = [v for n, v in request.headers if _KEY_HEADER.search(n.lower()) or n.lower() in bound]
    who = f"the rule {required.rule_id} requires the sandbox's own credential"
    query = re.split(rb"[?&;]", unquote_to_bytes(request.target.partition(b"?")[2]).lower())
    in_query = any(_KEY_PARAMETER.search(each.partition(b"=")[0]) for each in query)
    if in_query or not all(map(is_ours, keys)):
        raise DeniedError("foreign_key", f"{who}, and this request has another", required.rule_id)
    if not bound and not any(is_ours(value) for _, value in request.headers):
        message = f"{who}, and this request lacks it or is outside its scope"
        raise DeniedError("credential_required", message, required.rule_id)
