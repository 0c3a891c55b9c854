"""The text task's implementation of `sca.tasks.protocol.Task`."""

# ruff: noqa: F401
lazy from sca.tasks.generic.benchmark import create_adapter
lazy from sca.tasks.generic.data import write_data
lazy from sca.tasks.generic.inputs import load_for_condition, load_measurement_inputs
lazy from sca.tasks.generic.model import create_model
lazy from sca.tasks.generic.settings.edits import Edit as edit_type
lazy from sca.tasks.generic.settings.needs import NEEDS as needs
lazy from sca.tasks.generic.stacks import count_stacks, get_stack_key
lazy from sca.tasks.generic.training import build_loop, create_fork_state
lazy from sca.tasks.text.checkpoint import Checkpoint as checkpoint_type
lazy from sca.tasks.text.data import read_examples
lazy from sca.tasks.text.model import TextModel as build_model
lazy from sca.tasks.text.resources import estimate_memory
lazy from sca.tasks.text.settings.recipe import Recipe as recipe_type
lazy from sca.tasks.text.settings.recipe import Run as run_type

name = "text"
defaults: dict[str, object] = {}
component_packages = ("generic", "text")
training_data = ("corpus",)
group_column = "group"
score_column = "loss"
score_label = "loss"
higher_is_better = False
has_null_formula = False
report_module = "sca.tasks.text.analyses.page"
