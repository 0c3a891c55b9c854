"""The settings of an edit that every task has. Each task subclasses them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from sca.settings.errors import ScaError, describe_unknown, prefix_errors
from sca.settings.fields import Distinct, InOrder, Many, Settings, Slices, resolve_slices

MAIN_EDIT = "main"  # the edit that the criteria are evaluated on

Kind = Literal["remove", "add", "swap"]
Dose = Annotated[float, Field(gt=0, le=2)]
Doses = Annotated[tuple[Dose, ...], Field(min_length=1, max_length=40), Many, Distinct]
Vectors = tuple[tuple[float, ...], ...]


def _parse_vectors(value: Any) -> Any:
    """Return one vector or several, from YAML, NumPy or torch, as a list of vectors."""
    if not hasattr(value, "__len__"):
        return [[value]]
    rows = [row.tolist() if hasattr(row, "tolist") else row for row in value]
    return rows if rows and isinstance(rows[0], list | tuple) else [rows]


class BaseEdit(Settings):
    """An edit as declared under `edits`. Its defaults, with comments, are in config.yaml."""

    kind: Kind = "remove"
    concept: Annotated[tuple[str, ...], Field(min_length=1), Many, InOrder] | None = None
    axis: Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(min_length=1), Many, InOrder] | None = None
    direction: Annotated[Vectors, BeforeValidator(_parse_vectors)] | None = None
    slices: Slices
    roles: Any  # the tokens to edit, in the task's own terms
    doses: Doses
    fitted: bool = False

    @model_validator(mode="after")
    def _check_operand_counts(self) -> Self:
        if self.axis and self.direction:
            raise ValueError("give `axis` or `direction`, not both.")
        if self.fitted and (self.axis or self.direction):
            raise ValueError("a `fitted` edit finds its own direction, so it takes no `axis` or `direction`.")
        for name in ("concept", "axis", "direction"):
            count = len(getattr(self, name) or ())
            if self.kind == "swap" and count not in (0, 2):
                raise ValueError(f"`{name}`: a swap takes two, got {count}.")
            takes_one = self.kind == "add" or (self.kind == "remove" and name == "direction")
            if takes_one and count > 1:
                raise ValueError(f"`{name}`: `{self.kind}` takes one, got {count}.")
        if not all(map(any, self.direction or ())):
            raise ValueError("direction: expected a nonzero vector, got norm 0.")
        return self

    @property
    def full_dose(self) -> float:
        """The dose nearest 1."""
        return min(self.doses, key=lambda dose: abs(dose - 1))

    @property
    def on_axes(self) -> Self:
        """A copy that acts along the concepts' own axes instead of a fitted direction."""
        return self.model_copy(update={"fitted": False})

    def get_targets(self, task: Any) -> tuple[str, ...]:
        """Return the groups that it targets: those it names, those anchored to its axes, or the first concepts."""
        concepts: tuple[str, ...] = task.concepts
        if self.concept:
            return self.concept
        if self.axis and max(self.axis) < len(concepts):
            return tuple(concepts[index] for index in self.axis)
        return concepts[: 2 if self.kind == "swap" else 1]

    def find_target_error(self, task: Any) -> str | None:
        """Return a message if a target is missing from the settings `task`, and otherwise None."""
        targets = self.get_targets(task)
        for target in targets:
            if error := self._describe_unknown_target(target, task):
                return f"concept: {error}"
        if self.kind == "swap" and len(targets) < 2:
            return "concept: a swap needs two, and the task has one."
        return None

    def _describe_unknown_target(self, target: str, task: Any) -> str | None:
        return None if target in task.concepts else describe_unknown("concept", target, task.concepts)

    def check_recipe(self, recipe: Any) -> None:
        """Raise `ScaError`, led by the name of the setting, if it cannot be applied to a model of `recipe`."""
        width = recipe.model.width
        if error := self.find_target_error(recipe.task):
            raise ScaError(error)
        if self.axis and max(self.axis) >= width:
            raise ScaError(f"axis: a model of width {width} has axes 0 to {width - 1}.")
        if any(len(vector) != width for vector in self.direction or ()):
            raise ScaError(f"direction: a model of width {width} needs {width} numbers.")
        with prefix_errors("slices: "):
            resolve_slices(self.slices, recipe.model.blocks)
