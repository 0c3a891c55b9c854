"""Keeping the labels of a figure apart on a phone, and at the size that its user has set."""

import itertools
import logging
import textwrap
import warnings
from collections.abc import Iterable

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.transforms import BboxBase

log = logging.getLogger("sca")
HEIGHT_GROWTH_FACTOR = 1.2


def _list_tick_labels(axis: Axis) -> list[Text]:
    low, high = sorted(axis.get_view_interval())
    ticks = zip(axis.get_majorticklocs(), axis.get_majorticklabels(), strict=False)  # hidden labels are not listed
    return [label for location, label in ticks if low <= location <= high]


def _list_labels(figure: Figure) -> list[Text]:
    labels = [*figure.texts, *(text for legend in figure.legends for text in legend.get_texts())]
    for ax in figure.axes:
        labels += [ax.title, *ax.texts]
        for axis in (ax.xaxis, ax.yaxis) if ax.axison else ():
            labels += [axis.label, *_list_tick_labels(axis)]
    return labels


def _has_overlap(labels: Iterable[Text], canvas: BboxBase | None = None) -> bool:
    """Return whether two of `labels` overlap, or one extends past the bounding box `canvas`."""
    boxes = [label.get_window_extent() for label in labels if label.get_visible() and label.get_text()]
    is_clipped = canvas is not None and any(canvas.padded(1).count_contains(box.corners()) < 4 for box in boxes)
    return is_clipped or any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def _fit_to_width(ax: Axes) -> bool:
    """Wrap a title or an x label that is wider than `ax`, and rotate overlapping ticks. Return whether any changed."""
    has_changed = False
    for label in (ax.title, ax.xaxis.label):
        ratio = label.get_window_extent().width / ax.bbox.width
        if ratio > 1:
            line_length = max(map(len, label.get_text().splitlines())) / ratio
            label.set_text(textwrap.fill(label.get_text(), max(8, int(line_length)), break_long_words=False))
            has_changed = True
    if _has_overlap(_list_tick_labels(ax.xaxis)):
        ax.tick_params("x", labelrotation=90)
        has_changed = True
    return has_changed


def fit_labels(figure: Figure) -> bool:
    """Fit the title and the x labels of each panel of `figure` to its width, and return whether any changed."""
    for text in figure.texts:
        text.set_wrap(text.get_rotation() == 0)
    figure.draw_without_rendering()
    changed_axes = [ax for ax in figure.axes if _fit_to_width(ax)]
    return bool(changed_axes)


def resize_figure(figure: Figure, name: str, width: float, height: float | None) -> None:
    """Set the size of `figure` in inches. While labels overlap, `height` grows towards the figure's own."""
    own_height = figure.get_figheight()
    figure.set_size_inches(width, height or own_height)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "constrained_layout not applied")  # at a height that is then increased
        fit_labels(figure)
        figure.draw_without_rendering()
        while figure.get_figheight() < own_height and _has_overlap(_list_labels(figure), figure.bbox):
            figure.set_figheight(min(own_height, HEIGHT_GROWTH_FACTOR * figure.get_figheight()))
            figure.draw_without_rendering()
    if height and figure.get_figheight() > height:
        message = "figures.%s.size: labels overlap at a height of %g inches, so it is %.1f. Draw fewer `conditions`."
        log.warning(message, name, height, figure.get_figheight())
