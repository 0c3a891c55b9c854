"""Access to the submodules whose outputs are read and edited."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any

from torch import Tensor, nn

from sca.settings.errors import ScaError, describe_unknown

CHANNELS_FIRST = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
CONTAINERS = (nn.ModuleList, nn.ModuleDict)  # which are never called
PEFT_PREFIX = "base_model.model."  # PEFT adds it to every name, and a merge removes it


def unwrap_module(module: nn.Module) -> nn.Module:
    """Return the model inside any torch.compile and DistributedDataParallel wrappers of `module`."""
    if isinstance(module, nn.DataParallel):
        raise ScaError("module: hooks cannot distinguish nn.DataParallel's replicas; use DistributedDataParallel.")
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return unwrap_module(module.module)
    uncompiled = getattr(module, "_orig_mod", None)
    return unwrap_module(uncompiled) if isinstance(uncompiled, nn.Module) else module


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in evaluation mode within the block, and then restore the mode of each submodule."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training


def _match_names(modules: dict[str, nn.Module], selector: Any, setting_name: str) -> list[str]:
    """Return the names among `modules` that `selector` matches. It is a name, a glob or a module."""
    if isinstance(selector, nn.Module):
        names = [name for name, module in modules.items() if module is selector][:1]
        if not names:
            raise ScaError(f"{setting_name}: the {type(selector).__name__} is not a submodule of the model.")
        return names
    if not isinstance(selector, str):
        raise ScaError(f"{setting_name}: expected a name, a glob or a module, got {selector!r}.")
    if selector in modules:
        return [selector]
    pattern = selector.replace(PEFT_PREFIX, "").replace(".", "/")  # so that * matches one part of a name
    paths = {name: PurePosixPath(name.replace(PEFT_PREFIX, "").replace(".", "/")) for name in modules if name}
    names = [name for name, path in paths.items() if path.full_match(pattern)]
    if not names:
        raise ScaError(f"{setting_name}: {describe_unknown('module', selector, paths)}")
    return names


def get_submodules(model: nn.Module, selectors: Any, setting_name: str) -> dict[str, nn.Module]:
    """Return the submodules of `model` that `selectors` match, by name. An error starts with `setting_name`."""
    modules = dict(model.named_modules(remove_duplicate=False))
    is_single = isinstance(selectors, str | nn.Sequential) or not isinstance(selectors, Iterable)
    selected = {}
    for selector in [selectors] if is_single else selectors:
        for name in _match_names(modules, selector, setting_name):
            if isinstance(modules[name], CONTAINERS):
                raise ScaError(f"{setting_name}: {name!r} is a container, which is never called; give '{name}.*'.")
            if name in selected:
                raise ScaError(f"{setting_name}: {name!r} is listed twice.")
            selected[name] = modules[name]
    return selected


def find_hf_models(model: nn.Module, parts: Iterable[nn.Module] = ()) -> list[Any]:
    """Return the Hugging Face models within `model` that contain all of `parts`, outermost first."""
    return [
        module
        for module in model.modules()
        if hasattr(type(module), "dummy_inputs") and set(parts) <= set(module.modules())
    ]


def is_pretrained(model: nn.Module) -> bool:
    """Return whether a part of `model` came from `from_pretrained`."""
    for hf_model in find_hf_models(model):
        # A new model inherits `name_or_path` from a pretrained configuration, so check the weights too: they were
        # loaded, or (as a copy loses that flag) a norm's or a bias's entries differ.
        is_loaded = any(getattr(weight, "_is_hf_initialized", False) for weight in hf_model.parameters())
        is_trained = any(weight.ndim == 1 and (weight != weight[0]).any() for weight in hf_model.parameters())
        if hf_model.name_or_path and (is_loaded or is_trained):
            return True
    return False


def _is_block_list(module: nn.Module) -> bool:
    """Return whether `module` is a list of composite modules of one class."""
    if not isinstance(module, nn.ModuleList | nn.Sequential) or len({type(block) for block in module}) != 1:
        return False
    return bool(list(module[0].children()))


def find_sites(model: nn.Module) -> list[nn.Module]:
    """Return the largest list of blocks in `model`, after their token embedding; or else the last hidden layer."""
    block_lists: list[Any] = [module for module in model.modules() if _is_block_list(module)]
    if block_lists:
        blocks = max(block_lists, key=lambda blocks: sum(weight.numel() for weight in blocks.parameters()))
        parents = [parent for parent in find_hf_models(model) if blocks in parent.children()]
        embeddings = [
            child
            for parent in parents
            for child in parent.children()
            if isinstance(child, nn.Embedding) and child is parent.get_input_embeddings()
        ]
        return [*embeddings, *blocks]
    layers = [module for module in model.modules() if isinstance(module, (nn.Linear, *CHANNELS_FIRST))]
    if len(layers) < 2:
        raise ScaError(f"sites: a {type(model).__name__} has no list of blocks and no hidden layer; give `sites`.")
    return [layers[-2]]


def extract_states(output: Any, site: str) -> Tensor:
    """Return the `output` of `site`, or its first element if it is a tuple, list or mapping."""
    states = output
    if isinstance(output, Mapping):
        states = next(iter(output.values()), None)
    elif isinstance(output, tuple | list) and output:
        states = output[0]
    actual = type(states).__name__
    if isinstance(states, Tensor):
        if states.is_floating_point() and states.ndim >= 2:
            return states
        actual = f"a {states.dtype} tensor of shape {list(states.shape)}"
    raise ScaError(f"sites: {site!r} must return floating-point states [batch, ..., width], got {actual}.")


def replace_states(output: Any, states: Tensor) -> Any:
    """Return `output` with `states` substituted for the element that `extract_states` returns."""
    if isinstance(output, Tensor):
        return states
    if isinstance(output, Mapping):
        output[next(iter(output))] = states  # type: ignore[index]
        return output
    elements = [states, *output[1:]]
    is_named_tuple = hasattr(output, "_fields")
    return type(output)(*elements) if is_named_tuple else type(output)(elements)


def infer_feature_dim(module: nn.Module, states: Tensor) -> int:
    """Return 1 for a convolution or image-shaped `states`, which are channels-first, and otherwise -1."""
    return 1 if isinstance(module, CHANNELS_FIRST) or states.ndim > 3 else -1
