"""Reading and patching a model's activations, under TransformerLens's names and in its layouts."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from sca.settings.errors import ScaError, describe_unknown
from sca.tasks.colour.model.layers import Block
from sca.tasks.colour.model.ngpt import NGPT
from sca.tasks.colour.model.reference import Sublayers
from sca.tasks.colour.settings.recipe import ModelConfig

NameFilter = str | Iterable[str] | Callable[[str], bool] | None
ForwardHooks = Iterable[tuple[NameFilter, Callable[..., Tensor | None]]]
HEAD_MAJOR_NAMES = ("attn.hook_q", "attn.hook_k", "attn.hook_v", "attn.hook_z")  # [B, head, T, ...] in the reference
BLOCK_NAMES = (
    *("hook_resid_pre", *HEAD_MAJOR_NAMES, "attn.hook_attn_scores", "attn.hook_pattern", "attn.hook_result"),
    *("hook_attn_out", "hook_resid_mid", "mlp.hook_pre", "mlp.hook_post", "hook_mlp_out", "hook_resid_post"),
)


class HookPoint(NamedTuple):
    """The argument `hook` of a hook function."""

    name: str


class _HookedSublayers(Sublayers):
    """The reference sublayers of one block, which pass each activation through `apply_hooks`."""

    def __init__(self, shape: ModelConfig, block_index: int, apply_hooks: Callable[[str, Tensor], Tensor]) -> None:
        super().__init__(shape)
        self.prefix = f"blocks.{block_index}."
        self.apply_hooks = apply_hooks

    def visit_activation(self, name: str, x: Tensor) -> Tensor:
        if name in HEAD_MAJOR_NAMES:
            return self.apply_hooks(self.prefix + name, x.transpose(1, 2)).transpose(1, 2)
        return self.apply_hooks(self.prefix + name, x)

    def project_heads(self, z: Tensor, w_out: Tensor) -> Tensor:
        head_results = torch.einsum("bhte,hed->bthd", z, w_out.unflatten(0, (-1, self.shape.head_width)))
        return self.visit_activation("attn.hook_result", head_results).sum(2)

    def apply_attention(self, h: Tensor, weight: Tensor, gain: Tensor, context: Any) -> Tensor:
        h = super().apply_attention(self.visit_activation("hook_resid_pre", h), weight, gain, context)
        return self.visit_activation("hook_resid_mid", h)


def _select_names(name_filter: NameFilter, block_count: int) -> list[str]:
    names = ["hook_embed", *(f"blocks.{index}.{name}" for index in range(block_count) for name in BLOCK_NAMES)]
    if name_filter is None or callable(name_filter):
        return list(filter(name_filter, names))
    selected = [name_filter] if isinstance(name_filter, str) else list(name_filter)
    for name in selected:
        if name not in names:
            raise ScaError(describe_unknown("activation", name, names))
    return selected


def run_with_hooks(model: NGPT, tokens: Tensor, fwd_hooks: ForwardHooks) -> Tensor:
    """Return the logits [B, T, V] of `tokens`, with each function of `fwd_hooks` applied to its activations."""
    hooks = [(_select_names(name_filter, len(model.blocks)), function) for name_filter, function in fwd_hooks]

    def apply_hooks(name: str, x: Tensor) -> Tensor:
        for function in (function for names, function in hooks if name in names):
            x = x.clone()  # so that a hook may write to it in place
            patched = function(x, hook=HookPoint(name))
            if patched is not None and getattr(patched, "shape", None) != x.shape:
                actual = list(patched.shape) if isinstance(patched, Tensor) else type(patched).__name__
                raise ScaError(f"the hook on {name} must return None or a tensor {list(x.shape)}, got {actual}.")
            x = x if patched is None else patched
        return x

    def visit_slice(slice_index: int, h: Tensor) -> Tensor:
        return apply_hooks(f"blocks.{slice_index - 1}.hook_resid_post", h) if slice_index else h

    with ExitStack() as cleanup:
        cleanup.enter_context(model.embedding.register_forward_hook(lambda _, __, h: apply_hooks("hook_embed", h)))
        for index, block in enumerate(cast(Iterable[Block], model.blocks)):
            sublayers = _HookedSublayers(model.shape, index, apply_hooks)
            for layer, function in ((block.attention, sublayers.apply_attention), (block.mlp, sublayers.apply_mlp)):
                cleanup.callback(setattr, layer, "function", layer.function)
                layer.function = function
        logits: Tensor = model(tokens, visit_slice)
    return logits
