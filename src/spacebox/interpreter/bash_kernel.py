"""bash_kernel, with the sandbox's environment and randomness."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bash_kernel.kernel import BashKernel
from ipykernel.kernelapp import IPKernelApp

from .surroundings import Surroundings

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class Kernel(BashKernel):
    def _start_bash(self) -> None:
        self._surroundings = Surroundings()
        os.environ |= {"TERM": "dumb", "HISTFILE": ""}
        super()._start_bash()
        self.bashwrapper.child.delaybeforesend = None

    def do_execute(self, code: str, silent: bool, **_: Any) -> Any:
        """From files: typed in, a tab would complete, and a command could read the next line."""
        directory = Path(IPKernelApp.instance().connection_file).parent
        (directory / "before").write_text(self._preparations(), errors="replace")
        (directory / "cell").write_text(code, errors="replace")
        line = f'{{ . {directory}/before; }} 2>/dev/null; eval "$(<{directory}/cell)" </dev/null'
        return super().do_execute(line, silent)

    def _preparations(self) -> str:
        changes = self._surroundings.move_to(self.get_parent())
        once = " ".join(filter(_NAME.fullmatch, changes.once))
        lines = ['eval "${__spacebox_undo-}"; __spacebox_undo=', *_assignments(changes.env)]
        if once:
            lines.append(f'__spacebox_undo="unset {once}; $(declare -p {once})" || true')
        if changes.is_clone:
            lines.append("RANDOM=$SRANDOM")
        return "\n".join([*lines, *_assignments(changes.once)])


def _assignments(env: Mapping[str, str | None]) -> list[str]:
    return [
        f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"
        for name, value in env.items()
        if _NAME.fullmatch(name)
    ]


if __name__ == "__main__":
    IPKernelApp.launch_instance(kernel_class=Kernel)
