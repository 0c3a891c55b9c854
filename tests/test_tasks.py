"""What holds for every task: the protocol, the registry, and the selection of a task."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_protocol_members

import pandas as pd
import pytest
from support import CPU, ROOT, TINY, build_target, get_upstream_keys

import sca
from sca import ScaError
from sca.cache import registry
from sca.settings.components import KINDS
from sca.settings.config import load_config
from sca.settings.files import parse_document
from sca.stages.train import RunInputs, train_runs
from sca.tasks.protocol import Task, get_task, list_task_names, load_any_checkpoint
from sca.workflow.job_keys import Project

OPTIONAL_MEMBERS = {"create_fork_state", "load_measurement_inputs", "create_adapter"}
SMALL_RECIPE = {
    "model": {"width": 8, "head_width": 8},
    "training": {"steps": 2},
}  # too narrow for the kernels, so none is compiled
TASK_SETTINGS = {"colour": {}, "text": {"name": "text", "data_file": "texts.csv", "concept": "a"}}


@pytest.mark.parametrize("task_name", list_task_names())
def test_a_task_trains_and_loads_through_the_protocol(task_name):
    task = get_task(task_name)
    assert {name for name in get_protocol_members(Task) if not hasattr(task, name)} <= OPTIONAL_MEMBERS
    rows = [(f"{group} text {index}", group) for group in "ab" for index in range(20)]
    pd.DataFrame(rows, columns=["text", "group"]).to_csv("texts.csv", index=False)
    recipe = {"task": TASK_SETTINGS[task_name], **SMALL_RECIPE}
    config = load_config(scale="smoke", experiments={"mine": {"recipe": recipe, "conditions": {"anchored": {}}}})
    experiment = config.get_experiment("mine")
    assert experiment.task is task
    condition = experiment.conditions["anchored"]

    (trained,) = train_runs([RunInputs(condition.create_run(1))], CPU, lambda loop, get_states: None)
    trained.save(Path())
    path = Path("checkpoint.safetensors")
    assert load_any_checkpoint(path).run.model_dump() == condition.create_run(1).model_dump()

    model = task.create_model(task.load_for_condition(path, condition))
    assert model.recipe.task == condition.recipe.task
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("task_name", list_task_names())
def test_the_registry_reads_from_source_what_the_decorators_declare(task_name):
    sources = "\n".join(
        path.read_text(encoding="utf-8")
        for package in ("report", "benchmark", *(f"tasks/{name}" for name in get_task(task_name).component_packages))
        for path in (ROOT / "src/sca" / package).rglob("*.py")
    )
    declared = set(re.findall(rf'@(?:components\.)?({"|".join(KINDS)})\(\s*"([^"]+)"', sources))
    declared |= {("table", name) for name in registry.list_generic_measurements(task_name)}
    assert {(kind, name) for kind in KINDS for name in registry.list_components(kind, task_name)} == declared


def test_an_experiment_has_the_general_components_and_those_of_its_own_task():
    colour, text = (registry.list_components("section", name) for name in ("colour", "text"))
    assert colour["task-score"].module == text["task-score"].module
    assert text["edit"].module.startswith("sca.tasks.generic.")
    assert colour["edit"].module.startswith("sca.tasks.colour.")
    assert "explorer" in colour.keys() - text.keys()


def test_the_name_of_the_default_task_enters_no_key_or_checkpoint():
    named = sca.recipe("smoke", task={"name": "colour"})
    assert named == sca.recipe("smoke")
    assert "name" not in named.model_dump()["task"]


def test_the_top_level_recipe_cannot_select_another_task():
    with pytest.raises(ScaError, match="recipe.task.name: expected 'colour', got 'text'. Select a task in an exp"):
        load_config(recipe={"task": {"name": "text"}}).get_experiment("demo")


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ({"txet": {"recipe": {}}}, "tasks.txet: unknown task 'txet'. Did you mean 'text'"),
        ({"colour": {"gates": {}}}, "tasks.colour: unknown task 'colour'"),
        ({"text": {"scales": {"smok": {}}}}, "tasks.text.scales.smok: unknown scale 'smok'. Did you mean 'smoke'"),
    ],
)
def test_an_unknown_name_under_tasks_is_refused(tasks, message):
    with pytest.raises(ScaError, match=message):
        load_config(tasks=tasks)


def test_a_section_setting_under_tasks_keeps_its_type():
    document = parse_document("tasks: {text: {sections: [{mine: {scale: 2}}]}}", "mine.yaml")
    assert document.settings["tasks"]["text"]["sections"] == [{"mine": {"scale": 2}}]


@pytest.fixture
def digits_plugin():
    """The manual's task, as a plugin in the working directory."""
    page = (ROOT / "docs/extending.md").read_text(encoding="utf-8").partition("## A task of your own")[2]
    for name, language in (("digits.py", "python"), ("config.yaml", "yaml")):
        Path(name).write_text(re.search(rf"```{language}\n(.*?)```", page, re.S)[1], encoding="utf-8")
    return Path("digits.py")


def test_a_plugins_task_has_the_protocol_and_its_own_settings(digits_plugin):
    recipe = load_config(tasks={"digits": {"recipe": {"model": {"width": "8"}}}}).get_experiment("digits").recipe
    assert (recipe.model.width, recipe.training.steps) == (8, 600)
    assert [name for name in get_protocol_members(Task) if not hasattr(get_task("digits"), name)] == []
    with pytest.raises(ScaError, match="recipe.model.depth: unknown setting"):
        load_config(tasks={"digits": {"recipe": {"model": {"depth": 2}}}}).get_experiment("digits")


def test_a_plugins_task_is_in_every_key_and_may_read_no_other_file(digits_plugin):
    def load_keys(old="", new=""):
        digits_plugin.write_text(digits_plugin.read_text().replace(old, new))
        return Project(load_config())["digits"]

    original_keys = get_upstream_keys(load_keys(), "report.html")
    assert set(get_upstream_keys(load_keys("/ 16", "/ 8"), "report.html")).isdisjoint(original_keys)
    Path("extra.txt").touch()
    os.utime("extra.txt", (0, 0))
    keys = load_keys("        table = load_", "        open('extra.txt').close()\n        table = load_")
    with pytest.raises(ScaError, match="the task 'digits' opens .*extra.txt, which is not in its key"):
        build_target(keys, "data/base/corpus.npz")


NEW_MEASUREMENT = """
import pandas as pd

from sca.settings.components import measurement
from sca.settings.fields import Positive


@measurement("sizes", conditions="anchored")
def measure_sizes(model, factor: Positive = 1) -> pd.DataFrame:  # a comment
    return pd.DataFrame({"name": ["007"], "size": [factor * model.W_E.shape[1]]})
"""
BUILD_ITS_TABLE = f"""
from support import build_target
from sca.settings.config import load_config
from sca.workflow.job_keys import Project

config = load_config(**{TINY}, recipe={SMALL_RECIPE}, measurements={{"sizes": {{"factor": 2}}}})
build_target(Project(config)["tiny"], "tables/sizes.csv")
"""


def test_a_new_built_in_measurement_is_one_file(monkeypatch):
    shutil.copytree(ROOT / "src/sca", "code/sca")
    Path("code/sca/tasks/colour/measurements/sizes.py").write_text(NEW_MEASUREMENT, encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", f"{Path('code').absolute()}:{ROOT / 'tests'}:{ROOT / 'src'}")
    subprocess.run([sys.executable, "-c", BUILD_ITS_TABLE], check=True)
    table = pd.read_csv("results/tiny/tables/sizes.csv", dtype={"name": str})
    assert table.to_dict("records") == [{"condition": "capped", "seed": 1, "name": "007", "size": 16}]
