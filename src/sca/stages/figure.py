"""One figure, in one format."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from sca.cache import registry
from sca.report.output import save_figure
from sca.report.results import Results
from sca.settings.components import Component
from sca.settings.errors import ScaError
from sca.settings.experiment import Experiment
from sca.settings.report import FigureConfig


def _check_conditions(results: Results, figure: Component, conditions: Sequence[str]) -> None:
    """Raise if `figure` has no data once it is restricted to `conditions`."""
    task_name = results.experiment.task.name
    section = registry.find_figure_section(figure, task_name)
    if section and "anchor" in registry.get_component("section", section, task_name=task_name).needs:
        drawn_conditions = set(results.list_anchored_conditions(section))
    else:
        drawn_conditions = set(conditions) & set(results.experiment.list_section_conditions(section))
    tables = [table for table in map(results.table, figure.tables) if "condition" in table]
    if not (drawn_conditions and tables) or any(table.empty for table in tables):
        raise ScaError(f"figures.{figure.name}.conditions: with only these, the figure has nothing to draw.")


def write_figure(experiment: Experiment, name: str, input_paths: Sequence[Path], path: Path) -> None:
    """Call the function of the figure `name` with its configured conditions and style, and save it to `path`."""
    figure = registry.get_component("figure", name, task_name=experiment.task.name)
    config = experiment.figures.get(name, FigureConfig())
    results = Results(experiment, input_paths, config.conditions)
    if config.conditions:
        _check_conditions(results, figure, config.conditions)
    save_figure(partial(results.call_component, figure), config, path)
