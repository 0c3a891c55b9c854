"""Reading the built-in components' declarations from their source, without importing it.

The Snakefile needs every declaration on every call, and importing the components would load pandas, seaborn and torch.
So a built-in decorator's arguments and a setting's default must be literals, and a setting's annotation may name only
builtins and what its module imports from a `settings` package.
"""

import ast
import inspect
import re
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from sca.cache import sources
from sca.settings import components
from sca.settings.components import KINDS, Component
from sca.tasks.protocol import get_task

GENERAL_PACKAGES = ("benchmark", "report")
# From a decorator to the end of its definition's header. Parsing only these is several times faster than whole files.
_DECORATED_HEADER = re.compile(
    rf"^@(?:components\.)?(?:{'|'.join(KINDS)})\(.*?^(?:def|class) .*?:(?= *(?:#[^\n]*)?$)", re.MULTILINE | re.DOTALL
)
_SETTINGS_IMPORT = re.compile(r"^from sca\.(?:\w+\.)*settings\.\w+ import (?:\([^)]*\)|.*)", re.MULTILINE)


@cache
def _import_settings_names(source: str) -> dict[str, Any]:
    """Return what the module whose text is `source` imports from `settings` packages, by name."""
    namespace: dict[str, Any] = {}
    for statement in ast.walk(ast.parse("\n".join(_SETTINGS_IMPORT.findall(source)))):
        if isinstance(statement, ast.ImportFrom):
            module = import_module(str(statement.module))
            namespace |= {alias.asname or alias.name: getattr(module, alias.name) for alias in statement.names}
    return namespace


def _read_signature(definition: ast.FunctionDef | ast.ClassDef, source: str) -> inspect.Signature:
    """Return the signature of `definition`. Only its settings get their annotations."""
    if isinstance(definition, ast.ClassDef):
        return inspect.Signature()
    arguments = definition.args
    input_count = len(arguments.args) - len(arguments.defaults)
    inputs = arguments.args[:input_count]
    parameters = [inspect.Parameter(argument.arg, inspect.Parameter.POSITIONAL_OR_KEYWORD) for argument in inputs]
    settings = [*arguments.args[input_count:], *arguments.kwonlyargs]
    for argument, default in zip(settings, [*arguments.defaults, *arguments.kw_defaults], strict=True):
        parameter = inspect.Parameter(argument.arg, inspect.Parameter.KEYWORD_ONLY)
        if default:
            parameter = parameter.replace(default=ast.literal_eval(default))
        if argument.annotation:
            annotation = eval(ast.unparse(argument.annotation), _import_settings_names(source))
            parameter = parameter.replace(annotation=annotation)
        parameters.append(parameter)
    return inspect.Signature(parameters)


def _read_file(path: Path) -> Iterator[Component]:
    source = sources.read_text(path)
    module = ".".join(path.relative_to(sources.SOURCE_ROOT).with_suffix("").parts)
    for header in _DECORATED_HEADER.findall(source):
        (definition,) = ast.parse(f"{header} ...", path).body
        assert isinstance(definition, ast.FunctionDef | ast.ClassDef)
        for call in definition.decorator_list:
            kind = ast.unparse(call.func).removeprefix("components.") if isinstance(call, ast.Call) else None
            if isinstance(call, ast.Call) and kind in KINDS:
                options = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
                declaration = getattr(components, kind)(ast.literal_eval(call.args[0]), **options)
                yield declaration.create_component(module, definition.name, _read_signature(definition, source))


def read_built_in_components(task_name: str) -> dict[str, dict[str, Component]]:
    """Return the general components and those of the task `task_name`, by kind and name. The task's take precedence."""
    return _read_packages(*GENERAL_PACKAGES, *(f"tasks/{name}" for name in get_task(task_name).component_packages))


@cache
def _read_packages(*packages: str) -> dict[str, dict[str, Component]]:
    by_kind: dict[str, dict[str, Component]] = {kind: {} for kind in KINDS}
    for package in packages:
        for path in sorted((sources.SOURCE_ROOT / "sca" / package).rglob("*.py")):
            for component in _read_file(path):
                by_kind[component.kind][component.name] = component
    return by_kind
