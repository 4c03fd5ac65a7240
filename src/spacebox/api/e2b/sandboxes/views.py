"""Sandboxes as E2B's SDKs see them."""

from spacebox.api.common.context import Call, to_time
from spacebox.api.e2b.envd.connect import Message
from spacebox.model.records import Sandbox
from spacebox.model.sandbox.lifecycle import ASLEEP, Action, State
from spacebox.model.templates.builds import TemplateReference

# The SDKs choose which features to use by this.
ENVD_VERSION = "0.6.4"
_PAUSED = ASLEEP | {State.STOPPING, State.STOPPED, State.FAILED}
_GONE = {State.DELETING, State.DELETED}


def state_of(sandbox: Sandbox) -> str | None:
    """None for one that E2B would no longer know. A crashed one is shown if its disk is kept."""
    crashed = sandbox.state is State.FAILED
    if sandbox.state in _GONE or (crashed and (sandbox.deletes_at or not sandbox.boot)):
        return None
    return "paused" if sandbox.state in _PAUSED else "running"


def template_of(sandbox: Sandbox) -> str:
    return TemplateReference.parse(sandbox.config.template).name


def _identity(call: Call, sandbox: Sandbox) -> Message:
    return {
        "sandboxID": call.services.long_ids.of(sandbox),
        "templateID": template_of(sandbox),
        "alias": template_of(sandbox),
        "clientID": "spacebox",
        "envdVersion": ENVD_VERSION,
        "cpuCount": sandbox.config.shape.vcpu,
        "memoryMB": sandbox.config.shape.memory_mib,
    }


async def with_tokens(call: Call, sandbox: Sandbox) -> Message:
    """Describe a sandbox, with the tokens that a client needs to use it."""
    await call.services.audit.record_token_issue(sandbox)
    tokens, port = call.services.tokens, call.request.url.port
    domain = call.services.settings.preview_domain
    return _identity(call, sandbox) | {
        "envdAccessToken": tokens.for_sandbox(sandbox.id, "sat", call.caller.key_id),
        "trafficAccessToken": tokens.for_sandbox(sandbox.id, "trf", call.caller.key_id),
        "domain": f"{domain}:{port}" if port else domain,
    }


def listed(call: Call, sandbox: Sandbox) -> Message:
    lifetime, clocks = sandbox.lifetime, sandbox.clocks
    retention = lifetime.suspended_expiry
    expiry = sandbox.deletes_at if sandbox.state in _PAUSED else None
    return _identity(call, sandbox) | {
        "state": state_of(sandbox),
        "startedAt": to_time(clocks.woke),
        "endAt": to_time(lifetime.end(clocks) or float("inf")),
        "diskSizeMB": sandbox.config.shape.disk_mib,
        "volumeMounts": [
            {"name": e.name, "path": e.path} for e in sandbox.config.volumes if not e.private
        ],
        "metadata": {name: str(value) for name, value in sandbox.metadata.items()},
        "pausedRetentionSeconds": int(retention) if retention else None,
        "expiresAt": to_time(expiry) if expiry else None,
    }


def lifecycle(sandbox: Sandbox) -> Message:
    lifetime = sandbox.lifetime
    on_timeout = "kill" if lifetime.max_lifetime_action is Action.DELETE else "pause"
    return {"autoResume": lifetime.idle.wakes_for("access"), "onTimeout": on_timeout}
