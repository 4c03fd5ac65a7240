"""Fuzzes the parsers that we wrote. Usage: python -m tests.fuzz [SECONDS FOR EACH] [TARGET]"""

import asyncio
import ipaddress
import os
import posixpath
import re
import ssl
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import atheris

with atheris.instrument_imports(include=["spacebox", "dns.message", "dns.name"]):
    import dns.message
    import h11

    from spacebox.client.builds.dockerfile import translate
    from spacebox.client.builds.dockerfile.patterns import IgnoreRules
    from spacebox.client.builds.dockerfile.source import SourceFile
    from spacebox.gateway.dns import dns_server
    from spacebox.gateway.dns.synthetic_ips import SyntheticIps
    from spacebox.gateway.http import credentials, sanitize
    from spacebox.gateway.http.messages import Request
    from spacebox.gateway.http.redact import Redactor
    from spacebox.gateway.policy import paths
    from spacebox.gateway.policy.decisions import Target
    from spacebox.gateway.policy.errors import EgressError
    from spacebox.gateway.policy.operator import Operator
    from spacebox.gateway.records import journal
    from spacebox.gateway.sandbox_state import SandboxState
    from spacebox.gateway.transport import certificates
    from spacebox.gateway.transport.dialer import Dialer
    from spacebox.guest import wire
    from spacebox.model.errors import InvalidRequestError
    from spacebox.model.network import hostnames, shorthand
    from spacebox.model.network.policy import DENY_ALL, Destination, NetworkPolicy
    from spacebox.model.network.rules import EgressConfig, compile_policy, placeholder_for
    from spacebox.model.templates.builds import BaseConfig
    from spacebox.model.templates.recipe import Recipe
    from spacebox.util import shell_words

SECRET, REFERENCE = "the-secret-value", "0" * 8 + "-0000" * 3 + "-" + "0" * 12
RULE = {
    "rule_id": "r",
    "destination": {"exact_host": "a.test", "path_prefix": "/in"},
    "credential_placeholder_bindings": [{"env_name": "K", "credential_reference_id": REFERENCE}],
}
EGRESS = EgressConfig(
    compile_policy(NetworkPolicy(egress=DENY_ALL.egress, network_credential_rules=[RULE])),
    {REFERENCE: SECRET},
)
LOOP = asyncio.new_event_loop()
SCRATCH = [os.memfd_create("fuzz") for _ in range(3)]
# It has no resolver and denies everything, so nothing can be looked up.
DIALER = Dialer(Operator(1, ipaddress.IPv4Network("198.18.0.0/15"), 1, 64, 1))
SANDBOX = SandboxState(
    EGRESS, DIALER, None, SyntheticIps(SCRATCH[0]), journal.Journal(SCRATCH[1]), None
)


def authority(data):
    with suppress(ValueError):
        host, port = hostnames.split_authority(data.decode("latin-1"))
        assert re.fullmatch(r"[a-z0-9_.:-]+", host)
        assert hostnames.split_authority(hostnames.join_authority(host, port)) == (host, port)


def destination(data):
    with suppress(ValueError):
        Destination.model_validate(shorthand.destination(data.decode()))


def request(data):
    """What is forwarded is for the dialled host, and has the secret only within its scope."""
    method, target, *lines = [*data.split(b"\n"), b""]
    headers = [line.partition(b":")[::2] for line in lines if b":" in line]
    hosts = [value for name, value in headers if name == b"host"]
    with suppress(EgressError, h11.LocalProtocolError):
        sanitized = sanitize.sanitize_request(Request(method, target, hosts, headers, False))
        host = sanitize.authority_for(sanitized, Target("a.test", 443), secure=True)
        injected = credentials.inject(
            EGRESS, Target("a.test", 443), sanitized.request_line, sanitized.request, secure=True
        )
        sent = h11.Request(
            method=method,
            target=sanitized.request.target,
            headers=[(b"host", host), *injected.headers],
        )
        assert host in (b"a.test", b"a.test:443")
        assert sent.target[:1] in b"/*"
        if injected.rule_ids:
            assert f"{posixpath.normpath(unquote(sanitized.request_line.path))}/".startswith("/in/")


def path(data):
    text = "/in/" + data.decode("latin-1")
    with suppress(EgressError):
        assert paths.possibly_under("/in", text)
        assert f"{posixpath.normpath(unquote(unquote(text)).replace(chr(92), '/'))}/".startswith(
            "/in/"
        )


def redaction(data):
    redactor = Redactor((SECRET.encode(),), hold_back=True)
    pieces = data.split(b"|")
    passed = b"".join(map(redactor.feed, pieces)) + redactor.flush()
    assert len(passed) == len(b"".join(pieces))
    assert SECRET.encode() not in passed


def lookup(data):
    answer = LOOP.run_until_complete(dns_server.respond(SANDBOX, data, datagram=True))
    assert answer is None or len(answer) <= 1232


def client_hello(data):
    with suppress(EgressError):
        (reader := certificates.HelloReader()).feed(data)
        assert reader.server_name is None or reader.server_name == hostnames.canonical_host(
            reader.server_name
        )


def stored_files(data):
    os.ftruncate(SCRATCH[2], 0)
    os.pwrite(SCRATCH[2], data, 0)
    SyntheticIps(SCRATCH[2])
    journal.read_events(SCRATCH[2], 2**64 - 9, 1)


def word(data):
    text, variables = data.decode("latin-1"), {"A": "a/b.c", "E": ""}
    assert shell_words.expand(shell_words.quote(text), variables) == text
    with suppress(InvalidRequestError):
        assert len(shell_words.expand(text, variables)) <= shell_words.MAX_LENGTH


def dockerfile(data):
    """Whatever is not refused is a recipe that the server takes."""
    with tempfile.TemporaryDirectory() as directory, suppress(InvalidRequestError):
        (file := Path(directory, "Dockerfile")).write_bytes(data)
        translation = translate(
            file, file.parent, file.parent / "scratch", lambda _: BaseConfig("linux/amd64")
        )
        assert Recipe.model_validate(translation.recipe).blobs == set(translation.blobs)


def dockerignore(data):
    """No directory is passed over that holds something to copy."""
    with suppress(InvalidRequestError):
        rules, matches, passed_over = IgnoreRules.of_file(SourceFile("", data)), frozenset(), False
        for each in ("a", "a/b", "a/b/c.d"):
            matches = rules.matches(each, matches)
            assert rules.ignores(matches) or not passed_over
            passed_over |= rules.ignores_all_below(each, matches)


def frames(data):
    """What a guest sends is read the same however it is cut up, or else refused."""

    def read(pieces):
        decoder, found = wire.Decoder(padded=False), []
        with suppress(wire.WireError):
            for piece in pieces:
                decoder.feed(piece)
                for frame in iter(decoder.next_frame, None):
                    chunks = wire.unpack_chunks(frame.data)
                    assert b"".join(wire.pack_chunk(*each) for each in chunks) == frame.data
                    found.append(repr(frame))
        return found

    assert read([data]) == read(data[at : at + 3] for at in range(0, len(data), 3))


def _hello():
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(
            ssl.MemoryBIO(), outgoing, False, "a.test"
        ).do_handshake()
    return outgoing.read()


SEEDS = {
    frames: wire.encode(1, {"exit": None}, wire.pack_chunk(1, b"out")) + wire.encode(2, {}),
    authority: b"[2001:db8::1]:443",
    destination: b"GET,PUT https://*.a.test:1,2/x",
    request: b"GET\nhttps://a.test/in/%2e?q\nhost:a.test\nconnection:x\nx-key:"
    + placeholder_for("K").encode(),
    path: b"a/%252e./;x",
    redaction: b"the-secret|-value the-sec|ret-value",
    lookup: dns.message.make_query("a.test", "A", use_edns=0).to_wire(),
    client_hello: _hello(),
    stored_files: b"198.18.0.1 a.test\n",
    word: b"""'a'"$A"\\$${E:-${A##*/}}${A//?./x}${A%.*}${E:+x}""",
    dockerfile: b"ARG A=x\nFROM $A AS b\nENV B=$A \\\n C='d'\nRUN <<-E cat\n\tx\nE\nFROM b\n"
    b'COPY --from=0 a b\nADD --chmod=7 D* <<F /\n$B\nF\nHEALTHCHECK CMD x\nCMD ["a"]\n',
    dockerignore: b"*\n!a/*/[b-d].?\n**/x\n!/a/\\b/**\n",
}


def main(seconds="20", chosen=None):
    if chosen is None:  # libFuzzer ends its process, so each target gets its own.
        return any(
            subprocess.call([sys.executable, "-m", "tests.fuzz", seconds, f.__name__])
            for f in SEEDS
        )
    target = globals()[chosen]
    corpus = Path(tempfile.gettempdir(), f"spacebox-fuzz-{os.getuid()}", chosen)
    corpus.mkdir(parents=True, exist_ok=True)
    (corpus / "seed").write_bytes(SEEDS[target])
    sys.unraisablehook = lambda _: None
    print(f"fuzzing {chosen}; the corpus and any crash are in {corpus.parent}", flush=True)
    options = [
        f"-max_total_time={seconds}",
        "-verbosity=0",
        "-print_final_stats=1",
        f"-artifact_prefix={corpus}-",
    ]
    atheris.Setup([chosen, str(corpus), *options], target)
    return atheris.Fuzz()


sys.exit(main(*sys.argv[1:]))
