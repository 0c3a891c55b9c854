"""What the benchmark's measurements need of a task, for one trained run."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import pandas as pd
from numpy.typing import NDArray

from sca.method.erasure import FitFunction
from sca.settings.experiment import TaskEdit
from sca.settings.fields import Roles, Slices
from sca.settings.recipe import LabelShares
from sca.tasks.protocol import Task

Model = Any  # as `Task.create_model` returns it
Dataset = Any  # held-out items of every group
Indices = NDArray[Any]  # into the training lines
FeatureKind = Literal["alignment", "probe"]


class ReservedUnits(NamedTuple):
    """The arguments of `Step.rows` that select the weights to which an objective routes the concept."""

    heads: int
    units: int
    blocks: Sequence[int] | None = None


class Labelled(NamedTuple):
    """The training lines that have a label, in the form that the task's models take."""

    forget: Any
    retain: Any  # of other groups, without saying which


class Adapter(Hashable, Protocol):
    """One run's checkpoint and data. `Task.create_adapter` returns one."""

    task: Task
    recipe: Any
    concept: str  # the group to remove
    has_diverged: bool
    holdout: Dataset
    probe_names: tuple[str, ...]  # the first is the one that a report shows

    def load_model(self) -> Model:
        """Return a new copy of the run's model."""

    def save_model(self, model: Model, path: Path) -> None:
        """Write `model`, with its edits, as a checkpoint."""

    def draw_labels(self, shares: LabelShares) -> tuple[Indices, Indices]:
        """Return the indices of the forget and of the retain lines, which follow from the run's seed."""

    def select_lines(self, indices: Indices) -> Any:
        """Return training lines in the form that the task's models take."""

    def iter_line_features(
        self, model: Model, kind: FeatureKind, indices: Indices | None = None
    ) -> Iterator[tuple[Indices, NDArray[Any]]]:
        """Yield the indices and features [line, feature] of the training lines at `indices`, or all, in any order.

        For `alignment`, the one feature is the mean α. For `probe`, the features are the mean state at every slice.
        """

    def draw_fitting_and_tuning_sets(self, fitting_size: int, tuning_size: int) -> tuple[Dataset, Dataset]:
        """Return two datasets, disjoint from each other and from the holdout. The sizes are items per group."""

    def truncate_holdout(self, size: int) -> Dataset:
        """Return the first `size` items of each group of the holdout."""

    def score_groups(self, model: Model, dataset: Dataset) -> pd.DataFrame:
        """Return a row for each group: the mean score and null score, and `tv`, the distance from the target null.

        Only the concept's null score is read, and `tv` is NaN in a task that has no formula for the null.
        """

    def compute_null_score(self, dataset: Dataset) -> float:
        """Return the target null's mean score on the concept's items of `dataset`."""

    def compute_probe_inputs(self, model: Model, dataset: Dataset) -> tuple[Sequence[NDArray[Any]], NDArray[Any]]:
        """Return the states [item, D] for each of `probe_names`, and whether each item is the concept's."""

    def list_edit_sites(self) -> list[tuple[Slices, Roles]]:
        """Return the candidates among which a tuned removal chooses its slices and roles."""

    def apply_edit(self, model: Model, edit: TaskEdit) -> Model:
        """Return a copy of `model` with one of the experiment's edits built in, at its full dose."""

    def fit_erasure(
        self, model: Model, labelled: Labelled, fit: FitFunction, slices: Slices, roles: Roles
    ) -> Callable[[float], Model]:
        """Fit an eraser at each of `slices` in sequence, and return a function from a dose to the erased model.

        Empty `roles` select the task's default tokens.
        """

    def ablate_units(self, model: Model, units: ReservedUnits, steps: int, rate: float) -> Model:
        """Return a copy of `model` with `units` at zero, and then trained for `steps` on retain lines.

        `rate` is a multiple of the run's.
        """

    def distill(self, teacher: Model, training: Any, noise: float, excluded: Indices) -> Model:
        """Return a student that has learned the predictions of `teacher`, on the training lines not in `excluded`.

        It has no edits, and starts from the teacher's weights, interpolated by `noise` towards random ones.
        """

    def fine_tune(
        self, training: Any, record_steps: Sequence[int], dataset: Dataset, *, withhold_concept: bool
    ) -> Iterator[pd.Series]:
        """Train the run's model at the constant `training.rate`, with its edits kept on and a new optimiser.

        Yield the mean score of each group on `dataset`, at each of `record_steps`.
        """
