"""Assigning each job a GPU of its own, or a share of the CPU's cores."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from typing import NamedTuple

from filelock import Timeout
lazy import pynvml
lazy import torch
lazy from joblib import cpu_count  # which respects affinity and container limits

from sca.cache.locks import create_machine_lock
from sca.settings.errors import ScaError, describe_unknown
from sca.tasks.cores import CORE_COUNT_PROVIDER

log = logging.getLogger("sca")
BUSY_PERCENT = 10
POLL_INTERVAL_SECONDS = 2


def list_gpus() -> list[str]:
    """Return the UUIDs of the visible GPUs, which stay the same when a scheduler renumbers them."""
    return [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]


def require_gpu() -> None:
    """Raise unless CUDA initializes. Counting the GPUs would not test that."""
    try:
        if not torch.version.cuda:
            raise RuntimeError(f"this PyTorch ({torch.__version__}) is built without CUDA")
        torch.cuda.init()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise ScaError(
            f"device: 'cuda' asks for a GPU, but CUDA does not start: {cause}. To use the CPU, leave out the GPU "
            "profile, or add `--config device=cpu scale=fast`: the scale `paper` takes days on a CPU."
        ) from None


class GpuLoad(NamedTuple):
    """The load that all users' processes put on a GPU. The lowest sorts first."""

    is_busy: bool = False
    memory_fraction: float = 0


def get_gpu_load(uuid: str) -> GpuLoad:
    """Return the load of a GPU from NVML, since PyTorch would allocate memory on the GPU to measure it."""
    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        return GpuLoad(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu > BUSY_PERCENT, memory.used / memory.total)
    except pynvml.NVMLError:  # a MIG partition reports no load
        return GpuLoad()


def _try_lock(locks: ExitStack, name: str) -> bool:
    """Acquire the machine lock `name` for the lifetime of `locks` if it is free, and return whether it was."""
    with suppress(Timeout):
        locks.enter_context(create_machine_lock(name).acquire(blocking=False))
        return True
    return False


def _acquire_gpu(locks: ExitStack) -> int:
    """Wait for a GPU that no other job of this user holds, lock the least loaded one, and return its index."""
    require_gpu()
    while True:
        for load, index, uuid in sorted((get_gpu_load(uuid), index, uuid) for index, uuid in enumerate(list_gpus())):
            if _try_lock(locks, f"gpu-{uuid}"):
                if load.is_busy:
                    log.warning("Every free GPU is busy with other work, so this job shares cuda:%d.", index)
                return index
        time.sleep(POLL_INTERVAL_SECONDS)


def _acquire_cpu_slot(locks: ExitStack, max_core_count: int | None) -> Callable[[], int]:
    """Lock a slot, and return a function that divides the cores among the locked slots, recounting once a second."""
    core_count = min(max_core_count or cpu_count(), cpu_count())
    own_slot = next(slot for slot in itertools.count() if _try_lock(locks, f"cpu-{slot}"))
    other_slots = set(range(2 * core_count + 2)) - {own_slot}

    @lru_cache(maxsize=1)
    def count_own_cores(_second: int) -> int:
        job_count = 1
        for slot in other_slots:
            with ExitStack() as probe_locks:
                if not _try_lock(probe_locks, f"cpu-{slot}"):
                    job_count += 1
        return max(1, core_count // job_count)

    return lambda: count_own_cores(int(time.monotonic()))


@contextmanager
def acquire_device(device: str, core_count: int | None = None) -> Iterator[str]:
    """Yield the name of a free GPU, waiting for one if needed; or "cpu", with this job's share of `core_count`."""
    if device not in ("cpu", "cuda"):
        raise ScaError(describe_unknown("device", device, ("cpu", "cuda")))
    with ExitStack() as resources:
        resources.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # the order of torch's sums, and so a run's bits, would depend on the thread count
        if device == "cuda":
            yield f"cuda:{_acquire_gpu(resources)}"
        else:
            with CORE_COUNT_PROVIDER.set(_acquire_cpu_slot(resources, core_count)):
                yield device
