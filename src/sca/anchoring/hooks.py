"""The forward hooks that record α at each site, and that apply the edits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, node_creation_hook
from torch.utils.module_tracker import ModuleTracker

from sca.anchoring.alignment import FeatureFunction, compute_alignment, create_snapshot
from sca.anchoring.edits import EditFunction
from sca.anchoring.options import AnchorOptions
from sca.anchoring.sites import extract_states, infer_feature_dim, replace_states
from sca.settings.errors import ScaError

_TRACKER = ModuleTracker()


class _Hook:
    """Calls `function`. A copy or a pickle is a no-op from the standard library, so it needs no anchor and no sca."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function = function
        self.arguments = arguments

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*self.arguments, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (nullcontext(), "__exit__")


class HookMode(NamedTuple):
    """What the hooks do in a forward pass."""

    edits: tuple[tuple[str, EditFunction], ...] = ()  # each with its site
    is_recording: bool = True


class SiteHooks:
    """Hooks on `modules`, which are submodules of `model` by site name."""

    def __init__(
        self, model: nn.Module, modules: dict[str, nn.Module], options: AnchorOptions, gradient_sum: Tensor
    ) -> None:
        self.model = model
        self.modules = modules
        self.options = options
        self.gradient_sum = gradient_sum  # see `FeatureFunction`
        self.directions: Tensor | None = None  # [concept, D], once they have been fitted
        self.features: dict[str, Tensor] = {}  # by site, [batch, token, concept + 1]
        self.states: dict[str, Tensor] = {}  # by site, [batch, token, D]; for `DirectionFitter` and `substitute_states`
        self.last_inputs: tuple[tuple[Any, ...], dict[str, Any]] | None = None  # of `model`
        self.widths: dict[str, int] = {}
        self.has_sequences = False
        self.mode = self.backward_mode = HookMode()
        self.handles = [module.register_forward_hook(_Hook(self._run_site, site)) for site, module in modules.items()]
        self.handles.append(model.register_forward_pre_hook(_Hook(self._record_inputs), with_kwargs=True))
        for module in model.modules():
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False  # or its states lose their padding, and their shape, in evaluation

    def __reduce__(self) -> tuple[Any, ...]:
        """Attach a copy to the copied model, with nothing recorded and no edit active."""
        arguments = (self.model, self.modules, self.options, self.gradient_sum)
        return SiteHooks, arguments, {"directions": self.directions}

    def remove(self) -> None:
        """Remove the hooks from the model."""
        while self.handles:
            self.handles.pop().remove()

    def check_attached(self) -> None:
        """Raise an error if the hooks have been removed."""
        if not self.handles:
            raise ScaError("`remove()` has detached this anchor from its model; create or load another.")

    def get_features(self) -> list[Tensor]:
        """Return the features of the last pass at each site, as `FeatureFunction` defines them."""
        self.check_attached()
        if not self.features:
            raise ScaError("there has been no forward pass yet; run the model before calling `loss` or `alignment`.")
        if missing_sites := [site for site in self.modules if site not in self.features]:
            raise ScaError(f"sites: {missing_sites[0]!r} did not run in the forward pass. Is it called as a module?")
        return [self.features[site] for site in self.modules]

    def compute_alphas(self) -> list[Tensor]:
        """Return α [batch, token, concept] of the last pass at each site."""
        return [compute_alignment(features) for features in self.get_features()]

    @contextmanager
    def use_mode(self, mode: HookMode) -> Iterator[None]:
        """Set `mode` within the block, and again whenever activation checkpointing recomputes a part of the block."""
        self.check_attached()

        def enter_node(*gradients: Any) -> None:
            self.backward_mode = mode

        def exit_node(*gradients: Any) -> None:
            self.backward_mode = HookMode()

        def register_node_hooks(node: Node) -> None:
            node.register_prehook(enter_node)
            node.register_hook(exit_node)

        previous_mode, self.mode = self.mode, mode
        try:
            with node_creation_hook(register_node_hooks):
                yield
        finally:
            self.mode = previous_mode

    def _record_inputs(self, model: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.last_inputs = (arguments, {name: value for name, value in keywords.items() if name != "past_key_values"})

    def _get_directions(self, h: Tensor) -> Tensor | int:
        concept_count = len(self.options.concepts)
        if self.options.direction_init == "axis":
            return concept_count
        if self.directions is None:
            return h.new_zeros(concept_count, h.shape[-1])
        if self.directions.shape[1] != h.shape[-1]:
            raise ScaError(f"sites: expected the directions' width {self.directions.shape[1]}, got {h.shape[-1]}.")
        return self.directions

    def _run_site(self, site: str, module: nn.Module, inputs: Any, output: Any) -> Any:
        """Apply the active edits to the `output` of `site`, and record its α."""
        is_recomputing = not torch.compiler.is_compiling() and _TRACKER.is_bw
        if not is_recomputing:
            self.backward_mode = HookMode()  # a failed backward pass does not reset it
        mode = self.backward_mode if is_recomputing else self.mode
        states = extract_states(output, site)
        dim = self.options.feature_dim or infer_feature_dim(module, states)
        h = states if dim == -1 else states.movedim(dim, -1)
        width, concept_count = h.shape[-1], len(self.options.concepts)
        if width <= concept_count:
            raise ScaError(f"sites: {site!r} must be wider than the {concept_count} concept axes, got width {width}.")
        for edited_site, apply_edit in mode.edits:
            if edited_site == site:
                h = apply_edit(h.reshape(len(h), -1, width)).view(h.shape)
        if mode.is_recording:
            # Before the last site, the gradient includes that of the anchor's own terms.
            gradient_sum = self.gradient_sum if site == self.options.sites[-1] else None
            snapshot = create_snapshot(h) if torch.is_grad_enabled() else None
            h, features = FeatureFunction.apply(h, snapshot, self._get_directions(h), gradient_sum)
            if not is_recomputing:
                self.features[site] = features if h.ndim == 3 else features.reshape(len(h), -1, concept_count + 1)
                self.widths[site] = width
                self.has_sequences = dim != 1 and h.ndim > 2
                needs_states = self.options.direction_init == "mean_difference" or not self.has_sequences
                if needs_states and snapshot is not None:
                    self.states[site] = snapshot.reshape(len(h), -1, width)
        return replace_states(output, h if dim == -1 else h.movedim(-1, dim))
