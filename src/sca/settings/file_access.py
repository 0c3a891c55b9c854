"""Watching which of the user's files are opened for reading. An audit hook sees all that Python itself opens."""

import inspect
import os
import sys
import sysconfig
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
SYSTEM_DIRECTORIES = ("/dev", "/etc", "/lib", "/lib64", "/proc", "/sys", "/usr", "/var/cache", "/Library", "/System")
HOME_DIRECTORIES = (".cache", ".config", ".fonts", ".local", ".matplotlib", ".nv", ".triton", "Library")
CACHE_VARIABLES = ["XDG_CACHE_HOME", "XDG_CONFIG_HOME", "MPLCONFIGDIR", "NUMBA_CACHE_DIR", "HF_HOME", "HF_HUB_CACHE"]
CACHE_VARIABLES += ["TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_HOME"]
WATCHED_EVENTS = frozenset({"open", "os.rename", "sqlite3.connect", "tempfile.mkdtemp"})
# These open their first argument in native code, which raises no audit event. By function name, their packages.
NATIVE_READERS = {
    "load_file": "safetensors",
    "read_checkpoint_file": "sca",
    "read_parquet": "pandas",
    "read_table": "pyarrow",
}
MONITORING_TOOL_ID = 4  # one of the two that `sys.monitoring` reserves for no kind of tool


def is_installation(directory: Path) -> bool:
    """Return whether `directory`, a resolved entry of `sys.path`, holds installed libraries, which are in no key."""
    is_standard_library = directory.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    return is_standard_library or directory == PACKAGE_DIRECTORY.parent or any(directory.glob("*.dist-info"))


def _list_system_directories() -> set[Path]:
    """Return the directories of libraries, of their caches, and of the operating system."""
    directories = [sys.prefix, sys.base_prefix, ".snakemake", *SYSTEM_DIRECTORIES]
    directories += [os.path.expanduser(f"~/{name}") for name in HOME_DIRECTORIES]  # noqa: PTH111
    directories += filter(None, map(os.getenv, CACHE_VARIABLES))
    directories += map(str, Path(tempfile.gettempdir()).glob("torchinductor_*"))
    directories += [entry for entry in sys.path if is_installation(Path(entry).resolve())]
    return {Path(directory).resolve() for directory in directories}


def _get_package_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]  # a Snakefile's `__name__` is None


class _ReadWatcher:
    def __init__(self, on_read: Callable[[Path], None], user_directories: set[Path]) -> None:
        self.on_read = on_read
        self.user_directories = user_directories
        self.system_directories = _list_system_directories() - user_directories
        self.created_paths: set[Path] = set()
        self.start_time_ns = time.time_ns()
        self.other_threads = set(threading.enumerate()) - {threading.current_thread()}

    def is_user_file(self, path: Path) -> bool:
        """Decide by the nearest known ancestor, since a project can be under /usr and can hold an environment."""
        if path.is_relative_to(PACKAGE_DIRECTORY) or path == (PACKAGE_DIRECTORY / "project/config.yaml").resolve():
            return False
        for directory in path.parents:
            if directory in self.user_directories:
                return True
            if directory in self.system_directories:
                return False
        return True

    def is_library_read(self) -> bool:
        """Return whether the current `open` is for a lock, a traceback's source lines or a library's import."""
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            package = _get_package_name(frame)
            filename = frame.f_code.co_filename
            if not filename.startswith("<") and self.is_user_file(Path(filename).resolve()):
                return False
            is_import = frame.f_code.co_name == "<module>" and package != "__main__"
            if is_import or package in ("filelock", "linecache"):
                return True
        return False

    def handle_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        file = arguments[1] if event == "os.rename" else arguments[0]
        if not isinstance(file, str | bytes | os.PathLike) or threading.current_thread() in self.other_threads:
            return
        path = Path(os.fsdecode(file)).resolve()
        flags = arguments[2] if event == "open" else os.O_RDONLY
        if event in ("os.rename", "tempfile.mkdtemp") or flags & (os.O_TRUNC | os.O_EXCL):
            self.created_paths.add(path)
        if flags & os.O_WRONLY or not self.created_paths.isdisjoint((path, *path.parents)):
            return
        if path.suffix == ".pyc":
            with suppress(ValueError):  # it is not in a __pycache__
                path = Path(source_from_cache(path))
        if not (self.is_user_file(path) and path.is_file()):
            return
        is_new = self.start_time_ns <= path.stat().st_mtime_ns <= time.time_ns()  # written by native code
        if not is_new and not self.is_library_read():
            self.on_read(path)


_watchers: list[_ReadWatcher] = []


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if _watchers and event in WATCHED_EVENTS:  # in this order, since globals are None while Python exits
        _watchers[-1].handle_event(event, arguments)


def _handle_function_start(code: CodeType, _offset: int) -> object:
    if code.co_name not in NATIVE_READERS:
        return sys.monitoring.DISABLE  # so any other function costs one call of this in all
    frame = sys._getframe(1)
    if _get_package_name(frame) == NATIVE_READERS[code.co_name] and code.co_argcount:
        _handle_audit_event("open", (frame.f_locals[code.co_varnames[0]], "r", os.O_RDONLY))
    return None


@cache
def _install_hooks() -> None:
    sys.addaudithook(_handle_audit_event)  # it cannot be removed
    if sys.monitoring.get_tool(MONITORING_TOOL_ID) is None:
        sys.monitoring.use_tool_id(MONITORING_TOOL_ID, "sca")
        sys.monitoring.register_callback(MONITORING_TOOL_ID, sys.monitoring.events.PY_START, _handle_function_start)


def _update_monitoring() -> None:
    if sys.monitoring.get_tool(MONITORING_TOOL_ID) == "sca":
        events = sys.monitoring.events
        sys.monitoring.set_events(MONITORING_TOOL_ID, events.PY_START if _watchers else events.NO_EVENTS)


@contextmanager
def watch_reads(on_read: Callable[[Path], None], plugin_paths: list[Path]) -> Iterator[None]:
    """Call `on_read` with the resolved path of each existing file that is opened for reading within the block.

    Files that the block created are skipped, and so are those of sca, of installed libraries and of the system.
    """
    _install_hooks()
    _watchers.append(_ReadWatcher(on_read, {Path.cwd(), *(path.resolve().parent for path in plugin_paths)}))
    _update_monitoring()
    try:
        yield
    finally:
        _watchers.pop()
        _update_monitoring()
