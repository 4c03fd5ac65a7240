"""What an image says about how to run commands in it."""

from dataclasses import dataclass
from typing import Any, Self

from spacebox.model.errors import InvalidRequestError

_MAX_TEXT_BYTES = 4096
_MAX_LIST_BYTES = 128 * 1024
_MAX_ITEMS = 1024


@dataclass(frozen=True)
class ImageConfig:
    user: str
    env: dict[str, str]
    workdir: str
    shell: list[str] | None

    @classmethod
    def parse(cls, section: object) -> Self:
        """Parse the `config` member of an image's configuration."""
        section = {} if section is None else section
        if not isinstance(section, dict):
            raise _invalid("config", "must be an object")
        env = {}
        for item in _texts(section, "Env"):
            name, equals, value = item.partition("=")
            if not name or not equals:
                raise _invalid("Env", f"has {item[:100]!r}, which is not NAME=VALUE")
            env[name] = value
        user, workdir = (_text(section.get(k), k, _MAX_TEXT_BYTES) for k in ("User", "WorkingDir"))
        return cls(user=user, env=env, workdir=workdir, shell=_texts(section, "Shell") or None)

    def section(self) -> dict[str, Any]:
        env = [f"{name}={value}" for name, value in self.env.items()]
        return {"User": self.user, "Env": env, "WorkingDir": self.workdir, "Shell": self.shell}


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
