"""The checkpoint format of every task: a safetensors file whose header has the run's settings. Loading runs no code."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from sca.settings.errors import ScaError, validate_settings
from sca.settings.recipe import BaseRun

FORMAT = 1


def _compute_checksum(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> str:
    checksum = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        checksum.update(f"{name} {array.dtype}".encode() + array.tobytes())
    return checksum.hexdigest()


def has_non_finite_values(arrays: dict[str, np.ndarray]) -> bool:
    """Return whether any of `arrays` holds NaN or infinity."""
    return not all(np.isfinite(array).all() for array in arrays.values())


def read_checkpoint_file(path: Path | str, arrays: bool = True) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the validated header and the arrays of any task's checkpoint. Without `arrays`, skip the checksum too."""
    if Path(path).is_dir():
        example = Path(path, "checkpoint.safetensors")
        raise ScaError(f"{path} is a directory; expected a checkpoint file, such as {example}.")
    try:
        with safe_open(path, "numpy") as file:
            header_text = (file.metadata() or {}).get("sca")
            loaded = {name: file.get_tensor(name) for name in file.keys()} if arrays else {}  # noqa: SIM118
        header = json.loads(header_text or "{}")
    except (OSError, SafetensorError, TypeError, ValueError) as error:
        raise ScaError(f"{path} cannot be read as a checkpoint: {error}") from None
    if header_text is None:
        raise ScaError(f"{path} is a safetensors file, but not one that sca wrote.")
    if isinstance(header, dict) and header.get("format", FORMAT) != FORMAT:
        raise ScaError(f"{path} has format {header['format']} and this sca reads format {FORMAT}; upgrade sca.")
    if not isinstance(header, dict) or {"format", "settings", "step", "diverged"} - set(header):
        raise ScaError(f"{path} is damaged: its header is incomplete.")
    checksum = header.pop("sha256", None)  # optional in this format
    if arrays and checksum and checksum != _compute_checksum(header, loaded):
        raise ScaError(f"{path} is damaged: its contents have changed since sca wrote it.")
    del header["format"]
    return header, loaded


def get_task_name(header: dict[str, Any]) -> str | None:
    """Return the `task.name` in a checkpoint's `header`, or None if it has none, as the default task's do not."""
    match header["settings"]:
        case {"recipe": {"task": {"name": str(name)}}}:
            return name
    return None


@dataclass(frozen=True)
class BaseCheckpoint:
    """A run's settings and weights at one step. A task's subclass sets `task_name` and `run_type`."""

    task_name: ClassVar[str]
    run_type: ClassVar[type[BaseRun]]

    run: Any  # of `run_type`
    arrays: dict[str, np.ndarray]  # the weights; a resume state adds the optimiser's
    about: dict[str, Any]  # step, diverged, and the provenance: key, device, backend and library versions
    records: Sequence[dict[str, float]] = ()  # its trajectory up to that step

    @property
    def has_diverged(self) -> bool:
        """Whether it is marked as diverged, or has a value that is not finite."""
        return bool(self.about["diverged"]) or has_non_finite_values(self.arrays)

    def copy_with_changes(self, **fields: Any) -> Self:
        """Return a copy with other `fields`. It is no longer the run, so its provenance moves to `changed_from`."""
        origin = self.about.get("changed_from", self.about)
        about = {"key": None, "step": None, "diverged": self.about["diverged"], "changed_from": origin}
        if "edit_targets" in self.about:
            about["edit_targets"] = self.about["edit_targets"]
        return replace(self, **fields, about=about)

    def copy_with_task_config(self, task_config: Any) -> Self:
        """Return a copy whose `recipe.task` is `task_config`. Conditions that share a run may differ in that."""
        recipe = self.run.recipe.model_copy(update={"task": task_config})
        return replace(self, run=self.run.model_copy(update={"recipe": recipe}))

    def save(self, path: Path) -> None:
        """Write the arrays to `path`, under a header with the settings and a checksum."""
        header = {"format": FORMAT, "settings": json.loads(self.run.model_dump_json()), **self.about}
        if self.records:  # as lists, since the header's keys are sorted
            rows = [list(record.values()) for record in self.records]
            header["trajectory"] = {"columns": list(self.records[0]), "rows": rows}
        header["sha256"] = _compute_checksum(header, self.arrays)
        # One entry, since safetensors writes several in an order that varies.
        path.write_bytes(save(self.arrays, {"sca": json.dumps(header, sort_keys=True)}))

    @classmethod
    def load(cls, path: Path | str, arrays: bool = True) -> Self:
        """Read and validate the file at `path`. Without `arrays`, read only its header."""
        about, loaded = read_checkpoint_file(path, arrays)
        if get_task_name(about) not in (None, cls.task_name):
            raise ScaError(
                f"{path}: expected a checkpoint of the {cls.task_name} task, got the {get_task_name(about)} task's."
            )
        trajectory = about.pop("trajectory", {"rows": []})
        records = [dict(zip(trajectory["columns"], row, strict=True)) for row in trajectory["rows"]]
        return cls(validate_settings(cls.run_type, about.pop("settings"), str(path)), loaded, about, records)
