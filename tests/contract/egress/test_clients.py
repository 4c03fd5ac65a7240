"""What has broken behind other gateways, and must work behind this one."""

import base64
import hashlib
import io
import signal
import ssl
import struct
import threading
import zipfile
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509

from spacebox.gateway.transport.certificates import LINK_NAME
from spacebox.guest.net import trust_paths
from spacebox.model.network.rules import placeholder_for
from tests.support.home import act, eventually
from tests.support.lab.guest import Guest, Http2
from tests.support.lab.namespaces import V6, A
from tests.support.lab.servers import answering, chunk, response
from tests.support.lab.world import ALLOWED, FORBIDDEN

GATEWAY_CA = "spacebox gateway"


@pytest.mark.filterwarnings("ignore:Parsed a serial number")
@pytest.mark.slow
def test_each_program_is_pointed_at_the_public_roots_and_ours(lab, guest):
    env = dict(line.split("=", 1) for line in guest.sh("env").stdout.splitlines())
    names = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CARGO_HTTP_CAINFO", "GIT_SSL_CAINFO")
    assert {env[name] for name in names} == {trust_paths.BUNDLE}
    assert env["UV_NATIVE_TLS"] == "1"

    def certificates(path):
        return x509.load_pem_x509_certificates(guest.box.files.read_bytes(path))

    bundle, ours = certificates(trust_paths.BUNDLE), certificates(env["NODE_EXTRA_CA_CERTS"])
    assert len(bundle) > 100
    assert [each for each in bundle if GATEWAY_CA in each.subject.rfc4514_string()] == ours[:1]
    assert x509.load_pem_x509_certificate(lab.authority.file.read_bytes()) in set(bundle) & set(
        ours
    )
    store = guest.box.files.read_bytes(env["JAVA_TOOL_OPTIONS"].partition("=")[2])
    assert struct.unpack_from(">III", store) == (0xFEEDFEED, 2, len(bundle))
    assert ours[0].tbs_certificate_bytes in store
    salt = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"
    assert hashlib.sha1(salt + store[:-20]).digest() == store[-20:]


def test_curl_trusts_the_distributions_store_and_speaks_http2_on_both_legs(lab, guest):
    guest.allow(ALLOWED)
    fetch = f"env -i /usr/bin/curl -sS -w ' %{{http_version}}' https://{ALLOWED}"
    assert (
        guest.sh(f"{fetch}; {fetch} --cacert /etc/ssl/certs/{LINK_NAME}").check().stdout
        == "ok 2" * 2
    )
    assert [each.version for each in lab.a.requests] == ["HTTP/2"] * 2


def test_a_strict_verifier_accepts_the_certificates(guest):
    guest.allow(ALLOWED, A)
    assert {guest.connect(host, 443, sni=host).issuer for host in (ALLOWED, A)} == {GATEWAY_CA}


def test_the_version_is_told_from_the_bytes(lab, guest):
    guest.allow(ALLOWED)
    assert (
        guest.connect(ALLOWED, 443, sni=ALLOWED, alpn=["h2", "http/1.1"])
        .request("/", ALLOWED)
        .status
        == 200
    )
    cleartext = Http2(guest.connect(ALLOWED, 80))
    assert cleartext.reply(cleartext.open("/", ALLOWED)).body == b"ok"
    assert [each.version for each in lab.a.requests] == ["HTTP/1.1", "HTTP/2"]


@pytest.mark.slow
def test_pip_installs_from_an_index(lab, guest):
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("tiny.py", "WORD = 'installed'")
        archive.writestr(
            "tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n"
        )
        archive.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("tiny-1.dist-info/RECORD", "")
    link = f'<a href="https://{FORBIDDEN}/tiny-1-py3-none-any.whl">tiny</a>'
    lab.a.routes["/tiny/"] = answering(link.encode(), content_type="text/html")
    lab.f.routes["*"] = answering(wheel.getvalue())
    guest.allow(ALLOWED, FORBIDDEN)
    guest.sh(
        f"pip install -q --disable-pip-version-check -t /tmp/site -i https://{ALLOWED} tiny"
    ).check()
    assert guest.box.files.read_text("/tmp/site/tiny.py") == "WORD = 'installed'"


def test_paths_are_forwarded_byte_for_byte(lab, guest):
    guest.allow(f"{ALLOWED}/npm")
    path = "/npm/@scope%2fname/-/a%20b+c.tgz?x=%2F&y=[1]"
    assert guest.get(f"https://{ALLOWED}{path}", X_Mixed_Case="kept").status == 200
    assert (lab.a.requests[0].target, lab.a.requests[0].headers[1]) == (
        path,
        ("X-Mixed-Case", "kept"),
    )


def test_apt_gets_no_ipv6_and_may_pipeline(lab, guest):
    guest.allow(ALLOWED)
    assert guest.dig(ALLOWED, "AAAA").answer == []
    lab.a.routes["*"] = lambda request, connection: connection.sendall(
        response(request.target.encode())
    )
    requests = "".join(f"GET /{n} HTTP/1.1\r\nHost: {ALLOWED}\r\n\r\n" for n in range(5))
    connection = guest.connect(ALLOWED, 80).send(requests.encode())
    assert [connection.reply().body for _ in range(5)] == [b"/%d" % n for n in range(5)]
    guest.sh(
        f"/usr/lib/apt/apt-helper download-file http://{ALLOWED}/pool/a.deb /tmp/a.deb"
    ).check()
    assert guest.box.files.read_text("/tmp/a.deb") == "/pool/a.deb"


def test_the_ca_and_the_names_outlast_a_pause_and_a_stop(lab, lab_server, guest):
    box = lab_server.create(allow=[ALLOWED, FORBIDDEN])
    authority = box.files.read_bytes(trust_paths.ANCHOR)
    assert authority != guest.box.files.read_bytes(trust_paths.ANCHOR)
    valid_from = x509.load_pem_x509_certificate(authority).not_valid_before_utc
    assert valid_from < datetime.now(UTC) - timedelta(days=1)
    (synthetic_ip,) = Guest(box).resolve(ALLOWED)
    box.pause()
    with lab_server.http() as api:
        act(api, box, "stop")
    box.wake()
    again = Guest(box)
    assert box.files.read_bytes(trust_paths.ANCHOR) == authority
    assert again.resolve(FORBIDDEN) != [synthetic_ip]
    again.sh("date -s '2 hours ago'").check()
    assert again.connect(synthetic_ip, 443, sni=ALLOWED).request("/", ALLOWED).status == 200


def test_https_and_the_hostname_work_after_a_crash_just_after_create(lab, lab_server):
    box = lab_server.create(allow=[ALLOWED])
    # This commits the journal, and with it the new sizes of files whose data is not on disk yet.
    box.files.write("synced", "x")
    lab_server.jail(box.id).program.send(signal.SIGKILL)
    eventually(lambda: box.refresh().state == "failed")
    box.boot()
    assert box.run(["curl", "-sS", f"https://{ALLOWED}/"]).check().stdout == "ok"
    assert box.run("hostname -i").check().stdout == "127.0.0.1\n"
    for path in (trust_paths.ANCHOR, trust_paths.BUNDLE, "/etc/hosts"):
        assert b"\0" not in box.files.read_bytes(path)


def test_a_server_name_late_in_a_large_and_split_client_hello(lab, guest):
    def hello_for(name):
        context, outgoing = ssl.create_default_context(), ssl.MemoryBIO()
        with pytest.raises(ssl.SSLWantReadError):
            context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
        body = outgoing.read()[9:]
        at = 35 + body[34]
        at += 2 + int.from_bytes(body[at : at + 2]) + 2  # Past the ciphers and the compression.
        extensions = struct.pack(">HH", 0x7A7A, 3000) + bytes(3000) + body[at + 2 :]
        body = body[:at] + len(extensions).to_bytes(2) + extensions
        message = b"\1" + len(body).to_bytes(3) + body
        pieces = [message[start : start + 900] for start in range(0, len(message), 900)]
        return [b"\x16\3\1" + len(piece).to_bytes(2) + piece for piece in pieces]

    guest.allow(ALLOWED, tls_interception="off")
    for name, reached in ((FORBIDDEN, []), (ALLOWED, [443])):
        connection = guest.connect(ALLOWED, 443)
        for record in hello_for(name):
            connection.send(record[:3]).send(record[3:])
        assert connection.recv().startswith(b"\x16")
        assert lab.a.connections == reached


def test_grpc_streams_both_ways_and_has_trailers(lab, guest):
    guest.allow(ALLOWED, secrets={f"TOKEN@{ALLOWED}": "a-secret-of-some-length"})
    client = Http2(guest.connect(ALLOWED, 443, sni=ALLOWED, alpn=["h2"]))
    headers = ("content-type", "application/grpc"), ("te", "trailers")
    stream = client.open("/Chat", ALLOWED, "POST", *headers, end=False)
    for message in (b"\0\0\0\0\4ping", b"\0\0\0\0\4pong"):
        client.peer.send_data(stream, message)
        client.until(lambda message=message: client.replies[stream].body.endswith(message))
    client.peer.send_headers(stream, [("checksum", "1")], end_stream=True)
    assert client.reply(stream).trailers["grpc-status"] == "0"
    assert (lab.a.requests[0].header("te"), lab.a.requests[0].trailers) == (
        "trailers",
        [("checksum", "1")],
    )


def test_a_server_that_is_going_away_finishes_its_response(lab, guest):
    guest.allow(ALLOWED)
    client = Http2(guest.connect(ALLOWED, 443, sni=ALLOWED, alpn=["h2"]))
    assert [client.reply(client.open(path, ALLOWED)).body for path in ("/last", "/")] == [b"ok"] * 2
    assert lab.a.connections == [443, 443]


@pytest.mark.parametrize("port", [80, 443])
def test_a_websocket_is_relayed_with_its_headers_and_credential(lab, guest, port):
    def websocket(request, connection):
        key = request.header("sec-websocket-key").encode() + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        proof = base64.b64encode(hashlib.sha1(key).digest()).decode()
        headers = {
            "connection": "upgrade",
            "upgrade": "websocket",
            "sec_websocket_protocol": "chat",
        }
        connection.sendall(
            response(None, "101 Switching", sec_websocket_accept=proof, **headers) + b"\x81\2hi"
        )
        connection.sendall(connection.recv(100) + b"\x81\x0fthe-real-secret")
        return "close"

    lab.a.routes["/ws"] = websocket
    guest.allow(ALLOWED, secrets={f"TOKEN@{ALLOWED}": "the-real-secret"})
    connection = guest.connect(ALLOWED, port, sni=port == 443 and ALLOWED)
    handshake = {"connection": "Upgrade", "upgrade": "websocket", "sec_websocket_key": "a2V5"}
    head = connection.ask("/ws", ALLOWED, x_key=placeholder_for("TOKEN"), **handshake).until(
        b"\x81\2hi"
    )
    assert b"sec-websocket-protocol: chat" in head
    assert connection.send(b"\x81\4ping").until(b"*" * 15).startswith(b"\x81\4ping")
    assert bool(lab.a.saw("the-real-secret")) == (port == 443)


def test_server_sent_events_come_at_once_and_a_cut_is_seen(lab, guest):
    seen = threading.Event()

    def events(_, connection):
        connection.sendall(response(None, transfer_encoding="chunked") + chunk(b"data: one\n\n"))
        seen.wait(280)
        return "close"

    lab.a.routes["/"] = events
    guest.allow(ALLOWED, secrets={f"TOKEN@{ALLOWED}": "so-that-it-is-scrubbed"})
    connection = guest.connect(ALLOWED, 443, sni=ALLOWED)
    connection.ask("/", ALLOWED).until(b"data: one\n\n")
    seen.set()
    assert connection.drain() == [0, False]


def test_raw_tcp_by_name_whoever_speaks_first(lab, guest):
    start_tls = struct.pack(">II", 8, 80877103)  # PostgreSQL's, in the clear.
    guest.allow(f"{ALLOWED}:5432")
    with pytest.raises(ConnectionResetError):
        guest.connect(ALLOWED, 5432).send(start_tls).recv()
    assert (guest.box.network.events()[-1].reason, lab.a.connections) == ("not_http", [])
    guest.allow(f"tcp://{ALLOWED}:22,5432")
    assert guest.connect(ALLOWED, 22).recv() == b"SSH-2.0-lab\r\n"
    assert guest.connect(ALLOWED, 5432).send(start_tls).shut().until(b"bye") == start_tls + b"bye"


def test_large_and_parallel_downloads_arrive_whole(lab, guest):
    data = hashlib.shake_128(b"large").digest(2 * 2**20)
    lab.a.routes["*"], lab.a.context = answering(data), lab.http1_only
    guest.allow(ALLOWED)
    urls = f"'https://{ALLOWED}/[1-4]' 'http://{ALLOWED}/[5-6]'"
    script = f"cd $(mktemp -d); curl -sSZ --remote-name-all {urls}; md5sum *"
    assert guest.sh(script).check().stdout.split()[::2] == [hashlib.md5(data).hexdigest()] * 6


def test_a_slow_reader_holds_the_server_back(lab, guest):
    stalled = threading.Event()

    def endless(_, connection):
        connection.sendall(response(None))
        connection.settimeout(1)
        try:
            for _ in range(1024):
                connection.sendall(bytes(2**16))
        except TimeoutError:
            stalled.set()
        return "close"

    lab.a.routes["/"] = endless
    guest.allow(ALLOWED)
    guest.connect(ALLOWED, 80).ask("/", ALLOWED)
    assert stalled.wait(120)


def test_a_client_that_half_closes_is_answered_and_one_that_leaves_is_noticed(lab, guest):
    lab.a.routes["/long-poll"] = lambda _, connection: connection.recv(1) == b""
    guest.allow(ALLOWED)
    assert guest.connect(ALLOWED, 80).send(b"GET / HTTP/1.0\r\n\r\n").shut().reply().body == b"ok"
    guest.connect(ALLOWED, 443, sni=ALLOWED).ask("/long-poll", ALLOWED)
    eventually(lambda: lab.a.saw("/long-poll"))
    guest.call("close_all")
    eventually(lambda: not lab.a.open)


def test_an_upload_may_wait_for_permission(lab, guest):
    guest.allow(ALLOWED)
    connection = guest.connect(ALLOWED, 443, sni=ALLOWED)
    connection.ask("/", ALLOWED, "PUT", expect="100-continue", content_length=4).until(
        b"100 Continue"
    )
    assert connection.send(b"body").reply().status == 200
    assert connection.request("/", ALLOWED, "HEAD").headers["content-length"] == "2"
    assert lab.a.requests[0].body == b"body"


def test_a_redirect_to_a_denied_host_fails_at_once_and_names_it(lab, guest):
    lab.a.routes["/"] = answering(b"", "302 Found", location=f"https://{FORBIDDEN}/file")
    guest.allow(ALLOWED)
    said = guest.sh(f"curl -sSL --http1.1 https://{ALLOWED}").stdout
    assert said.startswith(f"spacebox: {FORBIDDEN}:443 is denied by egress.default_action")


def test_an_open_policy_gets_real_answers_and_untouched_tls(lab, guest):
    guest.allow(ALLOWED)
    assert guest.resolve(ALLOWED)[0].startswith("240.1.")  # The lab's egress_synthetic_range.
    guest.allow("*")
    answers = {
        kind: str(guest.dig(ALLOWED, kind).answer[0][0]) for kind in ("A", "AAAA", "TXT", "MX")
    }
    assert answers == {"A": A, "AAAA": "2600:1::99", "TXT": '"hello"', "MX": "5 mail.example.com."}
    assert guest.dig("missing.example.com").rcode().name == "NXDOMAIN"
    assert guest.connect(ALLOWED, 443, sni=ALLOWED).issuer == "lab"
    assert guest.connect(ALLOWED, 22).recv().startswith(b"SSH")


@pytest.mark.parametrize("rule", ["v6.example.com", "*"])
def test_a_server_with_ipv6_alone(lab, guest, rule):
    guest.allow(rule)
    assert lab.resolver.zone["v6.example.com"] == [V6]
    assert guest.get("https://v6.example.com").status == 200


def test_an_exempt_host_shows_its_own_certificate(guest):
    guest.allow(ALLOWED, FORBIDDEN, tls_interception_exemptions=[ALLOWED])
    issuers = [guest.connect(host, 443, sni=host).issuer for host in (ALLOWED, FORBIDDEN)]
    assert issuers == ["lab", GATEWAY_CA]


@pytest.mark.slow
def test_every_connection_goes_through_a_company_proxy(lab, make_lab_home):
    proxy = {"HTTPS_PROXY": "http://user:p%40ss@11.22.33.40:3128", "NO_PROXY": ".example.net"}
    guest = Guest(
        make_lab_home(proxy).start().create(allow=["*.example.com", FORBIDDEN, f"{A}:22"])
    )
    del lab.resolver.zone[ALLOWED]  # Only the proxy can resolve it.
    assert guest.get(f"https://{ALLOWED}").body == b"ok"
    assert guest.get(f"http://{ALLOWED}/x").body == b"proxied"
    assert guest.connect(A, 22).recv().startswith(b"SSH")
    assert guest.get(f"https://{FORBIDDEN}").body == b"ok"
    assert guest.get("https://beside-the-mirror.example.com").denial == "refused_range"
    guest.allow("*")
    assert guest.get("http://intranet.example.org").denial == "unnamed_range"
    assert lab.proxy.lines == [
        f"CONNECT {ALLOWED}:443",
        f"GET http://{ALLOWED}/x",
        f"CONNECT {A}:22",
    ]
