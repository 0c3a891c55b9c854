"""Experiments, conditions and recipes as a config gives them, before any override is resolved."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, field_validator, model_validator

from sca.settings.edits import Dose
from sca.settings.fields import Fraction, Many, Name, Seeds, Settings, check_name
from sca.settings.files import RawSettings
from sca.settings.report import SectionConfig
from sca.tasks.protocol import DEFAULT_TASK_NAME


class Overrides(Settings):
    """Part of a recipe, as written."""

    task: RawSettings = {}
    model: RawSettings = {}
    training: RawSettings = {}
    anchor: RawSettings | None = {}
    terms: RawSettings | list[str] | str | None = {}
    labels: Any = None
    retain_labels: Any = None
    objective: RawSettings | str | None = None
    removal: RawSettings | str | None = None

    @property
    def overrides(self) -> RawSettings:
        """Only the groups that were written."""
        return {name: getattr(self, name) for name in Overrides.model_fields if name in self.model_fields_set}


class Origin(Settings):
    """The value of `from`: a condition's name, or these settings."""

    condition: Name
    snapshot: Fraction | None = None
    edit: Name | None = None
    dose: Dose | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_short_form(cls, value: Any) -> Any:
        return {"condition": value} if isinstance(value, str) else value


def _check_like(value: Any) -> str:
    """Validate a condition's name, or `experiment/condition`. A swept name there may be longer than a written one."""
    experiment, separator, condition = str(value).partition("/")
    return check_name(experiment) + separator + condition


class WrittenCondition(Overrides):
    """A condition before its `like`, `from` and `sweep` are resolved."""

    origin: Origin | None = Field(None, alias="from")
    description: str = ""
    like: Annotated[str, BeforeValidator(_check_like)] | None = None
    seeds: Seeds | None = None
    also_score: Any = ()  # the task validates it
    sweep: RawSettings = {}
    tries: Annotated[int, Field(ge=0)] | None = None


class _MisplacedSetting(NamedTuple):
    """An entry of `conditions` that has the name and the value of a condition's setting."""

    name: str


def _check_indentation(value: Any) -> Any:
    if isinstance(value, _MisplacedSetting):
        raise ValueError(
            f"`{value.name}` is a setting of a condition, but is indented as a condition's name. Indent it under its "
            f"condition. For a condition with this name, write `{value.name}: {{}}`."
        )
    return value


class WrittenExperiment(Settings):
    """An experiment as a config gives it."""

    amend: bool = False  # read while the layers are merged
    title: str = ""
    question: str = ""
    seeds: Seeds = (1, 2, 3)
    compare: Seeds | None = None
    reference: Name | None = None
    recipe: Overrides = Overrides()
    sweep: RawSettings = {}
    conditions: dict[Name, Annotated[WrittenCondition, BeforeValidator(_check_indentation)]] = Field(min_length=1)
    edits: dict[Name, RawSettings] = {}
    measurements: dict[Name, RawSettings] = {}
    benchmark: RawSettings = {}
    gates: RawSettings = {}
    sections: tuple[SectionConfig, ...] | None = None
    answer: Annotated[tuple[str, ...], Many] = ()
    figures: dict[Name, RawSettings] = {}
    published: Literal["ex2.2.22", "ex2.2.18", "follow-ups"] | None = None

    @property
    def task_name(self) -> Any:
        """Its `recipe.task.name`, which has not been validated."""
        return self.recipe.task.get("name", DEFAULT_TASK_NAME)

    @field_validator("conditions", mode="before")
    @classmethod
    def _fill_blank_conditions(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        setting_names = {field.alias or name for name, field in WrittenCondition.model_fields.items()}
        conditions: RawSettings = {name: {} if settings is None else settings for name, settings in value.items()}
        misplaced = [name for name in value if name in setting_names and not isinstance(value[name], dict)]
        # Each is refused by the validator of its own entry, so that the message has its path and line.
        return conditions | {name: _MisplacedSetting(name) for name in misplaced}


class TaskDefaults(Settings):
    """An entry of `tasks`. The first four groups replace the top-level ones, and the others merge over theirs."""

    recipe: RawSettings
    scales: dict[Name, Overrides] = {}
    edits: dict[Name, RawSettings]
    sections: tuple[SectionConfig, ...]
    gates: RawSettings = {}
    benchmark: RawSettings = {}
    erasure: RawSettings = {}  # over `erasure.default`
