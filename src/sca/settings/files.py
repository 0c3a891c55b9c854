"""Reading YAML, and merging, flattening and showing settings."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError

from sca.settings.errors import ScaError
from sca.settings.fields import KEYFRAMED
from sca.settings.yaml_nodes import MAX_DEPTH, NodeVisitor, describe_no_break_space

PROJECT = Path(__file__).parents[1] / "project"  # the workflow and defaults that ship with the package
RawSettings = dict[str, Any]  # as YAML gives them, before validation


class Document(NamedTuple):
    """A parsed config."""

    settings: dict[str, Any]
    locations: dict[str, str]  # dotted path -> "line 3 of mine.yaml"


def path_exists(path: Path) -> bool:
    """Like `Path.exists`, but raise `OSError` if the answer is unknown, as in a directory without search permission."""
    try:
        path.stat()
    except FileNotFoundError, NotADirectoryError:
        return False
    return True


def parse_document(text: str, source: str) -> Document:
    """Parse a config as YAML 1.2, in which `1e-3` is a number and `no` is a word. `source` names it in messages."""
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH
    visitor = NodeVisitor(source)
    settings = None
    try:
        if root := yaml.compose(text):
            visitor.visit_node(root)
            settings = yaml.constructor.construct_document(root)
    except ScaError:
        raise
    except MaxDepthExceededError as error:
        raise ScaError(f"{source}: line {error.problem_mark.line + 1} is nested more than {MAX_DEPTH} deep.") from None
    except (YAMLError, ValueError, KeyError) as error:  # the last two come from a tag, as in `!!int x` or `!!bool x`
        raise ScaError(f"{source} is not valid YAML: {error}\n{describe_no_break_space(text)}".strip()) from None
    if not isinstance(settings, dict | None):
        advice = describe_no_break_space(text)
        raise ScaError(f"{source} must be a mapping of settings, such as `scale: quick`. {advice}".strip())
    return Document(settings or {}, visitor.locations)


def read_document(file: Path) -> Document:
    """Read and parse a config file."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ScaError(f"{file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ScaError(f"{file} is not UTF-8 text; save it as UTF-8.") from None
    return parse_document(text, str(file))


def read_yaml(file: Path) -> dict[str, Any]:
    """Return the settings of a config file."""
    return read_document(file).settings


def merge_settings(base: Any, override: Any, defaults: Any = None) -> Any:
    """Return `base` with `override`: mappings merge by key, while lists and keyframes replace whole.

    Where an earlier layer switched a group off (`anchor: null`), a later one that sets part of it
    starts again from `defaults`.
    """
    base = defaults if base is None else base
    if not (isinstance(base, Mapping) and isinstance(override, Mapping)):
        return override
    merged = dict(base)
    for key, value in override.items():
        key_defaults = defaults.get(key) if isinstance(defaults, Mapping) else None
        merged[key] = value if key in (*KEYFRAMED, "from") else merge_settings(base.get(key), value, key_defaults)
    return merged


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each of `settings` with its dotted path."""
    for key, value in settings.items():
        if isinstance(value, Mapping) and key not in KEYFRAMED:
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def nest_setting(path: str, value: Any) -> dict[str, Any]:
    """Return the nested mapping that sets the dotted `path` to `value`."""
    head, _, rest = path.partition(".")
    return {head: nest_setting(rest, value) if rest else value}


def shorten_path(path: str, paths: Collection[str]) -> str:
    """Return the shortest suffix of the dotted `path` that no other of `paths` ends with."""
    parts = path.split(".")
    other_paths = [f".{other}" for other in paths if other != path]
    for count in range(1, len(parts)):
        suffix = ".".join(parts[-count:])
        if not any(other.endswith(f".{suffix}") for other in other_paths):
            return suffix
    return path


def _format_keyframes(keyframes: tuple[tuple[float, Any], ...]) -> str:
    texts = {}
    for time, value in keyframes:
        is_equal_pair = isinstance(value, tuple) and value[0] == value[1]
        texts[time] = format_setting("", value[0] if is_equal_pair else value)
    if len(texts) == 1:
        return texts[keyframes[0][0]]
    return "{" + ", ".join(f"{time:g}: {text}" for time, text in texts.items()) + "}"


def format_setting(path: str, value: Any) -> str:
    """Return the resolved `value` of the setting at `path` as a user would write it."""
    if path.rpartition(".")[2] in KEYFRAMED and value is not None:
        return _format_keyframes(value)
    if path == "task.examples" and len(value) == 1:
        return str(value[0])
    if isinstance(value, tuple | list):
        return f"[{', '.join(format_setting('', item) for item in value)}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return f"{value:.10g}" if isinstance(value, float) else str(value)
