"""The settings that determine one run of the colour task. The default values, with comments, are in config.yaml.

A field has a default here only if a released checkpoint may lack it. That default is what such a run was
trained with, and is left out of keys, so that stored runs are still found.
"""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from sca.settings.errors import ScaError, prefix_errors, validate_settings
from sca.settings.fields import (
    Distinct,
    Fraction,
    GradedWeights,
    Many,
    Positive,
    Settings,
    Slices,
    Temperatures,
    Weights,
    resolve_slices,
)
from sca.settings.recipe import BaseModelConfig, BaseRecipe, BaseRun
from sca.tasks.colour.settings.applied_edit import AppliedEdit
from sca.tasks.colour.settings.task_config import ExampleCount, TaskConfig, get_line_length

MAX_STEPS = 2_000_000
EDIT_AWARE_DEFAULTS = {
    "batch_fraction": 0.167,
    "loss_weight": 0.05,
    "start_fraction": 0.3,
    "pseudo_label_threshold": 0.5,
}
Decay = Annotated[float, Field(ge=0, lt=1)]


class CoarseConfig(Settings):
    """The first phase of a run, which trains on a smaller colour grid."""

    levels: int = Field(ge=2, le=7)
    share: float = Field(gt=0, lt=1)
    noise: Fraction
    rate: Positive


class ModelConfig(BaseModelConfig):
    """The architecture of the nGPT."""

    rope_base: Positive
    sharpen: Positive
    residual_rate: Annotated[float, Field(gt=0, le=1)] | None

    @property
    def rate(self) -> float:
        """The fraction of the way that each sublayer moves the state towards its own output."""
        return self.residual_rate or 1 / self.blocks


class TrainingConfig(Settings):
    """The steps, the batches and the optimiser."""

    steps: int = Field(ge=1, le=1000 * MAX_STEPS)
    length: float = Field(gt=0, le=MAX_STEPS)
    windows: int = Field(ge=1, le=1024)
    window: int = Field(ge=12, le=512)
    batches: Literal["windows", "lines"]
    targets: Literal["sampled", "exact"]
    optimiser: Literal["adam", "muon"]
    rate: Positive
    table_rate: Positive
    warmup: Fraction
    hold: Decay
    rate_floor: Fraction
    betas: tuple[Decay, Decay]
    epsilon: Positive
    records: int = Field(ge=1, le=1000)
    snapshots: Annotated[tuple[Annotated[float, Field(gt=0, lt=1)], ...], Field(max_length=50), Many, Distinct]
    coarse: CoarseConfig | None = None
    smoothing: Annotated[float, Field(ge=0, le=1000)] = 0

    @model_validator(mode="after")
    def _check_step_count(self) -> Self:
        if not 1 <= self.total_steps <= MAX_STEPS:
            raise ValueError(f"steps × length is {self.total_steps:,}; the limits are 1 and {MAX_STEPS:,}.")
        if self.warmup >= self.length:
            raise ValueError(f"the warmup ({self.warmup}) must be shorter than the length ({self.length}).")
        return self

    @property
    def total_steps(self) -> int:
        """`steps` times `length`."""
        return round(self.steps * self.length)

    @property
    def coarse_steps(self) -> int:
        """The step count of the coarse phase. The last step of a run is never part of it."""
        return min(round(self.coarse.share * self.total_steps), self.total_steps - 1) if self.coarse else 0

    def get_step_at(self, fraction: float) -> int:
        """Return the step at which `fraction` of the run is complete."""
        return max(1, round(fraction * self.total_steps))

    @property
    def snapshot_steps(self) -> tuple[int, ...]:
        """The steps after which a checkpoint is kept."""
        return tuple(sorted(set(map(self.get_step_at, self.snapshots))))


class PullConfig(Settings):
    """The loss term that aligns labelled lines with their concept's axis."""

    weight: Weights
    cap: Annotated[float, Field(ge=0.01, le=1)] | None
    slices: Slices
    position_tau: Temperatures
    slice_tau: Temperatures
    heat: Temperatures = ((0.0, 1.0),)


class RepelConfig(Settings):
    """The loss term that penalises every state's alignment with the concepts' axes."""

    weight: GradedWeights
    slices: Slices


class EditAwareConfig(Settings):
    """A second pass, which trains the edited model on lines that the axis labels as negative."""

    batch_fraction: float = Field(gt=0, le=1)
    loss_weight: Positive
    start_fraction: Decay
    pseudo_label_threshold: float = Field(gt=0, le=1)

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, value: Any) -> Any:
        """Fill in defaults here and not on the fields, so that keys and checkpoints hold every value."""
        return EDIT_AWARE_DEFAULTS | value if isinstance(value, dict) else value


class AnchorConfig(Settings):
    """How lines are labelled, and the two terms."""

    label_rate: Fraction
    redraw: bool
    matched: bool
    pull: PullConfig
    repel: RepelConfig
    edit_aware: EditAwareConfig | None = None


class _AlsoScore(Settings):
    """Validates a condition's `also_score`."""

    also_score: Annotated[tuple[ExampleCount, ...], Many, Distinct]


class Recipe(BaseRecipe):
    """A recipe of the colour task."""

    task: TaskConfig
    model: ModelConfig
    training: TrainingConfig
    anchor: AnchorConfig | None

    @model_validator(mode="after")
    def _apply_fixed_labels(self) -> Self:
        if self.objective and not self.labels:
            raise ValueError("objective: set `labels` too, to the share of the concept's lines that are labelled.")
        if self.labels and len(self.task.concepts) > 1:
            raise ValueError("labels: methods are compared on one concept, and task.concept lists several.")
        if self.labels and self.anchor:
            anchor = self.anchor.model_copy(update={"label_rate": self.labels, "redraw": False})
            object.__setattr__(self, "anchor", anchor)
        return self

    @model_validator(mode="after")
    def _check_task_against_model_and_training(self) -> Self:
        task = self.task
        window = self.training.window
        if len(task.concepts) >= self.model.width:
            raise ValueError(f"task.concept: {len(task.concepts)} axes leave no room in a model of this width.")
        if self.training.coarse and self.training.coarse.levels >= task.levels:  # the task is coarse already
            object.__setattr__(self, "training", self.training.model_copy(update={"coarse": None}))
        if task.longest_line > window:
            raise ValueError(
                f"task.examples: a line with {task.examples[-1]} examples has {task.longest_line} tokens, "
                f"more than training.window ({window})."
            )
        if (task.contexts - task.training_contexts) * get_line_length(task.examples[0]) <= window:
            raise ValueError("task.contexts: too few are left for validation to fill one training.window.")
        return self

    @model_validator(mode="after")
    def _resolve_anchor_slices(self) -> Self:
        """Replace a set's name by its slices, so that `all` and the equivalent list give one key."""
        if not self.anchor:
            return self
        for name in ("pull", "repel"):
            term = getattr(self.anchor, name)
            with prefix_errors(f"anchor.{name}.slices: "):
                object.__setattr__(term, "slices", resolve_slices(term.slices, self.model.blocks))
        return self

    def check_written_paths(self, paths: Collection[str], prefix: str = "") -> None:
        """Refuse the anchor's own label settings beside `labels`, which overrides them."""
        for path in ("anchor.label_rate", "anchor.redraw"):
            if self.labels and path in paths:
                raise ScaError(f"{prefix}{path}: `labels` decides the anchor's labels here; set only one of the two.")

    def check_fork(self, written_training: Collection[str]) -> None:
        """Refuse a coarse phase."""
        if "coarse" in written_training:
            raise ValueError("a fork starts on the task's own colours, so it takes no training.coarse.")

    def list_holdout_variants(self, also_score: Any, path: str) -> tuple[int, ...]:
        """Return the example counts to score at: the median of those trained on, and then `also_score`."""
        further_counts = validate_settings(_AlsoScore, {"also_score": also_score}, path).also_score
        return tuple(dict.fromkeys((self.task.usual_examples, *further_counts)))

    @property
    def edit_aware(self) -> EditAwareConfig | None:
        """`anchor.edit_aware`, or None without an anchor."""
        return self.anchor.edit_aware if self.anchor else None

    @property
    def edited_row_count(self) -> int:
        """The number of windows in the edited pass; 0 without one."""
        return max(1, round(self.edit_aware.batch_fraction * self.training.windows)) if self.edit_aware else 0

    @property
    def first_edited_step(self) -> int:
        """The first step with an edited pass; without any, the end of the run."""
        return int((self.edit_aware.start_fraction if self.edit_aware else 1) * self.training.total_steps)

    @property
    def as_trained(self) -> Self:
        """A copy without the settings that only a removal reads, so that methods share the run they start from."""
        labels = self.labels if self.objective or self.terms else None  # an anchor has copied it to `label_rate`
        return super().as_trained.model_copy(update={"labels": labels})

    @property
    def coarse_task(self) -> TaskConfig | None:
        """The task of the first `training.coarse_steps` steps; None without a coarse phase."""
        if not (coarse := self.training.coarse):
            return None
        changes = {"levels": coarse.levels, "op_noise": coarse.noise * self.task.op_noise}
        return TaskConfig.model_validate(self.task.model_dump(exclude={"custom"}) | changes)


class Run(BaseRun):
    """A run of the colour task."""

    recipe: Recipe
    edits: tuple[AppliedEdit, ...] = ()

    def get_key_settings(self) -> dict[str, Any]:
        """Leave out the holdout's size, and add the hashes of the custom ops' answers on the coarse grid."""
        settings = self.model_dump(exclude={"recipe": {"task": {"holdout"}}}, exclude_defaults=True)
        if coarse_task := self.recipe.coarse_task:
            settings["coarse_answers"] = coarse_task.custom
        return settings

    def create_fork(self, recipe: Recipe, seed: int, edit: AppliedEdit | None = None) -> Run:
        """Return the run of `recipe` that starts from this one's weights, with its edits and `edit` kept on."""
        parent_shape = self.recipe.model.model_dump(exclude={"sharpen"}) | {"levels": self.recipe.task.levels}
        child_shape = recipe.model.model_dump() | {"levels": recipe.task.levels}
        for name, expected in parent_shape.items():
            if child_shape[name] != expected:
                path = "task.levels" if name == "levels" else f"model.{name}"
                raise ValueError(f"{path} is {child_shape[name]}, but {expected} in the model that it starts from.")
        # The parent's embedding and readout already cover all of the task's colours.
        recipe = recipe.model_copy(update={"training": recipe.training.model_copy(update={"coarse": None})})
        edits = (*self.edits, edit) if edit else self.edits
        return Run.model_construct(recipe=recipe, seed=seed, generation=self.generation + 1, edits=edits)

    @property
    def stack_shape(self) -> tuple[Any, ...]:
        """The settings that runs must share to train in one stack."""
        recipe = self.recipe
        per_run_settings = {"rate", "warmup", "hold", "rate_floor", "batches", "snapshots", "steps", "length"}
        shared = tuple(value for name, value in recipe.training if name not in per_run_settings)
        terms = tuple(name for name, _ in recipe.terms)
        model = (recipe.task.levels, recipe.model, len(recipe.task.concepts), self.edits)
        return (*model, self.generation, terms, recipe.edited_row_count, recipe.training.total_steps, *shared)
