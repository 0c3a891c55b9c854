"""Recording which backends a result was computed with.

The device is in no key, so that a GPU's runs open on a laptop, and so neither is a backend's code. Its fingerprint
goes into the result's manifest instead, where each lookup validates it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from sca.cache.code import compute_fingerprint

_active_records: ContextVar[tuple[dict[str, str], ...]] = ContextVar("active_records", default=())


@contextmanager
def track_backends() -> Iterator[dict[str, str]]:
    """Yield a dict that receives the fingerprint of each backend module selected within the block."""
    fingerprints: dict[str, str] = {}
    token = _active_records.set((*_active_records.get(), fingerprints))
    try:
        yield fingerprints
    finally:
        _active_records.reset(token)


def record_backend(module: str) -> None:
    """Add `module` to the dict of each enclosing `track_backends` block."""
    for fingerprints in _active_records.get():
        fingerprints[module] = compute_fingerprint(module)
