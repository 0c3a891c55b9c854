"""A per-user cache of parsed files of the package, which every call and job would otherwise parse again."""

import hashlib
import marshal
import os
import secrets
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any


def load_cached(cache_key: str, compute_value: Callable[[], Any]) -> Any:
    """Return `compute_value()`, which `cache_key` must determine, through the user's cache directory if possible."""
    # Unlike `Path.expanduser`, this does not raise for a user without a home directory.
    directory = Path(os.getenv("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "sca", "code")  # noqa: PTH111
    path = directory / hashlib.sha256(f"{sys.version} {sys.flags.optimize} {cache_key}".encode()).hexdigest()
    with suppress(OSError):
        content = path.read_bytes()
        checksum, payload = content[:32], content[32:]
        if checksum == hashlib.sha256(payload).digest():
            return marshal.loads(payload)
    value = compute_value()
    with suppress(OSError, ValueError):  # the directory is not writable, or marshal does not support the value
        payload = marshal.dumps(value)
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial_path = path.with_suffix(f".{secrets.token_hex(4)}")
        partial_path.write_bytes(hashlib.sha256(payload).digest() + payload)
        partial_path.replace(path)
    return value
