"""An interactive widget that applies the main edit to a few held-out contexts of each run."""

import base64
import json
import zlib
from typing import Any

import numpy as np

from sca.report.prose import Writeup, format_count
from sca.report.results import RUN, Results
from sca.settings import components
from sca.settings.edits import MAIN_EDIT
from sca.settings.experiment import Condition
from sca.tasks.colour.data.colours import get_hex_codes

MAX_DATA_BYTES = 1_000_000  # of all runs together


def _encode_run(results: Results, condition: Condition, seed: int) -> str:
    """Return one run's data as base64 of deflated JSON, in integer percentages."""
    task = condition.recipe.task
    with np.load(results.get_run_file_path(condition, seed, "examples.npz")) as arrays:
        fractions = {name: arrays[name] for name in ("bayes", "null", "p", "alpha")} | {"off": 1 - arrays["p"].sum(-1)}
        data = {name: np.rint(100 * values).astype(int).tolist() for name, values in fractions.items()}
        data["truth"] = (arrays["truth"] > 0).astype(int).tolist()
        data |= {"contexts": arrays["contexts"].tolist(), "ops": [task.ops[op] for op in arrays["op"]]}
    text = json.dumps(data | {"colours": get_hex_codes(task.levels)}, separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode(), 9)).decode()


@components.section("explorer", title="Try the edit", tables="runs", needs="edit", files="examples.npz")
def render_section(results: Results) -> Writeup:
    experiment = results.experiment
    remaining_bytes = MAX_DATA_BYTES
    runs: dict[tuple[str, int], dict[str, Any]] = {}
    rows = results.select_section_rows("explorer", "runs")
    finished = rows[~rows["diverged"]]
    # If not all fit, the run of each condition that spills most goes in before any second one.
    spill_ranks = finished.groupby("condition")["spill_raw"].rank(method="first", ascending=False)
    for name, seed in finished.loc[spill_ranks.sort_values(kind="stable").index, RUN].itertuples(index=False):
        data = _encode_run(results, experiment.conditions[name], seed)
        remaining_bytes -= len(data)
        if remaining_bytes < 0:
            break
        runs[name, seed] = {"name": f"{name}, seed {seed}", "data": data}
    section_runs = list(rows[RUN].itertuples(index=False, name=None))
    anchored_first = sorted(runs, key=lambda run: (run[0] not in experiment.anchored, section_runs.index(run)))
    widget_data = {"runs": [runs[run] for run in anchored_first], "doses": [0, *experiment.edits[MAIN_EDIT].doses]}
    omitted_counts = {
        "that diverged": len(rows) - len(finished),
        "for which this file has no room, those of each condition that spill least": len(finished) - len(runs),
    }
    return Writeup(
        question="What does the edit do to one answer?",
        rule="Pick a run and a held-out context, then move the dose of the main edit. These are the first contexts "
        "of each op in the holdout, not chosen ones.",
        more=[
            f"Not shown: {format_count(count, 'run')} {reason}." for reason, count in omitted_counts.items() if count
        ],
        widget=("explorer.html", widget_data) if runs else None,
    )
