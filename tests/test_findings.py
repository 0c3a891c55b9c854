"""Tests from synthetic scores, through the tables, to the text of a section."""

import re

import numpy as np
import pandas as pd
import pytest
from findings_support import CONTROL, SyntheticResults

from sca.cache import registry
from sca.report import task_report
from sca.report.analyses import cleaner, contrasts, sweep, task_score
from sca.report.intervals import estimate_seeds_needed
from sca.report.page import render_report
from sca.tasks.colour import task as colour_task
from sca.tasks.colour.analyses import edit, landing, mixed_counts, published, yardstick


def test_spill_verdicts_and_their_sentences():
    results = SyntheticResults(conditions={"control": CONTROL, "tidy": {}, "lucky": {}, "messy": {}})
    runs = results.write_drops(
        control=[(0, -0.03, 0.1), (0, -0.03, 0.1), (0, 0, 0.1)],
        tidy=[(0.01, -0.02, 0.5)] * 3,
        lucky=[(0.011, 0.008, 0.45)] * 3,
        messy=[(0.1, 0, 0.5)] * 3,
    )
    lucky = runs.loc["lucky", 1]
    assert list(lucky[["spill_raw", "spill", "removal_raw", "removal"]]) == pytest.approx([0.011, 0.028, 0.9, 0.7])
    assert list(lucky[["worst_op_raw", "worst_op", "selective"]]) == ["mix", "lighten", False]
    assert list(runs.loc["control", "spill"]) == pytest.approx([0, 0, 0.03])  # with itself in the mean, 0.02
    assert np.isnan(results.table("criteria").set_index("condition")["spill"]["control"])
    writeup = edit.render_section(results)
    assert writeup.headline == (
        "Deleting the axis removed `difference` on all 9 runs, and damaged another operation on 3 of 9 runs."
    )
    assert writeup.finding == (
        "The damage is on none of the 3 runs of each of `tidy` and `lucky`; all 3 runs of `messy`. "
        "Damage means a task score worse by over 0.02; the worst was 0.100."
    )
    assert [row[8] for row in writeup.tables[1].rows[::3]] == ["within the gate", "unresolved", "past the gate"]
    assert re.search("past the gate on 6 of 9 runs.*past it on 1 of 3 runs", writeup.more[0])


def test_failed_and_better_edits_are_reported():
    edits = {"main": {"doses": 1}, "narrow": {"slices": 2}, "same": {"slices": 1}}
    results = SyntheticResults(conditions={"control": CONTROL, "a": {}, "b": {}}, edits=edits)
    results.write_drops(
        control=[(0, 0, 0)] * 3,
        a=[(0.19, 0, 0.5), (0.2, 0, 0.5), (0.21, 0, 0.5)],
        a_narrow=[(0, 0, 0.46)] * 3,
        a_same=[(0, 0, 0.5), (0, 0, 0.5), (0.21, 0, 0.5)],  # better on average, but within seed noise
        b=[(0, 0, 0.1)] * 3,
    )
    writeup = edit.render_section(results)
    assert writeup.headline.startswith("Deleting the axis removed `difference` on 3 of 6 runs")
    assert writeup.finding.startswith("The failures to remove it are with `b`.")
    assert writeup.more[:-1] == [
        "On `a` the edit `narrow` does measurably better than `main`: a mean raw removal of 0.92 against 1.00, and a "
        "mean raw spill of 0.000 against 0.200."
    ]


def test_models_below_the_skill_gate_get_no_verdict():
    results = SyntheticResults(conditions={"control": CONTROL, "a": {}})
    runs = results.write_drops(skill=0.1, control=[(0, 0, 0)] * 3, a=[(0, 0, 0.4)] * 3)
    write_distances(results, a=(0.8, 0.2))
    assert {*runs["spill_verdict"], *landing.compute_landing_table(results)["verdict"]} == {"no verdict"}
    assert edit.render_section(results).headline == "No verdict: `a` learned too little of the task."


def test_cleaner_verdicts_and_the_recommended_seed_count():
    results = SyntheticResults(
        conditions={name: {} for name in ("base", "tidy", "noisy", "idle")},
        sections=[{"cleaner": {"baseline": "base"}}],
    )
    spills = {"base": (0.19, 0.2, 0.21), "tidy": (0, 0.011, 0.02), "noisy": (0, 0.1, 0.2), "idle": (0, 0.001, 0)}
    results.write_drops(
        **{name: [(s, 0, 0.1 if name == "idle" else 0.5) for s in run_spills] for name, run_spills in spills.items()}
    )
    assert list(results.write_table("cleaner", cleaner.compute_cleaner_table(results))["verdict"]) == [
        "cleaner",
        "unresolved",
        "removes too little",
    ]
    writeup = cleaner.render_section(results)
    assert writeup.headline.startswith("The edit does measurably less damage with `tidy` than with the baseline")
    assert writeup.would_settle[0].endswith("about 9 for `noisy`.")  # paired, with d = 1.11


@pytest.mark.parametrize(("effect", "seeds"), [(0.5, 64), (0.8, 26), (1, 17), (0.2, np.inf)])
def test_the_seeds_needed_are_those_of_cohens_tables(effect, seeds):
    assert estimate_seeds_needed(effect, 2**0.5, 0.95) == seeds


def test_net_values_are_nan_without_a_control():
    results = SyntheticResults(conditions={"a": {}})
    runs = results.write_drops(a=[(0, 0, 0.4)] * 3)
    assert runs[["removal", "spill", "worst_op"]].isna().all(axis=None)
    assert runs["kept"].all()
    assert "No control has runs to set these against" in edit.render_section(results).more[0]


def test_seed_means_are_over_the_sections_seeds():
    results = SyntheticResults(
        conditions={"control": CONTROL | {"seeds": 1}, "a": {}}, sections=[{"edit": {"conditions": "a", "seeds": 3}}]
    )
    results.write_drops(control=[(0, 0, 0)], a=[(0.3, 0, 0.1), (0.3, 0, 0.1), (0, 0, 0.45)])
    assert edit.render_section(results).headline.endswith("on the one run, and damaged another operation on no run.")


def test_mixed_counts_requires_the_baselines_holdout():
    def create_results(**mixed):
        section = {"mixed-counts": {"conditions": "mixed", "baseline": "a"}}
        return SyntheticResults(
            conditions={"a": {}, "mixed": {"task": {"examples": [3, 4]}} | mixed}, sections=[section]
        )

    assert "not scored on the same contexts" in registry.resolve_sections(create_results().experiment)[0][2]
    results, eems = create_results(also_score=3), {("a", 3): 0.5, ("mixed", 3): 0.4, ("mixed", 4): 0.55}
    assert registry.resolve_sections(results.experiment)[0][2] is None
    rows = [(c, seed, k, "all", eem + seed / 100, 0.5) for (c, k), eem in eems.items() for seed in (1, 2, 3)]
    results.write_table("scores", pd.DataFrame(rows, columns=["condition", "seed", "examples", "op", "eem", "skill"]))
    results.write_runs(results.table("scores").query("examples == 3"))
    results.write_table("mixed-counts", mixed_counts.compute_mixed_counts_table(results))
    writeup = mixed_counts.render_section(results)
    assert (writeup.verdict, writeup.finding) == (
        "miss",
        "Its mean shortfall in EEM is +0.100, where 0.015 is allowed and the seed band is 0.016.",
    )


def write_distances(results, **tvs):
    rows = [
        (name, seed, state, tv, 1.0, 1 - pair[1] / pair[0])
        for name, pair in tvs.items()
        for seed in (1, 2, 3)
        for state, tv in zip(("clean", "edited"), pair, strict=True)
    ]
    results.write_table("distances", pd.DataFrame(rows, columns=["condition", "seed", "state", "tv", "kl", "landing"]))


def test_a_yardstick_is_scored_on_the_same_contexts():
    withheld, short = CONTROL | {"task": {"withhold": "difference"}}, {"task": {"examples": 1}}
    results = SyntheticResults(
        conditions={"far": {"like": "near"} | short, "near": withheld, "a": {}, "b": {"task": {"examples": 2}}}
    )
    write_distances(results, far=(0.7, 0.7), near=(0.2, 0.2), a=(0.8, 0.4), b=(0.8, 0.4))
    (row,) = yardstick.compute_yardstick_table(results).to_dict("records")
    assert (row["condition"], row["withheld"], row["yardstick"]) == ("a", "near", pytest.approx(0.75))


def test_the_landings_verdict_and_the_condition_that_its_figure_draws():
    results = SyntheticResults(conditions={"a": {}, "b": {}}, sections=[{"landing": {"conditions": ["b", "a"]}}])
    results.write_drops(a=[(0, 0, 0.4)] * 3, b=[(0, 0, 0.4)] * 3)
    write_distances(results, a=(0.8, 0.2), b=(0.8, 0.6))
    results.write_table("landing", landing.compute_landing_table(results))
    writeup = landing.render_section(results)
    assert writeup.finding == "The landing is 0.75 with `a` and 0.25 with `b`."
    assert re.fullmatch(r"Edited, each judged run of `a` gets .* no judged run of `b` gets 50% .*", writeup.headline)
    assert results.list_anchored_conditions("landing")[0] == "b"


def test_published_section_describes_agreement():
    results = SyntheticResults(conditions={"a": {}})
    rows = [("EEM", "a", "", "agrees"), ("margin", "a", "slice 1", "lower"), ("margin", "a", "slice 2", "agrees")]
    table = pd.DataFrame(rows, columns=["measure", "condition", "at", "agreement"])
    results.write_table(
        "published",
        table.assign(published="0.5", ours=0.5, low=0.4, high=0.6, tolerance=0.05).reindex(columns=published.COLUMNS),
    )
    writeup = published.render_section(results)
    assert writeup.headline == "Ours agree with 2 of 3 published figures. Among the rest, ours are lower for margin."
    assert writeup.finding == "We agree throughout on EEM."
    assert writeup.points == ["For margin, ours is lower on `a` (slice 1). The other 1 of 2 agrees."]


@pytest.fixture
def loss_task(monkeypatch):
    """Replace the task's report members with those of a task whose score is a loss."""
    members = {"group_column": "topic", "score_column": "loss", "score_label": "loss", "higher_is_better": False}
    for name, value in (members | {"report_module": __name__}).items():
        monkeypatch.setattr(colour_task, name, value)
    monkeypatch.setitem(globals(), "REPORT", task_report.TaskReport(score_definition="the mean cross-entropy"))


def write_loss_runs(results, **extra_columns):
    """Write a `runs` table with only the required columns and `extra_columns`. Loss rises by 1 per condition."""
    runs = pd.DataFrame([(c.name, seed) for c, seed in results.experiment.runs], columns=["condition", "seed"])
    runs["net_loss"] = pd.factorize(runs["condition"])[0]
    runs["loss"] = 2 + runs["net_loss"] + runs["seed"] / 100
    results.write_runs(runs.assign(skill=0.9, **extra_columns))


def test_general_analyses_need_only_the_required_columns_of_runs(loss_task):
    conditions = {"control": CONTROL, "a": {"sweep": {"anchor.label_rate": [0.1, 0.2]}}}
    results = SyntheticResults(conditions=conditions, sections=[{"table": {"name": "runs"}}])
    write_loss_runs(results)
    results.write_table("contrasts", contrasts.compute_contrasts_table(results))
    results.write_table("rates", contrasts.compute_rates_table(results))
    results.write_table("sweep", sweep.compute_sweep_table(results))
    assert results.table("contrasts")["difference"].tolist() == pytest.approx([1, 2])
    assert contrasts.render_section(results).finding.startswith("Against the control, task score is higher with")
    assert task_score.render_section(results).rule.startswith("The task score, loss, is the mean cross-entropy.")
    assert sweep.render_section(results).tables[0].headings == ["series", "setting", "value", "skill", "loss"]
    page, _ = render_report(results, [], "snakemake")
    assert "any other topic" in page
    writeup = re.sub(r"<(script|style|code).*?</\1>", "", page, flags=re.S)
    assert not re.findall(r"\b(?:ops?|EEM|HSV|colours?)\b", writeup)


def test_a_higher_loss_counts_as_a_cost_of_a_cleaner_edit(loss_task):
    results = SyntheticResults(conditions={"base": {}, "a": {}}, sections=[{"cleaner": {"baseline": "base"}}])
    write_loss_runs(results, removal_raw=1.0, spill_raw=[0.19, 0.2, 0.21, 0, 0.011, 0.02])
    assert results.write_table("cleaner", cleaner.compute_cleaner_table(results))["verdict"].tolist() == [
        "cleaner, at a cost"
    ]
    assert "puts its loss above" in cleaner.render_section(results).rule
