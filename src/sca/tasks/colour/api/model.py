"""`sca.Model` and `sca.load`: a trained model with methods to predict, score, edit and save."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import torch

from sca.cache.store import write_atomically
from sca.settings.errors import ScaError
from sca.tasks.colour.api.activations import ForwardHooks, HookPoint, NameFilter, run_with_hooks
from sca.tasks.colour.api.contexts import Contexts, parse
from sca.tasks.colour.api.edits import DEFAULT_EDIT, ConfigFiles, ExperimentEdits, resolve_edit
from sca.tasks.colour.data.colours import Array, get_hex_codes
from sca.tasks.colour.data.datasets import Holdout, make_holdout
from sca.tasks.colour.measurements.answers import IdealReference
from sca.tasks.colour.model.backends.dispatch import get_cpu_backend
from sca.tasks.colour.model.checkpoint import Checkpoint
from sca.tasks.colour.model.edits import compose_edits
from sca.tasks.colour.model.inference import InferenceOutput, run_inference
from sca.tasks.colour.model.layers import Block
from sca.tasks.colour.model.ngpt import NGPT
from sca.tasks.colour.model.reference import ActivationHook, Sublayers
from sca.tasks.colour.settings.applied_edit import AppliedEdit
from sca.tasks.colour.settings.edits import Edit

Slices = str | int | Sequence[int] | None
Roles = str | int | Sequence[str | int] | None
ContextsOrText = Contexts | str | Iterable[str]

MIN_KERNEL_CONTEXTS = 5000  # from here on, the CPU kernels save more time than loading them takes


def _create_stacked_property(sublayer_name: str, name: str) -> property:
    def get_stacked_weights(model: Model) -> torch.Tensor:
        return torch.stack([getattr(getattr(block, sublayer_name), name) for block in model.blocks])

    return property(get_stacked_weights, doc=f"A copy of every `blocks[i].{sublayer_name}.{name}`, stacked.")


class Model(NGPT):
    """An ordinary torch.nn.Module from tokens [B, T] to logits [B, T, V], in plain PyTorch.

    `dose`, `slices`, `roles` and the keywords `kind`, `concept`, `axis` and `direction` describe an edit, as under
    `edits` in config.yaml; `edit` names one of its experiment's. Any of them enables the edit, by default at dose 1.
    Dose 0 is no edit.
    """

    W_Q, W_K, W_V, W_O = (_create_stacked_property("attention", name) for name in ("W_Q", "W_K", "W_V", "W_O"))
    W_in, W_out = (_create_stacked_property("mlp", name) for name in ("W_in", "W_out"))

    def __init__(self, checkpoint: Checkpoint, experiment_edits: ExperimentEdits | None = None) -> None:
        run = checkpoint.run
        weights, gains = checkpoint.to_tensors()
        super().__init__(Sublayers(run.recipe.model), run.recipe.task.levels, weights, gains, compose_edits(run.edits))
        self.run = run
        self.recipe = run.recipe
        self.task = run.recipe.task
        self.trajectory = pd.DataFrame(list(checkpoint.records)) if checkpoint.records else None
        self.snapshots: dict[int, Model] = {}  # by step; `sca.train` fills it
        self._source_checkpoint = checkpoint
        self._experiment_edits = experiment_edits

    def _copy_arrays(self) -> dict[str, Array]:
        """Return the current weights and gains, in the layout of a checkpoint."""
        blocks = cast(list[Block], list(self.blocks))
        layers = [self.readout, *(block.attention for block in blocks), *(block.mlp for block in blocks)]
        weights = torch.cat([layer.weight for layer in (self.embedding, *layers)])
        gains = torch.stack([layer.gain for layer in layers if layer.gain is not None])
        return {"weights": weights.float().numpy(force=True), "gains": gains.float().numpy(force=True)}

    @property
    def about(self) -> dict[str, Any]:
        """The provenance of the run. Once the weights differ from the run's, it moves under `changed_from`."""
        source = self._source_checkpoint
        if all(
            np.array_equal(array, source.arrays[name], equal_nan=True) for name, array in self._copy_arrays().items()
        ):
            return deepcopy(source.about)
        return deepcopy(source.copy_with_changes().about)

    def _get_named_edits(self) -> dict[str, Edit]:
        return self._experiment_edits.resolve_edits(self.task) if self._experiment_edits else {}

    def resolve_edit(self, is_required: bool = False, /, **arguments: Any) -> tuple[Edit, float]:
        """Return the edit that these arguments of `predict` describe, and its dose."""
        return resolve_edit(arguments, self._get_named_edits, is_required)

    def _resolve_dose(self, edit: Edit, dose: float) -> list[AppliedEdit]:
        """Return `edit` at `dose` as a list, which is empty at dose 0."""
        applied = edit.resolve(self.recipe, dose or 1)  # validated at dose 0 too
        return [applied] if dose else []

    def _check_not_diverged(self) -> None:
        if self._source_checkpoint.about["diverged"]:
            step = self.about.get("changed_from", self.about)["step"]
            raise ScaError(f"this model's run diverged by step {step}, so its outputs are undefined.")

    def check_weights(self) -> None:
        """Raise `ScaError` if the model's run diverged, or if a weight is not finite."""
        self._check_not_diverged()
        for name, parameter in self.named_parameters():
            if not parameter.isfinite().all():
                raise ScaError(f"`{name}` has values that are not finite, so this model's outputs are undefined.")

    def forward(self, tokens: torch.Tensor, hook: ActivationHook | None = None) -> torch.Tensor:
        """Return the logits [B, T, V]. Non-finite weights propagate to them, so they are not checked on each pass."""
        self._check_not_diverged()
        return super().forward(tokens, hook)

    def _to_contexts(self, contexts: Any) -> Contexts:
        if not isinstance(contexts, Contexts):
            contexts = parse(self.task, contexts)
        if contexts.task.levels != self.levels:
            raise ScaError(f"contexts: expected {self.levels} levels, as the model has, got {contexts.task.levels}.")
        return contexts

    def run_with_hooks(self, contexts: ContextsOrText | torch.Tensor, fwd_hooks: ForwardHooks = ()) -> torch.Tensor:
        """Return the logits [B, T, V]. `fwd_hooks` pairs activations' names with a `function(activation, hook)`."""
        tokens = contexts if isinstance(contexts, torch.Tensor) else self._to_contexts(contexts).tokens
        return run_with_hooks(self, tokens.to(self.device), fwd_hooks)

    def run_with_cache(
        self, contexts: ContextsOrText | torch.Tensor, names_filter: NameFilter = None, fwd_hooks: ForwardHooks = ()
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """Return the logits, and the activations that `names_filter` selects, as they are after `fwd_hooks`."""
        cache = {}

        def save_activation(activation: torch.Tensor, hook: HookPoint) -> None:
            cache[hook.name] = activation.detach()

        return self.run_with_hooks(contexts, [*fwd_hooks, (names_filter, save_activation)]), cache

    def _get_inference_model(self, context_count: int) -> NGPT:
        """Return a copy on the CPU kernels if `context_count` repays loading them and they compute the same."""
        self.check_weights()
        is_supported = self.device.type == "cpu" and self.W_E.dtype == torch.float32
        if context_count < MIN_KERNEL_CONTEXTS or not is_supported or self._find_customisation():
            return self
        weights, gains = map(torch.from_numpy, self._copy_arrays().values())
        return NGPT(get_cpu_backend(self.shape), self.levels, weights, gains, self.edit)

    def _run_inference(self, colours: Array, edits: list[AppliedEdit], axis_count: int = 1) -> InferenceOutput:
        model = self._get_inference_model(len(colours))
        # Colour 0 replaces a missing answer. Attention is causal, so no state up to the query's `=` depends on it.
        return run_inference(model, colours.clip(min=0), compose_edits(edits), axis_count)

    def predict(
        self,
        contexts: ContextsOrText,
        dose: float | None = None,
        slices: Slices = None,
        roles: Roles = None,
        **edit_settings: Any,
    ) -> pd.DataFrame:
        """Return the answer distribution [context, colour] at the query's `=`."""
        edits = self._resolve_dose(*self.resolve_edit(dose=dose, slices=slices, roles=roles, **edit_settings))
        output = self._run_inference(self._to_contexts(contexts).colours, edits)
        return pd.DataFrame(output.probabilities, columns=get_hex_codes(self.levels))

    def stream(
        self,
        contexts: ContextsOrText,
        dose: float | None = None,
        slices: Slices = None,
        roles: Roles = None,
        **edit_settings: Any,
    ) -> torch.Tensor:
        """Return the residual stream [context, slice, token, D]. The α of concept i is `[..., i]`."""
        edits = self._resolve_dose(*self.resolve_edit(dose=dose, slices=slices, roles=roles, **edit_settings))
        contexts = self._to_contexts(contexts)
        states = self._run_inference(contexts.colours, edits, self.shape.width).states
        return torch.from_numpy(states[:, :, : contexts.tokens.shape[1]])

    def score(
        self,
        contexts: Contexts | None = None,
        dose: float | None = None,
        slices: Slices = None,
        roles: Roles = None,
        **edit_settings: Any,
    ) -> pd.DataFrame:
        """Return a row per context, as in scores.parquet. `contexts` defaults to the workflow's main holdout.

        The target null excludes the ops that the edit targets, or else those of the last call of `edited`.
        """
        edit, dose = self.resolve_edit(dose=dose, slices=slices, roles=roles, **edit_settings)
        edits = self._resolve_dose(edit, dose)
        if contexts is None:
            task = self.task
            holdout = make_holdout(task.grammar, task.usual_examples, task.holdout)
        else:
            contexts = self._to_contexts(contexts)
            if contexts.ops is None:
                raise ScaError("scoring needs each context's true op, which text does not give; use `predict`.")
            task = contexts.task
            op_indices = pd.Index(task.ops).get_indexer(contexts.ops)
            holdout = Holdout(contexts.colours, op_indices, contexts.posterior().to_numpy())
        targets = edit.get_targets(self.task)
        if edit == DEFAULT_EDIT and not dose:
            targets = tuple(self._source_checkpoint.about.get("edit_targets", task.concepts[:1]))
        if missing_ops := sorted(set(targets) - set(task.ops)):
            raise ScaError(f"contexts: their task lacks the op {missing_ops[0]!r}, which the edit targets.")
        model = self._get_inference_model(len(holdout.op))
        frames = []
        for chunk in IdealReference(task, holdout, targets).iter_chunks():
            output = run_inference(model, chunk.holdout.contexts, compose_edits(edits))
            frames.append(chunk.tabulate_answers(output.probabilities))
        return pd.concat(frames)

    def edited(
        self, dose: float | None = None, slices: Slices = None, roles: Roles = None, **edit_settings: Any
    ) -> Model:
        """Return a copy that applies this edit in every pass, after any built-in edits. `save` preserves it."""
        edit, dose = self.resolve_edit(True, dose=dose, slices=slices, roles=roles, **edit_settings)
        model = self.copy_with_edits(self._resolve_dose(edit, dose))
        if dose:
            model._source_checkpoint.about["edit_targets"] = list(edit.get_targets(self.task))
        return model

    def copy_with_edits(self, edits: Sequence[AppliedEdit]) -> Model:
        """Return a copy with the resolved `edits` built in, as `edited` does."""
        checkpoint = self.to_checkpoint()
        if edits:
            edited_run = self.run.model_copy(update={"edits": (*self.run.edits, *edits)})
            checkpoint = checkpoint.copy_with_changes(run=edited_run)
        return Model(checkpoint, self._experiment_edits).to(self.device)

    def _find_customisation(self) -> str | None:
        """Return a description of the first submodule that has a hook or was replaced, or None."""
        standard_modules = dict(Model(self._source_checkpoint).named_modules())
        for name, module in self.named_modules():
            description = f"`{name}`" if name else "the model"
            if module._forward_hooks or module._forward_pre_hooks:
                return f"{description} has a hook"
            if _get_structure(module) != _get_structure(standard_modules.get(name)):
                return f"{description} has been replaced or reshaped"
        return None

    def to_checkpoint(self) -> Checkpoint:
        """Return a checkpoint of the current weights. Raise `ScaError` if a submodule has a hook or was replaced."""
        if customisation := self._find_customisation():
            raise ScaError(f"{customisation}, which a checkpoint cannot hold.")
        return replace(self._source_checkpoint, arrays=self._copy_arrays(), about=self.about)

    def save(self, path: Path | str) -> None:
        """Write the result of `to_checkpoint` to `path`, as a safetensors file."""
        checkpoint = self.to_checkpoint()
        with write_atomically(Path(path)) as temporary_path:
            checkpoint.save(temporary_path)


def _get_structure(module: torch.nn.Module | None) -> Any:
    """Return everything that determines the output of `module`, apart from the values of its weights."""
    if module is None:
        return None
    functions = [getattr(getattr(module, name, None), "__qualname__", None) for name in ("function", "edit")]
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    return getattr(module.forward, "__func__", None), functions, shapes


def load_checkpoint(path: Path) -> Checkpoint:
    """Return the checkpoint at `path`. If a run's checkpoint has no records, they are read from its trajectory.csv."""
    checkpoint = Checkpoint.load(path)
    trajectory_path = path.with_name("trajectory.csv")
    if not checkpoint.records and path.name == "checkpoint.safetensors" and trajectory_path.exists():
        checkpoint = replace(checkpoint, records=pd.read_csv(trajectory_path).to_dict("records"))
    return checkpoint


def load(path: Path | str, experiment: str | None = None, configfile: ConfigFiles | None = None) -> Model:
    """Return the model in the checkpoint at `path`, with its edits and its trajectory.

    `edit=` will name the edits of `experiment`, by default the one in `path`, as configured with `configfile`.
    """
    checkpoint = load_checkpoint(Path(path))
    experiment_edits = ExperimentEdits(Path(path), experiment, configfile or ())
    if experiment is not None or configfile:
        experiment_edits.resolve_edits(checkpoint.run.recipe.task)  # validates both arguments now
    return Model(checkpoint, experiment_edits)
