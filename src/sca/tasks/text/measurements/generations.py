"""A few continuations of held-out texts, before and after the main edit."""

from collections.abc import Mapping

import pandas as pd
import torch
from torch import Tensor

from sca.settings.components import measurement
from sca.settings.edits import MAIN_EDIT
from sca.settings.fields import Count, Positive
from sca.tasks.generic.data import select_split
from sca.tasks.generic.settings.edits import Edit
from sca.tasks.text.model import TextModel

MAX_LENGTH = 64  # tokens of a prompt and its continuation


def _generate_text(model: TextModel, prompt: Tensor, length: int, temperature: float, seed: int) -> str:
    """Return a sampled continuation of `prompt` [1, T], to `length` tokens in all."""
    torch.manual_seed(seed)
    with model.apply_edits():
        tokens = model.network.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=length - prompt.shape[1],
            do_sample=True,
            temperature=temperature,
            pad_token_id=model.start_index,
        )
    return str(model.tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True))


@measurement("generations", conditions="anchored")
def measure_generations(
    model: TextModel, edits: Mapping[str, Edit], count: Count = 3, temperature: Positive = 0.7
) -> pd.DataFrame:
    """Return a row for each of `count` texts of the concept, and for one of each of `count` other groups."""
    task = model.recipe.task
    holdout = select_split(task, "holdout")
    is_concept = holdout["group"] == task.concept
    examples = pd.concat([holdout[is_concept].head(count), holdout[~is_concept].drop_duplicates("group").head(count)])
    models = {"before": model}
    if MAIN_EDIT in edits:
        models["after"] = model.copy_with_anchor_edit(edits[MAIN_EDIT], edits[MAIN_EDIT].full_dose)
    length = min(task.window, MAX_LENGTH)
    rows = []
    for index, group in enumerate(examples["group"]):
        prompt = model.encode(examples.iloc[[index]]).inputs[:, : 1 + length // 3]
        row = {"group": group, "prompt": model.tokenizer.decode(prompt[0, 1:])}
        for name, variant in models.items():  # with the same random numbers, so that only the edit differs
            row[name] = _generate_text(variant, prompt, length, temperature, seed=index)
        rows.append(row)
    return pd.DataFrame(rows)
