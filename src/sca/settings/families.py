"""Written conditions with their `like` resolved, within an experiment and across experiments, and their sweeps."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sca.settings.errors import ScaError, describe_unknown
from sca.settings.fields import MAX_RUNS, parse_list
from sca.settings.files import (
    RawSettings,
    flatten_settings,
    format_setting,
    merge_settings,
    nest_setting,
    shorten_path,
)
from sca.settings.layers import check_null_terms
from sca.settings.written import Origin, WrittenCondition, WrittenExperiment


def get_like_chain(name: str, written: dict[str, WrittenCondition], path: str) -> list[WrittenCondition]:
    """Return the condition `name` and those of its experiment that it is `like`, the most distant first."""
    names = [name]
    while (parent := written[names[-1]].like) and "/" not in parent:
        like_path = f"{path}.{names[-1]}.like"
        if parent not in written:
            raise ScaError(f"{like_path}: {describe_unknown('condition', parent, written)}")
        if parent in names:
            raise ScaError(f"{like_path}: a cycle of `like`: {' -> '.join([*names, parent])}.")
        names.append(parent)
    return [written[ancestor] for ancestor in reversed(names)]


def expand_sweep(sweep: RawSettings, path: str) -> Iterator[RawSettings]:
    """Return every combination of the values in `sweep`; one empty combination if it is empty."""
    axes = {key: values if isinstance(values, list) else parse_list(values) for key, values in sweep.items()}
    for key, values in axes.items():
        if len(values) < 2:
            raise ScaError(f"{path}.sweep.{key}: give a list of at least two values, got {sweep[key]!r}.")
    if math.prod(map(len, axes.values())) > MAX_RUNS:
        raise ScaError(f"{path}.sweep: its combinations pass the limit of {MAX_RUNS} runs.")
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def format_swept_name(family: str, point: RawSettings) -> str:
    labels = (f"{shorten_path(key, point)}-{format_setting('', value)}" for key, value in point.items())
    return "-".join([family, *(re.sub(r"[^A-Za-z0-9._+-]+", "-", label).strip("-") for label in labels)])


class Family(NamedTuple):
    """A written condition with its `like` resolved, before its sweep is expanded."""

    settings: RawSettings
    sweep: RawSettings  # dotted path -> values
    written_paths: set[str]  # the dotted paths that it sets
    origin: Origin | None
    name: str = ""  # in the experiment that it is reused from


def _resolve_family(
    layers: list[WrittenCondition], base: RawSettings, scaled: RawSettings, sweep: RawSettings, path: str
) -> Family:
    settings = base
    defaults = merge_settings(scaled, base) if base["anchor"] else scaled  # for a group that was set to null
    swept = dict(flatten_settings(sweep))
    written_paths: set[str] = set()
    for layer in layers:
        check_null_terms(layer.terms, settings.get("terms"), f"{path}.terms")
        settings = merge_settings(settings, layer.overrides, defaults)
        layer_paths = {key for key, _ in flatten_settings(layer.overrides)}
        swept = {key: values for key, values in swept.items() if key not in layer_paths}
        swept |= dict(flatten_settings(layer.sweep))
        written_paths |= layer_paths
    if settings["anchor"] is None:
        swept = {key: values for key, values in swept.items() if not key.startswith("anchor.")}
        for key, _ in flatten_settings(layers[-1].sweep):
            if key not in swept:
                raise ScaError(f"{path}.sweep.{key}: this condition has no anchor, so there is nothing to sweep.")
    return Family(settings, swept, written_paths, get_origin(layers))


class FamilyResolver:
    """Resolves `like`, within an experiment and across `experiments`, whose recipes override `scaled`."""

    def __init__(self, experiments: Mapping[str, WrittenExperiment], scaled: RawSettings) -> None:
        self.experiments = experiments
        self.scaled = scaled

    def resolve_family(self, experiment: str, name: str, dependents: tuple[str, ...] = ()) -> Family:
        """Return the condition `name` of `experiment`. `dependents` are the references that led to it."""
        written = self.experiments[experiment]
        path = f"experiments.{experiment}.conditions"
        layers = get_like_chain(name, written.conditions, path)
        if not (reference := layers[0].like):
            base = merge_settings(self.scaled, written.recipe.overrides)
            return _resolve_family(layers, base, self.scaled, written.sweep, f"{path}.{name}")
        like_path = f"{path}.{name}.like"
        if reference in dependents:
            raise ScaError(f"{like_path}: a cycle of `like`: {' -> '.join([*dependents, reference])}.")
        reused = self._resolve_reference(written, reference, like_path, (*dependents, reference))
        if reused.origin and not any("origin" in layer.model_fields_set for layer in layers):
            raise ScaError(f"{like_path}: {reference} is a fork. Reuse its parent too, and name that in a `from` here.")
        sweep = {key: values for key, values in flatten_settings(written.sweep) if key not in reused.written_paths}
        return _resolve_family(layers, reused.settings, self.scaled, sweep | reused.sweep, f"{path}.{name}")

    def get_seeds(self, experiment: str, name: str, visited: tuple[str, ...] = ()) -> tuple[int, ...]:
        """Return the seeds of a condition. If none are written, they are those of the conditions that are reused."""
        written = self.experiments[experiment]
        condition = written.conditions[name]
        likes = (other.like or "" for other in (condition, *written.conditions.values()))
        reference = next((like for like in likes if "/" in like), None)
        if condition.seeds or "seeds" in written.model_fields_set or not reference or reference in visited:
            return condition.seeds or written.seeds
        family = self._resolve_reference(written, reference, f"experiments.{experiment}", ())
        return self.get_seeds(reference.partition("/")[0], family.name, (*visited, reference))

    def _resolve_reference(
        self, user: WrittenExperiment, reference: str, path: str, dependents: tuple[str, ...]
    ) -> Family:
        """Return the condition `reference` as its own experiment has it: a whole sweep, or one point of a sweep."""
        experiment, _, name = reference.partition("/")
        if experiment not in self.experiments:
            raise ScaError(f"{path}: {describe_unknown('experiment', experiment, self.experiments)}")
        written = self.experiments[experiment]
        if written.task_name != user.task_name:
            raise ScaError(f"{path}: {experiment} has the {written.task_name} task; set that in this `recipe.task`.")
        candidates = {}
        for family_name in written.conditions:
            if name == family_name or (name not in written.conditions and name.startswith(f"{family_name}-")):
                family = self.resolve_family(experiment, family_name, dependents)
                family = candidates[family_name] = family._replace(name=family_name)
                for point in expand_sweep(family.sweep, f"experiments.{experiment}.conditions.{family_name}"):
                    settings = apply_point(family, point, self.scaled)
                    paths = family.written_paths | set(point)
                    swept = family._replace(settings=settings, sweep={}, written_paths=paths)
                    candidates[format_swept_name(family_name, point)] = swept
        if name not in candidates:
            raise ScaError(f"{path}: {describe_unknown('condition', name, [*(written.conditions | candidates)])}")
        return candidates[name]


def apply_point(family: Family, point: RawSettings, scaled: RawSettings) -> RawSettings:
    """Return the settings of `family` at the swept values `point`."""
    settings = family.settings
    for key in family.sweep:
        settings = merge_settings(settings, nest_setting(key, point[key]), scaled)
    return settings


def get_origin(layers: list[WrittenCondition]) -> Origin | None:
    """Return the `from` that applies to the last of `layers`."""
    return next((layer.origin for layer in reversed(layers) if "origin" in layer.model_fields_set), None)
