"""The direction in which a pretrained model already encodes each concept, fitted while it is fine-tuned.

One direction serves every site, and it is orthogonal to the other examples' mean state and to the attention sinks at
each. So the removal is a plain projection: it brings the concept to the others' level, leaves the sinks as they are,
and can be written into the weights exactly. A direction and a level for each site could not be.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from sca.anchoring.batch import Batch, unpack_rows
from sca.settings.errors import ScaError

SUM_DECAY = 0.98  # per labelled example, for every class alike, so that a drift of all the states cancels
SINK_NORM_RATIO = 5  # a token is a sink if its norm exceeds this multiple of the median at any site, as the first does
FIXED_CLASS_COUNT = 2  # the classes are the other examples, the sinks, and then each concept


def sum_over_processes(values: Tensor) -> Tensor:
    """Return the sum of `values` over a distributed run's processes, which must all call this."""
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(values)
    return values


def find_sinks(states: list[Tensor]) -> Tensor:
    """Return whether each token [row, token] of `states`, each [row, token, D], is an attention sink."""
    shapes = {tuple(h.shape) for h in states}
    if len(shapes) > 1:
        raise ScaError(
            f"sites: direction_init='mean_difference' needs states of one shape, got {sorted(shapes)}. "
            "Choose sites on one residual stream, or set direction_init='axis'."
        )
    norms = torch.stack([h.norm(dim=-1).float().to(states[-1].device) for h in states])  # [site, row, token]
    medians = norms.where(norms > 0, torch.nan).flatten(1).nanmedian(1).values  # padding may be 0
    return (norms > SINK_NORM_RATIO * medians[:, None, None]).any(0)


class DirectionFitter:
    """Running sums of the states by class, on the CPU. Every process of a distributed run has the same."""

    def __init__(self) -> None:
        self.sums = torch.zeros(0)  # [class, site, D + 1]; the last entry is the token count

    def update(self, states: list[Tensor], batch: Batch, is_negative: Tensor) -> tuple[Tensor, Tensor]:
        """Add `states`, each [row, token, D], and return masks [example, token] of the tokens to pull and to repel.

        `is_negative` is [concept, example]. Unlabelled examples of a concept are not repelled.
        """
        is_sink = unpack_rows(find_sinks(states).to(batch.labels.device), batch.layout)
        mask = ~is_sink if batch.mask is None else batch.mask & ~is_sink
        # With token labels every example may have a label, so a labelled example's other tokens count as negative.
        is_known = (is_negative.T.to(mask.device) | batch.is_labelled).all(1, keepdim=True)  # [example, 1]
        has_label = batch.labels.any(-1).view(len(mask), -1)
        is_other = mask & is_known & ~has_label
        self._accumulate(states, batch, is_other, is_sink)
        return mask, is_other

    @torch.no_grad()
    def _accumulate(self, states: list[Tensor], batch: Batch, is_other: Tensor, is_sink: Tensor) -> None:
        """Update the sums. `is_other` and `is_sink` are [example, token]."""
        concept_count, width = batch.labels.shape[-1], states[0].shape[-1]
        if width < FIXED_CLASS_COUNT * len(states) + concept_count:
            raise ScaError(f"sites: {len(states)} are too many for a mean difference at width {width}; give fewer.")
        labels = batch.labels.view(len(is_other), -1, concept_count)
        if batch.mask is not None:
            labels = labels & batch.mask[..., None]
        membership = torch.cat([is_other[..., None], is_sink[..., None], labels & ~is_sink[..., None]], -1)
        membership = membership.flatten(0, 1) if batch.layout is None else membership[batch.layout]  # [token, class]
        with torch.autocast(membership.device.type, enabled=False):
            weights = membership.T.float()
            sums = torch.stack([weights @ h.flatten(0, 1).to(weights) for h in states], 1)  # [class, site, D]
        counts = weights.sum(1)[:, None, None].expand(-1, len(states), 1)
        sums = sum_over_processes(torch.cat([sums, counts], -1)).cpu()
        labelled_count = sum_over_processes(batch.is_labelled.sum()).item() / concept_count
        self.sums = sums + SUM_DECAY**labelled_count * self.sums if len(self.sums) else sums

    def _compute_means(self) -> Tensor:
        return (self.sums[..., :-1] / self.sums[..., -1:]).nan_to_num().double()  # [class, site, D]

    def project(self, vectors: Tensor) -> Tensor:
        """Return `vectors` [..., D] less their parts along the other examples' and the sinks' mean states."""
        fixed = F.normalize(self._compute_means()[:FIXED_CLASS_COUNT].flatten(0, 1), dim=-1)  # [vector, D]
        return vectors.double() - vectors.double() @ torch.linalg.pinv(fixed, rtol=1e-6) @ fixed

    def compute_directions(self, device: torch.device) -> Tensor | None:
        """Return unit vectors [concept, D], with zeros for a concept that has had no label; or None without data."""
        if not len(self.sums) or not self.sums[0].any():
            return None
        # The projection also subtracts the others' mean. Norms grow with depth, so each site is normalised.
        differences = F.normalize(self.project(self._compute_means()[FIXED_CLASS_COUNT:]), dim=-1).mean(1)
        # In the dual basis, each concept's direction is orthogonal to the other concepts' differences.
        directions = F.normalize(torch.linalg.pinv(differences).T, dim=-1)
        return (directions * differences.any(1, keepdim=True)).to(device, torch.float32)

    def state_dict(self) -> dict[str, Any]:
        """Return the state as lists."""
        return {"sums": self.sums.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore `state`, as `state_dict` returned it."""
        self.sums = torch.tensor(state["sums"])
