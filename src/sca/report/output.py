"""Saving a figure in the report's style, with the overrides under `figures`."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import is_color_like
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, fontManager
lazy import seaborn as sns

from sca.report.labels import fit_labels, resize_figure
from sca.report.palette import PALETTE
from sca.settings.errors import ScaError, describe_unknown
from sca.settings.report import FigureConfig

PAGE_SIZE = (9.0, 4.0)  # inches. A figure is at most this wide.
PHONE_SIZE = (4.0, 3.4)
RC_PARAMS: Any = {
    "font.size": 9,
    "axes.titlesize": "medium",
    "figure.labelsize": "medium",
    "figure.titlesize": "large",
    "figure.constrained_layout.use": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ececec",
    "legend.frameon": False,
    "text.parse_math": False,
    "svg.hashsalt": "sca",  # the same figure gives the same bytes
    "pdf.fonttype": 42,  # TrueType, which journals ask for
    "savefig.dpi": 180,
}
SAVE_OPTIONS: dict[str, Any] = {
    ".svg": {"metadata": {"Date": None}},
    ".pdf": {"metadata": {"CreationDate": None}},
    ".webp": {"pil_kwargs": {"quality": 80, "method": 2}},
}


def _list_palette_colours(palette: Any, path: Path) -> list[Any]:
    """Return the colours of `palette`, or raise `ScaError` if it is not a palette."""
    colours = list(palette.values()) if isinstance(palette, dict) else palette
    with suppress(ValueError):
        colours = sns.color_palette(palette) if isinstance(palette, str) else colours
    if not (isinstance(colours, list) and colours and all(map(is_color_like, colours))):
        raise ScaError(
            f"figures.{path.stem}.palette: expected the name of a seaborn palette, a list of colours, or colours by "
            f"condition, got {palette!r}. Quote a colour such as '#0072b2', or YAML reads it as a comment."
        )
    return colours


def _build_rc_params(config: FigureConfig, path: Path) -> Any:
    width, height = config.size or PAGE_SIZE
    size = PHONE_SIZE if path.suffix == ".webp" else (width, height or min(width, PAGE_SIZE[1]))
    rc_params = RC_PARAMS | {"figure.figsize": size}
    if config.palette is not None:  # the cycle serves a plugin's figure
        rc_params["axes.prop_cycle"] = plt.cycler(color=_list_palette_colours(config.palette, path))
    if config.font_size:
        rc_params["font.size"] = config.font_size
    if config.font:
        fonts = ["serif", "sans-serif", "monospace", *sorted(fontManager.get_font_names())]
        if config.font not in fonts:
            raise ScaError(f"figures.{path.stem}.font: {describe_unknown('font', config.font, fonts)}")
        rc_params["font.family"] = [config.font, "DejaVu Sans"]  # which has α and ⏎
    return rc_params


def _set_title(figure: Figure, title: str) -> None:
    """Set the `title` of `figure`, on its legend if it has one, since the two would overlap."""
    if figure.legends:
        figure.legends[0].set_title(title, FontProperties(size="large"))
    else:
        figure.suptitle(title)


def save_figure(plot: Callable[[], Any], config: FigureConfig, path: Path) -> None:
    """Call `plot` with the style `config`, and save to `path` the Figure, Axes or seaborn grid that it returns."""
    mpl.use("agg")
    np.random.seed(0)  # for seaborn's jitter
    # From matplotlib's own defaults, since no matplotlibrc is in a figure's key.
    with plt.style.context(["default", _build_rc_params(config, path)]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The figure layout has changed")  # seaborn's grids set their own
        with PALETTE.set(config.palette):
            plotted = plot()
        figure = getattr(plotted, "figure", None)
        if not isinstance(figure, Figure):
            raise ScaError(f"the figure {path.stem!r} must return a matplotlib Figure, not a {type(plotted).__name__}.")
        if config.title:
            _set_title(figure, config.title)
        if path.suffix == ".webp":
            if not fit_labels(figure):
                figure.set_layout_engine("none")  # it has just been laid out, which is most of the cost of saving it
        elif config.size:
            resize_figure(figure, path.stem, *config.size)
        figure.savefig(path, **SAVE_OPTIONS.get(path.suffix, {}))
        plt.close("all")
