"""The first release's tokens name no key, so they end with any key that may hold them."""

import time
from contextlib import closing

import httpx

from spacebox import Sandbox
from spacebox.util.vault import Vault
from tests.integration.api.sessions.helpers import serve, session, token_of, visit
from tests.integration.api.tenants import Tenant


def test_its_urls_and_tokens_work_until_a_key_that_may_hold_them_is_revoked(server):
    sign = Vault(server.paths.secret_key.read_bytes().strip()).fingerprint
    with closing(Tenant(server)) as tenant:
        holder = tenant.call("POST", "/admin/api/v1/keys", {})
        with server.http(holder["secret"]) as api:
            body = {"templateID": "seed", "allow_internet_access": False}
            long_id = api.post("/sandboxes", json=body).json()["sandboxID"]
            serve(box := Sandbox.connect(long_id, url=server.url, token=tenant.key), 8000)
            proxied = session(api, box, "port", port=8000, protocol="http")
        # The rows as the migration leaves them.
        server.query("UPDATE sandboxes SET has_long_id = 0 WHERE id = ?", box.id)
        server.query("UPDATE token_holders SET shared = 1 WHERE sandbox_id = ?", box.id)
        server.query("UPDATE session_tokens SET key_id = NULL WHERE sandbox_id = ?", box.id)

        url = f"http://8000-{box.id}.localhost/echo"
        assert tenant.call("GET", f"/sandboxes/{box.id}")["sandboxID"] == box.id
        assert visit(server, url).status_code == 200

        box.ports.open(8000)
        [(nonce,)] = server.query("SELECT nonce FROM exposures WHERE sandbox_id = ?", box.id)
        expiry = int(time.time()) + 3600
        link = f"{url}?spacebox_preview={expiry}.{sign(f'preview link {nonce} {expiry}')[:40]}"
        cookie = visit(server, link, headers={"accept": "text/html"}).headers["set-cookie"]
        sat, trf = (f"{kind}_{sign(f'token {kind} {box.id}')}" for kind in ("sat", "trf"))

        def statuses():
            envd = {"e2b-sandbox-id": box.id, "x-access-token": sat}
            proxy = f"{server.url}/v1/sessions/{proxied['id']}/proxy/echo"
            replies = [
                httpx.get(f"{server.url}/health", headers=envd),
                httpx.get(proxy, headers=token_of(proxied)),
                visit(server, url, headers={"e2b-traffic-access-token": trf}),
                visit(server, link),
                visit(server, url, headers={"cookie": cookie.partition(";")[0]}),
            ]
            return [each.status_code for each in replies]

        assert statuses() == [204, 200, 200, 200, 200]
        tenant.call("DELETE", f"/admin/api/v1/keys/{holder['id']}")
        assert statuses() == [401, 401, 403, 403, 403]
