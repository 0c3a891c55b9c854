"""The progress of one stack, as log lines."""

import logging
import time
from collections.abc import Callable

log = logging.getLogger("sca")
LINE_INTERVAL_SECONDS = 30  # between lines


def format_duration(seconds: float, is_lower_bound: bool = False) -> str:
    """Return text such as `about 40 s`, `about 12 min` or `at least 2.5 hours`."""
    qualifier = "at least" if is_lower_bound else "about"
    if seconds < 100:
        return f"{qualifier} {seconds:.0f} s"
    if seconds < 6000:
        return f"{qualifier} {seconds / 60:.0f} min"
    return f"{qualifier} {seconds / 3600:.1f} hours"


class Progress:
    """Logs the progress of one stack. Its rate is timed from the first update, which excludes compiling."""

    def __init__(self, title: str, total_steps: int, write_line: Callable[[str], None] = log.info) -> None:
        self.title = title
        self.total_steps = total_steps
        self.write_line = write_line
        self.first_update: tuple[float, int] | None = None  # its time and step
        self.last_line_time = time.monotonic()

    def update(self, step: int) -> None:
        """Write a line with `step` and the time left, if one is due."""
        now = time.monotonic()
        self.first_update = self.first_update or (now, step)
        first_time, first_step = self.first_update
        if now - self.last_line_time > LINE_INTERVAL_SECONDS and first_step < step < self.total_steps:
            seconds_left = (now - first_time) * (self.total_steps - step) / (step - first_step)
            duration = format_duration(seconds_left)
            self.write_line(f"{self.title}: step {step:,} of {self.total_steps:,}, {duration} left.")
            self.last_line_time = now
