"""Errors that a user can fix. They are shown as a message, never as a traceback."""

import difflib
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

SYNONYMS = {"gpu": "cuda"}  # where the nearest spelling has another meaning


class ScaError(ValueError):
    """Bad input, or a fault outside the package such as a full disk."""


def describe_failure(error: BaseException, frames: list[traceback.FrameSummary]) -> str:
    """Format `error` with its innermost line in the file of the first of `frames`, which is the user's."""
    user_frames = [frame for frame in frames if frame.filename == frames[0].filename]
    location = f" at line {user_frames[-1].lineno} of {Path(user_frames[-1].filename).name}" if user_frames else ""
    if isinstance(error, SystemExit):
        return f"{location}: it called sys.exit({error.code!r})"
    return f"{location}: {type(error).__name__}: {error}"


@contextmanager
def wrap_plugin_errors(description: str) -> Iterator[None]:
    """Convert an error in a user's function to a `ScaError` that has `description` and the failing line."""
    try:
        yield
    except (Exception, SystemExit) as error:  # sys.exit(0) would end a job as if it had succeeded
        is_machine_fault = isinstance(error, OSError | MemoryError) and not isinstance(error, FileNotFoundError)
        if is_machine_fault or isinstance(error, ScaError):
            raise
        frames = traceback.extract_tb(error.__traceback__)[2:]  # skips this frame and its caller's
        raise ScaError(f"{description} failed{describe_failure(error, frames)}") from error


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Convert a `ValueError` to a `ScaError` whose message starts with `prefix`, which is a setting's path."""
    try:
        yield
    except ValueError as error:
        raise ScaError(f"{prefix}{error}") from None


@contextmanager
def add_line_numbers(locations: Mapping[str, str]) -> Iterator[None]:
    """Append its file and line to a message that starts with the dotted path of a setting in `locations`."""
    try:
        yield
    except ScaError as error:
        path = str(error).partition(": ")[0]
        location = locations.get(path)
        if location and location not in str(error):
            raise ScaError(f"{error} ({location})") from None
        raise


def describe_unknown(kind: str, name: object, valid: Iterable[str]) -> str:
    """Return a message that `name` is not a valid `kind`, with the nearest of the `valid` names."""
    names = list(valid)
    spelling = str(name).lower()
    nearest = difflib.get_close_matches(spelling, names, n=1, cutoff=0.5)
    if SYNONYMS.get(spelling) in names:
        nearest = [SYNONYMS[spelling]]
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    ellipsis = ", ..." if len(names) > 30 else ""
    return f"unknown {kind} {name!r}.{hint} Valid: {', '.join(names[:30]) or 'none'}{ellipsis}."


def _find_nested_model(annotation: Any) -> type[BaseModel] | None:
    """Return the settings class in `annotation`, looking through unions and containers."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_find_nested_model, get_args(annotation))), None)


def _list_sibling_fields(model: type[BaseModel], location: tuple[int | str, ...]) -> list[str]:
    for part in location[:-1]:
        if part in model.model_fields:
            model = _find_nested_model(model.model_fields[str(part)].annotation) or model
    return [field.alias or name for name, field in model.model_fields.items()]


def _trim_location(location: tuple[int | str, ...], data: Any, value: Any) -> Iterator[int | str]:
    """Yield the part of pydantic's `location` of `value` that is in `data`, without what validators have added."""
    for part in location:
        if isinstance(part, str) and isinstance(data, Mapping):
            data = data.get(part, {})
        elif isinstance(part, int) and isinstance(data, list | tuple) and part < len(data):
            data = data[part]
            if data is not value and not isinstance(data, Mapping):
                return
        else:
            return
        yield part


def validate_settings[Model: BaseModel](model: type[Model], data: Any, path: str = "") -> Model:
    """Validate `data`, which the user wrote at the dotted `path`."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = error.errors()
    # A misspelt key is also a missing one, and the spelling is the cause.
    problem = next((p for p in problems if p["type"] == "extra_forbidden"), problems[0])
    location, value = problem["loc"], problem["input"]
    if problem["type"] == "extra_forbidden":
        message = describe_unknown("setting", location[-1], _list_sibling_fields(model, location))
    elif problem["type"] == "literal_error":
        message = describe_unknown("value", value, problem["ctx"]["expected"].split("'")[1::2])
    elif problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
    elif problem["type"] == "missing":
        message = "this setting is required."
    elif problem["type"] in ("model_type", "dict_type"):
        message = f"expected a mapping of names to settings, got {value!r}."
    elif problem["type"] == "string_type" and isinstance(value, int | float):
        message = f"expected text, got the number {value!r}; put it in quotes."
    else:
        message = f"{problem['msg'].replace('Input should', 'should')}, got {value!r}."
    parts = (path, *_trim_location(location, data, value))
    error_path = ".".join(str(part) for part in parts if part not in ("", "[key]"))
    raise ScaError(f"{error_path}: {message}" if error_path else message)
