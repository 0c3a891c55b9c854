"""What a call prints: what will train and for how long, its progress, one message for each error, and the findings."""

import logging
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from snakemake_interface_logger_plugins.common import LogEvent

from sca.cache import layout
from sca.cache.store import list_directory
from sca.settings.files import PROJECT, path_exists
from sca.workflow import forecast
from sca.workflow.call import Call
from sca.workflow.display import ProgressDisplay, print_status
from sca.workflow.errors import INTERRUPTED_MESSAGE, InterruptMonitor, read_error_message
from sca.workflow.job_keys import get_entry_prefix
from sca.workflow.paths import MEASUREMENT_RULES
from sca.workflow.plan import STACKS_DIRECTORY
from sca.workflow.progress import format_duration
from sca.workflow.schedule import TrainingSchedule
from sca.workflow.tracker import ProgressTracker

LONG_CALL_SECONDS = 3600
SILENT_FAILURE_MESSAGE = "the job ended without an error message, as it does when it is killed for lack of memory."


def _format_paths(paths: Sequence[str]) -> str:
    """Return the first three paths and a count of the rest."""
    return ", ".join(paths[:3]) + (f" and {len(paths) - 3} more" if len(paths) > 3 else "")


def _describe_duration(seconds: float, is_lower_bound: bool) -> str:
    """Return the forecast's sentence about the time that a call should take."""
    duration = format_duration(seconds, is_lower_bound)
    if seconds > LONG_CALL_SECONDS:
        return f"This is a long run: it should take {duration}. If you stop it, the same command resumes."
    return f"It should take {duration}."


class Console(logging.Handler):
    """Follows the events of Snakemake's logger. `jobs` has the rule and wildcards of our jobs, by first output."""

    def __init__(
        self, call: Call, schedule: TrainingSchedule, jobs: Mapping[Path, tuple[str, dict[str, str]]], example: str
    ) -> None:
        super().__init__()
        self.call = call
        self.schedule = schedule
        self.jobs = jobs
        self.example_target = example
        self.has_started = False  # stays false for options such as --dag
        self.job_counts: dict[str, int] = {}
        self.started_outputs: set[str] = set()
        self.display: ProgressDisplay | None = None
        self.error_messages: set[str] = set()  # of our jobs
        self.has_error = False
        self.is_closed = False
        self.interrupt_monitor = InterruptMonitor()

    def _get_rule(self, outputs: Sequence[str]) -> str | None:
        """Return the name in rules/ of the rule with these outputs, or None for a user's rule."""
        if outputs and Path(outputs[0]).parent == STACKS_DIRECTORY:
            return "stack"
        job = self.jobs.get(Path(outputs[0])) if outputs else None
        return job[0] if job else None

    def emit(self, record: logging.LogRecord) -> None:
        """Update the state for one event."""
        fields = vars(record)
        self.has_error |= record.levelno >= logging.ERROR
        match fields.get("event"):
            case LogEvent.WORKFLOW_STARTED:
                self.has_started = True
            case LogEvent.RUN_INFO if not self.job_counts:
                self.job_counts = fields["stats"]
                if not self.call.is_dry_run:
                    self._start_display(self._print_forecast())
            case LogEvent.JOB_INFO:
                self.started_outputs.update(fields["output"], fields["log"])
                if self.display:
                    self.display.tracker.start_job(
                        fields["jobid"], self._get_rule(fields["output"]) or fields["rule_name"]
                    )
            case LogEvent.JOB_FINISHED if self.display:
                self.display.tracker.end_job(fields["job_id"])
            case LogEvent.JOB_ERROR:
                if self.display:
                    self.display.tracker.end_job(fields["jobid"])
                if self.call.has_console and not self.interrupt_monitor.is_interrupted():
                    self._print_job_error(fields)

    def _get_error_message(self, fields: Mapping[str, Any]) -> str | None:
        """Return the cause of a job's failure, or None for a user's own rule."""
        if fields["log"] and (message := read_error_message(Path(fields["log"][0]))):
            return message
        if not self._get_rule(fields["output"]):
            return None
        return str(fields["rule_msg"] or SILENT_FAILURE_MESSAGE)  # a cluster gives a reason, such as a time limit

    def _print_job_error(self, fields: Mapping[str, Any]) -> None:
        message = self._get_error_message(fields)
        if message and message not in self.error_messages:
            self.error_messages.add(message)
            is_stack = self._get_rule(fields["output"]) == "stack"
            action = "train a stack of runs" if is_stack else f"make {fields['output'][0]}"
            print_status(f"Error: {message}\nCould not {action}. Log: {', '.join(fields['log'])}")

    def should_show(self, record: logging.LogRecord) -> bool:
        """Return whether the console also shows Snakemake's own `record`. Its log file keeps every record."""
        fields = vars(record)
        if not (self.call.has_console and self.has_started):
            return True
        if record.levelno < logging.ERROR:
            return record.levelno >= logging.WARNING or not self.call.is_brief or self.call.is_dry_run
        if self.interrupt_monitor.is_interrupted():
            return False
        if "--show-failed-logs" in sys.argv:
            return True
        if fields.get("event") == LogEvent.JOB_ERROR:
            return not self._get_error_message(fields)
        if fields.get("exception") == "RuleException":
            return not any(
                str(rules) in str(record.msg) for rules in (PROJECT / "rules", (PROJECT / "rules").resolve())
            )
        return not self.error_messages  # after one of those, Snakemake only adds that a job has failed

    @cached_property
    def _unstored_job_counts(self) -> dict[str, int]:
        """`job_counts` without the measurements that will only be copied from the store."""
        project = self.call.project
        entries = (entry for rule in MEASUREMENT_RULES for entry in list_directory(project.store.root / rule))
        prefixes = {entry.name.partition("-")[0] for entry in entries}
        unstored_counts = Counter(
            rule
            for rule, wildcards in self.jobs.values()
            if get_entry_prefix(project.get_key(rule, wildcards)) not in prefixes
        )
        return {rule: min(count, unstored_counts[rule]) for rule, count in self.job_counts.items()}

    def _estimate_seconds(self) -> dict[str, float]:
        """Return the wall time of each rule that has a timing. A GPU and a cluster have none."""
        project = self.call.project
        if project.config.device != "cpu" or self.call.gpu_profile or not self.call.is_local:
            return {}
        seconds = forecast.estimate_rule_seconds(project.config, project.store, self._unstored_job_counts)
        runs = [project[run_id.experiment].get_run(run_id) for run_id in self.schedule.pending_runs.values()]
        if training_seconds := forecast.estimate_training_seconds(project.config, project.store, runs):
            seconds["train"] = training_seconds
        core_count = forecast.get_usable_core_count(self.call.core_count)
        return {rule: value / core_count for rule, value in seconds.items()}

    def _print_forecast(self) -> dict[str, float]:
        """Print what will really train, and return `_estimate_seconds`."""
        config = self.call.project.config
        pending_runs = list(self.schedule.pending_runs.values()) if self.job_counts else []
        seconds = self._estimate_seconds() if self.job_counts else {}
        run_count = len(set(self.schedule.runs.values()))
        text = f"Scale {config.scale}, on {config.device}: "
        text += f"{len(pending_runs)} of {run_count} runs will train and {run_count - len(pending_runs)} are stored"
        if stacks := {(run.experiment, stack) for run in pending_runs if (stack := self.schedule.find_stack(run))}:
            text += f", in {len(stacks)} {'stack' if len(stacks) == 1 else 'stacks'}"
        if pending_runs and "train" not in seconds:
            text += ". The time left is shown once training has begun."
        elif sum(seconds.values()) >= 1:
            rules = {rule for rule, count in self._unstored_job_counts.items() if count}
            has_untimed_rule = bool(rules & {*MEASUREMENT_RULES, "table", "figure", "report"} - seconds.keys())
            text += f". {_describe_duration(sum(seconds.values()), has_untimed_rule)}"
        else:
            text += "."
        if run_count:
            print_status(text)
        return seconds

    def _read_run_fraction(self, key: object) -> float:
        try:
            return float(self.call.plan.get_progress_path(key).read_text(encoding="utf-8"))
        except OSError, ValueError:  # it has not begun, is being written, or was trained by another call
            return float(path_exists(self.call.project.store.root / "train" / str(key)))

    def _start_display(self, expected_seconds: Mapping[str, float]) -> None:
        if self.call.is_brief:
            keys = list(self.schedule.pending_runs)
            tracker = ProgressTracker(
                self.job_counts, expected_seconds, lambda: list(map(self._read_run_fraction, keys))
            )
            self.display = ProgressDisplay(tracker)
            self.display.start()

    def _print_outcome(self) -> None:
        """Print the findings of each report, and which targets are up to date."""
        targets = [target for target in self.call.targets if Path(target) in self.jobs or path_exists(Path(target))]
        reports = [str(path) for path, (rule, _) in self.jobs.items() if rule == "report"]
        omitted = [path for path in targets if path not in self.started_outputs] if self.call.omits_jobs else []
        if self.call.omits_jobs:
            reports = [path for path in reports if path in self.started_outputs]
        if self.call.is_brief and not self.call.is_dry_run:
            for report in filter(path_exists, map(Path, reports)):
                summary = report.with_name(layout.SUMMARY_NAME).read_text(encoding="utf-8")
                print_status(f"\n{summary.strip()}\n\nThe report is {report}")
            if others := [path for path in targets if path not in (*reports, *omitted) and path_exists(Path(path))]:
                print_status(f"Up to date: {_format_paths(others)}")
            if not (self.job_counts or reports or targets):
                print_status("Nothing to be done.")
        if omitted:
            print_status(f"Not built: {_format_paths(omitted)}. No job of this call makes that.")
        if not (self.jobs or self.job_counts or self.call.targets):
            print_status(f"No target was given. Name one, as in: snakemake --cores 4 {self.example_target}")

    def close(self) -> None:
        """Snakemake calls this when the call ends."""
        if self.is_closed:
            return
        self.is_closed = True
        self.call.close()
        if self.display:
            self.display.stop()
        if self.interrupt_monitor.is_interrupted():
            sys.excepthook = lambda *_: None  # Snakemake catches KeyboardInterrupt only while it schedules jobs
            print_status(INTERRUPTED_MESSAGE)
        elif self.has_started and not self.has_error:
            if self.call.is_dry_run:
                self._print_forecast()
            if not self.call.is_module and not self.call.is_touch:
                self._print_outcome()
        super().close()
