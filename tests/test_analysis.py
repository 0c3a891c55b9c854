import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from support import FakeResults

from sca.benchmark.analyses.ranking import judge_contrast, judge_probes
from sca.report import intervals
from sca.settings.config import load_config
from sca.tasks.colour.analyses.drops import judge_edit, judge_spill, summarize_doses
from sca.tasks.colour.analyses.landing import judge_landing
from sca.tasks.colour.analyses.mixed_counts import judge_shortfall
from sca.tasks.colour.analyses.published import judge_agreement
from sca.tasks.colour.analyses.published_recipe import list_recipe_deviations


def judge_doses(target, other, headroom=0.5):
    demo, doses = load_config().get_experiment("demo"), [0.25, 0.5, 0.75, 1.0]
    rows = pd.DataFrame(
        {"dose": doses * 3, "op": list("aaaabbbbcccc"), "net": [*target, *other, *[-1] * 4], "room": headroom}
    )
    rows = rows.assign(drop=rows["net"] + 0.1, aimed=rows["op"] == "a")
    return judge_edit(summarize_doses(rows), demo.edits["main"], demo.gates, skill=0.9)


def test_criteria_of_an_edit_that_spills_at_high_doses():
    actual = judge_doses([0.1, 0.2, 0.4, 0.395], [0, 0.02, 0.05, 0.03])
    assert [actual[name] for name in ("removal", "spill", "spill_raw", "reach")] == pytest.approx(
        [0.79, 0.05, 0.15, 0.4]
    )
    assert [actual[name] for name in ("worst_op", "kept", "selective", "grades")] == ["b", True, False, True]


def test_a_dip_fails_grading_and_reach_is_zero_without_a_selective_dose():
    actual = judge_doses([0.1, 0.4, 0.38, 0.4], [0.1] * 4)
    assert (actual["grades"], actual["kept"], actual["reach"]) == (False, True, 0)


def test_nan_meets_no_criterion():
    assert np.isnan(judge_doses([0.1] * 4, [0] * 4, headroom=0.001)["removal"])
    assert not any(judge_doses([np.nan] * 4, [np.nan] * 4)[name] for name in ("kept", "grades"))


@pytest.mark.parametrize(
    ("shortfalls", "verdict"),
    [
        ([0.02, -0.02, 0], "unresolved"),
        ([0.02, 0, 0.01], "pass"),
        ([-0.1, -0.2], "pass"),
        ([0.04, 0.05], "partial"),
        ([0.06, 0.05], "miss"),
        ([0, np.nan], "unresolved"),
    ],
)
def test_shortfall_verdict(shortfalls, verdict):
    assert judge_shortfall(pd.Series(shortfalls), 0.015, 0.05) == verdict


@pytest.mark.parametrize(
    ("landings", "verdict"),
    [([0.408, 0.483, 0.489], "miss"), ([0.5, 0.6], "pass"), ([0.4, 0.6], "unresolved"), ([0.6, np.nan], "unresolved")],
)
def test_landing_verdict(landings, verdict):
    assert judge_landing(pd.Series(landings), 0.5) == verdict


def test_intervals_against_textbook_values():
    assert intervals.compute_seed_band(pd.Series([1, 2, 3]), pd.Series([5, 6, 7])) == pytest.approx(2 * (2 / 3) ** 0.5)
    assert np.isnan(intervals.compute_seed_band(pd.Series([1]), pd.Series([2])))
    interval = intervals.compute_welch_interval(
        pd.Series([1, 2, 3]), pd.Series([5, 6, 7, np.nan]), 0.95
    )  # 4 degrees of freedom: t = 2.776
    assert (interval["difference"], interval["high"]) == pytest.approx((-4, -4 + 2.776 * (2 / 3) ** 0.5), abs=1e-3)
    assert np.isnan(intervals.compute_welch_interval(pd.Series([1]), pd.Series([2, 3]), 0.95)["low"])
    rate = intervals.compute_wilson_interval(pd.Series([True] * 8 + [False] * 2), 0.95)
    assert (rate["low"], rate["high"]) == pytest.approx((0.490, 0.943), abs=1e-3)
    assert intervals.compute_fisher_p(pd.Series([True] * 4), pd.Series([False] * 4)) == pytest.approx(
        2 / 70
    )  # the lady tasting tea


@pytest.mark.parametrize(
    ("removal", "spill", "verdict"),
    [
        ((1, 2), (-1, 1), "wins"),
        ((-1, 1), (1, 2), "loses"),
        ((1, 2), (1, 2), "trades"),
        ((np.nan,) * 2, (-1, 1), "unresolved"),
    ],
)
def test_a_contest_of_methods(removal, spill, verdict):
    assert judge_contrast(*({"low": low, "high": high} for low, high in (removal, spill))) == verdict


@pytest.mark.parametrize(
    ("raw", "net", "verdict", "reason"),
    [
        (0.01, 0.02, "clean", ""),
        (0.1, 0.03, "spills", ""),
        (0.011, 0.028, "unresolved", "the controls gain"),
        (0.05, 0, "unresolved", "costs the controls"),
        (0.001, np.nan, "unresolved", "no control"),
        (np.nan, np.nan, "unresolved", "no scores"),
    ],
)
def test_a_spill_verdict_needs_raw_and_net_to_agree(raw, net, verdict, reason):
    actual, actual_reason = judge_spill(raw, net, 0.02)
    assert actual == verdict
    assert reason in actual_reason and bool(reason) == bool(actual_reason)


@pytest.mark.parametrize(
    ("removal", "intervals", "verdict"),
    [
        (0.9, [(0.02, 0.1), (-0.1, 0)], "hidden"),
        (0.9, [(-0.02, 0.005), (-0.1, 0)], "gone"),
        (0.9, [(-0.02, 0.1), (-0.1, 0)], "unresolved"),
        (0.9, [(np.nan, np.nan)] * 2, "unresolved"),
        (0.1, [(0.02, 0.1)] * 2, "not removed"),
    ],
)
def test_hidden_or_gone(removal, intervals, verdict):
    excess = [{"low": low, "high": high} for low, high in intervals]
    assert judge_probes(removal, excess, load_config().get_experiment("demo").gates) == verdict


@pytest.mark.parametrize(
    ("actual_range", "expected"),
    [((0.3, 0.39), "agrees"), ((0.3, 0.35), "lower"), ((0.55, 0.6), "higher"), ((np.nan,) * 2, "undefined")],
)
def test_agreement_with_a_published_range(actual_range, expected):
    assert judge_agreement(*actual_range, (0.41, 0.49), 0.04) == expected


def test_only_deviations_from_the_published_recipe_are_listed():
    paper = load_config(scale="paper")
    names = [name for name in paper.names if not name.startswith("language")]
    deviations = {name: list(list_recipe_deviations(paper.get_experiment(name))) for name in names}
    differing = {name: paths for name, paths in deviations.items() if paths}
    assert differing == {"edit-aware": ["anchor.redraw"], "two-ops": ["task.concept"], "late": ["training.length"]}
    shorter = load_config(scale="paper", recipe={"training": {"steps": 100}}).get_experiment("ex2.2.22")
    assert list_recipe_deviations(shorter) == {"training.steps": ("100", "52800")}
    assert list_recipe_deviations(load_config().get_experiment("ex2.2.18"))["training.coarse.levels"] == ("3", "none")


def test_importing_an_analysis_loads_no_plotting_library():
    program = """
import sys
from sca.cache import registry
functions = [table.function for table in registry.list_components("table", "colour").values()]
print(sorted({"matplotlib", "seaborn", "torch"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_a_condition_without_a_control_has_undefined_control_values():
    results = FakeResults(seeds=[1, 2], conditions={"a": {}, "b": {}})
    values = pd.Series([1.0, 2.0, 3.0, 4.0], pd.MultiIndex.from_product([["a", "b"], [1, 2]]))
    np.testing.assert_array_equal(results.get_control_values(values, values.index), np.full(4, np.nan), strict=True)
