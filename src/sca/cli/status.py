"""`sca status`: which runs are stored and which are pending."""

from argparse import Namespace

from sca.cli.project import require_project
from sca.settings.config import load_config
from sca.settings.errors import ScaError
from sca.settings.files import path_exists
from sca.workflow import forecast
from sca.workflow.job_keys import JobKeys, Project
from sca.workflow.progress import format_duration
from sca.workflow.run_keys import RunId

STATES = ("stored", "part-trained", "pending")


def _get_state(keys: JobKeys, run_id: RunId) -> str:
    if keys.is_trained(run_id):
        return "stored"
    return "part-trained" if path_exists(keys.store.get_resume_path(keys.get_checkpoint_key(run_id))) else "pending"


def _describe_training(keys: JobKeys, pending_runs: list[RunId], requested_cores: int | None) -> str:
    """Return how many distinct runs would train and, if the store has timings, how long they and their scores take."""
    runs = {keys.get_checkpoint_key(run_id): keys.get_run(run_id) for run_id in pending_runs}
    if not runs:
        return ""
    seconds = forecast.estimate_training_seconds(keys.config, keys.store, runs.values())
    if seconds is None or keys.config.device != "cpu":
        return f"; {len(runs)} to train"
    job_counts = dict.fromkeys(["score", "edit"] if keys.experiment.edits else ["score"], len(pending_runs))
    seconds += sum(forecast.estimate_rule_seconds(keys.config, keys.store, job_counts).values())
    core_count = forecast.get_usable_core_count(requested_cores)
    duration = format_duration(seconds / core_count)
    return f"; {len(runs)} to train, and {duration} to train and score with --cores {core_count}"


def _print_status(keys: JobKeys, requested_cores: int | None) -> None:
    experiment = keys.experiment
    states = {run_id: _get_state(keys, run_id) for run_id in keys.list_runs()}
    pending_runs = [run_id for run_id, state in states.items() if state != "stored"]
    counts = f"{len(states) - len(pending_runs)} stored, {len(pending_runs)} pending"
    training = _describe_training(keys, pending_runs, requested_cores)
    print(f"{experiment.name} at {experiment.scale} scale: {counts}{training}")
    seeds: dict[str, dict[str, list[str]]] = {name: {state: [] for state in STATES} for name in experiment.conditions}
    for run_id, state in states.items():
        seeds[run_id.condition][state].append(run_id.seed)
    width = max(map(len, seeds))
    for name, seeds_by_state in seeds.items():
        text = "; ".join(f"{state} {' '.join(values)}" for state, values in seeds_by_state.items() if values)
        print(f"  {name:{width}}  {text}")


def run_command(arguments: Namespace) -> None:
    config = load_config(*arguments.configfile)
    require_project(config)
    project = Project(config.copy_at_scale(arguments.scale or config.scale))
    project.config.get_scaled_recipe()  # so that an error there is reported once, and not for every experiment
    errors = []
    for name in arguments.experiments or config.names:
        try:
            keys = project[name]
        except ScaError as error:
            if arguments.experiments:
                raise
            errors.append(f"{name} cannot run at {project.config.scale} scale: {error}")
        else:
            _print_status(keys, arguments.cores)
    if errors:
        raise ScaError("\n".join(errors))
