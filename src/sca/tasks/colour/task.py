"""The colour task's implementation of `sca.tasks.protocol.Task`."""

# ruff: noqa: F401
lazy from sca.tasks.colour.api.model import Model as create_model
lazy from sca.tasks.colour.benchmark import create_adapter
lazy from sca.tasks.colour.data.files import write_data
lazy from sca.tasks.colour.measurements.inputs import load_for_condition, load_measurement_inputs
lazy from sca.tasks.colour.model.checkpoint import Checkpoint as checkpoint_type
lazy from sca.tasks.colour.settings.edits import Edit as edit_type
lazy from sca.tasks.colour.settings.needs import NEEDS as needs
lazy from sca.tasks.colour.settings.recipe import Recipe as recipe_type
lazy from sca.tasks.colour.settings.recipe import Run as run_type
lazy from sca.tasks.colour.training.fallback import count_stacks
lazy from sca.tasks.colour.training.fork import create_fork_state
lazy from sca.tasks.colour.training.launch import build_loop
lazy from sca.tasks.colour.training.resources import estimate_memory, get_stack_key

name = "colour"
defaults: dict[str, object] = {}
component_packages = ("colour",)
training_data = ("corpus", "probe")
group_column = "op"
score_column = "eem"
score_label = "EEM"
higher_is_better = True
has_null_formula = True
report_module = "sca.tasks.colour.analyses.page"
