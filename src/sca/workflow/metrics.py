"""`metrics_logger: tensorboard`: the records of a run's trajectory as TensorBoard scalars."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path

lazy from torch.utils.tensorboard import SummaryWriter

from sca.cache.keys import Key

EVENT_FILES = "events.out.tfevents.*"


class MetricsWriter:
    """Writes the records of the run with `key`, and replaces the event files in `directory`.

    A resume state has every record so far, so a resumed run's curves have no gap and no repeated step.
    """

    def __init__(self, directory: Path, key: Key) -> None:
        for path in directory.glob(EVENT_FILES):
            path.unlink()
        self.writer = SummaryWriter(directory, purge_step=0, filename_suffix=f".{key}")
        self.last_step = -1.0

    def write_records(self, records: Iterable[Mapping[str, float]]) -> None:
        """Write those of `records` that follow the last one written."""
        for record in records:
            if record["step"] > self.last_step:
                self.last_step = record["step"]
                for name, value in record.items():
                    if name != "step" and not math.isnan(value):
                        self.writer.add_scalar(name, value, int(record["step"]))
        self.writer.flush()

    def close(self) -> None:
        """End the writer's thread."""
        self.writer.close()


def has_events(directory: Path, key: Key) -> bool:
    """Return whether `directory` has an event file of the run with `key`."""
    return any(directory.glob(f"{EVENT_FILES}.{key}"))
