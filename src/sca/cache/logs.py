"""Saving output that is too long for a log message."""

import logging
import os
from pathlib import Path

from sca.cache.locks import get_machine_file_path


def write_log_attachment(name: str, text: str) -> Path:
    """Write `text` beside the job's log, or outside a job to a temporary file, and return the path."""
    handlers = logging.getLogger("sca").handlers
    log_paths = [Path(handler.baseFilename) for handler in handlers if isinstance(handler, logging.FileHandler)]
    path = log_paths[0].with_suffix(f".{name}.log") if log_paths else get_machine_file_path(f"{name}-{os.getpid()}.log")
    path.write_text(text, encoding="utf-8")
    return path
