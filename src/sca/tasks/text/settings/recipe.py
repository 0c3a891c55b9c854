"""The settings that determine one run of the text task. The default values are under `tasks` in config.yaml."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from sca.settings.errors import prefix_errors, validate_settings
from sca.settings.fields import Many, Settings
from sca.settings.layers import as_mapping
from sca.settings.recipe import BaseModelConfig
from sca.tasks.generic.settings import recipe as generic
from sca.tasks.text.settings.sources import hash_data, identify_model, list_data_files, list_model_files

# What a null setting stands for. config.yaml repeats these in its comments.
SCRATCH_DEFAULTS: dict[str, dict[str, Any]] = {
    "task": {"window": 64, "holdout": 200},
    "model": {"width": 64, "blocks": 3, "head_width": 16, "mlp_width": 128},
    "training": {"steps": 1000, "batch_size": 24, "rate": 0.005},
}
PRETRAINED_DEFAULTS: dict[str, dict[str, Any]] = {
    "task": {"window": 32, "holdout": 48},
    "training": {"steps": 200, "batch_size": 8, "rate": 0.0003},
}
LORA_DEFAULTS = PRETRAINED_DEFAULTS | {"training": PRETRAINED_DEFAULTS["training"] | {"rate": 0.002}}


class TaskConfig(generic.TaskConfig):
    """The texts, their split, and the group that is anchored."""

    name: Literal["text"]
    data_file: Path | None = Field(None, exclude=True)  # keys and checkpoints have `data_hash` instead
    data_hash: str = ""  # filled in below
    text_column: str = Field(min_length=1)
    group_column: str = Field(min_length=1)
    window: int = Field(ge=4, le=8192)

    @field_validator("data_file")
    @classmethod
    def _check_data_file(cls, path: Path | None) -> Path | None:
        if path is None:
            return None
        hash_data(path.expanduser())
        return path.expanduser()

    @model_validator(mode="after")
    def _fill_data_hash(self) -> Self:
        if self.data_file:
            object.__setattr__(self, "data_hash", hash_data(self.data_file))
        if not self.data_hash:
            raise ValueError(
                "`data_file` is required: a CSV, JSONL or Parquet file with a text and a group in each row."
            )
        return self


class LoraConfig(Settings):
    """The arguments `r`, `lora_alpha` and `target_modules` of `peft.LoraConfig`."""

    r: int = Field(8, ge=1, le=1024)
    alpha: int = Field(8, ge=1)
    target_modules: Annotated[tuple[str, ...], Many] = ()  # by default, every linear layer but the readout


class ModelConfig(Settings):
    """A pretrained model, or the dimensions of a Llama that is trained from scratch."""

    # Keys and checkpoints have `pretrained_id` instead of these two.
    pretrained: str | None = Field(None, exclude=True, min_length=1)
    revision: str | None = Field(None, exclude=True)
    pretrained_id: str = ""  # filled in below
    lora: LoraConfig | None = None
    width: int | None = None
    blocks: int | None = None
    head_width: int | None = None
    mlp_width: int | None = None

    @field_validator("pretrained")
    @classmethod
    def _expand_home(cls, name: str | None) -> str | None:
        return str(Path(name).expanduser()) if name and name.startswith("~") else name

    @model_validator(mode="after")
    def _resolve_model(self) -> Self:
        dimensions = self.model_dump(include=set(BaseModelConfig.model_fields), exclude_none=True)
        if not (self.pretrained or self.pretrained_id):
            if self.lora or self.revision:
                raise ValueError("`lora` and `revision` need a `pretrained` model.")
            validate_settings(BaseModelConfig, dimensions)
        elif dimensions:
            raise ValueError(f"`{min(dimensions)}` is for a model from scratch; a `pretrained` one has its own.")
        if self.pretrained:
            with prefix_errors("pretrained: "):
                object.__setattr__(self, "pretrained_id", identify_model(self.pretrained, self.revision))
        return self

    @property
    def commit(self) -> str | None:
        """The revision that a hub name was resolved to."""
        return self.pretrained_id.partition("@")[2] or None


class Recipe(generic.Recipe):
    """A recipe of the text task."""

    task: TaskConfig
    model: ModelConfig

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, value: Any) -> Any:
        """Replace each null setting with the default for the kind of model."""
        if not isinstance(value, dict):
            return value
        model = as_mapping(value.get("model"))
        defaults = SCRATCH_DEFAULTS
        if model.get("pretrained") or model.get("pretrained_id"):
            defaults = PRETRAINED_DEFAULTS if model.get("lora") is None else LORA_DEFAULTS
        filled = dict(value)
        for group, group_defaults in defaults.items():
            if isinstance(settings := value.get(group), dict):
                null_names = [name for name in group_defaults if settings.get(name) is None]
                filled[group] = settings | {name: group_defaults[name] for name in null_names}
        return filled

    @property
    def holdout_identity(self) -> tuple[Any, ...]:
        """Losses are per token, so they are comparable only between fine-tunes of one pretrained model."""
        return *self.task.holdout_identity, self.model.pretrained_id

    @property
    def input_paths(self) -> list[Path]:
        """The files of the texts, and those of a model in a directory."""
        data_paths = list_data_files(self.task.data_file) if self.task.data_file else []
        return data_paths + (list_model_files(Path(self.model.pretrained)) if self.model.pretrained else [])

    def copy_with_inputs(self, source: Self) -> Self:
        model = self.model.model_copy(update={"pretrained": source.model.pretrained})
        return self.model_copy(update={"task": source.task, "model": model})


class Run(generic.Run):
    """A run of the text task."""

    recipe: Recipe
