"""Material for a paper: a table as LaTeX or Markdown, and methods.md."""

from collections.abc import Sequence
from pathlib import Path

from sca.cache import registry
from sca.report import markup
from sca.report.methods import render_methods
from sca.report.results import Results
from sca.settings.experiment import Experiment


def write_formatted_table(experiment: Experiment, name: str, input_paths: Sequence[Path], path: Path) -> None:
    """Write the table `name` to `path`, as LaTeX if its suffix is .tex, and otherwise as Markdown."""
    results = Results(experiment, input_paths)
    table = results.table(name)
    is_plugin_table = registry.is_typed_table(name, experiment.task.name)  # whose columns have no known meaning
    cells = markup.format_cells(table) if is_plugin_table else markup.format_with_intervals(results, table)
    render = markup.render_latex_table if path.suffix == ".tex" else markup.render_markdown_table
    path.write_text(render(cells), encoding="utf-8")


def write_methods(
    experiment: Experiment, input_paths: Sequence[Path], outdated_runs: list[tuple[str, int]], path: Path
) -> None:
    """Write methods.md to `path`."""
    path.write_text(render_methods(Results(experiment, input_paths), outdated_runs), encoding="utf-8")
