"""The reference sublayers, in PyTorch. They define the model, and support every shape and device.

States are [*run, B, T, D], weights [*run, rows, D] and gains [*run], where *run is one axis for a
stack of runs and none for a single model.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sca.method.edits import remove
from sca.tasks.colour.settings.recipe import ModelConfig

ActivationHook = Callable[[int, Tensor], Tensor]  # (slice index, states) -> the states that later blocks read


@dataclass(frozen=True)
class Targets:
    """The target of each position: the token `index` if that is below V, else the distribution `table[index - V]`."""

    index: Tensor  # [run, B, T]
    table: Tensor | None = None  # [run, rows, V]


def normalise_vectors(x: Tensor) -> Tensor:
    """Return `x` with unit norm along its last axis."""
    return F.normalize(x, dim=-1)


def remove_axis(h: Tensor, axis: Tensor) -> Tensor:
    """Return the states `h` [..., D] with their component along `axis` [D] removed, renormalised."""
    return normalise_vectors(remove(h.float(), axis)).to(h.dtype)


@dataclass(frozen=True)
class AxisRemoval:
    """The `ActivationHook` of edit-aware training, which removes an axis at every slice. A back end may fuse it."""

    axis: Tensor  # [D]: a row of the identity matrix
    function: Callable[[Tensor, Tensor], Tensor] = remove_axis  # or its compiled form

    def __call__(self, slice_index: int, h: Tensor) -> Tensor:
        return self.function(h, self.axis)


def apply_linear(h: Tensor, weight: Tensor) -> Tensor:
    """Return the product [*run, B, T, rows] of each state with its run's `weight`."""
    return (h.flatten(-3, -2) @ weight.mT).unflatten(-2, h.shape[-3:-1])


def gather_rows(table: Tensor, index: Tensor) -> Tensor:
    """Return the rows of each run's `table` [*run, rows, n] at `index` [*run, B, T]."""
    run_shape = table.shape[:-2]
    row_count = table.shape[-2]
    offsets = torch.arange(0, run_shape.numel() * row_count, row_count, device=index.device).view(*run_shape, 1, 1)
    return F.embedding(index + offsets, table.flatten(0, -2))


def compute_rope_table(shape: ModelConfig, length: int) -> Tensor:
    """Return the cosines and sines [2, position, pair] of the RoPE angles for `length` positions."""
    frequency = shape.rope_base ** (-torch.arange(0, shape.head_width, 2, dtype=torch.float64) / shape.head_width)
    angle = torch.arange(length)[:, None] * frequency
    return torch.stack([angle.cos(), angle.sin()]).float()


class Sublayers:
    """The reference back end. An optimised back end overrides some of these methods and nothing else."""

    name = "plain"
    loss_scale: float | None = None  # set by back ends whose gradients could underflow
    row_multiple = 1  # T must be a multiple of this

    def __init__(self, shape: ModelConfig) -> None:
        self.shape = shape

    def prepare_attention(self, lookback: Tensor) -> Any:
        """Return the `context` of `apply_attention`. `lookback` [*run, B, T] counts the earlier visible tokens."""
        position = torch.arange(lookback.shape[-1], device=lookback.device)
        distance = position[:, None] - position  # [query, key]
        is_masked = (distance < 0) | (distance > lookback[..., None])
        return is_masked.unsqueeze(-3), compute_rope_table(self.shape, len(position)).to(lookback.device)

    def embed_tokens(self, tokens: Tensor, weight: Tensor) -> Tensor:
        """Return the states of slice 0."""
        return gather_rows(normalise_vectors(weight), tokens)

    def apply_residual(self, h: Tensor, update: Tensor) -> Tensor:
        """Interpolate from `h` towards the normalised `update` by the residual rate, and renormalise."""
        return normalise_vectors(h + (normalise_vectors(update) - h) * self.shape.rate)

    def visit_activation(self, name: str, x: Tensor) -> Tensor:
        """Return the activation `x`. `run_with_hooks` overrides this, to read or replace it."""
        return x

    def project_heads(self, z: Tensor, w_out: Tensor) -> Tensor:
        """Return the sum [*run, B, T, D] of the heads' outputs, from their values `z` [*run, B, head, T, width]."""
        return apply_linear(z.transpose(-2, -3).flatten(-2), w_out.mT)

    def apply_attention(self, h: Tensor, weight: Tensor, gain: Tensor, context: Any) -> Tensor:
        """Return the states after attention. `weight` is the rows of W_Q, W_K, W_V and W_O; `gain` is s_qk."""
        is_masked, (cos, sin) = context

        def apply_rope(x: Tensor) -> Tensor:
            even, odd = x[..., ::2], x[..., 1::2]
            return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)

        w_qkv, w_out = weight.split(3 * self.shape.width, -2)
        heads = apply_linear(h, w_qkv).unflatten(-1, (-1, self.shape.head_width)).transpose(-2, -3)
        q, k, v = heads.chunk(3, -3)  # each [*run, B, head, T, head width]
        q = self.visit_activation("attn.hook_q", q)
        k = self.visit_activation("attn.hook_k", k)
        v = self.visit_activation("attn.hook_v", v)
        scaled_q = normalise_vectors(apply_rope(q)) * gain[..., None, None, None, None]
        scores = scaled_q @ normalise_vectors(apply_rope(k)).mT
        scores = self.visit_activation("attn.hook_attn_scores", scores.masked_fill(is_masked, -torch.inf))
        pattern = self.visit_activation("attn.hook_pattern", scores.softmax(-1))
        z = self.visit_activation("attn.hook_z", pattern @ v)
        return self.apply_residual(h, self.visit_activation("hook_attn_out", self.project_heads(z, w_out)))

    def apply_mlp(self, h: Tensor, weight: Tensor, gain: Tensor) -> Tensor:
        """Return the states after the MLP. `weight` is the rows of W_in and W_out; `gain` is s_u."""
        w_in, w_out = weight.chunk(2, -2)
        hidden = self.visit_activation("mlp.hook_pre", apply_linear(h, w_in * gain[..., None, None]))
        hidden = self.visit_activation("mlp.hook_post", F.gelu(hidden, approximate="tanh"))
        return self.apply_residual(h, self.visit_activation("hook_mlp_out", apply_linear(hidden, w_out.mT)))

    def run_blocks(
        self, h: Tensor, blocks: Iterable[Any], context: Any, hook: ActivationHook | None, axis_count: int
    ) -> tuple[Tensor, Tensor]:
        """Apply `blocks` to the embeddings `h`. Return the last state and α [*run, B, slice, axis_count, T]."""
        alphas = []
        for slice_index, block in enumerate([None, *blocks]):  # slice 0 precedes the first block
            if block:
                h = block(h, context)
            if hook:
                h = hook(slice_index, h)
            h, alpha = self.read_alignment(h, axis_count)
            alphas.append(alpha.mT)
        return h, torch.stack(alphas, -3)

    def compute_logits(self, h: Tensor, weight: Tensor, gain: Tensor) -> Tensor:
        """Return the logits [*run, B, T, V]. `weight` is the readout; `gain` is s_z."""
        return apply_linear(h, weight * gain[..., None, None])

    def compute_token_losses(self, h: Tensor, weight: Tensor, gain: Tensor, targets: Targets) -> Tensor:
        """Return the cross-entropy [run, B, T] at each position."""
        log_p = self.compute_logits(h, weight, gain).log_softmax(-1)
        if targets.table is None:
            return -log_p.gather(-1, targets.index[..., None]).squeeze(-1)
        one_hot = torch.eye(weight.shape[-2], device=h.device).expand(len(h), -1, -1)
        expected = gather_rows(torch.cat([one_hot, targets.table], 1), targets.index)
        return -(expected * log_p).sum(-1)

    def compute_cross_entropy(self, h: Tensor, weight: Tensor, gain: Tensor, targets: Targets) -> Tensor:
        """Return the mean cross-entropy [run] over all positions."""
        return self.compute_token_losses(h, weight, gain, targets).mean((1, 2))

    def read_alignment(self, h: Tensor, axis_count: int) -> tuple[Tensor, Tensor]:
        """Return the states for the next block, and α [..., axis_count]: a unit vector's cosines are its components."""
        return h, h[..., :axis_count]

    def compute_matrix_norms(self, x: Tensor) -> Tensor:
        """Return the Frobenius norms [matrix] of `x` [matrix, rows, D]."""
        norms: Tensor = torch.linalg.vector_norm(x, dim=(1, 2))
        return norms

    def run_newton_schulz(self, x: Tensor, coefficients: Sequence[tuple[float, float, float]]) -> Tensor:
        """Scale each matrix of `x` [matrix, rows, D] to unit norm, then run Muon's Newton-Schulz iteration.

        Each (a, b, c) of `coefficients` maps every singular value s to a·s + b·s³ + c·s⁵.
        """
        x = x / (self.compute_matrix_norms(x)[:, None, None] + 1e-12)
        x = x.bfloat16() if x.is_cuda else x
        for a, b, c in coefficients:
            gram = torch.bmm(x.mT, x)
            polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            x = torch.baddbmm(x, x, polynomial, beta=a)
        return x
