"""The templates that every server has."""

from spacebox.model.sandbox.spec import Shape

SEED, BASE, CODE_INTERPRETER, DOCKER = "seed", "base", "code-interpreter", "docker"
# These are built when they are first needed.
ON_DEMAND = {
    BASE: "seed with Node, npm, a C toolchain and socat",
    CODE_INTERPRETER: "base with Jupyter kernels, numpy, pandas, matplotlib and scikit-learn",
    DOCKER: "seed with a running Docker engine, Compose and buildx",
}
ALIASES = {"code-interpreter-v1": CODE_INTERPRETER}
# Organizations could use this name before it was built in, so their own template comes first.
REPLACEABLE = (DOCKER,)

# The memory and the disk, in MiB, that a template gets if the host's default is less.
_WANTED = {CODE_INTERPRETER: (1024, 0), DOCKER: (2048, 16384)}


def canonical(name: str) -> str:
    return ALIASES.get(name, name)


def default_shapes(default: Shape, largest: Shape) -> dict[str, Shape]:
    """Return each built-in template's default shape, by name and by alias."""
    shapes = dict.fromkeys((SEED, *ON_DEMAND), default)
    for name, (memory_mib, disk_mib) in _WANTED.items():
        shapes[name] = Shape(
            vcpu=default.vcpu,
            memory_mib=max(default.memory_mib, min(memory_mib, largest.memory_mib)),
            disk_mib=max(default.disk_mib, min(disk_mib, largest.disk_mib)),
        )
    return shapes | {alias: shapes[name] for alias, name in ALIASES.items()}
