"""A node whose disk is under its margin."""

from contextlib import closing

import httpx
import pytest

from spacebox import CapacityError
from tests.support.cluster.remote import RemoteHome, Services
from tests.support.home import eventually

pytestmark = pytest.mark.cluster

TOKEN = "0123456789abcdef" * 2


class FullNode(RemoteHome):
    def answers(self):
        """It serves, ready or not."""
        assert self.process.poll() is None, self.log
        try:
            return "spacebox_node_serving 1" in self.get("/metrics").text
        except httpx.TransportError:
            return False

    def get(self, path):
        headers = {"authorization": f"Bearer {TOKEN}"}
        return httpx.get(self.health_url + path, headers=headers, trust_env=False)


def test_it_is_not_ready_and_gets_no_sandbox(tmp_path):
    with closing(Services(tmp_path / "services")) as services:
        node = FullNode(services, tmp_path / "home", min_free_disk_mib=2**40, metrics_token=TOKEN)
        with closing(node), node.start().http() as api:
            assert (node.get("/healthz").status_code, node.get("/readyz").status_code) == (200, 503)
            assert api.get("/readyz").status_code == 200  # The replica still serves the others.
            eventually(lambda: api.get("/admin/api/v1/nodes").json()["data"][0]["crowded"])
            with pytest.raises(CapacityError):
                node.create(wait_for_capacity=0)
