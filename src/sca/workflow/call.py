"""One call of Snakemake: its settings, and the state that its jobs share. Only this module reads `workflow`."""

import atexit
import os
import re
import secrets
import shlex
import shutil
import sys
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import Timeout

from sca.cache import layout
from sca.cache.locks import create_shared_lock, get_liveness_timeout
from sca.cache.store import attach_filename, write_atomically
from sca.settings.config import parse_config
from sca.settings.errors import ScaError
from sca.settings.files import PROJECT, path_exists, read_yaml
from sca.settings.layers import merge_with_defaults, parse_config_entries, read_layers
from sca.workflow import checks, importer, workers
from sca.workflow.job_keys import Project
from sca.workflow.plan import CALLS_DIRECTORY, FLAG_DIRECTORY, Plan
from sca.workflow.profiles import GPU_DEFAULTS, drop_replaced_requests, get_gpu_profile

DEFAULT_RATE_LIMIT = (100, 1)  # Snakemake's: jobs, and seconds


def _format_command() -> str:
    """Return the call as it was typed. A report gets shared, so an absolute path is cut to its last part."""
    words = (re.sub(r"(^|[= :'\"\[])(?:~|/)[^ ,'\"]*/(?=[^/ ])", r"\1", word) for word in sys.argv[1:])
    return shlex.join(["snakemake", *words])


class Call:
    """Created while the Snakefile is parsed. Snakemake sets the targets and the executor only afterwards."""

    def __init__(self, workflow: Any, config: dict[str, Any], has_console: bool) -> None:
        self.workflow = workflow
        self.id = secrets.token_hex(4)
        self.is_main_process = workflow.is_main_process  # a cluster job parses the Snakefile again
        self.is_module = not workflow.modifier.is_main_snakefile()
        self.gpu_profile = get_gpu_profile(workflow)
        self.project_directory = self.gpu_profile.project_directory if self.gpu_profile else Path(workflow.basedir)
        self.raw_config = self._read_config(config)
        self.project = Project(parse_config(self.raw_config))
        checks.check_metrics_logger(self.project.config.metrics_logger)
        self.has_console = has_console and not workflow.output_settings.verbose
        self.is_brief = self.has_console and not self.is_module and self.project.config.log == "brief"
        self._flag_paths: dict[str, Path] = {}  # by experiment
        self._resources = ExitStack()
        atexit.register(self.close)
        os.environ.pop(workers.DIRECTORY_VARIABLE, None)  # a cluster job must not use the workers of another machine
        if self.is_main_process:
            checks.check_arguments(sys.argv[1:])
            checks.check_default_profile(Path(workflow.main_snakefile), [Path(), self.project_directory])
        if self.is_main_process and not self.gpu_profile:
            checks.check_no_gpu_profile(sys.argv[1:], self.project_directory, self._get_resource_overrides("stack"))

    def _read_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return every layer merged."""
        defaults = GPU_DEFAULTS if self.gpu_profile else {}
        if self.is_module:  # the importing workflow's config files are not ours
            report_pattern = layout.PATTERNS["report"]
            if self.workflow.modifier.path_modifier.replace_prefix(report_pattern) != report_pattern:
                raise ScaError("module: sca writes to results/, so it takes no `prefix` or `replace_prefix`.")
            return merge_with_defaults([defaults, config])
        settings = self.workflow.config_settings
        overrides = parse_config_entries(settings.config_args, settings.config)
        return read_layers(settings.configfiles, overrides, defaults, self.project_directory)

    def list_default_experiments(self, config: dict[str, Any]) -> list[str]:
        """Return the experiments of a module's `config` or of each --configfile, or else of the project's config."""
        layers = [[config]]
        if not self.is_module:
            layers = [[read_yaml(path) for path in self.workflow.config_settings.configfiles]]
            path = self.project_directory / "config.yaml"
            if path_exists(path) and not path.samefile(PROJECT / "config.yaml"):
                layers.append([read_yaml(path)])
        for documents in layers:
            names = [str(name) for document in documents for name in document.get("experiments") or {}]
            if names := [name for name in names if name in self.project.config.names]:
                return names
        return ["ex2.2.22"]

    def get_rule_name(self, rule: str) -> str:
        """Return the name that `rule` gets in the `use rule` statement that is being parsed, if there is one."""
        return str(self.workflow.modifier.modify_rulename(rule))

    def _get_resource_overrides(self, rule: str) -> dict[str, Any]:
        return dict(self.workflow.resource_settings.overwrite_resources.get(self.get_rule_name(rule), {}).items())

    def get_gpu_resources(self, rule: str) -> dict[str, Any]:
        """Return the resources that a GPU profile gives `rule`, or none without such a profile."""
        resources = self.gpu_profile.resources if self.gpu_profile else {}
        return drop_replaced_requests(resources, self._get_resource_overrides(rule))

    @property
    def is_dry_run(self) -> bool:
        """Whether the call only lists its jobs."""
        return bool(self.workflow.output_settings.dryrun)

    @property
    def is_touch(self) -> bool:
        """Whether the call only updates modification times."""
        return bool(self.workflow.touch)

    @property
    def runs_jobs(self) -> bool:
        """False for a dry run, for options such as --dag and --summary, and within a cluster job."""
        return self.is_main_process and self.workflow.execution_settings is not None and not self.is_dry_run

    @property
    def is_local(self) -> bool:
        """Whether jobs run on this machine."""
        return bool(self.workflow.local_exec)

    @property
    def core_count(self) -> int | None:
        """The value of --cores."""
        return self.workflow.resource_settings.cores or None

    @property
    def targets(self) -> list[str]:
        """The rules and paths on the command line."""
        return sorted(os.path.relpath(target) for target in self.workflow.dag_settings.targets)

    @property
    def omits_jobs(self) -> bool:
        """Whether --until or --omit-from may leave a target unbuilt."""
        return bool(self.workflow.dag_settings.until or self.workflow.dag_settings.omit_from)

    @cached_property
    def plan(self) -> Plan:
        """What the jobs are told."""
        settings = self.workflow.dag_settings
        forced = [os.path.relpath(name) for name in settings.forcerun]
        return Plan(
            directory=str(CALLS_DIRECTORY.absolute() / self.id),
            command=_format_command(),
            core_count=(self.core_count or 1) if self.is_local else 1,
            has_console=self.has_console,
            is_brief=self.is_brief and self.is_local,
            force_all=settings.forceall,
            forced=forced + self.targets if settings.forcetargets else forced,
        )

    def _disable_default_rate_limit(self) -> None:
        """With a rate limit, Snakemake 9.27 polls its ready jobs once a second for each job that has finished so far.

        That takes a large part of a core in a long call. The command line cannot set the limit to None.
        """
        settings = self.workflow.scheduling_settings
        limit = settings.max_jobs_per_timespan
        if self.is_local and limit and (limit.max_jobs, limit.timespan) == DEFAULT_RATE_LIMIT:
            settings.max_jobs_per_timespan = None

    def _start(self) -> None:
        self._disable_default_rate_limit()
        importer.import_unknown_runs(self.project.store)  # before any key is resolved, for `keep_stored_runs`
        self.project.store.add_project(Path.cwd())
        directory = Path(self.plan.directory)
        directory.mkdir(parents=True)
        self._resources.callback(shutil.rmtree, directory, ignore_errors=True)
        with attach_filename(directory):
            self.plan.save()
        self._resources.enter_context(workers.enable_workers())

    def _lock_results(self, experiment: str) -> None:
        """Unlike Snakemake's lock, this one ends with its process, so a killed call needs no --unlock."""
        directory = layout.get_path("report", experiment=experiment).parent
        directory.mkdir(parents=True, exist_ok=True)
        lock = create_shared_lock(directory / ".lock")
        try:
            self._resources.enter_context(lock.acquire(timeout=get_liveness_timeout(lock)))
        except Timeout:
            raise ScaError(f"another call is writing {directory}; wait for it, or work in another directory.") from None

    def open_experiment(self, experiment: str) -> Path:
        """Prepare for jobs of `experiment`, and return its flag, which is newer than any of its results.

        This is no `onstart` handler, since a user's handler would replace that, and a module's is ignored.
        """
        if experiment not in self._flag_paths:
            self.project[experiment]  # raises for an unknown experiment
            if self.runs_jobs:
                self._lock_results(experiment)
                if not self._flag_paths:
                    self._start()
            path = FLAG_DIRECTORY / f"{experiment}.flag"
            if self.is_main_process:
                with write_atomically(path) as partial_path:
                    partial_path.write_text(self.id)  # Snakemake ignores a newer file whose contents are the same
            self._flag_paths[experiment] = path
        return self._flag_paths[experiment]

    def close(self) -> None:
        """End the workers, release the locks and delete the plan."""
        self._resources.close()
