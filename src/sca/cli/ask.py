"""`sca ask`: one context, answered by a model and by the ideal predictor."""

import os
import sys
from argparse import Namespace

import pandas as pd

from sca.settings.config import load_config
from sca.settings.errors import ScaError
from sca.tasks.colour.api.contexts import parse
from sca.tasks.colour.data.colours import get_hex_codes
from sca.tasks.colour.data.text import format_line
from sca.tasks.colour.model.checkpoint import Checkpoint
from sca.tasks.colour.settings.ops import CUSTOM_OPS
from sca.tasks.colour.settings.task_config import TaskConfig
lazy from sca.tasks.colour.api.model import load  # so that an invalid argument is reported before torch loads


def _format_swatch(code: str) -> str:
    """Return the hex `code`, preceded on a colour terminal by a block of that colour."""
    if not sys.stdout.isatty() or os.getenv("NO_COLOR"):
        return code
    red, green, blue = (int(2 * digit, 16) for digit in code[1:])
    return f"\033[48;2;{red};{green};{blue}m  \033[0m {code}"


def _print_answers(distributions: dict[str, pd.DataFrame], row_count: int) -> None:
    """Print a column for each of `distributions`, with its `row_count` likeliest answers."""
    width = max(22, *(len(title) + 2 for title in distributions))
    print("".join(title.ljust(width) for title in distributions).rstrip())
    # Escape sequences take no columns, so `ljust` cannot pad a cell.
    cell_width = 10 if _format_swatch("#000") == "#000" else 13
    padding = " " * (width - cell_width)
    columns = [distribution.iloc[0].nlargest(row_count).items() for distribution in distributions.values()]
    for row in zip(*columns, strict=True):
        cells = (f"{_format_swatch(code)} {p:5.0%}{padding}" if p else " " * width for code, p in row)
        print("".join(cells).rstrip())


def _check_arguments(arguments: Namespace, task: TaskConfig) -> None:
    if arguments.dose is not None and not 0 <= arguments.dose <= 2:
        raise ScaError(f"--dose must be in [0, 2], got {arguments.dose:g}.")
    if arguments.edit is None and arguments.experiment:
        raise ScaError("--experiment is only used to look up --edit; give that too.")
    if arguments.edit is None and arguments.configfile and not task.custom:
        raise ScaError(
            "--configfile has no effect, since the model has no plugin's op; for one of its edits, add --edit."
        )


def run_command(arguments: Namespace) -> None:
    task = Checkpoint.load(arguments.checkpoint).run.recipe.task
    _check_arguments(arguments, task)
    contexts = parse(task, arguments.context)
    if len(contexts) > 1:
        raise ScaError(f"expected one context, got {len(contexts)} lines.")
    if task.custom:
        load_config(*arguments.configfile)  # registers the plugins' ops
    model = load(arguments.checkpoint, arguments.experiment, arguments.configfile if arguments.edit else ())
    edit, dose = model.resolve_edit(edit=arguments.edit, dose=arguments.dose)
    missing_ops = [op for op, _ in task.custom if op not in CUSTOM_OPS]  # only the ideal predictor needs them
    columns = {"model": model.predict(contexts)}
    if not missing_ops:
        columns["ideal"] = contexts.predictive()
    if dose or arguments.edit:
        title = f"edit {arguments.edit}" if arguments.edit else "model"
        columns[f"{title} at dose {dose:g}"] = model.predict(contexts, dose, edit=arguments.edit)
    if dose and edit.kind == "remove" and not missing_ops:
        targets = edit.get_targets(task)
        columns[f"ideal without {', '.join(targets)}"] = contexts.predictive("null", targets)
    print(format_line(contexts.colours[0], [_format_swatch(code) for code in get_hex_codes(task.levels)]))
    if missing_ops:
        print(f"For the ideal predictor too, give the --configfile whose plugins add {', '.join(missing_ops)}.\n")
    else:
        posterior = contexts.posterior().iloc[0].nlargest(3)
        print("likeliest ops: " + ", ".join(f"{op} {p:.0%}" for op, p in posterior.items()), end="\n\n")
    _print_answers(columns, arguments.top)
