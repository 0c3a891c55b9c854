"""What an objective is given in each training step. A task's trainer implements these protocols."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

from torch import Tensor

from sca.settings.fields import Roles

LABELLED_LINE_COUNT = 16  # the forget lines in a step of a built-in fine-tune, and as many retain lines


class ModelShape(Protocol):
    @property
    def blocks(self) -> int: ...
    @property
    def width(self) -> int: ...
    @property
    def head_width(self) -> int: ...
    @property
    def mlp_width(self) -> int: ...


class Lines(Protocol):
    """Rows of training tokens. Each tensor is [row, token]."""

    @property
    def tokens(self) -> Tensor: ...

    @property
    def forget(self) -> Tensor:
        """Whether the token's line is labelled as the concept's."""

    @property
    def retain(self) -> Tensor:
        """Whether the token's line is labelled as another group's."""

    @property
    def real(self) -> Tensor:
        """Whether the token is not padding."""

    def only(self, mask: Tensor, /) -> Self:
        """Return the lines whose tokens are in `mask`, one to a row, for a smaller pass."""


class Step(Protocol):
    """One step's lines, and passes of the model over them or over other lines.

    `updates` and `off` are weight masks from `rows`, whose layout is the task's. Only the weights in `updates` get a
    gradient from a pass, and those in `off` are zero in it.
    """

    @property
    def lines(self) -> Lines: ...

    @property
    def progress(self) -> Tensor:
        """The fraction of the run's steps that are done."""

    @property
    def task(self) -> Any:
        """The settings of the task that this step trains on."""

    @property
    def shape(self) -> ModelShape: ...

    def loss(
        self,
        lines: Lines,
        among: Tensor | None = None,
        *,
        updates: Tensor | None = None,
        off: Tensor | None = None,
        visit: Callable[[int, Tensor], Tensor] | None = None,
        visit_units: Callable[[int, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Return the part of their batch's task loss that falls on `lines`, or on their tokens in the mask `among`.

        `visit(slice_index, states)` is called with the states [row, token, D] of each slice, and replaces them.
        `visit_units(block, activations)` is the same for each MLP's activations [row, token, unit], and is slow.
        """

    def compute_token_losses(self, lines: Lines, *, frozen: bool = False) -> Tensor:
        """Return the cross-entropy [row, token] of `lines`; if `frozen`, in the model that the run started from."""

    def select_tokens(self, lines: Lines, roles: Roles) -> Tensor:
        """Return the mask [row, token] of the tokens that have one of `roles`, or of all if that is empty."""

    def states(self, lines: Lines, *, updates: Tensor | None = None, frozen: bool = False) -> Tensor:
        """Return the states [slice, row, token, D] of `lines`; if `frozen`, in the model that the run started from."""

    def labelled(self, count: int) -> tuple[Lines, Lines]:
        """Draw `count` forget lines and `count` retain lines from all the labelled training lines.

        Each has a row of its own, and its answers are its own tokens, since exact targets would reveal the null.
        """

    def rows(self, heads: int = 0, units: int = 0, blocks: Sequence[int] | None = None) -> Tensor:
        """Return the weight mask of the first `heads` heads and `units` MLP units of `blocks`, by default of all."""

    def keep_apart(self, rows: Tensor) -> None:
        """Stop the optimiser from mixing the updates of the weights in the mask `rows` with those of the others."""
