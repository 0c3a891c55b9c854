"""`sca doctor`: whether this machine can train, on the kernels, and how long each scale would take."""

import pkgutil
import secrets
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from filelock import Timeout

import sca
from sca import DISTRIBUTION
from sca.cache.locks import LEASE_SECONDS, get_liveness_timeout, has_flock
from sca.cache.store import Store
from sca.settings.config import Config, load_config, parse_config
from sca.settings.errors import ScaError
from sca.settings.layers import merge_with_defaults
from sca.tasks.colour.data.datasets import make_corpus
from sca.tasks.colour.model.backends import toolchain
from sca.tasks.colour.model.backends.dispatch import get_cpu_backend
from sca.tasks.colour.model.backends.simd import LANE_COUNT
from sca.tasks.colour.settings.recipe import Run
from sca.tasks.colour.training.coarse import get_coarse_run
from sca.tasks.colour.training.gpu_dispatch import get_gpu_fallback_reason
from sca.tasks.colour.training.launch import build_trainer
from sca.tasks.colour.training.provenance import get_device_name
from sca.workflow.devices import acquire_device
from sca.workflow.forecast import get_usable_core_count
from sca.workflow.progress import format_duration

EXPERIMENT = "ex2.2.22"
SCALES = ("quick", "fast", "paper")
# The packages that hold the stages, and the components that those import by name.
STAGE_PACKAGES = ("stages", "report", "benchmark", "tasks.colour.measurements", "tasks.colour.analyses")
CPU_TIMED_STEPS = 5
GPU_TIMED_STEPS = 300
LOCK_HOLDER_PROGRAM = """
import pathlib, sys
from sca.cache.store import Store
with Store(pathlib.Path(sys.argv[1])).create_lock(sys.argv[2]):
    print(flush=True)
    sys.stdin.read()
"""


class Finding(NamedTuple):
    """One line of the output."""

    subject: str
    text: str
    is_ok: bool = True


def _load_shipped_config(scale: str, **settings: object) -> Config:
    return parse_config(merge_with_defaults([{"scale": scale, **settings}]))


def _list_runs(scale: str) -> list[Run]:
    """Return the runs of the experiment on a small corpus, the anchored ones first."""
    experiment = _load_shipped_config(scale, recipe={"task": {"contexts": 5000}}).get_experiment(EXPERIMENT)
    conditions = sorted(experiment.conditions.values(), key=lambda condition: not condition.recipe.anchor)
    return [condition.create_run(seed) for condition in conditions for seed in condition.seeds]


def _check_imports() -> Finding:
    """Import every module of the stages, so that a broken library is found before any run has trained."""
    for package in STAGE_PACKAGES:
        directory = Path(sca.__file__).parent / package.replace(".", "/")
        for module in pkgutil.walk_packages([str(directory)], f"sca.{package}."):
            try:
                import_module(module.name)
            except Exception as error:
                return Finding("imports", f"{module.name} cannot be imported: {type(error).__name__}: {error}", False)
    return Finding("imports", "the stages and their libraries import")


def _check_locks(store: Store) -> Finding:
    """Another process takes a lock, which must keep this one out, and must go when that process is killed."""
    name = f"doctor-{secrets.token_hex(4)}"
    try:
        lock = store.create_lock(name)
    except OSError as error:
        return Finding("store", f"{store.root} cannot be written: {error.strerror}", False)
    command = [sys.executable, "-c", LOCK_HOLDER_PROGRAM, str(store.root), name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout
        holder.stdout.readline()
        try:
            with suppress(Timeout), lock.acquire(blocking=False):
                return Finding("store", f"a lock in {store.root} did not keep a second job out", False)
        finally:
            holder.kill()
    try:
        with lock.acquire(timeout=get_liveness_timeout(lock)):
            pass
    except Timeout:
        return Finding("store", f"a lock in {store.root} outlived the job that held it", False)
    Path(lock.lock_file).unlink(missing_ok=True)
    kind = (
        "flock"
        if has_flock(store.create_directory("locks").absolute())
        else f"leases of {LEASE_SECONDS:.0f} s, since flock is unavailable"
    )
    return Finding("store", f"locks in {store.root} hold, and go with their job; they use {kind}")


def _check_cpu() -> Iterator[Finding]:
    cores = get_usable_core_count(None)
    memory = psutil.virtual_memory().total / 1e9
    yield Finding(
        "device",
        f"{get_device_name(torch.device('cpu'))}, {cores} cores, {32 * LANE_COUNT}-bit vectors, {memory:.0f} GB",
    )
    shapes = {_list_runs(scale)[0].recipe.model for scale in SCALES}
    if all(get_cpu_backend(shape).name == "numba" for shape in shapes):
        yield Finding("kernels", f"Numba {version('numba')}'s agree with the plain model")
    else:
        yield Finding("kernels", "Numba's are not used, for the reason above", False)
    for scale in SCALES:
        runs = _list_runs(scale)
        step_seconds, run_seconds = _time_run(runs[:1], torch.device("cpu"), CPU_TIMED_STEPS)
        yield Finding(
            scale,
            f"{1000 * step_seconds:.1f} ms a step and {format_duration(run_seconds)} a run on one core; "
            f"{EXPERIMENT} trains in {format_duration(run_seconds * len(runs) / cores)}",
        )


def _time_step(runs: list[Run], device: torch.device, step_count: int) -> float:
    """Return the seconds for one step of a stack of `runs`."""
    trainer = build_trainer(runs, {task: make_corpus(task) for task in {run.recipe.task for run in runs}}, device)
    trainer.step += runs[0].recipe.training.total_steps // 2  # both anchor terms are on by then
    trainer.train_steps(1)  # compiles
    int(trainer.step)  # reading it waits for the GPU
    start_time = time.perf_counter()
    trainer.train_steps(step_count)
    int(trainer.step)
    return (time.perf_counter() - start_time) / step_count


def _time_run(runs: list[Run], device: torch.device, step_count: int) -> tuple[float, float]:
    """Return the seconds for one step on the task itself, and for all of training, with any coarse phase."""
    training = runs[0].recipe.training
    step_seconds = _time_step(runs, device, step_count)
    total_seconds = step_seconds * (training.total_steps - training.coarse_steps)
    if training.coarse_steps:
        total_seconds += training.coarse_steps * _time_step(list(map(get_coarse_run, runs)), device, step_count)
    return step_seconds, total_seconds


def _check_gpu(device: torch.device) -> Iterator[Finding]:
    free, total = torch.cuda.mem_get_info(device)
    capability = toolchain.format_version(torch.cuda.get_device_capability(device))
    yield Finding(
        "device",
        f"{get_device_name(device)}, compute capability {capability}, {free / 1e9:.0f} of {total / 1e9:.0f} GB free",
    )
    driver_version = toolchain.format_version(toolchain.get_driver_version())
    yield Finding("driver", f"runs CUDA {driver_version}; PyTorch is built for {torch.version.cuda}")
    if reason := toolchain.configure_toolchain(device):
        yield Finding("compiler", reason, False)
        return
    yield Finding(
        "compiler", f"ptxas {toolchain.get_toolchain_versions(device)['ptxas']} and {toolchain.find_c_compiler()}"
    )
    if reason := get_gpu_fallback_reason(_list_runs("paper"), device):
        yield Finding("kernels", reason, False)
        return
    yield Finding("kernels", f"Triton {version('triton')}'s, and the CUDA graph, agree with the plain model")
    for scale in reversed(SCALES):
        runs = _list_runs(scale)
        step_seconds, total_seconds = _time_run(runs, device, GPU_TIMED_STEPS)
        speed = f"{1000 * step_seconds / len(runs):.3f} ms a run and step"
        yield Finding(scale, f"{speed}; {EXPERIMENT} trains in {format_duration(total_seconds)}")


def _run_checks(config: Config, device: str | None) -> Iterator[Finding]:
    python = sys.version.split()[0]
    yield Finding("versions", f"sca {version(DISTRIBUTION)}, Python {python}, PyTorch {torch.__version__}")
    yield _check_imports()
    yield _check_locks(Store(config.store))
    if device != "cuda":
        with acquire_device("cpu"):
            yield from _check_cpu()
    if device == "cuda" or (device is None and (config.device == "cuda" or torch.cuda.device_count())):
        try:
            with acquire_device("cuda") as gpu:
                torch.cuda.set_device(gpu)
                yield from _check_gpu(torch.device(gpu))
        except ScaError as error:
            yield Finding("GPU", str(error), False)
    elif device is None:
        yield Finding(
            "GPU", "PyTorch sees none" if torch.version.cuda else "not looked for: PyTorch is built without CUDA"
        )


def run_command(arguments: Namespace) -> None:
    failure_count = 0
    for subject, text, is_ok in _run_checks(load_config(*arguments.configfile), arguments.device):
        print(f"{'ok' if is_ok else 'FAILED':6} {subject:8} {text}", flush=True)
        failure_count += not is_ok
    if failure_count:
        raise ScaError(f"{failure_count} of these checks failed.")
