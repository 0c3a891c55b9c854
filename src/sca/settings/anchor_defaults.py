"""The defaults of `sca.Anchor` that a report states, which it must read without importing torch."""

from typing import Annotated, Any

from pydantic import Field

from sca.settings.fields import Positive, Settings

PositiveFraction = Annotated[float, Field(gt=0, le=1)]

DEFAULTS_BY_DIRECTION_INIT: dict[str, dict[str, Any]] = {
    # The repulsion is weak at first, while the axis learns the concept; then strong, to remove other features from it.
    "axis": {"pull": 0.05, "repel": {0.5: 0.03, 0.9: 0.3}, "position_tau": {0: 3, 0.3: 0.3}},
    # The model already encodes the concept at every token, so a weak pull on their mean keeps it there.
    "mean_difference": {"pull": 0.005, "repel": 0.3, "position_tau": float("inf")},
}


class EditAwareOptions(Settings):
    """The options of `Anchor.compute_edited_loss`."""

    batch_fraction: PositiveFraction = 0.167
    loss_weight: Positive = 0.1
    start_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.3
    pseudo_label_threshold: PositiveFraction = 0.5
