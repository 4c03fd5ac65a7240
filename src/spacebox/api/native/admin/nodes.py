"""Routes for a cluster's nodes."""

from datetime import datetime
from typing import Literal, Self

from fastapi import APIRouter, Depends
from pydantic import BaseModel

from spacebox.api.common import fields
from spacebox.api.common.context import Context, operator_only, to_time
from spacebox.api.native.paging import Page, Paging
from spacebox.model.cluster import NodeRecord
from spacebox.model.sandbox.spec import Accelerator

router = APIRouter(
    prefix="/admin/api/v1/nodes", tags=["nodes"], dependencies=[Depends(operator_only)]
)


class Node(BaseModel):
    id: str
    name: str
    state: Literal["ready", "draining", "lost"]
    address: str
    runtime: str
    accelerator: Accelerator
    arch: str
    compatibility: str
    crowded: bool
    vcpu: int
    memory_mib: int
    used_vcpu: int
    used_memory_mib: int
    live_sandboxes: int
    joined_at: datetime

    @classmethod
    def of(cls, node: NodeRecord, **more: int) -> Self:
        profile, info = node.profile, node.profile.info
        return cls(
            id=node.id,
            name=profile.name,
            state="draining" if node.drain and node.state == "ready" else node.state,
            address=profile.address,
            runtime=info.runtime,
            accelerator=info.accelerator,
            arch=profile.arch,
            compatibility=profile.compatibility,
            crowded=node.crowded,
            vcpu=profile.vcpu,
            memory_mib=info.memory_mib,
            used_vcpu=node.used_vcpu,
            used_memory_mib=node.used_memory_mib + node.used_sandboxes * info.vm_overhead_mib,
            live_sandboxes=node.used_sandboxes,
            joined_at=to_time(node.joined_at),
            **more,
        )


class NodeDetail(Node):
    held_sandboxes: int


@router.get("", operation_id="listNodes")
async def list_nodes(call: Context, window: Paging) -> Page[Node]:
    """A single server has none."""
    found = [Node.of(each) for each in await call.services.nodes.all()]
    return window.page_of_all(found, lambda node: node.id)


@router.get("/{node}", operation_id="getNode")
async def get_node(node: fields.Name, call: Context) -> NodeDetail:
    record, held = await call.services.nodes.get(node)
    return NodeDetail.of(record, held_sandboxes=held)


@router.post("/{node}:drain", operation_id="drainNode")
async def drain_node(node: fields.Name, call: Context) -> NodeDetail:
    """It is empty once `held_sandboxes` is 0."""
    await call.services.nodes.set_draining(node, True)
    return await get_node(node, call)


@router.post("/{node}:resume", operation_id="resumeNode")
async def resume_node(node: fields.Name, call: Context) -> NodeDetail:
    await call.services.nodes.set_draining(node, False)
    return await get_node(node, call)


@router.delete("/{node}", status_code=204, operation_id="deleteNode")
async def delete_node(node: fields.Name, call: Context) -> None:
    await call.services.nodes.remove(node)
