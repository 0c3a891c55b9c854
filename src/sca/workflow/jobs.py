"""The function of each rule. It hands the job's paths and settings to a stage, or copies the outputs from the store."""

import json
from pathlib import Path

from sca.workflow.runner import Job
lazy from sca.cache import registry
lazy from sca.cache.keys import Key
lazy from sca.cache.plugin_code import restrict_reads
lazy from sca.cache.store import hash_inputs, write_atomically
lazy from sca.stages.data import write_data_file
lazy from sca.stages.figure import write_figure
lazy from sca.stages.markup import write_formatted_table, write_methods
lazy from sca.stages.measure import measure_checkpoint
lazy from sca.stages.report import write_report
lazy from sca.stages.table import write_table
lazy from sca.workflow.context import JobContext, check_key, load_project
lazy from sca.workflow.devices import acquire_device
lazy from sca.workflow.job_keys import get_entry_prefix
lazy from sca.workflow.paths import list_sections
lazy from sca.workflow.run_keys import parse_run_id
lazy from sca.workflow.training_jobs import require_configured_inputs, train_runs, write_stored_metrics


def build_corpus(job: Job) -> None:
    """Draw a task's corpus into the store, unless it is there, and copy it."""
    context = JobContext(job, "corpus")
    task = context.keys.get_task_config(job.wildcards["task"])

    def write_entry(directory: Path) -> None:
        with restrict_reads(registry.list_task_components(task.name), []):
            write_data_file(task, "corpus", "", directory / "corpus.npz")

    context.build_entry(context.key, "", write_entry)


def build_holdout(job: Job, rule: str) -> None:
    """Draw a task's held-out data for `rule`, which is `holdout` or `probe`."""
    context = JobContext(job, rule)
    task = context.keys.get_task_config(job.wildcards["task"])
    with context.write_outputs():
        write_data_file(task, rule, job.wildcards.get("examples", ""), job.outputs[rule])


def train_stack(job: Job) -> None:
    """Train into the store the runs that the call has assigned to this stack."""
    project = load_project(job)
    members = json.loads(job.plan.get_stack_path(job.wildcards["experiment"], job.wildcards["stack"]).read_bytes())
    forced_by_run = {}
    for wildcards, key, is_forced in members:
        check_key(project, "train", wildcards, key)
        forced_by_run[parse_run_id(wildcards)] = is_forced
    train_runs(job, project, forced_by_run)
    with write_atomically(job.outputs["done"]) as path:
        path.write_text("".join(f"{run_id.checkpoint_path}\n" for run_id in forced_by_run), encoding="utf-8")


def train_run(job: Job) -> None:
    """Train a run into the store, unless it is there, and copy it."""
    context = JobContext(job, "train")
    run_id = parse_run_id(job.wildcards)
    require_configured_inputs(job, context.keys, run_id)
    train_runs(job, context.project, {run_id: context.is_forced})
    context.copy_entry("train", context.key, context.keys.get_stored_hashes(run_id))
    write_stored_metrics(context.keys, run_id, job.output_paths[0])


def copy_snapshot(job: Job) -> None:
    """Copy an intermediate checkpoint from its run's store entry."""
    context = JobContext(job, "snapshot")
    run_id = parse_run_id(job.wildcards)
    hashes = context.keys.get_stored_hashes(run_id.final)
    context.copy_entry("train", context.keys.get_checkpoint_key(run_id.final), hashes, [run_id.stored_name])


def measure_run(job: Job, name: str) -> None:
    """Make the measurement `name` of a checkpoint into the store, unless it is there, and copy it."""
    context = JobContext(job, "measure" if "measurement" in job.outputs else name)
    measurement = registry.get_component("measurement", name, task_name=context.keys.experiment.task.name)
    condition = context.keys.get_condition(job.wildcards["condition"])
    settings = context.keys.get_measurement_settings(measurement, condition)
    device_type = context.project.config.device if job.has_gpu else "cpu"

    def write_entry(directory: Path) -> None:
        components = context.keys.list_measurement_components(measurement, condition)
        keyed_paths = [*job.input_paths, *condition.recipe.input_paths]
        with acquire_device(device_type, job.plan.core_count) as device, restrict_reads(components, keyed_paths):
            measure_checkpoint(measurement, settings, condition, job.inputs, directory, device)

    input_hash = hash_inputs(job.input_paths)
    context.build_entry(Key(get_entry_prefix(context.key), input_hash), input_hash, write_entry)


def bake_model(job: Job) -> None:
    """Save a run's edited model. The store does not keep it, since with LoRA it is far larger than the run."""
    context = JobContext(job, "bake")
    measurement = registry.get_component("measurement", "bake", task_name=context.keys.experiment.task.name)
    condition = context.keys.get_condition(job.wildcards["condition"])
    settings = context.keys.get_measurement_settings(measurement, condition)
    components = context.keys.list_measurement_components(measurement, condition)
    with (
        context.write_outputs(),
        acquire_device("cpu", job.plan.core_count) as device,
        restrict_reads(components, [*job.input_paths, *condition.recipe.input_paths]),
    ):
        measure_checkpoint(measurement, settings, condition, job.inputs, job.inputs["checkpoint"][0].parent, device)


def build_table(job: Job) -> None:
    """Compute a table."""
    context = JobContext(job, "table")
    table = context.keys.get_component("table", job.wildcards["name"])
    with context.write_outputs(), restrict_reads([table], job.input_paths):
        write_table(context.keys.experiment, job.wildcards["name"], job.input_paths, job.outputs["table"])


def build_formatted_table(job: Job) -> None:
    """Write a table as LaTeX or Markdown."""
    context = JobContext(job, "format_table")
    with context.write_outputs():
        write_formatted_table(context.keys.experiment, job.wildcards["name"], job.input_paths, *job.output_paths)


def build_methods(job: Job) -> None:
    """Write methods.md."""
    context = JobContext(job, "methods")
    with context.write_outputs():
        write_methods(context.keys.experiment, job.input_paths, context.keys.list_outdated_runs(), *job.output_paths)


def build_figure(job: Job) -> None:
    """Draw a figure."""
    context = JobContext(job, "figure")
    figure = context.keys.get_component("figure", job.wildcards["name"])
    with context.write_outputs(), restrict_reads([figure], job.input_paths):
        write_figure(context.keys.experiment, job.wildcards["name"], job.input_paths, job.outputs["figure"])


def build_report(job: Job) -> None:
    """Write the report and its summary."""
    context = JobContext(job, "report")
    command = job.plan.command or f"snakemake {job.outputs['report']}"
    outdated_runs = context.keys.list_outdated_runs()
    with context.write_outputs(), restrict_reads(list_sections(context.keys.experiment), job.input_paths):
        write_report(context.keys.experiment, job.input_paths, outdated_runs, command, *job.output_paths)
