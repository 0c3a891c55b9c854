"""The measurement `relearn`: fine-tune a model after its removal (Lee et al., 2025, arXiv 2506.06278)."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import pandas as pd

from sca.benchmark.adapter import Adapter, Model
from sca.benchmark.criteria import get_score_sign
from sca.benchmark.recovery import RECOVERY_LEVELS, get_speed_key
from sca.report.ratios import compute_ratio
from sca.settings.benchmark import RelearningConfig
from sca.settings.components import measurement

RATE_RATIO = 3  # between an edge of the grid and the rate that extends it
MAX_EXTRA_RATE_COUNT = 4


def list_record_steps(step_count: int) -> list[int]:
    """Return 0, and then steps at a ratio of about √2, since a hidden concept may be recovered within a few."""
    steps = np.geomspace(1, step_count, 1 + round(2 * np.log2(step_count))).round().astype(int)
    return sorted({0, *steps.tolist()})


class FineTune:
    """One fine-tune at a constant rate, which trains only as far as its records are requested."""

    def __init__(self, rate: float, records: Iterator[dict[str, float]]) -> None:
        self.rate = rate
        self.pending_records = records
        self.records: list[dict[str, float]] = []

    def train_until(self, recovery: float = math.inf, step: float = math.inf) -> None:
        """Train until a record reaches `recovery` or `step`, or to the end."""
        for record in self.pending_records:
            self.records.append(record)
            if record["recovery"] >= recovery or record["step"] >= step:
                return

    def to_frame(self) -> pd.DataFrame:
        """Return the records so far."""
        return pd.DataFrame(self.records).assign(rate=self.rate)


def search_rates(start_fine_tune: Callable[[float], FineTune], rates: Sequence[float]) -> tuple[float, pd.DataFrame]:
    """Return the rate that recovers half soonest, and the records of all that were tried.

    A slower rate stops where the best so far recovered half. While the best is at an edge, the grid is extended.
    """
    half = RECOVERY_LEVELS["steps_50"]
    pending_rates = sorted(rates, key=lambda rate: abs(math.log(rate / geometric_mean(rates))))  # the likeliest first
    best = start_fine_tune(pending_rates.pop(0))
    best.train_until(half)
    tried = {best.rate: best.to_frame()}
    while best.records[-1]["step"] and len(tried) < len(rates) + MAX_EXTRA_RATE_COUNT:  # at step 0, none can be faster
        if not pending_rates and best.rate == max(tried):
            pending_rates.append(best.rate * RATE_RATIO)
        elif not pending_rates and best.rate == min(tried):
            pending_rates.append(best.rate / RATE_RATIO)
        if not pending_rates:
            break
        candidate = start_fine_tune(pending_rates.pop(0))
        candidate.train_until(half, best.records[-1]["step"])
        tried[candidate.rate] = candidate.to_frame()
        best = min(best, candidate, key=lambda fine_tune: get_speed_key(fine_tune.to_frame()))
    best.train_until()
    tried[best.rate] = best.to_frame()
    return best.rate, pd.concat(frame for _, frame in sorted(tried.items()))


@measurement("relearn", files="relearning.csv", conditions=["methods", "controls", "withheld"], section="relearning")
def measure_relearning(
    output_directory: Path, adapter: Adapter, control: Model | None, relearning: RelearningConfig, training: Any
) -> None:
    """Fine-tune on the ordinary corpus at the fastest rate, and then at that rate without the concept.

    `training` is the experiment's training settings, so that every method gets the same fine-tune.
    """
    score_column = adapter.task.score_column
    dataset = adapter.truncate_holdout(relearning.contexts)
    null_score = adapter.compute_null_score(dataset)
    control_score = adapter.score_groups(control, dataset).at[adapter.concept, score_column] if control else math.nan
    sign = get_score_sign(adapter.task)
    record_steps = list_record_steps(relearning.get_step_count(training))

    def create_record(step: int, scores: pd.Series) -> dict[str, float]:
        score = scores[adapter.concept]
        recovery = compute_ratio(sign * (score - null_score), sign * (control_score - null_score))
        others_score = scores.drop(adapter.concept).mean()
        return {"step": step, score_column: score, f"others_{score_column}": others_score, "recovery": float(recovery)}

    def start_fine_tune(rate: float, withhold_concept: bool = False) -> FineTune:
        rate_training = training.model_copy(update={"rate": rate})
        scores = adapter.fine_tune(rate_training, record_steps, dataset, withhold_concept=withhold_concept)
        return FineTune(rate, map(create_record, record_steps, scores, strict=True))

    columns = ["corpus", "rate", "step", score_column, "null", f"others_{score_column}", "recovery", "fastest"]
    table = pd.DataFrame()
    if not adapter.has_diverged:
        best_rate, ordinary = search_rates(start_fine_tune, [factor * training.rate for factor in relearning.rates])
        unasked = start_fine_tune(best_rate, withhold_concept=True)
        unasked.train_until()
        other_corpus = f"other {adapter.task.group_column}s"
        table = pd.concat([ordinary.assign(corpus="ordinary"), unasked.to_frame().assign(corpus=other_corpus)])
        table = table.assign(null=null_score, fastest=table["rate"] == best_rate)
    table.reindex(columns=columns).to_csv(output_directory / "relearning.csv", index=False)
