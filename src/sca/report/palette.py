"""One colour per condition, throughout a report."""

import itertools
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

lazy import seaborn as sns

from sca.settings.experiment import Experiment

GREY = "#666666"
STATE_COLOURS = {"before the edit": "#c9c9c9", "after the edit": "#0072b2"}
CONTROL_COLOURS = ("#777777", "#222222", "#aaaaaa")
# Okabe and Ito's colour-blind-safe set, less its yellow, and then from Paul Tol's muted set. No set
# this large is safe by colour alone, so figures with many conditions also name each on an axis or panel.
COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#332288", "#882255", "#999933", "#117733", "#aa4499", "#44aa99"),
)
PALETTE: ContextVar[Any] = ContextVar("PALETTE", default=None)  # the `palette` of the figure that is being drawn


def apply_palette(colours: Mapping[str, str]) -> dict[str, str]:
    """Return the default `colours`, which are by name, or in their order those of the figure's `palette`."""
    palette = PALETTE.get()
    if not palette or isinstance(palette, Mapping):  # a mapping is by condition
        return dict(colours)
    return dict(zip(colours, sns.color_palette(palette, len(colours)).as_hex(), strict=True))


def get_condition_colours(experiment: Experiment) -> dict[str, str]:
    """Return a colour per condition. Controls are grey, and conditions that differ only in `labels` share one."""
    conditions = experiment.conditions
    control_methods = dict.fromkeys(conditions[name].method for name in experiment.controls)
    other_methods = dict.fromkeys(c.method for c in conditions.values() if c.method not in control_methods)
    method_colours = dict(zip(control_methods, itertools.cycle(CONTROL_COLOURS)))
    method_colours |= apply_palette(dict(zip(other_methods, itertools.cycle(COLOURS))))
    named = PALETTE.get() if isinstance(PALETTE.get(), Mapping) else {}
    return {name: named.get(name, named.get(c.family, method_colours[c.method])) for name, c in conditions.items()}
