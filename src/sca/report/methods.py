"""methods.md: how an experiment was trained, edited and judged, as a draft for a paper's methods section."""

import html
import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version

import pandas as pd

from sca import DISTRIBUTION
from sca.report import overview
from sca.report.glossary import Glossary
from sca.report.markup import escape_markdown, format_cells, render_markdown_table
from sca.report.page import create_environment
from sca.report.results import Results
from sca.settings.conditions import describe_recipe
from sca.settings.files import format_setting

MARKDOWN_BY_TAG = {"</p>": "\n\n", "<b>": "**", "</b>": "**", "<i>": "*", "</i>": "*"}  # other tags are dropped
ANALYSIS_LIBRARIES = (DISTRIBUTION, "snakemake", "torch", "numpy", "pandas", "scipy", "scikit-learn")


def _convert_to_markdown(paragraphs: str) -> str:
    """Convert the HTML `paragraphs` of a task's recipe.html, so that the report and methods.md say the same."""
    parts = re.split(r"(<[^>]+>)", paragraphs)  # text and tags alternate
    parts[::2] = [escape_markdown(html.unescape(text)) for text in parts[::2]]
    parts[1::2] = [MARKDOWN_BY_TAG.get(tag, "") for tag in parts[1::2]]
    return "\n".join(line.strip() for line in "".join(parts).splitlines()).strip()


def _render_table(rows: Iterable[Sequence[object]], columns: Sequence[str]) -> str:
    return render_markdown_table(format_cells(pd.DataFrame(rows, columns=columns)))


def _format_settings(settings: Iterable[tuple[str, object]]) -> str:
    return "; ".join(f"{name}: {format_setting('', value)}" for name, value in settings)


def render_methods(results: Results, outdated: list[tuple[str, int]]) -> str:
    """Return methods.md. `outdated` lists the runs that earlier code trained."""
    experiment = results.experiment
    runs = results.table("runs")
    conditions = [
        (name, ", ".join(map(str, c.seeds)), c.control, _format_settings(c.changes.items()) or None)
        for name, c in experiment.conditions.items()
    ]
    edits = [
        (name, _format_settings((key, value) for key, value in edit if value not in (None, False)))
        for name, edit in experiment.edits.items()
    ]
    software = runs.groupby(["device", "backend", "libraries"]).size().reset_index().to_numpy()
    analysis_versions = [f"{name} {version(name)}" for name in ANALYSIS_LIBRARIES]
    environment = create_environment(experiment, Glossary(experiment))
    environment.filters |= {"escape_markdown": escape_markdown, "convert_to_markdown": _convert_to_markdown}
    return environment.get_template("methods.md").render(
        experiment=experiment,
        conditions=_render_table(conditions, ["condition", "seeds", "control", "differences from the recipe"]),
        edits=_render_table(edits, ["edit", "settings"]),
        gates=_format_settings(experiment.gates),
        software=_render_table(software, ["device", "back end", "libraries", "runs"]),
        analysis_versions=[f"Python {platform.python_version()}", *analysis_versions],
        warnings=overview.list_warnings(results, outdated),
        settings=_render_table(describe_recipe(experiment.recipe).items(), ["setting", "value"]),
    )
