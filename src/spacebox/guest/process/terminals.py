"""Pseudo-terminals."""

import fcntl
import os
import struct
import termios

from ..users import User

_TIOCGPTN = 0x8004_5430
_IUTF8 = 0x4000
_TTY_GROUP = 5


class Terminal:
    """We hold the program's side open too, or reads would fail whenever no program does."""

    def __init__(self, user: User, size: dict[str, int]) -> None:
        self.master, self._slave = os.openpty()
        os.set_blocking(self.master, False)
        self.path = (
            f"/dev/pts/{struct.unpack('I', fcntl.ioctl(self.master, _TIOCGPTN, bytes(4)))[0]}"
        )
        os.fchown(self._slave, user.uid, _TTY_GROUP)
        modes = termios.tcgetattr(self._slave)
        modes[0] |= _IUTF8  # So that backspace erases a whole character.
        termios.tcsetattr(self._slave, termios.TCSANOW, modes)
        self.resize(size)

    def resize(self, size: dict[str, int]) -> None:
        fcntl.ioctl(
            self.master, termios.TIOCSWINSZ, struct.pack("HH4x", size["rows"], size["cols"])
        )

    def close(self) -> None:
        os.close(self._slave)
        os.close(self.master)
