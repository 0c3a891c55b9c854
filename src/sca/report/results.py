"""Read access to an experiment's files. Only declared inputs are readable, so a key covers all that is read."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import nullcontext
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sca.cache import layout, registry
from sca.report.spreadsheets import unescape_formulas
from sca.report.task_report import get_task_report
from sca.report.typed_csv import read_typed_csv
from sca.settings.components import Component
from sca.settings.errors import wrap_plugin_errors
from sca.settings.experiment import Condition, Experiment
from sca.settings.report import SectionConfig

RUN = ["condition", "seed"]
# Columns that are read as text even if a value looks like `1` or `nan`.
TEXT_COLUMNS = [
    *("condition", "control", "baseline", "family", "task", "edit", "op", "onto", "worst_op", "worst_op_raw", "value"),
    *("published", "series", "seeds_used", "withheld", "partner", "at", "spill_reason", "verdict", "changes"),
    *("concept", "group", "worst_group_raw", "token", "slices", "roles", "method", "against", "probe", "along"),
]
HEADINGS = {
    "removal": "removal, net",
    "removal_raw": "removal, raw",
    "spill": "spill, net",
    "spill_raw": "spill, raw",
    "spill_verdict": "spill, raw and net",
    "reach": "selective reach",
    "kept": "kept the anchor",
    "selective": "net spill within the gate",
}
NO_VERDICT = "no verdict"  # for a skill below `gates.learned`


def read_table(path: Path, columns: list[str] | None = None) -> pd.DataFrame:
    """Read `columns` of the built-in CSV or Parquet file at `path`."""
    if path.suffix == ".parquet":
        return pd.read_parquet(path, columns=columns)
    na_values = {name: [""] if name in TEXT_COLUMNS else ["", "nan"] for name in pd.read_csv(path, nrows=0)}
    dtypes = dict.fromkeys(TEXT_COLUMNS, str)
    table = pd.read_csv(path, usecols=columns, dtype=dtypes, keep_default_na=False, na_values=na_values)
    return unescape_formulas(table)


class Results:
    """Read access to an experiment and to the files that one table, figure or report declares as inputs."""

    def __init__(self, experiment: Experiment, inputs: Iterable[Path], condition_filter: Collection[str] = ()) -> None:
        self.experiment = experiment
        self.gates = experiment.gates
        self.inputs = set(inputs)
        self.condition_filter = condition_filter  # if nonempty, tables are filtered to these conditions

    def call_component(self, component: Component, section: SectionConfig | None = None) -> Any:
        """Call the function of `component`. Its tables are filtered to the conditions and seeds of `section`."""
        table_names = iter(component.tables)
        arguments: list[Any] = []
        for parameter in component.inputs:
            if parameter == "results":
                arguments.append(self if component.built_in else deepcopy(self))  # a plugin may mutate its argument
                continue
            rows = self.table(next(table_names))
            if section and "condition" in rows:
                rows = self.select_section_rows(section, rows)
            arguments.append(rows)
        settings = component.resolve_settings(section.settings if section else {})
        with nullcontext() if component.built_in else wrap_plugin_errors(f"the {component.kind} {component.name!r}"):
            return component.function(*arguments, **settings)

    def _require_input(self, path: Path) -> Path:
        if path not in self.inputs:
            raise LookupError(f"{path} is not an input here; list it under `tables` or `files` in the decorator.")
        return path

    def get_input_path(self, rule: str, **wildcards: object) -> Path:
        """Return the path of the input that `rule` makes for these `wildcards`."""
        return self._require_input(layout.get_path(rule, experiment=self.experiment.name, **wildcards))

    def get_run_file_path(self, condition: Condition, run: int | str, name: str) -> Path:
        """Return the path of the file `name` in the directory of a run or snapshot."""
        return self._require_input(layout.get_run_file_path(self.experiment.name, condition.name, run, name))

    def table(self, name: str) -> pd.DataFrame:
        """Read tables/<name>.csv."""
        path = self.get_input_path("table", name=name)
        is_typed = registry.is_typed_table(name, self.experiment.task.name)
        rows = unescape_formulas(read_typed_csv(path)) if is_typed else read_table(path)
        if self.condition_filter and "condition" in rows:
            return rows[rows["condition"].isin(self.condition_filter)]
        return rows

    def has_table(self, name: str) -> bool:
        """Return whether the `optional` table `name` is among the inputs."""
        return layout.get_path("table", experiment=self.experiment.name, name=name) in self.inputs

    def each_run(self, name: str, columns: list[str] | None = None) -> Iterator[tuple[Condition, int, pd.DataFrame]]:
        """Yield (condition, seed, contents of the file `name`) for each run, reading one file at a time."""
        for condition, seed in registry.list_runs_with(self.experiment, name):
            rows = read_table(self.get_run_file_path(condition, seed, name), columns)
            if name == "trajectory.csv" and condition.trained_concept:  # the margins are of the shared run's concept
                rows[list(rows.filter(regex="^margin_"))] = float("nan")
            yield condition, seed, rows

    def aggregate_runs(
        self, name: str, aggregate: Callable[[pd.DataFrame], pd.DataFrame], columns: list[str] | None = None
    ) -> pd.DataFrame:
        """Apply `aggregate` to the file `name` of each run, and join the results into one table."""
        return join_runs((condition, seed, aggregate(rows)) for condition, seed, rows in self.each_run(name, columns))

    def select_section_rows(
        self, section: str | SectionConfig, table: str | pd.DataFrame, extra_conditions: Iterable[str] = ()
    ) -> pd.DataFrame:
        """Return the rows of `table` for the conditions of `section` and for `extra_conditions`.

        The seeds are the section's. A condition with none of those has all of its own.
        """
        experiment = self.experiment
        rows = self.table(table) if isinstance(table, str) else table
        names = {*experiment.list_section_conditions(section), *extra_conditions}
        rows = rows[rows["condition"].isin(names)]
        if "seed" not in rows:
            return rows
        requested_seeds = set(experiment.get_section(section).seeds or ())
        runs = set()
        for name in names:
            condition_seeds = experiment.conditions[name].seeds
            seeds = requested_seeds.intersection(condition_seeds) or condition_seeds
            runs |= {(name, seed) for seed in seeds}
        return rows[pd.MultiIndex.from_frame(rows[RUN]).isin(runs)]

    def select_compared_runs(self, section: str, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the `rows` that a difference between conditions uses."""
        seeds = [seed for seed in rows["seed"].unique() if self.experiment.is_seed_compared(section, seed)]
        return rows[rows["seed"].isin(seeds)]

    def select_with_controls(self, section: str, table: str | pd.DataFrame) -> pd.DataFrame:
        """Return the rows of `table` for the conditions of `section` and for their controls."""
        experiment = self.experiment
        controls = [experiment.conditions[name].control for name in experiment.list_section_conditions(section)]
        return self.select_section_rows(section, table, extra_conditions=filter(None, controls))

    def select_main_concept(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the `rows` whose `concept` is the target of their condition's main edit."""
        experiment = self.experiment
        concepts = {name: experiment.get_main_concept(condition) for name, condition in experiment.conditions.items()}
        return rows[rows["concept"] == rows["condition"].map(concepts)]

    def select_anchored(self, rows: pd.DataFrame) -> pd.DataFrame:
        return rows[rows["condition"].isin(self.experiment.anchored)]

    def select_anchored_rows(self, section: str, table: str | pd.DataFrame) -> pd.DataFrame:
        return self.select_anchored(self.select_section_rows(section, table))

    def list_anchored_conditions(self, section: str) -> list[str]:
        anchored = set(self.experiment.anchored).intersection(self.condition_filter or self.experiment.conditions)
        return [name for name in self.experiment.list_section_conditions(section) if name in anchored]

    def get_control_values(self, values: pd.Series, runs: Iterable[tuple[str, int]]) -> np.ndarray:
        """Return, for each of `runs`, the entry of `values` for its control at the same seed, or else NaN."""
        values_by_run = values.to_dict()  # `Series.get` would not treat a control of None as a missing key
        conditions = self.experiment.conditions
        return np.array([values_by_run.get((conditions[name].control, seed), np.nan) for name, seed in runs])

    def get_heading(self, column: str) -> str:
        """Return the heading that the page displays for `column`."""
        task = self.experiment.task
        headings = {
            **HEADINGS,
            task.score_column: task.score_label,
            f"net_{task.score_column}": f"net {task.score_label}",
            "margin": f"{task.group_column} margin, best slice",
            **get_task_report(self.experiment).headings,
        }
        return headings.get(column, column.replace("_", " "))

    def get_headings(self, columns: Iterable[str]) -> dict[str, str]:
        """Return the heading of each of `columns`, as `format_table` takes them."""
        return {column: self.get_heading(column) for column in columns}

    def get_learned_conditions(self, runs: pd.DataFrame) -> set[str]:
        """Return the conditions whose mean skill over `runs` is at least `gates.learned`."""
        skill = runs.groupby("condition")["skill"].mean()
        return set(skill.index[skill >= self.gates.learned])


def join_runs(frames: Iterable[tuple[Condition, int, pd.DataFrame]]) -> pd.DataFrame:
    """Concatenate `frames` into one table whose first columns are `condition` and `seed`."""
    labelled = [frame.assign(condition=condition.name, seed=seed) for condition, seed, frame in frames]
    table = pd.concat(labelled, ignore_index=True)
    return table[[*RUN, *(column for column in table if column not in RUN)]]


def join_measurement(results: Results, file: str) -> pd.DataFrame:
    """Concatenate the `file` that a plugin's measurement wrote for each run."""
    runs = list(results.each_run(file))
    # A run that diverged has no columns, and joining it would turn integers into floats.
    runs = [(condition, seed, frame) for condition, seed, frame in runs if len(frame.columns)] or runs
    if any("index" in frame for _, _, frame in runs):  # row labels 0, 1, ... are not saved as a column
        runs = [
            (condition, seed, frame if "index" in frame else frame.reset_index()) for condition, seed, frame in runs
        ]
    return join_runs(runs)
