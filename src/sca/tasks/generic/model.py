"""A task's network with its anchor and its edits."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sca import method
from sca.anchoring.anchor import Anchor
from sca.anchoring.sites import extract_states, get_submodules, replace_states
from sca.settings.errors import ScaError, prefix_errors
from sca.settings.fields import Slices, resolve_slices
from sca.tasks.checkpoint import BaseCheckpoint
from sca.tasks.protocol import get_task

PADDING = -100  # a target that is not scored
CONCEPT = "concept"  # the anchor's name for the group, whose own name may be any text
Visitor = Callable[[int, Tensor], Tensor]  # takes a slice's index and states [B, T, D], and returns their replacement


@dataclass(frozen=True, eq=False)
class Batch:
    """`inputs` [B, ...] are for the network, and `targets` [B, T] are class indices or `PADDING`."""

    inputs: Tensor
    targets: Tensor

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, indices: Any) -> Batch:
        return Batch(self.inputs[indices], self.targets[indices])

    @property
    def mask(self) -> Tensor:
        """[B, T]: whether each target is scored."""
        return self.targets != PADDING


class TaskModel(nn.Module):
    """The model of `run`. `sites` names the submodules of `network` that output slices 0, 1, and so on.

    `edits` are applied in each pass. Each is JSON: keyword arguments of `Anchor.edit` under `anchor`, or else a
    fitted eraser with its `slice` and `dose`.
    """

    first_position: ClassVar[int] = 0  # earlier positions are not anchored, erased or probed
    libraries: ClassVar[tuple[str, ...]] = ("numpy",)  # besides torch; a checkpoint records their versions

    def __init__(self, run: Any, network: nn.Module, sites: Any) -> None:
        super().__init__()
        self.run = run
        self.recipe = run.recipe
        self.network = network
        self.sites = list(get_submodules(network, sites, "sites"))
        self.anchor: Anchor | None = None
        self.edits: tuple[dict[str, Any], ...] = ()

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return next(self.parameters()).device

    def encode(self, examples: pd.DataFrame, rng: np.random.Generator | None = None) -> Batch:
        """Return `examples` on the model's device. `rng` is given in training, for random augmentation."""
        raise NotImplementedError

    def compute_logits(self, inputs: Tensor) -> Tensor:
        """Return the output [B, T, class] of `network`."""
        raise NotImplementedError

    def run_sites(self, inputs: Tensor) -> None:
        """Run at least the part of `network` that has the sites."""
        self.compute_logits(inputs)

    def attach_anchor(self) -> Anchor:
        """Hook the recipe's anchor into `network`. Without one, the anchor serves only to edit the first axis."""
        options = self.recipe.anchor.options if self.recipe.anchor else {"direction_init": "axis"}
        self.anchor = Anchor(self.network, self.sites, [CONCEPT], steps=self.recipe.training.steps, **options)
        return self.anchor

    def resolve_slices(self, slices: Slices) -> tuple[int, ...]:
        """Return the indices into `sites` that the setting `slices` selects."""
        with prefix_errors("slices: "):
            return resolve_slices(slices, len(self.sites) - 1)

    def copy_with_edits(self, *edits: dict[str, Any]) -> Self:
        """Return a model that shares this one's weights, and applies `edits` too."""
        edited = copy.copy(self)
        edited.edits = (*self.edits, *edits)
        return edited

    def copy_with_anchor_edit(self, edit: Any, dose: float) -> Self:
        """Return `copy_with_edits` for one of the experiment's edits."""
        sites = [self.sites[index] for index in self.resolve_slices(edit.slices)]
        options = {"dose": dose, "sites": sites, "axis": edit.axis, "direction": edit.direction}
        return self.copy_with_edits({"anchor": options})

    def _run_site_hook(self, index: int, visit: Visitor | None, module: nn.Module, inputs: Any, output: Any) -> Any:
        states = extract_states(output, self.sites[index])
        h = states.reshape(len(states), -1, states.shape[-1])  # [B, T, D]
        for edit in self.edits:
            if edit.get("slice") == index:
                reads, writes, centre = (h.new_tensor(edit[name]) for name in ("reads", "writes", "centre"))
                is_edited = torch.arange(h.shape[1], device=h.device) >= self.first_position
                h = method.remove(h, writes, edit["dose"] * is_edited[:, None], reads, centre @ reads)
        if visit:
            h = visit(index, h)
        return replace_states(output, h.reshape(states.shape))

    @contextmanager
    def apply_edits(self, visit: Visitor | None = None) -> Iterator[None]:
        """Apply `edits`, and then `visit`, in each pass of `network` within the block."""
        with ExitStack() as hooks:
            for edit in self.edits:
                if self.anchor and "anchor" in edit:
                    hooks.enter_context(self.anchor.edit(**edit["anchor"]))
            if visit or self.edits:
                for index, site in enumerate(self.sites):
                    hook = partial(self._run_site_hook, index, visit)
                    hooks.enter_context(self.network.get_submodule(site).register_forward_hook(hook))
            yield

    def forward(self, batch: Batch, visit: Visitor | None = None) -> Tensor:
        """Return the cross-entropy [B, T] of each target in nats, which is 0 at padding."""
        with self.apply_edits(visit):
            logits = self.compute_logits(batch.inputs)
        losses = F.cross_entropy(logits.flatten(0, 1), batch.targets.flatten(), ignore_index=PADDING, reduction="none")
        return losses.view_as(batch.targets)

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the mean cross-entropy of the targets of `batch`."""
        losses: Tensor = self(batch)
        return losses.sum() / batch.mask.sum()

    def get_state_mask(self, batch: Batch) -> Tensor:
        """Return [B, T]: whether the states at each position are anchored, erased and probed."""
        return batch.mask & (torch.arange(batch.mask.shape[1], device=self.device) >= self.first_position)

    def get_trained_arrays(self) -> dict[str, np.ndarray]:
        """Return copies of the trainable parameters and of the persistent buffers. With LoRA, that is the adapter."""
        tensors: dict[str, Tensor] = {name: p for name, p in self.network.named_parameters() if p.requires_grad}
        persistent_names = self.network.state_dict().keys()
        tensors |= {name: buffer for name, buffer in self.network.named_buffers() if name in persistent_names}
        return {name: tensor.numpy(force=True).copy() for name, tensor in tensors.items()}

    def load_weights(self, checkpoint: BaseCheckpoint) -> None:
        """Replace the tensors of `network` that `checkpoint` has."""
        if missing_names := self.get_trained_arrays().keys() - checkpoint.arrays.keys():
            raise ScaError(f"the checkpoint has no weight {min(missing_names)!r}; a library may have renamed it.")
        names = checkpoint.arrays.keys() & self.network.state_dict().keys()
        self.network.load_state_dict({name: torch.tensor(checkpoint.arrays[name]) for name in names}, strict=False)


def create_initial_model(run: Any) -> TaskModel:
    """Return the model of `run` before training. Its weights depend only on the seed and the model's settings."""
    task: Any = get_task(run.recipe.task.name)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(run.seed)
        model: TaskModel = task.build_model(run)
    return model


def create_model(checkpoint: BaseCheckpoint) -> TaskModel:
    """Return the model in `checkpoint`, in evaluation mode."""
    model = create_initial_model(checkpoint.run)
    model.load_weights(checkpoint)
    anchor = model.attach_anchor()
    if anchor_state := checkpoint.about.get("anchor"):
        anchor.load_state_dict(anchor_state)
    model.edits = tuple(checkpoint.about.get("edits", ()))
    return model.eval()
