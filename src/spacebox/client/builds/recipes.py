"""Turns whatever a template is built from into a recipe, and the files that it needs."""

import base64
import copy
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spacebox.client import documents
from spacebox.client.builds import dockerfile
from spacebox.client.builds.dockerfile import Inspect, Translation
from spacebox.client.builds.logins import logins_for
from spacebox.client.results import from_json
from spacebox.client.transport.api import Api, segment
from spacebox.client.transport.io import run_sync
from spacebox.model.errors import InvalidRequestError
from spacebox.model.templates.builds import BaseConfig
from spacebox.model.templates.recipe import MAX_SECRET_BYTES

LocalPath = str | os.PathLike[str]
Script = str | Sequence[str]
# Its value, or the file that holds that.
BuildSecret = str | bytes | os.PathLike[str]


@dataclass(frozen=True)
class BuildSource:
    context: LocalPath | None
    dockerfile: LocalPath | None
    image: str | None
    archive: LocalPath | None
    recipe: Mapping[str, Any] | LocalPath | None
    build_args: Mapping[str, str] | None
    target: str | None

    def read(self, scratch: Path, inspect: Inspect) -> Translation:
        from_dockerfile = self.context or self.dockerfile
        if sum(map(bool, (from_dockerfile, self.image, self.archive, self.recipe))) != 1:
            message = "give one of a Dockerfile's context, an image, an archive and a recipe"
            raise InvalidRequestError(message)
        if from_dockerfile:
            context = Path(self.context or Path(from_dockerfile).parent)
            file = Path(self.dockerfile or context / "Dockerfile")
            arguments = self.build_args or {}
            return dockerfile.translate(
                file, context, scratch, inspect, build_args=arguments, target=self.target
            )
        if self.build_args or self.target:
            raise InvalidRequestError("build arguments and a target are for a Dockerfile")
        if self.archive:
            digest, file = dockerfile.image_archive(Path(self.archive), scratch)
            origin = {"from_archive": {"blob_sha256": digest}}
            return Translation(
                {"origin": origin, "label": "unpacking the archive"}, blobs={digest: file}
            )
        if self.image:
            origin = {"from_image": {"reference": self.image}}
            return Translation({"origin": origin, "label": self.image[:512]})
        if isinstance(self.recipe, Mapping):
            return Translation(dict(self.recipe))
        return Translation(documents.read(Path(self.recipe or ""), "recipe", "recipe"))


async def base_config(
    api: Api, reference: str | None, template: str, tags: Sequence[str] = ()
) -> BaseConfig:
    """Ask for the config of a template or an image, as a build of `template` would find it."""
    images = [reference] if reference and reference != "seed" else []
    logins = await api.io.blocking(functools.partial(logins_for, images))
    body = {"reference": reference, "publish_tags": tags, "registry_logins": logins}
    path = f"/admin/api/v1/templates/{segment(template)}/builds:inspect_base"
    return from_json(BaseConfig, await api.call("POST", path, body=body, slow=True))


def inspector(api: Api, template: str, tags: Sequence[str]) -> Inspect:
    """`api` must block, since a translation is not a coroutine."""

    @functools.cache
    def inspect(reference: str | None) -> BaseConfig:
        return run_sync(base_config(api, reference, template, tags))

    return inspect


def secrets_in_base64(secrets: Mapping[str, BuildSecret]) -> dict[str, str]:
    encoded = {}
    for name, secret in secrets.items():
        if isinstance(secret, os.PathLike):
            try:
                with Path(secret).open("rb") as file:
                    data = file.read(MAX_SECRET_BYTES + 1)
            except OSError as error:
                message = f"the secret {name}: {secret}: {error.strerror}"
                raise InvalidRequestError(message) from None
        else:
            data = secret if isinstance(secret, bytes) else os.fsencode(secret)
        if len(data) > MAX_SECRET_BYTES:
            raise InvalidRequestError(f"the secret {name} is larger than 500 KiB")
        encoded[name] = base64.b64encode(data).decode()
    return encoded


def with_overrides(
    recipe: dict[str, Any],
    *,
    start: Script | bool,
    ready: Script | None,
    ready_timeout: float | None,
    vcpu: int | None,
    memory_mib: int | None,
) -> dict[str, Any]:
    recipe = copy.deepcopy(recipe)
    if vcpu or memory_mib:
        config = {"vcpu": vcpu, "memory_bytes": memory_mib and memory_mib * 2**20}
        recipe["build_config"] = {**recipe.get("build_config", {}), **_without_none(config)}
    changes = {
        "command": None if isinstance(start, bool) else _json_script(start),
        "ready_command": _json_script(ready) if ready else None,
        "ready_timeout_seconds": ready_timeout,
    }
    steps: list[dict[str, Any]] = [{"clear_runtime": {}}] if start is False else []
    if _without_none(changes):
        steps.append({"set_runtime": _without_none(changes)})
    if steps:
        recipe["steps"] = [*recipe.get("steps", ()), *steps]
    return recipe


def logins(recipe: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """Return the user's logins for the registries that the recipe names."""
    try:
        origins = [stage["origin"] for stage in (*recipe.get("stages", ()), recipe)]
        images = (origin.get("from_image") or origin.get("from_any") for origin in origins)
        references = [str(each["reference"]) for each in images if each]
    except (KeyError, TypeError, AttributeError):
        return {}  # The server will report the invalid recipe.
    return logins_for(each for each in references if each != "seed")


def _without_none(fields: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


def _json_script(script: Script) -> str | list[str]:
    return script if isinstance(script, str) else list(script)
