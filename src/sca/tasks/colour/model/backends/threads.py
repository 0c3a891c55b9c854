"""Parallel execution of a kernel, with results that do not depend on the thread count."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from sca.tasks.cores import CORE_COUNT_PROVIDER

_pool = ThreadPoolExecutor(max_workers=64)  # it starts a thread only when none is idle


def get_group_size(window_count: int) -> int:
    """Return how many windows share a partial sum. This fixes the summation order, so only the batch determines it."""
    return max(6, window_count // 8)


def get_group_count(window_count: int) -> int:
    return -(-window_count // get_group_size(window_count))


def run_in_parallel(function: Callable[[int, slice, slice], None], run_count: int, window_count: int) -> None:
    """Call `function(run, window slice, group slice)` for each run, with a contiguous range of groups per core."""
    group_size = get_group_size(window_count)
    group_count = get_group_count(window_count)
    core_count = min(CORE_COUNT_PROVIDER.get()(), group_count)

    def run_partition(core: int) -> None:
        first_group, end_group = group_count * core // core_count, group_count * (core + 1) // core_count
        for run in range(run_count):
            function(run, slice(first_group * group_size, end_group * group_size), slice(first_group, end_group))

    futures = [_pool.submit(run_partition, core) for core in range(1, core_count)]
    run_partition(0)
    for future in futures:
        future.result()
