"""Runs skopeo in a jail that has one login, none of the host's files, and only the gateway."""

import base64
import json
import os
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from spacebox.config.settings import Settings
from spacebox.gateway.records import journal
from spacebox.host import programs
from spacebox.host.isolation import oneshot_jail
from spacebox.host.isolation.cgroups import JailLimits
from spacebox.host.isolation.jail import LIBRARIES, Jailer, JailSpec
from spacebox.images.oci import manifests
from spacebox.model.errors import FailedPreconditionError, InvalidRequestError
from spacebox.model.network import hostnames
from spacebox.model.network.rules import EgressConfig, Rule, Ruleset
from spacebox.model.sandbox.spec import MIB
from spacebox.model.templates import references
from spacebox.model.templates.references import ImageReference
from spacebox.node.builds import pull_failures
from spacebox.node.network import traffic
from spacebox.node.network.manager import Network
from spacebox.runtime.jailed import JailNamespace
from spacebox.util.tasks import first_completed, uninterrupted

Login = tuple[str, str]
# Runs beside skopeo, and ends it by raising.
Watch = Callable[[], Coroutine[Any, Any, NoReturn]]

_LOGINS, _ROOTS, _DOWNLOAD = "/auth.json", "/roots.pem", "/download"
_ENVIRONMENT = {"HOME": "/", "SSL_CERT_FILE": _ROOTS, "GODEBUG": "netdns=go", "GOMAXPROCS": "2"}
_CALLS = ("fchmod", "renameat", "renameat2")


@dataclass(frozen=True)
class Skopeo:
    jailer: Jailer
    network: Network
    settings: Settings
    roots: str

    async def manifest(
        self, reference: ImageReference, digest: str | None, login: Login | None, work: Path
    ) -> bytes:
        """Fetch a manifest by its digest, or else by the reference's tag."""
        arguments = ["inspect", "--raw", f"--tls-verify={self._verifies(reference)}"]
        arguments.append(_source(reference, digest))
        most = manifests.MAX_DOCUMENT_BYTES
        with oneshot_jail.anonymous_file(work) as output:
            spec = self._spec(reference, login, work, arguments, most)
            await self._run(replace(spec, fds={1: output.fileno()}), reference, login)
            return os.pread(output.fileno(), most, 0)

    async def copy(
        self,
        reference: ImageReference,
        digest: str,
        login: Login | None,
        work: Path,
        download: Path,
        largest_file: int,
        watch: Watch,
    ) -> None:
        arguments = ["copy", "--quiet", "--remove-signatures", "--retry-times=2"]
        arguments.append(f"--src-tls-verify={self._verifies(reference)}")
        arguments += [_source(reference, digest), f"dir:{_DOWNLOAD}"]
        spec = self._spec(reference, login, work, arguments, largest_file)
        await self._run(replace(spec, writable={_DOWNLOAD: download}), reference, login, watch)

    def _verifies(self, reference: ImageReference) -> bool:
        return reference.registry not in self.settings.insecure_registries

    def _spec(
        self,
        reference: ImageReference,
        login: Login | None,
        work: Path,
        arguments: list[str],
        file_bytes: int,
    ) -> JailSpec:
        if (program := programs.find("skopeo")) is None:
            raise FailedPreconditionError("skopeo is not installed; run `spacebox setup`")
        if not self.network.has_gateway:
            raise FailedPreconditionError(
                "this host has no gateway, so it can't pull; `spacebox doctor` gives the fix"
            )
        command, *rest = arguments
        return JailSpec(
            *oneshot_jail.new_name_and_directory(work, "pull"),
            ["/skopeo", "--insecure-policy", command, f"--authfile={_LOGINS}", *rest],
            JailLimits(2, 1024 * MIB, 128, file_bytes),
            read_only={"/skopeo": Path(program)},
            contents={
                _LOGINS: _auth_file(reference, login),
                _ROOTS: self.roots.encode(),
                "/etc/resolv.conf": b"nameserver 127.0.0.1\noptions timeout:10\n",
            },
            system=LIBRARIES,
            network="gated",
            environment=_ENVIRONMENT,
            extra_syscalls=_CALLS,
        )

    @property
    def _egress(self) -> EgressConfig:
        private = tuple(map(hostnames.split_authority, self.settings.private_registries))
        anywhere = (Rule(True, "pull"),)
        return EgressConfig(
            Ruleset(anywhere, restricting=False, intercept=False, registries=private)
        )

    async def _run(
        self,
        spec: JailSpec,
        reference: ImageReference,
        login: Login | None,
        watch: Watch | None = None,
    ) -> None:
        held, holder = os.pipe()
        with open(held, "rb"), open(holder, "wb") as hold:
            async with oneshot_jail.running(self.jailer, replace(spec, block_fd=held)) as errand:
                try:
                    if errand.jail.program:  # Otherwise its outcome says why not.
                        await self.network.set_egress(spec.name, self._egress)
                        await self.network.attach(spec.directory, JailNamespace(errand.jail))
                    hold.close()
                    outcome = await first_completed(errand.result(), *([watch()] if watch else []))
                finally:
                    await uninterrupted(self.network.forget(spec.name))
                if outcome.status != 0:
                    events = await traffic.events(spec.directory, 0, journal.EVENTS, 0)
                    raise pull_failures.explain(reference, login, outcome, events)


def _source(reference: ImageReference, digest: str | None) -> str:
    """Parsed again, since nothing else may reach skopeo's command line."""
    exact = replace(reference, tag=None, digest=digest) if digest else reference
    return f"docker://{references.parse(str(exact))}"


def _auth_file(reference: ImageReference, login: Login | None) -> bytes:
    if login is None:
        return b'{"auths": {}}'
    if ":" in login[0]:
        raise InvalidRequestError("a registry's user name can't have a colon")
    secret = base64.b64encode(":".join(login).encode(errors="replace")).decode()
    return json.dumps({"auths": {reference.registry: {"auth": secret}}}).encode()
