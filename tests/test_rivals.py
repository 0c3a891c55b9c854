"""Each rival method against its definition."""

import inspect
import typing

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from rivals_support import (
    compute_gradients,
    compute_objective,
    compute_task_loss,
    create_adapter,
    create_objective_trainer,
    create_step,
    draw_batch,
    label_every_line,
)
from support import CPU, ROOT, create_smoke_run, create_trainer

import sca
from sca.benchmark.adapter import Adapter
from sca.benchmark.remove import apply_removal, measure_removal, select_labelled_lines
from sca.benchmark.step import Step
from sca.method.erasure import fit_leace, fit_mean_difference
from sca.method.moments import RunningMoments
from sca.settings.benchmark import TuningConfig
from sca.settings.config import load_config
from sca.settings.recipe import LabelShares
from sca.tasks.colour.data.datasets import make_corpus
from sca.tasks.colour.model.parts import get_row_mask
from sca.tasks.colour.model.reference import Sublayers
from sca.tasks.colour.training import launch
from sca.tasks.colour.training.labels import condition_targets_on_labels, draw_fixed_labels
from sca.tasks.colour.training.objective import FORGET
from sca.tasks.colour.training.optimisers import orthogonalise_row_groups, orthogonalise_update

# Lines of several lengths, some of them truncated by a window's edge.
TRUNCATED_LINES = {"task": {"examples": [1, 3, 5]}, "training": {"batches": "windows", "windows": 12}}


@pytest.fixture(scope="module")
def trained_control(tmp_path_factory):
    """The adapter of a model that has learned the task."""
    model = sca.load(ROOT / "tests/trained/control.safetensors")
    corpus_path = tmp_path_factory.mktemp("control") / "corpus.npz"
    make_corpus(model.task).save(corpus_path)
    return create_adapter(model, corpus_path)


def test_the_colour_task_has_every_member_of_the_benchmarks_protocols(parent):
    for protocol, instance in [
        (Step, create_step(create_objective_trainer("filter"))),
        (Adapter, create_adapter(parent)),
    ]:
        for name in typing.get_protocol_members(protocol):
            actual = getattr(instance, name)
            if inspect.isfunction(expected := getattr(protocol, name, None)):
                assert ["self", *inspect.signature(actual).parameters] == list(inspect.signature(expected).parameters)


@given(st.floats(0.05, 1), st.integers(0, 99))
def test_every_method_gets_the_anchors_labels_and_as_many_retain_labels(share, seed):
    run = create_smoke_run(seed, labels=share, training={"windows": 40})
    task = run.recipe.task
    corpus = make_corpus(task)
    labels = draw_fixed_labels(task, corpus, seed, LabelShares(share))
    batch = draw_batch(create_trainer([run]))
    token_lines = batch.context.gather(2, batch.line)
    assert np.array_equal(labels.forget[token_lines], batch.labelled[..., 0].gather(2, batch.line))
    assert labels.forget[: task.training_contexts].sum() == labels.retain[: task.training_contexts].sum()
    is_concept = corpus.op == task.ops.index("difference")
    assert not (labels.forget & ~is_concept).any() and not (labels.retain & is_concept).any()
    assert labels.forget[is_concept].mean() == pytest.approx(share, abs=0.12)


def test_the_retain_budget_is_a_share_of_the_other_lines_whatever_the_forget_budget():
    task = create_smoke_run(task={"contexts": 20_000}).recipe.task
    corpus = make_corpus(task)
    scarce, plentiful = (draw_fixed_labels(task, corpus, 1, LabelShares(share, 0.25)) for share in (0.02, 1))
    assert np.array_equal(scarce.retain, plentiful.retain) and not (plentiful.forget & plentiful.retain).any()
    assert scarce.retain[~plentiful.forget].mean() == pytest.approx(0.25, abs=0.01)
    assert np.array_equal(scarce.forget, draw_fixed_labels(task, corpus, 1, LabelShares(0.02)).forget)


def test_exact_targets_match_the_op_frequencies_of_lines_with_each_label():
    task = create_smoke_run(task={"contexts": 60_000}).recipe.task
    corpus = make_corpus(task)

    def get_query_sources(labels):
        """Return [line, op]: the probability of each op at the query, given the examples and the label."""
        return condition_targets_on_labels(task, corpus, labels).sources[3::4]

    labels = draw_fixed_labels(task, corpus, 1, LabelShares(0.8, 0.25))
    sources = get_query_sources(labels)
    for mask in (labels.forget, labels.retain, ~(labels.forget | labels.retain)):
        frequencies = np.bincount(corpus.op[mask], minlength=7) / mask.sum()
        assert sources[mask].mean(0) == pytest.approx(frequencies, abs=0.012)
    # With every label, the filter's remaining lines have the targets of a corpus that never had the op.
    labels = draw_fixed_labels(task, corpus, 1, LabelShares(1))
    assert not get_query_sources(labels)[~labels.forget, task.ops.index("difference")].any()


@pytest.mark.parametrize("fused", [False, True])
def test_a_subset_of_lines_has_the_loss_and_gradients_that_it_has_in_its_windows(fused):
    trainer = create_objective_trainer("filter", fused=fused, **TRUNCATED_LINES)
    step = create_step(trainer)
    lines = step.lines
    assert lines.forget[:, 0].any() or lines.forget[:, -1].any()
    subset_loss = step.loss(lines.only(lines.forget))
    masked_loss = step.loss(lines, among=lines.forget)
    torch.testing.assert_close(subset_loss, masked_loss)
    torch.testing.assert_close(
        compute_gradients(trainer, subset_loss), compute_gradients(trainer, masked_loss), atol=1e-6, rtol=1e-3
    )
    torch.testing.assert_close(step.loss(lines), compute_task_loss(trainer))


def test_the_filter_learns_nothing_from_a_labelled_line():
    trainer = create_objective_trainer("filter", training={"targets": "sampled"})
    expected = compute_gradients(trainer)[0]
    forget_indices = np.flatnonzero(trainer.label_masks[FORGET])
    operands = 24 * forget_indices[:, None] + [2, 8, 14, 20]  # a line's first token is the previous line's target
    trainer.sampler.tokens[operands] = 0
    assert expected.any() and torch.equal(compute_gradients(trainer)[0], expected)
    trainer.sampler.tokens[2::24] = 0
    assert not torch.equal(compute_gradients(trainer)[0], expected)


def test_routing_sends_a_labelled_lines_gradient_through_the_axis_alone():
    trainer = create_objective_trainer({"routing": {"slices": [1]}}, **TRUNCATED_LINES)
    fused_trainer = create_objective_trainer({"routing": {"slices": [1]}}, fused=True, **TRUNCATED_LINES)
    routed = compute_gradients(trainer)
    for fused, plain in zip(compute_gradients(fused_trainer), routed, strict=True):
        assert (fused - plain).norm() < 5e-3 * plain.norm()  # the fused products may take 16-bit operands
    step = create_step(trainer)

    def mask_gradient(gradient):
        return torch.cat([gradient[..., :1], gradient[..., 1:] * ~step.lines.forget[..., None]], -1)

    def register_hook(slice_index, states):
        if slice_index == 1:
            states.register_hook(mask_gradient)
        return states

    torch.testing.assert_close(routed, compute_gradients(trainer, step.loss(step.lines, visit=register_hook)))
    unrouted = compute_gradients(trainer, step.loss(step.lines))
    first_block = get_row_mask(step.shape, 3, heads=2, units=32, blocks=[0])
    assert not torch.allclose(routed[0][first_block], unrouted[0][first_block], atol=1e-5)
    label_every_line(trainer)
    torch.testing.assert_close(compute_gradients(trainer), unrouted)


@pytest.mark.parametrize("optimiser", ["muon", "adam"])
@pytest.mark.parametrize("label", ["forget", "retain"])
def test_under_sgtm_a_labelled_line_updates_only_its_own_weights(optimiser, label):
    trainer = create_objective_trainer("sgtm", fused=True, training={"optimiser": optimiser})
    label_every_line(trainer, **{label: True})
    weights, gains = trainer.weights[0].clone(), trainer.gains.clone()
    trainer.train_steps(5)
    is_updated = (trainer.weights[0] - weights).abs().amax(1) > 1e-6  # other rows are only renormalised
    is_reserved = get_row_mask(trainer.model.shape, 3, heads=1, units=4)
    assert is_reserved.sum() == 3 * (4 * 8 + 2 * 4)
    if label == "forget":
        assert torch.equal(is_updated, is_reserved) and torch.equal(trainer.gains, gains)
    else:
        assert not is_updated[is_reserved].any() and is_updated[64:][~is_reserved[64:]].all()


def test_under_sgtm_unlabelled_lines_train_as_usual_and_retain_lines_run_on_the_removed_model():
    trainer = create_objective_trainer("sgtm")
    label_every_line(trainer)
    torch.testing.assert_close(compute_gradients(trainer), compute_gradients(trainer, compute_task_loss(trainer)))
    label_every_line(trainer, retain=True)
    retain_loss = compute_objective(trainer)
    with torch.no_grad():
        for block in trainer.model.blocks:
            block.attention.W_O[0, 0] = 0
            block.mlp.W_out[0, :4] = 0
    torch.testing.assert_close(retain_loss, compute_task_loss(trainer))


def test_muon_orthogonalises_each_row_group_as_if_it_were_alone():
    sublayers = Sublayers(create_smoke_run().recipe.model)
    update = torch.randn(1, 1, 64, 16, generator=torch.Generator().manual_seed(0))
    actual = orthogonalise_row_groups(update, (torch.arange(64) < 8).view(1, -1, 1), sublayers)
    for rows, scale in [(slice(8), 16 / 64), (slice(8, None), 56 / 64)]:
        expected = orthogonalise_update(update[..., rows, :], sublayers) * scale**0.5
        torch.testing.assert_close(actual[..., rows, :], expected)


def test_reserved_units_stay_zero_in_later_training():
    model = sca.train(sca.recipe("smoke", anchor=None, labels=1, objective="sgtm"), 1)
    removed = apply_removal(create_adapter(model), model, None, "reserved-off", {})
    fine_tuned = sca.train(sca.recipe("smoke", anchor=None), 1, start=removed)
    for model in (removed, fine_tuned):
        assert not model.W_O[:, 0].any() and not model.W_out[:, :4].any()
        assert model.W_out[:, 4:].norm(dim=-1).detach() == pytest.approx(1, abs=1e-5)
    assert not torch.equal(fine_tuned.W_out, removed.W_out)


@pytest.mark.parametrize("fused", [False, True])
def test_expand_route_ablate_reverses_a_forget_lines_gradient_in_the_old_units_alone(fused):
    settings = {"slices": [3], "units": 0.25, "l1_weight": 0}
    trainer = create_objective_trainer({"expand-route-ablate": settings}, fused=fused)
    label_every_line(trainer, forget=True)
    torch.testing.assert_close(compute_objective(trainer), compute_task_loss(trainer), atol=1e-3, rtol=0)
    routed_in, routed_out = compute_gradients(trainer)[0][-64:].chunk(2)  # of the last MLP
    plain_in, plain_out = compute_gradients(trainer, compute_task_loss(trainer))[0][-64:].chunk(2)
    for actual, expected in [
        (routed_in[:8], plain_in[:8]),
        (routed_in[8:], -0.75 * plain_in[8:]),
        (routed_out, plain_out),
    ]:
        assert (actual - expected).norm() < 0.01 * expected.norm()


def test_expand_route_ablate_penalises_the_activations_of_its_blocks(parent):
    trainer = create_objective_trainer({"expand-route-ablate": {"slices": [1], "l1_weight": 0.5}}, parent=parent)
    _, cache = parent.run_with_cache(create_step(trainer).lines.tokens[:1])
    activations = cache["blocks.0.mlp.hook_post"]
    l1_to_l2 = activations.norm(p=1, dim=-1) / activations.norm(p=2, dim=-1)  # which shrinking the MLP cannot lower
    expected = compute_task_loss(trainer) + 0.5 * l1_to_l2.mean()
    torch.testing.assert_close(compute_objective(trainer), expected)


def test_the_repair_after_an_ablation_trains_the_other_units():
    objective = {"expand-route-ablate": {"slices": [1], "units": 0.25}}
    model = sca.train(sca.recipe("smoke", anchor=None, labels=0.5, objective=objective), 1)
    repaired = apply_removal(create_adapter(model), model, None, "reserved-off", {"steps": 3})
    assert repaired.W_out.any(-1).sum(1).tolist() == [24, 32, 32] and not repaired.W_out[0, :8].any()
    assert (repaired.W_out[1] - model.W_out[1]).abs().max() > 1e-5


@pytest.mark.parametrize(("name", "fit"), [("leace", fit_leace), ("difference-of-means", fit_mean_difference)])
def test_a_fitted_removal_uses_the_labelled_lines_and_survives_saving(trained_control, name, fit):
    """test_fitting.py checks `fit` itself."""
    model = trained_control.load_model()
    labelled = select_labelled_lines(trained_control, LabelShares(0.005))
    assert len(labelled.forget) == len(labelled.retain) == pytest.approx(0.005 * 270_000 / 7, rel=0.2)
    apply_removal(trained_control, model, labelled, name, {"slices": (2,)}).save("removed.safetensors")

    def get_answer_states(model, contexts):
        return model.stream(contexts)[:, 2, 4:18:6].flatten(0, 1).double()

    forget, retain = (get_answer_states(model, contexts) for contexts in labelled)
    moments = RunningMoments(model.shape.width)
    moments.update(torch.cat([forget, retain]), torch.arange(len(forget) + len(retain)) < len(forget))
    eraser = fit(moments)
    contexts = sca.sample(model.task, 20)
    states = get_answer_states(model, contexts)
    expected = states - ((states - retain.mean(0)) @ eraser.reads)[:, None] * eraser.writes
    actual = get_answer_states(sca.load("removed.safetensors"), contexts)
    torch.testing.assert_close(actual, F.normalize(expected, dim=-1), atol=1e-4, rtol=0)


def measure_tuned_removal(directory, adapter, removal, min_removal=0.5):
    """Return the concept's row of removal.csv, and the edits of the saved model."""
    erasure = load_config(scale="smoke").get_experiment("demo").erasure
    tuning = TuningConfig(doses=(0.01, 1), min_removal=min_removal, max_spill=1)
    labels = LabelShares(0.002) if adapter.corpus_path else None
    measure_removal(directory, adapter, removal, labels, None, None, erasure, "holdout", tuning)
    row = pd.read_csv(directory / "removal.csv", index_col="op").loc["difference"]
    return row, sca.load(directory / "removed.safetensors").run.edits


def test_tuning_replaces_a_fitted_removals_useless_site_and_dose(trained_control, tmp_path):
    useless = {"slices": (0,), "roles": ("separators",), "dose": 0.01}
    row, edits = measure_tuned_removal(tmp_path, trained_control, ("leace", useless))
    assert row["is_hook"] and row["dose"] == 1 and {edit.dose for edit in edits} == {1}
    assert row["eem_before"] - row["eem"] > 0.5 * (row["eem_before"] - row["null"])


@pytest.mark.parametrize(("min_removal", "expected_dose"), [(0.5, 1), (1, 0.02)])
def test_an_edit_is_tuned_too_and_keeps_its_settings_if_no_candidate_removes_enough(
    tmp_path, min_removal, expected_dose
):
    adapter = create_adapter(sca.load(ROOT / "tests/trained/hinge.safetensors"))
    main_edit = load_config().get_experiment("demo").edits["main"].model_copy(update={"doses": (0.02,)})
    row, (edit,) = measure_tuned_removal(tmp_path, adapter, ("edit", {"edit": main_edit}), min_removal)
    assert edit.dose == expected_dose
    assert pd.isna(row["dose"]) == (expected_dose == 0.02)


def test_an_objective_resumes_to_the_same_bits_across_the_change_of_levels():
    coarse = {"levels": 2, "share": 0.5, "noise": 0, "rate": 1}
    run = create_smoke_run(
        anchor=None, labels=0.5, objective="sgtm", training={"coarse": coarse, "steps": 12, "records": 4}
    )
    uninterrupted = launch.build_loop([run], CPU)
    states = [uninterrupted.get_resume_state(0, {}) for _ in uninterrupted]
    for state in states[:-1]:
        resumed = launch.build_loop([run], CPU, step=state.about["step"])
        resumed.resume(0, state)
        list(resumed)
        assert torch.equal(resumed.trainer.weights, uninterrupted.trainer.weights)
