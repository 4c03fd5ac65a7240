"""Nodes and sandboxes that are only rows."""

import time

from spacebox.model.cluster import NodeProfile
from spacebox.model.ids import new_id
from spacebox.model.records import Sandbox
from spacebox.model.sandbox.lifetime import Clocks, Lifetime
from spacebox.model.sandbox.spec import NodeInfo, SandboxConfig, Shape
from spacebox.store.queries.cluster import nodes


def add_node(tx, name, memory_mib=4096, vcpu=4, kind="a", accelerator="tcg", obstacle=None):
    info = NodeInfo(name, "qemu", accelerator, memory_mib, 64, obstacle, {})
    nodes.put(tx, NodeProfile(info, name, "example.com:7070", "x86_64", vcpu, kind))
    return name


def new_sandbox(owner, vcpu=1, memory_mib=448, template="seed", **config):
    now = time.time()
    return Sandbox(
        id=new_id("sbx"),
        organization_id=owner,
        config=SandboxConfig(template=template, shape=Shape(vcpu, memory_mib, 4096), **config),
        created_at=now,
        updated_at=now,
        lifetime=Lifetime(),
        clocks=Clocks.all_at(now),
    )
