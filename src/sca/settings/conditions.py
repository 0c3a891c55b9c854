"""Resolving written conditions into those that train: sweeps, shared runs and controls."""

from typing import Any

from sca.settings.components import DISTILL
from sca.settings.errors import ScaError, validate_settings
from sca.settings.experiment import Condition, Parent
from sca.settings.families import Family, FamilyResolver, apply_point, expand_sweep, format_swept_name
from sca.settings.fields import MAX_RUNS
from sca.settings.files import (
    RawSettings,
    flatten_settings,
    format_setting,
)
from sca.settings.recipe import BaseRecipe, ComponentSettings
from sca.tasks.protocol import Task

MAX_NAME_LENGTH = 200


def validate_recipe(task: Task, settings: RawSettings, path: str = "") -> BaseRecipe:
    """Return the recipe of `task` with these `settings`, which the user wrote at the dotted `path`."""
    task_settings = settings.get("task")
    if isinstance(task_settings, dict) and task_settings.get("name", task.name) != task.name:
        setting_path = f"{path}.task.name".removeprefix(".")
        raise ScaError(
            f"{setting_path}: expected {task.name!r}, got {task_settings['name']!r}. Select a task in an "
            "experiment's own `recipe`, for all of its conditions."
        )
    return validate_settings(task.recipe_type, settings, path)


def _describe_component(path: str, settings: tuple[tuple[str, Any], ...]) -> dict[str, str]:
    return {f"{path}.{name}": format_setting("", value) for name, value in settings}


def _describe_choice(path: str, choice: ComponentSettings) -> dict[str, str]:
    name, settings = choice
    described = {path: name} | _describe_component(f"{path}.{name}", settings)
    if name == DISTILL and (teacher := dict(settings).get("teacher")):
        described |= _describe_choice(f"{path}.{name}.teacher", teacher)
    return described


def describe_recipe(recipe: BaseRecipe) -> dict[str, str]:
    """Return each setting of `recipe` as text, by its dotted path."""
    settings = recipe.model_dump(exclude={"task": {"custom"}, "terms": True, "objective": True, "removal": True})
    described = {path: format_setting(path, value) for path, value in flatten_settings(settings)}
    for name, term_settings in recipe.terms:
        described |= _describe_component(f"terms.{name}", term_settings) or {f"terms.{name}": "on"}
    for group, choice in (("objective", recipe.objective), ("removal", recipe.removal)):
        if choice:
            described |= _describe_choice(group, choice)
    return described


def _get_axes(name: str, families: dict[str, Family], descendants: tuple[str, ...] = ()) -> RawSettings:
    """Return what a condition is expanded over: its own sweep, and the rest of the sweep of what it is forked from."""
    family = families[name]
    if not family.origin or family.origin.condition not in families or name in descendants:
        return family.sweep
    inherited = _get_axes(family.origin.condition, families, (*descendants, name))
    return family.sweep | {key: values for key, values in inherited.items() if key not in family.sweep}


def _find_parent(family: Family, point: RawSettings, families: dict[str, Family]) -> Parent | None:
    """Return a fork's parent at the same swept values. `resolve_forks` checks it, and adds its step."""
    if not family.origin:
        return None
    name = family.origin.condition
    axes = _get_axes(name, families) if name in families else {}
    return Parent(condition=format_swept_name(name, {key: point[key] for key in axes}), step=None)


def _describe_point(point: RawSettings, family: Family, described: dict[str, str]) -> dict[str, str]:
    """Return the swept values of `point` as text. Those that only the parent sweeps are under `from`."""
    own = {key: described.get(key, format_setting("", point[key])) for key in family.sweep}
    inherited = {f"from.{key}": format_setting("", value) for key, value in point.items() if key not in family.sweep}
    return own | inherited


def expand_conditions(task: Task, resolver: FamilyResolver, experiment: str, base: RawSettings) -> dict[str, Condition]:
    """Resolve the conditions of `experiment`, whose recipe is `base`."""
    written = resolver.experiments[experiment]
    path = f"experiments.{experiment}"
    base_recipe = validate_recipe(task, base, f"{path}.recipe")
    base_described = describe_recipe(base_recipe)
    families = {name: resolver.resolve_family(experiment, name) for name in written.conditions}

    conditions: dict[str, Condition] = {}
    task_names = {base_recipe.task: "base"}
    lowercase_names: set[str] = set()
    run_count = 0
    for family_name, family in families.items():
        family_path = f"{path}.conditions.{family_name}"
        written_condition = written.conditions[family_name]
        seeds = resolver.get_seeds(experiment, family_name)
        for point in expand_sweep(_get_axes(family_name, families), family_path):
            name = format_swept_name(family_name, point)
            recipe = validate_recipe(task, apply_point(family, point, resolver.scaled), family_path)
            recipe.check_written_paths(family.written_paths | set(family.sweep), f"{family_path}.")
            if len(name) > MAX_NAME_LENGTH or (name == "base" and recipe.task != base_recipe.task):
                raise ScaError(f"{family_path}: the name {name!r} is too long or reserved for the recipe's own task.")
            if name.lower() in lowercase_names:
                raise ScaError(f"{family_path}: two conditions would be called {name!r} (case aside).")
            lowercase_names.add(name.lower())
            run_count += len(seeds)
            if run_count > MAX_RUNS:
                raise ScaError(f"{family_path}: the experiment passes the limit of {MAX_RUNS} runs.")
            described = describe_recipe(recipe)
            conditions[name] = Condition.model_construct(
                name=name,
                family=family_name,
                description=written_condition.description,
                recipe=recipe,
                seeds=seeds,
                counts=recipe.list_holdout_variants(written_condition.also_score, family_path),
                swept=_describe_point(point, family, described),
                changes={key: text for key, text in described.items() if base_described.get(key) != text},
                task_name=task_names.setdefault(recipe.task, name),
                tries=written_condition.tries,
                parent=_find_parent(family, point, families),
            )

    swept_paths = {key for family in families.values() for key in family.sweep}
    for key, _ in flatten_settings(written.sweep):
        if key not in swept_paths:
            raise ScaError(
                f"{path}.sweep.{key}: every condition sets this itself or has no anchor, so the sweep would change "
                "nothing."
            )
    return conditions


def share_unanchored_runs(conditions: dict[str, Condition]) -> dict[str, Condition]:
    """Make conditions that differ only in a concept that training never reads share the first one's runs."""
    first_concepts: dict[str, str] = {}  # by the rest of the recipe
    shared = {}
    for name, condition in conditions.items():
        recipe = condition.recipe.as_trained
        reads_concept = recipe.anchor or recipe.terms or recipe.objective or recipe.always_reads_concept
        if reads_concept or condition.parent or len(recipe.task.concepts) > 1:
            continue
        (concept,) = recipe.task.concepts
        first = first_concepts.setdefault(recipe.model_dump_json(exclude={"task": {"concept"}}), concept)
        if first != concept:
            shared[name] = condition.model_copy(update={"trained_concept": first})
    return conditions | shared


def assign_controls(conditions: dict[str, Condition], reference: str | None) -> dict[str, Condition]:
    """Return `conditions`, each with its control: a `reference` with the same holdout and swept values."""
    # Indexed by the paths that a control sweeps, and then by its holdout and its values of those settings.
    controls: dict[tuple[str, ...], dict[tuple[Any, ...], str]] = {}
    for condition in conditions.values():
        if reference in (condition.name, condition.family):
            by_values = controls.setdefault(tuple(condition.swept), {})
            by_values.setdefault((condition.get_holdout_identity(), *condition.swept.values()), condition.name)
    is_control_swept = any(controls)

    def find_control(condition: Condition) -> str | None:
        settings = describe_recipe(condition.recipe) | condition.swept if is_control_swept else {}
        for paths, by_values in controls.items():
            if control := by_values.get((condition.get_holdout_identity(), *map(settings.get, paths))):
                return control
        return None

    return {name: c.model_copy(update={"control": find_control(c)}) for name, c in conditions.items()}
