"""`--logger sca`, which the default profile sets: Snakemake's console, with sca's messages in place of its own.

Snakemake imports every installed logger plugin on every call, so this imports nothing of sca.
"""

import sys
from logging import ERROR, LogRecord
from typing import TYPE_CHECKING, ClassVar

from snakemake_interface_logger_plugins.base import LogHandlerBase

if TYPE_CHECKING:
    from sca.workflow.console import Console


class LogHandler(LogHandlerBase):
    """Passes each record to the workflow's `console`, and writes those that the console does not replace."""

    active: ClassVar[LogHandler | None] = None
    writes_to_stream = True
    writes_to_file = False
    has_filter = False
    has_formatter = False
    needs_rulegraph = False

    def __post_init__(self) -> None:
        LogHandler.active = self
        self.console: Console | None = None  # set while the Snakefile is parsed
        self.expected_errors: list[str] = []  # the messages of bad input, which need no traceback

    def handle(self, record: LogRecord) -> bool:
        """The console gets a record before the filter of --quiet does."""
        if self.console:
            self.console.handle(record)
        messages = [message for message in self.expected_errors if record.levelno >= ERROR and message in record.msg]
        if messages:
            print(f"Error: {messages[0]}", file=sys.stderr, flush=True)
            return True
        return (not self.console or self.console.should_show(record)) and bool(super().handle(record))

    def emit(self, record: LogRecord) -> None:
        """Write a record as Snakemake formats it."""
        if text := self.format(record):
            print(text, file=sys.stdout if self.common_settings.stdout else sys.stderr, flush=True)

    def close(self) -> None:
        """End the console's call."""
        LogHandler.active = None
        if self.console:
            self.console.close()
        super().close()
