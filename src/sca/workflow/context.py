"""What every job does around its stage: check its key, use the store, stamp its outputs and record its time."""

import logging
import pickle
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from sca.cache import stamps, timings
from sca.cache.backends import track_backends
from sca.cache.keys import Key
from sca.cache.locks import acquire_lock, create_shared_lock
from sca.cache.store import Store, attach_filename, hash_file, write_atomically
from sca.settings.config import parse_config
from sca.settings.errors import ScaError
from sca.workflow.forecast import get_rule_workload
from sca.workflow.job_keys import Project
from sca.workflow.paths import Wildcards, list_outputs
from sca.workflow.plan import Plan
from sca.workflow.runner import Job

log = logging.getLogger("sca")


@lru_cache(maxsize=1)
def _parse_project(serialized_config: bytes) -> Project:
    return Project(parse_config(pickle.loads(serialized_config)))


def load_project(job: Job) -> Project:
    """Send the package's log to that of `job`, and return its project. A worker parses the config only once."""
    for handler in log.handlers:
        handler.close()
    console_handler = logging.StreamHandler()
    console_handler.setLevel(logging.WARNING if job.plan.is_brief else logging.INFO)
    log.handlers = [console_handler, logging.FileHandler(job.log_path, "a", "utf-8", delay=True)]
    log.setLevel(logging.DEBUG)
    log.propagate = False
    return _parse_project(pickle.dumps(job.config))


def check_key(project: Project, rule: str, wildcards: Wildcards, expected: str) -> Key:
    """Return a job's key, and raise unless it is the `expected` one, with which the call began."""
    key = project.get_key(rule, wildcards)
    if str(key) != expected:
        path = list_outputs(rule, wildcards)[0]
        raise ScaError(f"the code or settings behind {path} changed after this call began; run it again.")
    return key


def invalidate_once(store: Store, plan: Plan, kind: str, key: Key) -> None:
    """Invalidate the entry of a forced job, unless another job of this call has already done so."""
    marker_path = Path(plan.directory, f"{key}.invalidated")
    with create_shared_lock(marker_path.with_suffix(".lock")):
        if not marker_path.exists():
            store.invalidate_entry(kind, key)
            marker_path.touch()


class JobContext:
    """One running job of `rule`, which is the rule's name in rules/."""

    def __init__(self, job: Job, rule: str) -> None:
        self.job = job
        self.rule = rule
        self.project = load_project(job)
        self.store = self.project.store
        self.keys = self.project[job.wildcards["experiment"]]
        self.key = check_key(self.project, rule, job.wildcards, job.key)
        self.is_forced = job.plan.is_forced(job.rule_name, *job.output_paths)
        self._input_hashes = self._hash_inputs()
        stamps.get_stamp_path(job.output_paths[0]).unlink(missing_ok=True)  # so that a crash leaves none

    def _hash_inputs(self) -> list[str]:
        return [hash_file(path) for path in self.job.input_paths]

    def _check_inputs(self) -> None:
        if self._hash_inputs() != self._input_hashes:
            raise ScaError(f"the inputs of {self.job.output_paths[0]} changed while it was made; run the call again.")

    @contextmanager
    def _record_time(self) -> Iterator[None]:
        start_time = time.process_time()
        yield
        seconds = self.job.startup_seconds + time.process_time() - start_time
        timings.record_seconds(self.store, get_rule_workload(self.project.config, self.rule), seconds)

    def _write_stamp(self, backends: Mapping[str, str]) -> None:
        self._check_inputs()
        stamps.write_stamp(self.job.output_paths, self.key, self.job.input_paths, backends)

    @contextmanager
    def write_outputs(self) -> Iterator[None]:
        """Stamp the outputs that the block writes. These are cheap to make, so the store does not keep them."""
        with self._record_time(), track_backends() as backends, attach_filename(self.job.output_paths[0]):
            yield
        self._write_stamp(backends)

    def _write_entry(self, key: Key, input_hash: str, write_files: Callable[[Path], None]) -> None:
        with (
            self._record_time(),
            track_backends() as backends,
            self.store.write_entry(self.rule, key, input_hash, backends=backends) as directory,
        ):
            write_files(directory)
            self._check_inputs()

    def build_entry(self, key: Key, input_hash: str, write_entry: Callable[[Path], None]) -> None:
        """Copy the outputs from the store. If it lacks them, `write_entry` first writes them to a directory."""
        if self.is_forced:
            invalidate_once(self.store, self.job.plan, self.rule, key)
        if not self.store.get_hashes(self.rule, key, input_hash):
            with acquire_lock(self.store.create_lock(key), True, str(self.job.output_paths[0])):
                if not self.store.get_hashes(self.rule, key, input_hash):  # another job may have made it meanwhile
                    self._write_entry(key, input_hash, write_entry)
        self.copy_entry(self.rule, key, self.store.get_hashes(self.rule, key, input_hash))

    def copy_entry(self, kind: str, key: Key, hashes: Mapping[str, str] | None, names: Sequence[str] = ()) -> None:
        """Copy an entry's files, with these `hashes`, to the outputs. Without `names`, a stem names its output."""
        directory = self.store.root / kind / str(key)
        changed_error = ScaError(f"{directory} changed while it was being copied; run the call again.")
        if not hashes:
            raise changed_error
        names_by_stem = {Path(name).stem: name for name in hashes}
        names = names or [names_by_stem[output_name] for output_name in self.job.outputs]
        for name, output_path in zip(names, self.job.output_paths, strict=True):
            with write_atomically(output_path) as partial_path:
                shutil.copyfile(directory / name, partial_path)
            if hash_file(output_path) != hashes[name]:
                raise changed_error
        self._write_stamp(self.store.get_backends(kind, key))
