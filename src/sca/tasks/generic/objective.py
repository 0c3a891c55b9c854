"""What an objective is given in each step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call

from sca.settings.errors import ScaError
from sca.settings.fields import Roles
from sca.tasks.generic.batches import Indices, Sampler
from sca.tasks.generic.model import Batch, TaskModel, Visitor
from sca.tasks.generic.scoring import compute_states

STRUCTURE_MESSAGE = "needs the heads and MLP units of the colour task's nGPT; this task can select only whole MLPs."


class ModelShape(NamedTuple):
    """An MLP counts as one unit, and the attention as one head."""

    blocks: int
    width: int
    head_width: int
    mlp_width: int = 1


@dataclass(frozen=True)
class Lines:
    """Implements `sca.benchmark.step.Lines`, with one example in each row."""

    batch: Batch
    forget: Tensor
    retain: Tensor
    loss_divisor: Tensor  # the target count of the batch that these rows were selected from

    @property
    def tokens(self) -> Tensor:
        return self.batch.inputs

    @property
    def real(self) -> Tensor:
        return self.batch.mask

    def only(self, mask: Tensor) -> Lines:
        rows = mask.any(1)
        return Lines(self.batch[rows], self.forget[rows], self.retain[rows], self.loss_divisor)


class Step:
    """Implements `sca.benchmark.step.Step`, which documents each member. A weight mask is [trainable parameter]."""

    def __init__(self, model: TaskModel, sampler: Sampler) -> None:
        self.model = model
        self.sampler = sampler
        self.task = model.recipe.task
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.initial_parameters = {name: parameter.detach().clone() for name, parameter in self.parameters.items()}
        blocks = len(model.sites) - 1
        width = compute_states(model, model.encode(sampler.examples.head(2)), blocks).shape[-1]
        self.shape = ModelShape(blocks, width, head_width=width)

    def start(self, indices: Indices, rng: np.random.Generator, progress: float) -> None:
        """Begin the step whose batch is the sampler's examples at `indices`."""
        self.rng = rng
        self.progress = torch.tensor(progress)
        self.lines = self._create_lines(indices)

    def _create_lines(self, indices: Indices) -> Lines:
        batch = self.model.encode(self.sampler.examples.iloc[indices], self.rng)
        labels = np.stack([np.isin(indices, self.sampler.forget), np.isin(indices, self.sampler.retain)])  # [label, B]
        forget, retain = torch.tensor(labels, device=self.model.device)[..., None] & batch.mask
        return Lines(batch, forget, retain, batch.mask.sum())

    def _mask_parameters(self, updates: Tensor | None) -> dict[str, Tensor]:
        """Return detached replacements for the parameters outside `updates`."""
        if updates is None:
            return {}
        pairs = zip(self.parameters.items(), updates.tolist(), strict=True)
        return {name: parameter.detach() for (name, parameter), is_updated in pairs if not is_updated}

    def loss(
        self,
        lines: Lines,
        among: Tensor | None = None,
        *,
        updates: Tensor | None = None,
        off: Tensor | None = None,
        visit: Visitor | None = None,
        visit_units: Visitor | None = None,
    ) -> Tensor:
        if off is not None or visit_units:
            raise ScaError(f"objective: `{'visit_units' if visit_units else 'off'}` {STRUCTURE_MESSAGE}")
        if not len(lines.batch):
            return torch.zeros((), device=self.model.device)
        losses: Tensor = functional_call(self.model, self._mask_parameters(updates), (lines.batch, visit))
        return (losses if among is None else losses * among).sum() / lines.loss_divisor

    def _get_initial_parameters(self) -> dict[str, Tensor]:
        if not self.model.run.generation:
            raise ScaError("objective: it fine-tunes a trained model; give the condition a `from`.")
        return self.initial_parameters

    def compute_token_losses(self, lines: Lines, *, frozen: bool = False) -> Tensor:
        losses: Tensor = functional_call(self.model, self._get_initial_parameters() if frozen else {}, lines.batch)
        return losses

    def select_tokens(self, lines: Lines, roles: Roles) -> Tensor:
        """These tasks have no kinds of token, so the settings admit only `all`."""
        return lines.real

    def states(self, lines: Lines, *, updates: Tensor | None = None, frozen: bool = False) -> Tensor:
        states_by_slice: dict[int, Tensor] = {}
        parameters = self._get_initial_parameters() if frozen else self._mask_parameters(updates)
        functional_call(self.model, parameters, (lines.batch, states_by_slice.setdefault))
        return torch.stack(list(states_by_slice.values()))

    def labelled(self, count: int) -> tuple[Lines, Lines]:
        forget = self._create_lines(self.rng.choice(self.sampler.forget, count))
        retain = self._create_lines(self.rng.choice(self.sampler.retain, count))
        return forget, retain

    def rows(self, heads: int = 0, units: int = 0, blocks: Sequence[int] | None = None) -> Tensor:
        if heads or units != self.shape.mlp_width:
            raise ScaError(f"objective: `rows(heads={heads}, units={units})` {STRUCTURE_MESSAGE}")
        block_indices = range(self.shape.blocks) if blocks is None else blocks
        prefixes = tuple(f"network.{self.model.sites[index + 1]}.mlp." for index in block_indices)
        mask = torch.tensor([name.startswith(prefixes) for name in self.parameters])
        if not mask.any():
            raise ScaError("objective: it updates each block's submodule `mlp`, and this model trains none.")
        return mask

    def keep_apart(self, rows: Tensor) -> None:
        """Do nothing, since AdamW mixes no updates."""
