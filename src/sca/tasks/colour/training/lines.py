"""The lines that an objective receives, and the selection of a subset for a smaller forward pass."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sca.tasks.colour.model.ngpt import TokenPositions
from sca.tasks.colour.model.reference import Targets


@dataclass(frozen=True)
class Lines:
    """Rows of tokens. Each tensor is [row, token]."""

    tokens: Tensor
    positions: TokenPositions
    targets: Targets
    forget: Tensor  # whether the token's line is labelled as the concept's
    retain: Tensor  # whether it is labelled as another op's
    real: Tensor  # false at padding
    loss_divisor: int | Tensor  # the token count of the batch that these lines were selected from
    row_length: int  # at least the length of the longest line

    def only(self, mask: Tensor) -> Lines:
        """Return the lines whose tokens are in `mask` [row, token], one per row.

        Attention is within a line and by relative position, so their losses and gradients are unchanged.
        """
        T = self.tokens.shape[1]
        is_line_start = (self.positions.position == 0) | (torch.arange(T, device=mask.device) == 0)
        row, start = (is_line_start & mask & self.real).nonzero(as_tuple=True)
        column = start[:, None] + torch.arange(self.row_length, device=mask.device)
        remaining = (self.positions.length - self.positions.position)[row, start]  # tokens to the end of the line
        real = column < (start + remaining).clamp(max=T)[:, None]
        index = row[:, None], column.clamp(max=T - 1)
        # Padding has position 0, so it attends only to itself.
        positions = TokenPositions(self.positions.position[index] * real, self.positions.length[index])
        targets = Targets(self.targets.index[index], self.targets.table)
        forget, retain = self.forget[index] & real, self.retain[index] & real
        return Lines(self.tokens[index], positions, targets, forget, retain, real, self.loss_divisor, self.row_length)
