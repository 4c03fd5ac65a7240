"""The contracts for the lifecycle and for volumes, on the in-memory runtime."""

import pytest

pytest.register_assert_rewrite("tests.contract.test_lifecycle", "tests.contract.test_volumes")

from tests.contract.test_lifecycle import *  # noqa: E402, F403
from tests.contract.test_volumes import *  # noqa: E402, F403

pytestmark = pytest.mark.in_memory
