"""The paths that depend on the config or on a component's declaration."""

from collections.abc import Mapping
from pathlib import Path

from sca.cache import layout, registry
from sca.settings.components import Component
from sca.settings.experiment import Condition, Experiment
from sca.tasks.protocol import DEFAULT_TASK_NAME
from sca.workflow.run_keys import RunId

Wildcards = Mapping[str, str]
MEASUREMENT_RULES = ("score", "edit", "locate", "remove", "relearn", "measure")


def get_measurement(rule: str, wildcards: Wildcards, task_name: str = DEFAULT_TASK_NAME) -> Component:
    """Return the measurement that a job of one of `MEASUREMENT_RULES` makes.

    Every task that has one of the other rules writes the same files as the default task.
    """
    name = wildcards["name"] if rule == "measure" else rule
    return registry.get_component("measurement", name, task_name=task_name)


def list_outputs(rule: str, wildcards: Wildcards) -> list[Path]:
    """Return the outputs of a job, in the order of its rule."""
    if rule == "report":
        report_path = layout.get_path(rule, **wildcards)
        return [report_path, report_path.with_name(layout.SUMMARY_NAME)]
    if rule == "bake":
        return [layout.get_path(rule, **wildcards).with_name(name) for name in layout.MODEL_FILE_NAMES]
    if rule in layout.PATTERNS:
        return [layout.get_path(rule, **wildcards)]
    match rule:
        case "train":
            names = [layout.CHECKPOINT_NAME, layout.TRAJECTORY_NAME]
        case "snapshot":
            names = [layout.CHECKPOINT_NAME]
        case "measure":
            names = [f"{wildcards['name']}.parquet"]
        case _:
            names = list(get_measurement(rule, wildcards).files)
    return [Path(layout.RUN_DIRECTORY.format(**wildcards), name) for name in names]


def identify_job(first_output: Path) -> tuple[str, dict[str, str]] | None:
    """Return the rule and the wildcards of the job with this first output, or None if no rule of ours has it."""
    for rule, pattern in layout.PATTERNS.items():
        if wildcards := layout.match_pattern(pattern, first_output):
            return rule, wildcards
    wildcards = layout.match_pattern(layout.RUN_DIRECTORY, first_output.parent)
    if not wildcards:
        return None
    if first_output.name == layout.CHECKPOINT_NAME:
        return "snapshot" if "/" in wildcards["run"] else "train", wildcards
    for rule in MEASUREMENT_RULES:
        candidate = wildcards | {"name": first_output.stem} if rule == "measure" else wildcards
        if list_outputs(rule, candidate)[0] == first_output:
            return rule, candidate
    return None


def list_holdouts(experiment: Experiment, condition: Condition) -> list[Path]:
    """Return the holdouts that `condition` is scored on, the main one first."""
    wildcards = {"experiment": experiment.name, "task": condition.task_name}
    return [layout.get_path("holdout", **wildcards, examples=count) for count in condition.counts]


def list_null_runs(experiment: Experiment, condition: Condition, run: str) -> list[RunId]:
    """Return the withheld run against which the benchmark scores a run, if the task needs one and has one."""
    seed = run.partition("/")[0]
    if experiment.task.has_null_formula or not seed.isdecimal():
        return []
    withheld_run = experiment.get_withheld_run(condition.name, int(seed))
    return [RunId(experiment.name, withheld_run[0], str(withheld_run[1]))] if withheld_run else []


def list_control_runs(experiment: Experiment, condition: Condition, run: str) -> list[RunId]:
    """Return the control at the seed of a run, if there is one."""
    seed = run.partition("/")[0]
    if condition.control and seed in map(str, experiment.conditions[condition.control].seeds):
        return [RunId(experiment.name, condition.control, seed)]
    return []


def _list_files(experiment: Experiment, component: Component) -> list[Path]:
    """Return the `files` that `component` declares: of every task, or of every run that has them."""
    conditions = experiment.conditions.values()
    paths = []
    for name in component.files:
        if name == "holdout.npz":
            paths += [path for condition in conditions for path in list_holdouts(experiment, condition)]
            continue
        if name == "corpus.npz":
            paths += [layout.get_path("corpus", experiment=experiment.name, task=c.task_name) for c in conditions]
            continue
        runs = [(condition, str(seed)) for condition, seed in registry.list_runs_with(experiment, name)]
        if component.snapshots:
            runs = [(condition, run) for condition, _, _, run in experiment.snapshots]
        paths += [layout.get_run_file_path(experiment.name, condition.name, run, name) for condition, run in runs]
    return paths


def _list_tables(experiment: Experiment, component: Component) -> list[Path]:
    """Return the `tables` of `component`, and those `optional` ones that apply and whose section is in the report."""
    names = list(component.tables)
    for name in component.optional:
        table = registry.get_component("table", name, task_name=experiment.task.name)
        has_section = not table.section or any(table.section == section.name for section in list_sections(experiment))
        if has_section and not registry.get_exclusion_reason(experiment, table):
            names.append(name)
    return [layout.get_path("table", experiment=experiment.name, name=name) for name in names]


def list_sections(experiment: Experiment) -> list[Component]:
    """Return the sections that the report shows."""
    return [section for _, section, exclusion_reason in registry.resolve_sections(experiment) if not exclusion_reason]


def list_component_inputs(experiment: Experiment, component: Component) -> list[Path]:
    """Return the inputs of a table or a figure."""
    return list(dict.fromkeys([*_list_files(experiment, component), *_list_tables(experiment, component)]))


def list_report_inputs(experiment: Experiment) -> list[Path]:
    """Return the inputs of the report. They include each figure's tables, which the page offers for download."""
    sections = list_sections(experiment)
    available_figures = registry.list_components("figure", experiment.task.name)
    figures = [available_figures[name] for section in sections for name in section.figures]
    paths = [layout.get_path("table", experiment=experiment.name, name="runs")]
    for component in (*sections, *figures):
        paths += list_component_inputs(experiment, component)
    for figure in figures:
        for image_format in ("svg", "webp"):
            paths.append(layout.get_path("figure", experiment=experiment.name, name=figure.name, format=image_format))
    return list(dict.fromkeys(paths))
