import base64
import json
import shutil

import pytest

from tests.integration.node.builds.helpers import BuildingHome
from tests.support import oci


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    with oci.Registry(tmp_path_factory.mktemp("registry"), login=True) as running:
        yield running


@pytest.fixture(scope="session")
def shared_shop(tmp_path_factory, registry):
    directory = tmp_path_factory.mktemp("templates")
    shop = BuildingHome(directory / "home", **registry.settings)
    shop.start().build_base(directory)
    yield shop
    shop.delete_all_and_check()
    shop.close()
    shutil.rmtree(directory)


@pytest.fixture
def shop(shared_shop):
    """A server with the template `busybox`. A build must leave no VM or scratch file behind."""
    yield shared_shop
    shared_shop.delete_all_and_check()
    assert list(shared_shop.paths.builds.iterdir()) == []
    assert shared_shop.jailed_programs() <= 1  # The gateway.


@pytest.fixture
def logged_in(registry, tmp_path, monkeypatch):
    auth = base64.b64encode(":".join(oci.LOGIN).encode()).decode()
    (tmp_path / "auth.json").write_text(json.dumps({"auths": {registry.address: {"auth": auth}}}))
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "auth.json"))
