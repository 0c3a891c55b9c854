"""Sparse Concept Anchoring as plain functions on tensors. Start reading here.

`terms` has the two losses that anchor a concept to an axis, and `edits` the interventions along that axis.
`pseudo_labels` chooses the examples on which edit-aware training also trains the edited model.
"""

from sca.method.edits import add, edit, remove, swap, unit
from sca.method.pseudo_labels import assign_pseudo_labels, update_labelled_sums
from sca.method.terms import alignment, miss, pull, repulsion, soft_minimum

__all__ = [
    "add",
    "alignment",
    "assign_pseudo_labels",
    "edit",
    "miss",
    "pull",
    "remove",
    "repulsion",
    "soft_minimum",
    "swap",
    "unit",
    "update_labelled_sums",
]
