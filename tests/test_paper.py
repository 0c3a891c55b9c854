"""Tables as LaTeX and Markdown, and figures at the width of a paper's column."""

import itertools
import shutil
import string
import subprocess
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from matplotlib.colors import to_hex
from matplotlib.text import Text
from PIL import Image
from support import FakeResults

import sca
from sca.report import markup, style
from sca.report.output import save_figure
from sca.settings.report import FigureConfig
from sca.stages.markup import write_formatted_table

TEXTS = ["[1] *a*", r"\input{x} 5% a_b", "a|b <i>&amp; --", string.punctuation]


def test_each_estimate_is_beside_its_interval():
    results = FakeResults(conditions={"a": {}})
    row = {"condition": "007", "measure": "spill_raw", "n": 3, "difference": 0.0101, "low": -0.002, "high": 0.0222}
    results.write_table("contrasts", pd.DataFrame([row | {"p": 1e-5}, {"condition": "b", "measure": "eem", "n": 0}]))
    for name in ("a.tex", "a.md"):
        write_formatted_table(results.experiment, "contrasts", results.inputs, Path(name))
    assert Path("a.tex").read_text().splitlines()[3:7] == [
        r"condition & measure & n & difference (95\% CI) & p \\",
        r"\midrule",
        r"007 & spill, raw & 3 & +0.010 ($-$0.002~to~0.022) & \textless{} 0.001 \\",
        r"b & EEM & 0 & – & – \\",
    ]
    assert "+0.010 (−0.002\u00a0to\u00a00.022)" in Path("a.md").read_text()


def test_text_is_literal_in_markdown():
    text = markup.render_markdown_table(pd.DataFrame({"*x*": [*TEXTS, "two\n\nlines"]}))
    cells = [token.children for token in MarkdownIt("commonmark").enable("table").parse(text) if token.children]
    assert [[(part.type, part.content) for part in cell] for cell in cells] == [
        [("text", expected)] for expected in ("*x*", *TEXTS, "two lines")
    ]


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs LaTeX and poppler")
def test_text_is_literal_in_latex():
    table = markup.render_latex_table(pd.DataFrame({"α #": TEXTS * 12}))
    preamble = r"\documentclass{article}\usepackage{booktabs,longtable}\begin{document}"
    Path("a.tex").write_text(f"{preamble}\n{table}\\end{{document}}")
    subprocess.run(["pdflatex", "-halt-on-error", "a.tex"], check=True, capture_output=True, stdin=subprocess.DEVNULL)
    text = subprocess.check_output(["pdftotext", "-layout", "a.pdf", "-"], text=True)
    assert [text.count(part) for part in ("[1] *a*", r"\input{x} 5% a", "a|b <i>&amp; --")] == [12] * 3


def list_overlaps(figure):
    """Return the drawn labels that overlap one another or leave the canvas."""
    drawn = []
    original_draw = Text.draw

    def record_draw(text, renderer):
        if text.get_visible() and text.get_text().strip():
            drawn.append((text.get_text(), text.get_window_extent(renderer).padded(-0.7)))
        original_draw(text, renderer)

    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    Text.draw = record_draw
    try:
        figure.draw_without_rendering()
    finally:
        Text.draw = original_draw
    overlaps = [(a, b) for (a, box), (b, other) in itertools.combinations(drawn, 2) if box.overlaps(other)]
    canvas = figure.bbox.padded(1)
    return overlaps + [(text, "edge") for text, box in drawn if canvas.count_contains(box.corners()) < 4]


def draw_strips(**settings):
    names = ["control", "a-pull.weight-0.1-repel.weight-1-and-a-long-name", "b", "c"]
    results = FakeResults(conditions={name: {"anchor": None} for name in names})
    runs = pd.DataFrame({"condition": np.repeat(names, 2), "spill": np.linspace(0, 0.001, 8), "removal": 0.5})
    figures = []

    def plot():
        figures.append(style.finalize_figure(style.plot_strips(results, runs, ["spill", "removal"])[0]))
        return figures[0]

    save_figure(plot, FigureConfig(**settings), Path("strips.svg"))
    return figures[0]


def test_a_figure_at_a_columns_width_has_its_palette_and_no_overlaps():
    figure = draw_strips(size=(3.3, 2), palette=["red", "blue"])
    assert figure.get_figwidth() == 3.3
    assert list_overlaps(figure) == []
    colours = [to_hex(dots.get_facecolor()[0]) for dots in figure.axes[0].collections if len(dots.get_offsets())]
    assert colours == ["#777777", "#ff0000", "#0000ff", "#ff0000"]


@pytest.mark.parametrize("palette", ["no-such-palette", ["red", None], [], {"b": "reddish"}])
def test_an_invalid_palette_is_named(palette):
    with pytest.raises(sca.ScaError, match="figures.strips.palette"):
        draw_strips(palette=palette)


@pytest.mark.parametrize("label", ["short", "a label that is far wider than its panel on a phone"])
def test_no_label_leaves_a_phones_figure(label):
    figure, axes = plt.subplots(1, 2, figsize=(4, 3), layout="constrained")
    for ax in axes:
        ax.set(title=label, xlabel=label)
    save_figure(lambda: figure, FigureConfig(), Path("figure.webp"))
    with Image.open("figure.webp") as image:
        assert np.asarray(image)[:, [0, -1]].min() > 230  # the outermost columns are blank
