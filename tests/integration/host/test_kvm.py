from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from spacebox.config.settings import Settings
from spacebox.host.artifact_cache import ArtifactCache
from spacebox.node import runtime_probe
from spacebox.runtime.base import VmError


@pytest.mark.parametrize(
    ("complaint", "note", "trials"),
    [
        ("Could not access KVM kernel module: Permission denied", "KVM is not permitted", 2),
        ("Error creating KVM object: Operation not permitted (os error 1)", "is not permitted", 2),
        ("KVM internal error. Suberror: 1", "a trial boot of vmm on KVM failed", 1),
    ],
)
def test_only_kvm_that_is_broken_is_remembered(tmp_path, complaint, note, trials):
    boots = []

    @asynccontextmanager
    async def guest(*arguments):
        boots.append(arguments)
        raise VmError(complaint)
        yield

    runtime = SimpleNamespace(name="vmm", fingerprint=())
    drivers = SimpleNamespace(accelerated=lambda _: [runtime], emulated=lambda _: "emulator")
    bench, assets = SimpleNamespace(settings=Settings(), guest=guest), SimpleNamespace(files=str)
    for _ in range(2):
        choice = runtime_probe.choose(
            drivers, assets, bench, ArtifactCache(tmp_path), lambda *_: None
        )
        assert choice.runtime == "emulator"
        assert note in choice.notes[0]
    assert len(boots) == trials
