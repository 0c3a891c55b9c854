"""Hugging Face's Trainer, with an anchor. Only this module needs `transformers`."""

import copy
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.data import Sampler
from transformers import Trainer, TrainerCallback
lazy from trl import pack_dataset

from sca.anchoring.anchor import Anchor
from sca.anchoring.batch import create_layout, encode_names, unpack_rows
from sca.anchoring.collation import (
    ANCHOR_COLUMNS,
    LABEL_COLUMN,
    MASK_COLUMN,
    STARTS_COLUMN,
    LabelCollator,
    expand_label,
)
from sca.anchoring.sampler import LabelledBatches
from sca.anchoring.sites import find_hf_models, unwrap_module
from sca.anchoring.storage import read_state_file
from sca.settings.errors import ScaError

IGNORE_INDEX = -100  # a target that has no loss


class _FlattenedSampler(Sampler[int]):
    """Yields the indices of `batches`. The Trainer rebatches them at the same size, and shards the batches."""

    def __init__(self, batches: LabelledBatches) -> None:
        self.batches = batches
        self.set_epoch = batches.set_epoch

    def __len__(self) -> int:
        return len(self.batches) * self.batches.batch_size

    def __iter__(self) -> Iterator[int]:
        return (index for batch in self.batches for index in batch)


class _LabelCheck(TrainerCallback):
    """Raises an error after an epoch without a labelled example."""

    def __init__(self, anchor: Anchor) -> None:
        self.anchor = anchor

    def on_epoch_end(self, *arguments: Any, **options: Any) -> None:
        self.anchor.check_labels_seen()


def _has_decoder_sites(anchor: Anchor) -> bool:
    """Return whether the sites are in the decoder of an encoder-decoder model, whose tokens are the targets."""
    sites = set(anchor.hooks.modules.values())
    for model in find_hf_models(anchor.module, sites)[:1]:
        if model.config.is_encoder_decoder and not sites <= set(model.get_encoder().modules()):
            if not sites <= set(model.get_decoder().modules()):
                raise ScaError("sites: expected all in the encoder or all in the decoder, as their masks differ.")
            return True
    return False


def _select_inputs(inputs: dict[str, Any], indices: Tensor) -> dict[str, Any]:
    """Return the model's inputs for the examples with `indices`, with one example in each row."""
    if STARTS_COLUMN not in inputs:
        example_count = len(inputs[LABEL_COLUMN])
        return {
            name: value[indices] if isinstance(value, Tensor) and value.shape[:1] == (example_count,) else value
            for name, value in inputs.items()
            if name not in ANCHOR_COLUMNS
        }
    layout = create_layout(inputs[STARTS_COLUMN])
    token_count = int(layout[indices].sum(1).max())
    mask, input_ids, labels = (
        unpack_rows(inputs[name], layout)[indices, :token_count] for name in (MASK_COLUMN, "input_ids", "labels")
    )
    return {"input_ids": input_ids, "attention_mask": mask.long(), "labels": labels.where(mask, IGNORE_INDEX)}


class AnchorTrainer(Trainer):
    """Adds the anchor's loss and the edited model's in training, and logs, saves and resumes the anchor.

    Each training example has `concept_labels`. With `labelled`, the same labels for the whole training set,
    every batch holds a labelled example of each concept. It can precede TRL's `SFTTrainer` as a base class.
    """

    def __init__(self, *arguments: Any, anchor: Anchor, labelled: Any = None, **options: Any) -> None:
        self.anchor = anchor  # `SFTTrainer.__init__` prepares the dataset
        self.labelled = encode_names(labelled, anchor.concepts)
        self._labelled_counts: list[float] | None = None
        self._has_decoder_sites = _has_decoder_sites(anchor)
        super().__init__(*arguments, **options)
        if not set(anchor.hooks.modules.values()) <= set(self.model.modules()):
            raise ScaError("anchor: its module is not part of the model to be trained.")
        self.add_callback(_LabelCheck(anchor))

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        # The Trainer drops every other column.
        self._signature_columns += [name for name in ANCHOR_COLUMNS if name not in self._signature_columns]

    def _prepare_dataset(self, dataset: Any, processor: Any, args: Any, packing: bool, *arguments: Any) -> Any:
        """Override `SFTTrainer`'s, whose packing drops every column but the tokens."""
        if not packing or LABEL_COLUMN not in next(iter(dataset)):
            return super()._prepare_dataset(dataset, processor, args, packing, *arguments)
        unpacked_args = copy.copy(args)
        unpacked_args.max_length = None  # the packing strategy decides what is truncated
        dataset = super()._prepare_dataset(dataset, processor, unpacked_args, False, *arguments)
        dataset = dataset.map(expand_label, fn_kwargs={"concepts": self.anchor.concepts}, remove_columns=LABEL_COLUMN)
        dataset = dataset.select_columns(["input_ids", "labels", LABEL_COLUMN, STARTS_COLUMN])
        return pack_dataset(dataset, args.max_length, args.packing_strategy)

    def _get_dataloader(self, *arguments: Any, is_training: bool = False, **options: Any) -> Any:
        with patch.object(self, "data_collator", LabelCollator(self.data_collator, self.anchor.concepts, is_training)):
            return super()._get_dataloader(*arguments, is_training=is_training, **options)

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        if self.labelled is None:
            return super()._get_train_sampler(train_dataset)
        example_count = len(train_dataset or self.train_dataset)
        if len(self.labelled) != example_count:
            raise ScaError(f"labelled: expected {example_count} rows, as in train_dataset, got {len(self.labelled)}.")
        return _FlattenedSampler(LabelledBatches(self.labelled, self._train_batch_size, self.args.seed))

    def get_batch_samples(self, *arguments: Any) -> Any:
        """Return one optimiser step's micro-batches, and count their labels if the anchor keeps no running mean."""
        batches, item_count = super().get_batch_samples(*arguments)
        if batches and LABEL_COLUMN in batches[0] and not self.anchor.options.balance:
            shape = (-1, len(self.anchor.concepts))
            labels = [batch[LABEL_COLUMN].view(len(batch[LABEL_COLUMN]), *shape).any(1) for batch in batches]
            self._labelled_counts = (torch.cat(labels).sum(0) / len(batches)).tolist()
        return batches, item_count

    def _get_mask(self, inputs: dict[str, Any]) -> Tensor | None:
        if not self._has_decoder_sites:
            return inputs.get(MASK_COLUMN, inputs.get("attention_mask"))
        return inputs.get("decoder_attention_mask", inputs["labels"] != IGNORE_INDEX)

    def _is_loss_divided(self, item_count: Any) -> bool:
        """Return whether the task's loss is a sum over the whole optimiser step's `item_count`, and not a mean."""
        if self.loss_is_scaled_for_ga is not None:
            return bool(self.loss_is_scaled_for_ga)
        return (self.model_accepts_loss_kwargs and item_count is not None) or self.compute_loss_func is not None

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Return the task's loss, plus the anchor's and the edited model's in training mode."""
        model_inputs = {name: value for name, value in inputs.items() if name not in ANCHOR_COLUMNS}
        result = super().compute_loss(model, model_inputs, return_outputs, num_items_in_batch=num_items_in_batch)
        if not model.training:
            return result
        if LABEL_COLUMN not in inputs:
            raise ScaError(f"each training example needs `{LABEL_COLUMN}`, and the data collator must keep it.")
        anchor, labels = self.anchor, inputs[LABEL_COLUMN]
        anchor.objective.steps = anchor.options.steps or self.state.max_steps * self.args.gradient_accumulation_steps
        anchor_loss = anchor.loss(
            labels,
            self._get_mask(inputs),
            example_starts=inputs.get(STARTS_COLUMN),
            labelled_counts=self._labelled_counts,
        )
        is_divided = self._is_loss_divided(num_items_in_batch)
        if is_divided and not anchor.options.balance:  # a balanced loss follows the task's scale
            anchor_loss = anchor_loss / self.current_gradient_accumulation_steps

        def compute_task_loss(indices: Tensor) -> Tensor:
            # The base class's, so that this pass stays out of TRL's metrics; unwrapped, as DDP expects one pass a step.
            loss = Trainer.compute_loss(
                self, unwrap_module(model), _select_inputs(inputs, indices), num_items_in_batch=num_items_in_batch
            )
            return loss * (len(labels) / len(indices) if is_divided else 1)

        loss = (result[0] if return_outputs else result) + anchor_loss + anchor.compute_edited_loss(compute_task_loss)
        return (loss, result[1]) if return_outputs else loss

    def log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        """Log `logs`, with the anchor's metrics beside the training loss."""
        super().log(logs | self.anchor.get_metrics() if "loss" in logs else logs, *arguments, **options)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write the weights and anchor.json to `output_dir`."""
        super().save_model(output_dir, _internal_call)
        if self.args.should_save:
            self.anchor.save(output_dir or self.args.output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint:
            self.anchor.load_state_dict(read_state_file(checkpoint)[1])
