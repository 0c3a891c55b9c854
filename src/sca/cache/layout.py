"""The paths under results/, as the rules declare them. `run` is a seed, or a snapshot such as `700/step-1300`."""

import re
from pathlib import Path

CHECKPOINT_NAME = "checkpoint.safetensors"
TRAJECTORY_NAME = "trajectory.csv"
SUMMARY_NAME = "summary.txt"
MODEL_FILE_NAMES = ("model.safetensors", "config.json", "tokenizer_config.json", "losses.csv")  # of the rule `bake`
RUN_DIRECTORY = "results/{experiment}/runs/{condition}/{run}"
METRICS_DIRECTORY = "results/{experiment}/tensorboard/{condition}/{run}"
# The first output of each rule whose outputs are not in a run's directory.
PATTERNS = {
    "corpus": "results/{experiment}/data/{task}/corpus.npz",
    "holdout": "results/{experiment}/data/{task}/holdout-k{examples}.npz",
    "probe": "results/{experiment}/data/{task}/probe.npz",
    "bake": RUN_DIRECTORY + "/model/model.safetensors",
    "table": "results/{experiment}/tables/{name}.csv",
    "format_table": "results/{experiment}/tables/{name}.{format}",
    "figure": "results/{experiment}/figures/{name}.{format}",
    "report": "results/{experiment}/report.html",
    "methods": "results/{experiment}/methods.md",
}


def get_path(rule: str, **wildcards: object) -> Path:
    """Return the first output of the job of `rule` that has these `wildcards`."""
    return Path(PATTERNS[rule].format(**wildcards))


def get_run_file_path(experiment: str, condition: str, run: int | str, name: str) -> Path:
    """Return the path of the file `name` in a run's directory."""
    return Path(RUN_DIRECTORY.format(experiment=experiment, condition=condition, run=run)) / name


def match_pattern(pattern: str, path: Path) -> dict[str, str] | None:
    """Return the wildcards with which `pattern` gives `path`, or None if there are none."""
    expression = re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", pattern.replace(".", r"\."))
    expression = expression.replace("<run>[^/]+", "<run>[^/]+(?:/step-[0-9]+)?")
    match = re.fullmatch(expression, path.as_posix())
    return match.groupdict() if match else None
