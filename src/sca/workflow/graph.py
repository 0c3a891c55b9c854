"""`graph` in the rules: the inputs that depend on the config, and each job's key and flag."""

import math
from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import Path
from typing import Any

from snakemake.exceptions import WorkflowError
from snakemake.io import ancient
from snakemake.logging import logger

from sca.cache import layout, stamps
from sca.settings.errors import ScaError
from sca.settings.experiment import Condition, Experiment
from sca.workflow import paths
from sca.workflow.call import Call
from sca.workflow.console import Console
from sca.workflow.errors import describe_error
from sca.workflow.run_keys import parse_run_id
from sca.workflow.schedule import TrainingSchedule
from snakemake_logger_plugin_sca import LogHandler


def _report_errors[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Have the console show bad input as one message. Snakemake ignores the error if another rule makes the file."""

    @wraps(function)
    def wrapper(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        try:
            return function(*arguments, **keywords)
        except (ScaError, OSError) as error:
            message = describe_error(error)
        if LogHandler.active:
            LogHandler.active.expected_errors.append(message)
        raise WorkflowError(message)

    return wrapper


def _as_strings(file_paths: Iterable[Path | None]) -> list[str]:
    return [str(path) for path in file_paths if path]


class Graph:
    """Each method that takes `wildcards` is an input, params or threads function of a rule."""

    def __init__(self, call: Call, config: dict[str, Any]) -> None:
        self.call = call
        self.project = call.project
        self.given_config = config
        self.config = call.raw_config  # jobs get the settings as they are now, whatever happens to the files
        self.schedule = TrainingSchedule(call)
        self.is_stacked = self.schedule.is_stacked
        # The flag of an earlier call's stack must be a plain file, which no rule makes.
        self.call_pattern = call.id if call.is_main_process else "[0-9a-f]+"
        experiments = call.list_default_experiments(config)
        self.default_targets = _as_strings(layout.get_path("report", experiment=name) for name in experiments)
        self.jobs: dict[Path, tuple[str, dict[str, str]]] = {}  # the rule and wildcards, by the first output
        self.get_gpu_resources = call.get_gpu_resources

    def get_key(self, rule: str, wildcards: Any) -> str:
        """Return a hash of the job's settings and code."""
        return str(self.project.get_key(rule, dict(wildcards.items())))

    @_report_errors
    def get_flag(self, rule: str, wildcards: Any) -> Any:
        """Return an input that is newer than the job's outputs, and mark it `ancient` unless they are stale."""
        values = dict(wildcards.items())
        flag_path = str(self.call.open_experiment(values["experiment"]))
        key = self.project.get_key(rule, values)
        if rule == "train":
            self.schedule.add_run(parse_run_id(values))
        elif rule == "snapshot":
            self.schedule.check_snapshot(parse_run_id(values))
        outputs = paths.list_outputs(rule, values)
        self.jobs[outputs[0]] = (rule, values)
        is_kept = self.project.config.keep_stored_runs and rule in ("train", "snapshot")
        return flag_path if stamps.is_stale(outputs, key, checks_backends=not is_kept) else ancient(flag_path)

    def _get_experiment(self, wildcards: Any) -> Experiment:
        self.call.open_experiment(wildcards.experiment)
        return self.project[wildcards.experiment].experiment

    def _get_condition(self, wildcards: Any) -> Condition:
        self.call.open_experiment(wildcards.experiment)
        return self.project[wildcards.experiment].get_condition(wildcards.condition)

    @_report_errors
    def get_corpus(self, wildcards: Any) -> str:
        """Return the corpus of the condition's task."""
        task_name = self._get_condition(wildcards).task_name
        return str(layout.get_path("corpus", experiment=wildcards.experiment, task=task_name))

    @_report_errors
    def get_probe(self, wildcards: Any) -> list[str]:
        """Return the probe set of the condition's task, or none if that task trains without one."""
        has_probe = "probe" in self._get_experiment(wildcards).task.training_data
        return [str(Path(self.get_corpus(wildcards)).with_name("probe.npz"))] if has_probe else []

    @_report_errors
    def list_holdouts(self, wildcards: Any) -> list[str]:
        """Return the holdouts that the condition is scored on, the main one first."""
        experiment = self._get_experiment(wildcards)
        holdouts = paths.list_holdouts(experiment, self._get_condition(wildcards))
        if not holdouts:
            raise ScaError(f"the {experiment.task.name} task has no such file; see `sca targets {experiment.name}`.")
        return _as_strings(holdouts)

    def get_main_holdout(self, wildcards: Any) -> str:
        """Return the holdout with the usual number of examples."""
        return self.list_holdouts(wildcards)[0]

    @_report_errors
    def list_benchmark_holdouts(self, wildcards: Any) -> list[str]:
        """Return the main holdout, or none for a task that has no such file."""
        return _as_strings(paths.list_holdouts(self._get_experiment(wildcards), self._get_condition(wildcards))[:1])

    @_report_errors
    def list_withheld_checkpoints(self, wildcards: Any) -> list[str]:
        """Return the run that gives the benchmark its null, or none for a task that has a formula for that."""
        run_ids = paths.list_null_runs(self._get_experiment(wildcards), self._get_condition(wildcards), wildcards.run)
        return _as_strings(run_id.checkpoint_path for run_id in run_ids)

    @_report_errors
    def list_control_checkpoints(self, wildcards: Any) -> list[str]:
        """Return the control at the same seed, or none."""
        experiment, condition = self._get_experiment(wildcards), self._get_condition(wildcards)
        run_ids = paths.list_control_runs(experiment, condition, wildcards.run)
        return _as_strings(run_id.checkpoint_path for run_id in run_ids)

    def get_final_checkpoint(self, wildcards: Any) -> str:
        """Return the last checkpoint of a snapshot's run."""
        return str(parse_run_id(wildcards).final.checkpoint_path)

    @_report_errors
    def list_parent_checkpoints(self, wildcards: Any) -> list[str]:
        """Return the checkpoint that a fork starts from, or none."""
        parent = self.project[wildcards.experiment].get_parent(parse_run_id(wildcards))
        return _as_strings([parent and parent.checkpoint_path])

    @_report_errors
    def list_stack_flags(self, wildcards: Any) -> list[str]:
        """Return the flag of the stack that trains a run, or none."""
        return _as_strings([self.schedule.get_stack_flag(parse_run_id(wildcards))])

    @_report_errors
    def list_stack_inputs(self, wildcards: Any) -> list[str]:
        """Return the corpora of a stack, and the flags of the stacks that train the parents of its forks."""
        return _as_strings(self.schedule.list_stack_inputs(wildcards.experiment, wildcards.stack))

    def get_thread_count(self, wildcards: Any) -> int:
        """Return the run's fraction of the memory as a number of cores, so that no more runs start than fit."""
        return max(
            1, math.ceil(self.schedule.get_memory_fraction(parse_run_id(wildcards)) * (self.call.core_count or 1))
        )

    def _list_component_inputs(self, kind: str, wildcards: Any) -> list[str]:
        component = self.project[wildcards.experiment].get_component(kind, wildcards.name)
        return _as_strings(paths.list_component_inputs(self._get_experiment(wildcards), component))

    @_report_errors
    def list_table_inputs(self, wildcards: Any) -> list[str]:
        """Return the files and tables that a table's decorator declares."""
        return self._list_component_inputs("table", wildcards)

    @_report_errors
    def list_figure_inputs(self, wildcards: Any) -> list[str]:
        """Return the tables that a figure's decorator declares."""
        return self._list_component_inputs("figure", wildcards)

    @_report_errors
    def list_report_inputs(self, wildcards: Any) -> list[str]:
        """Return the tables, figures and files of the experiment's sections."""
        return _as_strings(paths.list_report_inputs(self._get_experiment(wildcards)))

    @_report_errors
    def runs(self, experiment: str, name: str) -> list[str]:
        """For a user's own rule: return the path of one file, such as `scores.parquet`, of every run."""
        return _as_strings(run_id.checkpoint_path.with_name(name) for run_id in self.project[experiment].list_runs())


_graphs: dict[int, Graph] = {}  # by the id of the workflow, which each graph keeps alive


def _create_graph(workflow: Any, config: dict[str, Any]) -> Graph:
    plugin = LogHandler.active
    graph = Graph(Call(workflow, config, has_console=plugin is not None), config)
    if graph.call.is_main_process:
        console = Console(graph.call, graph.schedule, graph.jobs, graph.default_targets[0])
        if plugin:
            plugin.console = console
        else:  # as in a module, whose workflow has its own profiles; the console then only adds the forecast
            logger.addHandler(console)
    return graph


@_report_errors
def get_graph(workflow: Any, config: dict[str, Any]) -> Graph:
    """Return the graph of `workflow`. It has one, however many `use rule` statements include the Snakefile."""
    if id(workflow) not in _graphs:
        _graphs[id(workflow)] = _create_graph(workflow, config)
    graph = _graphs[id(workflow)]
    if config not in (graph.given_config, graph.config):
        raise ScaError("module: a workflow can use sca with one config only; put every experiment in that.")
    graph.schedule.train_rule_names.add(graph.call.get_rule_name("train"))
    return graph
