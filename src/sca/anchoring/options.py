"""An anchor's settings."""

from functools import lru_cache
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from sca.method.schedules import keyframes
from sca.settings.anchor_defaults import DEFAULTS_BY_DIRECTION_INIT, EditAwareOptions, PositiveFraction
from sca.settings.errors import describe_unknown
from sca.settings.fields import InOrder, Many, Settings, Temperatures, Weights

Names = Annotated[tuple[str, ...], Field(min_length=1), Many, InOrder]


class AnchorOptions(Settings):
    """A weight or temperature is a number, or keyframes such as {0: 0, 0.1: 1} over the fraction of `steps` done."""

    sites: Names
    concepts: Names
    direction_init: Literal["axis", "mean_difference"] = "axis"
    pulled: Annotated[tuple[str, ...], Many] = ()  # by default all the sites; of three or more, not the first or last
    steps: Annotated[int, Field(ge=1, le=10**8)] | None = None  # calls of `loss` in training; by default 1,000
    balance: bool = True  # if false, `pull` and `repel` are absolute, not in units of the task's gradient
    pull: Weights
    repel: Weights
    target: PositiveFraction | None = None  # the mean α for labelled examples, at their best site
    cap: PositiveFraction | None = None
    position_tau: Temperatures
    site_tau: Temperatures = ((0, 0.1),)
    feature_dim: int | None = None  # of the states; by default 1 for convolutions and images, and otherwise the last
    edit_aware: EditAwareOptions | None = EditAwareOptions()

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        defaults = DEFAULTS_BY_DIRECTION_INIT.get(str(values.get("direction_init")), DEFAULTS_BY_DIRECTION_INIT["axis"])
        return values | {name: default for name, default in defaults.items() if values.get(name) is None}

    @model_validator(mode="after")
    def _resolve_pulled_sites(self) -> Self:
        for site in self.pulled:
            if site not in self.sites:
                raise ValueError(f"pulled: {describe_unknown('site', site, self.sites)}")
        object.__setattr__(self, "pulled", self.pulled or self.sites[1:-1] or self.sites)
        return self


@lru_cache(maxsize=8)
def _compute_schedule(points: tuple[tuple[float, float], ...], step_count: int) -> np.ndarray:
    return keyframes(points, np.arange(step_count + 1) / step_count)


def get_scheduled_value(points: tuple[tuple[float, float], ...], step: int, step_count: int) -> float:
    """Return the value of the keyframes `points` at `step`. The last value holds after `step_count`."""
    if len(points) == 1:
        return points[0][1]
    return float(_compute_schedule(points, step_count)[min(step, step_count)])
