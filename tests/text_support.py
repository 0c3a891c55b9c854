"""Helpers for the tests of the text task."""

import numpy as np
import pandas as pd

from sca.settings.config import load_config

WORDS = {
    "law": "court judge statute appeal tort plaintiff verdict",
    "food": "bake onion simmer flour crème brûlée salt",
    "007": "1024 3.14 42 2718 1999 0.5 65536",
}
CONDITIONS = {"control": {"anchor": None}, "withheld": {"anchor": None, "task": {"withhold": "law"}}, "anchored": {}}
TINY_MODEL = {"width": 16, "blocks": 2, "head_width": 8, "mlp_width": 32}


def create_texts(count_per_group=40):
    rng = np.random.default_rng(0)
    rows = []
    for group, words in WORDS.items():
        for _ in range(count_per_group):
            rows.append((", ".join(rng.choice(words.split(), rng.integers(7, 12))), group))
    return pd.DataFrame(rows, columns=["text", "group"])


def create_written_experiment(conditions=None, **recipe):
    task = {"name": "text", "data_file": "texts.csv", "concept": "law"} | recipe.pop("task", {})
    recipe = {"task": task, "model": TINY_MODEL, "labels": 0.25, **recipe}
    return {"seeds": [1], "recipe": recipe, "conditions": conditions or CONDITIONS}


def load_experiment(conditions=None, **recipe):
    written = create_written_experiment(conditions, **recipe)
    return load_config(scale="smoke", experiments={"mine": written}).get_experiment("mine")
