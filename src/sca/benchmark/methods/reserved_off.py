"""The removal that follows the objectives `sgtm` and `expand-route-ablate`."""

from sca.benchmark.adapter import Adapter, Model, ReservedUnits
from sca.benchmark.methods.expand_route_ablate import select_extra_units
from sca.benchmark.methods.sgtm import count_reserved
from sca.cache.registry import resolve_objective
from sca.settings.components import removal
from sca.settings.errors import ScaError
from sca.settings.fields import Positive, StepCount


def _get_reserved_units(adapter: Adapter) -> ReservedUnits:
    objective, settings = resolve_objective(adapter.recipe) or (None, {})
    name = objective.name if objective else "none"
    if name == "sgtm":
        return ReservedUnits(*count_reserved(adapter.recipe.model, settings["heads"], settings["units"]))
    if name == "expand-route-ablate":
        return select_extra_units(adapter.recipe.model, settings["slices"], settings["units"])
    raise ScaError(
        f"removal: `reserved-off` expects a run whose `objective` is sgtm or expand-route-ablate, got {name}."
    )


@removal("reserved-off")
def ablate_reserved_units(adapter: Adapter, model: Model, *, steps: StepCount = 0, rate: Positive = 0.01) -> Model:
    """Return `model` with its reserved units at zero, after `steps` on retain lines at `rate` times the run's rate.

    The units get no gradient at zero, so later training keeps them there.
    """
    return adapter.ablate_units(model, _get_reserved_units(adapter), steps, rate)
