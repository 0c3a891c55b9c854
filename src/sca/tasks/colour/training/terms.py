"""The terms that a stack adds to its task loss."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sca.settings.components import DECLARED, Component
from sca.settings.errors import ScaError, wrap_plugin_errors
from sca.tasks.colour.settings.recipe import Recipe
from sca.tasks.colour.settings.task_config import TaskConfig
from sca.tasks.colour.training.anchor import PullTerm, RepulsionTerm
from sca.tasks.colour.training.batches import Batch
from sca.tasks.colour.training.schedules import PROGRESS_COLUMN

# (α [run, B, slice, axis, T], one step's batch, its schedule [run, column]) -> the weighted term [run]
StackedTerm = Callable[[Tensor, Batch, Tensor], Tensor]
DETACHED_MESSAGE = (
    "returned a tensor that is detached from the model, so it would not affect training. "
    "Compute it without detach(), item(), numpy(), no_grad() or a comparison as the last step."
)


class TermBatch(NamedTuple):
    """One run's batch, as a plugin's term receives it."""

    tokens: Tensor  # [window, token]
    position: Tensor  # [window, token]: in its line
    op: Tensor  # [window, token]: the true op of its line, as an index into `task.ops`
    labelled: Tensor  # [window, token, concept]: whether its line has that concept's label
    progress: float  # the fraction of the run's steps completed
    task: TaskConfig  # in a coarse part, the coarse one


def validate_loss(value: object, description: str, device: torch.device) -> Tensor:
    """Return `value`, the loss returned by the plugin that `description` names, as a float32 scalar, or raise."""
    if isinstance(value, int | float) and value == 0:
        return torch.zeros((), device=device)
    if not isinstance(value, Tensor) or value.numel() != 1:
        actual = f"one of shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise ScaError(f"{description} must return a tensor of one number, or 0; got {actual}.")
    # A constant 0 is how a plugin skips a step.
    if torch.is_grad_enabled() and value.grad_fn is None and value != 0:
        raise ScaError(f"{description} {DETACHED_MESSAGE}")
    return value.reshape(()).float()


def _check_gradient(value: Tensor, alpha: Tensor, description: str) -> None:
    """Raise unless `value` depends on `alpha`: it may have a gradient for the plugin's own parameters only."""
    (gradient,) = torch.autograd.grad(value, alpha, retain_graph=True, allow_unused=True)
    if gradient is None:
        raise ScaError(f"{description} {DETACHED_MESSAGE}")


class PerRunTerm:
    """A plugin's term on each run of a stack, with that run's settings."""

    def __init__(self, term: Component, recipes: Sequence[Recipe]) -> None:
        self.term = term
        self.tasks = [recipe.task for recipe in recipes]
        self.settings = [term.resolve_settings(dict(dict(recipe.terms)[term.name])) for recipe in recipes]
        self.checked_runs: set[int] = set()  # whose term has passed `_check_gradient`

    def _compute_run_term(self, run: int, alpha: Tensor, batch: Batch, schedule: Tensor) -> Tensor:
        # α on every axis is the state itself. The term gets copies, since other terms and the backward pass read these.
        states = alpha[run].permute(1, 0, 3, 2).clone()  # [slice, window, token, D]
        token_line = torch.arange(states.shape[1], device=states.device)[:, None], batch.line[run]
        term_batch = TermBatch(
            tokens=batch.tokens[run].clone(),
            position=batch.position[run].clone(),
            op=batch.op[run][token_line].long(),
            labelled=batch.labelled[run][token_line],
            progress=float(schedule[run, PROGRESS_COLUMN]),
            task=self.tasks[run],
        )
        description = f"the term {self.term.name!r}"
        with wrap_plugin_errors(description):
            arguments = (states, term_batch)[: len(self.term.inputs)]  # a term need not declare `batch`
            returned = self.term.function(*arguments, **self.settings[run])
            value = validate_loss(returned, description, states.device)
            if run not in self.checked_runs and value.requires_grad and value != 0:
                _check_gradient(value, alpha, description)
                self.checked_runs.add(run)
        return value

    def __call__(self, alpha: Tensor, batch: Batch, schedule: Tensor) -> Tensor:
        return torch.stack([self._compute_run_term(run, alpha, batch, schedule) for run in range(len(alpha))])


class BatchedTerm:
    """A plugin's `stacked` term, on copies of its inputs."""

    def __init__(self, term: Component, recipes: Sequence[Recipe], device: torch.device) -> None:
        self.description = f"the term {term.name!r}"
        with wrap_plugin_errors(self.description):
            self.function = term.function(list(recipes), device)

    def __call__(self, alpha: Tensor, batch: Batch, schedule: Tensor) -> Tensor:
        batch = Batch._make(None if field is None else field.clone() for field in batch)
        with wrap_plugin_errors(self.description):
            values: Tensor = self.function(alpha.clone(), batch, schedule.clone())
            validate_loss(values.abs().sum(), self.description, alpha.device)
        return values


def build_terms(recipes: Sequence[Recipe], device: torch.device) -> dict[str, StackedTerm | None]:
    """Return the terms of `recipes` by trajectory column. A built-in term that no run uses is None."""
    anchored = any(recipe.anchor for recipe in recipes)
    terms: dict[str, StackedTerm | None] = {
        "repel": RepulsionTerm(recipes, device) if anchored else None,
        "pull": PullTerm(recipes, device) if anchored else None,
    }
    for name, _ in recipes[0].terms:
        if name not in DECLARED["term"]:
            raise ScaError(f"the term {name!r} is not loaded; run the file that defines it first.")
        term = DECLARED["term"][name]
        terms[f"term_{name}"] = BatchedTerm(term, recipes, device) if term.stacked else PerRunTerm(term, recipes)
    return terms
