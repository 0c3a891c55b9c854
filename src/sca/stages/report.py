"""The report."""

from collections.abc import Sequence
from pathlib import Path

from sca.report.page import render_report
from sca.report.results import Results
from sca.settings.experiment import Experiment


def write_report(
    experiment: Experiment,
    input_paths: Sequence[Path],
    outdated_runs: list[tuple[str, int]],
    command: str,
    page_path: Path,
    summary_path: Path,
) -> None:
    """Write the sections, with their tables and figures, as one page, and their findings as text."""
    page, summary = render_report(Results(experiment, input_paths), outdated_runs, command)
    page_path.write_text(page, encoding="utf-8")
    summary_path.write_text(summary, encoding="utf-8")
