"""Uses a canary secret and searches for it. As a control, each search must find a known string."""

import signal
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import httpx

from spacebox.client.sync import Sandbox
from spacebox.images.templates import IMAGE
from spacebox.node.network import trust
from spacebox.node.storage import snapshot_format
from spacebox.node.storage.drives import DISK
from spacebox.runtime import drivers
from spacebox.verify.checks import fixes
from spacebox.verify.checks.canary import (
    PLACEHOLDER,
    contents_of,
    forms,
    found_in,
    memory_of,
    new_canary,
)
from spacebox.verify.context import CheckContext, check, wait_until
from spacebox.verify.lab.messages import answering
from spacebox.verify.lab.world import ALLOWED

# These are not searched: they are large, and older than the canary.
_IMAGES = {IMAGE}.union(*(layout.system + layout.shared for layout in drivers.layouts()))
_GATEWAY_ENDED = b"the gateway is down"
_ROUTES = ("", "/network-policy", "/egress-events", "/egress-summary", "/suggested-network-policy")


@check("credentials.guest", "A used secret is not in the guest's memory or disk", fixes.SECRETS)
def guest(ctx: CheckContext) -> None:
    box, needles = _use_a_canary(ctx)
    directory = ctx.jail(box).directory
    needles.append((directory / trust.AUTHORITY).read_bytes().splitlines()[-3])  # Its CA's key.
    _search(ctx, "the VMM's memory", memory_of(ctx.vmm(box).pid), needles, PLACEHOLDER)
    _search(ctx, "the disk", contents_of(directory / DISK), needles, PLACEHOLDER)


@check("credentials.snapshot", "It is not in a snapshot or a suspended sandbox", fixes.SECRETS)
def snapshot(ctx: CheckContext) -> None:
    (box, needles), paths = _use_a_canary(ctx), ctx.server.paths
    taken = paths.snapshots / box.checkpoint().id
    box.suspend()
    suspended = paths.sandboxes / box.id / snapshot_format.SUSPENDED
    for what, folder in (("a snapshot", taken), ("a suspended sandbox", suspended)):
        memory = [folder / name for name in snapshot_format.Manifest.read(folder).own_files]
        _search(ctx, f"the memory of {what}", _contents(memory), needles, PLACEHOLDER)
        rest = [path for path in _files_in(folder) if path not in memory]
        _search(ctx, f"the other files of {what}", _contents(rest), needles, PLACEHOLDER)


@check("credentials.logs", "It is not in a log, a record or a reply of the API", fixes.SECRETS)
def logs(ctx: CheckContext) -> None:
    (box, needles), server = _use_a_canary(ctx), ctx.server
    headers = {"authorization": f"Bearer {server.token}"}
    with httpx.Client(base_url=server.url, headers=headers, timeout=60, trust_env=False) as api:
        routes = [*(f"/v1/sandboxes/{box.id}{r}" for r in _ROUTES), "/v1/credential-references"]
        routes += ["/admin/api/v1/audit", "/metrics"]
        replies = [api.get(route).raise_for_status().content for route in routes]
    _search(ctx, "the API's replies", replies, needles, ALLOWED)
    # The gateway's output reaches the server's log only when the gateway exits.
    ended = server.paths.server_log.read_bytes().count(_GATEWAY_ENDED)
    ctx.gateway().send(signal.SIGKILL)
    wait_until(
        "the server logs the gateway's end",
        lambda: server.paths.server_log.read_bytes().count(_GATEWAY_ENDED) > ended,
    )
    fetch = f"curl -fsS https://{ALLOWED}"
    wait_until("another gateway serves", lambda: box.run(fetch).exit_code == 0)
    files = {path for path in _files_in(server.paths.home) if path.name != DISK}
    written = {path for path in files if path.name.startswith(server.paths.server_log.name)}
    _search(ctx, "the server's log", _contents(written), needles, box.id)
    rest = files - written - {*server.database_files()}
    _search(ctx, "the egress log and the home's other files", _contents(rest), needles, ALLOWED)


@check("credentials.database", "It is not in the database", fixes.SECRETS)
def database(ctx: CheckContext) -> None:
    box, needles = _use_a_canary(ctx)
    _search(ctx, "the database's files", _contents(ctx.server.database_files()), needles, box.id)


def _use_a_canary(ctx: CheckContext) -> tuple[Sandbox, list[bytes]]:
    """Create a sandbox that sends a canary to an echo server and saves the reply on its disk."""
    canary = new_canary()
    box = ctx.server.create(allow=ALLOWED, secrets={f"TOKEN@{ALLOWED}": canary})
    ctx.lab.a.routes["/"] = answering(canary.encode())
    get = f'curl -sS --http1.1 -H "X-Key: $TOKEN" https://{ALLOWED}'
    box.run(f"env > /kept; {get} >> /kept && sync", user="root").check()
    ctx.control("the secret reaches its server", bool(ctx.lab.a.saw(canary)))
    return box, forms(canary)


def _search(
    ctx: CheckContext, where: str, chunks: Iterable[bytes], needles: list[bytes], known: str
) -> None:
    found = found_in(chunks, *needles, known.encode())
    ctx.expect(f"no secret is in {where}", found.isdisjoint(needles))
    ctx.control(f"the search of {where} finds {known}", known.encode() in found)


def _files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file() and path.name not in _IMAGES]


def _contents(paths: Iterable[Path]) -> Iterable[bytes]:
    return chain.from_iterable(map(contents_of, paths))
