"""GPU profiles. Such a profile names a Snakefile that calls `use_gpu` and then includes the project's.

A profile's own `config` would be dropped by any `--config`, and its `set-resources` by any `--set-resources`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

GPU_DEFAULTS = {"scale": "paper", "device": "cuda"}
GPU_RESOURCE_NAMES = ("gpu", "gpu_model", "gres")


class GpuProfile(NamedTuple):
    """What `use_gpu` was given."""

    project_directory: Path
    resources: dict[str, Any]


_gpu_profiles: dict[int, GpuProfile] = {}  # by the id of the workflow


def use_gpu(workflow: Any, **resources: Any) -> None:
    """Apply `GPU_DEFAULTS` to `workflow`, and give `resources` to the rules that can use a GPU."""
    project_directory = Path(workflow.basedir).parents[1]  # from profiles/<name>/
    _gpu_profiles[id(workflow)] = GpuProfile(project_directory, resources)


def get_gpu_profile(workflow: Any) -> GpuProfile | None:
    """Return the GPU profile of `workflow`, if it has one."""
    return _gpu_profiles.get(id(workflow))


def requests_gpu(resources: Mapping[str, Any]) -> bool:
    """Return whether a job with these Snakemake `resources` is given a GPU."""
    values = {name: str(getattr(value, "raw", value)) for name, value in resources.items()}
    return values.get("gpu", "0") != "0" or "gpu_model" in values or "gpu" in values.get("gres", "")


def drop_replaced_requests(resources: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `resources` without a GPU request that `overrides` makes another way. SLURM would add the two up."""
    replaced: tuple[str, ...] = ("gres",) if "gpu" in overrides else ()
    if "gres" in overrides and requests_gpu({"gres": overrides["gres"]}):
        replaced = GPU_RESOURCE_NAMES
    return {name: value for name, value in resources.items() if name not in replaced}
