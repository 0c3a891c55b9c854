"""The share of the CPU that a task's own kernels may use."""

from collections.abc import Callable
from contextvars import ContextVar

# Returns the count of cores currently available to this job. Acquiring the CPU device sets it.
CORE_COUNT_PROVIDER: ContextVar[Callable[[], int]] = ContextVar("cores", default=lambda: 1)
