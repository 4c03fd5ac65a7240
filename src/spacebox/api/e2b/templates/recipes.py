"""E2B's build steps, as a recipe."""

import posixpath
import re
from itertools import takewhile
from typing import Annotated, Any

from pydantic import Field, ValidationError

from spacebox.api.e2b.envd.context import CamelModel
from spacebox.api.e2b.errors import not_offered
from spacebox.model.errors import FailedPreconditionError, InvalidRequestError
from spacebox.model.templates.recipe import CURRENT_USER, MAX_STEPS, Recipe
from spacebox.util.shell_words import quote

BASE_IMAGE = "e2bdev/base"
# What E2B promises of every template, as far as the image's own tools can give it.
_PROVISION = """
missing=$(for each in bash sudo curl; do command -v $each > /dev/null || echo $each; done)
if [ -n "$missing" ]; then
    if command -v apt-get > /dev/null; then
        apt-get -q update && DEBIAN_FRONTEND=noninteractive apt-get -qy install $missing
    elif command -v apk > /dev/null; then
        apk add --no-cache $missing
    fi || echo "could not install:" $missing
fi
if ! id user > /dev/null 2>&1 && ! useradd -m -s /bin/bash user 2> /dev/null; then
    id=1000
    while grep -q ":$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
    echo "user:x:$id:$id::/home/user:$(command -v bash || echo /bin/sh)" >> /etc/passwd
    echo "user:x:$id:" >> /etc/group
fi
set -e
mkdir -p /home/user /code /usr/local /etc/sudoers.d
chown user /home/user
chmod 777 /code /usr/local
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user
"""
_SHELL = ["/bin/sh", "-c", 'command -v bash > /dev/null && exec bash -c "$0"; exec sh -c "$0"']


class Step(CamelModel):
    type: str
    args: list[str] = Field(default_factory=list)
    files_hash: str | None = None
    force: bool = False


class Registry(CamelModel):
    type: str
    username: str = ""
    password: str = ""


class StartBuild(CamelModel):
    from_image: str | None = None
    from_template: str | None = None
    from_image_registry: Registry | None = None
    force: bool = False
    steps: Annotated[list[Step], Field(max_length=MAX_STEPS - 10, default_factory=list)]
    start_cmd: str | None = None
    ready_cmd: str | None = None

    @property
    def image(self) -> str | None:
        """Return its image, or None if it starts from a template. E2B's own is our `base`."""
        is_base = (self.from_image or BASE_IMAGE).partition(":")[0] == BASE_IMAGE
        return None if self.from_template or is_base else self.from_image

    @property
    def login(self) -> tuple[str, str] | None:
        if (registry := self.from_image_registry) and registry.type != "registry":
            raise not_offered("logins to AWS or GCP; give the registry's user and password")
        return (registry.username, registry.password) if registry else None


def recipe_for(body: StartBuild, template: str | None, blobs: dict[str, str]) -> Recipe:
    """`blobs` are the uploaded files' digests, by the client's hash of them."""
    origin: dict[str, Any] = {"from_template": {"base": template}}
    steps: list[dict[str, Any]] = [{"shell": _SHELL}]
    if body.image:
        origin = {"from_image": {"reference": body.image}}
        provision = {"command": ["/bin/sh", "-c", _PROVISION], "user": "0"}
        steps += [{"label": "adding the user", "run": provision}, {"user": "user"}]
        steps.append({"label": "WORKDIR /home/user", "workdir": "/home/user"})
    for number, step in enumerate(body.steps, 1):
        label = f"step {number}: {step.type} {' '.join(step.args)}"[:200]
        try:
            steps.append({"label": label, **_translate(step, blobs)})
        except (IndexError, ValueError):
            raise InvalidRequestError(
                f"step {number}: {step.type} has the wrong arguments"
            ) from None
    if body.start_cmd or body.ready_cmd:
        runtime = {"command": body.start_cmd or None, "ready_command": body.ready_cmd or None}
        steps += [{"clear_runtime": {}}, {"set_runtime": runtime}]
    try:
        return Recipe.model_validate({"origin": origin, "steps": steps, "syntax": "dockerfile"})
    except ValidationError as error:
        first = error.errors()[0]
        raise InvalidRequestError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def _translate(step: Step, blobs: dict[str, str]) -> dict[str, Any]:
    args = step.args
    match step.type.upper():
        case "RUN":
            return {"run": {"command": args[0], "user": [*args, None][1] or None}}
        case "ENV":
            pairs = zip(args[::2], args[1::2], strict=True)
            return {"env": {"vars": {name: _double_quoted(value) for name, value in pairs}}}
        case "WORKDIR" | "USER":
            return {step.type.lower(): quote(args[0])}
        case "COPY":
            source, dest, owner, mode = [*args, "", ""][:4]
            if step.files_hash not in blobs:
                raise FailedPreconditionError(f"the files for COPY {source} were not uploaded")
            parts = posixpath.normpath(source).split("/")
            fixed = "/".join(takewhile(lambda part: not re.search(r"[*?\[{]", part), parts))
            copy = {
                "dest": quote(dest),
                "archive_sha256": blobs[step.files_hash],
                "below": fixed or ".",
            }
            return {"copy": copy | {"owner": quote(owner or CURRENT_USER), "mode": mode or None}}
    raise not_offered(f"the build step {step.type[:32]}")


def _double_quoted(value: str) -> str:
    """A word in which only variables are special."""
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
