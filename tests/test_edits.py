"""Edits of every kind, at every site, and models that have one built in."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from support import ROOT, build_report, create_smoke_run

import sca
from sca.settings.config import load_config
from sca.tasks.colour.model.roles import get_role_mask


@pytest.fixture(scope="module")
def model():
    return sca.train(sca.recipe("smoke", task={"concept": ["difference", "lighten"], "examples": [1, 2]}), 1)


@pytest.mark.parametrize(
    ("roles", "expected_mask"),
    [
        (["all"], "xxxxxx xxxxxx  xxxxxx xxxxxx xxxxxx"),
        (["example-answers"], "....x. ......  ....x. ....x. ......"),
        (["query-equals", "query-answer"], "...... ...xx.  ...... ...... ...xx."),
        (["separators", 0], "x....x .....x  x....x .....x .....x"),
        (["example-operands", -1], "x.x... .....x  x.x... x.x... .....x"),
        (["query", 13], "...... xxxxxx  ...... ...... xxxxxx"),
    ],
)
def test_role_masks_select_tokens_in_packed_lines(model, roles, expected_mask):
    tokens = torch.cat([sca.sample(model.task, 1, examples=k).tokens for k in (1, 2)], 1)
    mask = get_role_mask(roles, model.locate_tokens(tokens))[0]
    assert mask.tolist() == [mark == "x" for mark in expected_mask.replace(" ", "")]


@pytest.mark.parametrize(
    ("edit", "formula"),
    [
        ({"concept": "lighten"}, lambda h: h * (1 - 0.5 * (torch.arange(16) == 1))),
        ({"concept": ["lighten", "difference"]}, lambda h: h * (1 - 0.5 * (torch.arange(16) < 2))),
        ({"axis": 7}, lambda h: h * (1 - 0.5 * (torch.arange(16) == 7))),
        ({"direction": 3 * torch.ones(16)}, lambda h: h - 0.5 * h.mean(-1, keepdim=True)),
        ({"kind": "add"}, lambda h: h + 0.5 * torch.eye(16)[0]),
        ({"kind": "swap"}, lambda h: (h + h[..., [1, 0, *range(2, 16)]]) / 2),
    ],
)
def test_an_edit_is_its_formula_and_saves_with_the_model(model, edit, formula):
    contexts = sca.sample(model.task, 5)
    dose_and_site = {"dose": 0.5, "slices": [2], "roles": "answers"}
    is_answer = (torch.arange(18) % 6 == 4)[:, None]

    def edit_answers(module, inputs, h):
        return h.where(~is_answer, F.normalize(formula(h), dim=-1))

    with model.blocks[1].register_forward_hook(edit_answers):
        expected = model(contexts.tokens)
    assert not torch.allclose(model(contexts.tokens), expected, atol=1e-3)
    model.edited(**dose_and_site, **edit).save("edited.safetensors")
    edited = sca.load("edited.safetensors")
    torch.testing.assert_close(edited(contexts.tokens), expected, atol=1e-5, rtol=0)
    for p in (edited.predict(contexts), model.predict(contexts, **dose_and_site, **edit)):
        np.testing.assert_allclose(p, expected[:, -3].softmax(-1)[:, :27].detach(), atol=1e-6)
    assert (edited.about["key"], edited.about["changed_from"]) == (None, model.about)
    pd.testing.assert_frame_equal(edited.trajectory, model.trajectory)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"concept": "mix"}, "concept: unknown concept 'mix'"),
        ({"axis": 16}, "axes 0 to 15"),
        ({"direction": [1, 0]}, "needs 16 numbers"),
        ({"direction": [0] * 16}, "expected a nonzero vector"),
        ({"axis": 1, "direction": [1] * 16}, "not both"),
        ({"kind": "swap", "concept": "lighten"}, "a swap takes two"),
        ({"kind": "add", "axis": [0, 1]}, "`add` takes one"),
        ({"roles": "seperators"}, "Did you mean 'separators'"),
        ({"roles": 24}, "no position 24"),
        ({"slices": 9}, "has slices 0 to 3"),
    ],
)
def test_an_invalid_edit_is_refused_in_python_and_in_yaml(model, edit, message):
    with pytest.raises(sca.ScaError, match=message):
        model.edited(**edit)
    experiment = {"conditions": {"a": {"task": {"concept": ["difference", "lighten"]}}}, "edits": {"e": edit}}
    with pytest.raises(sca.ScaError, match=f"experiments.x.edits.e.*{message}"):
        load_config(scale="smoke", experiments={"x": experiment}).get_experiment("x")


def test_named_weights_compute_the_block(model):
    contexts = sca.sample(model.task, 1)
    h = model.W_E[contexts.tokens[0, 0]]
    attention, mlp = model.blocks[0].children()
    # The first token attends to itself alone.
    output = torch.einsum("d,hde,hef->f", h, model.W_V[0], attention.W_O)
    h = F.normalize(h + (F.normalize(output, dim=0) - h) / 3, dim=0)
    output = F.gelu(mlp.s_u * h @ mlp.W_in, approximate="tanh") @ model.W_out[0]
    h = F.normalize(h + (F.normalize(output, dim=0) - h) / 3, dim=0)
    stream = model.stream(contexts)
    torch.testing.assert_close(stream[0, 1, 0], h)
    torch.testing.assert_close(model(contexts.tokens), model.s_z * stream[:, -1] @ model.W_U)
    assert torch.equal(torch.cat([*attention.W_Q.mT, *attention.W_K.mT]), attention.weight[:32])


def test_each_concept_has_its_own_axis_and_target_null():
    experiment = {
        "seeds": 1,
        "recipe": {"task": {"concept": ["difference", "lighten"]}},
        "sections": ["edit", "take-up"],
    }
    experiment["conditions"] = {"control": {"anchor": None}, "two": {}, "one": {"task": {"concept": "difference"}}}
    experiment["edits"] = {"main": {"doses": 1}, "swap": {"kind": "swap"}}
    results_directory = build_report("x", experiments={"x": experiment})
    model = sca.load(results_directory / "runs/two/1/checkpoint.safetensors")
    drops = pd.read_csv(results_directory / "tables/drops.csv")
    assert drops.groupby("condition")["edit"].nunique().to_dict() == {"control": 3, "two": 3, "one": 1}
    clean, edited = (model.score(dose=dose, concept="lighten") for dose in (0, 1))
    row = drops.query("condition == 'two' and edit == 'lighten' and aimed").iloc[0]
    is_lighten = clean["op"] == "lighten"
    assert row["op"] == "lighten"
    assert row["drop"] == pytest.approx((clean["eem"] - edited["eem"])[is_lighten].mean(), abs=1e-6)
    assert row["room"] == pytest.approx((clean["eem"] - clean["null"])[is_lighten].mean(), abs=1e-6)
    assert clean["null"][is_lighten].mean() < 0.5 * model.score()["null"][is_lighten].mean()

    with np.load(results_directory / "data/base/holdout-k3.npz") as holdout:
        contexts = sca.Contexts(model.task, holdout["contexts"])
    alpha = model.stream(contexts)[..., 1]
    margins = pd.read_csv(results_directory / "tables/margins.csv").query("condition == 'two' and concept == 'lighten'")
    np.testing.assert_allclose(
        margins["margin"], (alpha[is_lighten.tolist()].mean(0) - alpha.mean(0)).amax(-1), atol=1e-5
    )

    steered = contexts[(clean["op"] == "difference").to_numpy()]
    digits = steered.colours[:, -1, :2, None] // [9, 3, 1] % 3
    lightened = digits.max(1) @ [9, 3, 1]
    match = model.predict(steered, 1, kind="swap").to_numpy()[np.arange(len(steered)), lightened].mean()
    targets = pd.read_csv(results_directory / "tables/targets.csv").set_index(["condition", "edit", "op"])
    assert targets["match"]["two", "swap", "lighten"] == pytest.approx(match, abs=1e-6)


def test_adding_the_axis_steers_an_anchored_model_and_not_a_control():
    def compute_take_up(name):
        trained_model = sca.load(ROOT / f"tests/trained/{name}.safetensors")
        contexts = sca.sample(trained_model.task, 100, op="mix")
        digits = contexts.colours[:, -1, :2, None] // [36, 6, 1] % 6
        answer = abs(digits[:, 0] - digits[:, 1]) @ [36, 6, 1]
        p = trained_model.predict(contexts, 1, [2, 3], "example-answers", kind="add").to_numpy()
        return p[np.arange(100), answer].mean()

    assert compute_take_up("hinge") > 0.3 > 0.1 > compute_take_up("control")


def test_load_reads_the_trajectory_file_in_the_run_directory():
    Path("checkpoint.safetensors").write_bytes((ROOT / "tests/format-1.safetensors").read_bytes())
    assert sca.load("checkpoint.safetensors").trajectory is None
    Path("trajectory.csv").write_text("step,skill\n40,0.5\n")
    assert sca.load("checkpoint.safetensors").trajectory["skill"].tolist() == [0.5]


def test_one_concept_in_a_list_is_that_concept():
    assert create_smoke_run(task={"concept": ["difference"]}) == create_smoke_run()
