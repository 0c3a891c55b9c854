"""The progress display: a bar on a terminal, and occasional lines elsewhere."""

import sys
import threading
import time

from tqdm import tqdm

from sca.workflow.progress import LINE_INTERVAL_SECONDS, format_duration
from sca.workflow.tracker import ProgressTracker

LINE_COUNT = 20  # of progress, roughly, for a long call whose output is no terminal


def print_status(text: str) -> None:
    """Write a line to the stream of Snakemake's own messages, above any progress bar."""
    tqdm.write(text, file=sys.stderr)
    sys.stderr.flush()


def get_line_interval(elapsed: float, seconds_left: float | None) -> float:
    """Return the seconds between progress lines, which are more in the middle of a call of over 10 minutes."""
    if seconds_left is None:
        return max(LINE_INTERVAL_SECONDS, elapsed / LINE_COUNT)
    return max(LINE_INTERVAL_SECONDS, min((elapsed + seconds_left) / LINE_COUNT, elapsed, seconds_left / 2))


class ProgressDisplay(threading.Thread):
    """Shows what the jobs are doing, the fraction of the call's time that has passed, and the time left."""

    def __init__(self, tracker: ProgressTracker) -> None:
        super().__init__(daemon=True)
        self.tracker = tracker
        self.is_stopped = threading.Event()
        self.fraction = 0.0
        self.last_line_time = 0.0

    def refresh(self, bar: tqdm, elapsed: float) -> None:
        """On a terminal, redraw the bar. Elsewhere, print a line if one is due."""
        self.tracker.update(elapsed)
        seconds_left, is_complete = self.tracker.get_seconds_left()
        text = self.tracker.describe_activities()
        if seconds_left is None:
            text = f"{tqdm.format_interval(elapsed)} elapsed: {text}"
        else:
            if is_complete or self.tracker.run_fractions:  # training takes most of a call that has any
                self.fraction = min(elapsed / (elapsed + seconds_left), 0.99 if is_complete else 0.8)
            text = f"{format_duration(max(seconds_left, 1), not is_complete)} left: {text}"
        if not bar.disable:
            bar.n = self.fraction
            bar.set_description_str(text)
        elif elapsed - self.last_line_time >= get_line_interval(elapsed, seconds_left):
            self.last_line_time = elapsed
            print_status(f"{self.fraction:4.0%}  {text}" if self.fraction else text)

    def run(self) -> None:
        """Refresh every second."""
        start_time = time.monotonic()
        bar_format = "{percentage:3.0f}% |{bar:10}| {desc}"
        with tqdm(total=1, bar_format=bar_format, file=sys.stderr, leave=False, disable=None) as bar:
            while not self.is_stopped.wait(1):
                self.refresh(bar, time.monotonic() - start_time)

    def stop(self) -> None:
        """Clear the display, and wait for that."""
        self.is_stopped.set()
        self.join()
