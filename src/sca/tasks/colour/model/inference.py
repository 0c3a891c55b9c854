"""Inference of one model on independent contexts."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sca.tasks.colour.data.colours import Array
from sca.tasks.colour.data.contexts import QUERY_EQUALS, tokenize_contexts
from sca.tasks.colour.model.ngpt import NGPT, Intervention, TokenPositions

BATCH_TOKEN_COUNTS = {"cpu": 2**12, "cuda": 2**17}  # by device type


@dataclass(frozen=True)
class InferenceOutput:
    """A model's answers and states on some contexts."""

    probabilities: Array  # [context, colour]: the softmax at the query `=`, sliced to colours, not renormalised
    states: Array  # [context, slice, role, axis]: the first `axis_count` components of each state, its α


def _pack_lines(model: NGPT, lines: Tensor) -> tuple[tuple[Tensor, ...], TokenPositions]:
    """Return `lines` [context, role, ...] as batches [row, T, ...], and the positions [T] of a row's tokens."""
    context_count, length = lines.shape[:2]
    # Attention never crosses lines, so several can share a row to reach the back end's `row_multiple`.
    lines_per_row = math.lcm(length, model.sublayers.row_multiple) // length
    padding = lines[:1].repeat_interleave(-context_count % lines_per_row, 0)
    rows = torch.cat([lines, padding]).unflatten(0, (-1, lines_per_row)).flatten(1, 2).to(model.device)
    positions = TokenPositions(torch.arange(length, device=model.device).repeat(lines_per_row), torch.tensor(length))
    batch_size = max(1, BATCH_TOKEN_COUNTS.get(model.device.type, 2**12) // rows.shape[1])
    return rows.split(batch_size), positions


def _compute_answers(model: NGPT, h: Tensor, length: int) -> Array:
    """Return the probabilities [line, colour] from the last states `h` [row, T, D] of lines of `length` tokens."""
    logits = model.readout(h[:, length + QUERY_EQUALS :: length]).flatten(0, 1)
    probabilities: Array = logits.softmax(-1)[:, : model.levels**3].cpu().numpy()
    return probabilities


@torch.no_grad()
def run_inference(
    model: NGPT, contexts: Array, edit: Intervention | None = None, axis_count: int = 1
) -> InferenceOutput:
    """Run `model` on `contexts` [context, k + 1, 3] under `edit`, keeping the first `axis_count` state components."""
    tokens = torch.from_numpy(tokenize_contexts(contexts, model.levels)).long()
    context_count, length = tokens.shape
    batches, positions = _pack_lines(model, tokens)

    def apply_edit(slice_index: int, h: Tensor) -> Tensor:
        return edit(slice_index, h, positions) if edit else h

    probabilities = []
    states = []
    for batch in batches:
        h, alpha = model.compute_state_and_alpha(batch, apply_edit if edit else None, positions, axis_count)
        probabilities.append(_compute_answers(model, h, length))
        line_alpha = alpha.unflatten(-1, (-1, length))  # [row, slice, axis, line, role]
        states.append(line_alpha.permute(0, 3, 1, 4, 2).flatten(0, 1).cpu().numpy())
    return InferenceOutput(np.concatenate(probabilities)[:context_count], np.concatenate(states)[:context_count])


@torch.no_grad()
def resume_inference(model: NGPT, unedited_states: Array, edit: Intervention, first_slice: int) -> Array:
    """Return the probabilities [context, colour] under an `edit` that acts from `first_slice` on.

    The earlier blocks do not run. `unedited_states` [context, slice, role, D] is from `run_inference` with every axis.
    """
    context_count, _, length, _ = unedited_states.shape
    batches, positions = _pack_lines(model, torch.from_numpy(unedited_states[:, first_slice]))

    def apply_edits(offset: int, h: Tensor) -> Tensor:
        if model.edit and offset:  # `unedited_states` already has the model's own edit
            h = model.edit(first_slice + offset, h, positions)
        return edit(first_slice + offset, h, positions)

    probabilities = []
    for h in batches:
        context = model.sublayers.prepare_attention(positions.position.expand(h.shape[:2]))
        last_states, _ = model.sublayers.run_blocks(h, model.blocks[first_slice:], context, apply_edits, 1)
        probabilities.append(_compute_answers(model, last_states, length))
    return np.concatenate(probabilities)[:context_count]
