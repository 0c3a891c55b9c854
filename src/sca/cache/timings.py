"""The CPU seconds that jobs took on this machine, kept in the store for forecasts."""

import platform
from contextlib import suppress

from sca.cache.code import hash_json
from sca.cache.store import Store


def _get_file_name(workload: object) -> str:
    return hash_json([platform.node(), workload])


def record_seconds(store: Store, workload: object, seconds: float) -> None:
    """Replace the timing of `workload`, a JSON value that identifies a kind of job. A read-only store is skipped."""
    with suppress(OSError), store.write_file("timings", _get_file_name(workload)) as path:
        path.write_text(str(seconds), encoding="utf-8")


def read_seconds(store: Store, workload: object) -> float | None:
    """Return the last timing of `workload`, or None if it has none."""
    try:
        return float((store.root / "timings" / _get_file_name(workload)).read_text(encoding="utf-8"))
    except OSError, ValueError:
        return None
