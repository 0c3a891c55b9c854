"""Locks on a file system without flock."""

import errno
import fcntl
import socket
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest
from filelock import Timeout

from sca.cache import locks
from sca.cache.store import Store

REMOTE_HOLDER_PROGRAM = """
import pathlib, socket, sys
socket.gethostname = lambda: "another-node"
from sca.cache import locks, store
locks.LEASE_SECONDS = 1.0
locks.has_flock = lambda directory: False
lock = store.Store(pathlib.Path("store")).create_lock("run")
lock.acquire()
print(flush=True)
sys.stdin.read()
"""


def test_the_lock_of_a_job_that_was_killed_on_another_node_is_taken_over(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented")))
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.0)
    lock = Store(Path("store")).create_lock("run")
    with subprocess.Popen(
        [sys.executable, "-c", REMOTE_HOLDER_PROGRAM], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as job:
        job.stdout.readline()
        lease_text = Path(lock.lock_file).read_text()
        assert "another-node" in lease_text and socket.gethostname() not in lease_text
        with pytest.raises(Timeout):
            lock.acquire(blocking=False)
        job.kill()
    with lock.acquire(timeout=60):
        assert socket.gethostname() in Path(lock.lock_file).read_text()


def test_a_long_wait_logs_a_warning_that_names_the_run(monkeypatch):
    monkeypatch.setattr(locks, "LOCK_WARNING_TIMEOUT_SECONDS", 0.01)
    has_warned = threading.Event()
    monkeypatch.setattr(locks, "log", Mock(warning=Mock(side_effect=lambda *arguments: has_warned.set())))
    store = Store(Path("store"))
    waiter = threading.Thread(
        target=lambda: locks.acquire_lock(store.create_lock("run"), True, "hinge/700").__enter__().release()
    )
    with store.create_lock("run"):
        waiter.start()
        assert has_warned.wait(60) and "hinge/700" in locks.log.warning.call_args.args
    waiter.join()
