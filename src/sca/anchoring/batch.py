"""The labels and the mask of one batch, validated against its forward pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sca.settings.errors import ScaError


class Batch(NamedTuple):
    """`labels` is [example, concept] or [example, token, concept], and false where `mask` [example, token] is.

    If the model's rows are packed, `layout` [example, token] is true on their tokens; otherwise a row is an example.
    """

    labels: Tensor
    mask: Tensor | None
    layout: Tensor | None

    @property
    def is_labelled(self) -> Tensor:
        """[example, concept]: whether the example, or any of its tokens, has the label."""
        return self.labels.any(1) if self.labels.ndim == 3 else self.labels

    def restrict(self, mask: Tensor | None) -> Batch:
        """Return the batch with `mask`, and without the labels that it leaves no token."""
        if mask is None:
            return self
        is_kept = mask[..., None] if self.labels.ndim == 3 else mask.any(1, keepdim=True)
        return Batch(self.labels & is_kept, mask, self.layout)


def create_layout(example_starts: Tensor) -> Tensor:
    """Return [example, token], true on the tokens of each example that `example_starts` [row, token] delimits."""
    if not example_starts[:, 0].all():
        raise ScaError("example_starts: expected true at the first token of every row.")
    lengths = example_starts.flatten().cumsum(0).bincount()[1:]  # [example]
    return torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]


def unpack_rows(values: Tensor, layout: Tensor | None) -> Tensor:
    """Return `values` [row, token, ...] as [example, token, ...], padded with zeros."""
    if layout is None:
        return values
    return values.new_zeros(*layout.shape, *values.shape[2:]).index_put(
        (layout.to(values.device),), values.flatten(0, 1)
    )


def _list_names(label: Any) -> list[str] | None:
    """Return the names in one example's `label`, or None if it is numeric."""
    if label is None or (isinstance(label, float) and np.isnan(label)):  # a table's missing value
        return []
    if isinstance(label, str):
        return [label]
    is_names = isinstance(label, list | tuple | set) and all(isinstance(name, str) for name in label)
    return list(label) if is_names else None


def encode_names(labels: Any, concepts: Sequence[str]) -> Any:
    """Return booleans [example, concept] if each of `labels` is a name, a list of names or None; else `labels`."""
    if isinstance(labels, Tensor) or not np.iterable(labels):
        return labels
    name_lists = []
    for label in labels:
        if (names := _list_names(label)) is None:
            return labels
        name_lists.append(names)
    return torch.tensor([[concept in names for concept in concepts] for names in name_lists])


def parse_booleans(value: Any, name: str) -> Tensor:
    """Return `value` as a boolean tensor. An error message starts with `name`."""
    try:
        tensor = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ScaError(f"{name}: expected a boolean tensor; {error}") from None
    if tensor.dtype == torch.bool:
        return tensor
    invalid_values = tensor[(tensor != 0) & (tensor != 1)]
    if len(invalid_values):
        raise ScaError(f"{name}: expected booleans, or 0 and 1, got {invalid_values[0].item()}.")
    return tensor.bool()


def _parse_token_flags(value: Any, name: str, features: list[Tensor]) -> Tensor:
    flags = parse_booleans(value, name)
    for site_features in features:
        if flags.shape != site_features.shape[:2]:
            expected = f"[batch, token] = {list(site_features.shape[:2])}"
            raise ScaError(f"{name}: expected {expected}, as in the last pass, got {list(flags.shape)}.")
    return flags.to(features[-1].device)


def parse_batch(labels: Any, mask: Any, example_starts: Any, features: list[Tensor], concepts: Sequence[str]) -> Batch:
    """Validate the arguments of `Anchor.loss` against each site's `features`, [row, token, ...]."""
    row_count, token_count, _ = features[-1].shape
    concept_count = len(concepts)
    mask = None if mask is None else _parse_token_flags(mask, "mask", features)
    layout = None
    if example_starts is not None:
        layout = create_layout(_parse_token_flags(example_starts, "example_starts", features))
        mask = layout if mask is None else unpack_rows(mask, layout)
    example_count = row_count if layout is None else len(layout)

    labels = parse_booleans(encode_names(labels, concepts), "labels").to(features[-1].device)
    shape = labels.shape
    # With one concept, `labels` may omit that dimension.
    if concept_count == 1 and shape in ((example_count,), (row_count, token_count)) and shape != (example_count, 1):
        labels = labels[..., None]
    if labels.shape == (example_count, concept_count):
        return Batch(labels, None, layout).restrict(mask)
    if all(labels.shape == (*site_features.shape[:2], concept_count) for site_features in features):
        return Batch(unpack_rows(labels, layout), None, layout).restrict(mask)
    raise ScaError(
        f"labels: expected [batch, concept] = {[example_count, concept_count]} or [batch, token, concept] = "
        f"{[row_count, token_count, concept_count]}, as in the last pass, got {list(shape)}."
    )
