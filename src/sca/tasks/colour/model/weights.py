"""Initial values of a model's weights and gains."""

import torch
from torch import Tensor

from sca.tasks.colour.model.checkpoint import get_row_counts
from sca.tasks.colour.model.reference import normalise_vectors
from sca.tasks.colour.settings.recipe import ModelConfig


def create_initial_weights(shape: ModelConfig, levels: int, seed: int) -> Tensor:
    """Return weights [rows, D] drawn uniformly and normalised by row. The readout is a copy of the embedding."""
    row_counts = get_row_counts(shape, levels)
    generator = torch.Generator().manual_seed(seed)
    weights = normalise_vectors(torch.rand(sum(row_counts), shape.width, generator=generator) * 2 - 1)
    embedding, readout, *_ = weights.split(row_counts)
    readout.copy_(embedding)
    return weights


def create_initial_gains(shape: ModelConfig) -> Tensor:
    """Return the gains [1 + 2L]: s_z, each s_qk, then each s_u."""
    s_qk = shape.sharpen * shape.head_width**0.5
    s_u = shape.width**0.5
    return torch.tensor([1.0] + [s_qk] * shape.blocks + [s_u] * shape.blocks)


def get_gain_units(shape: ModelConfig) -> Tensor:
    """Return each gain's scale [1 + 2L]. The optimiser updates gain / scale, so it multiplies the learning rate."""
    return shape.width**0.5 * torch.tensor([1.0] + [shape.head_width**0.5] * shape.blocks + [1.0] * shape.blocks)
