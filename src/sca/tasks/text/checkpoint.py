"""The text task's checkpoints."""

from dataclasses import dataclass

from sca.tasks.checkpoint import BaseCheckpoint
from sca.tasks.text.settings.recipe import Run


@dataclass(frozen=True)
class Checkpoint(BaseCheckpoint):
    """A run's settings and trainable weights at one step. With LoRA, those are the adapter's."""

    task_name = "text"
    run_type = Run
    run: Run
