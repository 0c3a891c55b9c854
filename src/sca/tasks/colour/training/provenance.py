"""What a checkpoint records of the machine that trained it. This decides no result, and is in no key."""

import platform
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from sca import DISTRIBUTION
from sca.tasks.colour.model.backends import toolchain


def get_device_name(device: torch.device) -> str:
    """Return the model name of `device`."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "")
    return f"CPU ({name or platform.machine()})"


def get_provenance(backend_names: Sequence[str], device: torch.device) -> dict[str, Any]:
    """Return the `device`, `backend` and `versions` fields of a checkpoint. `backend_names` is in order of use."""
    backends = list(dict.fromkeys(backend_names))
    libraries = ["numpy", *(backend for backend in backends if backend != "plain")]
    versions = {"sca": version(DISTRIBUTION)} | {name: version(name) for name in libraries}
    versions["torch"] = str(torch.__version__)  # with its build, which the package's metadata may omit
    if "triton" in backends:
        versions |= toolchain.get_toolchain_versions(device)
    return {
        "device": get_device_name(device),
        "backend": ", then ".join(backends),
        "versions": versions,
    }
