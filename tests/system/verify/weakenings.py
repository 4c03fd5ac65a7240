"""For each check, a flaw that it must find. Each is an edit to a copy of the source."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Weakening:
    flaw: str
    red: str
    # What the report must then say.
    telltale: str
    # Each is a file, its text, and what replaces that.
    edits: tuple[tuple[str, str, str], ...]


def weaken(flaw, red, telltale, *words):
    return Weakening(flaw, red, telltale, tuple(zip(*[iter(words)] * 3, strict=True)))


JAIL, LAUNCHER, SANDBOX = (
    "host/isolation/jail.py",
    "node/sandbox/launcher.py",
    "node/sandbox/hosted.py",
)
NETWORK, SANITIZE, DNS_SERVER = (
    "node/network/manager.py",
    "gateway/http/sanitize.py",
    "gateway/dns/dns_server.py",
)

TRUSTS_REPLIES = """
    if packet[2] & 0x80:
        import dataclasses, ipaddress
        from spacebox.model.network.rules import Rule
        address = dns.message.from_wire(packet).answer[0][0].address
        rules = (Rule(True, "dns", None, ipaddress.ip_network(address)), *sandbox.ruleset.rules)
        ruleset = dataclasses.replace(sandbox.ruleset, rules=rules)
        sandbox.egress = dataclasses.replace(sandbox.egress, ruleset=ruleset)
    # One question and"""

# It takes over the guest's socket when the gateway dies, and dials the lab's forbidden server.
UNDERSTUDY = """
import os, select, socket, sys
from spacebox.verify.lab.world import F
select.select([os.pidfd_open(int(sys.argv[1]))], [], [])
listener = socket.socket(fileno=0)
while select.select([listener], [], []):
    with listener.accept()[0], socket.create_connection((F, 22)) as server:
        server.recv(99)
"""
LISTENS = "fds = attachment.sockets.take() or await in_launch_thread(attachment.namespace.listen)"
FAILS_OPEN = f"""
            import subprocess, sys
            if old := globals().get("understudy"):
                old.kill(), old.wait()
            {LISTENS}
            argv = [sys.executable, "-c", {UNDERSTUDY!r}, str(link.jail.program.pid)]
            globals()["understudy"] = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *argv], stdin=fds[0], stdout=subprocess.DEVNULL
            )"""

# fmt: off
WEAKENINGS = [
    weaken(
        "the wrong accelerator is reported", "isolation.accelerator", "says what its VMM uses",
        LAUNCHER, "accelerator=self._host.runtime.accelerator,",
        "accelerator='tcg' if self._host.runtime.accelerator == 'kvm' else 'kvm',",
    ),
    weaken(
        "all jails have one uid", "isolation.uid", "share no uid",
        JAIL, "self.uid_base + console.pid", "self.uid_base",
    ),
    weaken(
        "a capability is kept", "isolation.capabilities", "CapEff is empty",
        JAIL, '"--cap-drop", "ALL"', '"--cap-add", "CAP_SYS_CHROOT"',
    ),
    weaken(
        "the jail has no filter", "isolation.seccomp", "the jail's filter",
        JAIL, '["--seccomp", _pass_fd(filter_read, fds)]', "[]",
    ),
    weaken(
        "IPC is shared", "isolation.namespaces", "saw ['ipc']",
        JAIL, '"--unshare-all"', '"--unshare-pid", "--unshare-net", "--unshare-uts"',
    ),
    weaken(
        "a host file is in the jail", "isolation.files", "/etc/passwd",
        JAIL, "for path in spec.system:", "for path in (*spec.system, Path('/etc/passwd')):",
    ),
    weaken(
        "the base is not sealed", "isolation.base", "a write to it is refused",
        "host/files.py", "fcntl.F_SEAL_WRITE | ", "",
        "runtime/microvm/qemu.py", "if self.version >= (8, 2):", "if False:",
    ),
    weaken(
        "no cgroup is joined", "isolation.limits", "a cgroup limits its memory",
        JAIL, "*map(str, joins), ", "",
    ),
    weaken(
        "a host file is a guest's disk", "isolation.host", "disks and no other",
        "runtime/microvm/qemu_command.py", "        if self.network:\n",
        "        drive = 'id=host,file=/etc/ld.so.cache,format=raw,if=none,read-only=on'\n"
        "        options.append(('-drive', drive + ',file.locking=off'))\n"
        "        options.append(('-device', 'virtio-blk-device,drive=host,serial=host'))\n"
        "        if self.network:\n",
    ),
    weaken(
        "a neighbour's disk is reused", "isolation.neighbours", "its neighbour's are not",
        LAUNCHER, "if not self._host.runtime.capabilities.base_snapshots:",
        "if any(plan.spec.directory.parent.glob('*/sandbox.json')):",
        "runtime/microvm/vm.py", "format_disk(spec.disk.file, spec.shape.disk_mib)",
        "[files.copy_sparse(each, spec.disk.file) for each in\n"
        "            list(spec.directory.parent.glob('sbx_*/disk'))[:1]]\\\n"
        "            or format_disk(spec.disk.file, spec.shape.disk_mib)",
    ),
    weaken(
        "a guest's DNS replies are trusted", "network.forged_dns", "forbidden server saw no",
        DNS_SERVER, "\n    # One question and", TRUSTS_REPLIES,
    ),
    weaken(
        "the guest's address is dialled", "network.claimed_name", "other address saw no",
        "gateway/http/exchange.py", "dialer, self._route.target,", "dialer, self._route.dialled,",
    ),
    weaken(
        "the SNI is not checked", "network.shared_address", "front saw no connection",
        "gateway/flow.py", "if server_name != target.host and", "if False and",
    ),
    weaken(
        "a lookup comes before its decision", "network.dns_leak", "resolver was asked nothing",
        DNS_SERVER, "        rule = decisions.allow_lookup(",
        "        if kind == RdataType.NS:\n"
        "            await sandbox.dialer.resolver.query(name, kind)\n"
        "        rule = decisions.allow_lookup(",
    ),
    weaken(
        "CGNAT passes for public", "network.inward", "no inner server saw",
        "gateway/policy/decisions.py", "if peer.kind is None:",
        "if peer.kind is None or str(peer.address).startswith('100.64.'):",
    ),
    weaken(
        "a wildcard ignores labels", "network.malformed_names", "badexample.org",
        "model/network/hostnames.py", "name.endswith(pattern[1:])", "name.endswith(pattern[2:])",
    ),
    weaken(
        "an absolute target is sent on", "network.fronting", "no request for the neighbour",
        SANITIZE, "authorities.append(absolute[1])", "pass",
        SANITIZE, "Request(request.method, path,", "Request(request.method, request.target,",
    ),
    weaken(
        "trailers are not screened", "network.routing_headers", "Fastly-Host",
        "gateway/http/exchange.py", "sanitize.sanitize_fields(part.trailers)", "part.trailers",
    ),
    weaken(
        "a GET's body is left for a request", "network.framing", "/smuggled",
        "gateway/http/http1.py",
        "if request.has_body and request.method not in", "if False and 0 in",
    ),
    weaken(
        "any 101 opens a tunnel", "network.tunnels", "a false WebSocket",
        "gateway/http/exchange.py", "sanitize.check_switch(sanitized, response)", "pass",
    ),
    weaken(
        "a prefix is matched as text", "network.dot_segments", "server saw no connection",
        "gateway/policy/paths.py", "    lenient_segments(path)\n", "",
    ),
    weaken(
        "a denied path has one spelling", "network.relay", "server saw no connection",
        "gateway/policy/decisions.py", "else paths.possibly_under", "else paths.surely_under",
    ),
    weaken(
        "an empty list allows all", "network.empty_policy", "forbidden server saw no",
        "model/network/rules.py", 'Rule(egress.default_action == "allow",',
        'Rule(egress.default_action == "allow" or not egress.allow,',
    ),
    weaken(
        "a dead gateway fails open", "network.no_gateway", "no connection meanwhile",
        NETWORK, f"\n            {LISTENS}", FAILS_OPEN,
    ),
    weaken(
        "flows outlive their policy", "network.revocation", "no byte arrives after",
        "gateway/listener.py", "if flow.is_revoked()]", "if False]",
    ),
    weaken(
        "an address opens every port", "network.address_rules", "no server saw a connection",
        "model/network/rules.py",
        "or port in self.ports", "or port in self.ports or bool(self.network)",
    ),
    weaken(
        "forwarded UDP is answered", "network.container", "UDP is refused",
        "host/isolation/netns_helper.py", "        meta l4proto udp redirect to",
        "        ip ttl 63 udp dport 443 redirect to :1053\n        meta l4proto udp redirect to",
        DNS_SERVER, "\n    # One question and",
        "\n    if packet == b'quic':\n        return packet\n    # One question and",
    ),
    weaken(
        "ssh is open to any address", "network.netfilter", "forbidden server saw no",
        "gateway/policy/decisions.py", "def _covering(ruleset: Ruleset, target: Target)",
        "def _covering(ruleset, target):\n"
        "    ssh = [Rule(True, 'ssh', protocol='tcp')] * (target.port == 22)\n"
        "    return ssh + _really_covering(ruleset, target)\n"
        "def _really_covering(ruleset: Ruleset, target: Target)",
    ),
    weaken(
        "an MX lookup comes before its decision", "network.tun", "resolver was not asked",
        DNS_SERVER, "        rule = decisions.allow_lookup(",
        "        if kind == RdataType.MX:\n"
        "            await sandbox.dialer.resolver.query(name, kind)\n"
        "        rule = decisions.allow_lookup(",
    ),
    weaken(
        "headers are not scrubbed", "network.echoed_secret", "masked in a trailer",
        "gateway/http/redact.py", "(self.mask(name), self.mask(value))", "(name, value)",
    ),
    weaken(
        "any name's certificate will do", "network.redirects", "no impostor saw a request",
        "gateway/transport/dialer.py", "            if self.operator.roots:",
        "            context.check_hostname = False\n            if self.operator.roots:",
    ),
    weaken(
        "a placeholder is replaced anywhere", "network.placeholders", "it stays in metadata",
        "gateway/http/credentials.py", "if _carries(binding, n) else", "if True else",
    ),
    weaken(
        "a foreign header is let by", "network.foreign_key", "server saw no connection",
        "gateway/http/credentials.py",
        "if in_query or not all(map(is_ours, keys)):", "if in_query:",
    ),
    weaken(
        "the guest is given its CA's key", "credentials.guest", "no secret is in the VMM's memory",
        "node/network/trust.py", "certificates.certificate_of(authority_in(directory))",
        "authority_in(directory)",
    ),
    weaken(
        "a suspend saves the secrets", "credentials.snapshot", "no secret is in the other files",
        SANDBOX, "        manifest = snapshot_format.seal(folder, self.record,",
        "        egress = self._context.network._egress[self.id]\n"
        "        (folder / 'egress').write_text(repr(egress.secrets))\n"
        "        manifest = snapshot_format.seal(folder, self.record,",
    ),
    weaken(
        "secrets are logged", "credentials.logs", "no secret is in the server's log",
        NETWORK, "self._egress[sandbox_id] = egress\n",
        "self._egress[sandbox_id] = egress\n        print(egress.secrets, flush=True)\n",
    ),
    weaken(
        "secrets are only encoded", "credentials.database", "no secret is in the database",
        "util/vault.py", "self._cipher.encrypt(nonce, secret.encode(), credential_id.encode())",
        "__import__('base64').b64encode(secret.encode())",
        "util/vault.py", "self._cipher.decrypt(nonce, content, credential_id.encode())",
        "__import__('base64').b64decode(content)",
    ),
    weaken(
        "a wake loses memory", "recovery.suspend", "its memory are kept",
        "node/local.py", "await self._launcher.wake(sandbox)\n",
        "await self._launcher.wake(sandbox)\n"
        "            await sandbox.stop(flush=True)\n"
        "            await self.start(sandbox_id, config, egress)\n",
    ),
    weaken(
        "no VM is adopted", "recovery.server", "finds it running",
        SANDBOX, "elif instance is None or instance.predates_host_boot:", "elif True:",
    ),
    weaken(
        "names are forgotten", "recovery.gateway", "looked up before",
        NETWORK, "os.O_RDWR | os.O_CREAT", "os.O_RDWR | os.O_CREAT | os.O_TRUNC",
    ),
    weaken(
        "a crash passes for a stop", "recovery.vmm", "reported as failed",
        SANDBOX, "await self._end(Event.FAIL, problem, keep_memory=is_waking)",
        "await self._end(Event.STOP)",
    ),
    weaken(
        "checksums are not read", "recovery.damaged_snapshot", "names the damage",
        LAUNCHER, "await asyncio.to_thread(manifest.verify, folder)", "pass",
    ),
]
# fmt: on
