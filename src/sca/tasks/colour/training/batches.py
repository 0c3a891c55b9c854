"""Windows of the packed corpus, with their targets and labels.

Random numbers are a hash of the seed and the step, with no generator state. So a run gets the same batches
in any stack, on any device and after any interruption.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sca.tasks.colour.data.colours import Array, compute_level_probabilities
from sca.tasks.colour.data.contexts import CLAUSE_LENGTH, EQUALS_OFFSET, get_vocabulary_size
from sca.tasks.colour.data.datasets import Corpus
from sca.tasks.colour.data.ops import compute_op_results
from sca.tasks.colour.settings.recipe import Run
from sca.tasks.colour.settings.task_config import TaskConfig, get_line_length

WINDOW_STREAM, LABEL_STREAM, FIXED_LABEL_STREAM, LABELLED_LINE_STREAM = range(4)  # random streams


class Batch(NamedTuple):
    """Each field starts with [run, B], after a step axis if several steps were drawn at once."""

    tokens: Tensor  # [T]
    position: Tensor  # [T]: each token's index in its line
    length: Tensor  # [T]: the length of its line
    target: Tensor  # [T]: see `Targets`
    line: Tensor  # [T]: the index of its line within the window
    op: Tensor  # [line]
    labelled: Tensor  # [line, concept]
    is_complete: Tensor  # [line]: whether it lies entirely within the window
    context: Tensor  # [line]: its index in the run's corpus
    table: Tensor | None  # [run, rows, V]: see `Targets`

    def select_step(self, step: int) -> Batch:
        """Return the batch at index `step` of the step axis."""
        return Batch._make(None if field is None else field[step] for field in self)


def get_own_targets(batch: Batch) -> Tensor:
    """Return `batch.target` with each answer's own token, since an exact target there is a mixture over the ops.

    The last column is undefined if it is an `=`.
    """
    is_equals = batch.position % CLAUSE_LENGTH == EQUALS_OFFSET
    return torch.where(is_equals, batch.tokens.roll(-1, -1), batch.target)


def draw_uniform(seed: Tensor, stream: int, counter: Tensor) -> Tensor:
    """Return a number in [0, 1) for each `counter`, by SplitMix64's mixing function in signed 64-bit arithmetic."""
    z = (seed * 4 + stream) * -7046029254386353131 + counter
    for shift, factor in ((30, -4658895280553007687), (27, -7723592293110705685), (31, 1)):
        z = (z ^ ((z >> shift) & ((1 << 64 - shift) - 1))) * factor
    return (z & (2**40 - 1)).double() / 2**40


def _pad_axis(array: Array, axis: int, size: int) -> Array:
    """Return `array` with zeros appended along `axis`, up to `size`."""
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, size - array.shape[axis])
    return np.pad(array, padding) if array.shape[axis] < size else array


class Sampler:
    """Draws batches from the corpora of a stack, which are concatenated on its device."""

    def __init__(self, runs: Sequence[Run], corpora: Mapping[TaskConfig, Corpus], device: torch.device) -> None:
        self.training = runs[0].recipe.training
        self.levels = runs[0].recipe.task.levels
        tasks = list(dict.fromkeys(run.recipe.task for run in runs))
        task_corpora = [corpora[task] for task in tasks]

        def concatenate_arrays(arrays: Iterable[Array], dtype: Any = None) -> Tensor:
            first, *others = arrays
            joined = np.concatenate([first, *others], dtype=dtype) if others else np.asarray(first, dtype)  # no copy
            return torch.from_numpy(joined).to(device)

        def create_run_tensor(values: Iterable[Any], dtype: torch.dtype = torch.long) -> Tensor:
            return torch.tensor(list(values), dtype=dtype, device=device).view(-1, 1, 1)

        lengths = np.concatenate([get_line_length(corpus.examples.astype(int)) for corpus in task_corpora])
        line_starts = np.concatenate([[0], lengths.cumsum()])
        line_of_clause = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths // CLAUSE_LENGTH)
        self.line_of_clause = torch.from_numpy(line_of_clause).to(device)
        self.line_start = torch.from_numpy(line_starts).to(device)
        self.tokens = concatenate_arrays(corpus.tokens for corpus in task_corpora)
        self.op = concatenate_arrays(corpus.op for corpus in task_corpora)
        if self.training.targets == "exact":  # op sets are padded to one size with ops of weight 0
            op_count = max(len(task.ops) for task in tasks)
            self.sources = concatenate_arrays(_pad_axis(corpus.sources, 1, op_count) for corpus in task_corpora)
            results = [_pad_axis(compute_op_results(task.grammar), 2, op_count)[None] for task in tasks]
            self.results = concatenate_arrays(results, np.float32)  # [task, a, b, op, 3]

        recipes = [run.recipe for run in runs]
        task_indices = np.array([tasks.index(recipe.task) for recipe in recipes])
        first_lines = np.cumsum([0] + [task.contexts for task in tasks])
        first_validation_lines = first_lines[:-1] + [task.training_contexts for task in tasks]
        self.task_index = create_run_tensor(task_indices)
        self.first_line = create_run_tensor(first_lines[task_indices])
        self.corpus_start = create_run_tensor(line_starts[first_lines[task_indices]])
        self.validation_start = create_run_tensor(line_starts[first_validation_lines[task_indices]])
        self.corpus_end = create_run_tensor(line_starts[first_lines[task_indices + 1]])
        concepts = [[recipe.task.ops.index(op) for op in recipe.task.concepts] for recipe in recipes]
        self.concept_ops = torch.tensor(concepts, device=device)[:, None, None]  # [run, 1, 1, concept]
        self.seed = create_run_tensor(run.seed for run in runs)
        # A fork draws other windows than its parent did, and keeps the same fixed labels.
        self.draw_seed = create_run_tensor(run.seed + (run.generation << 32) for run in runs)
        self.starts_at_line = create_run_tensor([recipe.training.batches == "lines" for recipe in recipes], torch.bool)
        label_rates = [recipe.anchor.label_rate if recipe.anchor else recipe.labels or 0 for recipe in recipes]
        self.label_rate = create_run_tensor(label_rates, torch.float64)
        redraws = [bool(recipe.anchor and recipe.anchor.redraw) for recipe in recipes]
        self.redraws_labels = create_run_tensor(redraws, torch.bool)

    def draw_batches(self, steps: Tensor, validation: bool = False) -> Batch:
        """Return the batches of `steps` [step], from each corpus's training lines or else its `validation` lines."""
        B, T = self.training.windows, self.training.window
        window = steps.view(-1, 1, 1, 1) * B + torch.arange(B, device=steps.device)[:, None]
        low = self.validation_start if validation else self.corpus_start
        high = self.corpus_end if validation else self.validation_start
        fraction = draw_uniform(self.draw_seed, WINDOW_STREAM, window)
        start = low + (fraction * (high - low - T)).long()  # [step, run, B, 1]
        first_line = self.line_of_clause[start // CLAUSE_LENGTH].long()
        return self.read_windows(torch.where(self.starts_at_line, self.line_start[first_line], start), window)

    def read_windows(self, start: Tensor, window: Tensor) -> Batch:
        """Return the windows at token indices `start` [step, run, B, 1]. `window` is the counter for redrawn labels."""
        T = self.training.window
        column = torch.arange(T, device=start.device)
        slot = torch.arange(T // get_line_length(1) + 2, device=start.device)  # the most lines that a window overlaps
        first_line = self.line_of_clause[start // CLAUSE_LENGTH].long()
        token_index = start + column
        line = self.line_of_clause[token_index // CLAUSE_LENGTH].long()
        line_start = self.line_start[line]
        position = token_index - line_start
        length = self.line_start[line + 1] - line_start

        is_present = first_line + slot <= line[..., -1:]
        lines = torch.minimum(first_line + slot, line[..., -1:])
        is_complete = (self.line_start[lines] >= start) & (self.line_start[lines + 1] <= start + T)
        context = lines - self.first_line
        redrawn = draw_uniform(self.draw_seed, LABEL_STREAM, window * len(slot) + slot)
        fixed = draw_uniform(self.seed, FIXED_LABEL_STREAM, context)
        has_label = is_present & (torch.where(self.redraws_labels, redrawn, fixed) < self.label_rate)
        op = self.op[lines]
        labelled = has_label[..., None] & (op[..., None] == self.concept_ops)

        tokens = self.tokens[token_index].long()
        target = self.tokens[token_index + 1].long()
        table = None
        if self.training.targets == "exact":
            target, table = self._compute_exact_targets(start, token_index, target)
        return Batch(tokens, position, length, target, line - first_line, op, labelled, is_complete, context, table)

    def _compute_exact_targets(self, start: Tensor, token_index: Tensor, next_token: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `index` and `table` of `Targets`. Row 0 is uniform over colours; each `=` has a further row."""
        B, T = token_index.shape[-2:]
        V = get_vocabulary_size(self.levels)
        colour_count = self.levels**3
        rows_per_window = -(-T // CLAUSE_LENGTH)
        first_clause = (start + CLAUSE_LENGTH - 1 - EQUALS_OFFSET) // CLAUSE_LENGTH  # of each window's first `=`
        clause = (first_clause + torch.arange(rows_per_window, device=start.device)).clamp(max=len(self.sources) - 1)
        a = self.tokens[clause * CLAUSE_LENGTH].long()
        b = self.tokens[clause * CLAUSE_LENGTH + 2].long()
        # With the clause axes last, every product below vectorises over long contiguous rows.
        weights = self.sources[clause].movedim(-1, 0).contiguous()  # [op, *clause]
        results = self.results[self.task_index, a, b].movedim((-2, -1), (0, 1)).contiguous()  # [op, channel, *clause]
        levels = torch.arange(self.levels, device=token_index.device).view(-1, 1, 1, 1, 1)
        answer = weights.new_zeros(*[self.levels] * 3, *clause.shape)  # [red, green, blue, *clause]
        op_mass = weights.new_zeros(clause.shape)
        # Sum the ops sequentially, so that padding does not affect rounding.
        for weight, result in zip(weights, results, strict=True):
            red, green, blue = compute_level_probabilities(result[:, None], levels)  # each [level, *clause]
            answer.addcmul_((weight * red)[:, None, None], green[:, None] * blue)
            op_mass += weight
        cube_noise = (1 - op_mass).clamp(min=0) / colour_count
        answer = answer.flatten(0, 2).add_(cube_noise).flatten(-2)  # [colour, step, run, B × row]
        table = answer.new_empty(*answer.shape[1:3], 1 + B * rows_per_window, V)
        table[..., 0, :colour_count] = 1 / colour_count
        table[..., 1:, :colour_count] = answer.movedim(0, -1)
        table[..., colour_count:] = 0

        first_row = 1 + torch.arange(B, device=start.device)[:, None] * rows_per_window
        row = first_row + token_index // CLAUSE_LENGTH - first_clause
        offset = token_index % CLAUSE_LENGTH
        precedes_operand = (offset == 1) | (offset == CLAUSE_LENGTH - 1)
        return torch.where(offset == EQUALS_OFFSET, V + row, torch.where(precedes_operand, V, next_token)), table
