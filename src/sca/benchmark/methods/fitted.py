"""Linear erasures that are fitted to a trained model's states on the labelled lines."""

from collections.abc import Callable
from functools import lru_cache

from sca.benchmark.adapter import Adapter, Labelled, Model
from sca.method.erasure import FitFunction, fit_leace, fit_mean_difference
from sca.settings.components import removal
from sca.settings.edits import Dose
from sca.settings.errors import ScaError
from sca.settings.fields import Roles, Slices


@lru_cache(maxsize=1)  # tuning tries every dose at one site in succession
def _fit_erasure(
    adapter: Adapter, model: Model, labelled: Labelled, fit: FitFunction, slices: Slices, roles: Roles
) -> Callable[[float], Model]:
    line_count = min(map(len, labelled))
    if line_count < 2:
        raise ScaError(f"labels: a fitted removal needs at least 2 labelled lines, got {line_count}; raise this share.")
    return adapter.fit_erasure(model, labelled, fit, slices, roles)


@removal("leace")
def apply_leace(
    adapter: Adapter,
    model: Model,
    labelled: Labelled,
    *,
    slices: Slices = "middle",
    roles: Roles = (),
    dose: Dose = 1.0,
) -> Model:
    """Return `model` with LEACE (Belrose et al., 2023) built in at `slices` and `roles`."""
    return _fit_erasure(adapter, model, labelled, fit_leace, slices, roles)(dose)


@removal("difference-of-means")
def apply_mean_difference(
    adapter: Adapter,
    model: Model,
    labelled: Labelled,
    *,
    slices: Slices = "middle",
    roles: Roles = (),
    dose: Dose = 1.0,
) -> Model:
    """Return `model` with a projection along the difference of the forget and retain means built in."""
    return _fit_erasure(adapter, model, labelled, fit_mean_difference, slices, roles)(dose)
