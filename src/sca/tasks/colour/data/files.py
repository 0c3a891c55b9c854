"""Writing the data files that the workflow asks for."""

from pathlib import Path

from sca.tasks.colour.data.datasets import make_corpus, make_holdout, make_probe
from sca.tasks.colour.settings.task_config import TaskConfig


def write_data(task: TaskConfig, kind: str, variant: str, path: Path) -> None:
    """Write to `path` the corpus or the probe set of `task`, or its holdout with `variant` examples in a context."""
    if kind == "corpus":
        make_corpus(task).save(path)
    elif kind == "probe":
        make_probe(task).save(path)
    else:
        make_holdout(task.grammar, int(variant), task.holdout).save(path)
