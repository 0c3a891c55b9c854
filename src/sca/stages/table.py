"""One table."""

from collections.abc import Sequence
from pathlib import Path

from sca.cache import registry
from sca.report.results import Results
from sca.report.spreadsheets import escape_formulas
from sca.report.typed_csv import flatten_labels, write_typed_csv
from sca.settings.experiment import Experiment


def write_table(experiment: Experiment, name: str, input_paths: Sequence[Path], path: Path) -> None:
    """Call the function of the table `name`, and write its result to `path`."""
    table = registry.get_component("table", name, task_name=experiment.task.name)
    frame = Results(experiment, input_paths).call_component(table)
    if registry.is_typed_table(name, experiment.task.name):
        description = f"the table {name!r}"
        write_typed_csv(escape_formulas(flatten_labels(frame, description)), path, description)
    else:
        escape_formulas(frame).to_csv(path, index=any(frame.index.names))
