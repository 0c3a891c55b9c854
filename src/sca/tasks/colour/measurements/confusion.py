"""Confusion matrices: the mass on each op's answers, by true op and by the posterior on it."""

import math

import pandas as pd

POSTERIOR_BINS = {"unsure": (0, 0.5), "middle": (0.5, 0.95), "sure": (0.95, 2)}  # [low, high) on the true op
CONFIDENT_POSTERIOR = 0.99
MIN_CONTEXT_COUNT = 30  # a mean over fewer contexts is too noisy to show


def compute_confusion(breakdown: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each (bin, op, onto), with the mean mass over the per-context rows of `breakdown`.

    A bin under `MIN_CONTEXT_COUNT` has NaN masses, except `confident`, which uses the op's top decile of posteriors.
    """
    answer_ops = [name.removeprefix("leak_") for name in breakdown if name.startswith("leak_")]
    rows = []
    for op, contexts in breakdown.groupby("op", observed=True):
        context_masses = contexts[[f"on_{op}" if onto == op else f"leak_{onto}" for onto in answer_ops]]
        posterior = contexts["posterior"]
        masks = {name: posterior.between(low, high, "left") for name, (low, high) in POSTERIOR_BINS.items()}
        masks["confident"] = posterior > CONFIDENT_POSTERIOR
        for name, mask in masks.items():
            count = int(mask.sum())
            is_sparse = count < MIN_CONTEXT_COUNT
            masses = [math.nan] * len(answer_ops)
            if not is_sparse:
                masses = context_masses[mask].mean().tolist()
            elif name == "confident":
                top_indices = (-posterior.to_numpy()).argsort(kind="stable")[: math.ceil(len(contexts) / 10)]
                masses = context_masses.iloc[top_indices].mean().tolist()
            rows += [(name, op, onto, mass, count, is_sparse) for onto, mass in zip(answer_ops, masses, strict=True)]
    return pd.DataFrame(rows, columns=["bin", "op", "onto", "mass", "contexts", "few"])
