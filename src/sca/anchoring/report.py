"""The result of `Anchor.report`: each group's loss against the dose, with other axes as the null."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure

COLUMNS = ["axis", "anchored", "dose", "group", "loss", "rise"]  # `rise` is `loss` less the unedited loss
MIN_ALPHA_MARGIN = 0.1  # an axis reads a concept if its group's mean α exceeds every other's by this, at some site
MIN_RISE_RATIO = 2  # it carries the concept if the group's loss rises this many times more than for any other axis,
MIN_RELATIVE_RISE = 0.05  # and by this fraction of the mean unedited loss


@dataclass(frozen=True)
class Report:
    """`table` has a row per axis, dose and group: `COLUMNS`, and `alpha`, the group's mean α at the best site.

    With a control model, `pre_edit_loss_increase` is each group's unedited loss less the control's; so is that column.
    """

    table: pd.DataFrame
    reads: bool
    carries: bool
    verdict: str
    pre_edit_loss_increase: dict[str, float] | None = None

    def __repr__(self) -> str:
        rises = self.table[self.table["anchored"]].pivot(index="dose", columns="group", values="rise")
        return f"{self.verdict}\n\nRise in loss:\n{rises.round(3)}"

    def plot(self) -> Figure:
        """Plot a line for each group, over a band that spans the same edit along the other axes."""
        figure = Figure((5.5, 3.4), layout="constrained")
        ax = figure.subplots()
        is_anchored = self.table["anchored"]
        sns.lineplot(self.table[is_anchored], x="dose", y="rise", hue="group", marker="o", palette="colorblind", ax=ax)
        band = self.table[~is_anchored].groupby("dose")["rise"].agg(["min", "max"])
        ax.fill_between(band.index, band["min"], band["max"], color="#dddddd", zorder=0, label="other axes, any group")
        ax.set(xticks=band.index, ylabel="rise in loss")
        ax.legend(frameon=False)
        sns.despine(ax=ax)
        return figure


def _describe_outcome(concept: str, reads: bool, carries: bool) -> str:
    if reads and carries:
        return f"The axis reads {concept!r} and carries it"
    if reads:
        return f"The axis reads {concept!r} but does not carry it"
    if carries:
        return f"The model needs the axis, but the axis does not tell {concept!r} from the rest"
    return f"The axis neither reads {concept!r} nor carries it"


def create_report(
    rows: Sequence[Any],
    site_alphas: Mapping[str, list[float]],
    concept: str,
    group: str,
    increases: dict[str, float] | None,
) -> Report:
    """Return the report on `concept`, whose data is `group`, from `rows` of `COLUMNS` and each group's α by site."""
    table = pd.DataFrame(rows, columns=COLUMNS)
    alphas = pd.DataFrame(list(site_alphas.values()), list(site_alphas))  # [group, site]
    margins = alphas.loc[group] - alphas.drop(group).max()  # [site]
    table["alpha"] = table["group"].map(alphas[margins.idxmax()])
    reads = bool(margins.max() >= MIN_ALPHA_MARGIN)

    full_dose = table[table["dose"] == 1]
    anchored = full_dose[full_dose["anchored"]].set_index("group")
    rise = anchored["rise"][group]
    spill = anchored["rise"].drop(group).max()
    null_rise = full_dose.loc[~full_dose["anchored"] & (full_dose["group"] == group), "rise"].max()
    mean_unedited_loss = (anchored["loss"] - anchored["rise"]).abs().mean()
    carries = bool(rise > max(MIN_RISE_RATIO * null_rise, MIN_RELATIVE_RISE * mean_unedited_loss))
    verdict = (
        f"{_describe_outcome(concept, reads, carries)}: its mean α leads every other group's by {margins.max():.2f}, "
        f"and removing it changes its loss by {rise:+.3f}, against at most {null_rise:+.3f} for another axis and "
        f"{spill:+.3f} on another group."
    )
    if increases:
        table["pre_edit_loss_increase"] = table["group"].map(increases)
        worst_group = max(increases, key=increases.__getitem__)
        verdict += f" The largest pre_edit_loss_increase is {increases[worst_group]:+.3f}, on {worst_group!r}."
    return Report(table, reads, carries, verdict, increases)
