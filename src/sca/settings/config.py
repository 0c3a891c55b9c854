"""The whole config: the packaged defaults, then the project's config.yaml, then the user's overrides."""

import difflib
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PrivateAttr

from sca.settings.benchmark import BenchmarkConfig, ErasureConfig
from sca.settings.conditions import assign_controls, expand_conditions, share_unanchored_runs, validate_recipe
from sca.settings.edits import MAIN_EDIT, BaseEdit
from sca.settings.errors import ScaError, add_line_numbers, describe_unknown, prefix_errors, validate_settings
from sca.settings.experiment import Condition, Experiment, TaskEdit
from sca.settings.families import FamilyResolver
from sca.settings.fields import Many, Name, Settings
from sca.settings.files import RawSettings, merge_settings
from sca.settings.forks import resolve_forks
from sca.settings.layers import LOCATIONS_KEY, as_mapping, check_null_terms, read_layers
from sca.settings.plugins import load_plugin
from sca.settings.report import FigureConfig, SectionConfig, Thresholds
from sca.settings.written import Overrides, TaskDefaults, WrittenExperiment
from sca.tasks.protocol import DEFAULT_TASK_NAME, Task, get_task, list_task_names


def _select_task(written: WrittenExperiment, path: str) -> Task:
    name = written.task_name
    if name not in list_task_names():
        raise ScaError(f"{path}.recipe.task.name: {describe_unknown('task', name, list_task_names())}")
    return get_task(name)


def _resolve_reference(written: WrittenExperiment, conditions: dict[str, Condition], path: str) -> str | None:
    """Return the control's name. Without a control there are no net drops, so a likely misspelling is refused."""
    if "reference" in written.model_fields_set:
        return written.reference
    if "control" in written.conditions:
        return "control"
    for condition in conditions.values():
        name = condition.family
        if not condition.recipe.anchor and difflib.get_close_matches(name.lower(), ["control"], cutoff=0.7):
            raise ScaError(
                f"{path}.conditions.{name}: no condition is called 'control'. Rename this one, or set "
                f"`reference: {name}`; `reference: null` goes without a control."
            )
    return None


def _check_condition_names(names: Iterable[str | None], conditions: dict[str, Condition], path: str) -> None:
    valid_names = dict.fromkeys([*(condition.family for condition in conditions.values()), *conditions])
    for name in names:
        if name is not None and name not in valid_names:
            raise ScaError(f"{path}: {describe_unknown('condition', name, valid_names)}")


def _check_section(section: SectionConfig, conditions: dict[str, Condition], path: str) -> None:
    _check_condition_names((*section.conditions, section.baseline), conditions, path)
    for condition in conditions.values():
        is_covered = not section.conditions or {condition.name, condition.family} & set(section.conditions)
        if is_covered and section.seeds and set(section.seeds).isdisjoint(condition.seeds):
            raise ScaError(f"{path}.seeds: {condition.name!r} has none of these seeds.")


def _check_main_edit(edit: BaseEdit, path: str) -> None:
    if edit.kind != "remove":
        raise ScaError(f"{path}.kind: the criteria are those of a removal; give this edit another name.")
    if edit.fitted:
        raise ScaError(f"{path}.fitted: the criteria are those of the anchor's own axis; give this edit another name.")


def _check_edit(name: str, edit: BaseEdit, conditions: dict[str, Condition], path: str) -> None:
    """Check the main edit against every condition, and any other against those that have its concept."""
    recipes = [condition.recipe for condition in conditions.values()]
    targeted = [recipe for recipe in recipes if name == MAIN_EDIT or not edit.find_target_error(recipe.task)]
    for recipe in targeted or recipes:
        with prefix_errors(f"{path}."):
            edit.check_recipe(recipe)


def _validate_layers[Model: Settings](model: type[Model], layers: dict[str, RawSettings]) -> Model:
    """Merge `layers`, which are by dotted path. Each step is validated, so that an error names its own layer."""
    merged: RawSettings = {}
    for path, layer in layers.items():
        merged = merge_settings(merged, layer)
        settings = validate_settings(model, merged, path)
    return settings


class Config(Settings):
    """Every layer merged. An experiment is resolved when it is first asked for."""

    scale: str
    device: Literal["cpu", "cuda"]
    stack_size: Annotated[int, Field(ge=1, le=256)] | None
    store: Path
    keep_stored_runs: bool
    log: Literal["brief", "full"]
    metrics_logger: Literal["tensorboard"] | None
    plugins: Annotated[tuple[Path, ...], Many]
    recipe: RawSettings
    scales: dict[Name, Overrides]
    edits: dict[Name, RawSettings]
    erasure: dict[Name, RawSettings]
    benchmark: RawSettings
    measurements: dict[Name, RawSettings]
    gates: RawSettings
    sections: tuple[SectionConfig, ...]
    figures: dict[Name, RawSettings]
    tasks: dict[Name, RawSettings] = {}
    experiments: dict[Name, WrittenExperiment | None]
    _resolved: dict[str, Experiment] = PrivateAttr(default_factory=dict)
    _locations: dict[str, str] = PrivateAttr(default_factory=dict)

    def add_line_numbers(self) -> AbstractContextManager[None]:
        """Return a context in which a message about a setting gains its file and line."""
        return add_line_numbers(self._locations)

    @property
    def names(self) -> list[str]:
        """The names of the experiments."""
        return [name for name, written in self.experiments.items() if written]

    def copy_at_scale(self, scale: str) -> Config:
        """Return a copy of this config at `scale`."""
        if scale not in self.scales:
            raise ScaError(f"scale: {describe_unknown('scale', scale, self.scales)}")
        config = self.model_copy(update={"scale": scale})
        config._resolved = {}
        return config

    def _get_task_defaults(self, task_name: str) -> TaskDefaults:
        """Return the entry of `tasks`. The default task has none, since the top-level groups are its defaults."""
        if task_name == DEFAULT_TASK_NAME:
            return TaskDefaults.model_construct(
                recipe=self.recipe, scales=self.scales, edits=self.edits, sections=self.sections
            )
        settings = merge_settings(get_task(task_name).defaults, self.tasks.get(task_name, {}))
        return validate_settings(TaskDefaults, settings, f"tasks.{task_name}")

    def _apply_scale(self, defaults: TaskDefaults) -> RawSettings:
        scale = defaults.scales.get(self.scale, Overrides())
        return dict(merge_settings(defaults.recipe, scale.overrides))

    def get_scaled_recipe(self) -> RawSettings:
        """Return the top-level recipe under the selected scale, after validating it."""
        task = get_task(DEFAULT_TASK_NAME)
        scaled = self._apply_scale(self._get_task_defaults(task.name))
        with self.add_line_numbers():
            try:
                validate_recipe(task, scaled, f"scales.{self.scale}")
            except ScaError:
                validate_recipe(task, self.recipe, "recipe")  # an error that is there too is reported with this path
                raise
        return scaled

    def get_experiment(self, name: str) -> Experiment:
        """Return the experiment `name`, with every override resolved."""
        if name not in self._resolved:
            with self.add_line_numbers():
                self._resolved[name] = self._resolve_experiment(name, self._get_written(name))
        return self._resolved[name]

    def _get_written(self, name: str) -> WrittenExperiment:
        if not (written := self.experiments.get(name)):
            raise ScaError(describe_unknown("experiment", name, self.names))
        return written

    def _resolve_experiment(self, name: str, written: WrittenExperiment) -> Experiment:
        path = f"experiments.{name}"
        task = _select_task(written, path)
        defaults = self._get_task_defaults(task.name)
        # Another task's defaults may lack a required setting, such as a data file, so they are not validated alone.
        scaled = self.get_scaled_recipe() if task.name == DEFAULT_TASK_NAME else self._apply_scale(defaults)
        check_null_terms(written.recipe.terms, scaled.get("terms"), f"{path}.recipe.terms")
        base = merge_settings(scaled, written.recipe.overrides)
        resolver = FamilyResolver({other: self._get_written(other) for other in self.names}, scaled)
        conditions = expand_conditions(task, resolver, name, base)
        reference = _resolve_reference(written, conditions, path)
        _check_condition_names([reference], conditions, f"{path}.reference")
        for condition in conditions.values():
            if written.compare and set(written.compare).isdisjoint(condition.seeds):
                raise ScaError(f"{path}.compare: the condition {condition.name!r} has none of these seeds.")
        sections = defaults.sections if written.sections is None else written.sections
        for section in sections:
            _check_section(section, conditions, f"{path}.sections.{section.part}")
        edits = self.resolve_edits(name, (condition.recipe.task for condition in conditions.values()))
        for edit_name, edit in edits.items():
            _check_edit(edit_name, edit, conditions, f"{self.get_group_path(name, 'edits', edit_name)}.{edit_name}")
        conditions = resolve_forks(conditions, written.conditions, edits, f"{path}.conditions")
        has_edits = written.edits or any(c.removal for c in conditions.values())
        task_path = f"tasks.{task.name}"
        erasure = {
            "erasure.default": self.erasure["default"],
            f"{task_path}.erasure": defaults.erasure,
            f"erasure.{self.scale}": self.erasure.get(self.scale, {}),
        }
        benchmark_layers = {
            "benchmark": self.benchmark,
            f"{task_path}.benchmark": defaults.benchmark,
            f"{path}.benchmark": written.benchmark,
        }
        benchmark = _validate_layers(BenchmarkConfig, benchmark_layers)
        if not isinstance(benchmark.tune_removals, bool):
            _check_condition_names(benchmark.tune_removals, conditions, f"{path}.benchmark.tune_removals")
        gates = {"gates": self.gates, f"{task_path}.gates": defaults.gates, f"{path}.gates": written.gates}
        return Experiment.model_construct(
            name=name,
            title=written.title or name,
            question=written.question,
            scale=self.scale,
            recipe=validate_recipe(task, base),
            conditions=assign_controls(share_unanchored_runs(conditions), reference),
            reference=reference,
            compare=written.compare,
            edits=edits if has_edits else {},
            erasure=_validate_layers(ErasureConfig, erasure),
            benchmark=benchmark,
            measurements=merge_settings(self.measurements, written.measurements),
            gates=_validate_layers(Thresholds, gates),
            sections=sections,
            answer=written.answer,
            figures=self._resolve_figures(written, conditions, path),
            published=written.published,
        )

    def get_group_path(self, experiment: str, group: str, name: str) -> str:
        """Return the dotted path of the `group`, such as `edits`, that last sets its entry `name` for `experiment`."""
        written = self._get_written(experiment)
        if name in getattr(written, group):
            return f"experiments.{experiment}.{group}"
        is_task_group = group in TaskDefaults.model_fields and written.task_name != DEFAULT_TASK_NAME
        return f"tasks.{written.task_name}.{group}" if is_task_group else group

    def resolve_edits(self, experiment: str, task_configs: Iterable[Any]) -> dict[str, TaskEdit]:
        """Return the declared edits, plus a removal of each concept of `task_configs` that none removes alone."""
        written = self._get_written(experiment)
        task = _select_task(written, f"experiments.{experiment}")
        edit_type = task.edit_type
        declared = merge_settings(self._get_task_defaults(task.name).edits, written.edits)
        main = declared[MAIN_EDIT]
        target_keys = ("concept", "axis", "direction")
        untargeted_main = {key: value for key, value in main.items() if key not in target_keys}
        edits = {}
        for name, settings in declared.items():
            has_own_target = settings.get("kind") == "swap" or any(settings.get(key) is not None for key in target_keys)
            merged = merge_settings(untargeted_main if has_own_target else main, settings)
            path = f"{self.get_group_path(experiment, 'edits', name)}.{name}"
            edits[name] = validate_settings(edit_type, merged, path)
            if name == MAIN_EDIT:
                _check_main_edit(edits[name], path)
        for task_config in task_configs:
            removed = {edit.get_targets(task_config) for edit in edits.values() if edit.kind == "remove"}
            for concept in task_config.concepts:
                if len(task_config.concepts) > 1 and (concept,) not in removed:
                    edits.setdefault(concept, validate_settings(edit_type, untargeted_main | {"concept": concept}))
        return edits

    def _resolve_figures(
        self, written: WrittenExperiment, conditions: dict[str, Condition], path: str
    ) -> dict[str, FigureConfig]:
        """Return each figure's settings. Conditions of other experiments are dropped from a top-level entry."""
        local_names = [name for condition in conditions.values() for name in (condition.name, condition.family)]
        all_families = [name for other in self.experiments.values() if other for name in other.conditions]
        figures = {}
        for figure, settings in merge_settings(self.figures, written.figures).items():
            figure_path = f"{path}.figures.{figure}" if figure in written.figures else f"figures.{figure}"
            figure_config = validate_settings(FigureConfig, settings, figure_path)
            is_local = "conditions" in written.figures.get(figure, {})
            valid_names = dict.fromkeys(local_names if is_local else [*local_names, *all_families])
            swept_prefixes = tuple(f"{family}-" for family in valid_names if family not in local_names)
            named_colours = as_mapping(figure_config.palette)
            for setting, names in (("conditions", figure_config.conditions), ("palette", map(str, named_colours))):
                for name in names:
                    if name not in valid_names and not name.startswith(swept_prefixes):
                        raise ScaError(f"{figure_path}.{setting}: {describe_unknown('condition', name, valid_names)}")
            selected = tuple(c.name for c in conditions.values() if {c.name, c.family} & set(figure_config.conditions))
            local_colours = {str(name): colour for name, colour in named_colours.items() if str(name) in local_names}
            palette = (local_colours or None) if named_colours else figure_config.palette
            figures[figure] = figure_config.model_copy(update={"conditions": selected, "palette": palette})
        return figures


def _check_task_defaults(config: Config) -> None:
    valid_names = [name for name in list_task_names() if name != DEFAULT_TASK_NAME]
    for name in config.tasks:
        if name not in valid_names:
            raise ScaError(f"tasks.{name}: {describe_unknown('task', name, valid_names)}")
        _check_scale_names(config._get_task_defaults(name).scales, config.scales, f"tasks.{name}.scales")


def _check_scale_names(names: Iterable[str], valid_names: Collection[str], path: str) -> None:
    for name in names:
        if name not in valid_names:
            raise ScaError(f"{path}.{name}: {describe_unknown('scale', name, valid_names)}")


def parse_config(raw: RawSettings) -> Config:
    """Validate the merged layers `raw`, run their plugins, and return the config."""
    settings = dict(raw)
    locations = settings.pop(LOCATIONS_KEY, {})
    with add_line_numbers(locations):
        # First, since every scale has a copy of its errors.
        validate_settings(Overrides, settings.get("recipe"), "recipe")
        config = validate_settings(Config, settings)
        config._locations = locations
        _check_scale_names(config.erasure, ["default", *config.scales], "erasure")
        config = config.copy_at_scale(config.scale)
    for plugin in config.plugins:
        load_plugin(plugin)
    with add_line_numbers(locations):
        _check_task_defaults(config)  # after the plugins, which may add tasks
    return config


def load_config(*files: Path, **overrides: Any) -> Config:
    """Return the config of the working directory, overridden by `files` and then by `overrides`."""
    return parse_config(read_layers(files, overrides))
