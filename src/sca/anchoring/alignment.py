"""What α needs from a site's states, as a single autograd node with few operations, to minimise its overhead."""

from typing import Any

import torch
from torch import Tensor

MIN_SQUARED_NORM = 1e-12


class FeatureFunction(torch.autograd.Function):
    """Maps states h [..., D] to themselves, and to features [..., concept + 1]: h's components, and then |h|².

    `directions` is the unit vectors [concept, D], or a number of leading axes. The backward pass adds Σ|h|·|∂loss/∂h|,
    the sensitivity of the rest of the model's loss to the states' directions, to `gradient_sum` in place.
    It needs `snapshot`, from `create_snapshot`.
    """

    @staticmethod
    def forward(
        ctx: Any, h: Tensor, snapshot: Tensor | None, directions: Tensor | int, gradient_sum: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        norm = torch.linalg.vector_norm(h.float(), dim=-1, keepdim=True)
        components = h.narrow(-1, 0, directions) if isinstance(directions, int) else h @ directions.T.to(h)
        ctx.save_for_backward(snapshot, norm)
        # Not saved tensors, which activation checkpointing would recompute after `directions` has changed.
        ctx.directions, ctx.gradient_sum = directions, gradient_sum
        return h.detach(), torch.cat([components.float(), norm * norm], -1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, grad_features: Tensor) -> tuple[Tensor, None, None, None]:
        h, norm = ctx.saved_tensors
        grad_components, grad_squared_norm = grad_features.tensor_split([-1], -1)
        grad_h = torch.addcmul(grad_output, grad_squared_norm, h, value=2)  # float32: half precision would underflow
        if isinstance(ctx.directions, int):
            grad_h.narrow(-1, 0, ctx.directions).add_(grad_components)
        else:
            grad_h.add_(grad_components @ ctx.directions.to(norm))
        if ctx.gradient_sum is not None:
            gradient_norm = torch.linalg.vector_norm(grad_output.float(), dim=-1, keepdim=True)
            ctx.gradient_sum.add_((gradient_norm * norm).nansum().to(ctx.gradient_sum.device))
        return grad_h, None, None, None


def create_snapshot(h: Tensor) -> Tensor:
    """Return a finite copy of `h`. The model may modify its states in place, and a masked state may be NaN."""
    return h.detach().nan_to_num(0, 0, 0)


def compute_alignment(features: Tensor) -> Tensor:
    """Return `sca.method.alignment` [..., concept] from the `features` of `FeatureFunction`."""
    return features[..., :-1] * features[..., -1:].clamp(min=MIN_SQUARED_NORM).rsqrt()
