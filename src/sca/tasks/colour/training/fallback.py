"""Splitting a stack to fit its GPU where the kernels cannot be used, since the reference backend needs more memory."""

import logging
import math
from collections.abc import Sequence

import torch

from sca.tasks.colour.settings.recipe import Run
from sca.tasks.colour.training.coarse import get_coarse_run
from sca.tasks.colour.training.gpu_dispatch import get_gpu_fallback_reason
from sca.tasks.colour.training.resources import estimate_reference_gpu_memory

log = logging.getLogger("sca")
USABLE_MEMORY_FRACTION = 0.7  # of a GPU's free memory. The rest is for PyTorch's cache, and for scoring the probe set.


def count_stacks(runs: Sequence[Run], device: torch.device) -> int:
    """Return how many consecutive stacks `runs` need on `device`. Log the cost if they cannot use the GPU kernels."""
    if device.type != "cuda":
        return 1
    recipe = runs[0].recipe
    phases = [list(map(get_coarse_run, runs)), runs] if recipe.training.coarse_steps else [runs]
    if not any(get_gpu_fallback_reason(phase, device) for phase in phases):
        return 1
    bytes_per_run, bytes_per_corpus = estimate_reference_gpu_memory(recipe)
    corpus_bytes = bytes_per_corpus * len({run.recipe.task for run in runs})
    free_bytes, _ = torch.cuda.mem_get_info(device)
    runs_per_stack = max(1, (USABLE_MEMORY_FRACTION * free_bytes - corpus_bytes) // bytes_per_run)
    stack_count = math.ceil(len(runs) / runs_per_stack)
    log.warning(
        "Without the GPU kernels, training takes ten times as long or more, by an estimate. It needs about %.1f GB "
        "for %d runs, and the card has %.1f GB free%s.",
        (len(runs) * bytes_per_run + corpus_bytes) / 1e9,
        len(runs),
        free_bytes / 1e9,
        f", so they train as {stack_count} stacks in turn" if stack_count > 1 else "",
    )
    return stack_count
