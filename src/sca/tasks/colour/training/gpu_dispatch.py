"""Selecting the fastest backend that trains correctly on a GPU. It is in no key, and records what it selects."""

import json
import logging
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from sca.cache.backends import record_backend
from sca.cache.logs import write_log_attachment
from sca.settings.plugins import PLUGINS
from sca.tasks.colour.data.datasets import Corpus
from sca.tasks.colour.model.backends import toolchain
from sca.tasks.colour.model.backends.dispatch import check_reference_model, use_reference_backend
from sca.tasks.colour.model.backends.limits import check_gpu_limits
from sca.tasks.colour.model.reference import Sublayers
from sca.tasks.colour.settings.recipe import Run
from sca.tasks.colour.settings.task_config import TaskConfig
from sca.tasks.colour.training.check import describe_root_cause
from sca.tasks.colour.training.stack import BatchedTrainer
lazy from sca.tasks.colour.model.backends.gpu import GpuSublayers
lazy from sca.tasks.colour.training.graph import CudaGraphTrainer

log = logging.getLogger("sca")
CHECK_COMMAND = [sys.executable, "-m", "sca.tasks.colour.training.check"]
CHECK_TIMEOUT_SECONDS = 900
CHECKED_RUN_COUNT = 2
CHECKED_CONTEXT_COUNT = 2000
NO_GRAPH_WARNING = "The kernels run without a CUDA graph, which is slower: %s."
CHECK_RESULTS: dict[tuple[Any, ...], str | None] = {}  # of `run_gpu_check`, by device and stack shape


def _reduce_for_check(run: Run) -> Run:
    """Return `run` with a small corpus, and without the losses that use no further kernel."""
    recipe = run.recipe
    task = recipe.task.model_copy(update={"contexts": CHECKED_CONTEXT_COUNT, "train_share": 0.9})
    anchor = recipe.anchor and recipe.anchor.model_copy(update={"edit_aware": None})
    changes = {"task": task, "anchor": anchor, "terms": (), "objective": None}
    return Run(recipe=recipe.model_copy(update=changes), seed=run.seed)


def run_gpu_check(runs: Sequence[Run], device: torch.device) -> str | None:
    """Return why the kernels fail their check, or None. A subprocess runs it: a fault can corrupt the CUDA context."""
    checked_runs = [_reduce_for_check(run).model_dump_json() for run in runs[:CHECKED_RUN_COUNT]]
    request = json.dumps({"runs": checked_runs, "device": str(device), "plugins": list(PLUGINS)}, default=str)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # in a conda job, sca is on sys.path alone
    try:
        result = subprocess.run(
            CHECK_COMMAND, input=request.encode(), capture_output=True, env=environment, timeout=CHECK_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired as timeout:
        output = (timeout.stderr or b"") + (timeout.stdout or b"")
        cause = f"it did not finish in {CHECK_TIMEOUT_SECONDS} s"
    else:
        if result.returncode == 0:
            return None
        output = result.stderr + result.stdout
        if result.returncode < 0:
            cause = f"it crashed: {signal.strsignal(-result.returncode)}"
        else:
            last_line = result.stdout.decode(errors="replace").strip().rpartition("\n")[2]
            cause = last_line or f"exit status {result.returncode}"
    log_path = write_log_attachment("gpu-check", output.decode(errors="replace"))
    return f"the GPU kernels failed their start-up check ({cause}); its whole log is {log_path}"


def get_gpu_fallback_reason(runs: Sequence[Run], device: torch.device) -> str | None:
    """Return why `runs` cannot train with the GPU kernels on `device`, or None if they can."""
    for run in runs:
        if reason := check_gpu_limits(run.recipe):
            return reason
    if reason := check_reference_model() or toolchain.configure_toolchain(device):
        return reason
    cache_key = (device, runs[0].stack_shape)
    if cache_key not in CHECK_RESULTS:
        CHECK_RESULTS[cache_key] = run_gpu_check(runs, device)
    return CHECK_RESULTS[cache_key]


def get_gpu_backend(runs: Sequence[Run], device: torch.device) -> Sublayers:
    """Return the GPU kernels if they are correct for `runs` on `device`, and otherwise the reference backend."""
    model_config = runs[0].recipe.model
    if reason := get_gpu_fallback_reason(runs, device):
        return use_reference_backend(model_config, reason)
    torch.cuda.set_device(device)
    record_backend("sca.tasks.colour.model.backends.gpu")
    return GpuSublayers(model_config, device)


def build_graph_trainer(
    runs: Sequence[Run], corpora: Mapping[TaskConfig, Corpus], device: torch.device
) -> BatchedTrainer | None:
    """Return a trainer whose step is a CUDA graph, or None if that does not compile or differs from eager steps.

    The check runs in this process, so that the step is compiled only once.
    """
    try:
        trainer = CudaGraphTrainer(runs, corpora, device)
        eager_trainer = BatchedTrainer(runs[:CHECKED_RUN_COUNT], corpora, trainer.model.sublayers, device)
        if trainer.matches_eager_steps(eager_trainer):
            record_backend("sca.tasks.colour.training.graph")
            return trainer
        reason = "its steps differ from eager ones"
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        log_path = write_log_attachment("gpu-graph", traceback.format_exc())
        reason = f"{describe_root_cause(error)}; the traceback is in {log_path}"
    log.warning(NO_GRAPH_WARNING, reason)
    return None
