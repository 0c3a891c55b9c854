"""Which runs of a call will really train, and in which stacks."""

import json
import math
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from pathlib import Path

from sca.cache import layout
from sca.cache.keys import Key
from sca.cache.store import list_directory
from sca.settings.errors import ScaError
from sca.workflow import importer, paths
from sca.workflow.call import Call
from sca.workflow.devices import require_gpu
from sca.workflow.memory import estimate_memory_fraction
from sca.workflow.plan import STACKS_DIRECTORY
from sca.workflow.run_keys import RunId

GPU_STACK_SIZE = 48


def partition_runs[Item](items: Iterable[Item], get_shape: Callable[[Item], Hashable], size: int) -> list[list[Item]]:
    """Split `items` into as few stacks of one shape as `size` allows, as evenly as possible."""
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(get_shape(item), []).append(item)
    stacks = []
    for group in groups.values():
        stack_count = math.ceil(len(group) / size)
        stacks += [group[index::stack_count] for index in range(stack_count)]
    return stacks


class TrainingSchedule:
    """Snakemake adds each run that its targets need. A stack trains only those of its runs that have been added."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.project = call.project
        config = call.project.config
        self.stack_size = config.stack_size or (GPU_STACK_SIZE if config.device == "cuda" else 1)
        self.is_stacked = self.stack_size > 1 or config.device == "cuda"
        self.train_rule_names: set[str] = set()  # in the workflow, which may have renamed the rule
        self.runs: dict[RunId, Key] = {}  # that have been added
        self.pending_runs: dict[Key, RunId] = {}
        self._is_pending: dict[RunId, bool] = {}
        self._stacks: dict[str, list[list[RunId]]] = {}  # by experiment

    def _get_key(self, run_id: RunId) -> Key:
        return self.project[run_id.experiment].get_checkpoint_key(run_id)

    def is_forced(self, run_id: RunId) -> bool:
        """Return whether the user forced a run. Every job of a cluster is forced within its own process."""
        names: list[str | Path] = [*self.train_rule_names, *paths.list_outputs("train", run_id.wildcards)]
        return self.call.is_main_process and self.call.plan.is_forced(*names)

    def is_pending(self, run_id: RunId) -> bool:
        """Return whether a run will really train."""
        if run_id not in self._is_pending:
            keys = self.project[run_id.experiment]
            parent = keys.get_parent(run_id)
            has_pending_parent = parent is not None and self.is_pending(parent.final)
            self._is_pending[run_id] = has_pending_parent or self.is_forced(run_id) or not keys.is_trained(run_id)
        return self._is_pending[run_id]

    def get_memory_fraction(self, run_id: RunId) -> float:
        """Return the fraction of this machine's memory that training a run takes. Raise if it cannot fit."""
        if self.project.config.device != "cpu" or not self.call.is_local or not self.is_pending(run_id):
            return 0
        keys = self.project[run_id.experiment]
        run_count = min(self.stack_size, len(keys.experiment.runs))
        setting = f"experiments.{run_id.experiment}.conditions.{run_id.condition}"
        return estimate_memory_fraction(keys.get_run(run_id).recipe, run_count, setting)

    def add_run(self, run_id: RunId) -> None:
        """Check that a run can be made, and store any copy of it in results/, which its job would delete."""
        if run_id in self.runs or not self.call.is_main_process:
            return
        if self.project.config.keep_stored_runs and self.is_forced(run_id):
            raise ScaError("keep_stored_runs: switch it off to force runs to train again.")
        if self.call.runs_jobs:
            importer.import_runs(self.project.store, [run_id.checkpoint_path])
        key = self._get_key(run_id)
        if self.is_pending(run_id):
            self.get_memory_fraction(run_id)
            if self.call.runs_jobs and self.call.is_local and self.project.config.device == "cuda":
                require_gpu()
            self.pending_runs.setdefault(key, run_id)
        self.runs[run_id] = key
        if self.call.runs_jobs and (stack := self.find_stack(run_id)):
            self._write_stack(run_id.experiment, stack)

    def check_snapshot(self, snapshot: RunId) -> None:
        """Raise if the run was imported without this snapshot. A retrained run need not match the imported one."""
        self.add_run(snapshot.final)
        hashes = self.project.store.get_hashes("train", self._get_key(snapshot.final), None)
        if hashes and snapshot.stored_name not in hashes and not self.is_forced(snapshot.final):
            raise ScaError(
                f"{snapshot.checkpoint_path} is not in the store: its run was imported from results/ without it. "
                f"To train that run again, add `--forcerun {snapshot.final.checkpoint_path}`."
            )

    def _get_stack_shape(self, run_id: RunId) -> Hashable:
        """Return what the runs of a stack share. A run with an objective trains alone."""
        keys = self.project[run_id.experiment]
        run = keys.get_run(run_id)
        return self._get_key(run_id) if run.recipe.objective else keys.experiment.task.get_stack_key(run)

    def _list_stacks(self, experiment: str) -> list[list[RunId]]:
        if experiment not in self._stacks:
            pending_runs = filter(self.is_pending, self.project[experiment].list_runs())
            distinct_runs = {self._get_key(run_id): run_id for run_id in pending_runs}
            self._stacks[experiment] = partition_runs(distinct_runs.values(), self._get_stack_shape, self.stack_size)
        return self._stacks[experiment]

    def find_stack(self, run_id: RunId) -> str | None:
        """Return the number of the stack that will train a run, or None if it is not trained in a stack."""
        if not (self.is_stacked and self.call.is_main_process and self.is_pending(run_id)):
            return None
        key = self._get_key(run_id)
        stacks = self._list_stacks(run_id.experiment)
        return next(str(number) for number, stack in enumerate(stacks, 1) if key in map(self._get_key, stack))

    def _write_stack(self, experiment: str, stack: str) -> None:
        members = [
            (run_id.wildcards, str(key), self.is_forced(run_id))
            for run_id, key in self.runs.items()
            if run_id.experiment == experiment and self.find_stack(run_id) == stack
        ]
        self.call.plan.get_stack_path(experiment, stack).write_text(json.dumps(members), encoding="utf-8")

    def _get_flag_path(self, experiment: str, stack: str) -> Path:
        return STACKS_DIRECTORY / f"{self.call.id}-{experiment}-{stack}.done"

    @cached_property
    def _earlier_flags(self) -> dict[Path, Path]:
        """Map the path of each checkpoint that a stack has trained to the flag of the last such stack."""
        flags = [path for path in list_directory(STACKS_DIRECTORY) if path.suffix == ".done"]
        flags.sort(key=lambda path: path.stat().st_mtime_ns)
        return {Path(line): flag for flag in flags for line in flag.read_text(encoding="utf-8").splitlines()}

    def get_stack_flag(self, run_id: RunId) -> Path | None:
        """Return the flag of the stack that will train a run, or else of the one that did.

        Without the latter, Snakemake would rerun the job because its set of inputs has changed.
        """
        stack = self.find_stack(run_id)
        return (
            self._get_flag_path(run_id.experiment, stack) if stack else self._earlier_flags.get(run_id.checkpoint_path)
        )

    def list_stack_inputs(self, experiment: str, stack: str) -> list[Path]:
        """Return the corpora of a stack's runs, and the flags of the stacks that train their parents."""
        if not self.call.is_main_process:
            return []
        if self.call.runs_jobs:
            self._write_stack(experiment, stack)
        keys = self.project[experiment]
        inputs = set()
        for run_id in self._list_stacks(experiment)[int(stack) - 1]:
            task_name = keys.get_condition(run_id.condition).task_name
            inputs.add(layout.get_path("corpus", experiment=experiment, task=task_name))
            parent = keys.get_parent(run_id)
            if parent and (parent_stack := self.find_stack(parent.final)):
                inputs.add(self._get_flag_path(experiment, parent_stack))
        return sorted(inputs)
