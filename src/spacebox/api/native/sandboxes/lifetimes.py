"""The fields that say what happens to a sandbox unasked."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from spacebox.api.common import fields
from spacebox.model.errors import InvalidRequestError
from spacebox.model.sandbox.lifecycle import Action
from spacebox.model.sandbox.lifetime import Condition, IdlePolicy, IdleStage, Lifetime, Use

_ACTIONS = ("none", "pause", "suspend", "stop", "delete")
_KINDS = {
    "access_idle": ("inactivity", "access"),
    "command_idle": ("inactivity", "command"),
    "guest_activity": ("guest_activity", None),
}


class Wake(fields.Body):
    on: Annotated[list[Use], Field(max_length=2, default_factory=list)]


class ConditionSet(fields.Body):
    kind: Literal["inactivity", "guest_activity"]
    activity_source: Use | None = None
    max_guest_idle_extension: fields.Duration | None = None


class AutoStage(fields.Body):
    condition_set: Condition
    at: fields.Duration
    action: Literal["none", "pause", "suspend", "stop", "delete"]


class AutoLifecycle(fields.Body):
    wake: Wake | None = None
    condition_sets: dict[Condition, ConditionSet] = Field(default_factory=dict)
    stages: Annotated[list[AutoStage], Field(max_length=100, default_factory=list)]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name, each in self.condition_sets.items():
            if (each.kind, each.activity_source) != _KINDS[name]:
                raise ValueError(f"condition_sets.{name} has the wrong kind or activity_source")
            if each.max_guest_idle_extension and name != "guest_activity":
                raise ValueError("only guest_activity takes max_guest_idle_extension")
        last: dict[str, AutoStage] = {}
        for index, stage in enumerate(self.stages):
            if stage.condition_set not in self.condition_sets:
                raise ValueError(f"stages[{index}] names a set that condition_sets lacks")
            before, last[stage.condition_set] = last.get(stage.condition_set), stage
            if before and (
                stage.at <= before.at
                or _ACTIONS.index(stage.action) < _ACTIONS.index(before.action)
            ):
                raise ValueError(
                    f"stages[{index}] must be later than the one before, and no milder"
                )
        return self

    def as_policy(self) -> IdlePolicy:
        acting = [each for each in self.stages if each.action != "none"]
        guest = self.condition_sets.get("guest_activity")
        return IdlePolicy(
            tuple(IdleStage(each.condition_set, each.at, Action(each.action)) for each in acting),
            tuple(self.wake.on) if self.wake else (),
            guest.max_guest_idle_extension if guest else None,
            wake_chosen=self.wake is not None,
        )


class LifetimeFields(fields.Body):
    idle_timeout: fields.WholeSeconds | None = None
    idle_action: Literal["suspend", "delete"] | None = None
    auto_lifecycle: AutoLifecycle | None = None
    max_lifetime: fields.Duration | None = None
    max_lifetime_action: Literal["suspend", "delete"] = "suspend"
    suspended_expiry: fields.Duration | None = None

    def lifetime(self, default: Lifetime) -> Lifetime:
        idle = default.idle
        if self.auto_lifecycle:
            if self.idle_timeout or self.idle_action:
                message = "auto_lifecycle can't stand beside idle_timeout or idle_action"
                raise InvalidRequestError(message, field="auto_lifecycle")
            idle = self.auto_lifecycle.as_policy()
        elif self.idle_timeout:
            stage = IdleStage(
                "access_idle", self.idle_timeout, Action(self.idle_action or "suspend")
            )
            idle = IdlePolicy((stage,), ("access",) if stage.action is Action.SUSPEND else ())
        elif self.idle_action:
            raise InvalidRequestError("idle_action needs an idle_timeout", field="idle_action")
        if self.max_lifetime_action == "delete" and not (self.max_lifetime or default.max_lifetime):
            message = "max_lifetime_action needs a max_lifetime, since this server has no default"
            raise InvalidRequestError(message, field="max_lifetime_action")
        return Lifetime(
            idle,
            self.max_lifetime or default.max_lifetime,
            Action(self.max_lifetime_action),
            self.suspended_expiry or default.suspended_expiry,
        )
