"""Speed and memory, each figure beside a baseline from the same run.

make bench                      everything but the slow `reports`
make bench ONLY="steps data"    some of: steps run data scoring workflow anchor edit_aware gpu reports
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from resource import RUSAGE_SELF, getrusage
from typing import NamedTuple

import torch

import sca
from sca.settings.config import load_config
from sca.tasks.colour.data.datasets import make_corpus, make_holdout
from sca.tasks.colour.measurements import edits, scores
from sca.tasks.colour.measurements.answers import IdealReference
from sca.tasks.colour.model.backends.dispatch import get_inference_backend
from sca.tasks.colour.model.ngpt import NGPT
from sca.tasks.colour.model.reference import Sublayers
from sca.tasks.colour.model.weights import create_initial_gains, create_initial_weights
from sca.tasks.colour.settings.recipe import Run
from sca.tasks.colour.training.launch import build_loop, build_trainer
from sca.tasks.colour.training.provenance import get_device_name
from sca.tasks.colour.training.stack import BatchedTrainer

CPU = torch.device("cpu")


class Cost(NamedTuple):
    seconds: float
    peak_gigabytes: float


def print_row(name: str, cost: Cost, baseline: Cost | None = None, baseline_name: str = "", unit: str = "s") -> None:
    scale = {"s": 1, "ms": 1e3}[unit]
    line = f"{name:48} {cost.seconds * scale:9.3f} {unit:2} {cost.peak_gigabytes:5.2f} GB"
    if baseline:
        ratio = baseline.seconds / cost.seconds
        line += f"   {baseline_name}: {baseline.seconds * scale:.3f} {unit}"
        line += f", {baseline.peak_gigabytes:.2f} GB ({ratio:.2f}x)"
    print(line, flush=True)


def time_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def _measure_cost(function: Callable[[], float]) -> Cost:
    torch.set_num_threads(1)
    seconds = function()
    if torch.cuda.is_initialized():
        return Cost(seconds, torch.cuda.max_memory_reserved() / 1e9)
    return Cost(seconds, getrusage(RUSAGE_SELF).ru_maxrss / 1e6)


def measure_in_subprocess(function: Callable[..., float], *arguments: object) -> Cost:
    """Call `function`, which returns seconds, in a new process, so that the peak memory is that of the call."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_measure_cost, partial(function, *arguments)).result()


def time_step(scale: str, use_kernels: bool, device: torch.device = CPU, run_count: int = 1) -> float:
    """Return the median seconds per run of one anchored step, including its batch and its optimiser update."""
    recipe = sca.recipe(scale)
    runs = [Run(recipe=recipe, seed=seed) for seed in range(run_count)]
    corpora = {recipe.task: make_corpus(recipe.task)}
    if use_kernels:
        trainer = build_trainer(runs, corpora, device)
    else:
        trainer = BatchedTrainer(runs, corpora, Sublayers(recipe.model), device)

    def train_and_synchronise() -> None:
        trainer.train_steps(trainer.stride)
        int(trainer.step)  # waits for a GPU

    durations = [time_call(train_and_synchronise) for _ in range(4)]
    return statistics.median(durations[1:]) / trainer.stride / run_count


def time_fast_run() -> float:
    os.environ["LOKY_MAX_CPU_COUNT"] = "1"  # one core, as for the steps
    return time_call(lambda: sca.train(sca.recipe("fast"), seed=1))


def time_data_generation(size_factor: int) -> float:
    task = sca.recipe("paper", task={"contexts": 300_000 * size_factor, "holdout": 2000 * size_factor}).task
    return time_call(lambda: (make_corpus(task), make_holdout(task.grammar, 3, task.holdout)))


def time_scoring(use_kernels: bool, device: torch.device = CPU, run_count: int = 1, holdout_divisor: int = 1) -> float:
    demo = load_config(scale="paper").get_experiment("demo")
    task, shape = demo.recipe.task, demo.recipe.model
    sublayers = get_inference_backend(shape, device) if use_kernels else Sublayers(shape)
    model = NGPT(sublayers, 6, create_initial_weights(shape, 6, 0).to(device), create_initial_gains(shape).to(device))
    start = time.perf_counter()
    reference = IdealReference(task, make_holdout(task.grammar, 3, task.holdout // holdout_divisor))
    with tempfile.TemporaryDirectory() as directory:
        scores_path = Path(directory, "scores.parquet")
        for _ in range(run_count):
            scores.measure_scores(Path(directory), model, [reference])
            edits.measure_edits(
                Path(directory), model, demo.recipe, reference, demo.edits, scores_path, demo.erasure.fit
            )
    return time.perf_counter() - start


def measure_snakemake(directory: str, *arguments: str) -> Cost:
    """Run Snakemake in `directory`. The memory is its largest process's; a wrapper process excludes this one's."""
    program = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", program, "snakemake", "--cores", "4", *arguments]
    start = time.perf_counter()
    kilobytes = int(subprocess.check_output(command, cwd=directory))
    return Cost(time.perf_counter() - start, kilobytes / 1e6)


def create_project(directory: str, config: str) -> None:
    subprocess.run(["sca", "init", directory], check=True, capture_output=True)
    Path(directory, "config.yaml").write_text(config)


def benchmark_steps() -> None:
    for scale in ("quick", "fast", "paper"):
        cost = measure_in_subprocess(time_step, scale, True)
        baseline = measure_in_subprocess(time_step, scale, False)
        print_row(f"CPU step: {scale}", cost, baseline, "plain eager", "ms")


def benchmark_run() -> None:
    """Compare a whole `fast` run with the published recipe's steps on the same kernels."""
    seconds, memory = measure_in_subprocess(time_step, "paper", True)
    baseline = Cost(seconds * sca.recipe("paper").training.steps, memory)
    print_row("one fast run", measure_in_subprocess(time_fast_run), baseline, "paper, scaled")


def benchmark_data() -> None:
    cost = measure_in_subprocess(time_data_generation, 1)
    baseline = measure_in_subprocess(time_data_generation, 10)
    print_row("300,000 contexts, holdout and posteriors", cost, baseline, "ten times as many")


def benchmark_scoring() -> None:
    print_row("scoring and editing one paper run", measure_in_subprocess(time_scoring, True))
    cost = measure_in_subprocess(time_scoring, True, CPU, 1, 10)
    baseline = measure_in_subprocess(time_scoring, False, CPU, 1, 10)
    print_row("the same on a tenth of the holdout", cost, baseline, "plain eager")


def benchmark_workflow() -> None:
    with tempfile.TemporaryDirectory() as directory:
        config = "{scale: smoke, experiments: {big: {seeds: 1..250, conditions: {control: {anchor: null}, a: }}}}"
        create_project(directory, config)
        report = "results/ex2.2.22/report.html"
        print_row("ex2.2.22 at smoke, from nothing", measure_snakemake(directory, report))
        parsing = measure_snakemake(directory, "--list-rules")
        print_row("a call with nothing to do", measure_snakemake(directory, report), parsing, "parsing alone")
        figure = "results/ex2.2.22/figures/landing.svg"
        print_row("one figure and the report", measure_snakemake(directory, report, "--forcerun", figure))
        print_row("a dry run with 500 runs", measure_snakemake(directory, "--dry-run", "results/big/report.html"))


def benchmark_reports() -> None:
    for name in ("demo", "ex2.2.22"):
        with tempfile.TemporaryDirectory() as directory:
            create_project(directory, "scale: fast")
            print_row(f"{name} at fast, from nothing", measure_snakemake(directory, f"results/{name}/report.html"))


def benchmark_anchor() -> None:
    """Time plain and anchored steps alternately, so that drift in the machine's speed affects both."""
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    import remove_language as example

    torch.set_num_threads(1)
    windows, labels = torch.randint(1, 256, (example.BATCH_SIZE, 49)), torch.arange(example.BATCH_SIZE) == 0
    model = example.create_model()
    optimiser = torch.optim.AdamW(model.parameters(), lr=0, fused=True)  # the same weights in every step

    def time_training_step(anchor: sca.Anchor | None) -> float:
        start = time.process_time()
        example.train_step(model, anchor, optimiser, windows, labels)
        return time.process_time() - start

    for name, edit_aware in (("without", None), ("with", {"start_fraction": 0})):
        plain_times, overheads = [], []
        for _ in range(30):
            plain_times.append(statistics.median(time_training_step(None) for _ in range(3)))
            anchor = sca.Anchor(model, example.SITES, ["spanish"], edit_aware=edit_aware)
            time_training_step(anchor)  # the first step only measures the task's gradient
            overheads.append(statistics.median(time_training_step(anchor) for _ in range(3)) / plain_times[-1] - 1)
            anchor.remove()
        overhead, milliseconds = statistics.median(overheads), 1e3 * statistics.median(plain_times)
        print(f"{name} edit-aware training, sca.Anchor adds {overhead:.1%} to a step of {milliseconds:.1f} ms")


def benchmark_edit_aware() -> None:
    """Compare the CPU time of two interleaved default runs, at a fifth of their steps and records."""
    torch.set_num_threads(1)
    training = {"steps": sca.recipe("fast").training.steps // 5, "records": 5}
    recipes = [sca.recipe("fast", training=training, anchor={"edit_aware": setting}) for setting in (None, {})]
    loops = [iter(build_loop([Run(recipe=recipe, seed=1)], CPU)) for recipe in recipes]
    seconds, step_counts = [0.0, 0.0], [0, 0]
    while min(step_counts) < training["steps"]:
        index = step_counts.index(min(step_counts))
        start = time.thread_time()
        step_counts[index] = next(loops[index])
        seconds[index] += time.thread_time() - start
    print(f"an edit-aware run takes {seconds[1] / seconds[0]:.2f} times a plain one's {seconds[0]:.0f} s")


def benchmark_gpu() -> None:
    if not torch.cuda.device_count():
        print("GPU figures: unmeasured, as there is no GPU.")
        return
    device = torch.device("cuda:0")
    for run_count in (44, 1):
        cost = measure_in_subprocess(time_step, "paper", True, device, run_count)
        baseline = measure_in_subprocess(time_step, "paper", False, device, run_count)
        print_row(f"GPU step per run, stack of {run_count}", cost, baseline, "plain eager", "ms")
    print_row("scoring and editing 44 paper runs", measure_in_subprocess(time_scoring, True, device, 44))
    with tempfile.TemporaryDirectory() as directory:
        create_project(directory, "{scale: paper, device: cuda}")
        cost = measure_snakemake(directory, "results/ex2.2.22/report.html")
        print_row("ex2.2.22 at paper, from nothing (host memory)", cost)


BENCHMARKS = {
    "steps": benchmark_steps,
    "run": benchmark_run,
    "data": benchmark_data,
    "scoring": benchmark_scoring,
    "workflow": benchmark_workflow,
    "anchor": benchmark_anchor,
    "edit_aware": benchmark_edit_aware,
    "gpu": benchmark_gpu,
}
SLOW_BENCHMARKS = {"reports": benchmark_reports}

if __name__ == "__main__":
    print(f"{get_device_name(CPU)}, {os.cpu_count()} cores, torch {torch.__version__}")
    for name in sys.argv[1:] or BENCHMARKS:
        (BENCHMARKS | SLOW_BENCHMARKS)[name]()
