"""The outline of a Python file: the hash of each definition in it, and the names and modules that it refers to.

A hash ignores comments, docstrings, layout, log calls and error messages.
"""

import ast
import copy
import hashlib
import json
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from sca.cache import sources
from sca.settings.parse_cache import load_cached

COMPONENT_KINDS = ("term", "objective", "removal", "measurement", "table", "figure", "section", "op")
COMPONENT_DECORATORS = {f"{module}.{kind}" for module in ("sca", "components") for kind in COMPONENT_KINDS}
# These register nothing, so a function that has no others runs only if some code refers to it.
PURE_DECORATORS = {"cache", "cached_property", "classmethod", "contextmanager", "property", "staticmethod"}
LIMIT_KEYWORDS = {"ge", "gt", "le", "lt", "min_length", "max_length", "multiple_of"}  # of pydantic's `Field`
LOG_METHODS = {"debug", "info", "warning", "error", "exception", "critical"}
REFLECTION_NAMES = {"globals", "locals", "vars", "eval", "exec", "modules", "__globals__"}
SIDE_EFFECT_NODES = (ast.Call, ast.NamedExpr)
WILDCARD = "*"  # as a name, it refers to every definition of its module


class Definition(NamedTuple):
    """A top-level statement, one name of an import, or a method."""

    name: str  # it counts only if some code refers to this name; "" if it always counts
    is_method: bool
    digest: str
    names: frozenset[str]  # the variables that it reads
    attributes: frozenset[str]  # the attributes that it reads
    strings: frozenset[str]  # the identifiers among its constants, which it could pass to `getattr`
    imports: frozenset[tuple[str, str]]  # (module, name); the name is "" for the module itself


def hash_json(value: Any) -> str:
    """Return a short hash of a JSON-serializable `value`."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def serialize_tree(node: Any) -> Any:
    """Return a syntax tree as lists, without the fields at their default, since each Python release adds some."""
    if isinstance(node, list):
        return list(map(serialize_tree, node))
    if not isinstance(node, ast.AST):
        return repr(node)
    if isinstance(node, ast.Constant | ast.MatchSingleton):  # here 0, "" and None are values, not defaults
        return [type(node).__name__, repr(node.value)]
    fields = ([name, serialize_tree(value)] for name, value in ast.iter_fields(node) if value)
    return [type(node).__name__, *fields]


def _find_outermost(nodes: Iterable[ast.AST], node_types: tuple[type, ...]) -> list[Any]:
    """Return the outermost nodes of `node_types` within `nodes`."""
    matches: list[Any] = []
    for node in nodes:
        matches += [node] if isinstance(node, node_types) else _find_outermost(ast.iter_child_nodes(node), node_types)
    return matches


def _reduce_statement(nodes: Iterable[ast.AST], node_types: tuple[type, ...]) -> ast.stmt | None:
    """Return a statement that evaluates only the parts of `nodes` that have `node_types`, or None if none has."""
    expressions = _find_outermost(nodes, node_types)
    return ast.Expr(ast.Tuple(expressions)) if expressions else None


class _Normalizer(ast.NodeTransformer):
    """Removes what cannot change the result of code that succeeds."""

    def __init__(self, removes_limits: bool) -> None:
        self.removes_limits = removes_limits
        self.logger_names: set[str] = set()

    def visit_Assign(self, node: ast.Assign) -> ast.AST | None:
        match node:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(ast.Name("logging"), "getLogger"))):
                self.logger_names.add(name)
                return None
        return self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        match node.value:
            case ast.Constant(str()):  # a docstring
                return None
            case ast.Call(ast.Attribute(ast.Name(name), method), arguments, keywords):
                if name in self.logger_names and method in LOG_METHODS:
                    return _reduce_statement([*arguments, *keywords], SIDE_EFFECT_NODES)
        return self.generic_visit(node)

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        if isinstance(node.exc, ast.Call) and ast.unparse(node.exc.func).endswith(("Error", "Exception")):
            node.exc.args = []
        return node

    def visit_If(self, node: ast.If) -> ast.AST | None:
        match node:
            case ast.If(test, [ast.Raise()], []) if self.removes_limits:
                return _reduce_statement([test], (*SIDE_EFFECT_NODES, ast.Attribute))  # which can be a property
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if self.removes_limits and isinstance(node.func, ast.Name) and node.func.id == "Field":
            node.keywords = [keyword for keyword in node.keywords if keyword.arg not in LIMIT_KEYWORDS]
        return self.generic_visit(node)


def list_imports(tree: ast.AST, package: str) -> set[tuple[str, str]]:
    """Return (module, name) for each import in `tree`, resolving relative ones against `package`."""
    imports = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports |= {(alias.name, "") for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = package.rsplit(".", node.level - 1)[0] if node.level else ""
            module = ".".join(filter(None, (base, node.module)))
            imports |= {(module, alias.name) for alias in node.names}
    return imports


def _is_component(statement: ast.stmt) -> bool:
    """Return whether running `statement` does nothing but declare a component."""
    match statement:
        case ast.FunctionDef(decorator_list=[ast.Call(decorator, arguments, keywords)]):
            side_effects = _find_outermost([*arguments, *keywords, statement.args], SIDE_EFFECT_NODES)
            return ast.unparse(decorator) in COMPONENT_DECORATORS and not side_effects
    return False


def _is_pure_function(function: ast.FunctionDef) -> bool:
    return PURE_DECORATORS.issuperset(map(ast.unparse, function.decorator_list))


def _split_class(node: ast.ClassDef) -> Iterator[tuple[str, bool, ast.AST]]:
    """Yield the methods that run only when named, and then the class with the rest: fields, validators and dunders."""
    for member in list(node.body):
        if isinstance(member, ast.FunctionDef) and _is_pure_function(member) and not member.name.startswith("__"):
            node.body.remove(member)
            yield member.name, True, ast.ClassDef(node.name, body=[member])
    yield node.name, False, node


def _split_statement(statement: ast.stmt, by_name: bool) -> Iterator[tuple[str, bool, ast.AST]]:
    """Yield (name, is_method, syntax tree) for each definition in a top-level `statement`."""
    match statement:
        case ast.Import(aliases) | ast.ImportFrom(names=aliases):
            for alias in aliases:
                single_import = copy.copy(statement)
                single_import.names = [alias]
                yield (alias.asname or alias.name).partition(".")[0].strip(WILDCARD), False, single_import
        case ast.FunctionDef(name) if _is_component(statement) or (by_name and _is_pure_function(statement)):
            yield name, False, statement
        case ast.ClassDef() if by_name:
            yield from _split_class(statement)
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)) | ast.AugAssign(ast.Name(name)) if by_name:
            yield name, False, statement
        case ast.TypeAlias(ast.Name(name)) if by_name:
            yield name, False, statement
        case _:
            yield "", False, statement


def _create_definition(name: str, is_method: bool, tree: ast.AST, package: str, sca_names: set[str]) -> Definition:
    names = set()
    attributes = set()
    strings = set()
    imports = list_imports(tree, package)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute):
            attributes.add(node.attr)
            if isinstance(node.value, ast.Name) and node.value.id in sca_names:  # `sca.load` imports its module
                imports.add(("sca", node.attr))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.isidentifier():
            strings.add(node.value)
    if REFLECTION_NAMES & (names | attributes):
        names.add(WILDCARD)
    digest = hash_json(serialize_tree(tree))
    return Definition(
        name, is_method, digest, frozenset(names), frozenset(attributes), frozenset(strings), frozenset(imports)
    )


def _parse_outline(text: str, package: str, by_name: bool) -> list[Definition]:
    tree = _Normalizer(removes_limits=by_name).visit(ast.parse(text))
    aliases = (node for node in ast.walk(tree) if isinstance(node, ast.alias))
    sca_names = {"sca"} | {alias.asname for alias in aliases if alias.name == "sca" and alias.asname}
    parts = [part for statement in tree.body for part in _split_statement(statement, by_name)]
    definitions = [_create_definition(*part, package, sca_names) for part in parts]
    if by_name:
        return definitions
    used_names = {name for definition in definitions for name in definition.names}
    for index, definition in enumerate(definitions):
        is_sca_import = isinstance(parts[index][2], ast.Import | ast.ImportFrom) and _imports_sca(definition)
        if is_sca_import and definition.name not in used_names:  # a re-export, or imported for its side effects
            definitions[index] = definition._replace(name="")
    return definitions


def _imports_sca(definition: Definition) -> bool:
    return any(module.startswith("sca.") for module, _ in definition.imports)


@cache
def get_outline(text: str, package: str = "", by_name: bool = False) -> list[Definition]:
    """Return the definitions in `text`, which is the source of a module in `package`.

    Components and imports have a name. With `by_name`, so do all functions, classes, methods and constants, and the
    limits of settings are removed: the bounds in `Field(...)`, and the comparisons of an `if` that only raises.
    """
    cache_key = f"{sources.read_text(Path(__file__))} {package} {by_name} {text}"
    rows = load_cached(cache_key, lambda: list(map(tuple, _parse_outline(text, package, by_name))))
    return list(map(Definition._make, rows))
