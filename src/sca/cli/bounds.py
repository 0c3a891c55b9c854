"""`sca bounds`: the ceiling, the floor, and the score of the oracle, which is given the true op."""

import json
import math
from argparse import Namespace
from typing import Any

from sca.settings.config import load_config
from sca.settings.errors import ScaError, describe_unknown, validate_settings
from sca.settings.files import format_setting
from sca.tasks.colour.data.bounds import average_per_op, compute_bounds, compute_oracle_eem
from sca.tasks.colour.data.datasets import make_holdout
from sca.tasks.colour.settings.recipe import Recipe
from sca.tasks.colour.settings.task_config import ExampleCount, Grammar, TaskConfig

MAX_CONTEXTS = 5_000_000


class TaskRequest(Grammar):
    """The grammar and the number of examples for which the bounds are computed."""

    examples: ExampleCount


def _select_task(arguments: Namespace) -> tuple[TaskConfig, str]:
    """Return the configured task that `arguments` select, and a description of its source."""
    config = load_config(*arguments.configfile)
    config = config.copy_at_scale(arguments.scale or config.scale)
    scale_note = f"at {config.scale} scale"
    if arguments.experiment is None:
        if arguments.condition:
            raise ScaError("--condition needs an experiment, as in `sca bounds demo --condition hinge`.")
        return validate_settings(Recipe, config.get_scaled_recipe()).task, f"the recipe {scale_note}"
    experiment = config.get_experiment(arguments.experiment)
    if experiment.task.name != "colour":
        raise ScaError(f"expected an experiment of the colour task, got one of the {experiment.task.name} task.")
    if arguments.condition is None:
        base = _create_request(experiment.recipe.task)
        tasks = {name: condition.recipe.task for name, condition in experiment.conditions.items()}
        other_conditions = [name for name, task in tasks.items() if _create_request(task) != base]
        note = f" (--condition gives the other tasks: {', '.join(other_conditions)})" if other_conditions else ""
        return experiment.recipe.task, f"{experiment.name} {scale_note}{note}"
    if arguments.condition not in experiment.conditions:
        raise ScaError(f"--condition: {describe_unknown('condition', arguments.condition, experiment.conditions)}")
    task = experiment.conditions[arguments.condition].recipe.task
    return task, f"{experiment.name}/{arguments.condition} {scale_note}"


def _create_request(task: TaskConfig, **overrides: Any) -> TaskRequest:
    settings = task.grammar.model_dump(exclude={"custom"}) | {"examples": task.usual_examples}
    return validate_settings(TaskRequest, settings | overrides)


def run_command(arguments: Namespace) -> None:
    task, source = _select_task(arguments)
    options = {name: value for name, value in vars(arguments).items() if value is not None}
    overrides = {name: value for name, value in options.items() if name in TaskRequest.model_fields}
    if overrides.get("ops", "all") != "all":
        overrides["ops"] = [name.strip() for name in overrides["ops"].split(",")]
    if overrides:
        source += f", with {', '.join(overrides)} as given"
    request = _create_request(task, **overrides)
    if not 1 <= arguments.contexts <= MAX_CONTEXTS:
        raise ScaError(f"--contexts must be in [1, {MAX_CONTEXTS}], got {arguments.contexts}.")
    holdout = make_holdout(request, request.examples, math.ceil(arguments.contexts / len(request.ops)))
    means = {name: average_per_op(values, request) for name, values in compute_bounds(request, holdout).items()}
    means["told"] = compute_oracle_eem(request)
    overall = {name: values.mean() for name, values in means.items()}
    by_op = {op: {name: values[index] for name, values in means.items()} for index, op in enumerate(request.ops)}
    settings = request.model_dump(exclude={"custom"})
    if arguments.json:
        print(json.dumps(overall | {"per_op": by_op, "task": settings, "source": source}, indent=2))
        return
    print(f"The task of {source}:")
    print(", ".join(f"{name}: {format_setting('', value)}" for name, value in settings.items()), end="\n\n")
    width = max(map(len, [*by_op, "overall"]))
    print(" " * width + "".join(f"{name:>9}" for name in overall))
    for op, row in [*by_op.items(), ("overall", overall)]:
        print(op.ljust(width) + "".join(f"{value:9.3f}" for value in row.values()))
