"""Parses sizes such as 2GiB and durations such as 15m."""

import re

_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?)\s*(?:([kmgt])i?b?)?")
_DURATION = re.compile(r"([0-9]+(?:\.[0-9]+)?)\s*([smhd]?)")
_MIB = {"k": 1 / 1024, "m": 1, "g": 1024, "t": 1024**2}
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def mebibytes(text: str) -> float:
    """A bare number is MiB. As with Docker and QEMU, G, GB and GiB all mean 1024 MiB."""
    if not (match := _SIZE.fullmatch(text.strip().lower())):
        raise ValueError(f"{text!r} is not a size, such as 512M or 2GiB")
    return float(match[1]) * _MIB[match[2] or "m"]


def whole_mebibytes(text: str) -> int:
    if not (size := mebibytes(text)).is_integer():
        raise ValueError(f"{text!r} is not a whole number of MiB")
    return int(size)


def size_text(mib: float) -> str:
    """Write a size as `mebibytes` reads it, rounded."""
    unit = "t" if mib >= _MIB["t"] else "g" if mib >= _MIB["g"] else "m"
    return f"{round(mib / _MIB[unit], 1):g}{unit.upper()}"


def seconds(text: str) -> float:
    if not (match := _DURATION.fullmatch(text.strip().lower())):
        raise ValueError(f"{text!r} is not a duration, such as 90s, 15m, 6h or 30d")
    return float(match[1]) * _SECONDS[match[2]]
