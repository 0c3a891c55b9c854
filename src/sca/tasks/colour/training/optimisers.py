"""Adam and Muon, over a stack's weights [run, rows, D] and gains [run, gain]."""

import torch
from torch import Tensor

from sca.tasks.colour.data.contexts import get_vocabulary_size
from sca.tasks.colour.model.reference import Sublayers
from sca.tasks.colour.model.weights import get_gain_units
from sca.tasks.colour.settings.recipe import Recipe

NEWTON_SCHULZ_COEFFICIENTS = [(3.4445, -4.775, 2.0315)] * 5  # Muon's quintic (Jordan et al., 2024)


def orthogonalise_update(update: Tensor, sublayers: Sublayers) -> Tensor:
    """Return `update` [..., rows, D] with the singular values of each matrix near 1."""
    return sublayers.run_newton_schulz(update.flatten(0, -3), NEWTON_SCHULZ_COEFFICIENTS).view(update.shape)


def orthogonalise_row_groups(update: Tensor, row_mask: Tensor, sublayers: Sublayers) -> Tensor:
    """Orthogonalise the rows of `update` in `row_mask` [matrix, rows, 1], and separately the other rows.

    Each group is scaled so that a row's update has the norm that it would have in the whole matrix.
    """
    rows, D = update.shape[-2:]
    groups = torch.stack([row_mask, ~row_mask])[:, None]  # [group, 1, matrix, rows, 1]
    scale = (groups.sum(-2, keepdim=True).clamp(min=D) / max(rows, D)).sqrt()
    return (orthogonalise_update(update * groups, sublayers) * scale).sum(0)


def project_onto_channels(gradient: Tensor) -> Tensor:
    """Project `gradient` [..., red, green, blue, D] onto the sums of one function of each channel."""
    by_red = gradient.mean((-3, -2), keepdim=True)
    by_green = gradient.mean((-4, -2), keepdim=True)
    by_blue = gradient.mean((-4, -3), keepdim=True)
    return by_red + by_green + (by_blue - 2 * by_red.mean(-4, keepdim=True))


class Optimiser:
    """Updates a stack's weights and gains in place, and renormalises every row of the weights."""

    def __init__(self, recipe: Recipe, sublayers: Sublayers, weights: Tensor, gains: Tensor) -> None:
        self.training = recipe.training
        self.shape = recipe.model
        self.sublayers = sublayers
        self.levels = recipe.task.levels
        self.weights = weights
        self.gains = gains
        self.gain_units = get_gain_units(self.shape).to(gains.device)
        self.table_rows = 2 * get_vocabulary_size(self.levels)  # the embedding and the readout
        self.adam_rows = weights.shape[1] if self.training.optimiser == "adam" else self.table_rows
        self.row_rates = torch.ones(self.adam_rows, 1, device=weights.device)
        self.row_rates[: self.table_rows] = self.training.table_rate
        self.isolated_rows: Tensor | None = None  # a mask [rows] of those that Muon orthogonalises separately
        self.moments = {
            "weights_mean": torch.zeros_like(weights),
            "weights_square": torch.zeros_like(weights[:, : self.adam_rows]),
            "gains_mean": torch.zeros_like(gains),
            "gains_square": torch.zeros_like(gains),
        }

    def __call__(self, dweights: Tensor, dgains: Tensor, rate: Tensor, step: Tensor) -> None:
        """Apply one update at each run's learning `rate` [run]. `step` counts from 0."""
        beta1, beta2 = self.training.betas
        bias1 = 1 - beta1 ** (step + 1.0)
        bias2 = 1 - beta2 ** (step + 1.0)

        def compute_adam_update(gradient: Tensor, mean: Tensor, square: Tensor) -> Tensor:
            square.lerp_(gradient * gradient, 1 - beta2)
            return mean / (square / bias2).sqrt_().add_(self.training.epsilon).mul_(bias1)

        dgains = dgains * self.gain_units
        mean = self.moments["gains_mean"].lerp_(dgains, 1 - beta1)
        update = compute_adam_update(dgains, mean, self.moments["gains_square"])
        self.gains.sub_(rate[:, None] * self.gain_units * update)

        if self.training.smoothing:  # a colour occurs few times per step, so it shares the gradient of similar ones
            tables = dweights[:, : self.table_rows].unflatten(1, (2, -1))
            cube = tables[:, :, : self.levels**3].unflatten(2, (self.levels,) * 3)
            cube.add_(project_onto_channels(cube), alpha=self.training.smoothing)
        mean = self.moments["weights_mean"].lerp_(dweights, 1 - beta1)
        rate = rate.view(-1, 1, 1)
        rows = slice(self.adam_rows)
        update = compute_adam_update(dweights[:, rows], mean[:, rows], self.moments["weights_square"])
        self.weights[:, rows].sub_(rate * self.row_rates * update)
        if self.training.optimiser == "muon":
            first_mlp_row = self.table_rows + 4 * self.shape.blocks * self.shape.width
            self._apply_muon(dweights, rate, slice(self.table_rows, first_mlp_row), self.shape.width)
            self._apply_muon(dweights, rate, slice(first_mlp_row, None), self.shape.mlp_width)
        norms = torch.linalg.vector_norm(self.weights, dim=-1, keepdim=True)
        self.weights.mul_(norms.clamp_(min=1e-12).reciprocal_())  # an ablated unit has rows of zeros

    def _apply_muon(self, dweights: Tensor, rate: Tensor, rows: slice, matrix_rows: int) -> None:
        """Update the `rows` of the weights, which are consecutive matrices [matrix_rows, D]."""
        nesterov = torch.lerp(dweights[:, rows], self.moments["weights_mean"][:, rows], self.training.betas[0])
        matrices = nesterov.unflatten(1, (-1, matrix_rows))
        if self.isolated_rows is None:
            update = orthogonalise_update(matrices, self.sublayers)
        else:
            row_mask = self.isolated_rows[rows].view(-1, matrix_rows, 1)
            update = orthogonalise_row_groups(matrices, row_mask, self.sublayers)
        scale = (matrix_rows / self.shape.width) ** 0.5
        self.weights[:, rows].sub_(update.flatten(1, 2).to(rate.dtype).mul_(rate * scale))
