"""`sca results`: files in results/ whose condition, seed or table is no longer in the config, or that are stale."""

from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from sca.cache import stamps
from sca.cache.store import Store
from sca.cli.project import confirm_deletion, require_project, resolve_possible_experiments
from sca.settings.config import load_config
from sca.settings.files import path_exists
from sca.workflow.current import Jobs, check_jobs, list_stamped_jobs
from sca.workflow.importer import import_runs
from sca.workflow.paths import list_outputs
from sca.workflow.run_keys import parse_run_id


def _delete_outputs(outputs: list[Path]) -> None:
    """Delete what a job wrote, and the directories that this leaves empty. A user's own files stay."""
    for path in (*stamps.list_unmodified(outputs), stamps.get_stamp_path(outputs[0])):
        path.unlink(missing_ok=True)
    with suppress(OSError):  # at the first that is not empty
        for directory in outputs[0].parents[:-2]:
            directory.rmdir()


def _print_stale(name: str, jobs: Jobs, stale_outputs: set[Path]) -> None:
    runs = {output for output, (rule, _) in jobs.items() if rule == "train"}
    if runs and runs <= stale_outputs:
        print(f"results/{name} was built with other code or settings than these configs give at any scale.")
        return
    paths = [path for output, job in jobs.items() if output in stale_outputs for path in list_outputs(*job)]
    for path in filter(path_exists, paths):
        print(f"{path} is stale: it was built at another scale or with other settings or code. Build it again.")


def run_command(arguments: Namespace) -> None:
    config = load_config(*arguments.configfile)
    require_project(config)
    jobs_by_experiment: dict[str, Jobs] = {}
    for output, job in list_stamped_jobs(Path("results")).items():
        jobs_by_experiment.setdefault(job[1]["experiment"], {})[output] = job
    known_experiments = set()
    is_current: dict[Path, bool] = {}  # under any config; it lacks the jobs that none has
    for keys in resolve_possible_experiments(arguments.configfile):
        known_experiments.add(keys.experiment.name)
        for output, value in check_jobs(keys, jobs_by_experiment.get(keys.experiment.name, {})).items():
            is_current[output] = value or is_current.get(output, False)
    leftover_jobs = []
    for name, jobs in sorted(jobs_by_experiment.items()):
        if name in known_experiments:
            _print_stale(name, jobs, {output for output, value in is_current.items() if not value})
            leftover_jobs += [job for output, job in jobs.items() if output not in is_current]
        else:
            print(f"results/{name} is of no experiment here. Give its --configfile, or delete that directory yourself.")
    paths = [path for job in leftover_jobs for path in stamps.list_unmodified(list_outputs(*job))]
    print(*paths, f"{len(paths)} files are left over.", sep="\n")
    if arguments.action == "prune" and leftover_jobs and confirm_deletion(arguments.yes):
        run_ids = [parse_run_id(wildcards) for rule, wildcards in leftover_jobs if rule in ("train", "snapshot")]
        import_runs(Store(config.store), [run_id.final.checkpoint_path for run_id in run_ids])
        for job in leftover_jobs:
            _delete_outputs(list_outputs(*job))
        print(f"Deleted {len(paths)} files. Their runs stay in the store until `sca store prune`.")
