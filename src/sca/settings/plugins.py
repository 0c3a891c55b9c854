"""Running a user's Python files for what they declare."""

import hashlib
import linecache
import sys
import traceback
from dataclasses import dataclass, field
from importlib import invalidate_caches
from pathlib import Path
from types import ModuleType

from sca.settings.components import DECLARED, Component
from sca.settings.errors import ScaError, describe_failure
from sca.settings.file_access import is_installation, watch_reads


@dataclass(frozen=True)
class Plugin:
    """What running one file loaded and declared. A module is local unless it belongs to a library or to sca."""

    search_path: list[Path]  # the directories in which it finds local modules, in order
    sources: dict[Path, str] = field(default_factory=dict)  # of the file and its local modules, as they ran
    module_paths: dict[str, Path] = field(default_factory=dict)  # of those modules, by name
    read_hashes: dict[Path, str] = field(default_factory=dict)  # of the other files that it read, in order
    components: list[Component] = field(default_factory=list)


PLUGINS: dict[Path, Plugin] = {}
_added_entries: set[str] = set()  # of sys.path, by the plugins so far


def read_source(path: Path) -> str:
    """Return the text of a user's Python file."""
    return path.read_text(encoding="utf-8-sig")


def _find_local_modules(names: set[str], search_path: list[Path]) -> dict[str, Path]:
    """Return the file of each loaded module in `names` that was found on `search_path`."""
    module_paths = {}
    for name in sorted(names):
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py"):
            depth = name.count(".") + file.endswith("__init__.py")
            directories = Path(file).absolute().parents
            if depth < len(directories) and directories[depth].resolve() in search_path:
                module_paths[name] = Path(file).resolve()
    return module_paths


def _unload_local_modules() -> None:
    """Unload earlier plugins' local modules, so that the next plugin imports its own `utils` and not another's."""
    for name in (name for plugin in PLUGINS.values() for name in plugin.module_paths):
        sys.modules.pop(name, None)
        sys.modules.pop(name.partition(".")[0], None)  # a namespace package has no file of its own
    invalidate_caches()


def _list_declared() -> list[Component]:
    return [component for components in DECLARED.values() for component in components.values()]


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _run_file(path: Path, module: ModuleType) -> str:
    """Execute the file at `path` in `module`, and return its text."""
    file = module.__file__ = str(path.resolve())
    try:
        text = read_source(path)
        linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
        exec(compile(text, file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        raise ScaError(f"plugins: {path} did not load{describe_failure(error, frames)}") from None
    return text


def load_plugin(path: Path) -> None:
    """Run the file at `path` as a module, and record it in `PLUGINS`. It may import the files beside it."""
    file = path.resolve()
    module = sys.modules[f"sca_plugin_{file.stem}"] = ModuleType(f"sca_plugin_{file.stem}")
    _unload_local_modules()
    earlier_modules = set(sys.modules)
    earlier_components = _list_declared()
    earlier_entries = [entry for entry in sys.path if entry in _added_entries]
    base_entries = [entry for entry in sys.path if entry not in _added_entries]
    # After the libraries, which no file of the user's may hide, and before a job's scripts, such as our data.py.
    index = max(index for index, entry in enumerate(base_entries) if is_installation(Path(entry).resolve())) + 1
    sys.path[:] = [*base_entries[:index], str(file.parent), *base_entries[index:]]
    read_paths: list[Path] = []
    try:
        with watch_reads(read_paths.append, [file]):
            text = _run_file(path, module)
    finally:
        directories = dict.fromkeys(Path(entry).resolve() for entry in sys.path)
        _added_entries.update(set(sys.path) - set(base_entries))
        sys.path += [entry for entry in earlier_entries if entry not in sys.path]  # for their deferred imports
    search_path = [directory for directory in directories if directory == file.parent or not is_installation(directory)]
    module_paths = _find_local_modules(set(sys.modules) - earlier_modules, search_path)
    sources = {file: text} | {module_path: read_source(module_path) for module_path in module_paths.values()}
    components = [new for new in _list_declared() if not any(new is earlier for earlier in earlier_components)]
    data_paths = [read_path for read_path in read_paths if read_path not in sources]
    read_hashes = {data_path: _hash_file(data_path) for data_path in data_paths}
    PLUGINS[file] = Plugin(search_path, sources, module_paths, read_hashes, components)
