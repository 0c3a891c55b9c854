"""Edit-aware training, against loops over single lines and the reference model."""

import statistics

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import CPU, FakeResults, build_report, create_smoke_run, create_trainer

import sca
from sca import method
from sca.tasks.colour.analyses import reliability
from sca.tasks.colour.data.contexts import CLAUSE_LENGTH, EQUALS_OFFSET
from sca.tasks.colour.model.backends.cpu import CpuSublayers
from sca.tasks.colour.model.checkpoint import Checkpoint
from sca.tasks.colour.model.ngpt import NGPT
from sca.tasks.colour.model.reference import Sublayers
from sca.tasks.colour.training.edit_aware import gather_lines
from sca.tasks.colour.training.launch import build_loop

COARSE = {"coarse": {"levels": 2, "share": 0.5, "noise": 0, "rate": 1}}


def make_run(seed=1, edit_aware=(), **overrides):
    return create_smoke_run(seed, anchor={"edit_aware": dict(edit_aware), "label_rate": 0.8}, **overrides)


def train_runs(*runs):
    loop = build_loop(runs, CPU)
    list(loop)
    return loop.histories


def draw_late_step(stack):
    stack.step += 30
    batches, schedule_rows = stack.draw_batches(1)
    return batches.select_step(0), schedule_rows[0]


@given(st.integers(0, 1000), st.floats(0.05, 1))
def test_pseudo_labels_match_a_loop_over_examples(seed, threshold):
    generator = torch.Generator().manual_seed(seed)
    alignment, *draws = torch.rand(3, 21, generator=generator, dtype=torch.float64)
    valid = (draws[0] < 0.8) | (torch.arange(21) == 0)
    labelled = valid & (draws[1] < 0.2) | (torch.arange(21) == 0)
    sums = method.update_labelled_sums(torch.zeros(2), alignment, labelled)
    median = statistics.median_low(alignment[valid].tolist())
    cutoff = median + threshold * (alignment[labelled].mean() - median)
    expected = [
        is_labelled or bool(value > cutoff) for value, is_labelled in zip(alignment, labelled.tolist(), strict=True)
    ]
    assert method.assign_pseudo_labels(alignment, labelled, valid, sums, threshold).tolist() == expected


def test_the_running_mean_weights_recent_labels_and_needs_one():
    sums, all_lines = torch.zeros(2), torch.ones(2, dtype=torch.bool)
    assert method.assign_pseudo_labels(torch.zeros(2), ~all_lines, all_lines, sums).all()
    for alignment, labelled in (([0.2, 9], [True, False]), ([9, 9], [False, False]), ([0.5, 0.7], [True, True])):
        sums = method.update_labelled_sums(sums, torch.tensor(alignment), torch.tensor(labelled))
    assert sums[0] / sums[1] == pytest.approx(np.average([0.2, 0.6, 0.6], weights=[0.97**2, 0.97, 1]), rel=1e-5)


@pytest.mark.parametrize("examples", [[3], [1, 2, 5]])
@given(seed=st.integers(0, 1000), chosen_fraction=st.sampled_from([0.1, 0.9]))
def test_the_edited_batch_concatenates_the_chosen_lines(examples, seed, chosen_fraction):
    run = make_run(task={"examples": examples, "contexts": 300}, training={"batches": "windows"})
    batch = create_trainer([run]).sampler.draw_batches(torch.tensor([seed])).select_step(0)
    uniform = torch.rand(batch.is_complete.shape, generator=torch.Generator().manual_seed(seed))
    is_chosen = batch.is_complete & (uniform < chosen_fraction)
    is_chosen[0, 0, 1] = True
    tokens, positions, target = gather_lines(batch, is_chosen, 2)
    lines = [batch.tokens[0, window][batch.line[0, window] == line] for window, line in is_chosen[0].nonzero()]
    expected = np.resize(torch.cat(lines).numpy(), 2 * 96 + 1)
    assert tokens.flatten().tolist() == expected[:-1].tolist()
    at_equals = (positions.position % CLAUSE_LENGTH == EQUALS_OFFSET).flatten()
    assert target.flatten()[at_equals].tolist() == expected[1:][at_equals].tolist()
    assert target.max() <= 32  # tokens, or the uniform row: no exact answer


@pytest.mark.parametrize("backend", [Sublayers, CpuSublayers])
@pytest.mark.parametrize("concepts", [["difference"], ["difference", "mix"]])
def test_the_loss_and_its_gradient_match_the_edited_reference_model(backend, concepts):
    run = make_run(
        edit_aware={"batch_fraction": 0.25, "loss_weight": 0.3},
        task={"concept": concepts},
        training={"windows": 8, "targets": "sampled"},
    )
    stack = create_trainer([run], backend(run.recipe.model))
    stack.step += 1  # an odd step, which is the second concept's
    batch, schedule_row = draw_late_step(stack)
    actual = stack.compute_losses(batch, schedule_row)[0, -1]

    axis = len(concepts) - 1
    model = NGPT(Sublayers(run.recipe.model), 3, stack.weights[0].clone(), stack.gains[0].clone())
    lines, targets = batch.tokens.view(32, 24), batch.target.view(32, 24)
    alignment = model.compute_state_and_alpha(lines, axis_count=2)[1][:, :, axis].mean((1, 2))
    labelled = batch.labelled[0, :, :4, axis].flatten()
    is_negative = ~labelled & (alignment <= (alignment.median() + alignment[labelled].mean()) / 2)
    chosen = is_negative.nonzero()[:8, 0]
    logits = model(lines[chosen], lambda _, h: F.normalize(h * (torch.arange(16) != axis), dim=-1))
    expected = 0.3 * F.cross_entropy(logits.mT, targets[chosen])
    torch.testing.assert_close(actual, expected)
    actual_gradient = torch.cat(torch.autograd.grad(actual, stack.model.matrices), 1)[0]
    expected_gradient = torch.cat(torch.autograd.grad(expected, model.matrices))
    torch.testing.assert_close(actual_gradient, expected_gradient, atol=1e-6, rtol=1e-3)


def test_the_edited_loss_depends_on_the_labels_and_not_on_the_true_op():
    results = {}
    for change in ("none", "op", "labelled"):
        stack = create_trainer([make_run(training={"windows": 8})])
        batch, schedule_row = draw_late_step(stack)
        if change != "none":
            batch = batch._replace(**{change: getattr(batch, change).roll(1, 1)})
        loss = stack.compute_losses(batch, schedule_row)[0, -1]
        results[change] = (loss.item(), stack.edited_pass.line_counts.tolist())
    assert results["op"][0] == results["none"][0] != results["labelled"][0]
    assert results["op"][1] != results["none"][1]  # the record alone reads the op


def test_the_edited_pass_has_no_effect_before_its_start_and_is_recorded_after():
    training = {"snapshots": [0.5]}
    (edit_aware,) = train_runs(make_run(edit_aware={"start_fraction": 0.5}, training=training))
    (published,) = train_runs(create_smoke_run(anchor={"label_rate": 0.8}, training=training))
    np.testing.assert_equal(edit_aware.snapshots[20], published.snapshots[20])
    assert not np.array_equal(edit_aware.snapshots[40]["weights"], published.snapshots[40]["weights"])
    fractions = np.array([record["pseudo_positive_fraction"] for record in edit_aware.records])
    assert np.isnan(fractions[:4]).all() and ((fractions[4:] > 0) & (fractions[4:] < 1)).all()
    assert "pseudo_positive_fraction" not in published.records[0]


def test_a_run_ends_on_the_same_bits_in_any_stack_and_after_a_resume(tmp_path):
    runs = [
        make_run(1, {"start_fraction": 0.1, "loss_weight": 1}, training=COARSE, task={"examples": [1, 5]}),
        make_run(2, {"start_fraction": 0.4, "pseudo_label_threshold": 0.2}, training=COARSE),
    ]
    (alone,) = train_runs(runs[1])
    stacked = build_loop(runs, CPU)
    step = next(step for step in stacked if step > 22)
    stacked.get_resume_state(1, {}).save(tmp_path / "state")
    resumed = build_loop(runs[1:], CPU, step=step)
    resumed.resume(0, Checkpoint.load(tmp_path / "state"))
    expected_fractions = [record["pseudo_positive_fraction"] for record in alone.records]
    for loop in (stacked, resumed):
        list(loop)
        history = loop.histories[-1]
        np.testing.assert_equal(history.snapshots, alone.snapshots)
        np.testing.assert_equal([record["pseudo_positive_fraction"] for record in history.records], expected_fractions)


def test_a_fork_trains_its_edited_model_too():
    parent = sca.train(create_smoke_run().recipe, 1)
    fork = sca.train(make_run().recipe, 1, start=parent)
    assert fork.trajectory["edited_loss"].iloc[-1] > 0


def test_a_run_without_a_label_skips_the_edited_pass_and_warns(caplog):
    run = create_smoke_run(anchor={"edit_aware": {}, "label_rate": 0})
    (history,) = train_runs(run)
    assert (history.records[-1]["edited_loss"], history.records[-1]["pseudo_labels_unsound"]) == (0, 1)
    assert "seed 1 are unsound: 100% of all lines are pseudo-positive" in caplog.text


def test_the_reliability_section_counts_every_run_against_raw_gates():
    conditions = {"control": {"anchor": None}, "hinge": {}, "edit-aware": {"anchor": {"edit_aware": {}}}}
    results = FakeResults(seeds="1..6", conditions=conditions, sections=[{"reliability": {"baseline": "hinge"}}])
    runs = pd.MultiIndex.from_product([conditions, range(1, 7)], names=["condition", "seed"]).to_frame(index=False)
    removals = [0.1] * 6 + [0.95, 0.89, 0.95, 0.95, np.nan, 0.95] + [0.9] * 6
    spills = [0] * 6 + [0.3, 0, 0.021, 0.1, np.nan, 0] + [0.02] * 6
    eem = runs["seed"] / 10 + (runs["condition"] == "edit-aware") * 0.005
    results.write_table("runs", runs.assign(removal_raw=removals, spill_raw=spills, eem=eem, skill=0.8, rose=True))
    results.write_table(
        "distances", pd.concat([runs.assign(state="clean", tv=0.8), runs.assign(state="edited", tv=0.4)])
    )
    assert (
        results.write_table("reliability-runs", reliability.compute_reliability_runs_table(results))["tv"].tolist()
        == [0.8] * 6 + [0.4] * 12
    )
    table = results.write_table("reliability", reliability.compute_reliability_table(results)).set_index("condition")
    assert table["count"].to_dict() == {"hinge": 1, "edit-aware": 6}
    assert table.loc["edit-aware", ["p", "eem_low", "eem_high"]].tolist() == pytest.approx([14 / 924, 0.005, 0.005])
    assert reliability.render_section(results).headline == (
        "Yes: the edit takes out `difference` alone on all 6 runs with `edit-aware`, against 1 of 6 runs with `hinge`."
    )


def test_the_shipped_report_sets_the_pseudo_labels_against_the_true_op():
    directory = build_report("edit-aware", experiments={"edit-aware": {"seeds": [1, 2]}})
    table = pd.read_csv(directory / "tables/pseudo-labels.csv").set_index(["condition", "seed"])
    assert list(table.index) == [("edit-aware", 1), ("edit-aware", 2)]
    last_record = pd.read_csv(directory / "runs/edit-aware/2/trajectory.csv").iloc[-1]
    assert table["pseudo_positive_fraction"].iloc[1] == pytest.approx(last_record["pseudo_positive_fraction"])
    page = (directory / "report.html").read_text()
    assert 'id="figure-reliability"' in page and "had unsound" in page  # a model this brief has no anchor yet
