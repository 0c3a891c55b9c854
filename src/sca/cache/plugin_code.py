"""The fingerprint of a component: its code, by the rule in `sca.cache.code`, and the files that it reads.

A plugin's code also has every local module that the plugin loaded or can import. Installed libraries are in no key.
"""

import ast
import inspect
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sca.cache import sources
from sca.cache.code import TASK_PROTOCOL, Closure, compute_fingerprint, find_module_task, hash_json
from sca.cache.outline import Definition, get_outline, list_imports
from sca.cache.store import hash_file
from sca.settings.components import Component
from sca.settings.errors import ScaError
from sca.settings.file_access import watch_reads
from sca.settings.files import path_exists
from sca.settings.plugins import PLUGINS, Plugin, read_source

PLUGIN_MODULE = "<plugin>"  # stands for the plugin's own file, whose name and location are in no key


def _find_local_module(module: str, search_path: list[Path]) -> Path | None:
    for directory in search_path:
        stem = directory.joinpath(*module.split("."))
        for path in (stem / "__init__.py", stem.with_suffix(".py")):
            if path_exists(path):
                return path.resolve()
    return None


def _find_plugin(component: Component) -> tuple[Path, Plugin]:
    """Return the file whose loading declared `component`, and what it loaded."""
    for path, plugin in PLUGINS.items():
        if any(declared.function is component.function for declared in plugin.components):
            return path, plugin
    path = _get_definition_path(component)  # a Snakefile imported it, for example
    return path, Plugin(search_path=[path.parent])


def _get_definition_path(component: Component) -> Path:
    return Path(inspect.getfile(inspect.unwrap(component.function)))


class _PluginClosure(Closure):
    """The closure of one component of a plugin."""

    def __init__(self, component: Component, task_name: str | None) -> None:
        super().__init__(task_name)
        path, self.plugin = _find_plugin(component)
        self.local_paths = {PLUGIN_MODULE: path, **self.plugin.module_paths}
        for module in self.plugin.module_paths:
            self.add_import(module)
        self.add_import(PLUGIN_MODULE, component.attribute)

    def _find_path(self, module: str) -> Path | None:
        if module.partition(".")[0] == "sca":
            return None
        if module not in self.local_paths and (path := _find_local_module(module, self.plugin.search_path)):
            self.local_paths[module] = path
        return self.local_paths.get(module)

    def find_outline(self, module: str) -> list[Definition] | None:
        path = self._find_path(module)
        if not path:
            return super().find_outline(module)
        text = self.plugin.sources.get(path) or read_source(path)
        package = module if path.name == "__init__.py" else module.rpartition(".")[0]
        try:
            self._check_deferred_imports(ast.parse(text), package, path)
        except SyntaxError as error:
            raise ScaError(f"plugins: {path} has a syntax error at line {error.lineno}: {error.msg}.") from None
        return get_outline(text, package)

    def is_counted(self, module: str, definition: Definition) -> bool:
        if module != PLUGIN_MODULE:
            return module in self.local_paths or super().is_counted(module, definition)
        # A local module can change any result as it is imported, so its import counts even if nothing names it.
        is_import_statement = not definition.names
        if is_import_statement and any(self._find_path(imported_module) for imported_module, _ in definition.imports):
            return True
        return super().is_counted(module, definition)

    def _check_deferred_imports(self, tree: ast.Module, package: str, path: Path) -> None:
        """Refuse an ambiguous deferred import. It runs after all plugins have loaded, when a name has one module."""
        for node in ast.walk(tree):
            if not (isinstance(node, ast.FunctionDef) or getattr(node, "is_lazy", False)):
                continue
            for module, name in list_imports(node, package):
                for candidate in (module, f"{module}.{name}") if name else (module,):
                    self._check_unambiguous(candidate, path)

    def _check_unambiguous(self, module: str, importer_path: Path) -> None:
        own_path = _find_local_module(module, self.plugin.search_path)
        other_paths = {_find_local_module(module, plugin.search_path) for plugin in PLUGINS.values()}
        if own_path and other_paths - {own_path, None}:
            raise ScaError(
                f"plugins: {importer_path} imports {module!r} lazily or inside a function, and another plugin has a "
                "different module of that name. Use a plain import at the top of the file, or rename one of the two."
            )


def create_component_closure(component: Component, task_name: str | None = None) -> Closure:
    """Return the closure of `component`'s code, with the members of the task `task_name` that it refers to."""
    if component.built_in:
        closure = Closure(task_name or find_module_task(component.module))
        closure.add_import(component.module, component.attribute)
    else:
        closure = _PluginClosure(component, task_name)
    # Its arguments hold the task and settings, whose members it can use without importing their modules.
    closure.add_module(TASK_PROTOCOL)
    closure.add_modules("settings/*.py")
    return closure


def _list_declared_reads(component: Component) -> list[Path]:
    return [_get_definition_path(component).parent / name for name in component.reads]


def _hash_declared_read(component: Component, path: Path) -> str:
    try:
        return hash_file(path)
    except OSError as error:
        raise ScaError(f"the {component.kind} {component.name!r} reads {path}: {error.strerror}.") from None


_FINGERPRINTS: dict[tuple[object, ...], str] = {}  # of components' code


def fingerprint_component(component: Component, task_name: str | None = None) -> str:
    """Return the hash of `component`'s code, of the files that it `reads`, and of those its plugin read on loading."""
    cache_key = (component.module, component.attribute, task_name, None if component.built_in else component.function)
    if cache_key not in _FINGERPRINTS:
        _FINGERPRINTS[cache_key] = create_component_closure(component, task_name).compute_fingerprint()
    if component.built_in:
        directory = sources.get_module_path(component.module).parent
        file_hashes = [compute_fingerprint(directory / name) for name in component.reads]
    else:
        file_hashes = [_hash_declared_read(component, path) for path in _list_declared_reads(component)]
        file_hashes += _find_plugin(component)[1].read_hashes.values()
    return hash_json([component.name, component.attribute, _FINGERPRINTS[cache_key], file_hashes])


def _list_keyed_files(component: Component) -> set[Path]:
    closure = _PluginClosure(component, None)
    closure.resolve()
    return {*closure.local_paths.values(), *closure.plugin.read_hashes, *_list_declared_reads(component)}


def list_plugin_files() -> list[Path]:
    """Return the loaded plugins, their local modules, and the files that they read."""
    paths = {path for plugin in PLUGINS.values() for path in (*plugin.sources, *plugin.read_hashes)}
    paths.update(*(_list_keyed_files(component) for plugin in PLUGINS.values() for component in plugin.components))
    return sorted({Path(os.path.normpath(path)) for path in paths})


@contextmanager
def restrict_reads(components: Iterable[Component], input_paths: Iterable[Path]) -> Iterator[None]:
    """Refuse to read a user's file that is neither in `input_paths` nor in the fingerprint of one of `components`."""
    plugin_components = [component for component in components if not component.built_in]
    if not plugin_components:
        yield
        return
    keyed_paths = [path for component in plugin_components for path in _list_keyed_files(component)]
    allowed_paths = {path.resolve() for path in (*input_paths, *keyed_paths)}
    search_path = {directory for component in plugin_components for directory in _find_plugin(component)[1].search_path}
    refusals = []

    def check_read(path: Path) -> None:
        is_editable_library = path.suffix == ".py" and search_path.isdisjoint(path.parents)
        if path in allowed_paths or is_editable_library:
            return
        readers = " or ".join(f"the {component.kind} {component.name!r}" for component in plugin_components)
        refusal = ScaError(
            f"{readers} opens {path}, which is not in its key, so an edit to that file would go unnoticed. "
            "List it in the decorator's `reads=`, relative to the plugin."
        )
        refusals.append(refusal)
        raise refusal

    with watch_reads(check_read, list(map(_get_definition_path, plugin_components))):
        yield
    if refusals:  # the plugin caught it
        raise refusals[0]
