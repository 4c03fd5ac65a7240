"""The templates that every server has."""

from dataclasses import replace

from spacebox.model.sandbox.spec import Shape

SEED, BASE, CODE_INTERPRETER = "seed", "base", "code-interpreter"
# These are built when they are first needed.
ON_DEMAND = {
    BASE: "seed with Node, npm, a C toolchain, jq, socat and iproute2",
    CODE_INTERPRETER: "base with Jupyter kernels, numpy, pandas, matplotlib and scikit-learn",
}
ALIASES = {"code-interpreter-v1": CODE_INTERPRETER}

_INTERPRETER_MEMORY_MIB = 1024


def canonical(name: str) -> str:
    return ALIASES.get(name, name)


def default_shapes(default: Shape, max_memory_mib: int) -> dict[str, Shape]:
    """Return each built-in template's default shape, by name and by alias."""
    memory_mib = max(default.memory_mib, min(_INTERPRETER_MEMORY_MIB, max_memory_mib))
    shapes = dict.fromkeys((SEED, BASE), default)
    shapes[CODE_INTERPRETER] = replace(default, memory_mib=memory_mib)
    return shapes | {alias: shapes[name] for alias, name in ALIASES.items()}
