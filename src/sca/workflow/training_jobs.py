"""The part of the rules `train` and `stack` that trains runs into the store."""

import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from sca.cache import layout, timings
from sca.cache.keys import Key
from sca.cache.store import attach_filename
from sca.settings.errors import ScaError
from sca.settings.files import path_exists
from sca.tasks.protocol import load_any_checkpoint
from sca.workflow.context import invalidate_once
from sca.workflow.forecast import get_run_workload
from sca.workflow.job_keys import JobKeys, Project
from sca.workflow.metrics import MetricsWriter, has_events
from sca.workflow.run_keys import RunId
from sca.workflow.runner import Job
lazy from sca.workflow.trainer import TrainingRequest, train_into_store


def _get_corpus_path(keys: JobKeys, run_id: RunId) -> Path:
    return layout.get_path("corpus", experiment=run_id.experiment, task=keys.get_condition(run_id.condition).task_name)


def require_configured_inputs(job: Job, keys: JobKeys, run_id: RunId) -> None:
    """Raise if an overridden rule gives a run other inputs than those that its key describes."""
    parent = keys.get_parent(run_id)
    expected_inputs = {"corpus": [_get_corpus_path(keys, run_id)], "parent": [parent.checkpoint_path] if parent else []}
    for name, expected in expected_inputs.items():
        if job.inputs.get(name, []) != expected:
            raise ScaError(
                f"rule {job.rule_name}: the input `{name}` follows from the settings, and cannot be overridden."
            )


def _get_metrics_directory(keys: JobKeys, run_id: RunId) -> Path | None:
    return Path(layout.METRICS_DIRECTORY.format(**run_id.wildcards)) if keys.config.metrics_logger else None


def write_stored_metrics(keys: JobKeys, run_id: RunId, checkpoint_path: Path) -> None:
    """Write the curves of a run that was copied from the store, so that no earlier run's remain under its name."""
    directory = _get_metrics_directory(keys, run_id)
    key = keys.get_checkpoint_key(run_id)
    if directory and not has_events(directory, key):
        with closing(MetricsWriter(directory, key)) as writer:
            writer.write_records(load_any_checkpoint(checkpoint_path, arrays=False).records)


def _create_request(keys: JobKeys, run_id: RunId) -> TrainingRequest:
    parent_path = None
    if parent := keys.get_parent(run_id):  # from the store, since a stack does not wait for the copy in results/
        parent_path = keys.store.root / "train" / str(keys.get_checkpoint_key(parent.final)) / parent.stored_name
    label = f"{run_id.condition}/{run_id.seed}"
    key = keys.get_checkpoint_key(run_id)
    return TrainingRequest(
        keys.get_run(run_id),
        key,
        label,
        _get_corpus_path(keys, run_id),
        parent_path,
        _get_metrics_directory(keys, run_id),
    )


def train_runs(job: Job, project: Project, forced_by_run: Mapping[RunId, bool]) -> None:
    """Train, as one stack, each of these runs that is forced or is not in the store."""
    keys = project[job.wildcards["experiment"]]
    store = project.store
    for run_id, is_forced in forced_by_run.items():
        if is_forced:
            invalidate_once(store, job.plan, "train", keys.get_checkpoint_key(run_id))
    requests = [_create_request(keys, run_id) for run_id in forced_by_run if not keys.get_stored_hashes(run_id)]
    if not requests:
        return
    trained_keys = set()

    def report_progress(key: Key, fraction: float) -> None:
        trained_keys.add(key)
        if job.plan.directory:
            with attach_filename(path := job.plan.get_progress_path(key)):
                path.write_text(str(fraction), encoding="utf-8")

    is_resumed = any(path_exists(store.get_resume_path(request.key)) for request in requests)
    train = train_into_store  # resolves the lazy import, which a timing should not include
    start_time = time.process_time()
    train(store, requests, project.config.device, job.plan.core_count, report_progress)
    if trained_keys and not is_resumed and project.config.device == "cpu":
        seconds = job.startup_seconds + (time.process_time() - start_time) / len(trained_keys)
        timings.record_seconds(store, get_run_workload(project.config, requests[0].run), seconds)
