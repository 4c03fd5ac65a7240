"""A build's VM writes within its organization's storage quota."""

import hashlib
from contextlib import closing

import pytest

from spacebox import BuildError, Template
from tests.integration.api.tenants import ADMIN, Tenant
from tests.integration.node.builds.helpers import recipe
from tests.support import oci


def test_a_step_that_writes_past_the_quota_is_ended(shop, tmp_path):
    with closing(Tenant(shop, storage_mib=32)) as tenant:
        where = {"url": shop.url, "token": tenant.key}
        archive = oci.docker_archive(tmp_path / "image.tar", oci.Image([oci.busybox_layer()], {}))
        digest = hashlib.sha256(data := archive.read_bytes()).hexdigest()
        tenant.api.put(f"{ADMIN}/blobs/{digest}", content=data).raise_for_status()
        filling = recipe("yes | head -c 40000000 > /big; sync; sleep 600")
        filling["origin"] = {"from_archive": {"blob_sha256": digest}}
        with pytest.raises(BuildError, match=r"storage_mib.*build cache"):
            Template.build("filler", recipe=filling, on_log=(log := []).append, **where)
        assert "/big" in "".join(log)
        Template.prune(**where)
        assert tenant.call("GET", "/v1/organization")["usage"]["storage_mib"] == 0


def test_a_start_command_gets_no_more_room_than_the_quota(shop, tmp_path):
    archive = oci.docker_archive(tmp_path / "image.tar", oci.Image([oci.busybox_layer()], {}))
    with closing(Tenant(shop, storage_mib=32)) as tenant:
        where = {"url": shop.url, "token": tenant.key}
        with pytest.raises(BuildError, match="must fit in the organization's quota"):
            Template.build("served", archive=archive, start="yes > /big", **where)
