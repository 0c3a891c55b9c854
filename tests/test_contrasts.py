"""Paired intervals, and contrasts between any two conditions."""

import numpy as np
import pandas as pd
import pytest
from support import FakeResults

from sca.report.analyses import contrasts
from sca.report.intervals import compute_difference_interval, estimate_seeds_needed


def test_the_paired_interval_of_students_sleep_data():
    first = pd.Series([0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0])
    second = pd.Series([1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4])
    interval = compute_difference_interval(second[::-1], first, 0.95)  # pairs are by seed, not by position
    assert [interval[name] for name in ("low", "high", "p")] == pytest.approx([0.70011, 2.45989, 0.002833], rel=1e-4)
    assert estimate_seeds_needed(0.5, 1, 0.95, is_paired=True) == 34  # the textbook value for d = 0.5


@pytest.mark.parametrize(
    ("other_seeds", "seed_deviation", "expected_test"),
    [([0, 1, 2], 0, "paired"), ([1, 2, 3, 4], 5, "paired"), ([3, 4, 5, 6], 5, "Welch")],
)
def test_intervals_cover_the_true_difference_at_the_stated_rate(other_seeds, seed_deviation, expected_test):
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(250):
        seed_effects = rng.normal(0, seed_deviation, 7)
        a, b = (pd.Series(seed_effects + rng.normal(mean, 1, 7)) for mean in (1, 0))
        interval = compute_difference_interval(a[:3], b[other_seeds], 0.8)
        covered.append(interval["low"] < 1 < interval["high"])
    assert interval["test"] == expected_test
    assert np.mean(covered) == pytest.approx(0.8, abs=0.07)  # 2.8 standard errors


def test_any_condition_can_be_the_baseline():
    conditions = {"a": {}, "b": {}, "unpaired": {"seeds": [4, 5, 6]}}
    results = FakeResults(conditions=conditions, sections=[{"contrasts": {"baseline": "a"}}])
    runs = pd.DataFrame({"condition": np.repeat(list(conditions), 3), "seed": [1, 2, 3, 1, 2, 3, 4, 5, 6]})
    spills = [0.1, 0.3, 0.5, 0.11, 0.32, 0.53, 0.11, 0.32, 0.53]
    results.write_table("runs", runs.assign(spill=spills, selective=False, diverged=False))
    table = results.write_table("contrasts", contrasts.compute_contrasts_table(results))
    results.write_table("rates", contrasts.compute_rates_table(results))
    assert list(table["test"]) == ["paired", "Welch"]
    assert table["high"][0] == pytest.approx(0.02 + 4.303 * 0.01 / 3**0.5, abs=1e-5)
    writeup = contrasts.render_section(results)
    assert writeup.headline == "0 of 2 differences from `a` stand out from the noise."
    assert [row[-1] for row in writeup.tables[0].rows] == ["paired", "Welch"]
    results.write_table("runs", runs.assign(eem=spills, diverged=False))
    means = contrasts.compute_condition_means_table(results)
    assert means["eem_high"][0] == pytest.approx(0.3 + 4.303 * 0.2 / 3**0.5, abs=1e-4)
