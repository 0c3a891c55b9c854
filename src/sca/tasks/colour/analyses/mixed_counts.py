"""Whether a candidate keeps its baseline's task score."""

import pandas as pd
lazy from matplotlib.figure import Figure

from sca.report.intervals import compute_seed_band, estimate_seeds_needed
from sca.report.palette import get_condition_colours
from sca.report.prose import (
    Writeup,
    describe_used_runs,
    format_list,
    format_number,
    format_range,
    format_table,
    recommend_seeds,
)
from sca.report.results import NO_VERDICT, Results
from sca.settings import components
lazy from sca.report import style

VERDICT_TEMPLATES = {
    "pass": "{candidate} does the task about as well as {baseline}, or better.",
    "partial": "{candidate} falls short of {baseline} by more than is allowed, but by no more than seeds differ.",
    "miss": "{candidate} does the task worse than {baseline}.",
    "unresolved": "These seeds do not settle whether {candidate} does the task as well as {baseline}.",
    NO_VERDICT: "No verdict: {baseline} learned too little of the task.",
}


def judge_shortfall(shortfalls: pd.Series, tolerance: float, band: float) -> str:
    """Return the verdict on the per-seed `shortfalls`. A NaN, from a diverged run, makes it `unresolved`."""
    if shortfalls.empty or shortfalls.isna().any():
        return "unresolved"
    if (shortfalls > tolerance).any() and (shortfalls < -tolerance).any():
        return "unresolved"
    if shortfalls.mean() <= tolerance:
        return "pass"
    if shortfalls.mean() <= band:
        return "partial"
    return "miss"


@components.table("mixed-counts", tables="scores", section="mixed-counts")
def compute_mixed_counts_table(results: Results) -> pd.DataFrame:
    """Return the EEM of the candidate and of its baseline, paired by seed, with the verdict."""
    experiment = results.experiment
    baseline = str(experiment.get_section("mixed-counts").baseline)
    (candidate,) = experiment.list_section_conditions("mixed-counts")
    scores = results.select_section_rows("mixed-counts", "scores", extra_conditions=[baseline])
    scores = results.select_compared_runs("mixed-counts", scores)
    # Both on the baseline's main holdout, which need not be the candidate's.
    scores = scores[(scores["op"] == "all") & (scores["examples"] == experiment.conditions[baseline].counts[0])]
    names = {"baseline_eem": baseline, "candidate_eem": candidate}
    eems = {column: scores[scores["condition"] == name].set_index("seed")["eem"] for column, name in names.items()}
    pairs = pd.concat(eems, axis=1, join="inner")
    band = compute_seed_band(pairs["baseline_eem"], pairs["candidate_eem"])
    pairs["shortfall"] = pairs["baseline_eem"] - pairs["candidate_eem"]
    verdict = judge_shortfall(pairs["shortfall"], experiment.gates.shortfall, band)
    if baseline not in results.get_learned_conditions(scores):  # any model does as well as one that has learned nothing
        verdict = NO_VERDICT
    return pairs.assign(band=band, verdict=verdict, condition=candidate, baseline=baseline).reset_index()


@components.figure(
    "mixed-counts",
    tables="mixed-counts",
    caption="A line joins the two runs of one seed. The candidate passes if its mean is right of the dashed gate, and"
    " the band reaches one seed band below the baseline's mean.",
)
def plot_mixed_counts(results: Results) -> Figure:
    experiment = results.experiment
    pairs = results.table("mixed-counts")
    names = {
        "baseline_eem": str(experiment.get_section("mixed-counts").baseline),
        "candidate_eem": experiment.list_section_conditions("mixed-counts")[0],
    }
    figure, ax = style.create_panel(1.6)
    ax.plot(pairs[list(names)].to_numpy(float).T, [0, 1], color="#bbbbbb", lw=0.8)
    for index, (column, name) in enumerate(names.items()):
        colour = get_condition_colours(experiment)[name]
        ax.plot(pairs[column].to_numpy(), [index] * len(pairs), "o", color=colour, ms=5)
    ax.plot(pairs[list(names)].mean().to_numpy(), [0, 1], "|", color="black", ms=12, mew=1.5, label="mean")
    style.add_legend_entry(ax, "the same seed", "#bbbbbb", marker="o", ms=5)
    mean = pairs["baseline_eem"].mean()
    if pairs["band"].notna().any():
        ax.axvspan(mean - pairs["band"].max(), mean, color=style.BAND_COLOUR, zorder=0, label="seed band")
    style.plot_threshold(ax, mean - experiment.gates.shortfall, "gate", vertical=True)
    ax.set(yticks=[0, 1], yticklabels=list(names.values()), ylim=(1.5, -0.5), xlabel="EEM")
    return style.finalize_figure(figure)


@components.figure(
    "skill-by-count",
    tables="scores",
    caption="A line joins the means over seeds, and a dot is a run. Each example count has its own floor (0) and "
    "ceiling (1).",
)
def plot_skill_by_count(results: Results) -> Figure:
    experiment = results.experiment
    scores = results.select_section_rows("mixed-counts", "scores", extra_conditions=experiment.conditions)
    names = [name for name, condition in experiment.conditions.items() if len(condition.counts) > 1]
    names = names or experiment.list_section_conditions("mixed-counts")
    scores = scores[(scores["op"] == "all") & scores["condition"].isin(names)]
    figure, ax = style.create_panel(2.8)
    style.plot_mean_curves(ax, results, scores, "examples", "skill")
    style.plot_threshold(ax, 1, "ceiling")
    ax.set_xticks(scores["examples"].unique())
    return style.finalize_figure(figure, "examples in the context", "skill")


@components.section(
    "mixed-counts",
    title="Mixed example counts",
    tables=["mixed-counts", "scores", "runs"],
    figures=["mixed-counts", "skill-by-count"],
    needs=["candidate", "holdout"],
    takes=["conditions", "seeds", "baseline"],
)
def render_section(results: Results) -> Writeup:
    experiment = results.experiment
    pairs = results.table("mixed-counts")
    scores = results.select_section_rows("mixed-counts", "scores")
    baseline = experiment.get_section("mixed-counts").baseline
    (candidate,) = experiment.list_section_conditions("mixed-counts")
    tolerance = experiment.gates.shortfall
    skills = scores[scores["op"] == "all"].groupby("examples")["skill"].mean()
    mean = pairs["shortfall"].mean()
    verdict = pairs["verdict"].iloc[0] if len(pairs) else "unresolved"
    headline = VERDICT_TEMPLATES[verdict].format(candidate=f"`{candidate}`", baseline=f"`{baseline}`")
    is_settled = verdict in ("pass", "miss")
    seed_count = estimate_seeds_needed(
        mean - tolerance, pairs["shortfall"].std(), experiment.gates.confidence, is_paired=True
    )
    recommendations = recommend_seeds(pd.Series({candidate: seed_count}), "the shortfall's distance from its limit")
    skill_list = format_list(f"{format_number(skill, 2)} at k = {count}" for count, skill in skills.items())
    counts = pd.DataFrame([{"condition": candidate, "baseline": baseline, "n": len(pairs), "n_other": len(pairs)}])
    headings = {"seed": "seed", "baseline_eem": f"EEM of {baseline}", "candidate_eem": f"EEM of {candidate}"}
    headings |= {"shortfall": "shortfall", "band": "seed band"}
    return Writeup(
        question=f"Does `{candidate}` do the task as well as `{baseline}`?",
        rule=f"The shortfall is the EEM of {baseline} less that of {candidate}, seed by seed, on the same contexts. "
        f"Unresolved if seeds differ by more than {tolerance:g} in both directions. Otherwise: pass if the mean is at "
        f"most {tolerance:g}, partial if it is within the seed band, and a miss if it is beyond.",
        headline=headline,
        finding=f"Its mean shortfall in EEM is {format_number(mean, signed=True)}, where {tolerance:g} is allowed "
        f"and the seed band is {format_number(pairs['band'].max())}.",
        caveat=describe_used_runs(counts, results.select_section_rows("mixed-counts", "runs", [str(baseline)])),
        leaves_open=[] if is_settled else [f"Whether `{candidate}` does the task as well as `{baseline}`."],
        would_settle=[] if is_settled else recommendations,
        more=[
            f"By seed the shortfall is {format_range(pairs['shortfall'], 3)}.",
            f"The skill of {candidate} is {skill_list}.",
        ],
        tables=[format_table("The verdict's inputs.", "mixed-counts", pairs, headings)],
        verdict=verdict,
    )
