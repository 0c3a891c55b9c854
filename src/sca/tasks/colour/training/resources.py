"""What the scheduler asks about runs: their memory, and which can share a stack. This imports no large library."""

from collections.abc import Hashable

from sca.tasks.colour.model.backends.limits import check_cpu_limits, check_gpu_limits
from sca.tasks.colour.settings.recipe import Recipe, Run


def get_stack_key(run: Run) -> Hashable:
    """Return a value that is equal for runs that can share a stack without losing the GPU kernels."""
    return run.stack_shape, check_gpu_limits(run.recipe)


def _estimate_run_bytes(recipe: Recipe, is_reference_backend: bool) -> dict[str, float]:
    """Return the bytes of one run's activations and weights, by the settings that determine them."""
    task, shape, training = recipe.task, recipe.model, recipe.training
    head_count = shape.width // shape.head_width
    # The floats that the backward pass needs of each token, in each block.
    if is_reference_backend:
        saved_floats = 20 * shape.width + 3 * shape.mlp_width + 3 * head_count * training.window
    else:
        saved_floats = 8 * shape.width + shape.mlp_width + head_count * task.longest_line
    if recipe.terms:  # which read every state, and mostly make a few copies of it
        saved_floats += 6 * shape.width
    floats_per_token = shape.blocks * saved_floats + 2 * task.colours
    parameter_count = shape.blocks * shape.width * (4 * shape.width + 2 * shape.mlp_width)
    copy_count = 12 + 2 * len(training.snapshots) + min(8, training.windows / 6)
    return {
        "training.windows and window, and the model's size": 4 * training.windows * training.window * floats_per_token,
        "the model's size": 4 * parameter_count * copy_count,
    }


def _estimate_corpus_bytes(recipe: Recipe) -> float:
    task = recipe.task
    clause_count = task.contexts * (sum(task.examples) / len(task.examples) + 1)
    return clause_count * (4 * len(task.ops) + 12)


def estimate_memory(recipe: Recipe, run_count: int) -> dict[str, float]:
    """Return the bytes that a stack of `run_count` runs needs on the CPU, by the settings that determine them."""
    is_reference_backend = bool(check_cpu_limits(recipe.model, recipe.training.window))
    sizes = {cause: run_count * size for cause, size in _estimate_run_bytes(recipe, is_reference_backend).items()}
    return sizes | {"task.contexts": 3 * _estimate_corpus_bytes(recipe)}  # as read, as padded and as concatenated


def estimate_reference_gpu_memory(recipe: Recipe) -> tuple[float, float]:
    """Return the bytes that a stack takes on a GPU without the kernels: for each run, and for each corpus."""
    return sum(_estimate_run_bytes(recipe, is_reference_backend=True).values()), _estimate_corpus_bytes(recipe)
