"""When a call runs the actions of its schedule.

                        during the call               when autograd reaches the stages
FORWARD                 all (there are only F's)      never happens
FORWARD_THEN_BACKWARD   the forward actions           the backward actions
FUSED                   all                           none: it only collects the gradients
TWO_PASS                the forward actions,          all
                        keeping nothing
"""

from __future__ import annotations

from enum import Enum, auto

from fxpipe.partition.plan import Plan
from fxpipe.partition.schedule.actions import forwards_first


class CallMode(Enum):
    """How a call divides its schedule between the forward pass and the backward pass."""

    FORWARD = auto()  # nothing needs a gradient
    FORWARD_THEN_BACKWARD = auto()  # `pipe(x)`, or a loss that is not linear
    FUSED = auto()  # `train_step` with a linear loss, whose gradient is known beforehand
    TWO_PASS = auto()  # a loss that is not linear, under a schedule such as 1F1B

    @classmethod
    def of(cls, plan: Plan, linear_loss: bool) -> CallMode:
        """`linear_loss`: the call is a `train_step` whose loss is linear in the stages' results."""
        if not plan.backward:
            return cls.FORWARD
        if linear_loss:
            return cls.FUSED
        return cls.FORWARD_THEN_BACKWARD if forwards_first(plan.actions) else cls.TWO_PASS

    @property
    def has_backward(self) -> bool:
        return self is not CallMode.FORWARD
