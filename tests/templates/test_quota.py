"""A build's VM writes within its organization's storage quota."""

from contextlib import closing

import pytest

from spacebox import BuildError, Template
from tests import oci
from tests.api.tenants import Tenant
from tests.templates.helpers import recipe


def test_a_step_that_writes_past_the_quota_is_ended(shop, tmp_path):
    with closing(Tenant(shop, storage_mib=48)) as tenant:
        where = {"url": shop.url, "token": tenant.key}
        image = oci.Image([oci.busybox_layer()], {"Env": ["PATH=/bin"]})
        archive = oci.docker_archive(tmp_path / "busybox.tar", image)
        Template.build("busybox", archive=archive, **where)
        filling = recipe("busybox yes | busybox head -c 80000000 > /big; busybox sync; sleep 600")
        with pytest.raises(BuildError, match=r"storage_mib.*build cache"):
            Template.build("filler", recipe=filling, **where)
        Template.prune(**where)
        assert set(tenant.call("GET", "/v1/organization")["usage"]["storage_bytes"]) == {
            "templates"
        }
