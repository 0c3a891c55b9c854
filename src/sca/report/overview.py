"""The parts of a report that cover all its runs: the answer, its uncertainty, warnings and limits."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import pandas as pd

from sca.report.prose import (
    Writeup,
    format_count,
    format_few_names,
    format_list,
    format_names,
    format_number,
    format_range,
    format_run_count,
    join_sentences,
)
from sca.report.results import Results
from sca.report.task_report import get_task_report
from sca.settings.experiment import Experiment

MIN_RELIABLE_SEED_COUNT = 5
MAX_ANSWER_WORD_COUNT = 60
SENTENCE_BOUNDARY = re.compile(r"(?<=\.) (?=[A-Z])")


def list_warnings(results: Results, outdated: list[tuple[str, int]]) -> list[str]:
    """Return the warnings that affect every result. `outdated` lists the runs that earlier code trained."""
    runs = results.table("runs")
    warnings = []
    diverged = runs[runs["diverged"]]
    if len(diverged):
        names = format_list(f"{run.condition}/{run.seed} (by step {run.step:,})" for run in diverged.itertuples())
        warnings.append(
            f"Diverged and stopped: {names}. Their scores are undefined, means leave them out, and rates count them "
            "as failures."
        )
    if "pseudo_labels_unsound" in runs and (runs["pseudo_labels_unsound"] > 0).any():
        unsound = runs[runs["pseudo_labels_unsound"] > 0]
        names = format_list(f"{run.condition}/{run.seed}" for run in unsound.itertuples())
        warnings.append(f"Edit-aware training had unsound pseudo-labels, and may not have helped: {names}.")
    learned = results.get_learned_conditions(runs)
    unlearned = [name for name in results.experiment.conditions if name not in learned]
    if learned and unlearned:
        warnings.append(f"Too little of the task was learned by {format_names(unlearned)} to earn a verdict.")
    if runs["device"].nunique() > 1 or runs["device"].str.contains(", then ").any():
        warnings.append(
            "This report mixes devices. The same seed gives a different run on each; tables/runs.csv says which "
            "trained where."
        )
    if (runs.groupby("backend")["libraries"].nunique() > 1).any() or runs["libraries"].str.contains(" then ").any():
        warnings.append(
            "This report mixes library versions. The same seed gives a different run with each; tables/runs.csv says "
            "which run used which."
        )
    if outdated:
        names = (
            format_list(f"{condition}/{seed}" for condition, seed in outdated) if len(outdated) < len(runs) else "all"
        )
        warnings.append(f"Trained by earlier code, and kept by keep_stored_runs: {names}.")
    return warnings


def describe_unlearned(results: Results) -> Writeup | None:
    """Return the sole finding of an experiment in which no condition learned the task, or None if one did."""
    runs = results.table("runs")
    if results.get_learned_conditions(runs):
        return None
    return Writeup(
        headline="These models learned too little of the task to answer the question.",
        finding=f"Their skill is {format_range(runs['skill'])}, and a verdict needs {results.gates.learned:g}. "
        "The numbers below say nothing about the method.",
        leaves_open=["Any claim about the method: no condition learned the task."],
        would_settle=["Train for longer, or at a larger scale."],
    )


def describe_divergence(runs: pd.DataFrame) -> str:
    """Return a sentence that counts the `runs` that diverged, or "" if none did."""
    count = int(runs["diverged"].sum())
    return f"Training diverged on {format_run_count(count, len(runs))}." if count else ""


def compose_answer(writeups: Sequence[Writeup], divergence: str) -> list[str]:
    """Return the parts of the answer: the first headline, then what keeps it within `MAX_ANSWER_WORD_COUNT`.

    The other headlines take precedence over the findings' leading sentences. What is omitted remains in its section.
    """
    parts = [[writeup.headline or writeup.finding] for writeup in writeups]  # by section

    def is_within_limit(candidate_parts: list[list[str]], sentence: str = "") -> bool:
        text = join_sentences(*chain(*candidate_parts), sentence, divergence)
        return len(text.split()) <= MAX_ANSWER_WORD_COUNT

    while len(parts) > 1 and not is_within_limit(parts):
        parts.pop()
    for section_parts, writeup in zip(parts, writeups, strict=False):
        for sentence in SENTENCE_BOUNDARY.split(writeup.finding if writeup.headline else ""):
            if not is_within_limit(parts, sentence):
                break
            section_parts.append(sentence)
    return list(filter(None, chain(*parts, [divergence]))) if parts else []


def _count_seeds(experiment: Experiment) -> pd.Series:
    return pd.Series({name: len(condition.seeds) for name, condition in experiment.conditions.items()})


def _describe_seed_counts(experiment: Experiment) -> str:
    counts = _count_seeds(experiment)
    usual_count = int(counts.mode().min())
    exceptions = counts[counts != usual_count]
    groups = exceptions.groupby(exceptions)
    clauses = [f"{format_count(count, 'seed')} of {format_few_names(rows.index)}" for count, rows in groups]
    if not clauses:
        return f"Each condition has {format_count(usual_count, 'seed')}."
    return f"This rests on {', '.join(clauses)} and {usual_count} of any other condition."


def describe_uncertainty(results: Results, caveats: Iterable[str], scope: Writeup) -> str:
    """Return a paragraph on the seeds, the answer's `caveats`, the noise between seeds and the task's `scope`."""
    experiment = results.experiment
    runs = results.table("runs")
    task_report = get_task_report(experiment)
    sentences = [_describe_seed_counts(experiment), *dict.fromkeys(caveats)]
    noise_clauses = []
    anchored = results.select_anchored(runs)
    for rows, column, name in (
        (runs, experiment.task.score_column, f"the {task_report.score_noun}"),
        (anchored, "spill_raw", "the damage"),
    ):
        variance = rows.groupby("condition")[column].var().mean() if column in rows else float("nan")
        if pd.notna(variance):
            noise_clauses.append(f"{name} by about {format_number(variance**0.5)}")
    if noise_clauses:
        sentences.append(f"A change of seed alone moves {format_list(noise_clauses)}.")
    else:
        sentences.append("That leaves the noise between seeds unknown.")
    if "rose" in runs and (count := int((runs["rose"].eq(False) & ~runs["diverged"]).sum())):
        run_count = format_run_count(count, len(runs))
        sentences.append(f"The hardest {task_report.group_noun}s went unlearned on {run_count}.")
    return join_sentences(*sentences, scope.finding)


def collect_limits(results: Results, writeups: list[Writeup], scope: Writeup) -> dict[str, Any]:
    """Return the limits, by heading: those of `writeups`, then those of the whole experiment."""
    experiment = results.experiment
    leaves_open = [point for writeup in writeups for point in writeup.leaves_open]
    would_settle = [point for writeup in writeups for point in writeup.would_settle]
    min_seed_count = int(_count_seeds(experiment).min())
    if min_seed_count < MIN_RELIABLE_SEED_COUNT:
        leaves_open.append(
            f"How often a run goes wrong. With {format_count(min_seed_count, 'seed')}, a common failure can be missed."
        )
    return {
        "What these runs do not show": leaves_open + scope.leaves_open,
        "What would settle it": would_settle + scope.would_settle,
    }
