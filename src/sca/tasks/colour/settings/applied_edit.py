"""An edit as a model applies it, and the roles by which an edit selects tokens."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from sca.settings.edits import Dose, Kind, Vectors
from sca.settings.errors import describe_unknown
from sca.settings.fields import Settings, parse_list

# Kinds of token, by their offsets in a clause `a ? b = y ,`.
CLAUSE_OFFSETS = {"operands": (0, 2), "operators": (1,), "equals": (3,), "answers": (4,), "separators": (5,)}
# A role's offsets, and the clauses that it is restricted to, if it is.
ROLES: dict[str, tuple[tuple[int, ...], str | None]] = {
    "all": (tuple(range(6)), None),
    "examples": (tuple(range(6)), "example"),
    "query": (tuple(range(6)), "query"),
    **{name: (offsets, None) for name, offsets in CLAUSE_OFFSETS.items()},
    **{f"example-{name}": (offsets, "example") for name, offsets in CLAUSE_OFFSETS.items()},
    "query-operands": (CLAUSE_OFFSETS["operands"], "query"),
    "query-operator": (CLAUSE_OFFSETS["operators"], "query"),
    "query-equals": (CLAUSE_OFFSETS["equals"], "query"),
    "query-answer": (CLAUSE_OFFSETS["answers"], "query"),
}


def _parse_roles(value: Any) -> tuple[str | int, ...]:
    roles = parse_list(value)
    for role in roles:
        if type(role) is not int and (not isinstance(role, str) or role not in ROLES):
            raise ValueError(describe_unknown("role", role, [*ROLES, "a position such as 0 or -3"]))
    if not roles:
        raise ValueError("give at least one kind of token or position.")
    return tuple(sorted(set(roles), key=str))


Roles = Annotated[tuple[str | int, ...], BeforeValidator(_parse_roles)]


class AppliedEdit(Settings):
    """One fully resolved edit at one dose. It acts along `axes`, or else along `directions`."""

    kind: Kind
    axes: tuple[int, ...]
    directions: Vectors
    slices: tuple[int, ...]
    roles: Roles
    dose: Dose
    # A removal along a fitted direction may measure the component along the vector `reads`, and relative to `level`.
    reads: tuple[float, ...] = ()
    level: float = 0
