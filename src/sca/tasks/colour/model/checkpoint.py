"""The colour task's checkpoints, whose arrays are `weights` and `gains`."""

from dataclasses import dataclass

lazy import torch

from sca.settings.errors import ScaError
from sca.tasks.checkpoint import BaseCheckpoint
from sca.tasks.colour.data.contexts import get_vocabulary_size
from sca.tasks.colour.settings.recipe import ModelConfig, Run


def get_row_counts(shape: ModelConfig, levels: int) -> list[int]:
    """Return the rows of each part of `weights` [rows, D]: embedding, readout, each attention, and then each MLP."""
    return [get_vocabulary_size(levels)] * 2 + [4 * shape.width] * shape.blocks + [2 * shape.mlp_width] * shape.blocks


@dataclass(frozen=True)
class Checkpoint(BaseCheckpoint):
    """An nGPT's settings and weights at one step."""

    task_name = "colour"
    run_type = Run
    run: Run

    def to_tensors(self, device: str = "cpu") -> tuple[torch.Tensor, torch.Tensor]:
        """Return a copy of the weights and the gains on `device`, as `NGPT` takes them."""
        shape = self.run.recipe.model
        row_count = sum(get_row_counts(shape, self.run.recipe.task.levels))
        for name, expected in (("weights", (row_count, shape.width)), ("gains", (1 + 2 * shape.blocks,))):
            array = self.arrays.get(name)
            if array is None or array.shape != expected or array.dtype != "float32":
                raise ScaError(
                    f"the checkpoint is damaged: its settings call for float32 `{name}` of shape {expected}."
                )
        return torch.tensor(self.arrays["weights"], device=device), torch.tensor(self.arrays["gains"], device=device)
