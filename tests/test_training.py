"""Schedules, loss terms, batches and optimisers against closed forms, and the reproducibility of the loop."""

import math

import numpy as np
import pytest
import torch
from scipy.special import logsumexp
from support import CPU, create_smoke_run, create_trainer

import sca
from sca.tasks.colour.data.datasets import make_corpus
from sca.tasks.colour.model.backends.cpu import CpuSublayers
from sca.tasks.colour.model.checkpoint import Checkpoint
from sca.tasks.colour.model.reference import Sublayers
from sca.tasks.colour.model.weights import get_gain_units
from sca.tasks.colour.training import schedules
from sca.tasks.colour.training.launch import build_loop
from sca.tasks.colour.training.optimisers import orthogonalise_update

POOLED_ANCHOR = {
    "pull": {"slices": "middle", "position_tau": {0: 1, 0.1: 0.1}, "slice_tau": 0.1},
    "repel": {"weight": {0: 0.25, 0.9: [0.2, 0.03], 1: [0.02, 0.003]}},
}


def compute_soft_minimum(x, tau):
    return np.mean(x) if math.isinf(tau) else -tau * (logsumexp(-np.array(x) / tau) - math.log(len(x)))


def create_loop(runs, step=0):
    return build_loop(runs, CPU, step=step)


def run_to_completion(loop):
    list(loop)
    return loop.histories


def assert_same_bits(a, b):
    np.testing.assert_equal(a.snapshots, b.snapshots)


def test_the_published_schedules():
    table = schedules.compute_schedule(sca.recipe("paper"))
    rate, pull = table[:, schedules.RATE_COLUMN], table[:, schedules.PULL_COLUMN]
    assert rate[[0, 660, 1320, 27060, -1]] == pytest.approx(0.00316 * np.array([0.01, 0.505, 1, 0.505, 0.01]), rel=1e-4)
    assert pull[[0, 1320, 2640, 5280, 47520]] == pytest.approx([0, 0.1 * 0.103515625, 0.05, 0.1, 0.1])
    assert table[[0, 47520], schedules.REPEL_COLUMNS].sum(1) == pytest.approx([0.25, 0.03])
    doubled = schedules.compute_schedule(sca.recipe("paper", training={"length": 2}))
    assert doubled[:, schedules.RATE_COLUMN].argmax() == 1320


def test_the_rate_holds_at_its_peak_before_the_cosine():
    recipe = sca.recipe("paper", training={"steps": 1000, "warmup": 0.2, "hold": 0.5})
    rate = schedules.compute_schedule(recipe)[:, schedules.RATE_COLUMN]
    assert rate[[200, 600, 800]] / 0.00316 == pytest.approx([1, 1, 0.505])


def test_pairs_temperatures_and_matched_weights():
    table = schedules.compute_schedule(sca.recipe("paper", anchor=POOLED_ANCHOR))
    assert 5 * table[47520, schedules.REPEL_COLUMNS] == pytest.approx(np.linspace(0.2, 0.03, 5))
    assert table[2640, schedules.POSITION_TAU_COLUMN] == pytest.approx(0.1**0.5)
    middle = {"matched": True, "pull": {"slices": "middle"}, "repel": {"slices": "middle"}}
    table = schedules.compute_schedule(sca.recipe("paper", anchor=middle))
    assert table[9000, schedules.PULL_COLUMN] == pytest.approx(0.06)
    assert table[0, schedules.REPEL_COLUMNS] == pytest.approx([0, 0.05, 0.05, 0.05, 0])


def test_heat_multiplies_both_temperatures():
    pull = POOLED_ANCHOR["pull"] | {"heat": {0.25: 100, 0.75: 1}}
    table = schedules.compute_schedule(sca.recipe("paper", anchor={"pull": pull}))[[0, 13200, 26400, 39600]]
    assert table[:, schedules.POSITION_TAU_COLUMN] == pytest.approx([100, 10, 1, 0.1])
    assert table[:, schedules.SLICE_TAU_COLUMN] == pytest.approx([10, 10, 1, 0.1])


@pytest.mark.parametrize(
    ("anchor", "slices", "slice_tau"), [({"pull": {"cap": 0.8}}, range(4), math.inf), (POOLED_ANCHOR, [1, 2], 0.1)]
)
@pytest.mark.parametrize("concepts", [["difference"], ["mix", "difference"]])
def test_anchor_terms_match_a_loop_over_lines(anchor, slices, slice_tau, concepts):
    settings = {"task": {"examples": [1, 3], "concept": concepts}, "training": {"windows": 32, "batches": "windows"}}
    stack = create_trainer([create_smoke_run(anchor=anchor | {"label_rate": 0.8}, **settings)])
    stack.step += 20
    batches, schedule_rows = stack.draw_batches(1)
    batch = batches.select_step(0)
    task = stack.runs[0].recipe.task
    alpha = torch.rand(1, 32, 4, len(concepts), 96, generator=torch.Generator().manual_seed(0)) * 2 - 1
    cap = anchor["pull"].get("cap")
    corpus = make_corpus(task)
    expected = 0
    miss = (0.05 / cap * np.logaddexp(0, (cap - alpha[0].numpy()) / 0.05)) if cap else 1 - alpha[0].numpy()
    for axis, concept in enumerate(concepts):
        pulls = []
        for window, line in batch.labelled[0, ..., axis].nonzero().tolist():
            in_line = (batch.line[0, window] == line).numpy()
            context = batch.context[0, window, line]
            assert task.ops[corpus.op[context]] == concept
            is_complete = in_line.sum() == 6 * corpus.examples[context] + 6
            slice_pulls = [compute_soft_minimum(miss[window, s, axis, in_line], 0.1) for s in slices]
            pulls.append(compute_soft_minimum(slice_pulls, slice_tau) if is_complete else 0)
        assert 0 in pulls and any(pulls)
        expected += 0.1 * np.mean(pulls)
    pull, repel = (stack.terms[name](alpha, batch, schedule_rows[0]) for name in ("pull", "repel"))
    assert pull.item() == pytest.approx(expected, rel=1e-4)
    assert repel.item() == pytest.approx(
        sum(schedule_rows[0, 0, schedules.REPEL_COLUMNS][s] * (alpha[0, :, s] ** 2).sum(1).mean() for s in range(4))
    )


@pytest.mark.parametrize("redraw", [True, False])
def test_only_the_anchored_op_is_labelled_at_the_label_rate(redraw):
    run = create_smoke_run(anchor={"redraw": redraw}, task={"contexts": 7000})
    batch = create_trainer([run]).sampler.draw_batches(torch.arange(3000))
    corpus = make_corpus(run.recipe.task)
    contexts = batch.context[..., :4].flatten().numpy()
    labelled = batch.labelled[..., :4, 0].flatten().numpy()
    is_concept = corpus.op[contexts] == run.recipe.task.ops.index("difference")
    assert contexts.max() < 6300  # validation contexts are never trained on
    assert not labelled[~is_concept].any()
    assert labelled[is_concept].mean() == pytest.approx(run.recipe.anchor.label_rate, abs=0.05)
    assert bool(set(contexts[labelled]) & set(contexts[~labelled])) == redraw


@pytest.mark.parametrize("task", [{}, {"examples": [1, 2, 5], "withhold": "difference", "cube_noise": 0.2}])
def test_exact_targets_are_the_distribution_of_sampled_ones(task):
    """If so, the probability of the sampled token has the mean Σp², at each kind of position."""

    def draw_batches(targets):
        training = {"targets": targets, "batches": "windows", "window": 80}
        run = create_smoke_run(task=task | {"contexts": 40_000}, training=training)
        return create_trainer([run]).sampler.draw_batches(torch.arange(600))

    exact, sampled = draw_batches("exact"), draw_batches("sampled")
    table = torch.cat([torch.eye(32).expand(600, 32, 32), exact.table[:, 0]], 1)
    p = table[torch.arange(600)[:, None], exact.target.flatten(1)]
    sampled_probability = p.gather(-1, sampled.target.flatten(1)[..., None])[..., 0]
    torch.testing.assert_close(p.sum(-1), torch.ones(600, 320))
    assert (sampled_probability > 0).all()
    at_equals = exact.tokens.flatten(1) == 28
    assert abs((sampled_probability - (p**2).sum(-1))[at_equals].mean()) < 0.006
    assert sampled_probability[~at_equals].unique().tolist() == pytest.approx([1 / 27, 1])


def test_adam_is_torchs_adam_on_the_sphere():
    run = create_smoke_run(training={"optimiser": "adam", "betas": [0.9, 0.95]})
    stack = create_trainer([run])
    units = get_gain_units(run.recipe.model)
    generator = torch.Generator().manual_seed(0)
    weights, scaled_gains = stack.weights.clone(), stack.gains / units
    reference = torch.optim.Adam([weights, scaled_gains], 0.01, (0.9, 0.95), 1e-8)
    for step in range(5):
        weights.grad = torch.randn(weights.shape, generator=generator)
        dgains = torch.randn(scaled_gains.shape, generator=generator)
        scaled_gains.grad = dgains * units
        reference.step()
        weights /= weights.norm(dim=-1, keepdim=True)
        stack.optimiser(weights.grad, dgains, torch.tensor([0.01]), torch.tensor(step))
    torch.testing.assert_close((stack.weights, stack.gains), (weights, scaled_gains * units))


@pytest.mark.parametrize("backend", [Sublayers, CpuSublayers])
@pytest.mark.parametrize("size", [(32, 16), (12, 48), (128, 64)])
def test_muon_applies_its_quintic_to_the_singular_values(backend, size):
    g = torch.randn(1, 2, *size, generator=torch.Generator().manual_seed(0))
    u, s, vh = torch.linalg.svd(g, full_matrices=False)
    s = s / s.norm(dim=-1, keepdim=True)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    torch.testing.assert_close(
        orthogonalise_update(g, backend(create_smoke_run().recipe.model)), u * s[..., None, :] @ vh, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("training", [{}, {"optimiser": "adam", "targets": "sampled", "batches": "windows"}])
def test_a_run_ends_on_the_same_bits_in_any_stack(training):
    runs = [
        create_smoke_run(1, training=training, anchor=None),
        create_smoke_run(
            2, training=training | {"rate": 0.02}, anchor=POOLED_ANCHOR, task={"ops": "all", "contexts": 3000}
        ),
        create_smoke_run(3, training=training, anchor={"pull": {"cap": 0.8}}, task={"examples": [1, 5]}),
    ]
    for run, stacked in zip(runs, run_to_completion(create_loop(runs)), strict=True):
        assert_same_bits(stacked, *run_to_completion(create_loop([run])))


def test_a_run_saved_in_one_stack_resumes_in_another(tmp_path):
    runs = [
        create_smoke_run(seed, training={"snapshots": [0.3]}, task={"contexts": n})
        for seed, n in ((1, 3000), (2, 2000))
    ]
    first = create_loop(runs)
    next(step for step in first if step > 16)
    first.get_resume_state(1, {}).save(tmp_path / "state")
    second = create_loop(runs[1:])
    second.resume(0, Checkpoint.load(tmp_path / "state"))
    (resumed,) = run_to_completion(second)
    (uninterrupted,) = run_to_completion(create_loop(runs[1:]))
    assert_same_bits(resumed, uninterrupted)
    assert list(resumed.snapshots) == [12, 40]
    assert [r["labelled"] for r in resumed.records] == [r["labelled"] for r in uninterrupted.records]
    assert [r["loss"] for r in resumed.records] == pytest.approx([r["loss"] for r in uninterrupted.records])


@pytest.mark.parametrize("rate", [1e4, 1e38])
def test_a_run_that_diverges_stops_without_affecting_its_stack(rate):
    divergent, stable = run_to_completion(
        create_loop([create_smoke_run(1, training={"rate": rate}), create_smoke_run(2)])
    )
    assert (divergent.diverged_step, len(divergent.records), stable.diverged_step) == (5, 1, None)
    assert divergent.get_checkpoint(40, {}).about == {"step": 5, "diverged": True}
    assert_same_bits(stable, *run_to_completion(create_loop([create_smoke_run(2)])))


def test_training_lowers_the_loss_and_the_pull_aligns_states():
    (anchored,) = run_to_completion(create_loop([create_smoke_run(training={"steps": 300})]))
    (control,) = run_to_completion(create_loop([create_smoke_run(training={"steps": 300}, anchor=None)]))
    assert control.records[-1]["validation_loss"] < 0.6 * math.log(32)
    assert anchored.records[-1]["labelled"] > 0 == control.records[-1]["labelled"]
    assert anchored.records[5]["pull"] < 0.7 * anchored.records[1]["pull"]


def test_a_run_that_diverges_between_two_records_is_marked_at_its_next_snapshot():
    loop = create_loop([create_smoke_run(training={"records": 1, "snapshots": [0.25, 0.5]})])
    next(step for step in loop if step == 10)
    loop.trainer.weights[0, -1] = torch.nan
    (history,) = run_to_completion(loop)
    assert [history.get_checkpoint(step, {}).about["diverged"] for step in (10, 20, 40)] == [False, True, True]
