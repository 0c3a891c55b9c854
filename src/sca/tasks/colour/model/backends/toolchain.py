"""What the Triton kernels require of a GPU and its machine, and which `ptxas` should assemble them."""

import ctypes
import os
import shutil
import sysconfig
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
lazy from triton import knobs
lazy from triton.backends.nvidia.compiler import get_ptxas

Version = tuple[int, int]
PTXAS_VARIABLE = "TRITON_PTXAS_PATH"
BLACKWELL_VARIABLE = "TRITON_PTXAS_BLACKWELL_PATH"  # despite its name, Triton reads it from compute capability 9.0 on
MIN_COMPUTE_CAPABILITY = (8, 0)  # below it, Triton uses no tensor cores


class Ptxas(NamedTuple):
    """An assembler, and the CUDA release that it is from."""

    release: Version
    path: str


def format_version(version: Version) -> str:
    """Return `version` as text, such as `12.8`."""
    return ".".join(map(str, version))


def get_driver_version() -> Version:
    """Return the newest CUDA version that this machine's driver supports."""
    number = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    return number.value // 1000, number.value % 1000 // 10


def find_c_compiler() -> str | None:
    """Return the path of the compiler that Triton will build its launchers with, or None."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return next(filter(None, map(shutil.which, names)), None)


def list_ptxas() -> list[Ptxas]:
    """Return Triton's two assemblers, and the one on PATH if there is one."""
    paths = [knobs.nvidia.ptxas.path, knobs.nvidia.ptxas_blackwell.path, shutil.which("ptxas")]
    assemblers = []
    for path in dict.fromkeys(filter(None, paths)):
        if tool := knobs.NvidiaTool.from_path(path):
            major, minor, *_ = tool.version.split(".")
            assemblers.append(Ptxas((int(major), int(minor)), tool.path))
    return assemblers


def check_ptxas(release: Version, capability: Version, driver: Version) -> str | None:
    """Return why the `ptxas` of `release` is unusable with this `capability` and `driver`, or None."""
    if release[0] > driver[0]:
        return f"needs a CUDA {release[0]} driver"
    if release == (12, 8) and capability[0] == 9:
        return "miscompiles the attention kernel for this GPU"
    if release < ((12, 8) if capability[0] >= 10 else (12, 0)):
        return "is too old for this GPU"
    return None


def select_ptxas(candidates: Sequence[Ptxas], capability: Version, driver: Version) -> Ptxas | None:
    """Return the newest of `candidates` that passes `check_ptxas`, or None."""
    return max((ptxas for ptxas in candidates if not check_ptxas(ptxas.release, capability, driver)), default=None)


def configure_toolchain(device: torch.device) -> str | None:
    """Point Triton at a usable `ptxas`, unless the user has named one. Return why the kernels cannot run, or None."""
    capability = torch.cuda.get_device_capability(device)
    if capability < MIN_COMPUTE_CAPABILITY:
        expected, actual = map(format_version, (MIN_COMPUTE_CAPABILITY, capability))
        return f"the GPU kernels need compute capability {expected}, and this GPU has {actual}"
    if not find_spec("triton"):
        return "Triton is not installed"
    if not find_c_compiler():
        return "Triton needs a C compiler; install gcc, or name one in CC"
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        return "Triton needs this Python's C headers, such as the package python3-dev"
    variable = BLACKWELL_VARIABLE if capability >= (9, 0) else PTXAS_VARIABLE
    if user_path := os.getenv(variable) or os.getenv(PTXAS_VARIABLE):
        if not knobs.NvidiaTool.from_path(user_path):  # Triton would silently use its own
            return f"{variable if os.getenv(variable) else PTXAS_VARIABLE} is {user_path!r}, which is not a ptxas"
        os.environ[variable] = user_path
        return None
    driver = get_driver_version()
    candidates = list_ptxas()
    if selected := select_ptxas(candidates, capability, driver):
        os.environ[variable] = selected.path
        return None
    faults = dict.fromkeys(
        f"{format_version(ptxas.release)} {check_ptxas(ptxas.release, capability, driver)}" for ptxas in candidates
    )
    return (
        f"no ptxas here suits the GPU and its CUDA {format_version(driver)} driver "
        f"({'; '.join(faults) or 'none was found'}). Update the driver, or name another ptxas in {PTXAS_VARIABLE}"
    )


def get_toolchain_versions(device: torch.device) -> dict[str, str]:
    """Return the versions of the driver and of the `ptxas` that Triton uses for `device`."""
    major, minor = torch.cuda.get_device_capability(device)
    return {"cuda-driver": format_version(get_driver_version()), "ptxas": get_ptxas(10 * major + minor).version}
