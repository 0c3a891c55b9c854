"""Conditions that start from another's weights."""

from typing import Any

from sca.settings.errors import ScaError, describe_unknown, prefix_errors
from sca.settings.experiment import Condition, Parent, TaskEdit
from sca.settings.families import get_like_chain, get_origin
from sca.settings.files import format_setting
from sca.settings.written import Origin, WrittenCondition


def _get_parent(name: str, origin: Origin, conditions: dict[str, Condition], from_path: str) -> Condition:
    """Return the condition `name`, which is `origin.condition` at the fork's swept values."""
    if name in conditions:
        return conditions[name]
    family = [c.name for c in conditions.values() if c.family == origin.condition]
    if not family:
        raise ScaError(f"{from_path}: {describe_unknown('condition', origin.condition, conditions)}")
    raise ScaError(f"{from_path}: the sweep of {origin.condition!r} has no {name!r}; name one of {', '.join(family)}.")


def _get_start_step(parent: Condition, origin: Origin, from_path: str) -> int | None:
    training = parent.recipe.training
    if origin.snapshot in (None, 1):
        return None
    if origin.snapshot not in training.snapshots:
        raise ScaError(f"{from_path}.snapshot: add {origin.snapshot:g} to training.snapshots of {parent.name!r}.")
    return training.get_step_at(origin.snapshot)


def _resolve_kept_edit(parent: Condition, origin: Origin, edits: dict[str, TaskEdit], from_path: str) -> Any:
    """Return the edit that stays on in the fork, resolved for the parent's model, or None."""
    if origin.edit is None:
        if origin.dose:
            raise ScaError(f"{from_path}.dose: say which `edit` this is the dose of.")
        return None
    if origin.edit not in edits:
        raise ScaError(f"{from_path}.edit: {describe_unknown('edit', origin.edit, edits)}")
    edit = edits[origin.edit]
    with prefix_errors(f"{from_path}: "):
        return edit.resolve(parent.recipe, origin.dose or edit.full_dose)


def _apply_fork(
    child: Condition, parent: Condition, origin: Origin, edits: dict[str, TaskEdit], from_path: str
) -> Condition:
    if missing := sorted(set(child.seeds) - set(parent.seeds)):
        raise ScaError(f"{from_path}: {parent.name!r} has no seed {missing[0]} to start from.")
    step = _get_start_step(parent, origin, from_path)
    edit = _resolve_kept_edit(parent, origin, edits, from_path)
    with prefix_errors(f"{from_path}: "):
        run = parent.create_run(0).create_fork(child.recipe, 0, edit)
    start = parent.name + (f" at step {step:,}" if step else "")
    if edit:
        start += f", with the edit {origin.edit} kept on at dose {format_setting('', edit.dose)}"
    resolved = {"recipe": run.recipe, "generation": run.generation, "kept_edits": run.edits}
    resolved |= {"parent": Parent(condition=parent.name, step=step), "changes": {"from": start} | child.changes}
    return child.model_copy(update=resolved)


def resolve_forks(
    conditions: dict[str, Condition], written: dict[str, WrittenCondition], edits: dict[str, TaskEdit], path: str
) -> dict[str, Condition]:
    """Resolve every `from`. A fork takes its parent's weights and kept edits, and none of its settings."""
    resolved: dict[str, Condition] = {}

    def resolve_fork(child: Condition, descendants: tuple[str, ...] = ()) -> Condition:
        layers = get_like_chain(child.family, written, path)
        origin = get_origin(layers)
        from_path = f"{path}.{child.family}.from"
        if not (origin and child.parent):
            return child
        if child.name in descendants:
            raise ScaError(f"{from_path}: a cycle of `from`: {' -> '.join([*descendants, child.name])}.")
        with prefix_errors(f"{from_path}: "):
            child.recipe.check_fork([name for name, value in layers[-1].training.items() if value])
        if child.name not in resolved:
            parent = _get_parent(child.parent.condition, origin, conditions, from_path)
            parent = resolve_fork(parent, (*descendants, child.name))
            resolved[child.name] = _apply_fork(child, parent, origin, edits, from_path)
        return resolved[child.name]

    return {name: resolve_fork(condition) for name, condition in conditions.items()}
