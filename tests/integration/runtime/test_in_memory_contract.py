"""The lifecycle contract, on the in-memory runtime."""

import pytest

pytest.register_assert_rewrite("tests.contract.test_lifecycle")

from tests.contract.test_lifecycle import *  # noqa: E402, F403

pytestmark = pytest.mark.in_memory
