"""Merging config files in order, so that later layers override earlier ones."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from textwrap import indent
from typing import Any

from sca.settings.errors import ScaError, add_line_numbers
from sca.settings.files import (
    PROJECT,
    Document,
    RawSettings,
    flatten_settings,
    merge_settings,
    parse_document,
    path_exists,
    read_document,
    read_yaml,
)
from sca.settings.parse_cache import load_cached

LOCATIONS_KEY = "_locations"  # in merged layers: the file and line of each setting, by its dotted path


def as_mapping(value: Any) -> RawSettings:
    """Return `value`, or {} if it is not a mapping; validation refuses that later, with its path."""
    return value if isinstance(value, dict) else {}


def _is_amendment(name: str, earlier: RawSettings, later: RawSettings) -> bool:
    """Return whether `later` changes the experiment `name` of an earlier layer, instead of replacing it."""
    if "amend" in later:
        if not isinstance(later["amend"], bool):
            raise ScaError(f"experiments.{name}.amend: should be true or false, got {later['amend']!r}.")
        return later["amend"]
    earlier_conditions = as_mapping(earlier.get("conditions"))
    later_conditions = as_mapping(later.get("conditions"))
    sets_only_seeds = all(set(as_mapping(settings)) == {"seeds"} for settings in later_conditions.values())
    if sets_only_seeds and set(later_conditions) <= set(earlier_conditions):
        return True
    if set(later_conditions) < set(earlier_conditions):
        raise ScaError(
            f"experiments.{name}: this lists some of the conditions of an experiment that is already defined. "
            "Add `amend: true` to change them and keep the others, or `amend: false` to have these alone."
        )
    return False


def check_null_terms(terms: Any, inherited: Any, path: str) -> None:
    """Refuse a null entry of `terms`, such as a bare `name:`, unless it switches off an `inherited` term."""
    for name, settings in as_mapping(terms).items():
        if settings is None and name not in (inherited or ()):
            raise ScaError(f"{path}.{name}: null switches a term off. For its defaults, write {{}}.")


def _check_null_conditions(name: str, earlier: RawSettings, later: RawSettings) -> None:
    """Refuse a null condition in `later`, which a merge would silently reset to the experiment's recipe."""
    for condition, settings in as_mapping(later.get("conditions")).items():
        if settings is None and condition in as_mapping(earlier.get("conditions")):
            raise ScaError(
                f"experiments.{name}.conditions.{condition}: null cannot amend a condition. Give its settings, or "
                "set `amend: false` and list the conditions to keep."
            )


def _apply_to_scales(scales: Any, overrides: RawSettings) -> RawSettings:
    """Return each of an earlier layer's `scales` with `overrides`, which none of them may then mask."""
    return {name: merge_settings(scale, overrides) for name, scale in as_mapping(scales).items()}


def _merge_layer(base: RawSettings, layer: RawSettings) -> RawSettings:
    base = dict(base)
    # A group whose entries are all commented out, such as a bare `experiments:`, overrides nothing.
    empty_groups = {key for key, value in layer.items() if value is None and isinstance(base.get(key), dict | list)}
    layer = {key: value for key, value in layer.items() if key not in empty_groups}
    if recipe := as_mapping(layer.get("recipe")):
        check_null_terms(recipe.get("terms"), as_mapping(base["recipe"]).get("terms"), "recipe.terms")
        base["scales"] = _apply_to_scales(base["scales"], recipe)
    if erasure := as_mapping(as_mapping(layer.get("erasure")).get("default")):
        base["erasure"] = _apply_to_scales(base["erasure"], erasure)
    for name, defaults in as_mapping(base.get("tasks")).items():
        later_defaults = as_mapping(as_mapping(layer.get("tasks")).get(name))
        if task_recipe := as_mapping(later_defaults.get("recipe")):
            scales = _apply_to_scales(as_mapping(defaults).get("scales"), task_recipe)
            base["tasks"] = merge_settings(base["tasks"], {name: {"scales": scales}})
    experiments = base["experiments"] = dict(as_mapping(base["experiments"]))
    for name, later in as_mapping(layer.get("experiments")).items():
        if not isinstance(experiments.get(name), dict):
            continue
        if _is_amendment(name, experiments[name], as_mapping(later)):
            _check_null_conditions(name, experiments[name], as_mapping(later))
        else:
            experiments[name] = None
    return dict(merge_settings(base, layer))


def _read_layer(file: Path) -> Document:
    """Read `file`. A plugin that is not in the working directory is resolved relative to that file."""
    document = read_document(file)
    if plugins := document.settings.get("plugins"):
        document.settings["plugins"] = [
            str(file.parent / name) if isinstance(name, str) and not path_exists(Path(name)) else name
            for name in (plugins if isinstance(plugins, list) else [plugins])
        ]
    return document


def parse_config_entries(entries: Iterable[str] | None, snakemake_values: Mapping[str, Any]) -> RawSettings:
    """Parse the `key=value` entries of `--config` as a file's YAML. Snakemake makes every nested value a string.

    Its Python API passes typed values instead, which are in `snakemake_values`, with their `repr` as the entry.
    """
    overrides: RawSettings = {}
    for entry in entries or ():
        key, _, text = entry.partition("=")
        layer = {key: snakemake_values.get(key)}
        if text != repr(layer[key]):
            layer = parse_document(f"{key}:\n{indent(text, ' ')}", "--config").settings
        overrides = merge_settings(overrides, layer)
    return overrides


def merge_with_defaults(layers: Iterable[Mapping[str, Any]]) -> RawSettings:
    """Return the packaged config.yaml, overridden by each of `layers` in turn."""
    defaults_path = PROJECT / "config.yaml"
    parser_paths = [Path(__file__).with_name(name) for name in ("files.py", "yaml_nodes.py")]
    cache_key = repr([path.read_bytes() for path in (defaults_path, *parser_paths)])
    raw: RawSettings = load_cached(cache_key, lambda: read_yaml(defaults_path))
    for layer in layers:
        raw = _merge_layer(raw, dict(layer))
    return raw


def read_layers(
    files: Iterable[Path], overrides: Mapping[str, Any], profile: RawSettings | None = None, home: Path = Path()
) -> RawSettings:
    """Merge the defaults, config.yaml in `home` and in the working directory, `profile`, `files` and `overrides`."""
    candidates = (PROJECT / "config.yaml", home / "config.yaml", Path("config.yaml"))
    _packaged, *user_paths = dict.fromkeys(path.resolve() for path in candidates if path_exists(path))
    documents = []
    for path in user_paths:
        document = _read_layer(path)
        layer = document.settings
        if isinstance(layer.get("store"), str) and path.parent != Path.cwd():  # the project's store, from anywhere
            layer["store"] = str(path.parent / Path(layer["store"]).expanduser())
        documents.append(document)
    documents += [
        Document(profile or {}, {}),
        *(_read_layer(Path(file)) for file in files),
        Document(dict(overrides), {}),
    ]
    raw = merge_with_defaults([])
    locations: dict[str, str] = {}
    for document in documents:
        with add_line_numbers(document.locations):
            raw = _merge_layer(raw, document.settings)
        for dotted_path, _ in flatten_settings(document.settings):  # its line in an earlier file no longer applies
            locations.pop(dotted_path, None)
        locations |= document.locations
    return raw | {LOCATIONS_KEY: locations}
