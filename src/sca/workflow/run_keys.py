"""The keys of an experiment's data and runs, which are known before any job starts, and which runs are stored."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sca.cache import layout, registry, stamps
from sca.cache.code import are_fingerprints_current, compute_stage_fingerprint
from sca.cache.keys import Key, make_key
from sca.cache.plugin_code import fingerprint_component
from sca.cache.store import Store, combine_hashes
from sca.settings.components import Component
from sca.settings.config import Config
from sca.settings.errors import ScaError, describe_unknown
from sca.settings.experiment import Condition
from sca.settings.recipe import BaseRecipe, BaseRun


class RunId(NamedTuple):
    """A run of an experiment. With a `snapshot` such as `step-1300`, an intermediate checkpoint of that run."""

    experiment: str
    condition: str
    seed: str
    snapshot: str = ""

    @property
    def wildcards(self) -> dict[str, str]:
        """Those of the job that makes this checkpoint."""
        run = f"{self.seed}/{self.snapshot}" if self.snapshot else self.seed
        return {"experiment": self.experiment, "condition": self.condition, "run": run}

    @property
    def final(self) -> RunId:
        """The last checkpoint of the same run."""
        return RunId(self.experiment, self.condition, self.seed)

    @property
    def checkpoint_path(self) -> Path:
        """The checkpoint's path under results/."""
        return layout.get_run_file_path(**self.wildcards, name=layout.CHECKPOINT_NAME)

    @property
    def stored_name(self) -> str:
        """The checkpoint's name in the run's store entry."""
        return f"{self.snapshot}.safetensors" if self.snapshot else layout.CHECKPOINT_NAME


def parse_run_id(wildcards: Mapping[str, str]) -> RunId:
    """Return the checkpoint that a job with these `wildcards` makes or measures."""
    return RunId(wildcards["experiment"], wildcards["condition"], *wildcards["run"].split("/"))


def list_training_components(recipe: BaseRecipe) -> list[Component]:
    """Return the terms and the objective that train a run of `recipe`, and its task if that is a plugin's."""
    components = registry.list_task_components(recipe.task.name)
    components += [registry.get_component("term", name, task_name=recipe.task.name) for name, _ in recipe.terms]
    if objective := registry.resolve_objective(recipe):
        components.append(objective[0])
    return components


class RunKeys:
    """Resolves the conditions, tasks and runs that paths name, and raises `ScaError` for one that does not exist."""

    def __init__(self, config: Config, name: str, store: Store) -> None:
        self.config = config
        self.experiment = config.get_experiment(name)
        self.store = store
        self._run_keys: dict[RunId, Key] = {}

    def get_condition(self, name: str) -> Condition:
        """Return the condition called `name`."""
        conditions = self.experiment.conditions
        if name not in conditions:
            raise ScaError(f"experiments.{self.experiment.name}: {describe_unknown('condition', name, conditions)}")
        return conditions[name]

    def get_task_config(self, name: str) -> Any:
        """Return the task called `name`, which is `base` or the name of a condition that uses it."""
        return self.experiment.recipe.task if name == "base" else self.get_condition(name).recipe.task

    def get_run(self, run_id: RunId) -> BaseRun:
        """Return the settings of a run."""
        condition = self.get_condition(run_id.condition)
        setting = f"experiments.{run_id.experiment}.conditions.{run_id.condition}"
        seeds = list(map(str, condition.seeds))
        if run_id.seed not in seeds:
            raise ScaError(f"{setting}: {describe_unknown('seed', run_id.seed, seeds)}")
        snapshots = [f"step-{step}" for step in condition.recipe.training.snapshot_steps]
        if run_id.snapshot and run_id.snapshot not in snapshots:
            raise ScaError(f"{setting}.training.snapshots: {describe_unknown('snapshot', run_id.snapshot, snapshots)}")
        return condition.create_run(int(run_id.seed))

    def list_runs(self) -> list[RunId]:
        """Return every condition at each of its seeds."""
        return [RunId(self.experiment.name, condition.name, str(seed)) for condition, seed in self.experiment.runs]

    def get_parent(self, run_id: RunId) -> RunId | None:
        """Return the checkpoint that a fork starts from, or None for any other run."""
        parent = self.get_condition(run_id.condition).parent
        if not parent:
            return None
        return RunId(run_id.experiment, parent.condition, run_id.seed, f"step-{parent.step}" if parent.step else "")

    def get_data_key(self, rule: str, task_name: str, examples: str = "") -> Key:
        """Return the key of a task's corpus, its probe set, or its holdout with this number of `examples`."""
        task = self.get_task_config(task_name)
        code = [compute_stage_fingerprint("sca.stages.data", task.name)]
        code += [fingerprint_component(component, task.name) for component in registry.list_task_components(task.name)]
        return make_key(task.get_data_settings(rule, examples), code)

    def _compute_run_key(self, run_id: RunId) -> Key:
        """Return the key under which today's code would train the run."""
        run = self.get_run(run_id)
        condition = self.get_condition(run_id.condition)
        recipe = condition.recipe
        task_name = recipe.task.name
        unused_members = () if condition.parent else ("create_fork_state",)
        code = [compute_stage_fingerprint("sca.stages.train", task_name, unused_members)]
        code += [fingerprint_component(component, task_name) for component in list_training_components(recipe)]
        input_keys = [self.get_data_key(rule, condition.task_name) for rule in self.experiment.task.training_data]
        if parent := self.get_parent(run_id):
            input_keys.append(self.get_checkpoint_key(parent))
        return make_key(run.get_key_settings(), code, input_keys)

    def get_checkpoint_key(self, run_id: RunId) -> Key:
        """Return the key of a run or a snapshot. With `keep_stored_runs`, a run has the key that it is stored under."""
        if run_id.snapshot:
            self.get_run(run_id)  # validates the snapshot
            return make_key(run_id.snapshot, [], [self.get_checkpoint_key(run_id.final)])
        if run_id not in self._run_keys:
            key = self._compute_run_key(run_id)
            if self.config.keep_stored_runs:
                key = self.store.find_run_with_same_settings(key)
            self._run_keys[run_id] = key
        return self._run_keys[run_id]

    def get_stored_hashes(self, run_id: RunId) -> dict[str, str] | None:
        """Return the file hashes of a run's store entry, or None. A fork must have started from its stored parent."""
        parent_hashes = []
        if parent := self.get_parent(run_id):
            hashes = self.get_stored_hashes(parent.final) or {}
            if parent.stored_name not in hashes:
                return None
            parent_hashes.append(hashes[parent.stored_name])
        return self.store.get_hashes("train", self.get_checkpoint_key(run_id), combine_hashes(parent_hashes))

    def is_trained(self, run_id: RunId) -> bool:
        """Return whether a run is stored, or is current in results/, from where the next call imports it."""
        if self.get_stored_hashes(run_id):
            return True
        if parent := self.get_parent(run_id):
            parent_hashes = self.get_stored_hashes(parent.final)
            lacks_snapshot = parent_hashes and parent.stored_name not in parent_hashes
            if lacks_snapshot or not self.is_trained(parent.final):
                return False
        key = self.get_checkpoint_key(run_id)
        outputs = [run_id.checkpoint_path, run_id.checkpoint_path.with_name(layout.TRAJECTORY_NAME)]
        if stamps.is_stale(outputs, key, not self.config.keep_stored_runs) or self.store.list_replaced(key):
            return False
        return stamps.list_unmodified(outputs) == outputs

    def list_outdated_runs(self) -> list[tuple[str, int]]:
        """Return the condition and seed of each run that `keep_stored_runs` keeps although its code has changed."""
        if not self.config.keep_stored_runs:
            return []
        return [(run_id.condition, int(run_id.seed)) for run_id in self.list_runs() if self._is_outdated(run_id)]

    def _is_outdated(self, run_id: RunId) -> bool:
        key = self.get_checkpoint_key(run_id)
        backends = self.store.get_backends("train", key)
        return key != self._compute_run_key(run_id) or not are_fingerprints_current(backends)
