"""Resolution of the edit arguments of `Model`'s methods."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import chdir
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from sca.settings.errors import ScaError, describe_unknown, validate_settings
from sca.tasks.colour.settings.edits import Edit
from sca.tasks.colour.settings.task_config import TaskConfig
lazy from sca.settings.config import Config, load_config

DEFAULT_EDIT = Edit(slices="all", roles=("all",), doses=(1,))
ConfigFiles = Path | str | Sequence[Path | str]


class ExperimentEdits:
    """The named edits of a checkpoint's experiment. By default, that is the one in its path under `results/`."""

    def __init__(self, checkpoint: Path, experiment: str | None, configfile: ConfigFiles) -> None:
        run_directories = (path for path in checkpoint.absolute().parents if path.match("results/*/runs"))
        runs_directory = next(run_directories, None)
        self.experiment = experiment or (runs_directory.parent.name if runs_directory else None)
        self.project_directory = runs_directory.parents[2] if runs_directory else Path.cwd()
        files = [configfile] if isinstance(configfile, Path | str) else configfile
        self.configfiles = [Path(file).absolute() for file in files]

    @cached_property
    def config(self) -> Config:
        """Loaded on first use, since loading executes the project's plugins."""
        with chdir(self.project_directory):
            return load_config(*self.configfiles)

    def resolve_edits(self, task: TaskConfig) -> dict[str, Edit]:
        """Return the experiment's edits of a model of `task`, by name."""
        if self.experiment is None and not self.configfiles:
            return {}
        config = self.config
        if self.experiment is None:  # a `configfile` also loads the plugins that define a model's ops
            return {}
        if self.experiment not in config.names:
            message = describe_unknown("experiment", self.experiment, config.names)
            raise ScaError(f"{message} If a config file defines it, give that as the configfile.")
        with config.add_line_numbers():
            return config.resolve_edits(self.experiment, [task])


def _get_named_edit(name: Any, edits: Mapping[str, Edit]) -> Edit:
    if not edits:
        raise ScaError(
            f"edit: {name!r} cannot be looked up, since the model's experiment is unknown. "
            "Load the model from under results/, or give its experiment when you load it."
        )
    if not isinstance(name, str) or name not in edits:
        raise ScaError(f"edit: {describe_unknown('edit', name, edits)}")
    return edits[name]


def _check_dose(dose: Any) -> float:
    value = np.asarray(dose).tolist()  # also of a NumPy or torch scalar
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 2:
        hint = " For a named edit, pass `edit=`." if isinstance(value, str) else ""
        raise ScaError(f"dose: expected one number in [0, 2], got {dose!r}.{hint}")
    return float(value)


def resolve_edit(
    arguments: Mapping[str, Any], get_named_edits: Callable[[], Mapping[str, Edit]], is_required: bool = False
) -> tuple[Edit, float]:
    """Return the edit that `arguments` describe, and its dose. That is 0 if all are None, unless `is_required`."""
    valid_names = ["edit", "dose", *Edit.model_fields]
    for name in arguments:
        if name not in valid_names:
            raise ScaError(f"{name}: {describe_unknown('argument', name, valid_names)}")
    settings = {name: value for name, value in arguments.items() if value is not None}
    if not (settings or is_required):
        return DEFAULT_EDIT, 0
    base = _get_named_edit(settings.pop("edit"), get_named_edits()) if "edit" in settings else DEFAULT_EDIT
    dose = settings.pop("dose", None)
    edit = validate_settings(Edit, base.model_dump(exclude_none=True) | settings)
    if "doses" in settings and (dose is not None or len(edit.doses) > 1):
        raise ScaError("doses: a call makes an edit at one dose; pass `dose` alone, and call once for each.")
    return edit, edit.full_dose if dose is None else _check_dose(dose)
