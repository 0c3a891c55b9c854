import numpy as np
import pandas as pd
import pytest
import torch
from support import ROOT, create_smoke_run

import sca
from sca.settings.config import load_config
from sca.tasks.colour.data.datasets import make_holdout
from sca.tasks.colour.measurements import answers, edits, scores, sites
from sca.tasks.colour.measurements.answers import IdealReference, compute_total_variation
from sca.tasks.colour.measurements.confusion import compute_confusion
from sca.tasks.colour.model.edits import compose_edits
from sca.tasks.colour.model.inference import resume_inference, run_inference
from sca.tasks.colour.training.probe import compute_op_margins

TASK = create_smoke_run().recipe.task
TRAINED_DIRECTORY = ROOT / "tests/trained"  # a control and a hinge run of the `fast` recipe, at seed 9
DEMO = load_config(scale="smoke").get_experiment("demo")


@pytest.fixture(scope="module")
def reference():
    return IdealReference(TASK, make_holdout(TASK.grammar, 3, 200))


def test_ideal_predictors_score_their_bounds(reference):
    for name, p in (("ceiling", reference.bayes), ("null", reference.null), ("told", reference.truth)):
        np.testing.assert_allclose(reference.compute_scores(p)["eem"], reference.context_table[name], atol=1e-6)
    np.testing.assert_allclose(reference.compute_scores(reference.null)[["tv", "kl"]], 0, atol=1e-6)


def test_mass_on_non_colour_tokens_counts_as_distance():
    assert compute_total_variation(np.array([0.3, 0.2]), np.array([1.0, 0])) == pytest.approx(0.7)


def test_the_distance_breakdown_sums_to_tv_and_the_truth_has_no_leak(reference):
    breakdown = reference.compute_breakdown(reference.truth)
    np.testing.assert_allclose(
        breakdown.filter(like="distance_").sum(axis=1), reference.compute_scores(reference.truth)["tv"], atol=1e-6
    )
    matrix = compute_confusion(reference.context_table.join(breakdown)).dropna()
    np.testing.assert_allclose(matrix["mass"], matrix["op"] == matrix["onto"], atol=1e-6)
    assert matrix["onto"].nunique() == 11


def test_sparse_bins_are_nan_or_use_the_most_confident_decile():
    posterior = np.r_[np.linspace(0.6, 0.9, 40), np.full(10, 0.1)]
    breakdown = pd.DataFrame({"op": "a", "posterior": posterior, "on_a": posterior, "leak_a": 0})
    rows = compute_confusion(breakdown).set_index("bin")
    assert rows["mass"].tolist() == pytest.approx([np.nan, 0.75, np.nan, posterior[35:40].mean()], nan_ok=True)
    assert rows["few"].tolist() == [True, False, True, True]


def test_the_margin_is_the_lead_at_the_best_role():
    alpha = np.zeros((7, 1, 2))
    alpha[:, 0, 0] = 0.9
    alpha[TASK.ops.index("difference"), 0, 1] = 0.7
    assert compute_op_margins(alpha[..., None], TASK)[0] == pytest.approx([0.6])


def measure_mean_eem(output_directory, condition, contexts_per_op):
    """Return each op's mean EEM: unedited, of the target null, and edited at dose 1."""
    model = sca.load(TRAINED_DIRECTORY / f"{condition}.safetensors")
    reference = IdealReference(model.task, make_holdout(model.task.grammar, 3, contexts_per_op))
    output_directory.mkdir()
    scores.measure_scores(output_directory, model, [reference])
    main = DEMO.edits["main"].model_copy(update={"doses": (1.0,)})
    edits.measure_edits(
        output_directory,
        model,
        model.recipe,
        reference,
        {"main": main},
        output_directory / "scores.parquet",
        fit_count=20,
    )
    clean, edited = (pd.read_parquet(output_directory / name) for name in ("scores.parquet", "edits.parquet"))
    return clean[["eem", "null"]].assign(edited=edited["eem"]).groupby(clean["op"], observed=True).mean()


def test_the_edit_removes_the_op_from_an_anchored_model_and_not_from_a_control(tmp_path):
    hinge, control = (measure_mean_eem(tmp_path / name, name, 150) for name in ("hinge", "control"))
    for table in (hinge, control):
        table["removal"] = (table["eem"] - table["edited"]) / (table["eem"] - table["null"])
        assert table["eem"]["difference"] > 0.5
    assert hinge["removal"]["difference"] > 0.85
    assert control["removal"]["difference"] < 0.25
    others = hinge.drop("difference")
    assert others["edited"].mean() > 0.8 * others["eem"].mean()


@pytest.mark.parametrize("max_cached_elements", [0, answers.MAX_CACHED_ELEMENTS])
def test_the_chunk_size_changes_no_measurement(tmp_path, monkeypatch, max_cached_elements):
    model = sca.load(TRAINED_DIRECTORY / "hinge.safetensors")
    holdout = make_holdout(model.task.grammar, 3, 20)
    monkeypatch.setattr(answers, "MAX_CACHED_ELEMENTS", max_cached_elements)
    for chunk_size in (140, 33):
        monkeypatch.setattr("sca.tasks.colour.data.datasets.CHUNK_SIZE", chunk_size)
        monkeypatch.setattr(answers, "CHUNK_SIZE", chunk_size)
        output_directory = tmp_path / str(chunk_size)
        output_directory.mkdir()
        reference = IdealReference(model.task, holdout)
        scores.measure_scores(output_directory, model, [reference])
        edits.measure_edits(
            output_directory,
            model,
            model.recipe,
            reference,
            DEMO.edits,
            output_directory / "scores.parquet",
            fit_count=20,
        )
    for path in [*(tmp_path / "140").glob("*.parquet"), *(tmp_path / "140").glob("*.csv")]:
        read_table = pd.read_csv if path.suffix == ".csv" else pd.read_parquet
        pd.testing.assert_frame_equal(read_table(tmp_path / "33" / path.name), read_table(path), atol=1e-5)


def test_measure_sites_finds_a_token_aligned_with_the_edit_and_a_site_that_avoids_it(tmp_path):
    model = sca.load(TRAINED_DIRECTORY / "hinge.safetensors")
    equals_embedding = model.W_E[217].detach()
    direction = tuple((torch.eye(64)[0] + equals_embedding).tolist())
    edit = DEMO.edits["main"].model_copy(update={"direction": (direction,)})
    reference = IdealReference(model.task, make_holdout(model.task.grammar, 3, 30))
    erasure = DEMO.erasure.model_copy(update={"sites": 12})
    scores.measure_scores(tmp_path, model, [reference])
    sites.measure_sites(tmp_path, model, model.recipe, reference, tmp_path / "scores.parquet", edit, erasure, 0.02, 0.5)
    tokens, rows = pd.read_csv(tmp_path / "tokens.csv"), pd.read_csv(tmp_path / "sites.csv", dtype={"slices": str})
    assert tokens["token"][tokens["alpha"][:-1].idxmax()] == "="
    spill = rows[rows["contexts"] == "tuning"].set_index(["slices", "roles"])["worst_raw"]
    assert spill["all"].drop("all").idxmax() == "equals"
    assert spill["4", "answers"] == pytest.approx(0, abs=1e-6)  # nothing reads the last slice there
    assert rows["roles"].iloc[-1] == "answers" and rows["contexts"].iloc[-1] == "holdout"


@pytest.mark.parametrize("slices", [(0,), (2, 3), (4,)])
def test_resumed_inference_equals_a_whole_pass_of_a_model_with_a_built_in_edit(slices):
    model = sca.load(TRAINED_DIRECTORY / "hinge.safetensors")
    half_removal = DEMO.edits["main"].resolve(model.recipe, 0.5).model_copy(update={"slices": (0, 1, 2, 3, 4)})
    model.edit = compose_edits([half_removal])
    edit = compose_edits([half_removal.model_copy(update={"kind": "add", "slices": slices})])
    contexts = make_holdout(model.task.grammar, 3, 3).contexts
    unedited = run_inference(model, contexts, axis_count=model.shape.width)
    expected = run_inference(model, contexts, edit).probabilities
    assert abs(expected - unedited.probabilities).max() > 0.01
    np.testing.assert_allclose(resume_inference(model, unedited.states, edit, slices[0]), expected, atol=1e-6)
