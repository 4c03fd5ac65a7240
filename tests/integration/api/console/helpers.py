"""A browser that notices all that the console must never do, and a session without a browser."""

import secrets
from contextlib import contextmanager
from urllib.parse import urlsplit

import httpx
from playwright.sync_api import expect

from tests.support.home import WAIT

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
# A title, a link, a cleared screen, and text that runs backwards; and how they are to be shown.
ESCAPES = "\x1b]0;t\x07\x1b]8;;javascript:alert(3)\x07\x1b[2J\u202egnp.exe"
ESCAPES_SHOWN = "␛]0;t␇␛]8;;javascript:alert(3)␇␛[2J\\u202egnp.exe"

expect.set_options(timeout=60_000)

_REPORT_VIOLATIONS = """addEventListener("securitypolicyviolation",
    (event) => console.error(`CSP: ${event.violatedDirective} ${event.blockedURI}`))"""


@contextmanager
def watched(chromium, url, **options):
    """A tab at the console. It fails on a script error, a CSP violation or an outside request."""
    faults = []

    def on_message(message):
        # A refusal by the server is logged too, and tests cause those on purpose.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    def on_request(request):
        if not request.url.startswith(f"{url}/console"):
            faults.append(f"a request to {request.url}")

    with chromium.new_context(**options) as context:
        context.set_default_timeout(60_000)
        context.add_init_script(_REPORT_VIOLATIONS)
        page = context.new_page()
        page.on("console", on_message)
        page.on("request", on_request)
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.goto(f"{url}/console")
        yield page
    assert not faults, faults


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()
    return page


def go(page, place):
    page.goto(urlsplit(page.url)._replace(fragment=place).geturl())


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def confirm(page, verb):
    press(page.get_by_role("dialog"), verb)


def rows(page, table):
    return page.get_by_role("table", name=table, exact=True).locator("tbody tr")


def output(page):
    return page.get_by_role("region", name="Output")


def state(page):
    return page.locator(".heading .badge")


def run(page, command):
    page.get_by_label("Command", exact=True).fill(command)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Command", exact=True)).to_have_value("")


def expect_only_our_markup(page):
    assert page.locator("main :is(img, script, iframe, a:not([href^='#/']))").count() == 0
    text = page.locator("body").text_content() + page.title()
    assert not set(text) & set("\x1b\x07\u202e")


def new_organization(server, **limits):
    """Its name and its admin key."""
    name, route = f"org-{secrets.token_hex(4)}", "/admin/api/v1/organizations"
    with server.http() as api:
        api.post(route, json={"name": name, "limits": limits}).raise_for_status()
        return name, api.post(f"{route}/{name}/keys", json={"admin": True}).json()["secret"]


def without_a_vm(api, **fields):
    """A sandbox whose template is missing fails at once, and is listed like any other."""
    body = {"template": "missing", **fields}
    return api.post("/v1/sandboxes", json=body, headers=WAIT).json()["sandbox_id"]


def as_the_page(url):
    headers = {"x-console-token": "", "sec-fetch-site": "same-origin"}
    return httpx.Client(base_url=f"{url}/console/api", headers=headers, timeout=60, trust_env=False)


@contextmanager
def session(url, key):
    with as_the_page(url) as client:
        reply = client.post("/session", json={"key": key}).raise_for_status()
        client.headers["x-console-token"] = reply.json()["token"]
        client.headers["cookie"] = reply.headers["set-cookie"].partition(";")[0]
        yield client
