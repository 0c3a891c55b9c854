"""The benchmark: its settings, its tables from known scores, and a plugin's method in it."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, FakeResults, build_report, get_run_key, get_upstream_keys

import sca
from sca.benchmark.analyses import ranking, removals, rivals
from sca.benchmark.tuning import select_candidate
from sca.settings.config import load_config
from sca.tasks.colour import task as colour_task
from sca.tasks.colour.analyses import late, take_up
from sca.workflow.job_keys import Project

CONTROL = {"anchor": None}
WITHHELD = {"anchor": None, "task": {"withhold": "difference"}}
METHODS = {
    "control": CONTROL,
    "withheld": WITHHELD,
    "anchor": {"labels": 0.2},
    "fitted": {"anchor": None, "labels": 0.2, "removal": "leace", "tries": 4},
    "tuned": {"anchor": None, "labels": 0.2, "objective": "gradient-difference", "from": "control"},
    "filter": {"anchor": None, "labels": 0.2, "objective": "filter"},
}
# By condition: EEM before the removal, EEM after it on each op, and the probes' AUC. The target null scores 0.1.
SCORES = {
    "control": (0.6, [0.6, 0.6, 0.6], 0.99),
    "withheld": (0.6, [0.62, 0.62, 0.1], 0.9),
    "anchor": (0.595, [0.595, 0.585, 0.2], 0.9),
    "fitted": (0.6, [0.6, 0.595, 0.1], 0.97),
    "tuned": (0.3, [0.6, 0.4, 0.1], 0.9),
    "filter": (0.6, [0.6, 0.6, 0.55], 0.99),
}


def create_keys(conditions, **written):
    return Project(load_config(scale="smoke", experiments={"x": {"conditions": conditions, **written}}))["x"]


def get_removal_key(keys, condition):
    return get_upstream_keys(keys, f"runs/{condition}/1/removal.csv")[-1]


def test_the_benchmark_imports_no_task_even_indirectly():
    program = """
import importlib, pkgutil, sys, sca.benchmark
from sca.tasks.protocol import list_task_names
for module in pkgutil.walk_packages(sca.benchmark.__path__, "sca.benchmark."):
    importlib.import_module(module.name)
assert not {f"sca.tasks.{name}" for name in list_task_names()} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_longer_relearning_invalidates_only_the_relearning_tables():
    short, long = (
        create_keys(METHODS, sections=["rivals", "relearning"], benchmark={"relearning": {"length": length}})
        for length in (0.1, 0.2)
    )
    for table, is_invalidated in {"runs": False, "ranking": False, "relearning": True, "recovery-times": True}.items():
        target = f"tables/{table}.csv"
        assert (get_upstream_keys(short, target) != get_upstream_keys(long, target)) == is_invalidated
    assert get_upstream_keys(short, "report.html") != get_upstream_keys(long, "report.html")


@pytest.mark.parametrize("is_tuned", [False, True])
def test_a_gate_is_in_a_removals_key_only_if_removals_are_tuned(is_tuned):
    strict, lenient = (
        create_keys(METHODS, benchmark={"tune_removals": is_tuned}, gates={"spill": gate}) for gate in (0.01, 0.1)
    )
    assert (get_removal_key(strict, "fitted") != get_removal_key(lenient, "fitted")) == is_tuned


def test_a_list_of_conditions_tunes_only_their_removals():
    untuned, tuned = (create_keys(METHODS, benchmark={"tune_removals": names}) for names in (False, ["fitted"]))
    assert get_removal_key(untuned, "fitted") != get_removal_key(tuned, "fitted")
    assert get_removal_key(untuned, "anchor") == get_removal_key(tuned, "anchor")
    with pytest.raises(sca.ScaError, match="x.benchmark.tune_removals: unknown condition 'fited'. Did you mean"):
        create_keys(METHODS, benchmark={"tune_removals": ["fited"]})


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ({"objective": "sgtm"}, "objective: set `labels` too"),
        ({"removal": "leace"}, "a.removal: set `labels` too"),
        ({"labels": 0}, "a.labels: should be greater than 0"),
        ({"labels": "20%"}, "a.labels: should be a valid number"),
        ({"labels": 1, "objective": "sgmt"}, "a.objective: unknown objective 'sgmt'. Did you mean 'sgtm'"),
        ({"labels": 1, "objective": {"sgtm": {"unit": 1}}}, "a.objective.sgtm.unit: unknown setting"),
        ({"labels": 1, "objective": {"sgtm": {"units": 2}}}, "a.objective.sgtm.units: should be less than"),
        ({"labels": 1, "objective": {"sgtm": {}, "rmu": {}}}, "name one, not 2"),
        ({"labels": 1, "objective": {"routing": {"slices": 7}}}, "a.objective.routing.slices: a model of 3 blocks"),
        ({"labels": 1, "removal": "mian"}, "unknown edit or removal 'mian'. Did you mean 'main'"),
        ({"labels": 1, "removal": {"main": {"dose": 2}}}, "this is an edit"),
        ({"labels": 1, "removal": {"leace": {"roles": "answer"}}}, "unknown role 'answer'"),
        ({"labels": 1, "objective": {"npo": {"roles": "equal"}}}, "unknown role 'equal'"),
        ({"retain_labels": 0.25}, "retain_labels: set `labels` too"),
        ({"removal": "distill"}, "a.removal.distill: set `labels` too"),
        ({"labels": 1, "removal": "distil"}, "Did you mean 'distill'"),
        ({"labels": 1, "removal": {"distill": {"noise": 2}}}, "a.removal.distill.noise: should be less than"),
        ({"labels": 1, "removal": {"distill": {"teacher": "distill"}}}, "distill.teacher: unknown edit or removal"),
        ({"labels": 1, "removal": {"distill": {"teacher": {"leace": {"slices": 9}}}}}, "teacher.leace.slices: a model"),
        (CONTROL | {"labels": 1, "removal": {"distill": {"pseudo_labels": "alignment"}}}, "needs an anchor"),
        ({"labels": 1, "anchor": {"label_rate": 0.1}}, "set only one of the two"),
        ({"labels": 1, "task": {"concept": ["mix", "darken"]}}, "compared on one concept"),
    ],
)
def test_an_invalid_method_is_reported_before_training(condition, message):
    with pytest.raises(sca.ScaError, match=re.escape(message)):
        create_keys({"a": condition})


def test_removed_settings_are_refused_with_the_upgrade_step():
    with pytest.raises(sca.ScaError, match="erasure.default: `other_axes` was removed with erasure.csv; delete it"):
        load_config(erasure={"default": {"other_axes": 8}}).get_experiment("demo")
    with pytest.raises(sca.ScaError, match="x.sections: the section 'probes' is now part of `rivals`"):
        create_keys(METHODS, sections=["probes"])


def test_methods_share_a_run_wherever_training_is_the_same():
    duplicates = {"fixed": {"anchor": {"label_rate": 0.2, "redraw": False}}, "other": {"like": "fitted", "labels": 1}}
    job_keys = create_keys(METHODS | duplicates)
    keys = {name: get_run_key(job_keys, name, 1) for name in job_keys.experiment.conditions}
    assert keys["fitted"] == keys["other"] == keys["control"] and keys["fixed"] == keys["anchor"]
    assert len(set(keys.values())) == 5
    assert len({get_removal_key(job_keys, name) for name in ("fitted", "other", "control")}) == 3


def test_every_run_of_baselines_is_a_run_of_recipes():
    config = load_config()
    baselines, recipes = (
        {condition.create_run(seed).model_dump_json() for condition, seed in config.get_experiment(name).runs}
        for name in ("baselines", "recipes")
    )
    assert len(baselines) == 32 and baselines <= recipes
    assert config.get_experiment("baselines").list_methods("rivals") == [
        "pooled",
        "whole-line",
        "leace",
        "difference-of-means",
    ]
    assert not config.get_experiment("recipes").list_methods("rivals")


@pytest.mark.parametrize(
    ("scores", "expected_index"),
    [
        ([(0.6, 0.0), (0.8, 0.02), (1.0, 0.1)], 1),  # the clean one that removes most
        ([(0.4, 0.0), (0.8, 0.05), (1.0, 0.1)], 1),  # none is clean: the least spill that reaches the removal gate
        ([(0.4, 0.0), (np.nan, 0.0)], None),
    ],
)
def test_tuning_prefers_clean_candidates(scores, expected_index):
    candidates = [{"removal_raw": removal, "worst_raw": spill} for removal, spill in scores]
    expected = None if expected_index is None else candidates[expected_index]
    assert select_candidate(candidates, 0.5, 0.02) is expected


def compute_ranking(conditions=METHODS, score_sign=1, **changed_scores):
    """Return the results and the table `ranking` for `SCORES`, with three seeds 0.001 apart."""
    results = FakeResults(conditions=conditions)
    for condition, seed in results.experiment.runs:
        before, after, auc = (SCORES | changed_scores)[condition.name]
        noise = 0 if condition.name == "control" else (seed - 2) * 0.001
        scores = score_sign * pd.DataFrame({"eem": np.add(after, noise), "eem_before": before, "null": 0.1})
        scores = scores.assign(op=["mix", "lighten", "difference"], tv=0.2, tv_before=0.8)
        scores = scores.assign(labelled=50 if condition.recipe.labels else 0)
        scores = scores.assign(retain_labelled=scores["labelled"], is_hook=bool(condition.removal))
        scores[["auc_answers", "auc_query"]] = auc + noise
        results.write_table(f"runs/{condition.name}/{seed}/removal.csv", scores)
    results.write_table("removals", removals.compute_removals_table(results))
    results.write_table("runs", pd.DataFrame({"condition": list(conditions), "skill": 0.9}))
    return results, results.write_table("ranking", ranking.compute_ranking_table(results)).set_index("condition")


@pytest.mark.parametrize(
    ("anchor", "fitted", "verdict"),
    [
        ([0.595, 0.585, 0.2], (0.4, [0.4, 0.4, 0.1], 0.9), "trades"),  # no spill, from a model degraded in training
        ([0.595, 0.595, 0.1], (0.595, [0.595, 0.595, 0.05], 0.9), "unresolved"),  # past the target null
    ],
)
def test_a_method_is_compared_with_the_anchor_by_the_measures_that_rank_them(anchor, fitted, verdict):
    _, table = compute_ranking(anchor=(0.595, anchor, 0.9), fitted=fitted)
    assert table.at["fitted", "verdict"] == verdict


def test_the_ranking_follows_from_known_scores():
    results, table = compute_ranking()
    # Three seeds cannot rank `tuned`, which removes more, against `anchor`, which does less harm.
    assert table["rank"].dropna().to_dict() == {"fitted": 1, "anchor": 2, "tuned": 2}
    assert table["verdict"].to_dict() == {"fitted": "wins", "tuned": "trades"} | dict.fromkeys(
        ["anchor", "filter", "withheld"], ""
    )
    expected = [[0.8, 0.01, 0.01, 0.75], [1, 0.2, 0.1, 0.75], [0.1, 0, 0, 0.75]]
    assert table.loc[["anchor", "tuned"], "compute"].tolist() == [1, 2]
    assert table.loc[["anchor", "filter", "fitted", "tuned"], "retain_labelled"].tolist() == [0, 0, 50, 50]
    measures = ["removed", "worst_raw", "task_cost", "landing"]
    assert table.loc[["anchor", "tuned", "filter"], measures].to_numpy() == pytest.approx(np.array(expected))
    assert table.at["anchor", "removed_high"] == pytest.approx(0.8 + 4.3027 * 0.002 / 3**0.5, abs=1e-6)
    assert list(table.loc[["anchor", "fitted", "filter"], "probe"]) == ["gone", "hidden", "not removed"]
    writeup = rivals.render_section(results)
    assert writeup.headline == "Anchoring is not the best way to remove `difference`: it loses to `fitted`."
    assert writeup.finding == (
        "With 20% of its examples labelled, `anchor` removed it without damaging another operation on all 3 runs; "
        "`fitted` did so on every run."
    )
    assert "It trades removal for harm with `tuned`; loses to `fitted`." in writeup.points[0]
    assert "the op is gone after `anchor` and `tuned`; it is only hidden after `fitted`." in writeup.more[0]


@given(st.integers(0, 2**32 - 1))
def test_a_verdict_on_two_methods_is_antisymmetric_and_a_method_does_not_beat_itself(seed):
    rng = np.random.default_rng(seed)
    gates = load_config().get_experiment("demo").gates
    first, second = (
        pd.DataFrame(
            rng.normal([rng.uniform(0.4, 1.1), *rng.uniform(0, 0.04, 2)], 0.01, (8, 3)), columns=ranking.MEASURES[:3]
        )
        for _ in range(2)
    )
    verdict = ranking.judge_methods(first, second, gates)
    assert ranking.judge_methods(second, first, gates) == ranking.OPPOSITE_VERDICTS.get(verdict, verdict)
    assert ranking.judge_methods(first, first, gates) == "unresolved"


@pytest.mark.parametrize(
    ("removed", "spill", "verdict"),
    [(0.1, -0.01, "wins"), (1, 0.3, "wins"), (0.9, -0.01, "unresolved"), (0.99, 0.01, "loses")],
)
def test_a_clean_method_beats_an_idle_or_a_harmful_one_and_gains_within_the_gate_do_not_count(removed, spill, verdict):
    noise = np.linspace(-0.005, 0.005, 8)
    clean = pd.DataFrame({"removed": 0.9 + noise, "worst_raw": 0.01 + noise, "task_cost": 0})
    other = pd.DataFrame({"removed": removed - noise, "worst_raw": spill - noise, "task_cost": 0})
    assert ranking.judge_methods(clean, other, load_config().get_experiment("demo").gates) == verdict


def test_the_ranking_follows_the_direction_of_the_tasks_score(monkeypatch):
    _, expected = compute_ranking()
    monkeypatch.setattr(colour_task, "higher_is_better", False)
    _, actual = compute_ranking(score_sign=-1)
    pd.testing.assert_frame_equal(actual, expected)


def test_an_anchor_that_draws_its_own_labels_is_ranked_with_methods_that_have_every_label():
    conditions = {"control": CONTROL, "anchor": {"removal": "main"}, "fitted": METHODS["fitted"] | {"labels": 1}}
    results, table = compute_ranking(conditions)
    assert table["rank"].to_dict() == {"fitted": 1, "anchor": 2}
    assert table.loc["fitted", ["against", "verdict", "probe"]].tolist() == ["anchor", "wins", ""]
    writeup = rivals.render_section(results)
    assert [row[2] for row in writeup.tables[0].rows] == ["100% (50)", "100%"]
    assert "An anchor without `labels`, here `anchor`" in writeup.paragraphs[-1]


def test_a_model_degraded_in_training_is_not_clean_for_having_nothing_to_spill():
    _, table = compute_ranking(fitted=(0.3, [0.3, 0.3, 0.1], 0.9))
    assert table.loc["fitted", ["removed", "worst_raw", "clean"]].tolist() == pytest.approx([1, 0, 0])


def test_the_shipped_late_anchors_train_equally_long():
    e = load_config(scale="quick").get_experiment("late")
    assert [late.count_training_steps(e, e.conditions[name]) for name in e.anchored] == [
        (before, 10_600) for before in (0, 1325, 2650, 5300)
    ]


def test_the_late_section_says_where_the_axis_stops_carrying_the_op():
    results = FakeResults(
        conditions={"control": CONTROL, "after": {"from": "control"}, "first": {"training": {"length": 2}}}
    )
    removal = [0, 0, 0, 0.1, 0.2, 0.3, 0.8, 0.8, 0.8]
    runs = pd.DataFrame([(c.name, seed) for c, seed in results.experiment.runs], columns=["condition", "seed"])
    results.write_table(
        "runs", runs.assign(skill=0.9, margin=0.7, spill_raw=0, removal=removal, kept=np.array(removal) > 0.5)
    )
    results.write_table("late", late.compute_late_table(results))
    text = late.render_section(results)
    assert text.headline == "Deleting the axis removes `difference` on every run of `first`; on no run of `after`."
    assert "0.20 (−0.05\u00a0to\u00a00.45) anchored after 40 steps" in text.more[0] and len(text.more) == 1


def test_the_axis_is_set_against_the_controls_fitted_direction_each_at_its_best_dose():
    add = {"kind": "add", "doses": [1, 2]}
    results = FakeResults(conditions={"control": CONTROL, "a": {}}, edits={"add": add, "twin": add | {"fitted": True}})
    means = {
        ("a", "add"): (0.7, 0.4),
        ("control", "twin"): (0.1, 0.3),
        ("a", "twin"): (0.9, 0.9),
        ("control", "add"): (0, 0),
    }
    rows = [
        (name, seed, edit, "difference", dose, mean + seed / 100)
        for (name, edit), by_dose in means.items()
        for dose, mean in zip((1, 2), by_dose, strict=True)
        for seed in (1, 2, 3)
    ]
    results.write_table("targets", pd.DataFrame(rows, columns=["condition", "seed", "edit", "op", "dose", "take_up"]))
    results.write_table("steering", take_up.compute_steering_table(results))
    (row,) = results.write_table("steering-contrasts", take_up.compute_steering_contrasts_table(results)).to_dict(
        "records"
    )
    assert [row[name] for name in ("dose", "fitted_dose", "difference")] == pytest.approx([1, 2, 0.4])
    assert (
        take_up.render_section(results).finding
        == "The axis steers better than a fitted direction with `add` towards `difference`."
    )


def test_a_plugins_method_joins_the_shipped_comparison():
    page = (ROOT / "docs/rivals.md").read_text()
    for file_name, language in (("mine.py", "python"), ("mine.yaml", "yaml")):
        Path(file_name).write_text(re.search(rf"```{language}\n(.*?)```", page, re.S)[1])
    directory = build_report("rivals", Path("mine.yaml"), experiments={"rivals": {"seeds": [1]}})
    ranking = pd.read_csv(directory / "tables/ranking.csv")
    assert ranking["rank"].count() == 15
    assert ranking.dropna(subset="labels")["labelled"].nunique() == 1
    assert {"noisy", "prune", "sgtm", "withheld"} <= set(ranking["method"])
    assert not sca.load(directory / "runs/prune/1/removed.safetensors").W_out.any(-1).all()
    initial = pd.read_csv(directory / "tables/relearning.csv").query("condition == 'leace' and step == 0")
    removed_eem = pd.read_csv(directory / "runs/leace/1/removal.csv", index_col="op").at["difference", "eem"]
    assert len(initial) >= 2
    assert list(initial["eem"]) == pytest.approx([removed_eem] * len(initial), abs=1e-6)  # the removal is kept on
