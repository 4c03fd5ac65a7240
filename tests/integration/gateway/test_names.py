"""Synthetic addresses go wherever the guest's memory goes."""

import os
from contextlib import contextmanager
from ipaddress import IPv4Network

import pytest

from spacebox.gateway.dns.synthetic_ips import SyntheticIps

POOL = IPv4Network("198.18.0.0/15")


@contextmanager
def synthetic_ips_of(server, box):
    fd = os.open(server.paths.sandboxes / box.id / "names", os.O_RDWR | os.O_CREAT)
    yield SyntheticIps(fd)
    os.close(fd)


@pytest.mark.in_memory
def test_a_rollback_brings_back_a_name_that_was_forgotten_since(server, fresh):
    with synthetic_ips_of(server, fresh) as synthetic_ips:
        address = synthetic_ips.address_for("old.test", POOL, 1)
        snapshot = fresh.checkpoint()
        synthetic_ips.address_for("new.test", POOL, 1)
        assert synthetic_ips.name_at(address) is None
    fresh.rollback(snapshot)
    with synthetic_ips_of(server, fresh) as synthetic_ips:
        assert synthetic_ips.name_at(address) == "old.test"
