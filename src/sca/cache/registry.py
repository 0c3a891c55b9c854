"""Looking up a component by name, and deciding whether it applies to an experiment.

An experiment has the general components, those of its own task, and those of plugins.
"""

import inspect
from dataclasses import replace
from typing import Any

from sca.cache.declarations import read_built_in_components
from sca.settings import components
from sca.settings.benchmark import DistillationConfig
from sca.settings.components import DECLARED, DISTILL, SECTION_OPTIONS, Component
from sca.settings.errors import ScaError, describe_unknown, prefix_errors, validate_settings
from sca.settings.experiment import Condition, Experiment
from sca.settings.fields import resolve_slices
from sca.settings.needs import NEEDS
from sca.settings.recipe import BaseRecipe
from sca.settings.report import SectionConfig
from sca.tasks.protocol import get_task, list_task_names


def _create_joined_table(measurement_name: str) -> Component:
    """Return the table that joins every run's result of a measurement."""
    file_name = f"{measurement_name}.parquet"
    signature = inspect.signature(lambda results, file=file_name: None)
    declaration = components.table(measurement_name, files=file_name)
    return declaration.create_component("sca.report.results", "join_measurement", signature)


def list_generic_measurements(task_name: str) -> dict[str, Component]:
    """Return the measurements that return a DataFrame. The rule `measure` serves each, and each is also a table."""
    measurements = list_components("measurement", task_name)
    return {name: measurement for name, measurement in measurements.items() if not measurement.files}


def list_components(kind: str, task_name: str) -> dict[str, Component]:
    """Return the components of `kind` that the task `task_name` has, by name: built-in ones, and then plugins'."""
    built_in = read_built_in_components(task_name)[kind]
    added = DECLARED[kind]
    if kind == "table":
        joined = {name: _create_joined_table(name) for name in list_generic_measurements(task_name)}
        if duplicates := joined.keys() & added.keys():
            raise ScaError(
                f"plugins: the measurement {min(duplicates)!r} has a table of that name; give your table another."
            )
        added = joined | added
    if duplicates := added.keys() & built_in.keys():
        raise ScaError(f"plugins: the {kind} {min(duplicates)!r} is built in; give yours another name.")
    return built_in | added


def get_component(kind: str, name: str, path: str = "", *, task_name: str) -> Component:
    """Return the component `name` of `kind`. If the task has none, the error message starts with `path`."""
    available = list_components(kind, task_name)
    if name not in available:
        message = describe_unknown(kind, name, sorted(available))
        if kind == "section" and name in ("baselines", "probes"):
            message = (
                f"the section {name!r} is now part of `rivals`. List that instead, and give a `removal` to each "
                "condition to compare, as the experiment `baselines` in sca's config.yaml does."
            )
        raise ScaError(f"{path}: {message}" if path else message)
    return available[name]


def list_task_components(task_name: str) -> list[Component]:
    """Return the declaration of a plugin's task, which is in the key of each of its jobs; none for a built-in task."""
    return [DECLARED["task"][task_name]] if task_name in DECLARED["task"] else []


def is_typed_table(name: str, task_name: str) -> bool:
    """Return whether the table `name` may have any columns, so that its file must record their types."""
    return name in DECLARED["table"] or name in list_generic_measurements(task_name)


def check_measurement_settings(task_name: str, name: str, written: dict[str, Any], path: str) -> None:
    """Raise unless `written`, which is under the dotted `path`, is valid for the generic measurement `name`."""
    measurements = list_generic_measurements(task_name)
    if name not in measurements:
        raise ScaError(f"{path}: {describe_unknown('measurement', name, measurements)}")
    measurements[name].resolve_settings(written, f"{path}.{name}")


def list_runs_with(experiment: Experiment, file_name: str) -> list[tuple[Condition, int]]:
    """Return the runs whose file `file_name` a table reads: those that its measurement declares, by default all."""
    for measurement in list_components("measurement", experiment.task.name).values():
        if file_name in (measurement.files or [f"{measurement.name}.parquet"]):
            return experiment.select_runs(measurement.conditions, measurement.section)
    return experiment.runs


def _resolve_method_settings(
    method: Component, written: dict[str, Any], recipe: BaseRecipe, path: str
) -> dict[str, Any]:
    settings = method.resolve_settings(written, path)
    # A pretrained model's depth is known only once it is loaded.
    if method.built_in and "slices" in settings and getattr(recipe.model, "blocks", None):
        with prefix_errors(f"{path}.slices: "):
            resolve_slices(settings["slices"], recipe.model.blocks)
    if method.built_in and "roles" in written:  # only the task's edits can validate its kinds of token
        edit = {"slices": "all", "roles": written["roles"], "doses": 1}
        settings["roles"] = validate_settings(get_task(recipe.task.name).edit_type, edit, path).roles
    return settings


def resolve_objective(recipe: BaseRecipe, path: str = "objective") -> tuple[Component, dict[str, Any]] | None:
    """Return the objective of `recipe` and all of its settings, or None if it has none."""
    if not recipe.objective:
        return None
    name, written = recipe.objective
    objective = get_component("objective", name, path, task_name=recipe.task.name)
    return objective, _resolve_method_settings(objective, dict(written), recipe, f"{path}.{name}")


def resolve_removal(experiment: Experiment, condition: Condition) -> tuple[Component, dict[str, Any]] | None:
    """Return the removal of `condition` and all of its settings. A declared edit's name selects the removal `edit`."""
    if not condition.removal:
        return None
    name, written = condition.removal
    path = f"experiments.{experiment.name}.conditions.{condition.family}.removal"
    if condition.distillation is not None:
        path += f".{DISTILL}.teacher"
    removals = list_components("removal", experiment.task.name)
    edit_removal = removals.pop("edit")
    edits = {name: edit for name, edit in experiment.get_edits(condition).items() if not edit.fitted}
    if name in edits:
        if written:
            raise ScaError(f"{path}.{name}: this is an edit, whose settings go under `edits`.")
        return edit_removal, {"edit": edits[name]}
    if name not in removals:
        names = [*edits, *removals, *([DISTILL] if condition.distillation is None else [])]
        raise ScaError(f"{path}: {describe_unknown('edit or removal', name, names)}")
    if not condition.recipe.labels:
        raise ScaError(f"{path}: set `labels` too, to the share of the concept's lines that are labelled.")
    return removals[name], _resolve_method_settings(removals[name], written, condition.recipe, f"{path}.{name}")


def resolve_distillation(experiment: Experiment, condition: Condition) -> DistillationConfig | None:
    """Return the settings of the student of `condition`, or None if its removal is not `distill`."""
    if condition.distillation is None:
        return None
    path = f"experiments.{experiment.name}.conditions.{condition.family}.removal.{DISTILL}"
    if not condition.recipe.labels:
        raise ScaError(f"{path}: set `labels` too, to the share of the concept's lines that are labelled.")
    distillation = validate_settings(DistillationConfig, condition.distillation, path)
    if distillation.pseudo_labels == "alignment" and not condition.recipe.anchor:
        raise ScaError(f"{path}.pseudo_labels: `alignment` needs an anchor; use `probe` or null.")
    return distillation


def _check_section_options(listed: SectionConfig, section: Component, path: str) -> None:
    for option in ("label", "title", *SECTION_OPTIONS):
        if getattr(listed, option) and option in section.settings:
            raise ScaError(
                f"{path}.{option}: every section has this option, so it would not reach the function's parameter "
                f"`{option}`. Rename that parameter."
            )
    for option in SECTION_OPTIONS:
        if getattr(listed, option) and option not in section.takes:
            raise ScaError(f"{path}.{option}: this section has no use for `{option}`; leave it out.")
    for option in listed.settings:
        if option not in section.settings:
            valid_options = ["label", "title", *section.takes, *section.settings]
            raise ScaError(f"{path}.{option}: {describe_unknown('setting', option, valid_options)}")


def resolve_section(experiment: Experiment, listed: SectionConfig) -> Component:
    """Return the component of the section `listed`, with its settings substituted into the names of its inputs."""
    task_name = experiment.task.name
    section = get_component("section", listed.part, f"experiments.{experiment.name}.sections", task_name=task_name)
    path = f"experiments.{experiment.name}.sections.{listed.part}"
    _check_section_options(listed, section, path)
    settings = section.resolve_settings(listed.settings, path)
    title = settings["name"] if section.title == "{name}" else section.title or listed.part
    tables = tuple(name.format(**settings) for name in section.tables)
    figures = tuple(name.format(**settings) for name in section.figures)
    for kind, names in (("table", tables), ("figure", figures)):
        for name in names:
            get_component(kind, name, path, task_name=task_name)
    return replace(section, title=title, tables=tables, figures=figures)


def _find_unmet_need(experiment: Experiment, component: Component, part: str | SectionConfig) -> str | None:
    needs = {**NEEDS, **experiment.task.needs}
    for name in component.needs:
        if name not in needs:
            raise ScaError(f"the {component.kind} {component.name!r}: {describe_unknown('need', name, needs)}")
        if not needs[name].is_met(experiment, part):
            return needs[name].reason
    return None


def find_figure_section(figure: Component, task_name: str) -> str:
    """Return the name of the built-in section whose conditions and seeds `figure` takes, or "" if there is none."""
    sections = read_built_in_components(task_name)["section"].values()
    return next((section.name for section in sections if figure.name in section.figures), "")


def get_exclusion_reason(
    experiment: Experiment, component: Component, part: SectionConfig | None = None, dependents: tuple[str, ...] = ()
) -> str | None:
    """Return why `component` does not apply to `experiment`: an unmet need of its own, its section's or an input's."""
    task_name = experiment.task.name
    description = f"the {component.kind} {component.name!r}"
    if description in dependents:
        raise ScaError(f"plugins: {description} is made from itself.")
    section_name = find_figure_section(component, task_name) if component.kind == "figure" else component.section
    if reason := _find_unmet_need(experiment, component, part or section_name or component.name):
        return reason
    if section_name:
        section = get_component("section", section_name, description, task_name=task_name)
        if reason := _find_unmet_need(experiment, section, section_name):
            return reason
    for kind, names in (("table", component.tables), ("figure", component.figures)):
        for name in names:
            source = get_component(kind, name, description, task_name=task_name)
            if reason := get_exclusion_reason(experiment, source, None, (*dependents, description)):
                return reason
    return None


def resolve_sections(experiment: Experiment) -> list[tuple[SectionConfig, Component, str | None]]:
    """Return each section of the report with its component, and the reason that it is excluded, if it is."""
    task_name = experiment.task.name
    sections = list(experiment.sections)
    parts = [listed.part for listed in sections]
    published = list_components("section", task_name).get("published")
    if published and "published" not in parts and not get_exclusion_reason(experiment, published):
        sections.append(SectionConfig(part="published"))
    for part in experiment.answer:  # it need not be listed: an experiment keeps its `answer` when sections are removed
        get_component("section", part, f"experiments.{experiment.name}.answer", task_name=task_name)
    for name in experiment.figures:  # a top-level entry may be for another task's figure
        if not any(name in list_components("figure", other) for other in (task_name, *list_task_names())):
            get_component("figure", name, "figures", task_name=task_name)
    resolved = []
    for listed in sections:
        section = resolve_section(experiment, listed)
        if parts.count(listed.part) > 1 and not section.settings:
            raise ScaError(f"experiments.{experiment.name}.sections: {listed.part!r} is listed twice.")
        resolved.append((listed, section, get_exclusion_reason(experiment, section, listed)))
    return resolved
