"""Coarse-to-fine training, and the parallel execution of one run."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import create_smoke_run, create_trainer
from test_training import assert_same_bits, create_loop, run_to_completion

import sca
from sca.tasks.colour.data.colours import get_colour_grid
from sca.tasks.colour.data.contexts import get_vocabulary_size
from sca.tasks.colour.model.checkpoint import Checkpoint
from sca.tasks.colour.model.reference import Sublayers, normalise_vectors
from sca.tasks.colour.model.weights import create_initial_weights
from sca.tasks.colour.training.coarse import refine_weights
from sca.tasks.colour.training.loop import Loop
from sca.tasks.colour.training.optimisers import project_onto_channels
from sca.tasks.colour.training.schedules import RATE_COLUMN, compute_schedule
from sca.tasks.cores import CORE_COUNT_PROVIDER

COARSE = {
    "coarse": {"levels": 2, "share": 0.45, "noise": 0.5, "rate": 1},
    "smoothing": 10,
    "snapshots": [0.2, 0.45, 0.7],
}


def create_coarse_run(seed=1, training=None, **settings):
    return create_smoke_run(seed, training=COARSE | (training or {}), **settings)


@given(st.integers(2, 4), st.integers(5, 8))
def test_a_fine_colours_row_is_the_trilinear_mix_of_the_coarse_ones(coarse_levels, fine_levels):
    coarse = create_initial_weights(create_smoke_run().recipe.model, coarse_levels, 0).roll(
        7, 0
    )  # so that the two tables differ
    fine = refine_weights(coarse, coarse_levels, fine_levels)
    coarse_size, fine_size = get_vocabulary_size(coarse_levels), get_vocabulary_size(fine_levels)
    for table in range(2):
        coarse_table, fine_table = coarse[table * coarse_size :], fine[table * fine_size :]
        cube = coarse_table[: coarse_levels**3].T.reshape(1, -1, coarse_levels, coarse_levels, coarse_levels)
        interpolated = torch.nn.functional.interpolate(cube, (fine_levels,) * 3, mode="trilinear", align_corners=True)
        torch.testing.assert_close(
            fine_table[: fine_levels**3], normalise_vectors(interpolated[0].flatten(1).T), atol=1e-5, rtol=0
        )
        assert torch.equal(fine_table[fine_levels**3 :][:4], coarse_table[coarse_levels**3 :][:4])
    assert torch.equal(fine[2 * fine_size :], coarse[2 * coarse_size :])


def test_smoothing_is_the_least_squares_fit_by_channel():
    gradient = torch.randn(64, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    levels = np.hstack([np.eye(4)[channel] for channel in get_colour_grid(4).T])
    expected = levels @ np.linalg.lstsq(levels, gradient.numpy())[0]
    np.testing.assert_allclose(project_onto_channels(gradient.view(4, 4, 4, 5)).reshape(64, 5), expected, atol=1e-12)


def test_the_coarse_part_is_a_run_on_fewer_levels_under_the_same_schedules():
    (two_stage,) = run_to_completion(create_loop([create_coarse_run()]))
    run = create_smoke_run(task={"levels": 2, "op_noise": 0.15}, training={"snapshots": [0.45], "smoothing": 10})
    (coarse_only,) = run_to_completion(create_loop([run]))
    assert two_stage.records[:3] == coarse_only.records[:3]
    assert [record["levels"] for record in two_stage.records] == [2] * 3 + [3] * 5
    assert two_stage.records[3]["labelled"] > two_stage.records[2]["labelled"]
    np.testing.assert_array_equal(
        two_stage.snapshots[18]["weights"], refine_weights(torch.tensor(coarse_only.snapshots[18]["weights"]), 2, 3)
    )
    assert sca.Model(two_stage.get_checkpoint(8, {})).score()["eem"].notna().all()


@pytest.mark.parametrize("optimiser", ["muon", "adam"])
def test_a_run_ends_on_the_same_bits_wherever_it_is_stopped_and_in_any_stack(tmp_path, optimiser):
    training = {"optimiser": optimiser}
    runs = [create_coarse_run(2, training, task={"ops": "all"}, anchor=None), create_coarse_run(1, training)]
    (uninterrupted,) = run_to_completion(create_loop(runs[1:]))
    stacked = create_loop(runs)
    for step in (step for step in stacked if step in (15, 18, 20)):  # before the change of levels, at it, and after
        stacked.get_resume_state(1, {}).save(tmp_path / "state")
        resumed = create_loop(runs[1:], step)
        resumed.resume(0, Checkpoint.load(tmp_path / "state"))
        (history,) = run_to_completion(resumed)
        assert_same_bits(history, uninterrupted)
        assert [r["labelled"] for r in history.records] == [r["labelled"] for r in uninterrupted.records]
    assert_same_bits(stacked.histories[1], uninterrupted)


def test_the_reference_and_the_kernels_train_to_the_same_loss():
    run = create_coarse_run(training={"steps": 10})
    (expected,) = run_to_completion(Loop([run], create_trainer, Sublayers(run.recipe.model)))
    (actual,) = run_to_completion(create_loop([run]))
    expected_losses = [record["validation_loss"] for record in expected.records]
    assert [record["validation_loss"] for record in actual.records] == pytest.approx(expected_losses, rel=1e-3)


def test_the_coarse_part_has_its_own_rate():
    same, half = (create_coarse_run(training={"coarse": COARSE["coarse"] | {"rate": rate}}).recipe for rate in (1, 0.5))
    ratio = compute_schedule(half)[:, RATE_COLUMN] / compute_schedule(same)[:, RATE_COLUMN]
    assert list(ratio) == [0.5] * 18 + [1] * 22


def test_a_task_that_is_coarse_already_has_no_coarse_part():
    assert sca.recipe("fast").training.coarse_steps > 0
    assert sca.recipe("fast", task={"levels": 3}).training.coarse is None


def test_the_number_of_cores_changes_no_bit():
    run = create_coarse_run(training={"windows": 20, "steps": 12})
    histories = []
    rng = np.random.default_rng(0)
    for get_core_count in (lambda: 1, lambda: 2, lambda: int(rng.integers(1, 6))):
        token = CORE_COUNT_PROVIDER.set(get_core_count)
        histories += run_to_completion(create_loop([run]))
        CORE_COUNT_PROVIDER.reset(token)
    for history in histories[1:]:
        assert_same_bits(history, histories[0])
        assert history.records == histories[0].records
