"""A run's edited model, as a directory that `transformers` opens."""

import shutil
from pathlib import Path
from typing import Any

import pandas as pd

from sca.benchmark.adapter import Adapter
from sca.benchmark.distillation import distill_model
from sca.benchmark.remove import apply_removal, select_labelled_lines
from sca.report.spreadsheets import escape_formulas
from sca.settings.benchmark import DistillationConfig
from sca.settings.components import measurement
from sca.settings.errors import ScaError
from sca.settings.recipe import LabelShares
from sca.tasks.generic.data import select_split
from sca.tasks.generic.scoring import compute_group_losses
from sca.tasks.text.model import TextModel


@measurement("bake", files="model/model.safetensors")
def bake_model(
    output_directory: Path,
    adapter: Adapter,
    removal: tuple[str, dict[str, Any]] | None,
    labels: LabelShares | None,
    distillation: DistillationConfig | None,
    training: Any,
) -> None:
    """Apply `removal` as it is declared, merge any adapter, write the edit into the weights, and save them.

    losses.csv has each group's held-out loss with the removal as hooks, as the report measures it, and as saved.
    """
    if adapter.has_diverged:
        raise ScaError("this run diverged, so it has no model to save.")
    model: TextModel = adapter.load_model()
    if removal:
        model = apply_removal(adapter, model, select_labelled_lines(adapter, labels), *removal)
    if distillation and labels:
        model = distill_model(adapter, model, labels, distillation, training)
    full_edit = {"anchor": {"dose": 1, "sites": model.sites, "axis": None, "direction": None}}
    if model.edits not in ((), (full_edit,)):
        raise ScaError(
            "only an edit along the anchor's direction, at dose 1 and at every slice, can be written into the weights. "
            "This run's removal changes the states at some slices or by another dose, so it exists only as hooks."
        )
    holdout = select_split(model.recipe.task, "holdout")
    hooked_losses = compute_group_losses(model, holdout)
    model.merge_lora()
    if model.anchor and model.edits:
        model.anchor.bake()
    model.edits = ()
    losses = pd.DataFrame({"hooked": hooked_losses, "saved": compute_group_losses(model, holdout)}).reset_index()
    model_directory = output_directory / "model"
    model.network.save_pretrained(model_directory, max_shard_size="1000GB")  # one file, which the rule names
    shutil.copymode(model_directory / "config.json", model_directory / "model.safetensors")  # else only its owner's
    model.tokenizer.save_pretrained(model_directory)
    escape_formulas(losses).to_csv(model_directory / "losses.csv", index=False)
