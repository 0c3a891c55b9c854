"""An edit that `sca.Anchor` applies, as a user declares it."""

from typing import Any, NoReturn

from pydantic import field_validator

from sca.settings.edits import BaseEdit
from sca.settings.errors import ScaError
from sca.settings.fields import Slices

SUPPORTED_VALUES = {"kind": "remove", "roles": "all", "fitted": False}


class Edit(BaseEdit):
    """A removal at every token."""

    slices: Slices = "all"
    roles: str = "all"

    @field_validator(*SUPPORTED_VALUES, mode="before")
    @classmethod
    def _check_supported(cls, value: Any, info: Any) -> Any:
        expected = SUPPORTED_VALUES[info.field_name]
        if value != expected:
            raise ValueError(f"this task supports only {str(expected).lower()}, got {str(value).lower()}.")
        return value

    def check_recipe(self, recipe: Any) -> None:
        """Check the target. The rest is checked here only if the settings give the model's dimensions."""
        if getattr(recipe.model, "blocks", None):
            super().check_recipe(recipe)
        elif error := self.find_target_error(recipe.task):
            raise ScaError(error)

    def resolve(self, recipe: Any, dose: float) -> NoReturn:
        """Refuse to stay on in a fork."""
        raise ValueError("only a fork of the colour task keeps an `edit` on; the section `relearning` does that here.")
