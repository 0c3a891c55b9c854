"""Each argument of the API and of a command has an effect, or is refused."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import ROOT, build_target, get_run_key

import sca
from sca.cli.main import main
from sca.settings.config import load_config
from sca.tasks.colour.model.checkpoint import Checkpoint
from sca.workflow import paths
from sca.workflow.job_keys import Project

LINE = "#f00 ? #0ff = #fff, #ff0 ? #f00 ="
CHECKPOINT = "project/results/mine/runs/a/1/checkpoint.safetensors"
CONFIG = """
experiments:
  mine:
    conditions: {a: {task: {concept: [difference, lighten]}}}
    edits:
      main: {slices: middle}
      steer: {kind: add, concept: lighten, roles: answers, doses: [0.25, 0.5]}
      found: {fitted: true}
"""


@pytest.fixture(scope="module")
def model():
    return sca.train(sca.recipe("smoke", task={"concept": ["difference", "lighten"], "holdout": 3}), 1)


@pytest.fixture
def saved_model(model):
    """Return `model`, saved in a project that is not the working directory."""
    model.save(CHECKPOINT)
    Path("project/config.yaml").write_text(CONFIG)
    return sca.load(CHECKPOINT)


@pytest.mark.parametrize(
    "edit",
    [
        {"slices": "middle"},
        {"roles": "answers"},
        {"concept": "lighten"},
        {"kind": "add"},
        {"kind": "swap"},
        {"axis": 1},
        {"direction": np.arange(16)},
        {"doses": [1]},
        {"dose": np.float32(0.5)},
    ],
    ids=str,
)
def test_any_edit_argument_gives_what_the_edited_model_gives(model, edit):
    model.edited(**edit).save("edited.safetensors")
    edited = sca.load("edited.safetensors")
    pd.testing.assert_frame_equal(model.score(**edit), edited.score())
    pd.testing.assert_frame_equal(model.predict(LINE, **edit), edited.predict(LINE))
    torch.testing.assert_close(model.stream(LINE, **edit), edited.stream(LINE))
    assert not model.score(**edit)["eem"].equals(model.score()["eem"])


def test_the_dose_and_the_contexts_have_one_meaning_in_each_form(model):
    assert model.score(dose=0, slices="middle").equals(model.score())
    assert model.edited(doses=[0.5]).run.edits == model.edited(0.5).run.edits
    assert model.predict([LINE, LINE]).equals(model.predict(sca.parse(model.task, f"{LINE}\n{LINE}")))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.score(dose=[0.5, 1]), "dose: expected one number in [0, 2], got [0.5, 1]."),
        (lambda model: model.score(dose=True), "dose: expected one number"),
        (lambda model: model.edited("steer"), "For a named edit, pass `edit=`"),
        (lambda model: model.score(doses=[0.5, 1]), "doses: a call makes an edit at one dose"),
        (lambda model: model.score(dose=1, doses=[0.5]), "doses: a call makes an edit at one dose"),
        (lambda model: model.score(slice=1), "unknown argument 'slice'. Did you mean 'slices'"),
        (lambda model: model.score(dose=0, slices=9), "slices: a model of 3 blocks"),
        (lambda model: model.score(fitted=True), "fitted: such an edit is only measured"),
        (lambda model: model.score(edit="main"), "the model's experiment is unknown"),
        (lambda model: model.score(LINE), "scoring needs each context's true op"),
        (lambda model: model.predict(torch.zeros(1, 4)), "expected contexts, or lines of text"),
        (lambda model: sca.sample(model.task).predictive(concept="mix"), "only the 'null' predictive takes one"),
        (lambda model: sca.sample(model.task, 2.5), "n: should be a valid integer"),
        (lambda model: sca.sample(model), "task: expected `model.task`"),
        (lambda model: sca.recipe(labels=0.1, anchor={"label_rate": 1}), "anchor.label_rate: `labels` decides"),
        (lambda model: sca.train(model.recipe, 1, "gpu"), "Did you mean 'cuda'"),
        (lambda model: sca.load("."), ". is a directory; expected a checkpoint file"),
    ],
)
def test_an_invalid_call_is_refused(model, call, message):
    with pytest.raises(sca.ScaError, match=re.escape(message)):
        call(model)


def test_train_returns_its_snapshots():
    snapshots = sca.train(sca.recipe("smoke", training={"snapshots": 0.5}), 1).snapshots
    assert {step: snapshot.about["step"] for step, snapshot in snapshots.items()} == {20: 20}


def test_writing_to_about_does_not_change_the_checkpoint(model):
    model.about["diverged"] = True
    assert not model.to_checkpoint().has_diverged


@pytest.mark.parametrize("is_marked", [True, False])
def test_a_diverged_model_loads_but_gives_no_answers(model, is_marked):
    checkpoint = model.to_checkpoint()
    checkpoint = replace(checkpoint, about=checkpoint.about | {"diverged": is_marked})
    if not is_marked:
        checkpoint.arrays["weights"][-1, -1] = np.nan
    checkpoint.save(Path("diverged.safetensors"))
    assert Checkpoint.load("diverged.safetensors").has_diverged
    diverged = sca.load("diverged.safetensors")
    assert len(diverged.trajectory) == 8
    message = "diverged by step 40" if is_marked else "`blocks.2.mlp.weight` has values that are not finite"
    calls = [diverged.score, diverged.edited().score, lambda: diverged.stream(LINE)]
    for call in [*calls, lambda: sca.train(model.recipe, 1, start=diverged)]:
        with pytest.raises(sca.ScaError, match=message):
            call()
    with pytest.raises(SystemExit, match=message):
        main(["ask", "diverged.safetensors", LINE])


def test_a_named_edit_is_the_one_in_the_config_of_the_checkpoints_project(saved_model):
    steer = {"kind": "add", "concept": "lighten", "slices": "middle", "roles": "answers"}
    assert saved_model.score(edit="steer").equals(saved_model.score(dose=0.5, **steer))
    assert (
        saved_model.edited(2, edit="steer", slices=1).run.edits
        == saved_model.edited(2, **steer | {"slices": 1}).run.edits
    )
    assert (
        saved_model.edited(edit="lighten").run.edits == saved_model.edited(concept="lighten", slices="middle").run.edits
    )
    with pytest.raises(sca.ScaError, match="unknown edit 'ster'. Did you mean 'steer'"):
        saved_model.score(edit="ster")
    with pytest.raises(sca.ScaError, match="fitted: such an edit is only measured"):
        saved_model.score(edit="found")
    shutil.copy(CHECKPOINT, "moved.safetensors")
    moved = sca.load("moved.safetensors", experiment="mine", configfile="project/config.yaml")
    assert moved.score(edit="steer").equals(saved_model.score(edit="steer"))
    with pytest.raises(sca.ScaError, match="unknown experiment 'mine'.* configfile"):
        sca.load("moved.safetensors", experiment="mine")


@pytest.mark.parametrize(("edit", "last_title"), [("steer", "edit steer at dose 0.5"), ("lighten", "without lighten")])
def test_ask_applies_a_named_edit(saved_model, edit, last_title, capsys):
    main(["ask", CHECKPOINT, LINE, "--edit", edit, "--top", "27"])
    _, _, _, titles, *rows = capsys.readouterr().out.splitlines()
    assert titles.endswith(last_title)
    start = titles.index(f"edit {edit}")
    assert [row[start : start + 4] for row in rows] == list(
        saved_model.predict(LINE, edit=edit).iloc[0].nlargest(27).index
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ask", CHECKPOINT, LINE, "--experiment", "mine"], "--experiment is only used to look up --edit"),
        (["ask", CHECKPOINT, LINE, "--configfile", "project/config.yaml"], "--configfile has no effect"),
        (["ask", CHECKPOINT, LINE, "--dose", "3"], "--dose must be in [0, 2], got 3."),
        (["bounds", "--condition", "hinge"], "--condition needs an experiment"),
        (["store", "--yes"], "--yes applies only to `sca store prune`"),
        (["status", "--cores", "0"], "expected a positive integer"),
    ],
)
def test_an_option_without_effect_is_refused(saved_model, arguments, message, capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(arguments)
    assert message in str(exit_info.value) + capsys.readouterr().err


def test_targets_lists_the_tables_and_figures_that_apply(capsys):
    page = (ROOT / "docs/extending.md").read_text()
    for name, language in (("mine.py", "python"), ("config.yaml", "yaml")):
        Path(name).write_text(re.search(rf"```{language}\n(.*?)```", page, re.S)[1])
    main(["targets", "mine", "--scale", "smoke"])
    targets = set(map(Path, capsys.readouterr().out.split()))
    project = Project(load_config(scale="smoke"))
    for target in targets:
        project.get_key(*paths.identify_job(target))
    in_report = {
        path for path in paths.list_report_inputs(project["mine"].experiment) if path.suffix in (".csv", ".svg")
    }
    assert {path for path in in_report if "runs" not in path.parts} < targets
    assert Path("results/mine/figures/sweep.svg") not in targets


def test_a_sweep_of_the_concept_trains_one_control_and_measures_it_on_each():
    def create_keys(**experiment):
        experiment |= {"seeds": 1, "conditions": {"control": {"anchor": None}, "anchored": {}}}
        return Project(load_config(scale="smoke", experiments={"x": experiment}))["x"]

    swept = create_keys(sweep={"task.concept": ["difference", "lighten"]})
    assert len({get_run_key(swept, condition.name, seed) for condition, seed in swept.experiment.runs}) == 3
    unswept = create_keys(recipe={"task": {"concept": "lighten"}})
    for name in ("scores", "edits"):
        shared, expected = (
            pd.read_parquet(build_target(keys, f"runs/{condition}/1/{name}.parquet"))
            for keys, condition in ((swept, "control-concept-lighten"), (unswept, "control"))
        )
        pd.testing.assert_frame_equal(shared, expected, check_exact=True)
    margins = pd.read_csv(build_target(swept, "tables/trajectories.csv")).groupby("condition")["margin"].max()
    assert list(margins.index[margins.isna()]) == ["control-concept-lighten"]
