"""Which files under results/ are current: made by the config's settings and today's code, from current inputs."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from sca.cache import stamps
from sca.settings.errors import ScaError
from sca.workflow.job_keys import JobKeys
from sca.workflow.paths import identify_job, list_outputs

Jobs = dict[Path, tuple[str, dict[str, str]]]  # the rule and wildcards, by the first output


def list_stamped_jobs(directory: Path) -> Jobs:
    """Return the jobs that have left a stamp under `directory`."""
    return {output: job for output, _ in sorted(stamps.list_stamps(directory)) if (job := identify_job(output))}


def check_jobs(keys: JobKeys, jobs: Jobs) -> dict[Path, bool]:
    """Map each job that the experiment still has to whether it and all the jobs upstream of it are current."""
    expected_keys = {}
    for output, job in jobs.items():
        with suppress(ScaError):
            expected_keys[output] = keys.get_key(*job)
    producers = {path: output for output, job in jobs.items() for path in list_outputs(*job)}

    @cache
    def is_current(output: Path) -> bool:
        if output not in expected_keys:
            return False
        is_kept = keys.config.keep_stored_runs and jobs[output][0] in ("train", "snapshot")
        if stamps.is_stale(list_outputs(*jobs[output]), expected_keys[output], checks_backends=not is_kept):
            return False
        return all(is_current(producers[path]) for path in stamps.list_inputs(output) if path in producers)

    return {output: is_current(output) for output in expected_keys}
