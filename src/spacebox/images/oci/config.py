"""What an image says about how to run commands in it."""

from dataclasses import dataclass
from typing import Any, Self

from spacebox.model.errors import InvalidRequestError
from spacebox.model.sandbox.command_limits import MAX_COMMAND_BYTES

_MAX_TEXT_BYTES = 4096
_MAX_LIST_BYTES = MAX_COMMAND_BYTES
_MAX_ITEMS = 16384
_LISTS = ("Shell", "Entrypoint", "OnBuild")


@dataclass(frozen=True)
class ImageConfig:
    user: str
    env: dict[str, str]
    workdir: str
    shell: list[str] | None
    entrypoint: list[str] | None = None
    onbuild: list[str] | None = None

    @classmethod
    def parse(cls, section: object) -> Self:
        """Parse the `config` member of an image's configuration."""
        section = {} if section is None else section
        if not isinstance(section, dict):
            raise _invalid("config", "must be an object")
        env = {}
        for item in _texts(section, "Env"):
            name, equals, value = item.partition("=")
            if not name:
                raise _invalid("Env", f"has {item[:100]!r}, which is not NAME=VALUE")
            if equals:  # As in Docker, a name alone leaves the variable unset.
                env[name] = value
        user, workdir = (_text(section.get(k), k, _MAX_TEXT_BYTES) for k in ("User", "WorkingDir"))
        shell, entrypoint, onbuild = (_texts(section, key) or None for key in _LISTS)
        return cls(user, env, workdir, shell, entrypoint, onbuild)

    def section(self) -> dict[str, Any]:
        env = [f"{name}={value}" for name, value in self.env.items()]
        lists = dict(zip(_LISTS, (self.shell, self.entrypoint, self.onbuild), strict=True))
        return {"User": self.user, "Env": env, "WorkingDir": self.workdir, **lists}


def _texts(section: dict[str, object], key: str) -> list[str]:
    if (items := section.get(key)) is None:
        return []
    if not isinstance(items, list) or len(items) > _MAX_ITEMS or None in items:
        raise _invalid(key, f"must be a list of up to {_MAX_ITEMS} strings")
    _text("".join(_text(each, key, _MAX_LIST_BYTES) for each in items), key, _MAX_LIST_BYTES)
    return items


def _text(value: object, key: str, limit: int) -> str:
    if value is None:
        return ""
    if not isinstance(value, str) or "\0" in value:
        raise _invalid(key, "must be text, with no NUL")
    try:
        size = len(value.encode())
    except UnicodeEncodeError:
        raise _invalid(key, "is not valid Unicode") from None
    if size > limit:
        raise _invalid(key, f"is over {limit} bytes")
    return value


def _invalid(key: str, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"the image's {key} {problem}")
