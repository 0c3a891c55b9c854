"""The package's own files, read once in a process, so that the code a key hashes is the code that runs."""

import linecache
import sys
from collections.abc import Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from sca.settings.parse_cache import load_cached

SOURCE_ROOT = Path(__file__).parents[2]


@cache
def read_text(path: Path) -> str:
    """Return the text that `path` had when this process first read it."""
    return path.read_text(encoding="utf-8")


@cache
def get_module_path(module: str) -> Path:
    """Return the path that a module of sca has, if it exists."""
    stem = SOURCE_ROOT / module.replace(".", "/")
    return stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")


def _set_filename(code: CodeType, filename: str) -> CodeType:
    constants = [_set_filename(value, filename) if isinstance(value, CodeType) else value for value in code.co_consts]
    return code.replace(co_filename=filename, co_consts=tuple(constants))


class _PinnedLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        source = read_text(Path(self.path))
        # Tracebacks and Triton read the source from here. With no modification time, it is never read again.
        linecache.cache[self.path] = (len(source), None, source.splitlines(keepends=True), self.path)
        # Python's own bytecode cache is validated by size and modification time, which can miss an edit.
        code = load_cached(f"bytecode {source}", lambda: compile(source, self.path, "exec", dont_inherit=True))
        return _set_filename(code, self.path)


class _PinnedFinder(PathFinder):
    @classmethod
    def find_spec(
        cls, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = super().find_spec(fullname, path, target) if fullname.startswith("sca.") else None
        if spec and spec.origin:
            spec.loader = _PinnedLoader(fullname, spec.origin)
        return spec


def pin_sources() -> None:
    """From now on, import the package through `read_text`, so that a later edit reaches neither a key nor the code."""
    if _PinnedFinder not in sys.meta_path:
        sys.meta_path.insert(0, _PinnedFinder)
