"""Masks over the rows of the weights [rows, D] that select heads and MLP units."""

from collections.abc import Iterable

import torch
from torch import Tensor

from sca.tasks.colour.model.checkpoint import get_row_counts
from sca.tasks.colour.settings.recipe import ModelConfig


def get_row_mask(
    shape: ModelConfig, levels: int, heads: int = 0, units: int = 0, blocks: Iterable[int] | None = None
) -> Tensor:
    """Return a mask [rows] of the first `heads` heads and `units` MLP units of `blocks` (default: all blocks)."""
    row_counts = get_row_counts(shape, levels)
    mask = torch.zeros(sum(row_counts), dtype=torch.bool)
    _embedding, _readout, *matrices = mask.split(row_counts)
    if blocks is None:
        blocks = range(shape.blocks)
    for block in blocks:
        matrices[block].view(4, -1)[:, : heads * shape.head_width] = True  # q, k, v and out
        matrices[shape.blocks + block].view(2, -1)[:, :units] = True  # in and out
    return mask
