"""LEACE and the difference of means, against their defining properties and against the authors' library."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import ROOT, create_smoke_run

import sca
from sca.method.erasure import fit_leace, fit_mean_difference
from sca.method.moments import RunningMoments
from sca.tasks.colour.data.datasets import make_holdout
from sca.tasks.colour.measurements.fitting import convert_to_edits, create_fitted_edit, create_projection, fit_erasers
from sca.tasks.colour.measurements.sets import draw_disjoint_set
from sca.tasks.colour.model.inference import run_inference
from sca.tasks.colour.settings.applied_edit import AppliedEdit

CONTROL_PATH = ROOT / "tests/trained/control.safetensors"
EXAMPLE_ANSWER_POSITIONS = [4, 10, 16]


def fit_eraser(fit, states, is_concept):
    moments = RunningMoments(states.shape[1])
    for indices in torch.arange(len(states)).split(64):
        moments.update(states[indices], is_concept[indices])
    return fit(moments)


def erase_states(eraser, states):
    return states - ((states - eraser.centre) @ eraser.reads)[..., None] * eraser.writes


def make_states(seed, count, width):
    generator = torch.Generator().manual_seed(seed)
    is_concept = torch.arange(count) % 3 == 0
    latent = torch.randn(count, width, generator=generator) + is_concept[:, None]
    return (latent @ torch.randn(width, width, generator=generator) + 3).double(), is_concept


@pytest.mark.parametrize("fit", [fit_leace, fit_mean_difference])
@given(seed=st.integers(0, 1000), count=st.integers(2, 300), width=st.integers(2, 16))
def test_erasure_moves_the_concepts_mean_to_that_of_the_other_class(fit, seed, count, width):
    states, is_concept = make_states(seed, count, width)
    erased = erase_states(fit_eraser(fit, states, is_concept), states)
    expected = states[~is_concept].mean(0)
    torch.testing.assert_close(erased[is_concept].mean(0), expected)
    torch.testing.assert_close(erased[~is_concept].mean(0), expected)


def test_leace_has_nearly_the_minimum_squared_error_of_any_eraser():
    """Without shrinkage, the optimum reads the states along the regression of the label on them."""
    states, is_concept = make_states(0, 20_000, 4)
    leace = fit_eraser(fit_leace, states, is_concept)
    coefficients = torch.linalg.lstsq(states - states.mean(0), is_concept.double()[:, None]).solution[:, 0]
    optimal = leace._replace(reads=coefficients / (coefficients @ leace.writes))
    orthogonal = fit_eraser(fit_mean_difference, states, is_concept)

    def compute_error(eraser):
        return (erase_states(eraser, states) - states).square().mean()

    assert compute_error(optimal) <= compute_error(leace) < 1.02 * compute_error(optimal)
    assert 1.02 * compute_error(optimal) < compute_error(orthogonal) / 2


@pytest.mark.parametrize("count", [200, 12, 5])
def test_leace_at_the_papers_centre_gives_the_values_of_the_authors_library(count):
    """The file is from concept-erasure 0.2.4: `LeaceEraser.fit(x, z, constrain_cov_trace=False, svd_tol=1e-6)(x)`."""
    saved = load_file(ROOT / "tests/leace-reference.safetensors")
    states, is_concept, expected = (saved[f"{count}/{name}"] for name in ("states", "is_concept", "erased"))
    eraser = fit_eraser(fit_leace, states, is_concept)._replace(centre=states.mean(0))
    torch.testing.assert_close(erase_states(eraser, states), expected)


@pytest.mark.parametrize("fit", [fit_leace, fit_mean_difference])
def test_identical_states_give_no_edit(fit):
    states = torch.tensor([0.1, 0.7, 0.3]).double().expand(700, -1)
    eraser = fit_eraser(fit, states, torch.arange(700) < 100)
    assert convert_to_edits({0: eraser}, ["operands"], 1) == []


@pytest.mark.parametrize("fit", [fit_leace, fit_mean_difference])
def test_each_slice_is_fitted_after_the_erasures_before_it(fit):
    """The class means are then equal at every slice of the edited pass, and not only at the first."""
    model = sca.load(CONTROL_PATH)
    roles = ["example-answers"]
    contexts = make_holdout(model.task.grammar, 3, 40)
    concept_index = model.task.ops.index("difference")
    is_concept = torch.from_numpy(contexts.op == concept_index)
    erasers = fit_erasers(model, contexts, [concept_index], fit, [1, 2, 3], roles)
    for slice_index, eraser in erasers.items():
        earlier_erasures = create_projection({index: erasers[index] for index in range(1, slice_index)}, roles, 1)
        states = run_inference(model, contexts.contexts, earlier_erasures, 64).states
        erased = erase_states(eraser, torch.from_numpy(states[:, slice_index, EXAMPLE_ANSWER_POSITIONS]))
        torch.testing.assert_close(erased[is_concept].mean((0, 1)), erased[~is_concept].mean((0, 1)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("kind", "op_indices"), [("add", [3]), ("swap", [3, 1])])
def test_a_fitted_edit_acts_along_the_difference_of_means(kind, op_indices):
    model = sca.load(CONTROL_PATH)
    contexts = make_holdout(model.task.grammar, 3, 40)
    edit = AppliedEdit(kind=kind, axes=(0, 1), directions=(), slices=(2,), roles=[4], dose=1)

    def compute_states(intervention):
        return torch.from_numpy(run_inference(model, contexts.contexts, intervention, 64).states[:, 2, 4])

    unedited = compute_states(None)
    concept_mean = unedited[contexts.op == 3].mean(0)
    other_mean = unedited[contexts.op == 1 if kind == "swap" else contexts.op != 3].mean(0)
    direction = sca.method.unit(concept_mean - other_mean)
    expected = unedited + direction
    if kind == "swap":  # the reflection that exchanges the two means
        expected = unedited - 2 * ((unedited - (concept_mean + other_mean) / 2) @ direction)[:, None] * direction
    actual = compute_states(create_fitted_edit(model, contexts, op_indices, edit)(1))
    torch.testing.assert_close(actual, sca.method.unit(expected), atol=1e-4, rtol=0)


def test_fitting_tuning_and_holdout_contexts_are_disjoint_even_on_a_tiny_grid():
    task = create_smoke_run(task={"levels": 2}).recipe.task
    holdout = make_holdout(task.grammar, 1, 200)
    fitting_set = draw_disjoint_set(task, "fit", 200, holdout)
    tuning_set = draw_disjoint_set(task, "tune", 200, holdout, fitting_set)
    distinct = [{context.tobytes() for context in split.contexts} for split in (holdout, fitting_set, tuning_set)]
    assert len(set.union(*distinct)) == sum(map(len, distinct))
    assert 0 < len(tuning_set.op) < 1400
