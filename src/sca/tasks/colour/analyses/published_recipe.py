"""How an experiment's recipe differs from the published one."""

import math
from pathlib import Path
from typing import Any

lazy from ruamel.yaml import YAML

from sca.cache import sources
from sca.report.prose import Writeup
from sca.report.task_report import describe_default_scope
from sca.settings.conditions import describe_recipe
from sca.settings.experiment import Experiment

TASK_SETTINGS = {"task.levels", "task.op_noise", "task.cube_noise"}


def load_published_values() -> Any:
    """Return the contents of published.yaml: the published recipes, and the published results by experiment."""
    return YAML(typ="safe").load(sources.read_text(Path(__file__).with_name("published.yaml")))


def list_recipe_deviations(experiment: Experiment) -> dict[str, tuple[str, str]]:
    """Return (actual, published) for each setting of the recipe of `experiment` that differs from the published one."""
    recipes = load_published_values()["recipes"]
    published = recipes["base"] | recipes.get(experiment.published, {})
    actual = describe_recipe(experiment.recipe)
    deviations = {}
    for path, published_text in published.items():
        if path in actual and actual[path] not in published_text.split(" or "):
            deviations[path] = (actual[path], published_text)
    return deviations | {path: (text, "none") for path, text in actual.items() if path.startswith("training.coarse.")}


def _compute_token_fraction(experiment: Experiment) -> float:
    """Return the number of training tokens, as a fraction of that of a published run with the same `length`."""
    published = load_published_values()["recipes"]["base"]
    published_count = math.prod(int(published[f"training.{name}"]) for name in ("steps", "windows", "window"))
    training = experiment.recipe.training
    return training.total_steps * training.windows * training.window / (published_count * training.length)


def describe_scope(experiment: Experiment) -> Writeup:
    """Return whether `experiment` replicates the published task and recipe, and the limitations that follow."""
    deviations = list_recipe_deviations(experiment)
    if not deviations:
        leaves_open = describe_default_scope(experiment).leaves_open
        return Writeup(finding="The recipe is the published one.", leaves_open=leaves_open)
    if TASK_SETTINGS & set(deviations):
        colour_count = experiment.recipe.task.colours
        finding = f"The task, with {colour_count} colours, is not the published one, so this is not a replication."
    else:
        fraction = _compute_token_fraction(experiment)
        tokens = f", on {100 * fraction:.3g}% of the published tokens" if fraction != 1 else ""
        finding = f"The task is the published one, but the recipe is not{tokens}."
    recommendation = "For the published recipe, run this on a GPU with `--profile profiles/gpu`."
    return Writeup(
        finding=finding,
        leaves_open=["That the same holds under the published recipe, or in larger models."],
        would_settle=[] if experiment.scale == "paper" else [recommendation],
        widget=("banner.html", deviations),
    )
