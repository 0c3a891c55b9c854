"""The removal of an anchored or routed run: one of the experiment's edits."""

from sca.benchmark.adapter import Adapter, Model
from sca.settings.components import removal
from sca.settings.edits import BaseEdit


@removal("edit")
def apply_edit(adapter: Adapter, model: Model, *, edit: BaseEdit) -> Model:
    """Return `model` with `edit` built in, at its full dose."""
    return adapter.apply_edit(model, edit)
