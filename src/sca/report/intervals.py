"""Confidence intervals, significance tests and power estimates."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
lazy from scipy import stats

POWER = 0.8
MAX_SEED_COUNT = 200


def compute_difference_interval(a: pd.Series, b: pd.Series, confidence: float) -> dict[str, Any]:
    """Return the mean of `a` − `b`, which are indexed by seed, with its interval and the name of its `test`.

    Only the shared seeds count, as pairs, if they are at least two and at least half of the smaller sample.
    """
    a, b = a.dropna(), b.dropna()
    seeds = a.index.intersection(b.index)
    if len(seeds) < max(2, min(len(a), len(b)) / 2):
        return compute_welch_interval(a, b, confidence)
    a, b = a.loc[seeds], b.loc[seeds]
    difference, low, high = compute_t_interval(a - b, confidence)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # the differences may be constant
        p = stats.ttest_rel(a, b).pvalue
    if a.var() + b.var() == 0:  # both are at a bound, which says nothing about the noise
        low = high = p = np.nan
    seed_count = estimate_seeds_needed(difference, (a - b).std(), confidence, is_paired=True)
    summary = {"n": len(seeds), "n_other": len(seeds), "difference": difference}
    return summary | {"low": low, "high": high, "p": p, "seeds_needed": seed_count, "test": "paired"}


def compute_welch_interval(a: pd.Series, b: pd.Series, confidence: float) -> dict[str, Any]:
    """Return the difference of means `a` − `b`, ignoring NaN, with a Welch interval if each has two values."""
    a, b = a.dropna(), b.dropna()
    difference = a.mean() - b.mean()
    low = high = p = seed_count = np.nan
    if min(len(a), len(b)) > 1:
        deviation = np.sqrt(a.var() + b.var())
        seed_count = estimate_seeds_needed(difference, deviation, confidence)
        if deviation > 0:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # one side may be constant
                test = stats.ttest_ind(a, b, equal_var=False)
            low, high = test.confidence_interval(confidence)
            p = test.pvalue
    summary = {"n": len(a), "n_other": len(b), "difference": difference, "low": low, "high": high, "p": p}
    return summary | {"seeds_needed": seed_count, "test": "Welch" if np.isfinite(low) else None}


def compute_t_interval(values: pd.Series, confidence: float) -> tuple[float, float, float]:
    """Return (mean, low, high) of `values`, ignoring NaN. The bounds are NaN with fewer than two values."""
    values = values.dropna()
    half_width = stats.t.ppf((1 + confidence) / 2, len(values) - 1) * values.sem() if len(values) > 1 else np.nan
    return values.mean(), values.mean() - half_width, values.mean() + half_width


def _compute_pooled_variance(values: pd.Series, groups: pd.Series) -> tuple[float, int]:
    """Return the variance of `values` about the means of their `groups`, ignoring NaN, and its degrees of freedom."""
    grouped = values.groupby(groups)
    degrees_of_freedom = int((grouped.count() - 1).clip(lower=0).sum())
    return ((values - grouped.transform("mean")) ** 2).sum() / (degrees_of_freedom or np.nan), degrees_of_freedom


def compute_pooled_p_values(values: pd.Series, groups: pd.Series, reference: str) -> pd.Series:
    """Return the two-sided p of each other group's mean against that of `reference`, with the variance of all groups.

    So a group with one value can be tested, if another has several.
    """
    summary = values.groupby(groups, sort=False).agg(["mean", "count"])
    variance, degrees_of_freedom = _compute_pooled_variance(values, groups)
    errors = np.sqrt(variance * (1 / summary["count"] + 1 / summary["count"][reference]))
    t = ((summary["mean"] - summary["mean"][reference]) / errors).drop(reference)
    return pd.Series(2 * stats.t.sf(t.abs(), degrees_of_freedom), t.index)


def adjust_p_values(p_values: pd.Series) -> pd.Series:
    """Return Holm's adjustment of `p_values`, for a choice among several comparisons. NaN stays NaN."""
    ascending = p_values.dropna().sort_values()
    adjusted = (ascending * np.arange(len(ascending), 0, -1)).cummax()
    return adjusted.clip(upper=1).reindex(p_values.index)


def compute_rank_correlation(x: pd.Series, y: pd.Series) -> tuple[float, float]:
    """Return Spearman's correlation of `x` and `y` without their NaN, and its two-sided permutation p-value."""
    pairs = pd.DataFrame({"x": x, "y": y}).dropna().rank()
    if len(pairs) < 3 or pairs.nunique().min() < 2:
        return np.nan, np.nan
    method = stats.PermutationMethod(rng=np.random.default_rng(0))  # the usual approximation fails on few runs
    result = stats.pearsonr(pairs["x"], pairs["y"], method=method)
    return float(result.statistic), float(result.pvalue)


def compute_seed_band(a: pd.Series, b: pd.Series) -> float:
    """Return twice the standard error of the difference between the means of `a` and `b`, with pooled variance."""
    if not (a.count() and b.count()):
        return np.nan
    values = pd.concat([a, b], ignore_index=True)
    variance, _ = _compute_pooled_variance(values, pd.Series(values.index < len(a)))
    return float(2 * np.sqrt(variance * (1 / a.count() + 1 / b.count())))


def compute_wilson_interval(outcomes: pd.Series, confidence: float) -> dict[str, Any]:
    """Return the number of true `outcomes`, and the Wilson interval of their rate."""
    count = int(outcomes.sum())
    n = len(outcomes)
    low, high = stats.binomtest(count, n).proportion_ci(confidence, "wilson") if n else (np.nan, np.nan)
    return {"count": count, "n": n, "low": low, "high": high}


def compute_fisher_p(a: pd.Series, b: pd.Series) -> float:
    """Return the two-sided p-value of Fisher's exact test on the boolean outcomes `a` and `b`."""
    counts = [[int(outcomes.sum()), len(outcomes) - int(outcomes.sum())] for outcomes in (a, b)]
    return float(stats.fisher_exact(counts).pvalue) if len(a) and len(b) else np.nan


def estimate_seeds_needed(difference: float, deviation: float, confidence: float, is_paired: bool = False) -> float:
    """Return the seed count that detects `difference` with probability `POWER`, or inf if above `MAX_SEED_COUNT`.

    `deviation` is the standard deviation of the difference at one seed. Without pairs, that is the root of the sum of
    two conditions' variances.
    """
    if not (np.isfinite(difference) and np.isfinite(deviation)):
        return np.nan
    seed_counts = np.arange(2, MAX_SEED_COUNT + 1)
    degrees_of_freedom = seed_counts - 1 if is_paired else 2 * seed_counts - 2
    quantiles = stats.t.ppf((1 + confidence) / 2, degrees_of_freedom) + stats.t.ppf(POWER, degrees_of_freedom)
    sufficient_counts = seed_counts[abs(difference) * np.sqrt(seed_counts) >= quantiles * deviation]
    return float(sufficient_counts[0]) if len(sufficient_counts) else np.inf
