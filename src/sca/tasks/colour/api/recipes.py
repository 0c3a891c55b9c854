"""`sca.recipe`: a recipe from keyword arguments."""

from typing import Any

from sca.settings.config import load_config
from sca.settings.errors import validate_settings
from sca.settings.files import flatten_settings, merge_settings
from sca.settings.layers import check_null_terms
from sca.tasks.colour.settings.recipe import Recipe


def recipe(scale: str | None = None, **overrides: Any) -> Recipe:
    """Return the configured recipe at `scale`, with `task`, `model`, `training` or `anchor` overridden as in YAML."""
    defaults = (load_config() if scale is None else load_config(scale=scale)).get_scaled_recipe()
    check_null_terms(overrides.get("terms"), defaults.get("terms"), "terms")
    resolved = validate_settings(Recipe, merge_settings(defaults, overrides))
    resolved.check_written_paths({path for path, _ in flatten_settings(overrides)})
    return resolved
