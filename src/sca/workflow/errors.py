"""The message for an error, and how a job passes it to the console: as the last lines of its log."""

import errno
import os
import signal
import traceback
from contextlib import suppress
from pathlib import Path

lazy from sca.settings.errors import ScaError

INTERRUPTED_MESSAGE = "Interrupted. Run the same command to resume; training continues from its last saved state."
INTERRUPTED_STATUS = 130  # a shell's exit status for SIGINT
_MESSAGE_PREFIX = "\nError: "
_WRITE_REMEDIES = {
    errno.ENOSPC: "Free disk space (see `sca store`)",
    errno.EDQUOT: "Free disk space (see `sca store`)",
    errno.EFBIG: "Raise the file size limit (`ulimit -f`)",
    errno.EROFS: "Make its file system writable",
}


class InterruptMonitor:
    """Detects Ctrl-C without a signal handler, which would replace the one that Snakemake's event loops rely on."""

    def __init__(self) -> None:
        self.signal_numbers = b""
        self.read_descriptor, write_descriptor = os.pipe()
        os.set_blocking(self.read_descriptor, False)
        os.set_blocking(write_descriptor, False)
        with suppress(ValueError):  # outside the main thread
            signal.set_wakeup_fd(write_descriptor)

    def is_interrupted(self) -> bool:
        """Return whether this process has received SIGINT."""
        with suppress(BlockingIOError):
            self.signal_numbers += os.read(self.read_descriptor, 64)
        return signal.SIGINT in self.signal_numbers


def describe_error(error: BaseException) -> str:
    """Return the cause of `error`, with its path if it has one."""
    if isinstance(error, ScaError | ChildProcessError):
        return str(error)
    if isinstance(error, SystemExit):
        return f"sys.exit({error.code!r}) was called before the job had written its outputs."
    if not (isinstance(error, OSError) and error.errno):
        return f"{type(error).__name__}: {error}"
    path = error.filename2 or error.filename  # a copy or a rename has its destination second
    cause = os.strerror(error.errno)
    if remedy := _WRITE_REMEDIES.get(error.errno):
        return f"could not write {path or 'a file'}: {cause}. {remedy}, then run the same command. The store is intact."
    paths = " -> ".join(str(name) for name in (error.filename, error.filename2) if name)
    return f"{paths}: {cause}." if paths else str(error)


def log_error(log_path: Path, error: BaseException) -> None:
    """Append the traceback and then the message to a job's log."""
    with log_path.open("a", encoding="utf-8") as file:
        traceback.print_exception(error, file=file)
        file.write(f"{_MESSAGE_PREFIX}{describe_error(error)}\n")


def read_error_message(log_path: Path) -> str | None:
    """Return the message that `log_error` wrote, or None if the job died without one."""
    try:
        text = log_path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return None
    _, prefix, message = text.rpartition(_MESSAGE_PREFIX)
    return message.strip() if prefix else None
