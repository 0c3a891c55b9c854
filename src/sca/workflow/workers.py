"""Worker processes that run one local job at a time, and keep their imports and caches for the next.

Snakemake starts a process for each job, and importing torch or seaborn takes longer than most jobs do.
Snakemake still decides what runs and when: a job's own process waits for the worker, and ends it by ending.
"""

import itertools
import os
import select
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any, NoReturn

from sca.workflow.errors import INTERRUPTED_STATUS

DIRECTORY_VARIABLE = "SCA_WORKERS"  # a private directory with a socket and a lock for each worker
IDLE_TIMEOUT_SECONDS = 15
LIFETIME_PIPE_NAME = "call"  # only the call holds this pipe open for writing, so it closes however the call ends


@contextmanager
def enable_workers() -> Iterator[None]:
    """Let the jobs that start within this context use workers, and end the workers afterwards."""
    with tempfile.TemporaryDirectory(prefix="sca-") as directory:
        pipe_path = Path(directory, LIFETIME_PIPE_NAME)
        os.mkfifo(pipe_path)
        with pipe_path.open("r+b", buffering=0):
            os.environ[DIRECTORY_VARIABLE] = directory
            yield


def _try_lock(address: Path) -> int | None:
    """Return a file descriptor that reserves the worker at `address` until it is closed, or None if it is reserved."""
    descriptor = os.open(f"{address}.lock", os.O_CREAT | os.O_RDWR)
    try:
        os.lockf(descriptor, os.F_TLOCK, 0)  # unlike flock, a forked child does not inherit this lock
    except OSError:
        os.close(descriptor)
        return None
    return descriptor


def _exit_with_call(pipe_path: Path) -> NoReturn:
    with suppress(OSError):
        descriptor = os.open(pipe_path, os.O_RDONLY | os.O_NONBLOCK)
        os.set_blocking(descriptor, True)
        os.read(descriptor, 1)  # returns once the pipe has no writer
    os._exit(0)


def _exit_with_client(connection: Connection, is_finished: threading.Event) -> None:
    connection.poll(None)  # a client sends nothing after its request, so this returns when it disconnects
    if not is_finished.is_set():
        os._exit(1)


def _serve_request(connection: Connection) -> None:
    function = connection.recv()
    is_finished = threading.Event()
    watcher = threading.Thread(target=_exit_with_client, args=(connection, is_finished), daemon=True)
    watcher.start()
    result = function()
    is_finished.set()
    connection.send(result)
    watcher.join()


def _serve(server: socket.socket, address: Path) -> None:
    threading.Thread(target=_exit_with_call, args=(address.with_name(LIFETIME_PIPE_NAME),), daemon=True).start()
    while True:
        if select.select([server], [], [], IDLE_TIMEOUT_SECONDS)[0]:
            with Connection(server.accept()[0].detach()) as connection:
                _serve_request(connection)
        elif _try_lock(address) is not None:  # so that no client is about to connect
            address.unlink()
            return


def _start_worker(address: Path) -> None:
    address.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(address))
        server.listen()
        if os.fork():
            return
        try:
            _serve(server, address)
        finally:
            os._exit(INTERRUPTED_STATUS)  # never return into the job's script


def _connect(address: Path) -> Connection:
    with suppress(FileNotFoundError, ConnectionRefusedError):
        return Client(str(address))
    _start_worker(address)
    return Client(str(address))


def call_in_worker[Result](function: Callable[[], Result], pool: str) -> Result:
    """Call the picklable `function` in an idle or new worker of `pool`, or in this process if the call has no workers.

    Raise `EOFError` if the worker dies.
    """
    directory = os.getenv(DIRECTORY_VARIABLE)
    if not directory:
        return function()
    addresses = (Path(directory, f"{pool}-{index}") for index in itertools.count())
    with ExitStack() as resources:
        for address in addresses:
            if (descriptor := _try_lock(address)) is not None:
                resources.callback(os.close, descriptor)
                break
        try:
            connection = resources.enter_context(_connect(address))
        except OSError:  # as for a TMPDIR that is too long for a socket's address
            return function()
        connection.send(function)
        result: Any = connection.recv()
        return result
