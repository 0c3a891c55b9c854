"""Concept labels through Hugging Face's data collators, and through TRL's packing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sca.anchoring.batch import encode_names, parse_booleans
from sca.settings.errors import ScaError

LABEL_COLUMN = "concept_labels"
STARTS_COLUMN = "example_starts"  # of a packed row: true on each example's first token
MASK_COLUMN = "example_mask"  # of a packed batch: false on padding
ANCHOR_COLUMNS = (LABEL_COLUMN, STARTS_COLUMN, MASK_COLUMN)


def _encode_example_label(label: Any, concepts: Sequence[str]) -> Tensor | None:
    """Return one example's `label` as booleans [concept], or None if it labels each token."""
    flags = parse_booleans(encode_names([label], concepts)[0], LABEL_COLUMN)
    return flags.flatten() if flags.numel() == len(concepts) else None


def expand_label(example: dict[str, Any], concepts: Sequence[str]) -> dict[str, Any]:
    """Return the anchor's columns of a tokenized `example` with an entry for each token, so that they can be packed."""
    flags = _encode_example_label(example[LABEL_COLUMN], concepts)
    if flags is None:
        raise ScaError(f"{LABEL_COLUMN}: packing needs a label for each example, got one for each token.")
    token_count = len(example["input_ids"])
    return {LABEL_COLUMN: [flags.tolist()] * token_count, STARTS_COLUMN: [index == 0 for index in range(token_count)]}


def _collate_packed(rows: list[dict[str, Any]], shape: torch.Size) -> dict[str, Tensor]:
    """Return the anchor's columns for input IDs of `shape`: `rows` padded on the right, or concatenated into one."""
    starts = [torch.as_tensor(row[STARTS_COLUMN]).index_fill(0, torch.tensor(0), True) for row in rows]
    labels = [torch.as_tensor(row[LABEL_COLUMN])[flags] for row, flags in zip(rows, starts, strict=True)]
    if shape[0] != len(rows):
        starts = [torch.cat(starts)]
    mask = torch.arange(shape[1]) < torch.tensor([len(flags) for flags in starts])[:, None]
    padded_starts = torch.zeros_like(mask).masked_scatter(mask, torch.cat(starts))
    return {LABEL_COLUMN: torch.cat(labels), STARTS_COLUMN: padded_starts, MASK_COLUMN: mask}


@dataclass
class LabelCollator:
    """Runs `collator` without the anchor's columns, which it may drop or refuse, and adds them back in training."""

    collator: Callable[[list[Any]], Any]
    concepts: Sequence[str]
    is_training: bool

    def __call__(self, rows: list[Any]) -> Any:
        if LABEL_COLUMN not in rows[0]:
            return self.collator(rows)
        is_packed = STARTS_COLUMN in rows[0]
        labels = [] if is_packed else [_encode_example_label(row[LABEL_COLUMN], self.concepts) for row in rows]
        example_labels = [label for label in labels if label is not None]
        if self.is_training and len(example_labels) < len(labels):  # only `collator` can pad token labels
            return self.collator(rows)
        batch = self.collator([{key: value for key, value in row.items() if key not in ANCHOR_COLUMNS} for row in rows])
        if not self.is_training:
            return batch
        if is_packed or ("input_ids" in batch and len(batch["input_ids"]) != len(rows)):
            rows = rows if is_packed else [expand_label(row, self.concepts) for row in rows]
            return dict(batch) | _collate_packed(rows, batch["input_ids"].shape)
        return dict(batch) | {LABEL_COLUMN: torch.stack(example_labels)}
