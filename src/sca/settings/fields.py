"""Kinds of value that several settings share, and the forms users may write them in."""

import math
import re
from types import NoneType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator

from sca.settings.errors import describe_unknown

MAX_RUNS = 2000
SLICE_SETS = {"all": (0, 0), "no-emb": (1, 0), "no-last": (0, 1), "middle": (1, 1)}  # slices excluded at each end


def _is_mapping_type(annotation: Any) -> bool:
    return get_origin(annotation) is dict or (isinstance(annotation, type) and issubclass(annotation, BaseModel))


class Settings(BaseModel):
    """A frozen group of settings, which refuses names that it does not know."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, ser_json_inf_nan="strings")

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_misplaced_boolean(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, bool):
            return value
        annotation = cls.model_fields[str(info.field_name)].annotation
        types = (annotation, *get_args(annotation)) if get_origin(annotation) is Union else (annotation,)
        if bool in types or Any in types:
            return value
        expected = "a number, a name or null here"
        if any(map(_is_mapping_type, types)):
            expected = "a mapping of settings, such as {}" + (", or null to switch it off" if NoneType in types else "")
        raise ValueError(f"expected {expected}, got {str(value).lower()}.")


def parse_list(value: Any) -> Any:
    """Return `value` as a flat list. It is a list, one value, or an inclusive range such as `1..8` or `700-704`."""
    if isinstance(value, list | tuple):
        return [item for entry in value for item in parse_list(entry)]
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+)\s*(?:\.\.|-|–)\s*(\d+)", value)):
        first, last = map(int, match.groups())
        if not 0 <= last - first < MAX_RUNS:
            raise ValueError(f"the range {value} must run upwards and hold at most {MAX_RUNS} values.")
        return list(range(first, last + 1))
    return [value]


def sort_distinct(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return `values` sorted, so that their written order changes no key. Refuse duplicates."""
    if len(set(values)) < len(values):
        raise ValueError(f"{next(v for v in values if values.count(v) > 1)} is listed twice.")
    return tuple(sorted(values))


def _check_distinct(values: tuple[Any, ...]) -> tuple[Any, ...]:
    sort_distinct(values)
    return values


def check_name(name: Any) -> str:
    """Return `name` as text, if it has only characters that are safe in a directory name and in a label."""
    name = str(name)
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._+-]{0,79}", name):
        raise ValueError(
            f"{name!r} is not a valid name: use up to 80 letters, digits and . _ + -, starting with a letter or digit."
        )
    return name


def _parse_slices(value: Any) -> Any:
    if isinstance(value, str) and value in SLICE_SETS:
        return value
    if isinstance(value, str) and not value[:1].isdigit():
        raise ValueError(describe_unknown("slice set", value, SLICE_SETS))
    slices = parse_list(value)
    if not slices or not all(str(index).isdigit() for index in slices):
        raise ValueError(f"expected one of {', '.join(SLICE_SETS)} or a list of slices, got {value!r}.")
    return sort_distinct(tuple(map(int, slices)))


def resolve_slices(slices: str | tuple[int, ...], blocks: int) -> tuple[int, ...]:
    """Return the indices that `slices` selects in a model of `blocks` blocks. Slice 0 is the embedding."""
    if isinstance(slices, str):
        first, last = SLICE_SETS[slices]
        indices = tuple(range(first, blocks + 1 - last))
    else:
        indices = slices
    if not indices or indices[-1] > blocks:
        raise ValueError(f"a model of {blocks} blocks has slices 0 to {blocks}, so {slices} does not fit.")
    return indices


def _parse_keyframes(value: Any) -> Any:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple) and value and isinstance(value[0], list | tuple):
        return value  # as a checkpoint stores them
    return [(0, value)]


def _sort_keyframes(frames: tuple[tuple[float, Any], ...]) -> tuple[tuple[float, Any], ...]:
    if not frames:
        raise ValueError("give a value, or keyframes such as {0: 0, 0.1: 0.1}.")
    sort_distinct(tuple(time for time, _ in frames))
    return tuple(sorted(frames))


def _check_interpolable(frames: tuple[tuple[float, float], ...]) -> tuple[tuple[float, float], ...]:
    if len({math.isinf(tau) for _, tau in frames}) > 1:
        raise ValueError("keyframes cannot join inf to a finite temperature; use a large one such as 100.")
    return frames


def _expand_to_pair(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value, value)


Name = Annotated[str, BeforeValidator(check_name)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Count = Annotated[int, Field(ge=1, le=100)]
StepCount = Annotated[int, Field(ge=0, le=100_000)]
HeadCount = Annotated[int, Field(ge=1, le=20)]
Many = BeforeValidator(parse_list)
Distinct = AfterValidator(sort_distinct)
InOrder = AfterValidator(_check_distinct)  # where the order that they were written in matters
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Seeds = Annotated[tuple[Seed, ...], Field(min_length=1), Many, Distinct]
Slices = Annotated[str | tuple[int, ...], BeforeValidator(_parse_slices)]
Roles = Annotated[tuple[str | int, ...], Many]  # kinds of token, which the task names, or positions

_Keyframes = BeforeValidator(_parse_keyframes)
_Ordered = AfterValidator(_sort_keyframes)
_Tau = Annotated[float, Field(ge=1e-3, allow_inf_nan=True)]
_EndWeights = Annotated[tuple[Weight, Weight], BeforeValidator(_expand_to_pair)]  # at the embedding, at the last slice
Weights = Annotated[tuple[tuple[Fraction, Weight], ...], _Keyframes, _Ordered]
GradedWeights = Annotated[tuple[tuple[Fraction, _EndWeights], ...], _Keyframes, _Ordered]
Temperatures = Annotated[tuple[tuple[Fraction, _Tau], ...], _Keyframes, _Ordered, AfterValidator(_check_interpolable)]
KEYFRAMED = ("weight", "position_tau", "slice_tau", "heat")
