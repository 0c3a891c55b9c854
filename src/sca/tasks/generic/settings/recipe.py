"""The settings that determine one run of a task that trains with `sca.Anchor`."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from sca.settings.anchor_defaults import DEFAULTS_BY_DIRECTION_INIT, EditAwareOptions
from sca.settings.errors import ScaError
from sca.settings.fields import Distinct, Fraction, Positive, Settings, Weights
from sca.settings.recipe import BaseRecipe, BaseRun

NGPT_METHODS = ("sgtm", "expand-route-ablate", "reserved-off")  # they select single heads and MLP units
# Unlike `Many`, this does not read the name `2019-2020` as a range.
GroupNames = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class TaskConfig(Settings):
    """The group that is anchored, and the split of the examples."""

    name: str
    concept: str = Field(min_length=1)
    withhold: Annotated[GroupNames, Distinct]
    holdout: int = Field(ge=1, le=50_000)

    @property
    def concepts(self) -> tuple[str, ...]:
        """The anchored groups, of which there is one."""
        return (self.concept,)

    @property
    def holdout_identity(self) -> tuple[Any, ...]:
        """The settings that determine its held-out examples and which of them are the concept's."""
        return (self.model_dump_json(exclude={"withhold"}),)

    def get_data_settings(self, kind: str, variant: str = "") -> Any:
        """Return the settings that determine its corpus, which is the only `kind` of data file that it has."""
        if kind != "corpus":
            raise ScaError(f"the {self.name} task has no {kind} file; its only data file is corpus.npz.")
        return self.model_dump()


class TrainingConfig(Settings):
    """The steps, the batches and the optimiser."""

    steps: int = Field(ge=1, le=2_000_000)
    batch_size: int = Field(ge=2, le=4096)
    rate: Positive
    records: int = Field(ge=1, le=1000)

    @property
    def total_steps(self) -> int:
        """The step count of the run."""
        return self.steps

    @property
    def snapshot_steps(self) -> tuple[int, ...]:
        """The steps after which a checkpoint is kept. These tasks keep only the last."""
        return ()

    @property
    def snapshots(self) -> tuple[float, ...]:
        """The fractions of the run that a fork can start from."""
        raise ScaError("from.snapshot: only the colour task keeps snapshots; start from a condition with fewer steps.")


class PullConfig(Settings):
    """The options `pull` and `cap` of `sca.Anchor`."""

    weight: Weights | None = None
    cap: Annotated[float, Field(gt=0, le=1)] | None = None


class RepelConfig(Settings):
    """The option `repel` of `sca.Anchor`."""

    weight: Weights | None = None


class EditAwareConfig(Settings):
    """The option `edit_aware` of `sca.Anchor`."""

    batch_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    loss_weight: Positive | None = None
    start_fraction: Fraction | None = None
    pseudo_label_threshold: Annotated[float, Field(gt=0, le=1)] | None = None


class AnchorConfig(Settings):
    """Options of `sca.Anchor`. None selects its default, which depends on `direction_init`."""

    direction_init: Literal["axis", "mean_difference"] | None = None
    pull: PullConfig = PullConfig()
    repel: RepelConfig = RepelConfig()
    edit_aware: EditAwareConfig | None = EditAwareConfig()

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments for `sca.Anchor`."""
        return {
            "direction_init": self.direction_init,
            "pull": self.pull.weight,
            "cap": self.pull.cap,
            "repel": self.repel.weight,
            "edit_aware": self.edit_aware and self.edit_aware.model_dump(exclude_none=True),
        }

    def fill_defaults(self, direction_init: str) -> Self:
        """Return a copy with the defaults for `direction_init` in place of null weights and edit-aware settings."""
        defaults = DEFAULTS_BY_DIRECTION_INIT[direction_init]
        settings = self.model_dump(exclude_none=True)
        for name in ("pull", "repel"):
            settings[name].setdefault("weight", defaults[name])
        edit_aware = self.edit_aware and EditAwareOptions(**settings["edit_aware"]).model_dump()
        return self.model_validate(settings | {"edit_aware": edit_aware})


class Recipe(BaseRecipe):
    """A subclass gives `task` and `model` the task's own settings."""

    always_reads_concept = True  # for its share of each batch

    task: TaskConfig
    training: TrainingConfig
    anchor: AnchorConfig | None

    @field_validator("terms")
    @classmethod
    def _refuse_terms(cls, value: Any) -> Any:
        if value:
            raise ValueError("only the colour task takes terms; write an `objective` instead.")
        return value

    @field_validator("objective", "removal")
    @classmethod
    def _refuse_ngpt_methods(cls, value: Any) -> Any:
        if value and value[0] in NGPT_METHODS:
            raise ValueError(f"{value[0]} needs the heads and MLP units of the colour task's nGPT.")
        return value

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        if not (self.anchor or self.objective):
            return self
        if self.anchor and self.objective:
            raise ValueError("objective: it cannot be combined with an anchor in this task; set `anchor: null`.")
        if not self.labels:
            raise ValueError("labels: an anchor or an objective needs them; expected a fraction in (0, 1], got null.")
        if self.task.concept in self.task.withhold:
            raise ValueError(
                f"task.withhold: {self.task.concept!r} has no labelled examples to train on; set `anchor: null`."
            )
        return self

    def check_fork(self, written_training: Collection[str]) -> None:
        """Accept any training settings."""

    def copy_with_inputs(self, source: Self) -> Self:
        """Return a copy with the task and the input paths of `source`. A checkpoint stores no paths."""
        return self.model_copy(update={"task": source.task})


class Run(BaseRun):
    """A subclass gives `recipe` the task's own type."""

    recipe: Recipe

    def create_fork(self, recipe: Recipe, seed: int, edit: None = None) -> Self:
        """Return the run of `recipe` that starts from this one's weights."""
        if recipe.model.model_dump() != self.recipe.model.model_dump():
            raise ValueError("`model` must have the same settings as in the condition that it starts from.")
        return self.model_construct(recipe=recipe, seed=seed, generation=self.generation + 1)
