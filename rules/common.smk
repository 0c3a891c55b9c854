from sca.settings.files import PROJECT
from sca.workflow.graph import get_graph

graph = get_graph(workflow, config)
config = graph.config

# Absolute, since a rule that a user's Snakefile copies or overrides would resolve a relative path from there.
SCRIPTS = PROJECT / "workflow/scripts"
ENVIRONMENT = str(PROJECT / "envs/sca.yaml")


# Permissive, so that a misspelt name reaches `graph`, which suggests the nearest valid one.
wildcard_constraints:
    experiment="[^/]+",
    task="[^/]+",
    condition="[^/]+",
    run="[^/]+(/step-[0-9]+)?",
    name="[^/]+",
    format="[^/.]+",
