"""The measurements of `Anchor.report` that need more than an edit: α over many passes, and a control's loss."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
lazy from unittest.mock import patch

import torch
from torch import Tensor, nn

from sca.anchoring.alignment import compute_alignment
from sca.anchoring.batch import parse_booleans
from sca.anchoring.hooks import SiteHooks
from sca.anchoring.sites import find_hf_models, use_eval_mode
from sca.settings.errors import ScaError


def _flatten_masks(masks: Any) -> Tensor:
    """Return one mask, or a list of masks of any shapes, as [token]."""
    parts = masks if isinstance(masks, list | tuple) else [masks]
    return torch.cat([parse_booleans(part, "mask_fn").flatten().cpu() for part in parts])


def measure_alignment(hooks: SiteHooks, run: Callable[[], float], index: int, mask: Any) -> tuple[float, list[float]]:
    """Return the result of `run`, and the mean α of concept `index` at each pulled site over all of its passes.

    `mask` covers the tokens of those passes, in order. By default it is the `attention_mask` that each was given.
    """
    sites = hooks.options.pulled
    alphas: dict[str, list[Tensor]] = {site: [] for site in sites}  # each [token]
    attention_masks: dict[str, Any] = {}

    def record_mask(site: str, module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
        attention_masks[site] = keywords.get("attention_mask")

    def record_alpha(site: str, *arguments: Any) -> None:
        alpha = compute_alignment(hooks.features[site])[..., index].cpu()
        attention_mask = attention_masks.get(site)
        if mask is None and isinstance(attention_mask, Tensor) and attention_mask.shape == alpha.shape:
            alpha = alpha[attention_mask.bool().cpu()]
        alphas[site].append(alpha.flatten())

    with ExitStack() as handles:
        for site in sites:
            module = hooks.modules[site]
            parent = [hooks.model, *find_hf_models(hooks.model, [module])][-1]  # T5's decoder has its own mask
            handles.enter_context(parent.register_forward_pre_hook(partial(record_mask, site), with_kwargs=True))
            handles.enter_context(module.register_forward_hook(partial(record_alpha, site)))
        result = run()

    means = []
    token_mask = None if mask is None else _flatten_masks(mask)
    for site, parts in alphas.items():
        if not parts:
            raise ScaError(f"loss: expected it to run the anchored model, but the site {site!r} did not run.")
        alpha = torch.cat(parts)
        if token_mask is not None and len(token_mask) != len(alpha):
            raise ScaError(f"mask_fn: expected {len(alpha)} entries, one for each token, got {len(token_mask)}.")
        means.append((alpha if token_mask is None else alpha[token_mask]).mean().item())
    return result, means


@contextmanager
def substitute_model(hooks: SiteHooks, control_model: nn.Module) -> Iterator[None]:
    """Redirect each call of the anchored model to `control_model` within the block."""
    if set(control_model.modules()) & set(hooks.modules.values()):
        raise ScaError("control_model: expected a separate model, got one that contains the anchor's sites.")
    hooks.features = {}
    with use_eval_mode(control_model), patch.object(hooks.model, "forward", control_model.__call__):
        yield
    if hooks.features:
        raise ScaError("control_model: `loss` must call the anchored module itself, not one of its submodules.")
