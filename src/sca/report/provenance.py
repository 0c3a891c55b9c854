"""The columns of the table `runs` that come from the checkpoints' headers, for any task."""

from typing import Any

import pandas as pd

from sca.report.results import RUN, Results
from sca.tasks.checkpoint import read_checkpoint_file


def _format_library_versions(header: dict[str, Any]) -> str:
    """Return text such as `numpy 2.5.5, torch 2.16.0`. sca's own code is in the key, and a driver changes no bits."""
    versions = sorted(header["versions"].items())
    return ", ".join(f"{name} {version}" for name, version in versions if name not in ("sca", "cuda-driver"))


def read_provenance(results: Results) -> pd.DataFrame:
    """Return `diverged`, `step`, `device`, `backend` and `libraries`, indexed by condition and seed."""
    rows = []
    for condition, seed in results.experiment.runs:
        path = results.get_run_file_path(condition, seed, "checkpoint.safetensors")
        header, _ = read_checkpoint_file(path, arrays=False)
        row = {name: header[name] for name in ("diverged", "step", "device", "backend")}
        rows.append({"condition": condition.name, "seed": seed, **row, "libraries": _format_library_versions(header)})
    return pd.DataFrame(rows).set_index(RUN)
