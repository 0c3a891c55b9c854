"""A simplified nGPT (Loshchilov et al., 2024): every state and every weight vector has unit norm."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sca.tasks.colour.data.contexts import CLAUSE_LENGTH, get_newline_token
from sca.tasks.colour.model.checkpoint import get_row_counts
from sca.tasks.colour.model.layers import Attention, Block, Layer, Mlp
from sca.tasks.colour.model.reference import ActivationHook, Sublayers, Targets


class TokenPositions(NamedTuple):
    """Each token's position in its line. Both fields broadcast against the tokens."""

    position: Tensor
    length: Tensor  # of the whole line


# (slice index, states [..., T, D], positions) -> edited states
Intervention = Callable[[int, Tensor, TokenPositions], Tensor]


class NGPT(nn.Module):
    """One model, or a stack of them if `weights` [*run, rows, D] and `gains` have a run axis.

    The parameters are views of those two tensors, so an optimiser can update them all at once.
    An `edit` is part of the model: every forward pass applies it.
    """

    def __init__(
        self, sublayers: Sublayers, levels: int, weights: Tensor, gains: Tensor, edit: Intervention | None = None
    ) -> None:
        super().__init__()
        self.sublayers = sublayers
        self.shape = shape = sublayers.shape
        self.levels = levels
        self.edit = edit
        L = shape.blocks
        embedding, readout, *matrices = weights.split(get_row_counts(shape, levels), -2)
        s_z, *block_gains = gains.unbind(-1)
        attention = partial(Attention, sublayers.apply_attention, head_width=shape.head_width)
        attentions = [attention(matrices[i], block_gains[i]) for i in range(L)]
        mlps = [Mlp(sublayers.apply_mlp, matrices[L + i], block_gains[L + i]) for i in range(L)]
        self.embedding = Layer(sublayers.embed_tokens, embedding)
        self.blocks = nn.ModuleList(map(Block, attentions, mlps, strict=True))
        self.readout = Layer(sublayers.compute_logits, readout, s_z)
        # In the order of `weights` and `gains`:
        self.matrices = [layer.weight for layer in (self.embedding, self.readout, *attentions, *mlps)]
        self.gains = [layer.gain for layer in (self.readout, *attentions, *mlps) if layer.gain is not None]

    W_E = property(lambda self: self.embedding.weight, doc="[V, D]")
    W_U = property(lambda self: self.readout.weight.mT, doc="[D, V]")
    s_z = property(lambda self: self.readout.gain, doc="Multiplies the logits.")

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    def locate_tokens(self, tokens: Tensor) -> TokenPositions:
        """Derive positions from the newlines in `tokens`. A row starts a line; a cut line ends with its last clause."""
        column = torch.arange(tokens.shape[-1], device=tokens.device)
        is_newline = tokens == get_newline_token(self.levels)
        line_start = (column * is_newline.roll(1, -1)).cummax(-1).values
        line_end = torch.where(is_newline, column, column[-1]).flip(-1).cummin(-1).values.flip(-1)
        clause_count = (line_end - line_start) // CLAUSE_LENGTH + 1
        return TokenPositions(column - line_start, clause_count * CLAUSE_LENGTH)

    def compute_state_and_alpha(
        self,
        tokens: Tensor,
        hook: ActivationHook | None = None,
        positions: TokenPositions | None = None,
        axis_count: int = 1,
    ) -> tuple[Tensor, Tensor]:
        """Return the last state [*run, B, T, D] and α [*run, B, slice, axis_count, T] for `tokens` [*run, B, T].

        `hook` receives the states of each slice, after the model's `edit`, and returns their replacement.
        """
        positions = positions or self.locate_tokens(tokens)
        column = torch.arange(tokens.shape[-1], device=tokens.device)
        lookback = torch.minimum(positions.position, column).expand_as(tokens)  # a row may start within a line

        def apply_edit_and_hook(slice_index: int, h: Tensor) -> Tensor:
            if self.edit:
                h = self.edit(slice_index, h, positions)
            return hook(slice_index, h) if hook else h

        h = self.embedding(tokens)
        context = self.sublayers.prepare_attention(lookback)
        combined_hook = apply_edit_and_hook if self.edit else hook
        return self.sublayers.run_blocks(h, self.blocks, context, combined_hook, axis_count)

    def compute_cross_entropy(self, h: Tensor, targets: Targets) -> Tensor:
        """Return the mean cross-entropy [run] of the readout of the last states `h` [run, B, T, D]."""
        return self.sublayers.compute_cross_entropy(h, self.readout.weight, self.s_z, targets)

    def forward(self, tokens: Tensor, hook: ActivationHook | None = None) -> Tensor:
        """Return the logits [*run, B, T, V] for `tokens` [*run, B, T]."""
        h, _ = self.compute_state_and_alpha(tokens, hook)
        logits: Tensor = self.readout(h)
        return logits
