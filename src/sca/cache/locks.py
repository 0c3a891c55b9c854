"""Locks between one user's processes on this machine, and between machines that share a directory."""

import fcntl
import getpass
import logging
import tempfile
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

log = logging.getLogger("sca")
LEASE_SECONDS = 60.0  # without flock, the lock of a job that has died expires after this
LOCK_WARNING_TIMEOUT_SECONDS = 2 * LEASE_SECONDS  # before a job logs that it is waiting


def get_machine_file_path(name: str) -> Path:
    """Return the path of the temporary file `name`, which this user's processes on this machine share."""
    return Path(tempfile.gettempdir()) / f"sca-{getpass.getuser()}-{name}"


def create_machine_lock(name: str) -> FileLock:
    """Return the lock `name` of this user and machine. It is released when its process exits."""
    return FileLock(get_machine_file_path(f"{name}.lock"))


@cache
def has_flock(directory: Path) -> bool:
    """Return whether the file system of `directory` supports flock. Some Lustre and NFS mounts do not."""
    with tempfile.TemporaryFile(dir=directory) as test_file:
        try:
            fcntl.flock(test_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True


def create_shared_lock(path: Path, **options: Any) -> BaseFileLock:
    """Return a lock at `path` that is released when its holder dies, on any machine.

    Without flock, it is a lease that its holder keeps renewing, since a plain lock file would never expire.
    """
    if has_flock(path.parent.absolute()):
        return FileLock(path, **options)
    return SoftFileLease(path.with_name(f"{path.name}.lease"), lease_duration=LEASE_SECONDS, **options)


def get_liveness_timeout(lock: BaseFileLock) -> float:
    """Return the seconds to wait for `lock` before concluding that its holder is alive."""
    return 1.5 * LEASE_SECONDS if isinstance(lock, SoftFileLease) else 0


def acquire_lock(lock: BaseFileLock, wait: bool, description: str) -> AbstractContextManager[Any]:
    """Acquire `lock`, and log a warning about `description` if that takes long. With `wait=False`, raise `Timeout`."""
    try:
        return lock.acquire(timeout=LOCK_WARNING_TIMEOUT_SECONDS if wait else 0)
    except Timeout:
        if not wait:
            raise
    log.warning("Waiting for another job, which is making %s and holds %s.", description, lock.lock_file)
    return lock.acquire()
