"""Give an AI agent's code its own microVM.

    from spacebox import Sandbox

    with Sandbox.create() as box:
        print(box.run(["echo", "hi"]).stdout)

The names in `__all__` are the public interface. Modules below this one may change.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spacebox.client.public import *  # noqa: F403
    from spacebox.client.public import __all__ as __all__
else:

    def __getattr__(name: str) -> Any:
        """Loaded on first use, so that the server and `spacebox --help` don't pay for the SDK."""
        if name == "__all__" or name[:1].isupper():
            from spacebox.client import public

            if hasattr(public, name):
                return getattr(public, name)
        raise AttributeError(f"module 'spacebox' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__getattr__("__all__"))
