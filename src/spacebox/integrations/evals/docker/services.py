"""Starts a project's services, in a sandbox that has their images."""

import asyncio
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from spacebox.client.sandbox.sandbox import AsyncSandbox
from spacebox.integrations.evals.compose.interpolation import escape
from spacebox.integrations.evals.compose.project import Project
from spacebox.integrations.evals.containers import ROOT, Command, run
from spacebox.integrations.evals.docker.container import DockerContainer
from spacebox.integrations.evals.docker.images import image_name
from spacebox.model.errors import OperationFailedError

_DIRECTORY = "/srv/task"
_FILE = f"{_DIRECTORY}/compose.json"
# Local files are copied to their own paths below this, so those that overlap still do.
_COPIES = f"{_DIRECTORY}/files"
_START_SECONDS = 1800
_POLL_SECONDS = 0.5
_LOG_TAIL = 4000


async def start(
    box: AsyncSandbox, project: Project, env: Mapping[str, str], secret_names: set[str]
) -> dict[str, DockerContainer]:
    """Return the containers that run, once they are healthy. A service may also exit with 0."""
    document = _for_sandbox(project, env, secret_names)
    paths = set(_local_paths(document))
    for path in paths:
        if path.exists() and paths.isdisjoint(path.parents):
            await box.files.upload(path, _copy_of(path), user=ROOT)
    await box.files.write(_FILE, json.dumps(document, default=_copy_of), user=ROOT)
    try:
        async with asyncio.timeout(_START_SECONDS):
            await _compose(box, "up", "--detach")
            while "starting" in map(_health, found := await _inspect(box)):
                await asyncio.sleep(_POLL_SECONDS)
    except TimeoutError:
        raise await _failure(box, f"the services did not start in {_START_SECONDS} s") from None
    running = {}
    for each in found:
        name, state = each["Config"]["Labels"]["com.docker.compose.service"], each["State"]
        if state["Status"] == "running" and _health(each) != "unhealthy":
            running[name] = DockerContainer(box, each["Id"], each["Config"]["WorkingDir"])
        elif state["Status"] == "running":
            raise await _failure(box, f"the service {name} is unhealthy")
        elif (state["Status"], state["ExitCode"]) != ("exited", 0):
            raise await _failure(box, f"the service {name} exited with {state['ExitCode']}")
    return running


def _for_sandbox(project: Project, env: Mapping[str, str], secrets: set[str]) -> dict[str, Any]:
    services = {}
    for service in project.services:
        fields = {name: value for name, value in service.fields.items() if name != "build"}
        # A variable with no value takes the sandbox's, which is the secret's placeholder.
        variables = {**fields.get("environment", {}), **env, **dict.fromkeys(secrets)}
        image = {"image": image_name(service, project), "pull_policy": "never"}
        services[service.name] = fields | image | {"environment": variables}
    return dict(escape({"name": "task"} | project.document | {"services": services}))


def _local_paths(value: Any) -> Iterator[Path]:
    if isinstance(value, Path):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _local_paths(each)


def _copy_of(path: Path) -> str:
    return "/".join([_COPIES, *path.parts[1:]]).replace("$", "_")


def _health(container: dict[str, Any]) -> str | None:
    state = container["State"]
    return (state.get("Health") or {}).get("Status") if state["Status"] == "running" else None


async def _inspect(box: AsyncSandbox) -> list[dict[str, Any]]:
    script = "docker inspect $(docker ps --all --quiet --filter label=com.docker.compose.service)"
    return list(json.loads((await box.run(script, user=ROOT)).check().stdout))


async def _compose(box: AsyncSandbox, *arguments: str) -> None:
    command = Command(argv=["docker", "compose", "-f", _FILE, *arguments], output_limit=_LOG_TAIL)
    if (outcome := await run(box, command, cwd=None, user=ROOT)).exit_code != 0:
        raise await _failure(box, f"docker compose failed:\n{outcome.stderr.strip()}")


async def _failure(box: AsyncSandbox, problem: str) -> OperationFailedError:
    argv = ["docker", "compose", "-f", _FILE, "logs", "--tail=20"]
    logs = await run(box, Command(argv=argv, output_limit=_LOG_TAIL), cwd=None, user=ROOT)
    return OperationFailedError(f"{problem}\n{logs.stdout}".strip())
