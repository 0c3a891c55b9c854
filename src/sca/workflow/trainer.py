"""Training runs into the store: locks, devices, saving resume states, and progress. None of it decides a result."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from sca.cache.keys import Key
from sca.cache.locks import acquire_lock
from sca.cache.plugin_code import restrict_reads
from sca.cache.store import Store, hash_inputs
from sca.settings.errors import ScaError
from sca.settings.files import path_exists
from sca.settings.recipe import BaseRun
from sca.stages.train import RunInputs, train_runs
from sca.tasks.checkpoint import BaseCheckpoint
from sca.tasks.protocol import TrainingLoop, get_task, load_any_checkpoint
from sca.workflow.devices import acquire_device
from sca.workflow.metrics import MetricsWriter
from sca.workflow.progress import Progress
from sca.workflow.run_keys import list_training_components

log = logging.getLogger("sca")
ProgressCallback = Callable[[Key, float], None]  # takes the fraction of a run's remaining steps that is now complete
MAX_SAVE_INTERVAL_SECONDS = 20  # between resume states; the interval doubles from 1 s up to this
MAX_SAVING_FRACTION = 0.05  # of the training time


@dataclass(frozen=True)
class TrainingRequest:
    """One run to train. Its paths are existing files."""

    run: BaseRun
    key: Key
    label: str  # its name in messages, such as `hinge/700`
    corpus_path: Path
    parent_path: Path | None  # the checkpoint that a fork starts from
    metrics_directory: Path | None = None  # for TensorBoard


def _hash_parent(request: TrainingRequest) -> str:
    return hash_inputs([request.parent_path] if request.parent_path else [])


def _load_resume_state(store: Store, request: TrainingRequest) -> BaseCheckpoint | None:
    """Return the saved state of `request`'s run, or None if there is none that can be continued."""
    path = store.get_resume_path(request.key)
    if not path_exists(path):
        return None
    path.open("rb").close()  # an unreadable state is an error, and must not be overwritten as a damaged one is
    try:
        state = load_any_checkpoint(path)
    except ScaError as error:
        log.warning("%s Its run starts again.", error)
        return None
    # `sources` differs if the parent has been retrained since the state was saved.
    if state.about.get("key") != str(request.key) or state.about.get("sources") != _hash_parent(request):
        return None
    if not store.accepts_backends(state.about.get("backends", {})):
        log.warning("%s starts again: its backend's code has changed since its state was saved.", request.label)
        return None
    return state


class _StackMonitor:
    """Logs the progress of one stack, saves its resume states, and writes their records for TensorBoard."""

    def __init__(self, store: Store, requests: Sequence[TrainingRequest], report_progress: ProgressCallback) -> None:
        self.store = store
        self.requests = requests
        self.report_progress = report_progress
        self.progress: Progress | None = None
        self.first_step = 0
        self.diverged_indices: set[int] = set()
        self.last_report_time = 0.0
        self.last_save_time = 0.0
        self.save_interval_seconds = 1.0
        self.metrics_writers = {
            index: MetricsWriter(request.metrics_directory, request.key)
            for index, request in enumerate(requests)
            if request.metrics_directory
        }

    def on_step(self, loop: TrainingLoop, get_resume_states: Callable[[], list[BaseCheckpoint]]) -> None:
        """Implement `sca.stages.train.StepCallback`."""
        if self.progress is None:
            self._start(loop)
            return
        self.progress.update(loop.step)
        self._log_divergence(loop)
        if time.monotonic() - self.last_report_time > 1 or loop.step == loop.total_steps:
            self.last_report_time = time.monotonic()
            for request in self.requests:
                self.report_progress(
                    request.key, (loop.step - self.first_step) / max(1, loop.total_steps - self.first_step)
                )
        if time.monotonic() - self.last_save_time > self.save_interval_seconds:
            start_time = time.monotonic()
            self._save_resume_states(get_resume_states())
            # A large model's state takes seconds to save.
            min_interval_seconds = (self.last_save_time - start_time) / MAX_SAVING_FRACTION
            self.save_interval_seconds = max(self.save_interval_seconds, min_interval_seconds)

    def _start(self, loop: TrainingLoop) -> None:
        title = self.requests[0].label if len(self.requests) == 1 else f"a stack of {len(self.requests)} runs"
        action = f"Resuming {title} at step {loop.step:,}" if loop.step else f"Training {title}"
        provenance = loop.get_provenance()
        log.info("%s, on %s with the %s back end.", action, provenance["device"], provenance["backend"])
        self.progress = Progress(title, loop.total_steps)
        self.first_step = loop.step
        self.last_save_time = time.monotonic()

    def _log_divergence(self, loop: TrainingLoop) -> None:
        for index, request in enumerate(self.requests):
            diverged_step = loop.get_diverged_step(index)
            if diverged_step is not None and index not in self.diverged_indices:
                log.warning("%s diverged by step %d and was stopped.", request.label, diverged_step)
                self.diverged_indices.add(index)

    def _save_resume_states(self, states: Sequence[BaseCheckpoint]) -> None:
        for request, state in zip(self.requests, states, strict=True):
            with self.store.write_file("resume", str(request.key)) as path:
                replace(state, about=state.about | {"sources": _hash_parent(request)}).save(path)
        self.write_metrics(states)
        self.last_save_time = time.monotonic()
        self.save_interval_seconds = min(2 * self.save_interval_seconds, MAX_SAVE_INTERVAL_SECONDS)

    def write_metrics(self, states: Sequence[BaseCheckpoint | None]) -> None:
        """Write the new records in the state of each run that has one."""
        for index, writer in self.metrics_writers.items():
            if state := states[index]:
                writer.write_records(state.records)

    def close(self) -> None:
        """Close the writers."""
        for writer in self.metrics_writers.values():
            writer.close()


def _train_stack(
    store: Store,
    stack: Sequence[tuple[TrainingRequest, RunInputs]],
    device: torch.device,
    report_progress: ProgressCallback,
) -> None:
    requests, run_inputs = zip(*stack, strict=True)
    parent_hashes = [_hash_parent(request) for request in requests]
    input_paths = [path for request in requests for path in (request.corpus_path, request.parent_path) if path]
    input_paths += requests[0].run.recipe.input_paths
    try:
        with closing(_StackMonitor(store, requests, report_progress)) as monitor:
            monitor.write_metrics([inputs.resume_state for inputs in run_inputs])
            with restrict_reads(list_training_components(requests[0].run.recipe), input_paths):
                trained_runs = train_runs(run_inputs, device, monitor.on_step)
            monitor.write_metrics([trained_run.checkpoint for trained_run in trained_runs])
    except torch.OutOfMemoryError:
        raise ScaError(f"stack_size: {len(stack)} runs do not fit in this GPU's memory; lower it.") from None
    for request, parent_hash, trained_run in zip(requests, parent_hashes, trained_runs, strict=True):
        backends = trained_run.checkpoint.about["backends"]
        with store.write_entry("train", request.key, parent_hash, backends=backends) as output_directory:
            trained_run.save(output_directory)
        store.get_resume_path(request.key).unlink(missing_ok=True)


def train_into_store(
    store: Store,
    requests: Sequence[TrainingRequest],
    device: str,
    core_count: int | None,
    report_progress: ProgressCallback,
) -> None:
    """Train those of `requests` that `store` lacks, as one stack where possible."""
    requests_by_key = {request.key: request for request in requests}
    with ExitStack() as locks:
        for key in sorted(requests_by_key):  # a fixed order, so that calls with overlapping stacks cannot deadlock
            locks.enter_context(acquire_lock(store.create_lock(key), True, requests_by_key[key].label))
        # Runs that were interrupted at different steps cannot share a stack.
        pending_by_step = defaultdict(list)
        for request in requests_by_key.values():
            if not store.get_hashes("train", request.key, _hash_parent(request)):
                parent = load_any_checkpoint(request.parent_path) if request.parent_path else None
                state = _load_resume_state(store, request)
                inputs = RunInputs(request.run, request.corpus_path, parent, state, {"key": str(request.key)})
                pending_by_step[state.about["step"] if state else 0].append((request, inputs))
        for pending in pending_by_step.values():
            with acquire_device(device, core_count) as device_name:
                acquired_device = torch.device(device_name)
                runs = [request.run for request, _ in pending]
                stack_count = get_task(runs[0].recipe.task.name).count_stacks(runs, acquired_device)
                for offset in range(stack_count):
                    _train_stack(store, pending[offset::stack_count], acquired_device, report_progress)
