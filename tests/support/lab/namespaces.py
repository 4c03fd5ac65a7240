"""The lab's addresses, and three more that only the tests use."""

from spacebox.verify.lab.namespaces import Namespace
from spacebox.verify.lab.world import HOST, INWARD, V6, A, F

__all__ = ["HOST", "INWARD", "LISTED", "MIRROR", "PROXY", "V6", "A", "F", "Namespace"]

PROXY, LISTED, MIRROR = "11.22.33.40", "10.9.8.7", "10.7.7.7"
