"""The memory that one run needs."""

import json

from sca.settings.errors import prefix_errors
from sca.tasks.text.settings.recipe import ModelConfig, Recipe
from sca.tasks.text.settings.sources import find_model_config, list_data_files

BYTE_VOCABULARY_SIZE = 257
BYTES_PER_FILE_BYTE = 10  # at the peak, while duplicates are found


def _get_dimensions(model: ModelConfig) -> tuple[int, int, int]:
    """Return the width, the block count and the vocabulary size; 0 for one that has an unusual name in config.json."""
    if not model.pretrained:
        return model.width or 0, model.blocks or 0, BYTE_VOCABULARY_SIZE
    with prefix_errors("model.pretrained: "):
        config = json.loads(find_model_config(model.pretrained, model.commit).read_bytes())
    width = config.get("hidden_size") or config.get("n_embd", 0)
    blocks = config.get("num_hidden_layers") or config.get("n_layer", 0)
    return width, blocks, config.get("vocab_size", 0)


def estimate_memory(recipe: Recipe, run_count: int) -> dict[str, float]:
    """Return roughly the bytes that one run needs, by the settings that determine them."""
    width, blocks, vocabulary_size = _get_dimensions(recipe.model)
    token_count = recipe.training.batch_size * recipe.task.window
    saved_floats = 28 * blocks * width + 3 * vocabulary_size  # of each token, for the backward pass
    parameter_count = 12 * blocks * width**2 + vocabulary_size * width
    weight_copies = 1.5 if recipe.model.lora else 8  # with gradients, AdamW's moments, and a resume state
    data_paths = list_data_files(recipe.task.data_file) if recipe.task.data_file else []
    return {
        "training.batch_size or task.window": 4 * token_count * saved_floats,
        "the model's size, or set model.lora": 4 * parameter_count * weight_copies,
        "the size of task.data_file": BYTES_PER_FILE_BYTE * sum(path.stat().st_size for path in data_paths),
    }
