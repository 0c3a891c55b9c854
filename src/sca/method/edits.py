"""Edits of states h [..., D] along unit vectors [D]. A dose is a number, or a tensor [..., 1].

None of these rescales its result. Where a model normalises its states, follow the edit with `unit`.
"""

import torch
from torch import Tensor


def unit(h: Tensor) -> Tensor:
    """Return `h` with each state scaled to norm 1."""
    return h * h.square().sum(-1, keepdim=True).clamp(min=1e-24).rsqrt()


def remove(
    h: Tensor, axis: Tensor, dose: Tensor | float = 1, reads: Tensor | None = None, level: Tensor | float = 0
) -> Tensor:
    """Return h − dose·(h·e)·e. Dose 1 deletes the component along the axis e, and dose 2 reflects it.

    A fitted eraser may measure the component along another vector, `reads`, and move it to a nonzero `level`.
    """
    if reads is None:
        reads = axis
    component = (h * reads).sum(-1, keepdim=True) - level
    return torch.addcmul(h, dose * component, axis, value=-1)


def add(h: Tensor, axis: Tensor, dose: Tensor | float = 1) -> Tensor:
    """Return h + dose·e."""
    return h + dose * axis


def swap(h: Tensor, first: Tensor, second: Tensor, dose: Tensor | float = 1) -> Tensor:
    """Exchange the fraction `dose` of the components along `first` and `second`, by a reflection in their bisector."""
    return remove(h, unit(first - second), 2 * dose)


def edit(kind: str, h: Tensor, axes: Tensor, dose: Tensor | float = 1) -> Tensor:
    """Apply `remove`, `add` or `swap`, as `kind` names it, along `axes` [axis, D]. `remove` acts on each axis."""
    if kind == "add":
        return add(h, axes[0], dose)
    if kind == "swap":
        return swap(h, axes[0], axes[1], dose)
    if kind != "remove":
        raise ValueError(f"kind: expected 'remove', 'add' or 'swap', got {kind!r}.")
    for axis in axes:
        h = remove(h, axis, dose)
    return h
