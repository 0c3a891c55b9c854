"""Sparse Concept Anchoring. The names below are the public API; see docs/api.md."""

from importlib import import_module
from typing import Any

DISTRIBUTION = "sparse-concept-anchoring"  # its name to pip

# Loaded on first use: every job imports this package, and most need no torch.
HOMES = {
    "Contexts": "sca.tasks.colour.api.contexts",
    "parse": "sca.tasks.colour.api.contexts",
    "sample": "sca.tasks.colour.api.contexts",
    "Model": "sca.tasks.colour.api.model",
    "load": "sca.tasks.colour.api.model",
    "train": "sca.workflow.direct",
    "load_runs": "sca.workflow.runs_frame",
    "recipe": "sca.tasks.colour.api.recipes",
    "op": "sca.tasks.colour.settings.ops",
    **dict.fromkeys(
        ("task", "term", "objective", "removal", "measurement", "table", "figure", "section"), "sca.settings.components"
    ),
    "Task": "sca.tasks.protocol",
    "ClassifierTask": "sca.tasks.generic.classifier",
    "Anchor": "sca.anchoring.anchor",
    "AnchorTrainer": "sca.anchoring.trainer",
    "LabelledBatches": "sca.anchoring.sampler",
    "Writeup": "sca.report.prose",
    "method": "sca.method",
    "ScaError": "sca.settings.errors",
}
__all__ = [name for name in HOMES if name != "AnchorTrainer"]  # which needs the `hf` extra


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module 'sca' has no attribute {name!r}")
    home = import_module(HOMES[name])
    return home if HOMES[name] == f"sca.{name}" else getattr(home, name)


def __dir__() -> list[str]:
    return __all__
