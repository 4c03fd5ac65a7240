import pytest

from tests.system.verify.running import Verifier


@pytest.fixture
def verifier(tmp_path):
    return Verifier(tmp_path)
