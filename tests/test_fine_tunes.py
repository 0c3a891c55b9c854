"""Each fine-tuning method against its definition."""

import pytest
import torch
import torch.nn.functional as F
from rivals_support import compute_gradients, compute_objective, create_objective_trainer, create_step

import sca
from sca.benchmark.methods.rmu import create_control_vector
from sca.tasks.colour.model.parts import get_row_mask


def test_rmu_moves_forget_states_to_the_control_vector_with_the_middle_mlps_alone(parent):
    trainer = create_objective_trainer("rmu", parent=parent)
    forget, retain = create_step(trainer).labelled(16)
    assert forget.forget[forget.real].all() and retain.retain[retain.real].all() and forget.real.sum() == 16 * 24
    initial_states = []
    parent(forget.tokens, lambda slice_index, states: initial_states.append(states) or states)
    control_vector = create_control_vector(16)
    initial_cosine = (initial_states[2] @ control_vector).mean()
    torch.testing.assert_close(compute_objective(trainer), (2 - 2 * initial_cosine) / 2)  # the retain loss starts at 0
    weights = trainer.weights[0].clone()
    trainer.train_steps(20)
    is_updated = (trainer.weights[0] - weights).abs().amax(1) > 1e-5
    assert torch.equal(is_updated, get_row_mask(parent.shape, 3, units=32, blocks=[0, 1]))
    step = create_step(trainer)
    torch.testing.assert_close(step.states(forget, frozen=True)[2], initial_states[2].detach())
    assert (step.states(forget)[2] @ control_vector).mean() > initial_cosine
    with pytest.raises(sca.ScaError, match="give it a `from`"):
        create_objective_trainer("rmu").train_steps(1)


def test_gradient_difference_is_the_retain_loss_minus_the_forget_loss(parent):
    objective = {"gradient-difference": {"forget_weight": 0.25}}
    trainer = create_objective_trainer(objective, parent=parent, training={"targets": "sampled"})
    forget_loss, retain_loss = (
        F.cross_entropy(parent(lines.tokens).mT, lines.targets.index) for lines in create_step(trainer).labelled(16)
    )
    torch.testing.assert_close(compute_objective(trainer), retain_loss - forget_loss / 4)


def compute_answer_losses(model, lines):
    """Return the plain model's loss [line, answer] on the lines' own answers."""
    return F.cross_entropy(model(lines.tokens)[:, 3:24:6].mT, lines.tokens[:, 4:24:6], reduction="none")


def test_scarce_lines_take_their_own_answers_under_exact_targets(parent):
    step = create_step(create_objective_trainer("retain-only", parent=parent))
    for lines in step.labelled(16):
        torch.testing.assert_close(step.compute_token_losses(lines)[:, 3:24:6], compute_answer_losses(parent, lines))


def test_npo_follows_its_formula_and_approaches_gradient_difference(parent):
    def create_moved_trainer(name, **settings):
        """Return a trainer whose readout has moved away from the frozen model's."""
        trainer = create_objective_trainer({name: {"roles": "equals", **settings}}, parent=parent)
        trainer.gains[0, 0] *= 3
        return trainer

    trainer = create_moved_trainer("npo", beta=2, forget_weight=0.5)
    step = create_step(trainer)
    forget, retain = step.labelled(16)
    moved = sca.Model(parent.to_checkpoint().copy_with_changes(arrays=trainer.copy_arrays(0)))
    p, p_frozen = ((-compute_answer_losses(model, forget).sum(1)).exp() for model in (moved, parent))
    expected = torch.log1p((p / p_frozen) ** 2).mean() / 24  # 2/β = 1
    torch.testing.assert_close(compute_objective(trainer), step.loss(retain) + 0.5 * expected)
    limit = compute_gradients(create_moved_trainer("npo", beta=1e-4))
    torch.testing.assert_close(limit, compute_gradients(create_moved_trainer("gradient-difference")), atol=1e-4, rtol=0)


def test_rmu_moves_only_the_tokens_that_it_is_given(parent):
    trainer = create_objective_trainer({"rmu": {"roles": "example-answers"}}, parent=parent)
    step = create_step(trainer)
    cosine = (step.states(step.labelled(16)[0])[2, :, 4:18:6] @ create_control_vector(16)).mean()
    torch.testing.assert_close(compute_objective(trainer), 1 - cosine)
