"""Tracking a running call: what its jobs are doing, and the time left at the pace of each activity so far."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import fmean

from sca.workflow.paths import MEASUREMENT_RULES

ACTIVITIES = {
    **dict.fromkeys(("corpus", "holdout", "probe"), "preparing data"),
    **dict.fromkeys(("stack", "train"), "training"),
    "bake": "saving models",
    "snapshot": "copying snapshots",
    **dict.fromkeys(MEASUREMENT_RULES, "measuring"),
    **dict.fromkeys(("table", "format_table"), "making tables"),
    "figure": "drawing",
    **dict.fromkeys(("report", "methods"), "writing the report"),
}
CALIBRATION_FRACTION = 0.2  # of an activity, over which its measured pace replaces the recorded one


@dataclass
class Activity:
    """The jobs of one kind. For training, the unit is a run."""

    total: int = 0
    expected_seconds: float | None = None  # of wall time, from the store's timings
    completed: float = 0
    elapsed_seconds: float = 0  # its share of the call's wall time
    first_progress: tuple[float, float] | None = None  # those two values then, which excludes compiling and imports

    def get_seconds_left(self) -> float | None:
        """Return None if the activity has neither a timing nor a pace yet."""
        if self.completed >= self.total:
            return 0
        remaining = self.total - self.completed
        recorded = None if self.expected_seconds is None else self.expected_seconds * remaining / self.total
        first_seconds, first_completed = self.first_progress or (0, self.completed)
        if self.completed <= first_completed:
            return recorded
        measured = remaining * (self.elapsed_seconds - first_seconds) / (self.completed - first_completed)
        if recorded is None:
            return measured
        weight = min(1, self.completed / self.total / CALIBRATION_FRACTION)
        return weight * measured + (1 - weight) * recorded


class ProgressTracker:
    """`job_counts` and `expected_seconds` are by rule. `read_run_fractions` gives each pending run's progress."""

    def __init__(
        self,
        job_counts: Mapping[str, int],
        expected_seconds: Mapping[str, float],
        read_run_fractions: Callable[[], list[float]],
    ) -> None:
        self.read_run_fractions = read_run_fractions
        self.run_fractions = read_run_fractions()
        self.activities = {name: Activity() for name in ACTIVITIES.values()}
        for rule, name in ACTIVITIES.items():
            activity = self.activities[name]
            activity.total += job_counts.get(rule, 0)
            if rule in expected_seconds:
                activity.expected_seconds = (activity.expected_seconds or 0) + expected_seconds[rule]
        self.activities["training"].total = len(self.run_fractions)
        self.running_rules: dict[int, str] = {}  # by job id
        self.elapsed_seconds = 0.0

    def start_job(self, job_id: int, rule: str) -> None:
        """Record that a job of `rule` is running."""
        self.running_rules[job_id] = rule

    def end_job(self, job_id: int) -> None:
        """Record that a job has finished or failed."""
        name = ACTIVITIES.get(self.running_rules.pop(job_id, ""))
        if name and name != "training":
            self.activities[name].completed += 1

    def update(self, elapsed_seconds: float) -> None:
        """Read the runs' progress, and divide the time since the last update among the running jobs."""
        self.run_fractions = self.read_run_fractions()
        self.activities["training"].completed = sum(self.run_fractions)
        running = Counter(map(ACTIVITIES.get, self.running_rules.copy().values()))  # another thread changes it
        for name, activity in self.activities.items():
            if running[name]:
                activity.elapsed_seconds += (elapsed_seconds - self.elapsed_seconds) * running[name] / running.total()
            if activity.completed and not activity.first_progress:
                activity.first_progress = (activity.elapsed_seconds, activity.completed)
        self.elapsed_seconds = elapsed_seconds

    def get_seconds_left(self) -> tuple[float | None, bool]:
        """Return the time left, or None until training has a pace, and whether it includes every activity."""
        seconds = {name: activity.get_seconds_left() for name, activity in self.activities.items()}
        total = None if seconds["training"] is None else sum(filter(None, seconds.values()))
        return total or None, None not in seconds.values()

    def describe_activities(self) -> str:
        """Return text such as `measuring (2 of 88 done), drawing (1 of 12 done)`."""
        rules = list(dict.fromkeys(self.running_rules.copy().values()))
        running = set(map(ACTIVITIES.get, rules))
        parts = [self._describe_activity(name) for name in self.activities if name in running]
        parts += [f"running rule {rule}" for rule in rules if rule not in ACTIVITIES]
        return ", ".join(parts) or "starting jobs"

    def _describe_activity(self, name: str) -> str:
        activity = self.activities[name]
        if name != "training":
            return f"{name} ({activity.completed:.0f} of {activity.total} done)" if activity.total > 1 else name
        finished_count = self.run_fractions.count(1)
        if finished_count == activity.total:
            return "copying runs from the store"
        # The runs of a stack finish together, so their count alone would not change.
        return f"training ({finished_count} of {activity.total} runs done, {fmean(self.run_fractions):.0%} of steps)"
