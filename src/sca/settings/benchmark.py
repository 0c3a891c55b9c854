"""The settings of fitting, tuning, distillation and relearning."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from sca.settings.edits import Doses
from sca.settings.fields import Distinct, Fraction, Many, Name, Positive, Settings


class ErasureConfig(Settings):
    """How directions found after training are fitted and tuned."""

    fit: int = Field(ge=4, le=20_000)
    tune: int = Field(ge=4, le=20_000)
    sites: int = Field(ge=4, le=20_000)
    doses: Doses

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_axes(cls, value: Any) -> Any:
        if isinstance(value, dict) and "other_axes" in value:
            raise ValueError(
                "`other_axes` was removed with erasure.csv; delete it. To remove another axis as a null, declare an "
                "edit such as `edits: {axis-1: {axis: 1}}`."
            )
        return value


class TuningConfig(Settings):
    """The doses that a tuned removal chooses among, and the thresholds that it chooses by."""

    doses: Doses
    min_removal: Fraction
    max_spill: Fraction


class DistillationConfig(Settings):
    """The settings of `removal: distill`, apart from its `teacher`."""

    noise: Fraction = 0.5  # 0 starts from the teacher's weights, and 1 from random ones
    length: float = Field(1, gt=0, le=10)  # times the experiment's training steps
    rate: Positive = 1  # times the experiment's training rate
    pseudo_labels: Literal["alignment", "probe"] | None = None  # `Condition.distillation` has an anchor's default
    pseudo_label_threshold: float = Field(0.5, gt=0, le=1)

    def scale_training(self, training: Any) -> Any:
        """Return the student's training settings, from the experiment's `training`."""
        step_count = max(1, round(self.length * training.steps))
        return training.model_copy(update={"steps": step_count, "rate": self.rate * training.rate})


class RelearningConfig(Settings):
    """The fine-tunes that attempt to recover a removed concept."""

    length: float = Field(gt=0, le=2)
    rates: Annotated[tuple[Positive, ...], Field(min_length=1, max_length=10), Many, Distinct]
    contexts: int = Field(ge=1, le=20_000)

    def get_step_count(self, training: Any) -> int:
        """Return the step count of each fine-tune of a model whose recipe has the settings `training`."""
        return max(1, round(self.length * training.steps))


class BenchmarkConfig(Settings):
    """How methods of removal are compared."""

    scored_on: Literal["holdout", "tuning"]
    tune_removals: bool | Annotated[tuple[Name, ...], Many] = Field(union_mode="left_to_right")  # or which conditions
    relearning: RelearningConfig
