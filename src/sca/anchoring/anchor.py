"""`sca.Anchor`: the pull, the repulsion and the edits, hooked into any model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from sca.anchoring.bake import bake_removal
from sca.anchoring.batch import Batch, parse_batch
from sca.anchoring.directions import DirectionFitter, sum_over_processes
from sca.anchoring.edit_aware import PseudoLabeller, select_examples, substitute_states
from sca.anchoring.edits import create_edit_function
from sca.anchoring.evaluation import measure_alignment, substitute_model
from sca.anchoring.hooks import SiteHooks
from sca.anchoring.objective import Objective
from sca.anchoring.options import AnchorOptions
from sca.anchoring.sites import find_sites, get_submodules, is_pretrained, unwrap_module, use_eval_mode
from sca.anchoring.storage import read_state_file, upgrade_state, write_state_file
from sca.settings.anchor_defaults import EditAwareOptions
from sca.settings.errors import ScaError, describe_unknown, validate_settings
from sca.settings.fields import parse_list
lazy from sca.anchoring.report import Report, create_report


def _get_index(kind: str, name: str, valid_names: list[str]) -> int:
    if name not in valid_names:
        raise ScaError(describe_unknown(kind, name, valid_names))
    return valid_names.index(name)


class Anchor:
    """Anchors each concept to one direction of a model's states: axis i, or where a pretrained model has it already.

    `sites` are the submodules whose outputs are the states, in execution order, as names, globs or modules. `options`
    are the fields of `sca.anchoring.options.AnchorOptions`. The model gains forward hooks and no parameters.
    """

    def __init__(self, module: nn.Module, sites: Any = None, concepts: Sequence[str] = (), **options: Any) -> None:
        self.module = unwrap_module(module)
        modules = get_submodules(self.module, find_sites(self.module) if sites is None else sites, "sites")
        options["pulled"] = list(get_submodules(self.module, options.get("pulled") or (), "pulled"))
        if options.get("direction_init") is None:
            options["direction_init"] = "mean_difference" if is_pretrained(self.module) else "axis"
        self.options = validate_settings(AnchorOptions, {"sites": list(modules), "concepts": concepts, **options})
        self.sites = list(self.options.sites)
        self.concepts = list(self.options.concepts)
        self.objective = Objective(self.options, self._device)
        self.hooks = SiteHooks(self.module, modules, self.options, self.objective.balancer.gradient_sum)
        threshold = (self.options.edit_aware or EditAwareOptions()).pseudo_label_threshold
        self._labeller = PseudoLabeller(len(self.concepts), threshold)
        self._fitter = DirectionFitter() if self.options.direction_init == "mean_difference" else None
        self._pending_batch: tuple[list[Tensor], Batch] | None = None  # awaits `compute_edited_loss`
        self._is_negative: Tensor | None = None  # [concept, example], of the last batch to be pseudo-labelled
        self._edited_loss: Tensor | None = None

    @property
    def _device(self) -> torch.device:
        return next(self.module.parameters(), torch.empty(0)).device

    @property
    def directions(self) -> Tensor | None:
        """The fitted unit vectors [concept, D]; None for axes, and before training."""
        return self.hooks.directions

    def alignment(self) -> Tensor:
        """Return α [site, batch, token, concept] of the last pass, after any edit. 2-D states count as one token."""
        alphas = self.hooks.compute_alphas()
        if len({alpha.shape for alpha in alphas}) > 1:
            shapes = [list(alpha.shape) for alpha in alphas]
            raise ScaError(f"expected α of one shape at every site, got {shapes}; use `alignment_at(site)`.")
        return torch.stack([alpha.to(alphas[-1].device) for alpha in alphas])

    def alignment_at(self, site: str) -> Tensor:
        """Return α [batch, token, concept] of the last pass at `site`."""
        return self.hooks.compute_alphas()[_get_index("site", site, self.sites)]

    def loss(
        self, labels: Any, mask: Any = None, *, example_starts: Any = None, labelled_counts: list[float] | None = None
    ) -> Tensor:
        """Return the weighted pull and repulsion of the last pass, to add to the task's loss.

        `labels` is [batch, concept] or [batch, token, concept], where False means unknown, or each example's names.
        `mask` [batch, token] is false on padding. If rows are packed, `example_starts` [batch, token] is true on each
        example's first token. `labelled_counts` is each concept's mean number of labelled examples per call.
        """
        features = self.hooks.get_features()
        is_training = torch.is_grad_enabled()
        if is_training and not any(self.hooks.features[site].requires_grad for site in self.options.pulled):
            raise ScaError(
                "the pulled sites' states have no gradient. Run the model outside torch.no_grad(), with trainable "
                "weights before those sites; under gradient checkpointing, set use_reentrant=False."
            )
        batch = parse_batch(labels, mask, example_starts, features, self.concepts)
        repelled = batch.mask
        if is_training:
            self._pending_batch = ([site_features.detach() for site_features in features], batch)
            self._is_negative = None
        if is_training and self._fitter:
            self._is_negative = self._labeller.find_negatives(features, batch)
            states = [self.hooks.states[site] for site in self.sites]
            pulled, repelled = self._fitter.update(states, batch, self._is_negative)
            batch = batch.restrict(pulled)
            self.hooks.directions = self._fitter.compute_directions(self._device)
        loss = self.objective.compute_loss(features, batch, repelled, self.hooks.has_sequences, labelled_counts)
        if is_training and self.objective.step == self.objective.steps:
            self.check_labels_seen()
        return loss

    def check_labels_seen(self) -> None:
        """Raise an error if a concept has had no labelled example. All processes of a run must call this."""
        counts = torch.tensor([item.labelled_count for item in self.objective.statistics], device=self._device)
        for concept, count in zip(self.concepts, sum_over_processes(counts).tolist(), strict=True):
            self._check_labelled_count(concept, count)

    def _check_labelled_count(self, concept: str, count: int) -> None:
        if self.objective.step and not count:
            raise ScaError(f"labels: no example had the label {concept!r} in {self.objective.step} calls of `loss`.")

    def compute_edited_loss(self, compute_task_loss: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the weighted loss of the edited model on some pseudo-negative examples of the last call of `loss`.

        `compute_task_loss(indices)` runs the model on those examples of the batch, and returns their mean loss.
        """
        options = self.options.edit_aware
        if options is None or not torch.is_grad_enabled():
            return torch.zeros(())
        if self._pending_batch is None:
            raise ScaError("compute_edited_loss: expected a call of `loss` first, for each batch.")
        (features, batch), self._pending_batch = self._pending_batch, None
        if self._is_negative is None:
            self._is_negative = self._labeller.find_negatives(features, batch)
        index, indices, weight = select_examples(self._is_negative, options.batch_fraction, self.objective.step)
        if self.objective.step <= options.start_fraction * self.objective.steps or not len(indices):
            return torch.zeros(())
        # A weight of 0 may mean that the concept has no direction yet; the pass still runs, unedited.
        edit = self._create_edit([index], "remove", 1, None) if weight else None
        edits = () if edit is None else tuple((site, edit) for site in self.sites)
        if weight and not self.hooks.has_sequences:
            concept_states = self.hooks.states[self.sites[0]][~self._is_negative[index]]
            edits = ((self.sites[0], partial(substitute_states, concept_states, self.objective.step)), *edits)
        with self.hooks.use_mode(self.hooks.mode._replace(edits=self.hooks.mode.edits + edits, is_recording=False)):
            loss = compute_task_loss(indices).mean()
        self._edited_loss = loss.detach()
        return options.loss_weight * weight * loss

    def get_metrics(self) -> dict[str, float]:
        """Return the state of training as plain numbers, for any logger."""
        balancer = self.objective.balancer
        balancer.update_unit()
        metrics = {"anchor/step": self.objective.step, "anchor/unit": balancer.unit}
        if self._edited_loss is not None:
            metrics["anchor/edited_loss"] = self._edited_loss.item()
        for index, (concept, statistics) in enumerate(zip(self.concepts, self.objective.statistics, strict=True)):
            values = {"labelled_count": statistics.labelled_count, "alignment": statistics.alignment}
            values["gain"] = balancer.gains[index]
            if self._is_negative is not None:
                values["pseudo_positive_fraction"] = 1 - self._is_negative[index].float().mean().item()
            metrics |= {f"anchor/{concept}/{name}": value for name, value in values.items()}
        return metrics

    def _get_indices(self, concept: str | Sequence[str] | None) -> list[int]:
        """Return the index of each name in `concept`, or by default of the first concept. Each must have had labels."""
        indices = [_get_index("concept", name, self.concepts) for name in parse_list(concept or self.concepts[0])]
        for index in indices if not self._fitter else ():
            self._check_labelled_count(self.concepts[index], self.objective.statistics[index].labelled_count)
        return indices

    def _get_fitted_directions(self, indices: list[int], kind: str) -> Tensor | None:
        """Return the directions [concept, D] with `indices`, or None for axes. For `remove`, they are orthonormal."""
        if not self._fitter:
            return None
        for index in indices:
            if self.directions is None or not self.directions[index].any():
                raise ScaError(
                    f"direction_init: the mean difference of {self.concepts[index]!r} has not been fitted. Train with "
                    "labelled and unlabelled examples, use `Anchor.load`, or set direction_init='axis'."
                )
        directions = torch.as_tensor(self.directions)[indices]
        return torch.linalg.qr(directions.T).Q.T if kind == "remove" else directions

    def _create_edit(self, indices: list[int], kind: str, dose: float, mask: Any) -> Callable[[Tensor], Tensor]:
        return create_edit_function(kind, indices, None, dose, mask, self._get_fitted_directions(indices, kind))

    @contextmanager
    def edit(
        self,
        concept: str | Sequence[str] | None = None,
        dose: float = 1,
        kind: str = "remove",
        sites: Any = None,
        axis: int | Sequence[int] | None = None,
        direction: Any = None,
        mask: Any = None,
    ) -> Iterator[None]:
        """Apply the edit `kind` (`remove`, `add` or `swap`) in every pass within the block, at `sites` or at all.

        It acts along the direction of `concept`, unless `axis` or `direction` is given. `mask` [batch, token] selects
        the tokens. States are not renormalised, and `add` is in units of each state's norm.
        """
        if concept is None and kind == "swap":
            concept = self.concepts[:2]
        if axis is None and direction is None:
            function = self._create_edit(self._get_indices(concept), kind, dose, mask)
        else:
            function = create_edit_function(kind, axis, direction, dose, mask)
        site_names = {module: site for site, module in self.hooks.modules.items()}
        edits = self.hooks.mode.edits
        for name, module in (get_submodules(self.module, sites, "sites") if sites else self.hooks.modules).items():
            if module not in site_names:
                raise ScaError(describe_unknown("site", name, self.sites))
            edits += ((site_names[module], function),)
        with self.hooks.use_mode(self.hooks.mode._replace(edits=edits)):
            yield

    def bake(
        self,
        concept: str | Sequence[str] | None = None,
        writers: Sequence[str] | None = None,
        check_fn: Callable[[], Any] | None = None,
    ) -> None:
        """Remove `concept` from the weights in place, if α is then 0 at every site; otherwise raise and change nothing.

        `writers` names every module or parameter that adds to the residual stream. GPT-2 and Llama's names are found.
        `check_fn()` runs the model for that check; by default on a text model's dummy inputs, or on its last inputs.
        """
        indices = self._get_indices(concept)
        bake_removal(self.hooks, indices, self._get_fitted_directions(indices, "remove"), writers, check_fn)

    def create_null_edits(self, count: int) -> dict[int, dict[str, Any]]:
        """Return the arguments of `edit` for `count` unanchored axes, or for equally constrained random directions."""
        if not self.hooks.widths:
            raise ScaError("create_null_edits: the states' width is unknown; run the model first.")
        width = min(self.hooks.widths.values())
        axes = range(len(self.concepts), width)[:count]
        if not self._fitter:
            return {axis: {"axis": axis} for axis in axes}
        vectors = self._fitter.project(torch.randn(len(axes), width, generator=torch.Generator().manual_seed(0)))
        return {axis: {"direction": vector.tolist()} for axis, vector in zip(axes, vectors, strict=True)}

    def report(
        self,
        groups: Mapping[str, Any],
        loss: Callable[[Any], Any],
        concept: str | None = None,
        *,
        group: str | None = None,
        doses: Sequence[float] = (0.25, 0.5, 0.75, 1),
        other_axes: int = 8,
        mask_fn: Callable[[Any], Any] | None = None,
        control_model: nn.Module | None = None,
    ) -> Report:
        """Return the loss of each of `groups` at `doses`, for `concept` and for `other_axes` as the null.

        `loss(data)` runs the model on one group's data, in any number of passes, and `mask_fn(data)` is false on their
        padding. `group` names the concept's group, if that has another name. `control_model` was trained unanchored.
        """
        concept = concept or self.concepts[0]
        (index,) = self._get_indices(concept)
        self._get_fitted_directions([index], "remove")  # raises before any pass
        group = concept if group is None else group
        if group not in groups:
            message = describe_unknown("group", group, map(str, groups))
            raise ScaError(f"group: expected the name of the group of {concept!r}; {message}")
        if len(groups) < 2:
            raise ScaError(f"groups: expected at least 2, got {len(groups)}.")
        if other_axes < 1:
            raise ScaError(f"other_axes: expected at least 1, got {other_axes}.")
        self.hooks.check_attached()

        def compute_mean_loss(name: str) -> float:
            return float(torch.as_tensor(loss(groups[name])).mean())

        unedited_losses, site_alphas, increases, rows = {}, {}, None, []
        with use_eval_mode(self.module), torch.no_grad():
            for name, data in groups.items():
                run, mask = partial(compute_mean_loss, name), mask_fn(data) if mask_fn else None
                unedited_losses[name], site_alphas[name] = measure_alignment(self.hooks, run, index, mask)
            if control_model is not None:
                with substitute_model(self.hooks, control_model):
                    increases = {name: unedited_losses[name] - compute_mean_loss(name) for name in groups}
            edits = {index: {"concept": concept}} | self.create_null_edits(other_axes)
            for axis, dose in product(edits, sorted({0, 1, *doses})):
                with self.edit(dose=dose, **edits[axis]):
                    for name, unedited_loss in unedited_losses.items():
                        value = compute_mean_loss(name) if dose else unedited_loss
                        rows.append((axis, axis == index, dose, name, value, value - unedited_loss))
        return create_report(rows, site_alphas, concept, group, increases)

    def remove(self) -> None:
        """Remove the hooks from the model."""
        self.hooks.remove()

    def state_dict(self) -> dict[str, Any]:
        """Return the values that change in training, as numbers and lists."""
        state = {"direction_init": self.options.direction_init, **self.objective.state_dict()}
        return state | self._labeller.state_dict() | (self._fitter.state_dict() if self._fitter else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore `state`, as `state_dict` returned it."""
        state = self._labeller.state_dict() | upgrade_state(state)
        expected = (state["direction_init"], len(state["gains"]))
        if expected != (self.options.direction_init, len(self.concepts)):
            raise ScaError(f"the state needs an anchor with direction_init={expected[0]!r} and {expected[1]} concepts.")
        self.objective.load_state_dict(state)
        self._labeller.load_state_dict(state)
        if self._fitter:
            self._fitter.load_state_dict(state)
            self.hooks.directions = self._fitter.compute_directions(self._device)

    def save(self, folder: Path | str) -> None:
        """Write the options and the state to anchor.json in `folder`, the directory of the model's weights."""
        write_state_file(folder, self.options, self.state_dict())

    @classmethod
    def load(cls, module: nn.Module, folder: Path | str) -> Self:
        """Return the anchor that was saved in `folder`, attached to `module`."""
        options, state = read_state_file(folder)
        anchor = cls(module, **options)
        anchor.load_state_dict(state)
        return anchor
