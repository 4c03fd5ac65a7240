"""The console beside guests' previews, behind TLS, on a cluster, and in the wheel."""

import select
import socket
import socketserver
import ssl
import subprocess
import sys
import threading
import zipfile
from contextlib import ExitStack, closing, contextmanager, suppress
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.integration.api.console.helpers import (
    as_the_page,
    go,
    new_organization,
    output,
    press,
    rows,
    run,
    session,
    sign_in,
    watched,
)
from tests.support.cluster.members import Replica
from tests.support.cluster.remote import RemoteHome, Services
from tests.support.home import REPOSITORY, installed

pytestmark = pytest.mark.slow

# All that a guest's page can try, even one that has somehow learnt the token and the cookie's name.
TRIES = """async ({ url, sandbox, token, cookie, key, domain }) => {
    for (const path of ["/", "/console/api", "/console/api/v1"]) {
        document.cookie = `${cookie}; domain=${domain}; path=${path}`;
    }
    const post = (path, options) => fetch(`${url}/console/api${path}`, {
        method: "POST", credentials: "include", ...options,
    }).then((response) => response.type, () => "refused");
    const body = JSON.stringify({ key });
    const frame = Object.assign(document.createElement("iframe"), { src: `${url}/console` });
    await new Promise((onload) => document.body.append(Object.assign(frame, { onload })));
    return [
        await post(`/v1/sandboxes/${sandbox}:pause`, { mode: "no-cors" }),
        await post(`/v1/sandboxes/${sandbox}:pause`, { headers: { "x-console-token": token } }),
        await post("/session", { mode: "no-cors", body }),
        await post("/session", { headers: { "x-console-token": "" }, body }),
        localStorage.length,
    ];
}"""


@pytest.mark.parametrize(
    ("domain", "host"), [("localhost", "localhost"), ("site.localhost", "console.site.localhost")]
)
def test_a_preview_cannot_use_replace_or_frame_the_session(chromium, make_home, domain, host):
    home = make_home(preview_domain=domain).start()
    box, (_, key) = home.create(), new_organization(home)
    box.run("python3 -m http.server 8000 & until curl -so /dev/null localhost:8000; do :; done")
    url = home.url.replace("127.0.0.1", host)
    with watched(chromium, url) as page, session(home.url, key) as theirs:
        sign_in(page, home.token)
        (ours,) = page.context.cookies()
        planted = f"{ours['name']}={theirs.headers['cookie'].partition('=')[2]}"
        token = page.evaluate("localStorage['spacebox.session']")
        preview = page.context.new_page()
        opened = preview.goto(box.ports.open(8000, public=True).preview_url)
        assert "cookie" not in opened.request.all_headers()
        given = {"url": url, "sandbox": box.id, "token": token, "key": key, "domain": domain}
        outcomes = preview.evaluate(TRIES, given | {"cookie": planted})
        assert outcomes == ["refused"] * 4 + [0]
        assert preview.frames[1].url.startswith("chrome-error:")
        cookies = page.context.cookies(f"{url}/console/api/v1/sandboxes")
        assert ours in cookies
        assert {each["name"] for each in cookies} == {ours["name"]}
        assert len(cookies) == 4 or domain == "localhost"  # The control: they were planted.
        assert preview.goto(f"{url}/console/api/v1/sandboxes").status == 403
        page.reload()
        expect(rows(page, "Sandboxes")).to_contain_text(f"{box.id[-8:]}running")
    assert home.query("SELECT action FROM operations") == [("create",)]


@contextmanager
def tls_proxy(url, directory):
    pem, context = directory / "proxy.pem", ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    make = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    make += ["-keyout", pem, "-out", pem]
    subprocess.run([installed("openssl", "openssl"), *make], check=True, capture_output=True)
    context.load_cert_chain(pem)

    def relay(connection, *_):
        with (
            suppress(OSError),
            context.wrap_socket(connection, server_side=True) as outer,
            socket.create_connection(("127.0.0.1", urlsplit(url).port)) as inner,
        ):
            while data := (source := select.select([outer, inner], [], [])[0][0]).recv(65536):
                (inner if source is outer else outer).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), relay) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield f"https://127.0.0.1:{proxy.server_address[1]}"
        finally:
            proxy.shutdown()


def test_behind_tls_the_cookie_is_secure_and_the_hosts_alone(chromium, server, tmp_path):
    with (
        tls_proxy(server.url, tmp_path) as url,
        watched(chromium, url, ignore_https_errors=True) as page,
    ):
        expect(rows(sign_in(page, server.token), "Sandboxes")).to_have_count(1)
        (cookie,) = page.context.cookies()
        assert (cookie["name"][:7], cookie["secure"]) == ("__Host-", True)
        press(page, "Sign out")
        expect(page.get_by_label("API key")).to_be_visible()
        assert page.context.cookies() == []


def test_any_replica_serves_a_session_and_shows_the_nodes(chromium, tmp_path):
    with ExitStack() as stack:
        services = stack.enter_context(closing(Services(tmp_path / "services")))
        home = stack.enter_context(closing(RemoteHome(services, tmp_path / "node-a"))).start()
        second = stack.enter_context(closing(Replica(tmp_path / "second")))
        second.join(home.backing, "127.0.0.1").launch().until_ready()
        with session(home.url, home.token) as here, as_the_page(second.url) as there:
            there.headers.update(here.headers)
            assert there.get("/v1/sandboxes").status_code == 200
            there.delete("/session")
            assert here.get("/v1/sandboxes").status_code == 401
        box = home.create()
        with watched(chromium, second.url) as page:
            go(sign_in(page, home.token), f"/sandboxes/{box.id}")
            run(page, "echo $((6 * 7))")
            expect(output(page)).to_contain_text("42")
            go(page, "/fleet")
            expect(rows(page, "Nodes")).to_contain_text("node-a")
            expect(rows(page, "Nodes")).to_contain_text("ready")
        home.delete_all_and_check()


def test_the_wheel_holds_every_file(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "-o", tmp_path, REPOSITORY], check=True)
    source = REPOSITORY / "src"
    files = {str(p.relative_to(source)) for p in source.glob("spacebox/api/console/static/**/*.*")}
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert files
        assert files <= set(wheel.namelist())
