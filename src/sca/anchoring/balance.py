"""Adaptive weights for the pull and the repulsion, so that one set of defaults suits many models.

A fixed weight fails in two ways. Losses differ in scale, between models and over a run, so both terms are weighted in
units of the task's gradient at the states. And the pull that a concept needs against the repulsion grows with its
fraction of the data, which is unknown, so the pull's gain is adjusted until labelled examples reach a target alignment.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import queue_callback

from sca.settings.errors import ScaError

GRADIENT_DECAY = 0.98  # of the exponential moving average of the task's gradient
MIN_GAIN = 0.1
MAX_UNMEASURED_COUNT = 5  # backward passes; a layer that is initialised to 0 blocks the gradient in the first few


class GainControl(NamedTuple):
    """The parameters of the feedback from labelled examples' mean α to the gain of their pull."""

    target: float
    rate: float  # the change in log(gain) per step, per unit of `target` − α
    max_gain: float  # bounds the cost to the task of an unreachable `target`


# An example with one state must align nearly all of it, or the other components still identify the concept.
# A token's state must also encode other information.
EXAMPLE_CONTROL = GainControl(target=0.999, rate=0.3, max_gain=40)
SEQUENCE_CONTROL = GainControl(target=0.93, rate=0.1, max_gain=10)


class BalancedLoss(Tensor):
    """An anchor's loss, which registers `task_hooks` on the task's loss when the two are added.

    A factor on the sum, from gradient accumulation or loss scaling, must be divided out of the measured gradient, and
    a factor on this term must not. This term's own gradient is their product; that of the task's loss is the first.
    """

    task_hooks: list[Callable[[Tensor], None]]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        values = [*args, *(kwargs or {}).values()]
        operands = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
        hooks = [hook for operand in operands if isinstance(operand, cls) for hook in operand.task_hooks]
        task_losses = []
        if func.__name__.strip("_") in ("add", "radd", "iadd", "sub", "rsub", "isub", "stack", "cat"):
            task_losses = [operand for operand in operands if type(operand) is Tensor and operand.grad_fn]
        for hook in hooks if task_losses else ():
            task_losses[0].register_hook(hook)
        result = super().__torch_function__(func, types, args, kwargs)
        if not isinstance(result, cls):
            return result
        result.task_hooks = hooks
        return result.as_subclass(Tensor) if task_losses else result


class LossBalancer:
    """`unit` is the task's gradient, Σ|h|·|∂loss/∂h| at the last site, and `gains` multiply the pulls."""

    def __init__(self, concept_count: int, device: torch.device) -> None:
        self.unit = 0.0
        self.gains = [1.0] * concept_count
        self.gradient_sum = torch.zeros((), device=device)  # the last site's backward pass adds to it
        self._measurement: Tensor | None = None  # read on the host only at the next step
        self._unmeasured_count = 0

    def attach(self, loss: Tensor) -> Tensor:
        """Return `loss`, such that the backward pass of its sum with the task's loss measures `unit`."""
        if not self.unit:
            loss.register_hook(self._count_backward_pass)
        balanced_loss = loss.as_subclass(BalancedLoss)
        balanced_loss.task_hooks = [self._start_measurement]
        return balanced_loss

    def _count_backward_pass(self, gradient: Tensor) -> None:
        self._unmeasured_count += 1

    def _start_measurement(self, loss_scale: Tensor) -> None:
        def finish_measurement() -> None:
            self._measurement = self.gradient_sum / loss_scale.sum().abs().to(self.gradient_sum.device)

        self.gradient_sum.zero_()
        queue_callback(finish_measurement)

    def update_unit(self) -> None:
        """Update `unit` from the last backward pass, if there was one."""
        value = 0.0 if self._measurement is None else self._measurement.item()
        self._measurement = None
        if not value:
            return
        self._unmeasured_count = 0
        if math.isfinite(value):  # mixed-precision loss scaling can overflow
            self.unit = GRADIENT_DECAY * self.unit + (1 - GRADIENT_DECAY) * value if self.unit else value

    def check_measured(self) -> None:
        """Raise an error if several backward passes have left `unit`, and so the anchor's loss, at 0."""
        if self._unmeasured_count >= MAX_UNMEASURED_COUNT:
            raise ScaError(
                f"balance: the task's gradient at the last site was 0 in {self._unmeasured_count} backward passes. "
                "Add `anchor.loss(...)` to a task loss that depends on that site before `backward`, or set "
                "balance=False."
            )

    def update_gain(self, index: int, mean_alpha: float, control: GainControl) -> None:
        """Raise the gain of concept `index` if `mean_alpha` is below `control.target`, and otherwise lower it."""
        gain = self.gains[index] * math.exp(control.rate * (control.target - mean_alpha))
        self.gains[index] = min(max(gain, MIN_GAIN), control.max_gain)
