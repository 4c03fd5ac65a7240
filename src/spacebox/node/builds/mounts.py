"""Fills and attaches the mounts of a stage's RUN steps, and keeps its caches for later builds."""

import base64
from dataclasses import replace

from spacebox.guest.builds.steps import ON_DISK, STORAGE
from spacebox.images.actions import Gather, Mount, Place
from spacebox.images.cache import key_of
from spacebox.model.errors import BuildError
from spacebox.node.builds.guest import BuildGuest
from spacebox.node.builds.workspace import Workspace

_BINDS, _SECRETS = f"{ON_DISK}/binds", f"{STORAGE}/secrets"


class StepMounts:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        # By key in the build cache, the guest's copy of each cache mount.
        self._caches: dict[str, str] = {}
        # The guest's directories that hold what only the current step needs.
        self._temporary: set[str] = set()

    async def attach(self, guest: BuildGuest, mounts: tuple[Mount, ...]) -> dict[str, str]:
        """Return the variables that hold secrets."""
        env = {}
        if mounts:
            await guest.agent.call("open_storage")
        # A mount inside another comes after it.
        for number, mount in enumerate(sorted(mounts, key=lambda each: each.target or "")):
            source = None
            if mount.type == "secret":
                if (secret := self._secret(mount)) is None:
                    continue
                if mount.env:
                    env[mount.env] = base64.b64decode(secret).decode(errors="replace")
                owner, chmod = _owner_and_mode(mount, 0o400)
                source = f"{_SECRETS}/{number}"
                await guest.place(Place(source, owner, chmod, inline_base64=secret))
                self._temporary.add(_SECRETS)
            elif mount.type == "cache":
                source = await self._cache(guest, mount)
            elif mount.content:
                await guest.place(replace(mount.content, dest=(source := f"{_BINDS}/{number}")))
                self._temporary.add(_BINDS)
            if mount.target:
                options = {"read_only": mount.read_only, "size": mount.size_bytes}
                await guest.agent.call("step_mount", source=source, target=mount.target, **options)
        return env

    async def detach(self, guest: BuildGuest) -> None:
        await guest.agent.call("step_end")
        while self._temporary:
            await guest.files.remove(self._temporary.pop(), None, None, recursive=True)

    async def save_caches(self, guest: BuildGuest) -> None:
        """If two builds use a cache at once, each has a copy, and the last to end is kept."""
        workspace = self._workspace
        for key, directory in self._caches.items():
            _, archive = await guest.gather(Gather(0, (directory,)))
            digest = await workspace.cache.receive(archive, workspace.directory)
            workspace.cache.supersede(key, digest)
            workspace.saved_mounts.add(key)

    def _secret(self, mount: Mount) -> str | None:
        """Return it in base64. For a secret that the gateway holds, that is its placeholder."""
        spec, name = self._workspace.spec, mount.id or ""
        if name in spec.secrets:
            return spec.secrets[name]
        if placeholder := spec.egress.ruleset.placeholders.get(name):
            return base64.b64encode(placeholder.encode()).decode()
        if mount.required:
            raise BuildError(f"it needs a secret; give that with --secret id={name},src=FILE")
        return None

    async def _cache(self, guest: BuildGuest, mount: Mount) -> str:
        seed = mount.content.archive if mount.content else None
        owner, chmod = _owner_and_mode(mount, 0o755)
        key = key_of("cache mount", mount.id or mount.target, owner, chmod, seed)
        directory = f"{ON_DISK}/{key}"
        if key not in self._caches:
            note = await self._workspace.recall(key)
            await guest.make_directory(f"{directory}/mounted", owner, chmod)
            if note:
                await guest.place(Place(f"{directory}/", archive=note["digest"]))
            elif seed:
                await guest.place(Place(f"{directory}/mounted/", archive=seed))
            self._caches[key] = directory
        return f"{directory}/mounted"


def _owner_and_mode(mount: Mount, default_mode: int) -> tuple[str, str]:
    return f"{mount.uid}:{mount.gid}", f"{default_mode if mount.mode is None else mount.mode:o}"
