"""Words what is weaker here than an operator might assume."""

from spacebox.config.settings import Settings
from spacebox.host.isolation import cgroups
from spacebox.node.host_assets import HostAssets
from spacebox.runtime.select import EMULATION_WARNING

PLAIN_HTTP = "the API speaks plain HTTP beyond loopback, so keys and data travel unencrypted"
TLS_FIX = "set tls_cert_file, or let only a TLS proxy reach this port"
UNENCRYPTED = f"{PLAIN_HTTP}; {TLS_FIX}."


def emulation(host: HostAssets) -> str:
    why = _summary(host.runtime_notes[-1:])
    return f"sandboxes are emulated, because {why}. {EMULATION_WARNING}"


def of_runtime(host: HostAssets) -> list[str]:
    runtime, notes = host.runtime, host.runtime_notes
    if not runtime.capabilities.hardware_isolation:
        return [emulation(host)]
    second_best = [f"sandboxes run on {runtime.name}, because {_summary(notes)}."] if notes else []
    unfiltered = f"this build of {runtime.name} has no seccomp filter; only the jail's applies."
    return [*second_best, *([unfiltered] if host.runtime_unfiltered else [])]


def _summary(notes: list[str]) -> str:
    return "; ".join(note.splitlines()[0].partition(". ")[0] for note in notes)


def of_host(host: HostAssets) -> list[str]:
    found = of_runtime(host)
    if host.network_obstacle:
        found.append("guests have no network, because {}; fix: {}".format(*host.network_obstacle))
    if missing := cgroups.discover().missing:
        found.append(f"VMs get no cgroup limits on {', '.join(missing)}; see `spacebox doctor`.")
    return found


def of_listener(settings: Settings) -> list[str]:
    # A node's port has only its health and metrics.
    harmless = settings.tls_cert_file or settings.listens_on_loopback or settings.role == "node"
    return [] if harmless else [UNENCRYPTED]
