"""Routes for warm pools. They serve every organization, so only the operator's may use them."""

from typing import Annotated, Self

from fastapi import APIRouter, Depends
from pydantic import BaseModel, ConfigDict, Field, model_validator

from spacebox.api.common.context import Call, Context, operator_only
from spacebox.api.native.paging import Page
from spacebox.model.ids import new_uuid
from spacebox.model.records import Pool
from spacebox.model.sandbox.spec import MIN_DISK_MIB, MIN_MEMORY_MIB, PoolSpec, Shape

router = APIRouter(prefix="/admin/api/v1", tags=["admin"], dependencies=[Depends(operator_only)])

Slots = Annotated[int, Field(ge=0, le=1000)]
Rate = Annotated[int, Field(ge=1, le=64)]


class _Pool(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    template_name: Annotated[str, Field(max_length=255)]
    vcpu: Annotated[int, Field(ge=1)] | None = None
    memory_mib: Annotated[int, Field(ge=MIN_MEMORY_MIB)] | None = None
    disk_mib: Annotated[int, Field(ge=MIN_DISK_MIB)] | None = None
    enabled: bool = True

    async def shape(self, call: Call) -> Shape:
        asked = self.model_dump(include={"vcpu", "memory_mib", "disk_mib"}, exclude_none=True)
        return await call.services.pools.shape_for(self.template_name, asked)


class FixedPool(_Pool):
    content_hash: str | None = None
    target_ready_slots: Slots
    refill_per_tick: Rate = 1
    max_warming_slots: Rate = 1


class PoolPolicy(_Pool):
    """A pool that holds as many VMs as were asked for in the last minute, within these bounds."""

    min_ready_slots: Slots
    max_ready_slots: Slots
    retain_releases: Rate = 1

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.min_ready_slots > self.max_ready_slots:
            raise ValueError("min_ready_slots is above max_ready_slots")
        return self


class WarmPool(BaseModel):
    id: str
    template_name: str
    vcpu: int
    memory_mib: int
    disk_mib: int
    enabled: bool
    ready_slots: int
    target_ready_slots: int | None
    min_ready_slots: int
    max_ready_slots: int
    refill_per_tick: int
    max_warming_slots: int
    retain_releases: int | None

    @classmethod
    def of(cls, pool: Pool, ready: int) -> Self:
        spec = pool.spec
        return cls(
            id=pool.id,
            template_name=spec.template,
            **vars(spec.shape),
            enabled=pool.enabled,
            ready_slots=ready,
            target_ready_slots=None if pool.retain_releases else spec.least,
            min_ready_slots=spec.least,
            max_ready_slots=spec.most,
            refill_per_tick=spec.per_tick,
            max_warming_slots=spec.warming_at_once,
            retain_releases=pool.retain_releases,
        )


async def _views(call: Call) -> list[WarmPool]:
    return [WarmPool.of(*each) for each in await call.services.pools.all()]


async def _put(call: Call, pool: Pool) -> WarmPool:
    kept = await call.services.pools.put(pool)
    return next((each for each in await _views(call) if each.id == kept.id), WarmPool.of(kept, 0))


@router.get("/warm-pools", operation_id="listWarmPools")
async def list_pools(call: Context) -> Page[WarmPool]:
    return Page(data=await _views(call), next_cursor=None)


@router.put("/warm-pools", operation_id="putWarmPool")
async def put_pool(body: FixedPool, call: Context) -> WarmPool:
    spec = PoolSpec(
        template=body.template_name,
        shape=await body.shape(call),
        least=body.target_ready_slots,
        most=body.target_ready_slots,
        per_tick=body.refill_per_tick,
        warming_at_once=body.max_warming_slots,
    )
    return await _put(call, Pool(new_uuid(), spec, body.enabled, None, body.content_hash))


@router.delete("/warm-pools/{pool_id}", status_code=204, operation_id="deleteWarmPool")
async def delete_pool(pool_id: str, call: Context) -> None:
    await call.services.pools.delete(pool_id)


@router.get("/warm-pool-policies", operation_id="listWarmPoolPolicies")
async def list_pool_policies(call: Context) -> Page[WarmPool]:
    return Page(
        data=[each for each in await _views(call) if each.retain_releases], next_cursor=None
    )


@router.put("/warm-pool-policies", operation_id="putWarmPoolPolicy")
async def put_pool_policy(body: PoolPolicy, call: Context) -> WarmPool:
    spec = PoolSpec(
        body.template_name, await body.shape(call), body.min_ready_slots, body.max_ready_slots
    )
    return await _put(call, Pool(new_uuid(), spec, body.enabled, body.retain_releases))
