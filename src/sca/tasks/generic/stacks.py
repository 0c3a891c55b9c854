"""Each run trains alone, since the batched trainer serves only the nGPT."""

from collections.abc import Hashable, Sequence

from sca.tasks.generic.settings.recipe import Run


def get_stack_key(run: Run) -> Hashable:
    """Return a value that differs for every run."""
    return run


def count_stacks(runs: Sequence[Run], device: object) -> int:
    """Return one stack for each of `runs`."""
    return len(runs)
