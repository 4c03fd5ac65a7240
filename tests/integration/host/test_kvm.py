from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from spacebox.host.artifact_cache import ArtifactCache
from spacebox.runtime.base import InstanceError
from spacebox.runtime.select import Candidates, Trials


@pytest.mark.parametrize(
    ("complaint", "note", "trials"),
    [
        ("Could not access KVM kernel module: Permission denied", "KVM is not permitted", 2),
        ("Error creating KVM object: Operation not permitted (os error 1)", "is not permitted", 2),
        ("KVM internal error. Suberror: 1", "a trial boot of vmm on KVM failed", 1),
    ],
)
def test_only_kvm_that_is_broken_is_remembered(tmp_path, monkeypatch, complaint, note, trials):
    boots = []

    @asynccontextmanager
    async def guest(*arguments):
        boots.append(arguments)
        raise InstanceError(complaint)
        yield

    runtime = SimpleNamespace(name="vmm", fingerprint=())
    monkeypatch.setattr(Candidates, "_accelerated", lambda *_: [runtime])
    monkeypatch.setattr(Candidates, "_emulated", lambda *_: "emulator")
    candidates = Candidates(arch=None, jailer=None, settings=None, downloads=None, network=True)
    probe = Trials(
        results=ArtifactCache(tmp_path),
        boot=guest,
        seconds=1,
        verify_images=lambda: None,
        progress=lambda *_: None,
    )
    for _ in range(2):
        choice = candidates.choose(probe)
        assert choice.runtime == "emulator"
        assert note in choice.notes[0]
    assert len(boots) == trials
