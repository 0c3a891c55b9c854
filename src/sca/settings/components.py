"""The components of the workflow, from terms to sections: each is a function, declared by its decorator.

The built-in ones use these decorators too. A function's parameters that have a default, or follow a `*`,
are its settings. The others are its inputs.
"""

import inspect
from annotationlib import Format, ForwardRef
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from typing import Annotated, Any, get_args, get_type_hints

from pydantic import BeforeValidator, PydanticUserError, create_model

from sca.settings.errors import ScaError, describe_unknown, validate_settings
from sca.settings.fields import Settings, check_name, parse_list

Names = str | Sequence[str]
KINDS = ("task", "term", "objective", "removal", "measurement", "table", "figure", "section")
# The inputs that sca passes to a plugin's function, by its kind.
INPUTS = {
    "term": ["states", "batch"],
    "objective": ["step"],
    "removal": ["model", "labelled"],
    "measurement": ["model"],
}
DISTILL = "distill"  # a `removal` that is no component, but a second stage after the removal `teacher`
SECTION_OPTIONS = ("conditions", "seeds", "baseline")  # that a section may list in `takes`
CONDITION_GROUPS = ("anchored", "methods", "controls", "withheld")  # that a measurement may list in `conditions`
# The options of a decorator that take a list of names, or one name.
LIST_OPTIONS = ("tables", "optional", "files", "figures", "reads", "needs", "takes", "conditions")


def _has_forward_reference(annotation: Any) -> bool:
    return isinstance(annotation, ForwardRef) or any(map(_has_forward_reference, get_args(annotation)))


def _parse_number(value: Any) -> Any:
    if isinstance(value, str):
        for number_type in (int, float):
            with suppress(ValueError):
                return number_type(value)
    return value


def _infer_type(default: Any) -> Any:
    """Return the type of a setting without an annotation. A default of 1 does not rule out 0.5, null or a list."""
    if type(default) is int:
        return Annotated[Any, BeforeValidator(_parse_number)]
    return type(default) if type(default) in (bool, float, str) else Any


def _convert_to_lists(value: Any) -> Any:
    """Undo `_convert_to_tuples`. As an index, a tuple means something else than the list that the user wrote."""
    return list(map(_convert_to_lists, value)) if isinstance(value, tuple) else value


@dataclass(frozen=True)
class Component:
    """A declared function and its decorator's options. A built-in function is imported on first use."""

    kind: str
    name: str
    module: str
    attribute: str
    signature: inspect.Signature
    plugin_function: Callable[..., Any] | None = None
    tables: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    figures: tuple[str, ...] = ()
    reads: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    takes: tuple[str, ...] = ()
    conditions: tuple[str, ...] = ()
    section: str = ""
    title: str = ""
    caption: str = ""
    stacked: bool = False
    snapshots: bool = False

    @property
    def built_in(self) -> bool:
        """Whether it is the package's own."""
        return self.module.startswith("sca.")

    @property
    def function(self) -> Callable[..., Any]:
        """The function itself. Reading this imports a built-in component's module."""
        return self.plugin_function or getattr(import_module(self.module), self.attribute)

    @cached_property
    def inputs(self) -> list[str]:
        """The parameters that sca fills."""
        parameters = self.signature.parameters.values()
        return [p.name for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]

    @cached_property
    def settings(self) -> dict[str, inspect.Parameter]:
        """The parameters that a config may fill."""
        named = (p for p in self.signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        return {p.name: p for p in named if p.name not in self.inputs}

    def _get_annotation(self, parameter: inspect.Parameter) -> Any:
        """Return the evaluated annotation of a setting, or None if it has none that exists at run time."""
        if parameter.annotation is parameter.empty:
            return None
        if not isinstance(parameter.annotation, str):  # the registry has evaluated it
            return parameter.annotation
        function = self.function.__init__ if inspect.isclass(self.function) else self.function
        annotation = get_type_hints(function, include_extras=True, format=Format.FORWARDREF)[parameter.name]
        return None if _has_forward_reference(annotation) else annotation

    @cached_property
    def _settings_type(self) -> type[Settings]:
        fields: dict[str, Any] = {}
        for name, parameter in self.settings.items():
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[name] = (self._get_annotation(parameter) or _infer_type(default), default)
        try:
            return create_model(self.name, __base__=Settings, __module__=self.module, **fields)
        except PydanticUserError, NameError:
            raise ScaError(f"the settings of the {self.kind} {self.name!r} must be numbers, text or lists.") from None

    def resolve_settings(self, written: Any, path: str = "") -> dict[str, Any]:
        """Return every setting of the function, from `written` and its defaults. The function may mutate them."""
        if isinstance(written, Mapping):
            tuples = {name for name, parameter in self.settings.items() if isinstance(parameter.default, tuple)}
            copied = deepcopy(written)
            written = {name: value if name in tuples else _convert_to_lists(value) for name, value in copied.items()}
        return dict(validate_settings(self._settings_type, written, path))


DECLARED: dict[str, dict[str, Component]] = {kind: {} for kind in KINDS}  # by plugins, or in a notebook


class Declaration:
    """What `term`, `table` and the rest return: a decorator that registers its function, and leaves it as it is."""

    def __init__(self, kind: str, name: Any, **options: Any) -> None:
        if not isinstance(name, str):
            raise ScaError(f'a {kind} needs a name, as in @sca.{kind}("mine").')
        options |= {key: tuple(parse_list(value)) for key, value in options.items() if key in LIST_OPTIONS}
        self.create_component: Callable[..., Component] = partial(Component, kind, check_name(name), **options)

    def __call__[Function: Callable[..., Any]](self, function: Function) -> Function:
        unwrapped = inspect.unwrap(function)
        if not (inspect.isfunction(unwrapped) or inspect.isclass(unwrapped)):
            raise ScaError(f"only a function can be declared, not {function!r}; wrap it in one.")
        # The registry reads built-in declarations from their source. A signature would trigger their lazy imports.
        if unwrapped.__module__.startswith("sca."):
            return function
        # Annotations stay unevaluated here, since they may name what the plugin defines later or never imports.
        signature = inspect.signature(function, annotation_format=Format.STRING)
        component = self.create_component(unwrapped.__module__, unwrapped.__name__, signature, function)
        if error := _find_option_error(component) or _find_input_error(component):
            raise ScaError(f"the {component.kind} {component.name!r} {error}")
        DECLARED[component.kind][component.name] = component  # replacing an earlier plugin's of the same name
        return function


def _find_option_error(component: Component) -> str | None:
    """Return a message if an option of the decorator of `component` is invalid."""
    if component.kind == "measurement" and component.files:
        return f"cannot have `files`: the DataFrame that it returns is saved as {component.name}.parquet."
    if component.snapshots and not component.files:
        return "has `snapshots`, but lists no `files` to read from them."
    for option in component.takes:
        if option not in SECTION_OPTIONS:
            return f"has `takes` with an {describe_unknown('option', option, SECTION_OPTIONS)}"
    for group in component.conditions:
        if group not in CONDITION_GROUPS:
            return f"has `conditions` with an {describe_unknown('group', group, CONDITION_GROUPS)}"
    return None


def _find_input_error(component: Component) -> str | None:
    """Return a message if the parameters of `component` do not match what sca passes to it."""
    inputs = component.inputs
    if available := INPUTS.get(component.kind):
        if 1 <= len(inputs) <= len(available):
            return None
        return f"takes ({', '.join(inputs)}), but is given ({', '.join(available)}). A setting needs a default."
    table_inputs = [name for name in inputs if name != "results"]
    # A function that takes only `results` reads its tables through that, and a section may only display its tables.
    may_omit_tables = not table_inputs and (bool(inputs) or component.kind == "section")
    if len(table_inputs) != len(component.tables) and not may_omit_tables:
        return f"takes ({', '.join(inputs)}), but lists {len(component.tables)} `tables`."
    return None


def task(name: str, *, reads: Names = ()) -> Declaration:
    """Add a task, which an experiment selects with `task.name`.

    The class implements `sca.Task`, usually as a subclass of `sca.ClassifierTask`, and is called without arguments.
    """
    return Declaration("task", name, reads=reads)


def term(name: str, *, reads: Names = (), stacked: bool = False) -> Declaration:
    """Add a term to the loss of the conditions that list it under `terms`.

    The function takes `states` [slice, window, token, D] and a `batch`, and returns a scalar. A `stacked` one
    serves a whole stack of runs at once, as the pull and the repulsion do; see `sca.tasks.colour.training.terms`.
    """
    return Declaration("term", name, reads=reads, stacked=stacked)


def objective(name: str, *, reads: Names = ()) -> Declaration:
    """Replace the task loss of the conditions that name this as their `objective`.

    The function takes a `sca.benchmark.step.Step`, and returns a scalar.
    """
    return Declaration("objective", name, reads=reads)


def removal(name: str, *, reads: Names = ()) -> Declaration:
    """Remove the concept from the trained models of the conditions that name this as their `removal`.

    The function takes what `sca.load` gives and, optionally, the `labelled` contexts. It returns a model.
    """
    return Declaration("removal", name, reads=reads)


def measurement(
    name: str, *, reads: Names = (), files: Names = (), conditions: Names = (), section: str = ""
) -> Declaration:
    """Measure each run: the function takes the task's model, as `sca.load` gives it, and returns a DataFrame.

    Tables read it of every run, or only of the groups in `conditions`; see `Experiment.select_runs`, which also takes
    `section`. A built-in measurement may instead write several `files` itself, and then needs a rule of its own.
    """
    return Declaration("measurement", name, reads=reads, files=files, conditions=conditions, section=section)


def table(
    name: str,
    *,
    tables: Names = (),
    optional: Names = (),
    files: Names = (),
    snapshots: bool = False,
    reads: Names = (),
    needs: Names = (),
    section: str = "",
) -> Declaration:
    """Make tables/<name>.csv: the function takes its `tables` as DataFrames, and returns one.

    A parameter called `results` gets the experiment instead, and through it the `files` of every run, those of
    its `snapshots`, and such `optional` tables as exist. A table of a `section` exists only where that applies.
    """
    inputs = {"tables": tables, "optional": optional, "files": files, "snapshots": snapshots, "reads": reads}
    return Declaration("table", name, **inputs, needs=needs, section=section)


def figure(name: str, *, tables: Names = (), reads: Names = (), caption: str = "") -> Declaration:
    """Make figures/<name>.svg, .png and .pdf: the function takes its `tables`, and returns a matplotlib Figure."""
    return Declaration("figure", name, tables=tables, reads=reads, caption=caption)


def section(
    name: str,
    *,
    title: str = "",
    tables: Names = (),
    figures: Names = (),
    files: Names = (),
    reads: Names = (),
    needs: Names = (),
    takes: Names = ("conditions", "seeds"),
) -> Declaration:
    """Add a part that reports can list: the function takes its `tables`, and returns its finding or a `Writeup`.

    `takes` names the usual options that it acts on. In `tables` and `figures`, "{name}" is its setting `name`.
    """
    inputs = {"tables": tables, "figures": figures, "files": files, "reads": reads}
    return Declaration("section", name, title=title, **inputs, needs=needs, takes=takes)


def _convert_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_to_tuples, value)) if isinstance(value, list | tuple) else value


def resolve_choice(written: Any) -> Any:
    """Convert `name` or `{name: {settings}}` to the pair that a recipe stores. The registry validates both."""
    if isinstance(written, str):
        return written, ()
    if not isinstance(written, Mapping):  # as a checkpoint stores it
        return _convert_to_tuples(written)
    selected = {name: settings for name, settings in written.items() if settings is not None or len(written) == 1}
    if len(selected) != 1:
        raise ValueError(f"name one, not {len(selected)}; null sets aside one that is inherited.")
    ((name, settings),) = selected.items()
    settings = {} if settings is None else settings
    if name == DISTILL and isinstance(settings, Mapping) and settings.get("teacher"):
        settings = {**settings, "teacher": resolve_choice(settings["teacher"])}
    if not isinstance(settings, Mapping) or any(isinstance(value, Mapping) for value in settings.values()):
        raise ValueError(f"{name}: expected settings that are numbers, text or lists, got {settings!r}.")
    return name, _convert_to_tuples(sorted(settings.items()))


def resolve_terms(written: Any) -> Any:
    """Convert `terms` as written to the pairs that a recipe stores, with every default filled in."""
    if isinstance(written, str) or (isinstance(written, list) and all(isinstance(name, str) for name in written)):
        written = {name: {} for name in parse_list(written)}
    if not isinstance(written, Mapping):  # as a checkpoint stores them, which needs no plugin
        return _convert_to_tuples(written or ())
    terms = []
    for name, term_settings in sorted(written.items()):
        if name not in DECLARED["term"]:
            raise ValueError(describe_unknown("term", name, DECLARED["term"]) + " Is its file listed under `plugins`?")
        if term_settings is not None:
            settings = DECLARED["term"][name].resolve_settings(term_settings, name)
            if nested := [key for key, value in settings.items() if isinstance(value, Mapping)]:
                raise ValueError(f"{name}.{nested[0]}: a term's setting is a number, text or a list, not a mapping.")
            terms.append((name, _convert_to_tuples(sorted(settings.items()))))
    return terms
