"""Writing a removal into a model's weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sca import method
from sca.anchoring.hooks import HookMode, SiteHooks
from sca.anchoring.sites import CHANNELS_FIRST, find_hf_models, get_submodules, use_eval_mode
from sca.settings.errors import ScaError

# The last part of the name of every module that adds to the residual stream: in GPT-2, and in Llama and its like.
WRITER_NAMES = ("wte", "wpe", "c_proj", "embed_tokens", "o_proj", "down_proj")
MIN_ALPHA_TOLERANCE = 1e-4  # on |α| after baking; the weights' precision raises it


def _find_writers(model: nn.Module) -> list[str]:
    writers = [name for name, _ in model.named_modules() if name.rpartition(".")[2] in WRITER_NAMES]
    if not writers:
        raise ScaError(
            f"writers: there is a default for models like GPT-2 and Llama, but not for a {type(model).__name__}. "
            "Give `writers`: the name of every module or parameter whose output is added to the residual stream."
        )
    return writers


def _get_output_major_weights(name: str, module: nn.Module) -> list[Tensor]:
    """Return views of the parameters of `module`, each with its output dimension first."""
    parameters = dict(module.named_parameters())
    weights: list[Tensor] = list(parameters.values())
    if set(parameters) <= {"weight", "bias"} and all(weight.is_floating_point() for weight in weights):
        if isinstance(module, (nn.Linear, *CHANNELS_FIRST)):
            return weights
        # GPT-2's Conv1D is a transposed Linear.
        if isinstance(module, nn.Embedding) or type(module).__name__ == "Conv1D":
            return [weight.movedim(-1, 0) for weight in weights]
    raise ScaError(
        f"writers: {name!r} is a {type(module).__name__}, and bake can rewrite only plain linear, convolutional and "
        "embedding layers. Undo any quantisation first."
    )


def _check_adapters_merged(model: nn.Module) -> None:
    if any(hasattr(type(module), "get_base_layer") for module in model.modules()):
        raise ScaError(
            "bake: the model has PEFT adapters, and saving those would omit the baked weights. "
            "Call `model = model.merge_and_unload()` first; the anchor stays attached."
        )


def _get_default_check_function(hooks: SiteHooks) -> Callable[[], Any]:
    """Return a function that runs the sites: on a text model's dummy inputs, or on the model's last inputs."""
    for hf_model in find_hf_models(hooks.model, hooks.modules.values()):
        if hf_model.main_input_name == "input_ids":
            inputs = {name: value.to(hf_model.device) for name, value in hf_model.dummy_inputs.items()}
            return lambda: hf_model(**inputs)
    if hooks.last_inputs is None:
        raise ScaError("check_fn: bake checks its result on a forward pass; run the model first, or give `check_fn`.")
    arguments, keywords = hooks.last_inputs
    return lambda: hooks.model(*arguments, **keywords)


def _check_alignment(hooks: SiteHooks, indices: list[int], check_fn: Callable[[], Any], tolerance: float) -> None:
    """Raise an error unless |α| of the concepts with `indices` is within `tolerance` of 0 in `check_fn`'s pass."""
    hooks.features = {}
    with use_eval_mode(hooks.model), hooks.use_mode(HookMode()):
        check_fn()
    for site, alpha in zip(hooks.modules, hooks.compute_alphas(), strict=True):
        residual = alpha[..., indices].nan_to_num().abs().max().item()
        if residual > tolerance:
            raise ScaError(
                f"writers: |α| at the site {site!r} would still be {residual:.2g}, so the weights are unchanged. "
                "Each site must be the sum of the outputs of `writers`, with no norm or nonlinearity after it."
            )


def _untie_weights(model: nn.Module, writers: dict[str, nn.Module], originals: dict[nn.Parameter, Tensor]) -> None:
    """Give each module that shares a parameter with `writers`, such as a tied readout, that parameter's original."""
    writer_weights = {weight for module in writers.values() for weight in module.parameters()}
    for module in set(model.modules()) - set(writers.values()):
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight in writer_weights:
                setattr(module, name, nn.Parameter(originals[weight].to(weight.device), weight.requires_grad))
                for hf_model in find_hf_models(model, [module]):
                    hf_model.config.tie_word_embeddings = False


@torch.no_grad()
def bake_removal(
    hooks: SiteHooks,
    indices: list[int],
    directions: Tensor | None,
    writers: Sequence[str] | None,
    check_fn: Callable[[], Any] | None,
) -> None:
    """Remove the concepts with `indices` from the output of `writers`. An error changes nothing.

    `directions` [concept, D] are orthonormal, or None for the axes. A writer names a module or a parameter [..., D].
    """
    model = hooks.model
    _check_adapters_merged(model)
    if writers is None:
        writers = _find_writers(model)
    names = [writers] if isinstance(writers, str) else list(writers)
    parameters = dict(model.named_parameters())
    modules = get_submodules(model, [name for name in names if name not in parameters], "writers")
    weights = [weight for name, module in modules.items() for weight in _get_output_major_weights(name, module)]
    weights += [parameters[name].movedim(-1, 0) for name in names if name in parameters]
    widths = {len(weight) for weight in weights} | (set() if directions is None else {directions.shape[1]})
    if len(widths) != 1:
        raise ScaError(f"writers: expected one output width, got the widths {sorted(widths)}.")
    check_fn = check_fn or _get_default_check_function(hooks)
    tolerance = max(MIN_ALPHA_TOLERANCE, *(2 * torch.finfo(weight.dtype).eps for weight in weights))

    edited_parameters = [weight for module in modules.values() for weight in module.parameters()]
    edited_parameters += [parameters[name] for name in names if name in parameters]
    originals = {weight: weight.to("cpu", copy=True) for weight in edited_parameters}
    try:
        for weight in weights:
            if directions is None:
                weight[indices] = 0
            else:
                outputs = weight.movedim(0, -1)  # [..., D]
                outputs.copy_(method.edit("remove", outputs.float(), directions.to(weight.device)))
        _check_alignment(hooks, indices, check_fn, tolerance)
    except BaseException:
        for parameter, original in originals.items():
            parameter.copy_(original)
        raise
    _untie_weights(model, modules, originals)
