import pytest

from tests.verify.running import Verifier


@pytest.fixture
def verifier(tmp_path):
    return Verifier(tmp_path)
