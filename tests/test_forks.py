"""Runs that start from another's weights."""

import pytest
import torch
from support import build_report, get_run_key, list_trained_runs

import sca
from sca.settings.config import load_config
from sca.workflow.job_keys import Project

CONDITIONS = {
    "first": {"training": {"snapshots": 0.5}},
    "early": {"from": {"condition": "first", "snapshot": 0.5}, "training": {"rate": 1e-9}},
    "relearn": {"from": {"condition": "first", "edit": "main"}, "anchor": None},
    "again": {"from": "relearn", "anchor": None},
}


def resolve_experiment(conditions, scale="smoke", **more):
    return Project(load_config(scale=scale, experiments={"x": {"seeds": 1, "conditions": conditions, **more}}))["x"]


def test_forks_start_from_their_parents_and_keep_its_edit_in_the_workflow_and_in_python():
    directory = build_report("x", experiments={"x": {"seeds": 1, "conditions": CONDITIONS, "sections": ["edit"]}})
    first, early, relearn, again = (
        sca.load(directory / f"runs/{name}/1/checkpoint.safetensors") for name in CONDITIONS
    )
    halfway = sca.load(directory / "runs/first/1/step-20/checkpoint.safetensors")
    torch.testing.assert_close(early.state_dict(), halfway.state_dict())
    assert early.about["started_from"] == halfway.about
    for model in (relearn, again):
        assert model.stream(sca.sample(model.task))[..., 0].abs().max() == 0
    assert relearn.trajectory["loss"].iloc[0] < first.trajectory["loss"].iloc[0]
    here = sca.train(sca.recipe("smoke", anchor=None), 1, start=first.edited())
    torch.testing.assert_close(here.state_dict(), relearn.state_dict(), atol=0, rtol=0)


def test_the_parent_is_in_the_key():
    def keys(**first):
        artifacts = resolve_experiment(CONDITIONS | {"first": CONDITIONS["first"] | first, "apart": {}})
        return {name: get_run_key(artifacts, name, 1) for name in [*CONDITIONS, "apart"]}

    before, after = keys(), keys(anchor={"label_rate": 0.3})
    assert len(set(before.values())) == 5
    assert [name for name in before if before[name] == after[name]] == ["apart"]


def test_a_fork_has_no_coarse_part_and_follows_a_sweep():
    conditions = resolve_experiment(
        {"a": {}, "b": {"from": "a"}}, "fast", sweep={"task.examples": [2, 3]}
    ).experiment.conditions
    assert conditions["b-examples-2"].parent.condition == "a-examples-2"
    assert (
        conditions["b-examples-2"].recipe.training.coarse
        is None
        is not conditions["a-examples-2"].recipe.training.coarse
    )


def test_a_fork_of_a_swept_condition_is_one_fork_for_each_value():
    written = {
        "again": {"from": "relearn", "anchor": None, "sweep": {"training.rate": [0.1, 0.2]}},
        "first": {"sweep": {"anchor.pull.cap": [0.6, None]}},
        "relearn": {"from": {"condition": "first", "edit": "main"}, "anchor": None},
        "alike": {"like": "first", "from": "first"},
        "single": {"from": "first-cap-0.6"},
    }
    artifacts = resolve_experiment(written)
    conditions = artifacts.experiment.conditions
    caps = ("cap-0.6", "cap-null")
    expected = {f"{name}-{cap}": f"first-{cap}" for name in ("relearn", "alike") for cap in caps}
    expected |= {f"again-rate-{rate}-{cap}": f"relearn-{cap}" for rate in (0.1, 0.2) for cap in caps}
    expected["single"] = "first-cap-0.6"
    assert {name: condition.parent.condition for name, condition in conditions.items() if condition.parent} == expected
    assert conditions["relearn-cap-0.6"].swept == {"from.anchor.pull.cap": "0.6"}
    assert conditions["relearn-cap-0.6"].recipe == conditions["relearn-cap-null"].recipe
    assert len({get_run_key(artifacts, name, 1) for name in conditions}) == len(conditions)


def test_a_fork_cannot_sweep_a_value_that_its_parent_lacks():
    written = {"a": {"sweep": {"task.examples": [1, 2]}}, "b": {"from": "a", "sweep": {"task.examples": [2, 3]}}}
    with pytest.raises(sca.ScaError, match="b.from: the sweep of 'a' has no 'a-examples-3'"):
        resolve_experiment(written)


@pytest.mark.parametrize(
    ("fork", "said"),
    [
        ({"from": "frist"}, "Did you mean 'first'"),
        ({"from": "b"}, "a cycle"),
        ({"from": "first", "seeds": 2}, "no seed 2"),
        ({"from": "first", "model": {"blocks": 2}}, "model.blocks is 2, but 3"),
        ({"from": {"condition": "first", "snapshot": 0.5}}, "add 0.5 to training.snapshots"),
        ({"from": {"condition": "first", "edit": "mian"}}, "Did you mean 'main'"),
        ({"from": {"condition": "first", "dose": 1}}, "which `edit`"),
        ({"form": "first"}, "Did you mean 'from'"),
    ],
)
def test_a_fork_that_cannot_be_is_refused(fork, said):
    with pytest.raises(sca.ScaError, match=f"conditions.b.f.*{said}"):
        resolve_experiment({"first": {}, "b": fork})


def test_stacked_forks_wait_for_their_parents_and_follow_one_that_has_changed(fresh):
    fresh.update_experiment(seeds=[1, 2], conditions={"late": {"from": "control"}})
    targets = [f"results/tiny/runs/late/{seed}/checkpoint.safetensors" for seed in (1, 2)]
    assert list_trained_runs(fresh.snakemake(*targets, "--config", "stack_size=4")) == ["a stack of 2 runs"] * 2
    stacked = fresh.read(targets[0])
    # As if the parent had been trained on another machine: the same key, and other weights.
    fresh.edit_source(
        "workflow/trainer.py",
        "        backends = trained_run",
        "        trained_run.checkpoint.about['device'] = 'another'\n        backends = trained_run",
    )
    parent = targets[0].replace("late", "control")
    assert list_trained_runs(fresh.snakemake(parent, "--forcerun", parent)) == ["control/1"]
    assert list_trained_runs(fresh.snakemake(*targets)) == ["late/1"]
    assert fresh.read(targets[0])[-4000:] == stacked[-4000:]
