"""The data files of a task, such as its corpus."""

from pathlib import Path
from typing import Any

from sca.tasks.protocol import get_task


def write_data_file(task_config: Any, kind: str, variant: str, path: Path) -> None:
    """Write to `path` the `corpus`, the `probe` set, or one `variant` of the `holdout` of `task_config`."""
    get_task(task_config.name).write_data(task_config, kind, variant, path)
