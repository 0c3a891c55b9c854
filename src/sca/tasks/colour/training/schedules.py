"""The schedules of a run, as one table with a row per step."""

from collections.abc import Sequence

import numpy as np

from sca.method.schedules import keyframes
from sca.method.terms import MAX_TEMPERATURE
from sca.settings.fields import resolve_slices
from sca.tasks.colour.data.colours import Array
from sca.tasks.colour.settings.recipe import Recipe, TrainingConfig

PROGRESS_COLUMN, RATE_COLUMN, PULL_COLUMN, POSITION_TAU_COLUMN, SLICE_TAU_COLUMN, EDITED_COLUMN = range(6)  # columns
REPEL_COLUMNS = slice(6, None)  # a weight per slice, already divided by the count of repelled slices


def interpolate_log_temperature(points: Sequence[tuple[float, float]], progress: Array) -> Array:
    """Return the log temperature at `progress`, interpolated in log space between `keyframes` of (progress, τ)."""
    return keyframes([(time, np.log(min(tau, MAX_TEMPERATURE))) for time, tau in points], progress)


def compute_learning_rate(training: TrainingConfig, step: Array) -> Array:
    """Return the rate at `step`: a linear warmup, the peak for a `hold` fraction of the rest, then a cosine decay."""
    warmup = training.warmup * training.steps
    progress_after_warmup = (step - warmup) / (training.total_steps - warmup)
    cosine = (1 + np.cos(np.pi * ((progress_after_warmup - training.hold) / (1 - training.hold)).clip(0, 1))) / 2
    multiplier = np.where(step < warmup, step / max(warmup, 1e-9), cosine)
    return training.rate * (training.rate_floor + (1 - training.rate_floor) * multiplier)


def compute_schedule(recipe: Recipe) -> Array:
    """Return the schedule table [step, column] of `recipe`."""
    step = np.arange(recipe.training.total_steps)
    progress = step / len(step)
    slice_count = recipe.model.blocks + 1
    table = np.zeros((len(step), REPEL_COLUMNS.start + slice_count), np.float32)
    table[:, PROGRESS_COLUMN] = progress
    table[:, RATE_COLUMN] = compute_learning_rate(recipe.training, step)
    if coarse := recipe.training.coarse:
        table[: recipe.training.coarse_steps, RATE_COLUMN] *= coarse.rate
    table[:, [POSITION_TAU_COLUMN, SLICE_TAU_COLUMN]] = 1
    if anchor := recipe.anchor:
        pull = anchor.pull
        matching_factor = len(pull.slices) / slice_count if anchor.matched else 1
        table[:, PULL_COLUMN] = matching_factor * keyframes(pull.weight, progress)
        log_heat = interpolate_log_temperature(pull.heat, progress)
        table[:, POSITION_TAU_COLUMN] = np.exp(interpolate_log_temperature(pull.position_tau, progress) + log_heat)
        table[:, SLICE_TAU_COLUMN] = np.exp(interpolate_log_temperature(pull.slice_tau, progress) + log_heat)
        first_weight, last_weight = keyframes(anchor.repel.weight, progress).T
        by_slice = np.linspace(first_weight, last_weight, slice_count, axis=1)
        repelled = np.isin(np.arange(slice_count), resolve_slices(anchor.repel.slices, slice_count - 1))
        table[:, REPEL_COLUMNS] = matching_factor * by_slice * repelled / repelled.sum()
    if edit_aware := recipe.edit_aware:
        table[recipe.first_edited_step :, EDITED_COLUMN] = edit_aware.loss_weight
    return table
