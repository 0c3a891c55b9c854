"""The model sizes that the CPU and GPU kernels support."""

from sca.tasks.colour.settings.recipe import ModelConfig, Recipe
from sca.tasks.colour.settings.task_config import get_line_length

GPU_TILE = 64  # tokens that one attention program holds


def check_cpu_limits(model_config: ModelConfig, window: int = 16) -> str | None:
    """Return why the Numba kernels do not support `model_config` and `window`, or None if they do."""
    if model_config.width % 16 or window % 16 or model_config.head_width % 4 or model_config.mlp_width % 4:
        return "the CPU kernels need width and window to be multiples of 16, and head_width and mlp_width of 4"
    return None


def check_gpu_limits(recipe: Recipe) -> str | None:
    """Return why the Triton kernels do not support `recipe`, or None if they do."""
    model_config = recipe.model
    token_count = recipe.training.windows * recipe.training.window
    requirements = {
        "a width of 32 or 64": model_config.width in (32, 64),
        "a head_width of 8 or 16": model_config.head_width in (8, 16),
        "an mlp_width that is a multiple of 64": model_config.mlp_width % 64 == 0,
        "at most 6 levels": recipe.task.levels <= 6,
        "at most 9 examples": get_line_length(recipe.task.examples[-1]) <= GPU_TILE,
        "windows × window to be at most 16,384": token_count <= 2**14,
    }
    unmet = [requirement for requirement, is_met in requirements.items() if not is_met]
    return f"the GPU kernels need {' and '.join(unmet)}" if unmet else None
