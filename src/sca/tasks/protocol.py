"""The interface through which the general code reaches a task.

A built-in task is the module `sca.tasks.<name>.task`. It defines constants, and imports every other member with `lazy`,
so that loading it imports no NumPy, pandas or torch, and so that a key can cover only the members that a stage uses.
A plugin's task is a class with `@sca.task`.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

lazy import torch

from sca.settings.components import DECLARED
from sca.settings.edits import BaseEdit
from sca.settings.errors import ScaError, describe_unknown, wrap_plugin_errors
from sca.settings.recipe import BaseRecipe, BaseRun
lazy from sca.tasks.checkpoint import BaseCheckpoint, get_task_name, read_checkpoint_file

DEFAULT_TASK_NAME = "colour"


class TrainingLoop(Protocol):
    """Trains a stack of runs as it is iterated. `index` is a run's position in the stack."""

    step: int  # the number of completed steps
    total_steps: int

    def __iter__(self) -> Iterator[int]:
        """Train, and yield `step` whenever a resume state can be taken."""

    def get_diverged_step(self, index: int, /) -> int | None:
        """Return the step at which the run was found to have diverged, or None."""

    def get_records(self, index: int, /) -> Sequence[dict[str, float]]:
        """Return the rows of the run's trajectory so far. Each has its `step`."""

    def get_provenance(self) -> dict[str, Any]:
        """Return the names of the `device` and the `backend`, and the `versions` of the libraries by name."""

    def get_checkpoint(self, index: int, step: int, about: dict[str, Any], /) -> BaseCheckpoint:
        """Return the run at its last step or at a snapshot's. `step` and `diverged` are added to `about`."""

    def get_resume_state(self, index: int, about: dict[str, Any], /) -> BaseCheckpoint:
        """Return all that `resume` needs. `step` and `diverged` are added to `about`."""

    def resume(self, index: int, state: BaseCheckpoint, /) -> None:
        """Restore the run from `state`, before iteration."""


class Task(Protocol):
    """The members of a task. Only the task knows the type of its models, so they are `Any` here."""

    name: str
    defaults: Mapping[str, Any]  # its entry of `tasks` in the config, which config files override
    component_packages: tuple[str, ...]  # the subpackages of `sca.tasks` whose measurements and analyses it has

    recipe_type: type[BaseRecipe]
    run_type: type[BaseRun]
    edit_type: type[BaseEdit]
    checkpoint_type: Any  # a subclass of `BaseCheckpoint`; `Protocol` evaluates annotations, which would import NumPy
    training_data: tuple[str, ...]  # the kinds of data file that the rule `train` takes: `corpus`, and perhaps `probe`
    needs: Mapping[str, Any]  # each `sca.settings.needs.Need` that it adds or overrides, by name

    # The names that the task's tables give to the group and the score of a held-out item.
    group_column: str  # also the noun for a group in a report; the concept is one of the groups
    score_column: str
    score_label: str  # for an axis or a sentence
    higher_is_better: bool
    has_null_formula: bool  # for a model that lacks the concept; if not, the benchmark's jobs get the withheld run
    # The module whose `REPORT` is the task's `TaskReport`. It is a name, so that no run's key covers the report.
    report_module: str

    def write_data(self, task_config: Any, kind: str, variant: str, path: Path, /) -> None:
        """Write a data file to `path`. `task_config.get_data_settings(kind, variant)` is its key's settings."""

    def get_stack_key(self, run: Any, /) -> Hashable:
        """Return a value that is equal for runs that can train in one stack."""

    def count_stacks(self, runs: Sequence[Any], device: torch.device, /) -> int:
        """Return how many consecutive stacks `runs` must be split into, to fit on `device`."""

    def estimate_memory(self, recipe: Any, run_count: int, /) -> dict[str, float]:
        """Return the bytes that a stack of `run_count` runs needs on the CPU, by the settings that determine them."""

    def build_loop(
        self, runs: Sequence[Any], device: torch.device, corpus_paths: Mapping[Any, Path], step: int, fork_state: Any, /
    ) -> TrainingLoop:
        """Return the loop that trains `runs` from `step` on. `corpus_paths` is by `recipe.task`, and may be empty."""

    def create_fork_state(self, parents: Sequence[BaseCheckpoint], runs: Sequence[Any], /) -> Any:
        """Return the `fork_state` with which each of `runs` starts from its parent. Only a task with forks has this."""

    def load_for_condition(self, path: Path, condition: Any, /) -> BaseCheckpoint:
        """Return the checkpoint at `path` as `condition` measures it: with its own `recipe.task`."""

    def create_model(self, checkpoint: Any, /) -> Any:
        """Return `checkpoint` as a `torch.nn.Module`, which is what a `@measurement` function takes."""

    def load_measurement_inputs(
        self, checkpoint: Any, condition: Any, input_paths: Mapping[str, list[Path]], device: torch.device, /
    ) -> dict[str, Any]:
        """Return the arguments of a measurement with `files`, by name. Only a task with such measurements has this."""

    def create_adapter(self, inputs: Mapping[str, Any], /) -> Any:
        """Return a `sca.benchmark.adapter.Adapter` for a measurement's `inputs`. Only the benchmark calls this."""


@cache
def _list_built_in_names() -> list[str]:
    return sorted(path.parent.name for path in Path(__file__).parent.glob("*/task.py"))


def list_task_names() -> list[str]:
    """Return the names of the built-in tasks, and then those of plugins."""
    return [*_list_built_in_names(), *DECLARED["task"]]


@cache
def _create_plugin_task(name: str, task_type: Any) -> Task:
    if name in _list_built_in_names():
        raise ScaError(f"plugins: the task {name!r} is built in; give yours another name.")
    with wrap_plugin_errors(f"the task {name!r}"):
        task: Task = task_type()
    task.name = name
    return task


def get_task(name: str) -> Task:
    """Return the task called `name`."""
    if name in DECLARED["task"]:
        return _create_plugin_task(name, DECLARED["task"][name].function)
    if name not in _list_built_in_names():
        raise ScaError(describe_unknown("task", name, list_task_names()))
    task: Task = import_module(f"sca.tasks.{name}.task")
    return task


def load_any_checkpoint(path: Path, arrays: bool = True) -> BaseCheckpoint:
    """Return the checkpoint at `path`, as the task that wrote it loads it. Without `arrays`, read only its header."""
    header, _ = read_checkpoint_file(path, arrays=False)
    return get_task(get_task_name(header) or DEFAULT_TASK_NAME).checkpoint_type.load(path, arrays)
