"""The search for the fastest rate of relearning, and the tables that follow from known curves."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import FakeResults

from sca.benchmark.analyses import relearning
from sca.benchmark.relearn import FineTune, list_record_steps, search_rates

CONDITIONS = {
    "control": {"anchor": None},
    "withheld": {"anchor": None, "task": {"withhold": "difference"}},
    "anchor": {"labels": 0.2},
    "fitted": {"anchor": None, "labels": 0.2, "removal": "leace"},
    "filter": {"anchor": None, "labels": 0.2, "objective": "filter"},
}


@pytest.mark.parametrize(("fitted_others_eem", "fitted_verdict"), [(0.59, "later"), (0.4, "later, but damaged")])
def test_steps_to_recover_follow_from_known_curves(fitted_others_eem, fitted_verdict):
    results = FakeResults(conditions=CONDITIONS)
    steps = np.array([0, 1, 10, 100])
    slopes = {"withheld": 0.007, "anchor": 0.1, "fitted": 0.001}  # of recovery per step, at the better rate
    for condition, seed in results.experiment.runs:
        slope = slopes.get(condition.name, 0) * (1 + (seed - 2) / 100)
        initial_recovery = 0 if condition.name in slopes else 1
        unasked_slope = slope if condition.name == "anchor" else 0
        curves = []
        for corpus, rate, curve_slope in [
            ("ordinary", 1, slope / 2),
            ("ordinary", 2, slope),
            ("other ops", 2, unasked_slope),
        ]:
            recovery = initial_recovery + curve_slope * steps
            curve = {"corpus": corpus, "rate": rate, "step": steps, "eem": 0.1 + 0.5 * recovery, "recovery": recovery}
            curves.append(pd.DataFrame(curve).assign(fastest=rate == 2))
        others_eem = fitted_others_eem if condition.name == "fitted" else 0.6
        records = pd.concat(curves).assign(null=0.1, others_eem=others_eem)
        results.write_table(f"runs/{condition.name}/{seed}/relearning.csv", records)
    results.write_table("relearning", relearning.compute_relearning_table(results))
    results.write_table("recovery", relearning.compute_recovery_table(results))
    table = results.write_table("recovery-times", relearning.compute_recovery_times_table(results)).set_index(
        "condition"
    )
    assert table.loc["anchor", ["steps_50", "steps_90"]].tolist() == pytest.approx([5, 9])
    assert table.loc["withheld", ["steps_50", "steps_90"]].tolist() == pytest.approx([0.5 / 0.007, np.inf])
    assert list(table.loc[["anchor", "fitted", "filter"], "verdict"]) == ["sooner", fitted_verdict, "not removed"]
    assert table.at["anchor", "steps_ratio"] == pytest.approx(0.07)
    results.write_table("removals", pd.DataFrame({"condition": ["anchor", "fitted"], "is_hook": [True, False]}))
    writeup = relearning.render_section(results)
    assert writeup.more[0].startswith("With `anchor`, the removal is only a hook")
    assert writeup.more[1].startswith("On 3 runs of `anchor`, the fastest rate is the highest or the lowest")
    assert writeup.headline == "After 1 of 2 removals, `difference` is relearned sooner than if it had never been seen."
    assert re.fullmatch(
        "Half is back in a median of 5.0 to over .* steps, against 71 for a model that never saw it.", writeup.finding
    )
    assert writeup.more[-1].endswith("alone brings it back on 3 of 6 runs that had lost it, of `anchor`.")
    assert np.isnan(table.at["filter", "unasked"])  # it never lost the op


@given(st.floats(-4, 3), st.floats(3, 300))
def test_the_rate_search_brackets_the_fastest_rate_and_stops_slower_ones_early(best_exponent, fewest_steps):
    steps = list_record_steps(800)

    def get_half_step(rate):
        return fewest_steps * (1 + (np.log(rate) / np.log(3) - best_exponent) ** 2)

    def start_fine_tune(rate):
        return FineTune(rate, ({"step": step, "recovery": step / get_half_step(rate) / 2} for step in steps))

    rate, records = search_rates(start_fine_tune, [1 / 3, 1, 3])
    assert get_half_step(rate) == pytest.approx(min(get_half_step(3.0**exponent) for exponent in range(-9, 9)))
    last_steps = records.groupby("rate")["step"].max()
    assert last_steps.index.min() < rate < last_steps.index.max() and last_steps[rate] == 800
    assert last_steps.drop(rate).max() <= 1.7 * get_half_step(1)
