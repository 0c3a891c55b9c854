"""Selecting the fastest CPU backend that matches the reference. It is in no key, and records what it selects."""

import logging
from functools import cache

import torch

from sca.cache import sources
from sca.cache.backends import record_backend
from sca.cache.code import compute_fingerprint, hash_json
from sca.cache.locks import create_machine_lock
from sca.tasks.colour.data.contexts import get_newline_token, get_vocabulary_size
from sca.tasks.colour.model.backends.limits import check_cpu_limits
from sca.tasks.colour.model.ngpt import NGPT
from sca.tasks.colour.model.reference import AxisRemoval, Sublayers, Targets
from sca.tasks.colour.model.weights import create_initial_gains, create_initial_weights
from sca.tasks.colour.settings.recipe import ModelConfig
lazy from sca.tasks.colour.model.backends.cpu import CpuSublayers
lazy from sca.tasks.colour.model.backends.cpu_quantisation import HAS_INTEGER_PRODUCTS

log = logging.getLogger("sca")
REFERENCE_MODEL_HASH = "42e5499f12ddb89a"  # the `hash_reference_model` that the CPU and GPU kernels compute
REFERENCE_MODULES = ("sca.tasks.colour.model.reference", "sca.tasks.colour.model.layers", "sca.tasks.colour.model.ngpt")
TOLERANCE = 2e-4  # relative; float32 gives about 1e-6
QUANTISED_TOLERANCE = 3e-2  # 16-bit products give up to about 3e-3


def use_reference_backend(model_config: ModelConfig, reason: str) -> Sublayers:
    """Return the reference backend, and log a warning that gives `reason`."""
    log.warning("Using the plain PyTorch path, which is slower: %s.", reason)
    return Sublayers(model_config)


def hash_reference_model() -> str:
    """Return a hash of the files that define the model."""
    return hash_json([compute_fingerprint(sources.get_module_path(module)) for module in REFERENCE_MODULES])


def check_reference_model() -> str | None:
    """Return a reason not to use the kernels if the reference model was edited, since a test could miss an edit."""
    if hash_reference_model() == REFERENCE_MODEL_HASH:
        return None
    return (
        f"one of {', '.join(REFERENCE_MODULES)} has been edited. Once the kernels compute the same, "
        f"set REFERENCE_MODEL_HASH in {__name__} to {hash_reference_model()!r}"
    )


def _compute_test_outputs(sublayers: Sublayers) -> list[torch.Tensor]:
    """Return all that training uses of `sublayers`, on fixed inputs: states, α, losses, gradients and Muon's step."""
    model_config = sublayers.shape
    levels = 2
    weights = create_initial_weights(model_config, levels, 0)
    model = NGPT(sublayers, levels, weights[None], create_initial_gains(model_config)[None] + 1)
    tokens = torch.arange(64).view(1, 2, 32) ** 3 % 37 % (get_newline_token(levels) + 1)
    V = get_vocabulary_size(levels)
    exact_targets = Targets(tokens + V * (tokens % 2), torch.arange(V * V).view(1, V, V).sin().softmax(-1))
    with torch.enable_grad():
        h, alpha = model.compute_state_and_alpha(tokens, axis_count=2)
        edited_h, edited_alpha = model.compute_state_and_alpha(
            tokens, AxisRemoval(torch.eye(model_config.width)[1]), axis_count=2
        )
        readout = model.readout.weight, model.gains[0]
        losses = [
            sublayers.compute_cross_entropy(h, *readout, targets)
            for targets in (Targets(tokens.roll(-1, -1)), exact_targets)
        ]
        # Each loss is weighted differently, so that no error in one can cancel in another.
        total = losses[0] + losses[1] / 2 + alpha.square().mean() + edited_h.exp().mean() + edited_alpha.mean()
        gradients = torch.autograd.grad(total, [*model.matrices, *model.gains])
    matrices, gains = gradients[: len(model.matrices)], gradients[len(model.matrices) :]
    muon = sublayers.run_newton_schulz(model.matrices[-1].detach(), [(1.5, -0.5, 0.25)] * 2)
    return [part.detach() for part in (h, alpha, edited_h, *losses, torch.cat(matrices, 1), torch.cat(gains), muon)]


def _matches_reference(backend: CpuSublayers) -> bool:
    with create_machine_lock("compile"):  # the first job compiles, and the others load what it cached
        actual_outputs = _compute_test_outputs(backend)
    pairs = zip(actual_outputs, _compute_test_outputs(Sublayers(backend.shape)), strict=True)
    tolerance = QUANTISED_TOLERANCE if backend.is_quantised else TOLERANCE
    return all((actual - expected).norm() <= tolerance * expected.norm() for actual, expected in pairs)


@cache
def _select_cpu_backend(model_config: ModelConfig, window: int, is_training: bool) -> Sublayers:
    if reason := check_cpu_limits(model_config, window) or check_reference_model():
        return use_reference_backend(model_config, reason)
    backends = [CpuSublayers(model_config)]  # always checked, since its tolerance is the stricter
    if is_training and HAS_INTEGER_PRODUCTS:
        backends.append(CpuSublayers(model_config, is_quantised=True))
    if not all(map(_matches_reference, backends)):
        return use_reference_backend(model_config, f"the CPU kernels no longer agree with {REFERENCE_MODULES[0]}")
    return backends[-1]


def get_cpu_backend(model_config: ModelConfig, window: int = 16, is_training: bool = False) -> Sublayers:
    """Return the CPU kernels if they support these sizes and match the reference backend, and otherwise that.

    If `is_training`, their products take 16-bit operands wherever that is faster.
    """
    backend = _select_cpu_backend(model_config, window, is_training)
    if backend.name == "numba":
        record_backend("sca.tasks.colour.model.backends.cpu")
    return backend


def get_inference_backend(model_config: ModelConfig, device: torch.device) -> Sublayers:
    """Return the backend for measurements on `device`, which always computes in float32."""
    return get_cpu_backend(model_config) if device.type == "cpu" else Sublayers(model_config)
