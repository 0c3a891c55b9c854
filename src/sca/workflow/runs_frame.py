"""`sca.load_runs`: an experiment's runs as one DataFrame, with their measurements and their settings."""

import json
from collections.abc import Sequence
from contextlib import chdir
from pathlib import Path
from typing import Any

import pandas as pd

from sca.cache import layout
from sca.report.results import RUN, read_table
from sca.settings.conditions import describe_recipe
from sca.settings.config import load_config
from sca.settings.errors import ScaError
from sca.settings.experiment import Condition
from sca.settings.files import flatten_settings, path_exists
from sca.workflow.current import check_jobs, list_stamped_jobs
from sca.workflow.job_keys import Project

RENAMED_SETTINGS = {"removal": "removal.name", "objective": "objective.name"}  # `removal` is also a measurement


def _parse_scalar(text: str) -> Any:
    """Return the number, boolean or None that `text` spells, or else `text`, so that every value can be grouped by."""
    try:
        value = json.loads("Infinity" if text == "inf" else text)
    except ValueError:
        return text
    return text if isinstance(value, list | dict) else value


def _list_settings(condition: Condition) -> dict[str, Any]:
    strings = {path for path, value in flatten_settings(condition.recipe.model_dump()) if isinstance(value, str)}
    described = describe_recipe(condition.recipe)
    settings = {path: text if path in strings else _parse_scalar(text) for path, text in described.items()}
    identity = {"condition": condition.name, "family": condition.family, "from": condition.changes.get("from")}
    return identity | {RENAMED_SETTINGS.get(path, path): value for path, value in settings.items()}


def _tabulate_settings(conditions: Sequence[Condition]) -> pd.DataFrame:
    """Return a row per condition. A group that some set to null, such as `anchor`, says whether it is on."""
    rows = list(map(_list_settings, conditions))
    table = pd.DataFrame(rows)
    for path in table:
        is_on = [any(other.startswith(f"{path}.") for other in row) for row in rows]
        if any(is_on):
            table[path] = table[path].notna() | pd.Series(is_on)
    return table


def load_runs(
    experiment: str,
    configfile: Path | str | Sequence[Path | str] = (),
    directory: Path | str = ".",
    **overrides: Any,
) -> pd.DataFrame:
    """Return a row per run of `experiment`: the columns of tables/runs.csv, `checkpoint`, and each dotted setting.

    `configfile`, `directory` and `overrides` are what Snakemake was given as --configfile, --directory and --config.
    """
    files = [Path(file).absolute() for file in ([configfile] if isinstance(configfile, Path | str) else configfile)]
    with chdir(directory):
        keys = Project(load_config(*files, **overrides))[experiment]
        path = layout.get_path("table", experiment=experiment, name="runs")
        if not (path_exists(path) and check_jobs(keys, list_stamped_jobs(path.parents[1])).get(path)):
            raise ScaError(
                f"{path} is missing, or is not current for this config at the scale {keys.config.scale}. Run "
                f"`snakemake --cores 4 {path}`, or pass the `scale` and `configfile` that it was built with."
            )
        runs = read_table(path)
        runs["checkpoint"] = [
            str(layout.get_run_file_path(experiment, condition, seed, layout.CHECKPOINT_NAME).absolute())
            for condition, seed in runs[RUN].itertuples(index=False)
        ]
    settings = _tabulate_settings(list(keys.experiment.conditions.values()))
    return runs.merge(settings, on="condition", suffixes=("", ".setting"))
