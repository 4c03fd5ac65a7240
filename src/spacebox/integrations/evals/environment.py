"""A task's environment: one sandbox, and the containers in which its commands run."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio

from spacebox.client.builds import recipes
from spacebox.client.results import TemplateInfo
from spacebox.client.sandbox.sandbox import AsyncSandbox
from spacebox.client.templates import AsyncTemplate
from spacebox.client.transport.api import Api
from spacebox.client.transport.io import AsyncIo
from spacebox.integrations.evals.compose.project import Project, Service
from spacebox.integrations.evals.containers import ROOT, Container, Native
from spacebox.integrations.evals.docker import services
from spacebox.integrations.evals.docker.images import Images
from spacebox.integrations.evals.dockerfiles import Build
from spacebox.integrations.evals.options import EvalOptions
from spacebox.integrations.evals.templates import Source, Templates
from spacebox.model.errors import NotFoundError, SpaceboxError
from spacebox.model.templates import references

_log = logging.getLogger("spacebox")
# Docker sets no limits by default, so tasks that name none expect more than `seed` has.
_DEFAULT_MEMORY_MIB, _DEFAULT_DISK_MIB = 2048, 16384
_ENGINE_MEMORY_MIB, _UNLIMITED_SERVICES_MIB = 512, 1024
_CREATE_ATTEMPTS = 3
# By the image's digest.
_entrypoints: dict[str, list[str]] = {}


@dataclass
class Environment:
    box: AsyncSandbox
    options: EvalOptions
    # By the name of their service.
    containers: dict[str, Container] = field(default_factory=dict)
    # Whether its only service has `network_mode: none`.
    is_offline: bool = False

    async def set_allowed(self, allow: Sequence[str]) -> None:
        """Replace what the task may reach, beyond what the options allow. Secrets stay."""
        if not self.is_offline:
            egress = {"allow": [*allow, *self.options.allow], "deny": self.options.deny}
            await self.box.network.update(lambda policy: policy | {"egress": egress})

    async def placeholders(self) -> dict[str, str]:
        """The placeholder for each secret's value. Ask before the task can change the answer."""
        found = {}
        for key, value in self.options.secret_values().items():
            # The server has checked that this is a variable's name.
            script = f'printf %s "${key.partition("@")[0]}"'
            found[value] = (await self.box.run(script, user=ROOT)).check().stdout
        return found

    async def delete(self) -> None:
        with anyio.CancelScope(shield=True):
            await self.box.delete()

    async def keep(self) -> str:
        """Suspend it, so that it takes no room. Returns what to tell the user."""
        with anyio.CancelScope(shield=True):
            try:
                await self.box.suspend()
                await self.box.keep()
            except SpaceboxError as error:
                with suppress(SpaceboxError):
                    await self.box.delete()
                return f"{self.box.id} could not be kept: {error.message}"
        until = f"{self.box.info.deletes_at:%Y-%m-%d %H:%M %Z}"
        return f"{self.box.id} is kept until {until}; use it after `spacebox wake {self.box.id}`"


@dataclass(frozen=True)
class _FromDockerfile:
    build: Build

    def content(self, existing: list[TemplateInfo]) -> object:
        names = self.build.possible_bases()
        releases = (release for t in existing if t.name in names for release in t.releases)
        return self.build.digest(), sorted((r.content_hash, r.tags) for r in releases if r.tags)


@dataclass(frozen=True, kw_only=True)
class Launcher:
    """Starts an environment. `allow` is what the task itself asks to reach."""

    options: EvalOptions
    templates: Templates
    labels: Mapping[str, str]
    allow: Sequence[str] = ()
    disk_mib: int | None = None
    force_build: bool = False

    async def from_template(self, template: str | None, service: str) -> Environment:
        shape = self.options.model_dump(include={"vcpu", "memory_mib", "disk_mib"})
        box = await self._create(template=template, env=self.options.env, **shape)
        async with _deleted_on_error(Environment(box, self.options)) as made:
            # A template may have no working directory, and then each user would start at home.
            made.containers[service] = Native(box, (await box.files.stat(".")).path)
            return made

    async def from_project(self, project: Project) -> Environment:
        self.options.secret_values()  # A missing one should not wait for a long build.
        if project.needs_docker:
            return await self._with_docker(project)
        return await self._without_docker(project.services[0])

    async def _without_docker(self, service: Service) -> Environment:
        fields, shape = service.fields, self._shape(service.vcpu, service.memory_mib)
        is_offline = fields.get("network_mode") == "none"
        variables = fields.get("environment", {}) | self.options.env
        env = {k: v for k, v in variables.items() if k not in self.options.secret_names}
        create = partial(self._create, is_offline=is_offline, env=env, **shape)
        workdir, user = fields.get("working_dir"), str(fields.get("user", "")) or None
        if build := service.build:
            make = partial(self._build_template, build, shape)
            box = await self._from_built(_FromDockerfile(build), make, create)
        else:
            box = await create(image=service.image, pull=fields.get("pull_policy") == "always")
        async with _deleted_on_error(Environment(box, self.options, is_offline=is_offline)) as made:
            if workdir:
                await box.files.mkdir(workdir, user=ROOT)
            entrypoint = await _entrypoint(box)
            main = await box.start([*entrypoint, *service.command], cwd=workdir, user=user)
            made.containers[service.name] = Native(box, workdir, user, main)
            return made

    async def _with_docker(self, project: Project) -> Environment:
        limits = [each.memory_mib for each in project.services]
        needed = _ENGINE_MEMORY_MIB + sum(limits) + (0 if all(limits) else _UNLIMITED_SERVICES_MIB)
        vcpu = max((each.vcpu for each in project.services), default=0)
        # The disk holds the images too, which a task's own figure leaves out.
        disk_mib = _DEFAULT_DISK_MIB + (self.disk_mib or 0)
        shape = self._shape(vcpu, max(needed, _DEFAULT_MEMORY_MIB), disk_mib)
        images = Images.of(project)
        make = partial(
            images.make_template,
            allow=self.options.build_allow,
            metadata=self.labels,
            require_isolation=self.options.require_isolation,
            wait_for_capacity=self.options.wait_for_capacity,
            **shape,
        )
        box = await self._from_built(images, make, partial(self._create, **shape))
        async with _deleted_on_error(Environment(box, self.options)) as made:
            env, secrets = self.options.env, self.options.secret_names
            made.containers |= await services.start(box, project, env, secrets)
            return made

    def _shape(self, vcpu: int, memory_mib: int, disk_mib: int | None = None) -> dict[str, Any]:
        return {
            "vcpu": self.options.vcpu or vcpu or None,
            "memory_mib": self.options.memory_mib or memory_mib or _DEFAULT_MEMORY_MIB,
            "disk_mib": self.options.disk_mib or disk_mib or self.disk_mib or _DEFAULT_DISK_MIB,
        }

    async def _build_template(self, build: Build, shape: dict[str, Any], name: str) -> None:
        await AsyncTemplate.build(
            name,
            build.context,
            dockerfile=build.dockerfile,
            build_args=dict(build.args),
            target=build.target,
            start=False,
            allow=self.options.build_allow,
            force=self.force_build,
            on_log=lambda text: _log.debug("%s: %s", name, text.rstrip()),
            **shape,
        )

    async def _from_built(
        self,
        source: Source,
        build: Callable[[str], Awaitable[None]],
        create: Callable[..., Awaitable[AsyncSandbox]],
    ) -> AsyncSandbox:
        most, attempts = self.options.max_templates, 0
        while True:
            name = await self.templates.get(source, build, force=self.force_build, most=most)
            try:
                return await create(template=name)
            except NotFoundError as error:
                # A newer build may have deleted it while this create waited for room.
                attempts += 1
                if error.details.get("resource") != "template" or attempts == _CREATE_ATTEMPTS:
                    raise

    async def _create(self, *, is_offline: bool = False, **source: Any) -> AsyncSandbox:
        options = self.options
        return await AsyncSandbox.create(
            ephemeral=True,
            suspended_expiry=options.keep_seconds,
            metadata=options.metadata | dict(self.labels),
            allow=[] if is_offline else [*self.allow, *options.allow],
            deny=options.deny,
            secrets=options.secret_values(),
            **options.passed_on(),
            **source,
        )


@asynccontextmanager
async def _deleted_on_error(environment: Environment) -> AsyncIterator[Environment]:
    try:
        yield environment
    except BaseException:
        await environment.delete()
        raise


async def _entrypoint(box: AsyncSandbox) -> list[str]:
    """Docker passes a service's command to its image's ENTRYPOINT, which may start servers."""
    base = box.info.template
    if digest := box.info.image_digest:
        if digest not in _entrypoints:  # Ask the registry once, not for each sample.
            _entrypoints[digest] = await _inspect_entrypoint(str(references.parse(base)))
        return _entrypoints[digest]
    return await _inspect_entrypoint(base)


async def _inspect_entrypoint(base: str) -> list[str]:
    return (await recipes.base_config(Api(AsyncIo(), None, None), base, "eval")).entrypoint
