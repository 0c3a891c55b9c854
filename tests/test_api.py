import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import ROOT, get_run_key

import sca
from sca.cli.main import main
from sca.settings.config import load_config
from sca.tasks.colour.settings.ops import CUSTOM_OPS
from sca.workflow.job_keys import Project

LINE = "#f00 ? #0ff = #fff, #ff0 ? #f00 ="


@pytest.fixture(scope="module")
def run_directory(_built):
    return _built.path / "results/tiny/runs/capped/1"


def test_the_api_scores_as_the_workflow_does(run_directory):
    model = sca.load(run_directory / "checkpoint.safetensors")
    np.testing.assert_allclose(
        model.score()["eem"], pd.read_parquet(run_directory / "scores.parquet")["eem"], atol=1e-6
    )
    edited = pd.read_parquet(run_directory / "edits.parquet").query("dose == 0.5")
    np.testing.assert_allclose(model.score(dose=0.5)["eem"], edited["eem"], atol=1e-6)


def test_hooks_receive_the_stream_and_can_apply_the_edit(run_directory):
    model = sca.load(run_directory / "checkpoint.safetensors")
    contexts = sca.parse(model.task, [LINE, LINE])
    states = []
    handle = model.blocks[1].register_forward_hook(lambda module, inputs, h: states.append(h))
    model(contexts.tokens)
    handle.remove()
    torch.testing.assert_close(states[0], model.stream(contexts)[:, 2])
    expected = model.predict(contexts, dose=1, slices=2)
    model.blocks[1].register_forward_hook(
        lambda module, inputs, h: torch.nn.functional.normalize(h * (torch.arange(16) > 0), dim=-1)
    )
    np.testing.assert_allclose(model(contexts.tokens)[:, -1].softmax(-1)[:, :27].detach(), expected, atol=1e-6)


def test_a_saved_model_keeps_changes_to_its_weights(run_directory):
    model = sca.load(run_directory / "checkpoint.safetensors")
    with torch.no_grad():
        model.blocks[2].mlp.weight[3] = 0
    model.save("changed.safetensors")
    torch.testing.assert_close(sca.load("changed.safetensors").state_dict(), model.state_dict())


def test_a_checkpoint_of_format_1_still_gives_its_answers():
    model = sca.load(Path(__file__).with_name("format-1.safetensors"))
    assert model.score()["eem"].mean() == pytest.approx(model.about["eem_when_saved"], abs=1e-6)


@pytest.mark.parametrize(
    ("scale", "upgrade_index", "key"),
    [
        ("paper", None, "76df66c513364d27"),
        ("quick", None, "1f67035013b2f1a2"),
        ("fast", 1, "b145385c9a239cb6"),
        ("quick", 2, "668d8fef33bcc2d8"),
    ],
)
def test_runs_that_earlier_versions_stored_keep_their_settings_key(scale, upgrade_index, key):
    upgrade_configs = re.findall(r"```yaml\n(.*?)```", (ROOT / "CHANGELOG.md").read_text(), re.S)
    Path("earlier.yaml").write_text(upgrade_configs[upgrade_index] if upgrade_index else "")
    assert get_run_key(Project(load_config("earlier.yaml", scale=scale))["demo"], "hinge", 700).settings == key


def test_a_saved_model_keeps_its_provenance_only_while_unmodified(run_directory):
    model = sca.load(run_directory / "checkpoint.safetensors")
    original_about = model.about
    model.save("same.safetensors")
    assert Path("same.safetensors").read_bytes() == (run_directory / "checkpoint.safetensors").read_bytes()
    for _ in range(2):
        model.readout.weight = torch.nn.Parameter(model.readout.weight.detach() * 0.9)
        model.save("tuned.safetensors")
        torch.testing.assert_close(sca.load("tuned.safetensors").state_dict(), model.state_dict())
        model = sca.load("tuned.safetensors")
        assert model.about == {"key": None, "step": None, "diverged": False, "changed_from": original_about}


@pytest.mark.parametrize(
    "modify",
    [
        lambda model: model.blocks[1].register_forward_hook(lambda module, inputs, h: -h),
        lambda model: model.readout.register_forward_pre_hook(lambda module, inputs: -inputs[0]),
        lambda model: model.blocks.pop(-1),
        lambda model: setattr(model.blocks[0].mlp, "function", lambda h, *_: h),
        lambda model: setattr(model.blocks[0], "forward", lambda h, lines: h),
    ],
)
def test_a_change_that_a_checkpoint_cannot_hold_is_refused(run_directory, modify):
    model = sca.load(run_directory / "checkpoint.safetensors")
    modify(model)
    with pytest.raises(sca.ScaError, match="a checkpoint"):
        model.save("edited.safetensors")
    assert not Path("edited.safetensors").exists()


def test_ask_needs_the_plugin_of_an_op_only_for_the_ideal_predictor(capsys):
    Path("ops.py").write_text("import sca\nsca.op('own')(lambda a, b: a * a)")
    Path("own.yaml").write_text("plugins: ops.py")
    load_config("own.yaml")
    sca.train(sca.recipe("smoke", task={"ops": ["own", "difference"]}), 1).save("own.safetensors")
    for arguments, expected_text in (
        ([], "give the --configfile whose plugins add own"),
        (["--configfile", "own.yaml"], "likeliest"),
    ):
        CUSTOM_OPS.clear()
        main(["ask", "own.safetensors", LINE, *arguments])
        assert expected_text in capsys.readouterr().out


def test_contexts_display_as_swatches():
    contexts = sca.sample(sca.recipe("paper").task, 2, op="mix")
    assert contexts._repr_html_().count("background:#") == 24
    assert repr(contexts).endswith("(mix)")


def test_a_custom_op_enters_the_key_by_its_answers():
    def compute_key(body):
        Path("ops.py").write_text(f"import sca\n@sca.op('own')\ndef rule(a, b):\n    return {body}\n")
        experiment = {"conditions": {"a": {"task": {"ops": ["own", "difference"]}}}}
        return get_run_key(Project(load_config(plugins=["ops.py"], experiments={"x": experiment}))["x"], "a", 1)

    assert compute_key("a * b") == compute_key("b * a") != compute_key("a * a")
    with pytest.raises(sca.ScaError, match="values in 0..1"):
        compute_key("a + b")


def test_ask_prints_the_likeliest_answers(run_directory, capsys):
    main(["ask", str(run_directory / "checkpoint.safetensors"), LINE, "--dose", "1"])
    model = sca.load(run_directory / "checkpoint.safetensors")
    context, lines = sca.parse(model.task, LINE), capsys.readouterr().out.splitlines()
    columns = (model.predict(context), context.predictive(), model.predict(context, 1), context.predictive("null"))
    assert re.findall(r"#\w+", lines[4]) == [p.iloc[0].idxmax() for p in columns]


@pytest.mark.parametrize(
    ("line", "problem", "column"),
    [
        ("#f00 ? #0fa =", "off the grid", 7),
        ("#f00 + #0ff =", "expected '?'", 5),
        ("#f00 ? #0ff", "expected =", 11),
        ("red ?", "a colour", 0),
    ],
)
def test_ask_marks_the_column_of_a_parse_error(run_directory, line, problem, column):
    with pytest.raises(SystemExit) as exit_info:
        main(["ask", str(run_directory / "checkpoint.safetensors"), line])
    message, _, pointer = str(exit_info.value).splitlines()
    assert problem in message
    assert pointer.index("^") == 2 + column


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(SystemExit, match="already has config.yaml"):
        main(["init", str(tmp_path)])
    assert [path.name for path in tmp_path.iterdir()] == ["config.yaml"]


def test_many_contexts_use_the_kernels_unless_the_model_has_a_hook(monkeypatch):
    model = sca.load(Path(__file__).with_name("trained") / "hinge.safetensors").edited(dose=0.5)
    with torch.no_grad():
        model.blocks[1].mlp.W_in.mul_(2)
    contexts = sca.sample(model.task, 21)
    expected = model.score(contexts, slices="middle")
    monkeypatch.setattr("sca.tasks.colour.api.model.MIN_KERNEL_CONTEXTS", 21)
    assert model._get_inference_model(21).sublayers.name == "numba"
    np.testing.assert_allclose(model.score(contexts, slices="middle")["eem"], expected["eem"], atol=1e-4)

    model.blocks[0].register_forward_hook(lambda module, inputs, output: torch.zeros_like(output))
    assert model.predict(contexts).std().max() < 1e-6  # no information passes the hook
