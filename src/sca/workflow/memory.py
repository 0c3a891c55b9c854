"""The fraction of this machine's memory that training needs, so that no more runs start than fit."""

import psutil

from sca.settings.errors import ScaError
from sca.settings.recipe import BaseRecipe
from sca.tasks.protocol import get_task

LIBRARY_BYTES = 0.5e9  # with torch and Numba loaded


def estimate_memory_fraction(recipe: BaseRecipe, run_count: int = 1, setting: str = "recipe") -> float:
    """Return the fraction of memory that `run_count` stacked runs need. Above 1, raise an error led by `setting`."""
    bytes_by_cause = get_task(recipe.task.name).estimate_memory(recipe, run_count)
    total_bytes = psutil.virtual_memory().total
    required_bytes = LIBRARY_BYTES + sum(bytes_by_cause.values())
    if required_bytes > total_bytes:
        cause = max(bytes_by_cause, key=bytes_by_cause.__getitem__)
        if run_count > 1:
            cause += ", or stack_size"
        raise ScaError(
            f"{setting}: training needs about {required_bytes / 1e9:.0f} GB of memory, and this machine has "
            f"{total_bytes / 1e9:.0f} GB. Lower {cause}."
        )
    return float(required_bytes / total_bytes)
