"""`run_job`, which every script in workflow/scripts/ calls. Each job imports this, so it imports little."""

import faulthandler
import gc
import sys
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from sca.cache import sources
from sca.workflow.errors import INTERRUPTED_STATUS, describe_error, log_error
from sca.workflow.plan import FLAG_DIRECTORY, STACKS_DIRECTORY, Plan, load_plan
from sca.workflow.profiles import requests_gpu
from sca.workflow.workers import call_in_worker

RULES_WITHOUT_PLUGINS = ("corpus", "holdout", "probe", "snapshot", "score", "edit", "locate", "relearn")
KILLED_MESSAGE = (
    "the job's process was killed, which usually means that memory ran out. Run the same command to resume."
)


@dataclass(frozen=True)
class Job:
    """What a job's function needs of Snakemake's `snakemake` object."""

    rule_name: str  # which a user may have changed
    wildcards: dict[str, str]
    inputs: dict[str, list[Path]]  # by their names in the rule
    outputs: dict[str, Path]
    key: str
    log_path: Path
    config: dict[str, Any]
    has_gpu: bool  # whether its rule requests one. On a cluster, a job may see GPUs that are not its own.
    plan: Plan
    startup_seconds: float = 0  # of CPU time, before the job's function

    @property
    def input_paths(self) -> list[Path]:
        """Every input file."""
        return [path for paths in self.inputs.values() for path in paths]

    @property
    def output_paths(self) -> list[Path]:
        """Every output file."""
        return list(self.outputs.values())


def _list_data_paths(value: str | list[str]) -> list[Path]:
    """Return the paths of one named input, without the flags, which only order and trigger jobs."""
    paths = map(Path, [value] if isinstance(value, str) else value)
    return [path for path in paths if path.parent not in (FLAG_DIRECTORY, STACKS_DIRECTORY)]


def _create_job(snakemake: Any) -> Job:
    return Job(
        rule_name=snakemake.rule,
        wildcards=dict(snakemake.wildcards.items()),
        inputs={name: _list_data_paths(value) for name, value in snakemake.input.items()},
        outputs={name: Path(value) for name, value in snakemake.output.items()},
        key=snakemake.params.get("key", ""),
        log_path=Path(snakemake.log[0]),
        config=snakemake.config,
        has_gpu=requests_gpu(snakemake.resources),
        plan=load_plan(),
        startup_seconds=time.process_time(),
    )


def _report_error(job: Job, error: BaseException) -> None:
    is_reported_by_call = job.plan.has_console
    try:
        log_error(job.log_path, error)
    except OSError:
        is_reported_by_call = False
    if not is_reported_by_call:
        print(f"Error: {describe_error(error)}", file=sys.stderr, flush=True)


def _execute(job: Job, function: Callable[..., None], *arguments: str) -> int:
    """Call `function`, write any error to the job's log, and return the exit status."""
    sources.pin_sources()
    gc.set_threshold(100_000)  # importing torch creates a million objects, none of them garbage
    with suppress(OSError):  # `_report_error` reports a log that cannot be written
        faulthandler.enable(job.log_path.open("a"))  # for a crash in native code
    try:
        function(job, *arguments)
    except (Exception, SystemExit) as error:  # a plugin's `sys.exit(0)` must not count as success
        _report_error(job, error)
        return 1
    finally:
        sys.stdout.flush()
    return 0


def _get_pool_name(job: Job) -> str:
    """Return the name of the workers that may run `job`. A plugin's global state must not reach another kind of job."""
    kind = None
    if job.config["plugins"] and job.rule_name not in RULES_WITHOUT_PLUGINS:
        kind = (job.rule_name, job.wildcards["name"] if "measurement" in job.outputs else None)
    return format(zlib.crc32(repr((sys.executable, Path.cwd(), kind)).encode()), "x")


def run_job(snakemake: Any, function: Callable[..., None], *arguments: str) -> None:
    """Call `function` with the `Job` that `snakemake` describes and these `arguments`, and exit."""
    try:
        job = _create_job(snakemake)
        execute = partial(_execute, job, function, *arguments)
        # Only a process's exit releases a GPU or a large heap, and a benchmark measures the job's own process.
        is_large = job.has_gpu or "stack" in job.wildcards or snakemake.threads > 1
        needs_own_process = is_large or snakemake.bench_iteration is not None
        status = execute() if needs_own_process else call_in_worker(execute, _get_pool_name(job))
    except KeyboardInterrupt:
        status = INTERRUPTED_STATUS
    except EOFError, ConnectionError:
        _report_error(job, ChildProcessError(KILLED_MESSAGE))
        status = 1
    if "triton" not in sys.modules:  # which would list its frozen objects as leaks
        gc.freeze()  # or Python would traverse every object once more on exit
    sys.exit(status)
