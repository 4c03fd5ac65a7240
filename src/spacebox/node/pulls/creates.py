"""Creates sandboxes from images, and keeps track of those that are waiting for theirs."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import attrs

from spacebox.model.errors import ConflictError
from spacebox.model.sandbox.spec import ImageSource, SandboxConfig
from spacebox.model.templates.references import ImagePull
from spacebox.node.pulls.puller import Puller
from spacebox.node.sandbox.hosted import HostedSandbox
from spacebox.node.sandbox.launcher import Launcher
from spacebox.node.storage.base_snapshots import BaseSnapshots
from spacebox.util.vault import EnvVault


@attrs.frozen(kw_only=True)
class ImageCreates:
    _puller: Puller
    _launcher: Launcher
    _bases: BaseSnapshots
    _vault: EnvVault
    # By sandbox, the last line of its pull's progress.
    progress: dict[str, str] = attrs.Factory(dict)
    # By sandbox, a timeout that expires only if its pull is cancelled.
    _waits: dict[str, asyncio.Timeout] = attrs.Factory(dict)

    async def create(
        self, directory: Path, config: SandboxConfig, source: ImageSource
    ) -> HostedSandbox:
        sandbox_id, bases_before = directory.name, self._bases.count_built
        report = partial(self.progress.__setitem__, sandbox_id)
        image = self._puller.image(self._pull_of(config.template, source), report)
        try:
            async with AsyncExitStack() as stack:
                try:
                    async with asyncio.timeout(None) as self._waits[sandbox_id]:
                        pulled = await stack.enter_async_context(image)
                except TimeoutError:
                    raise ConflictError("the sandbox was deleted during its pull") from None
                finally:
                    del self._waits[sandbox_id]
                if self._bases.is_missing(pulled[0], config.shape):
                    report("booting the image for the first time")
                return await self._launcher.create(directory, config, pulled)
        finally:
            self.progress.pop(sandbox_id, None)
            if self._bases.count_built != bases_before:
                await self._puller.trim()

    def cancel_pull(self, sandbox_id: str) -> None:
        if (wait := self._waits.get(sandbox_id)) and not wait.expired():
            wait.reschedule(0)

    def _pull_of(self, reference: str, source: ImageSource) -> ImagePull:
        login = self._vault.open(source.sealed_login)
        return ImagePull(
            owner=source.owner,
            reference=reference,
            login=(login["username"], login["password"]) if login else None,
            always_check=source.always_check,
            quota_mib=source.quota_mib,
        )
