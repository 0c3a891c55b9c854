"""Fingerprints of code. One covers a module and all that it imports, lazily or not, with their parent packages.

A module counts whole, less the components that no counted code refers to, and the imports that only those use.
The two exceptions are `BY_NAME` and `UNKEYED`. tests/test_keys_traced.py checks them against what really runs.
"""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

import sca
from sca.cache import sources
from sca.cache.outline import WILDCARD, Definition, get_outline, hash_json
from sca.tasks.protocol import get_task, list_task_names

# Most of these modules' code turns a config into values, which keys hold anyway. So a definition in them counts only
# if counted code refers to it by name. A class brings its fields, defaults and validators.
BY_NAME = re.compile(r"sca|sca\.(cache|settings|tasks\.protocol|tasks\.\w+\.(settings|task))(\..+)?")
UNKEYED = {
    # These word errors and compute hashes.
    "sca.settings.errors",
    "sca.cache.backends",
    "sca.cache.code",
    # These select a backend and describe the machine. The manifest records the selected backend's fingerprint.
    "sca.tasks.colour.model.backends.dispatch",
    "sca.tasks.colour.training.gpu_dispatch",
    "sca.tasks.colour.training.provenance",
}
TASK_PROTOCOL = "sca.tasks.protocol"


@cache
def _get_package_outline(module: str) -> list[Definition] | None:
    """Return the outline of a module of sca, or None if there is no such module or it is in no key."""
    path = sources.get_module_path(module)
    if module.partition(".")[0] != "sca" or module in UNKEYED or not path.exists():
        return None
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    return get_outline(sources.read_text(path), package, by_name=bool(BY_NAME.fullmatch(module)))


@cache
def list_modules(pattern: str) -> list[str]:
    """Return the modules whose files match the glob `pattern`, which is relative to the package's directory."""
    paths = sorted((sources.SOURCE_ROOT / "sca").glob(pattern))
    modules = (".".join(path.relative_to(sources.SOURCE_ROOT).with_suffix("").parts) for path in paths)
    return [module.removesuffix(".__init__") for module in modules]


def _list_task_settings_modules(task_name: str | None) -> list[str]:
    """Return the modules that define the settings of the task `task_name`, or with None, of every task."""
    packages = get_task(task_name).component_packages if task_name in list_task_names() else [task_name or "*"]
    return [module for package in packages for module in list_modules(f"tasks/{package}/settings/*.py")]


class Closure:
    """The definitions that some code depends on. Add that code with `add_import`, and then call `resolve`.

    A task is reached by its name and not by an import, so its members count if counted code reads an attribute of the
    same name, unless they are `unused_members`. With `task_name=None`, that applies to every task.
    """

    def __init__(self, task_name: str | None = None, unused_members: Iterable[str] = ()) -> None:
        self.task_modules = list_modules(f"tasks/{task_name or '*'}/task.py")
        self.settings_modules = _list_task_settings_modules(task_name)
        self.unused_members = set(unused_members)
        self.outlines: dict[str, list[Definition]] = {}
        self.uncounted: dict[str, dict[int, Definition]] = {}  # by module, and then by index in its outline
        self.names: dict[str, set[str]] = {}  # by module: those of its top-level names that counted code refers to
        self.attributes: set[str] = set()  # that counted code reads, of any object
        self.strings: set[str] = set()
        self.module_objects: set[str] = set()  # the modules whose top-level names can be read as attributes

    def find_outline(self, module: str) -> list[Definition] | None:
        """Return the outline of `module`, or None if it is in no key."""
        return _get_package_outline(module)

    def add_module(self, module: str) -> None:
        """Count the statements that run when `module` is imported, and its methods that counted code refers to."""
        if not module or module in self.names:
            return
        self.names[module] = set()
        self.add_module(module.rpartition(".")[0])
        if outline := self.find_outline(module):
            self.outlines[module] = outline
            self.uncounted[module] = dict(enumerate(outline))
        if module == TASK_PROTOCOL:
            for task_module in self.task_modules:
                self.add_import(task_module)
            for settings_module in self.settings_modules:  # general code holds instances of their classes
                self.add_module(settings_module)

    def add_modules(self, pattern: str) -> None:
        """Call `add_module` for each of `list_modules(pattern)`."""
        for module in list_modules(pattern):
            self.add_module(module)

    def add_import(self, module: str, name: str = "") -> None:
        """Count `from module import name`, or `import module` if `name` is empty."""
        self.add_module(module)
        if not name:
            self.module_objects.add(module)
        elif module == "sca" and name in sca.HOMES:
            home = sca.HOMES[name]
            self.add_import(home, "" if home == f"sca.{name}" else name)
        elif module:
            self.names[module].add(name)
            if self.find_outline(f"{module}.{name}") is not None:
                self.add_import(f"{module}.{name}")

    def is_counted(self, module: str, definition: Definition) -> bool:
        """Return whether the code counted so far depends on `definition`, which is in `module`."""
        name = definition.name
        if not name or name in self.names[module] or WILDCARD in self.names[module]:
            return True
        if definition.is_method:
            return name in self.attributes or name in self.strings
        if module in self.task_modules and name in self.unused_members:
            return False
        return name in self.attributes and module in self.module_objects

    def resolve(self) -> dict[str, list[Definition]]:
        """Return the counted definitions of each module that has any, in source order."""
        has_grown = True
        while has_grown:
            has_grown = False
            for module, uncounted in list(self.uncounted.items()):
                for index, definition in list(uncounted.items()):
                    if self.is_counted(module, definition):
                        del uncounted[index]
                        self._add_references(module, definition)
                        has_grown = True
        return {
            module: [definition for index, definition in enumerate(outline) if index not in self.uncounted[module]]
            for module, outline in self.outlines.items()
            if len(self.uncounted[module]) < len(outline)
        }

    def _add_references(self, module: str, definition: Definition) -> None:
        self.names[module] |= definition.names
        self.attributes |= definition.attributes
        self.strings |= definition.strings
        for imported_module, name in definition.imports:
            self.add_import(imported_module, name)

    def compute_fingerprint(self) -> str:
        """Return the hash of the counted definitions."""
        counted = self.resolve()
        return hash_json({module: [definition.digest for definition in counted[module]] for module in counted})


def find_module_task(module: str) -> str | None:
    """Return the name of the task whose subpackage holds `module`, or None."""
    match = re.match(r"sca\.tasks\.(\w+)\.", module)
    return match[1] if match else None


@cache
def compute_stage_fingerprint(module: str, task_name: str | None, unused_members: tuple[str, ...] = ()) -> str:
    """Return the hash of `module`, of all that it imports, and of the members of the task that those refer to."""
    closure = Closure(task_name, unused_members)
    closure.add_import(module, WILDCARD)
    return closure.compute_fingerprint()


@cache
def compute_settings_fingerprint(task_name: str) -> str:
    """Return the hash of every definition in the settings, for a template, whose references cannot be analysed."""
    closure = Closure(task_name)
    for module in (*list_modules("settings/*.py"), *_list_task_settings_modules(task_name)):
        closure.add_import(module, WILDCARD)
    return closure.compute_fingerprint()


def compute_fingerprint(code: str | Path) -> str:
    """Return the hash of a module with all that it imports, or given a path, of that one file."""
    if isinstance(code, str):
        return compute_stage_fingerprint(code, find_module_task(code))
    text = sources.read_text(code)
    return hash_json([definition.digest for definition in get_outline(text)] if code.suffix == ".py" else text)


def are_fingerprints_current(fingerprints: Mapping[str, str]) -> bool:
    """Return whether each module named in `fingerprints` still has that fingerprint."""
    return all(compute_fingerprint(module) == fingerprint for module, fingerprint in fingerprints.items())
