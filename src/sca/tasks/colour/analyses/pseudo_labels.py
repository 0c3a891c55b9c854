"""The pseudo-labels of edit-aware training, against the true op."""

import pandas as pd
lazy from matplotlib.figure import Figure

from sca.report.prose import Writeup, format_range, format_run_count, format_table
from sca.report.results import RUN, Results
from sca.settings import components
lazy from sca.report import style

RATE_LABELS = {
    "pseudo_true_positive_rate": "of the op's lines",
    "pseudo_false_positive_rate": "of other ops' lines",
    "pseudo_positive_fraction": "of all lines",
}


@components.table("pseudo-labels", tables="trajectories", section="pseudo-labels")
def compute_pseudo_labels_table(results: Results) -> pd.DataFrame:
    """Return the last record of each edit-aware run."""
    records = results.select_section_rows("pseudo-labels", "trajectories")
    last_records = records.dropna(subset="pseudo_labels_unsound").drop_duplicates(RUN, keep="last")
    return last_records[[*RUN, *RATE_LABELS]].assign(unsound=last_records["pseudo_labels_unsound"] > 0)


@components.figure(
    "pseudo-labels",
    tables="pseudo-labels",
    caption="The fraction of lines that are pseudo-positive at the end of training. A dot is a run. The edited model "
    "is trained on the rest, so the first fraction should be near 1 and the second near 0.",
)
def plot_pseudo_labels(results: Results) -> Figure:
    runs = results.table("pseudo-labels")
    figure, axes = style.plot_strips(results, runs, list(RATE_LABELS))
    for column, ax in axes.items():
        ax.set(xlabel=RATE_LABELS[column], xlim=(-0.05, 1.05))
    return style.finalize_figure(figure)


@components.section(
    "pseudo-labels", title="The pseudo-labels", tables="pseudo-labels", figures="pseudo-labels", needs="edit-aware"
)
def render_section(results: Results) -> Writeup:
    runs = results.table("pseudo-labels")
    true_rates = format_range(100 * runs["pseudo_true_positive_rate"], 0)
    false_rates = format_range(100 * runs["pseudo_false_positive_rate"], 0)
    headings = results.get_headings(RUN) | RATE_LABELS | {"unsound": "unsound"}
    return Writeup(
        question="Edit-aware training keeps pseudo-positive lines from the edited model. Are those the op's lines?",
        rule="A line is pseudo-positive if it is labelled or lies far enough along the axis. Training never sees the "
        "true op. A run's pseudo-labels are unsound if they are wrong on more than a fifth of the op's lines, or a "
        "third of the others, since the record before its last.",
        headline=f"The pseudo-labels are sound on {format_run_count(int((~runs['unsound']).sum()), len(runs))}.",
        finding=f"They mark {true_rates}% of the op's lines as positive, and {false_rates}% of the others.",
        tables=[format_table("The fraction that is pseudo-positive.", "pseudo-labels", runs, headings)],
    )
