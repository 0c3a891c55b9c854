"""What a report claims: about every run, in one definition, and only where seed noise allows."""

import html
import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from findings_support import CONTROL, SyntheticResults
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import write_blank_figure

from sca.report import intervals, overview
from sca.report.analyses import cleaner, sweep, task_score
from sca.report.page import render_report
from sca.report.prose import Writeup, format_table
from sca.tasks.colour.analyses import caps, decision, edit, leak, op_sets, published, spill_source
from sca.workflow import paths

# The drops on mix, lighten and difference. The worst op varies, and the worst runs are not among the compared seeds.
BASE_DROPS = [(0.003, 0, 0.5), (0, 0.001, 0.5), (0.031, 0, 0.5), (0, 0.048, 0.5), (0.252, 0, 0.5), (0, 0.001, 0.5)]
JARGON = re.compile(r"\b(EEM|spill|raw|net|gate|ops?|slices?|dose|null|landing|α|TV|harm|lines?|floor|ceiling)\b")


def create_capped_results(**written):
    conditions = {"control": CONTROL, "base": {"seeds": "1..6", "anchor": {"pull": {"cap": 0.8}}}, "other": {}}
    sections = [{"cleaner": {"baseline": "base"}}, "edit", "caps", "decision"]
    results = SyntheticResults(conditions=conditions, compare="1..3", sections=sections, **written)
    results.write_drops(control=[(0, 0, 0)] * 3, base=BASE_DROPS, other=[(0, 0, 0.5), (0.2, 0, 0.5), (0, 0.1, 0.5)])
    results.write_table("cleaner", cleaner.compute_cleaner_table(results))
    results.write_table("caps", caps.compute_caps_table(results))
    results.write_table("decision", decision.compute_decision_table(results))
    return results


def render_page(results):
    for path in paths.list_report_inputs(results.experiment):
        if path.parent.name == "figures":
            write_blank_figure(path)
            results.inputs.add(path)
    return render_report(results, [], "snakemake")[0]


def extract_paragraph(page, element_id):
    return html.unescape(re.sub("<[^>]+>", "", re.search(f'<p [^>]*id="{element_id}">(.*?)</p>', page, re.S)[1]))


def get_cell(table, condition, heading):
    return next(row for row in table.rows if row[0] == condition)[table.headings.index(heading)]


def get_plotted_means(figure, label):
    ax = next(ax for ax in figure.axes if ax.get_xlabel() == label)
    line = next(line for line in ax.lines if line.get_marker() == "|" and len(line.get_xdata()))
    return dict(
        zip([tick.get_text().split()[0] for tick in figure.axes[0].get_yticklabels()], line.get_xdata(), strict=True)
    )


def test_words_figures_and_tables_give_one_spill_from_every_run():
    results = create_capped_results()
    expected = np.mean([max(run[:2]) for run in BASE_DROPS])
    text = f"{expected:.3f}"
    writeups = [module.render_section(results) for module in (cleaner, edit, caps)]
    assert f"from the {text} of `base`" in writeups[0].more[0] and f"{text} with `base`" in writeups[2].finding
    assert [get_cell(writeup.tables[0], "base", "spill, raw") for writeup in writeups[1:]] == [text, text]
    for figure, label in (
        (cleaner.plot_cleaner(results), "damage to the worst other operation"),
        (edit.plot_spill(results), "spill, raw"),
        (caps.plot_caps(results), "spill, raw"),
    ):
        assert get_plotted_means(figure, label)["base"] == pytest.approx(expected)
        plt.close(figure)
    tables = [table for writeup in (*writeups, decision.render_section(results)) for table in writeup.tables]
    assert {get_cell(table, "base", "clean runs") for table in tables if "clean runs" in table.headings} == {"3 of 6"}
    # The authors' criterion is another quantity, so it has another name.
    seed_mean_tables = [table for table in tables if "spill of the seed mean, raw" in table.headings]
    assert {get_cell(table, "base", "spill of the seed mean, raw") for table in seed_mean_tables} == {"0.048"}
    assert not any("spill, raw" in table.headings for table in seed_mean_tables)


def test_the_answer_counts_every_run_and_the_page_says_where_a_comparison_uses_fewer():
    page = render_page(create_capped_results(answer="cleaner"))
    answer = extract_paragraph(page, "answer")
    assert "base, which is itself unreliable" in answer
    assert "removed difference on all 6 runs, and damaged another operation on 3 of 6 runs" in answer
    assert len(answer.split()) <= 60 and not JARGON.search(answer)
    assert "Differences use only 3 of the 6 runs of base." in extract_paragraph(page, "trust")


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 60)), min_size=1, max_size=4), st.booleans())
def test_an_answer_has_at_most_60_words_and_always_its_first_headline_and_any_divergence(word_counts, has_diverged):
    writeups = [
        Writeup(headline=f"h{index} " * headline_count, finding=f"f{index} " * finding_count)
        for index, (headline_count, finding_count) in enumerate(word_counts)
    ]
    divergence = "Training diverged on 4 of 9 runs." * has_diverged
    parts = overview.compose_answer(writeups, divergence)
    assert len(" ".join(parts).split()) <= 60
    assert parts[0] == writeups[0].headline and divergence in " ".join(parts)


def test_no_mean_hides_a_run_that_diverged():
    results = SyntheticResults(conditions={"control": CONTROL, "a": {}}, sections=["task-score", "edit", "decision"])
    results.write_drops(control=[(0, 0, 0)] * 3, a=[(0, 0, 0.5), (np.nan,) * 3, (np.nan,) * 3])
    table = results.write_table("decision", decision.compute_decision_table(results))
    assert table["seeds_used"].tolist() == ["1"]
    assert decision.render_section(results).headline == "No candidate meets every criterion on every run."
    writeup = task_score.render_section(results)
    assert writeup.headline.startswith("Not every run of `a` finished")
    assert get_cell(writeup.tables[0], "a", "runs that finished") == "1 of 3"
    answer = extract_paragraph(render_page(results), "answer")
    assert "removed difference on 1 of 3 runs" in answer and answer.endswith("Training diverged on 2 of 6 runs.")


@pytest.mark.parametrize("seed", range(2))
def test_conditions_that_differ_only_by_chance_get_no_winner(seed):
    """Of 12 equal recipes that each fail on half of their runs, some are clean on all three."""
    rng = np.random.default_rng(seed)
    names = [f"c{index}" for index in range(12)]
    conditions = {"control": CONTROL} | {name: {} for name in names}
    results = SyntheticResults(conditions=conditions, sections=[{"cleaner": {"baseline": "c0"}}])
    spills = rng.integers(0, 2, (12, 3)) * rng.uniform(0.05, 0.5, (12, 3)) + rng.uniform(0, 0.01, (12, 3))
    spills[1] = 0.001
    known_drops = {name: [(spill, 0, 0.5) for spill in row] for name, row in zip(names, spills, strict=True)}
    results.write_drops(control=[(0, 0, 0)] * 3, **known_drops)
    results.write_table("cleaner", cleaner.compute_cleaner_table(results))
    results.write_table("decision", decision.compute_decision_table(results))
    assert cleaner.render_section(results).headline.startswith("None of the 11 changes is measurably cleaner")
    assert decision.render_section(results).headline == "These runs single out no candidate."


def test_a_candidate_that_is_always_clean_among_failing_ones_is_singled_out():
    results = SyntheticResults(seeds="1..6", conditions={"control": CONTROL, "a": {}, "b": {}})
    results.write_drops(control=[(0, 0, 0)] * 6, a=[(0, 0, 0.5)] * 6, b=[(0.1, 0, 0.5)] * 6)
    results.write_table("decision", decision.compute_decision_table(results))
    assert decision.render_section(results).headline == "These runs single out `a`."


def test_a_trend_within_seed_noise_is_called_so():
    headline = caps.render_section(create_capped_results()).headline
    assert headline == "Damage rises with the cap on average, but 9 runs cannot tell that from chance."


@pytest.mark.parametrize(("lead", "start"), [(0.001, "These runs cannot tell which"), (0.1, "Skill is measurably")])
def test_a_sweep_names_its_best_value_only_beyond_seed_noise(lead, start):
    results = SyntheticResults(conditions={"a": {"sweep": {"anchor.label_rate": [0.1, 0.2]}}})
    runs = pd.DataFrame([(c.name, seed) for c, seed in results.experiment.runs], columns=["condition", "seed"])
    results.write_runs(runs.assign(skill=[0.5, 0.51, 0.52, *(np.array([0.51, 0.5, 0.52]) + lead)]))
    results.write_table("sweep", sweep.compute_sweep_table(results))
    assert sweep.render_section(results).headline.startswith(start)


def test_holms_adjustment_and_the_other_tests_against_known_values():
    adjusted = intervals.adjust_p_values(pd.Series([0.01, 0.04, np.nan, 0.03, 0.005]))
    assert adjusted.tolist() == pytest.approx([0.03, 0.06, np.nan, 0.06, 0.02], nan_ok=True)
    # Two of the 24 orders of four values are monotonic.
    assert intervals.compute_rank_correlation(pd.Series([1, 2, 3, 4]), pd.Series([1, 5, 6, 99])) == pytest.approx(
        (1, 2 / 24)
    )
    p = intervals.compute_pooled_p_values(pd.Series([1, 2, 4, 9.0]), pd.Series(list("aaab")), "a")
    assert p["b"] == pytest.approx(stats.ttest_ind([1, 2, 4], [9]).pvalue)


@pytest.mark.parametrize("is_tied", [True, False])
def test_the_source_of_spill_is_the_slice_whose_alignment_goes_with_it(is_tied):
    rng = np.random.default_rng(0)
    results = SyntheticResults(seeds="1..6", conditions={"a": {}, "b": {}})
    runs = pd.DataFrame([(c.name, seed) for c, seed in results.experiment.runs], columns=["condition", "seed"])
    runs = results.write_runs(runs.assign(spill_raw=rng.permutation(12) ** 2 / 1500))
    rows = runs.merge(pd.DataFrame(np.ndindex(3, 4), columns=["slice", "role"]), how="cross")
    others = rng.uniform(0, 0.01, len(rows)) + (rows["role"] == 3) * rows["spill_raw"]  # the newline does not count
    others -= is_tied * (rows["slice"] == 1) * (rows["role"] == 2) * (0.1 + rows["spill_raw"])
    results.write_table("alignment", rows.assign(concept="difference", others=others).drop(columns="spill_raw"))
    results.write_table("other-alignment", spill_source.compute_other_alignment_table(results))
    results.write_table("spill-correlations", spill_source.compute_spill_correlations_table(results))
    writeup = spill_source.render_section(results)
    assert writeup.headline.startswith("The edit does more damage" if is_tied else "These 12 runs show no tie")
    assert bool(re.search("at slice 1.* on all 6 runs.* on none of the 6 runs", writeup.finding)) == is_tied


def test_a_pair_is_confused_only_if_every_run_confuses_it():
    ops = ["mix", "screen", "lighten", "darken", "difference"]
    index = pd.MultiIndex.from_product([["full"], [1, 2], ops, ops], names=["condition", "seed", "op", "onto"])
    masses = pd.Series(0.01, index, name="mass").sort_index()
    masses.loc[:, :, "lighten", "screen"] = 0.1
    masses.loc[:, 1, "darken", "mix"] = 0.2  # on one run
    masses.loc[:, :, "difference"] = 0.05  # onto every op alike
    assert leak.list_confused_pairs(masses.reset_index()) == [("screen", "lighten")]


@pytest.mark.parametrize(
    ("gap", "expected"),
    [(0.04, "a model ends measurably closer"), (0.075, "cannot rule out chance"), (0.086, "No other")],
)
def test_an_op_set_is_judged_against_the_noise_of_the_references_seeds(gap, expected):
    conditions = {"full": CONTROL, "small": CONTROL | {"seeds": 1}}
    results = SyntheticResults(conditions=conditions, reference="full")
    scores = pd.DataFrame(
        {"condition": ["full"] * 3 + ["small"], "seed": [1, 2, 3, 1], "gap": [0.09, 0.083, 0.085, gap]}
    )
    results.write_table("scores", scores.assign(examples=3, op="all", eem=0.5, ceiling=0.6, floor=0.1, skill=0.8))
    assert results.write_table("op-sets", op_sets.compute_op_sets_table(results))["gap"][0] == pytest.approx(0.086)
    assert expected in op_sets.render_section(results).headline


def test_the_comparison_with_the_published_results_gives_each_direction():
    gaps = {"full": [0.083, 0.09], "no-four": [0.04], "no-multiply": [0.073]}
    conditions = {name: CONTROL | {"seeds": [1, 2][: len(values)]} for name, values in gaps.items()}
    results = SyntheticResults(conditions=conditions, published="ex2.2.18")
    results.write_runs(pd.Series(gaps).explode().rename("gap").rename_axis("condition").reset_index())
    results.write_table("published", published.compute_published_table(results))
    assert published.render_section(results).headline == (
        "Against `full`, the gap to the ceiling is: with `no-four`, smaller for both the authors and us; "
        "with `no-multiply`, larger for the authors and smaller for us."
    )


def test_the_download_of_a_table_keeps_text_from_being_a_formula():
    frame = pd.DataFrame({"name": ["=1+1"], "value": [-0.12345], "unused": 1})
    assert format_table("", "", frame, {"name": "@name", "value": "value"}).csv == "'@name,value\n'=1+1,-0.12345\n"
