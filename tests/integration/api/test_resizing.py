"""The API's rules for resizing a sandbox."""

import json
from contextlib import closing

import pytest

from spacebox import (
    CapacityError,
    FailedPreconditionError,
    InvalidRequestError,
    QuotaExceededError,
    Sandbox,
)
from tests.integration.api.tenants import Tenant
from tests.support.home import WAIT

pytestmark = pytest.mark.in_memory


def seen(box):
    """Its vCPUs, and nine tenths of its memory and disk, as the guest has them."""
    words = box.run("nproc; free -m; df -m /").check().stdout.split()
    return int(words[0]), int(words[8]) * 10 // 9, int(words[-1]) * 10 // 9


def test_space_s_patch_says_when_each_change_takes_effect(server, api):
    box = server.create(memory_mib=200, disk_mib=100)
    body = {"resources": {"vcpu": 2, "memory_mib": 400, "disk_mib": 200}}
    operation = api.patch(f"/v1/sandboxes/{box.id}", json=body, headers=WAIT).json()["operation"]
    effects = {"vcpu": "next_boot", "memory_mib": "next_boot", "disk_mib": "now"}
    assert (operation["kind"], operation["result"]["takes_effect"]) == ("update_sandbox", effects)
    box.suspend()
    box.boot()
    assert seen(box) == (1, 200, 200)
    box.pause()
    assert box.resize(disk_mib=300) == {"disk_mib": "next_wake"}
    box.wake()
    assert seen(box) == (1, 200, 300)
    box.stop()
    box.wake()
    assert (seen(box), box.info.vcpu, box.info.next_boot_resources) == ((2, 400, 300), 2, None)


def test_a_rollback_keeps_the_larger_disk_and_waits_for_a_boot_with_the_rest(server):
    snapshot = (box := server.create(memory_mib=200, disk_mib=100)).checkpoint()
    box.stop()
    assert box.resize(memory_mib=400, disk_mib=200) == dict.fromkeys(
        ("memory_mib", "disk_mib"), "next_boot"
    )
    box.boot()
    box.rollback(snapshot)
    assert (seen(box), box.info.memory_mib) == ((1, 200, 200), 200)
    assert box.info.next_boot_resources["memory_mib"] == 400


def test_a_snapshot_of_the_disk_alone_takes_any_shape_that_holds_it(server):
    with_memory = (box := server.create(memory_mib=200, disk_mib=100)).checkpoint()
    box.stop()
    disk_only = box.checkpoint()
    assert seen(server.create(snapshot=disk_only, vcpu=2, memory_mib=400, disk_mib=200)) == (
        2,
        400,
        200,
    )
    with pytest.raises(InvalidRequestError, match="saved with memory_mib 200"):
        server.create(snapshot=with_memory, memory_mib=400)
    for shrink in (
        lambda: server.create(snapshot=disk_only, disk_mib=50),
        lambda: box.resize(disk_mib=50),
    ):
        with pytest.raises(InvalidRequestError, match="can't shrink"):
            shrink()


def test_quotas_limits_and_capacity_are_checked(make_home):
    home = make_home(capacity_memory_mib=2048).start()
    with closing(Tenant(home, memory_mib=1024, storage_mib=500)) as tenant:
        box = Sandbox.create(disk_mib=100, url=home.url, token=tenant.key)
        for resources in ({"memory_mib": 1500}, {"disk_mib": 600}):
            with pytest.raises(QuotaExceededError):
                box.resize(**resources)
        with pytest.raises(InvalidRequestError, match="at most 8192"):
            box.resize(memory_mib=9000)
        tenant.limit(memory_mib=None)
        home.create(memory_mib=1024)
        with pytest.raises(CapacityError):
            box.resize(memory_mib=1500)
        assert (box.refresh().disk_mib, box.info.next_boot_resources) == (100, None)


def test_an_earlier_release_s_disk_is_refused_by_name(make_home):
    box = (home := make_home().start()).create(disk_mib=100)
    box.stop()
    home.kill()
    file = home.paths.sandboxes / box.id / "sandbox.json"
    file.write_text(
        json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != "can_grow"})
    )
    home.start()
    with pytest.raises(FailedPreconditionError, match="spacebox template commit"):
        box.resize(disk_mib=200)
    with pytest.raises(FailedPreconditionError, match="earlier release"):
        home.create(snapshot=box.checkpoint(), disk_mib=200)
    box.boot()
    assert (box.info.disk_mib, seen(box)[2]) == (100, 100)


def test_a_resize_that_names_nothing_is_refused(server, api):
    box = server.create()
    assert (
        api.patch(f"/v1/sandboxes/{box.id}", json={"resources": {"disk_gib": 8}}).status_code == 400
    )
    with pytest.raises(InvalidRequestError, match="give vcpu, memory_mib or disk_mib"):
        box.resize()
