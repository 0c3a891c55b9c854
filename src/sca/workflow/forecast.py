"""How long jobs should take on this machine's CPU, from the timings that earlier jobs recorded in the store."""

from collections.abc import Iterable, Mapping

lazy from joblib import cpu_count  # which respects affinity and container limits

from sca.cache import timings
from sca.cache.store import Store
from sca.settings.config import Config
from sca.settings.recipe import BaseRun


def get_run_workload(config: Config, run: BaseRun) -> object:
    """Return what identifies the timing of `run`. Runs that differ only in their seed or anchor share it."""
    return [config.scale, run.recipe.model_dump(mode="json", include={"model", "training", "objective"})]


def get_rule_workload(config: Config, rule: str) -> object:
    """Return what identifies the timing of a job of any rule but `train`."""
    return [config.scale, rule]


def get_usable_core_count(requested: int | None) -> int:
    """Return how many of the `requested` cores this process can use at once."""
    return int(min(requested or cpu_count(), cpu_count()))


def estimate_training_seconds(config: Config, store: Store, runs: Iterable[BaseRun]) -> float | None:
    """Return the CPU seconds to train `runs`, or None if none has a timing. One without takes the others' pace."""
    timed_seconds = 0.0
    timed_step_count = step_count = 0
    for run in runs:
        step_count += run.recipe.training.total_steps
        if (seconds := timings.read_seconds(store, get_run_workload(config, run))) is not None:
            timed_seconds += seconds
            timed_step_count += run.recipe.training.total_steps
    return timed_seconds * step_count / timed_step_count if timed_step_count else None


def estimate_rule_seconds(config: Config, store: Store, job_counts: Mapping[str, int]) -> dict[str, float]:
    """Return the CPU seconds for this many jobs of each rule that has a timing."""
    seconds = {rule: timings.read_seconds(store, get_rule_workload(config, rule)) for rule in job_counts}
    return {rule: value * job_counts[rule] for rule, value in seconds.items() if value is not None}
