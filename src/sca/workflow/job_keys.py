"""The key of each job: a hash of its own settings and code. Snakemake and the stamps track its inputs."""

from functools import cached_property
from typing import Any

from sca.cache import registry
from sca.cache.code import compute_fingerprint, compute_settings_fingerprint, compute_stage_fingerprint, hash_json
from sca.cache.keys import Key, make_key
from sca.cache.plugin_code import fingerprint_component
from sca.cache.sources import SOURCE_ROOT, get_module_path
from sca.cache.store import Store
from sca.settings.components import Component
from sca.settings.config import Config
from sca.settings.edits import MAIN_EDIT
from sca.settings.errors import ScaError, describe_unknown
from sca.settings.experiment import Condition
from sca.workflow import paths
from sca.workflow.paths import Wildcards
from sca.workflow.run_keys import RunId, RunKeys, parse_run_id

FIGURE_FORMATS = ("svg", "png", "pdf", "webp")  # the last is laid out for a phone
RESOURCE_SUFFIXES = (".html", ".js", ".css", ".txt", ".md", ".yaml")  # of the files that a report reads


def get_entry_prefix(job_key: Key | str) -> str:
    """Return the first half of the key of a measurement's store entry. The second is a hash of its input files."""
    return hash_json(str(job_key))


class JobKeys(RunKeys):
    """Adds the keys of measurements, tables, figures and the report."""

    def __init__(self, config: Config, name: str, store: Store) -> None:
        super().__init__(config, name, store)
        self.task_name = self.experiment.task.name
        self._keys: dict[tuple[Any, ...], Key] = {}
        with config.add_line_numbers():  # so that a mistake is reported before anything trains
            for condition in self.experiment.conditions.values():
                setting = f"experiments.{name}.conditions.{condition.family}.objective"
                registry.resolve_objective(condition.recipe, setting)
                if condition.recipe.removal:
                    registry.resolve_removal(self.experiment, condition)
                    registry.resolve_distillation(self.experiment, condition)
            for measurement_name, written in self.experiment.measurements.items():
                path = config.get_group_path(name, "measurements", measurement_name)
                registry.check_measurement_settings(self.task_name, measurement_name, written, path)
            self.sections = registry.resolve_sections(self.experiment)

    def get_key(self, rule: str, wildcards: Wildcards) -> Key:
        """Return the key of the job of `rule` that has these `wildcards`."""
        job = (rule, *sorted(wildcards.items()))
        if job not in self._keys:
            self._keys[job] = self._compute_key(rule, wildcards)
        return self._keys[job]

    def _compute_key(self, rule: str, wildcards: Wildcards) -> Key:
        match rule:
            case "corpus" | "holdout" | "probe":
                return self.get_data_key(rule, wildcards["task"], wildcards.get("examples", ""))
            case "train" | "snapshot":
                return self.get_checkpoint_key(parse_run_id(wildcards))
            case "table":
                return self._compute_component_key(self.get_component("table", wildcards["name"]), None)
            case "format_table":
                table = self.get_component("table", wildcards["name"])
                settings = [table.name, wildcards["format"], self.experiment.gates.confidence]
                return make_key(settings, self._fingerprint_report_stage("markup"))
            case "methods":
                settings = [self.experiment, list(self.experiment.conditions), self.list_outdated_runs()]
                return make_key(settings, self._fingerprint_templated_stage("markup"))
            case "figure":
                return self._compute_figure_key(wildcards["name"], wildcards["format"])
            case "report":
                return self._compute_report_key()
        measurement = paths.get_measurement(rule, wildcards, self.task_name)
        if rule == "measure":
            self._check_table_measurement(measurement)
        return self._compute_measurement_key(measurement, parse_run_id(wildcards))

    def _fingerprint(self, component: Component) -> str:
        return fingerprint_component(component, self.task_name)

    def _fingerprint_stage(self, stage: str, *unused_members: str) -> str:
        return compute_stage_fingerprint(f"sca.stages.{stage}", self.task_name, unused_members)

    def get_component(self, kind: str, name: str) -> Component:
        """Return a table or a figure, if it applies to this experiment."""
        component = registry.get_component(kind, name, task_name=self.task_name)
        if reason := registry.get_exclusion_reason(self.experiment, component):
            raise ScaError(f"experiments.{self.experiment.name} has no {kind} {name!r}: {reason}.")
        return component

    def get_measurement_settings(self, measurement: Component, condition: Condition) -> dict[str, Any]:
        """Return the settings that the function of `measurement` takes, by the names of its parameters."""
        experiment = self.experiment
        if not measurement.files:
            overrides = experiment.measurements.get(measurement.name, {})
            settings = measurement.resolve_settings(overrides, f"measurements.{measurement.name}")
            if "edits" in measurement.inputs[1:]:  # only a built-in one takes more than the model
                settings["edits"] = experiment.get_edits(condition)
            return settings
        if "main_edit" in measurement.inputs and not experiment.edits:
            raise ScaError(f"experiments.{experiment.name}: {measurement.files[0]} needs an edit, and there is none.")
        removal = registry.resolve_removal(experiment, condition)
        available = {
            "edits": experiment.get_edits(condition),
            "main_edit": experiment.edits.get(MAIN_EDIT),
            "erasure": experiment.erasure,
            "fit_count": experiment.erasure.fit,
            "spill_gate": experiment.gates.spill,
            "removal_gate": experiment.gates.removal,
            "labels": condition.recipe.label_shares,
            "distillation": registry.resolve_distillation(experiment, condition),
            "tuning": experiment.get_removal_tuning(condition),
            "training": experiment.recipe.training,
            "removal": removal and (removal[0].name, removal[1]),
            **dict(experiment.benchmark),
        }
        return {name: value for name, value in available.items() if name in measurement.inputs}

    def list_measurement_components(self, measurement: Component, condition: Condition) -> list[Component]:
        """Return `measurement`, a plugin's task, and the removal of `condition` if the measurement applies it."""
        components = [measurement, *registry.list_task_components(self.task_name)]
        removal = registry.resolve_removal(self.experiment, condition)
        if removal and measurement.files and "removal" in measurement.inputs:
            components.append(removal[0])
        return components

    def _check_table_measurement(self, measurement: Component) -> None:
        """Raise unless the rule `measure` can save `measurement` as <name>.parquet."""
        measurements = registry.list_components("measurement", self.task_name)
        if measurement.files:
            valid_names = [name for name, other in measurements.items() if not other.files]
            raise ScaError(describe_unknown("measurement", measurement.name, valid_names))
        file_name = f"{measurement.name}.parquet"
        if any(file_name in other.files for other in measurements.values()):
            raise ScaError(f"plugins: every run has a {file_name} already; give your measurement another name.")

    def _compute_measurement_key(self, measurement: Component, run_id: RunId) -> Key:
        condition = self.get_condition(run_id.condition)
        settings = self.get_measurement_settings(measurement, condition)
        components = self.list_measurement_components(measurement, condition)
        has_adapter = "adapter" in measurement.inputs
        unused_members = () if has_adapter else ("create_adapter",)
        code = [self._fingerprint_stage("measure", *unused_members), *map(self._fingerprint, components)]
        # Conditions that share a run may differ in its concept and its holdouts.
        task = condition.recipe.task
        counts = condition.counts if measurement.name == "score" else None
        null_runs = paths.list_null_runs(self.experiment, condition, run_id.seed) if has_adapter else []
        has_control = "control" in measurement.inputs
        control_runs = paths.list_control_runs(self.experiment, condition, run_id.seed) if has_control else []
        input_keys = map(self.get_checkpoint_key, [run_id, *null_runs, *control_runs])
        return make_key([settings, task.concept, task.holdout, counts], code, input_keys)

    @cached_property
    def _design_hash(self) -> str:
        """A hash of what a table or a figure can read of the experiment, which excludes the report's wording."""
        experiment = self.experiment
        wording = ("title", "question", "answer", "sections", "figures")
        measurement_settings = ("erasure", "benchmark", "measurements")  # these reach a table through its input files
        excluded = dict.fromkeys(wording + measurement_settings, True) | {"conditions": {"__all__": {"description"}}}
        selections = [
            (section.part, section.conditions, section.baseline, section.seeds)
            for section in experiment.sections
            if section.conditions or section.baseline or section.seeds
        ]
        order = [list(experiment.conditions), list(experiment.edits)]  # which decides rows and colours
        return make_key([experiment.model_dump(exclude=excluded), selections, order], []).settings

    def _fingerprint_report_stage(self, stage: str) -> list[str]:
        """These stages import the task's wording by its module's name."""
        code = [self._fingerprint_stage(stage), compute_fingerprint(self.experiment.task.report_module)]
        return code + list(map(self._fingerprint, registry.list_task_components(self.task_name)))

    def _compute_component_key(self, component: Component, settings: object) -> Key:
        design_hash = self._design_hash if "results" in component.inputs else None
        inputs = paths.list_component_inputs(self.experiment, component)
        code = [self._fingerprint(component), *self._fingerprint_report_stage(component.kind)]
        return make_key([component.name, settings, design_hash, inputs], code)

    def _compute_figure_key(self, name: str, image_format: str) -> Key:
        figure = self.get_component("figure", name)
        if image_format not in FIGURE_FORMATS:
            raise ScaError(describe_unknown("figure format", image_format, FIGURE_FORMATS))
        return self._compute_component_key(figure, [image_format, self.experiment.figures.get(name)])

    def _fingerprint_templated_stage(self, stage: str) -> list[str]:
        task_directory = get_module_path(self.experiment.task.report_module).parent
        directories = [SOURCE_ROOT / "sca/report/templates", task_directory]
        resources = sorted(
            path for directory in directories for path in directory.rglob("*") if path.suffix in RESOURCE_SUFFIXES
        )
        code = [*self._fingerprint_report_stage(stage), *map(compute_fingerprint, resources)]
        return [*code, compute_settings_fingerprint(self.task_name)]

    def _compute_report_key(self) -> Key:
        experiment = self.experiment
        code = self._fingerprint_templated_stage("report")
        code += map(self._fingerprint, paths.list_sections(experiment))
        exclusions = [(component.title, reason) for _, component, reason in self.sections]
        inputs = paths.list_report_inputs(experiment)
        return make_key([experiment, list(experiment.conditions), self.list_outdated_runs(), exclusions, inputs], code)

    def list_store_keys(self) -> set[str]:
        """Return the keys of the corpora and runs that this experiment can store, and its measurements' prefixes."""
        experiment = self.experiment
        keys = {str(self.get_data_key("corpus", condition.task_name)) for condition in experiment.conditions.values()}
        run_ids = self.list_runs()
        keys |= {str(self.get_checkpoint_key(run_id)) for run_id in run_ids}
        run_ids += [RunId(experiment.name, c.name, *run.split("/")) for c, _, _, run in experiment.snapshots]
        for measurement in registry.list_components("measurement", self.task_name).values():
            if experiment.edits or "main_edit" not in measurement.inputs:
                keys |= {get_entry_prefix(self._compute_measurement_key(measurement, run_id)) for run_id in run_ids}
        return keys


class Project:
    """The keys of every experiment in a config. An experiment is resolved on first use."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.store = Store(config.store, config.keep_stored_runs)
        self._experiments: dict[str, JobKeys] = {}

    def __getitem__(self, name: str) -> JobKeys:
        if name not in self._experiments:
            self._experiments[name] = JobKeys(self.config, name, self.store)
        return self._experiments[name]

    def get_key(self, rule: str, wildcards: Wildcards) -> Key:
        """Return the key of the job of `rule` that has these `wildcards`."""
        return self[wildcards["experiment"]].get_key(rule, wildcards)
