"""The `task` group of a colour recipe: the ops, the contexts and the concepts."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from sca.settings.errors import ScaError, describe_unknown
from sca.settings.fields import Distinct, Fraction, Many, Settings, parse_list, sort_distinct
from sca.tasks.colour.settings.ops import BUILTIN_OPS, CUSTOM_OPS, HSV_OPS, get_display_order, hash_custom_op

MAX_CORPUS_TOKENS = 200_000_000
ExampleCount = Annotated[int, Field(ge=1, le=20)]


def get_line_length(examples: Any) -> Any:
    """Return the token count of a context: six for each of its `examples`, and six for the query."""
    return 6 * examples + 6


class Grammar(Settings):
    """The distribution of contexts. Holdouts, probe sets and the ideal predictor depend on nothing else."""

    levels: int = Field(ge=2, le=8)
    custom: tuple[tuple[str, str], ...]  # (op, hash of its answers); filled in below
    ops: tuple[str, ...] = Field(min_length=2, max_length=32)
    op_noise: Fraction
    cube_noise: Fraction

    @model_validator(mode="before")
    @classmethod
    def _default_to_no_hashes(cls, value: Any) -> Any:
        return {"custom": (), **value} if isinstance(value, dict) else value

    @field_validator("ops", mode="before")
    @classmethod
    def _parse_ops(cls, value: Any, info: ValidationInfo) -> Any:
        names = BUILTIN_OPS if value == "all" else sort_distinct(tuple(map(str, parse_list(value))))
        known_ops = [*BUILTIN_OPS, *CUSTOM_OPS, *dict(info.data.get("custom", ()))]
        for name in names:
            if name not in known_ops:
                raise ValueError(describe_unknown("op", name, known_ops))
        if len(names) < 2:
            raise ValueError(f"a task needs at least two ops, got {len(names)}.")
        return sorted(names, key=get_display_order)

    @model_validator(mode="after")
    def _check_noise_and_hash_custom_ops(self) -> Self:
        if self.op_noise + self.cube_noise > 1:
            raise ValueError(f"op_noise ({self.op_noise}) and cube_noise ({self.cube_noise}) sum past 1.")
        stored_hashes = dict(self.custom)
        custom_ops = [op for op in self.ops if op not in BUILTIN_OPS]
        hashes = tuple((op, stored_hashes.get(op) or hash_custom_op(op, self.levels)) for op in custom_ops)
        object.__setattr__(self, "custom", hashes)
        return self

    @property
    def colours(self) -> int:
        """The number of colours."""
        return self.levels**3


class TaskConfig(Grammar):
    """The ops, the contexts that are drawn of them, and which ops are anchored."""

    name: Literal["colour"] = Field("colour", exclude=True)  # in no key or checkpoint, as these predate the setting
    concept: str | tuple[str, ...]  # one name, or several; `concepts` is always a tuple
    examples: Annotated[tuple[ExampleCount, ...], Field(min_length=1), Many, Distinct]
    withhold: Annotated[tuple[str, ...], Many, Distinct]
    contexts: int = Field(ge=200, le=5_000_000)
    train_share: float = Field(ge=0.5, le=0.99)
    probe: int = Field(ge=1, le=10_000)
    holdout: int = Field(ge=1, le=50_000)

    @field_validator("concept", mode="before")
    @classmethod
    def _parse_concept(cls, value: Any) -> Any:
        names = tuple(map(str, parse_list(value)))
        if value is None or not sort_distinct(names):
            raise ValueError("name an op, or list several.")
        return names[0] if len(names) == 1 else names

    @field_validator("concept", "withhold")
    @classmethod
    def _check_membership_in_ops(cls, value: Any, info: ValidationInfo) -> Any:
        ops = info.data.get("ops")
        for name in parse_list(value):
            if ops and name not in ops:
                raise ValueError(f"{name!r} is not in task.ops: " + describe_unknown("op", name, ops))
        if ops and len(parse_list(value)) == len(ops):
            if info.field_name == "concept":
                raise ValueError("anchoring every op leaves none to measure spill on.")
            raise ValueError("withholding every op leaves nothing to train on.")
        return value

    @model_validator(mode="after")
    def _check_corpus_size(self) -> Self:
        if self.contexts * self.longest_line > MAX_CORPUS_TOKENS:
            raise ValueError(f"these contexts and examples pass the limit of {MAX_CORPUS_TOKENS:,} tokens.")
        return self

    def get_data_settings(self, kind: str, variant: str = "") -> Any:
        """Return the settings that determine its corpus, its probe set, or its holdout with `variant` examples."""
        if kind == "corpus":
            return self.model_dump(exclude={"concept", "train_share", "probe", "holdout"})
        if kind == "probe":
            return ["probe", self.grammar, self.usual_examples, self.probe]
        if variant not in map(str, range(1, 21)):
            raise ScaError(f"holdout-k{variant}: the number of examples must be in [1, 20].")
        return ["holdout", self.grammar, variant, self.holdout]

    @property
    def concepts(self) -> tuple[str, ...]:
        """The anchored ops. Each takes the axis of its index."""
        return (self.concept,) if isinstance(self.concept, str) else self.concept

    @property
    def longest_line(self) -> int:
        """The token count of the longest line."""
        return int(get_line_length(self.examples[-1]))

    @property
    def grammar(self) -> Grammar:
        """The settings that determine the distribution of contexts."""
        return Grammar.model_construct(**{name: getattr(self, name) for name in Grammar.model_fields})

    @property
    def holdout_identity(self) -> tuple[Any, ...]:
        """The settings that determine its holdouts and their target null, apart from the example count."""
        return self.grammar, self.concepts[0], self.holdout

    @property
    def hsv_ops(self) -> list[str]:
        """Its ops that copy a hue, a saturation or a value, which are the slowest to be learned."""
        return [op for op in self.ops if op in HSV_OPS]

    @property
    def training_contexts(self) -> int:
        """The number of contexts in the training split of the corpus."""
        return int(self.train_share * self.contexts)

    @property
    def usual_examples(self) -> int:
        """The example count of the probe set and of the main holdout: the median of those trained on."""
        return self.examples[len(self.examples) // 2]
