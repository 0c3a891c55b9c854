"""`sca.ClassifierTask`: a whole task from a table of examples and a network."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from pydantic import create_model as create_settings_type
lazy import numpy as np
lazy import pandas as pd
lazy from torch import Tensor, nn

from sca.settings.errors import ScaError, wrap_plugin_errors
from sca.settings.fields import Settings
from sca.settings.files import merge_settings
from sca.tasks.checkpoint import BaseCheckpoint
from sca.tasks.generic import benchmark, data, inputs, stacks, training
from sca.tasks.generic.model import Batch, TaskModel, create_model
from sca.tasks.generic.settings.edits import Edit
from sca.tasks.generic.settings.needs import NEEDS
from sca.tasks.generic.settings.recipe import Recipe, Run, TaskConfig

DEFAULTS = {
    "recipe": {
        "task": {"withhold": [], "holdout": 200},
        "model": {},
        "training": {"steps": 1000, "batch_size": 64, "rate": 0.003, "records": 25},
        "anchor": {},
        "labels": 0.1,
    },
    "edits": {"main": {"doses": [0.25, 0.5, 0.75, 1]}},
    "sections": ["edit", "rivals", "relearning", "task-score", "sweep"],
}


class ClassifierModel(TaskModel):
    """A classifier, whose examples count as sequences of one token."""

    def __init__(self, run: Run, task: ClassifierTask) -> None:
        with wrap_plugin_errors(f"create_network of the task {task.name!r}"):
            network = task.create_network(run.recipe.model)
        super().__init__(run, network, task.sites)
        self.task = task

    def encode(self, examples: pd.DataFrame, rng: np.random.Generator | None = None) -> Batch:
        with wrap_plugin_errors(f"encode of the task {self.task.name!r}"):
            features, targets = self.task.encode(examples)
            return Batch(features.to(self.device), targets.to(self.device).view(len(examples), 1))

    def compute_logits(self, inputs: Tensor) -> Tensor:
        with wrap_plugin_errors(f"the network of the task {self.task.name!r}"):
            logits: Tensor = self.network(inputs)
        return logits[:, None]


class ClassifierTask:
    """Implements `sca.Task`. A subclass gives `sites`, `load_table`, `encode` and `create_network`.

    `recipe` overrides the default recipe. Any new names under its `task` and `model` become settings, with the type
    of their value.
    """

    name: str
    sites: ClassVar[Sequence[str]]  # the submodules whose outputs [B, D] are anchored, in execution order
    recipe: ClassVar[Mapping[str, Any]] = {}

    def load_table(self, settings: Any) -> pd.DataFrame:
        """Return a row for each example, with its `group`. `settings` is `recipe.task`."""
        raise NotImplementedError("the task must define load_table")

    def encode(self, rows: pd.DataFrame) -> tuple[Tensor, Tensor]:
        """Return the inputs [B, ...] and the class indices [B] of `rows` of that table."""
        raise NotImplementedError("the task must define encode")

    def create_network(self, settings: Any) -> nn.Module:
        """Return a module from inputs to logits [B, class]. `settings` is `recipe.model`."""
        raise NotImplementedError("the task must define create_network")

    component_packages = ("generic",)
    training_data = ("corpus",)
    group_column = "group"
    score_column = "loss"
    score_label = "loss"
    higher_is_better = False
    has_null_formula = False
    report_module = "sca.tasks.generic.analyses.page"
    edit_type = Edit
    needs = NEEDS
    write_data = staticmethod(data.write_data)
    get_stack_key = staticmethod(stacks.get_stack_key)
    count_stacks = staticmethod(stacks.count_stacks)
    build_loop = staticmethod(training.build_loop)
    create_fork_state = staticmethod(training.create_fork_state)
    load_for_condition = staticmethod(inputs.load_for_condition)
    load_measurement_inputs = staticmethod(inputs.load_measurement_inputs)
    create_model = staticmethod(create_model)
    create_adapter = staticmethod(benchmark.create_adapter)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return dict(merge_settings(DEFAULTS, {"recipe": self.recipe}))

    def _create_settings_type(self, group: str, base: type[Settings]) -> type[Settings]:
        values = self.defaults["recipe"][group]
        types = {name: tuple if isinstance(value, list) else type(value) for name, value in values.items()}
        fields: dict[str, Any] = {name: types[name] for name in types if name not in base.model_fields}
        return create_settings_type(f"{group.title()}Config", __base__=base, **fields)

    @cached_property
    def recipe_type(self) -> type[Recipe]:
        task_type = self._create_settings_type("task", TaskConfig)
        model_type = self._create_settings_type("model", Settings)
        return create_settings_type("Recipe", __base__=Recipe, task=task_type, model=model_type)

    @cached_property
    def run_type(self) -> type[Run]:
        return create_settings_type("Run", __base__=Run, recipe=self.recipe_type)

    @cached_property
    def checkpoint_type(self) -> type[BaseCheckpoint]:
        return type("Checkpoint", (BaseCheckpoint,), {"task_name": self.name, "run_type": self.run_type})

    def estimate_memory(self, recipe: Recipe, run_count: int) -> dict[str, float]:
        return {"the model's size": 0}

    def read_examples(self, settings: TaskConfig) -> pd.DataFrame:
        with wrap_plugin_errors(f"load_table of the task {self.name!r}"):
            table = self.load_table(settings)
        if not isinstance(table, pd.DataFrame) or "group" not in table or table["group"].isna().any():
            raise ScaError(f"load_table of the task {self.name!r} must return a DataFrame with a `group` in each row.")
        return table.astype({"group": str}).reset_index(drop=True)

    def build_model(self, run: Run) -> ClassifierModel:
        return ClassifierModel(run, self)
