"""Network policies: accepting one, and having the node enforce the one that is stored."""

import time
from collections.abc import Collection
from dataclasses import replace

import attrs
import structlog
from pydantic import ValidationError

from spacebox.config.settings import Settings
from spacebox.control.accounts.audit import policy_summary
from spacebox.model.errors import FailedPreconditionError, ForbiddenError, InvalidRequestError
from spacebox.model.network import addresses, hostnames
from spacebox.model.network.policy import Destination, HeaderRule, NetworkPolicy
from spacebox.model.network.rules import EgressConfig, compile_policy
from spacebox.model.node import Node
from spacebox.model.records import Credential, Sandbox
from spacebox.model.sandbox.lifecycle import State
from spacebox.store.database import Database, Transaction, now
from spacebox.store.queries import audit, credentials, sandboxes
from spacebox.util.vault import Vault

log = structlog.get_logger()


@attrs.frozen(kw_only=True)
class Policies:
    _database: Database
    _node: Node
    _settings: Settings
    _vault: Vault

    @property
    def guests_have_network(self) -> bool:
        return not self._node.info.network_obstacle

    def store(
        self, tx: Transaction, organization_id: str, sandbox_id: str, policy: NetworkPolicy
    ) -> None:
        put_policy(tx, organization_id, sandbox_id, self.validate(tx, organization_id, policy))

    def validate(
        self, tx: Transaction, organization_id: str, policy: NetworkPolicy
    ) -> NetworkPolicy:
        """Profiles are expanded now, so a later change to one never widens a running sandbox."""
        policy = self._expanded(policy)
        if policy.allows_anything and (obstacle := self._node.info.network_obstacle):
            message = f"guests on this host have no network, because {obstacle}"
            raise FailedPreconditionError(message, field="network_policy")
        self._check_addresses(policy)
        _check_credentials(tx, organization_id, policy)
        return policy

    def egress_for(
        self, tx: Transaction, organization_id: str, policy: NetworkPolicy
    ) -> EgressConfig:
        return _egress_config(
            self._vault, policy, credentials.sealed(tx, organization_id, policy.reference_ids)
        )

    async def egress_of(self, sandbox: Sandbox) -> EgressConfig:
        return await read_egress(self._database, self._settings, self._vault, sandbox)

    async def enforce(self, sandbox_id: str) -> None:
        """Send the stored policy and secrets to the sandbox's node."""
        sandbox = await self._database.read(sandboxes.get, sandbox_id)
        if sandbox and sandbox.state is not State.DELETING:
            await self._node.set_network(sandbox_id, await self.egress_of(sandbox))

    def _check_addresses(self, policy: NetworkPolicy) -> None:
        """Refuse a forbidden address early. The gateway checks again, and checks names too."""
        hosts = [("egress.name_servers", each) for each in policy.egress.name_servers or ()]
        hosts += [("egress_proxy", policy.egress_proxy.host)] if policy.egress_proxy else []
        for place, host in hosts:
            self.check_reachable(host, f"network_policy.{place}")

    def check_reachable(self, host: str, place: str) -> None:
        address = hostnames.as_address(host)
        if address is None or any(address in each for each in self._settings.egress_allow_ranges):
            return
        if kind := addresses.refused_kind(address):
            message = (
                f"{place}: {host} is a refused address ({kind}); the operator would have to list "
                "its range in SPACEBOX_EGRESS_ALLOW_RANGES"
            )
            raise InvalidRequestError(message, field=place)

    def _expanded(self, policy: NetworkPolicy) -> NetworkPolicy:
        profiles = self._settings.egress_profiles

        def expand(place: str, destinations: list[Destination]) -> list[Destination]:
            for index, each in enumerate(destinations):
                if each.profile and each.profile not in profiles:
                    known = ", ".join(sorted(profiles)) or "none; see the setting egress_profiles"
                    message = f"there is no profile {each.profile}; this server has {known}"
                    raise InvalidRequestError(
                        message, field=f"network_policy.{place}[{index}].profile"
                    )
            return [d for each in destinations for d in profiles.get(each.profile or "", [each])]

        egress = vars(policy.egress) | {
            "allow": expand("egress.allow", policy.egress.allow),
            "deny": expand("egress.deny", policy.egress.deny),
        }
        exempt = expand("tls_interception_exemptions", policy.tls_interception_exemptions)
        try:
            parts = vars(policy) | {"egress": egress, "tls_interception_exemptions": exempt}
            return NetworkPolicy.model_validate(parts)
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Value error, ")
            message = f"network_policy, with its profiles expanded: {problem}"
            raise InvalidRequestError(message, field="network_policy") from None


async def read_egress(
    database: Database, settings: Settings, vault: Vault, sandbox: Sandbox
) -> EgressConfig:
    """Read the sandbox's policy and secrets.

    `as_of` is from before the read, so a config that lacks a change is older than any config that
    is read after the change.
    """

    def read(tx: Transaction) -> EgressConfig:
        # Replicas must share a clock. A single server uses one that never steps back.
        as_of = now(tx) if settings.role == "api" else started
        policy = sandboxes.get_policy(tx, sandbox.id)
        stored = credentials.used_by(tx, sandbox.id) if policy.reference_ids else {}
        return replace(
            _egress_config(vault, policy, stored),
            as_of=as_of,
            organization_id=sandbox.organization_id,
            user_id=sandbox.id,
        )

    started = time.monotonic()
    return await database.read(read)


def _egress_config(vault: Vault, policy: NetworkPolicy, stored: dict[str, bytes]) -> EgressConfig:
    secrets = {}
    for credential_id, sealed in stored.items():
        if (secret := vault.open(sealed, credential_id)) is None:
            log.error("the secret key does not open a credential", credential=credential_id)
        else:
            secrets[credential_id] = secret
    return EgressConfig(compile_policy(policy), secrets)


def put_policy(
    tx: Transaction, organization_id: str, sandbox_id: str, vetted: NetworkPolicy
) -> None:
    audit.record(tx, organization_id, "policy.set", sandbox_id=sandbox_id, **policy_summary(vetted))
    sandboxes.set_policy(tx, sandbox_id, vetted)


def require_unchanged(tx: Transaction, sandbox_id: str, digests: Collection[str]) -> None:
    if sandboxes.get_policy(tx, sandbox_id).digest not in digests:
        raise FailedPreconditionError(
            "the network policy has changed since it was read; read it again, and retry",
            field="If-Match",
            reason="policy_changed",
        )


def without_lost_credentials(
    tx: Transaction, organization_id: str, policy: NetworkPolicy
) -> NetworkPolicy:
    """Drop deleted secrets from an old policy.

    A proxy, or a rule that guards a host, stays, so that the policy is refused.
    """

    def exist(reference_ids: list[str]) -> bool:
        return all(credentials.get(tx, organization_id, each) for each in reference_ids)

    kept = [
        rule
        for rule in policy.network_credential_rules
        if rule.require_credential or exist(rule.reference_ids)
    ]
    # Emptied, not dropped: a wider rule's secrets must not start going to its host.
    header_rules = [
        rule if exist(rule.reference_ids) else HeaderRule(host=rule.host)
        for rule in policy.header_rules
    ]
    return policy.model_copy(
        update={"network_credential_rules": kept, "header_rules": header_rules}
    )


def _check_credentials(tx: Transaction, organization_id: str, policy: NetworkPolicy) -> None:
    def check(place: str, credential_id: str, host: str | None) -> Credential:
        """`host` is whom it goes to over verified TLS, if anyone."""
        if (credential := credentials.get(tx, organization_id, credential_id)) is None:
            raise InvalidRequestError(f"{place}: there is no such credential", field=place)
        hosts = credential.hosts
        if hosts and not (host and any(hostnames.matches(each, host) for each in hosts)):
            message = f"{place}: its credential may be sent only to {', '.join(hosts)}"
            raise ForbiddenError(message, field=place)
        return credential

    for index, rule in enumerate(policy.network_credential_rules):
        place = f"network_policy.network_credential_rules[{index}]"
        for credential_id in rule.reference_ids:
            check(place, credential_id, rule.destination.exact_host)
    for index, header_rule in enumerate(policy.header_rules):
        place = f"network_policy.header_rules[{index}]"
        for part in header_rule.parts:
            credential = check(place, part.credential_reference_id, header_rule.host)
            if not part.masked and (credential.hosts or not credential.ephemeral):
                message = f"{place}: only an ephemeral credential with no hosts may go unmasked"
                raise ForbiddenError(message, field=place)
    for credential_id in policy.egress_proxy.reference_ids if policy.egress_proxy else ():
        check("network_policy.egress_proxy", credential_id, None)
