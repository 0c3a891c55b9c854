"""The import structure of the package. Every import counts, whether it is lazy, nested in a function, or neither."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest
from support import ROOT

SOURCE_ROOT = ROOT / "src"
# A layer imports only itself and the layers before it.
LAYERS = ["method", "settings", "cache", "anchoring", "report", "benchmark", "stages", "tasks", "workflow", "cli"]
# The task-free modules of `tasks`, which any layer from `settings` on may import.
TASK_INTERFACE = {"sca.tasks", "sca.tasks.protocol", "sca.tasks.checkpoint", "sca.tasks.cores"}
# Outside `tasks`, only the commands that serve one task import it.
TASKS_BY_COMMAND = {"sca.cli.ask": "colour", "sca.cli.bounds": "colour", "sca.cli.doctor": "colour"}
TASKS_BY_COMMAND["sca.cli.init"] = "generic"


def read_import_graph():
    """Map each module of the package to those of its modules that it imports."""
    paths = {}
    for path in (SOURCE_ROOT / "sca").rglob("*.py"):
        module = ".".join(path.relative_to(SOURCE_ROOT).with_suffix("").parts).removesuffix(".__init__")
        if not module.startswith("sca.project"):
            paths[module] = path
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                for alias in node.names:
                    submodule = f"{node.module}.{alias.name}"
                    graph[module].add(submodule if submodule in paths else node.module)
    return {module: imported & (paths.keys() - {"sca"}) for module, imported in graph.items() if module != "sca"}


@pytest.fixture(scope="module")
def import_graph():
    return read_import_graph()


@pytest.fixture(scope="module")
def imports(import_graph):
    return sorted((module, imported) for module in import_graph for imported in import_graph[module])


def get_layer_index(module):
    return LAYERS.index("settings" if module in TASK_INTERFACE else module.split(".")[1])


def get_task_name(module):
    is_in_task = module.startswith("sca.tasks.") and module not in TASK_INTERFACE
    return module.split(".")[2] if is_in_task else None


def test_a_layer_imports_no_later_layer(imports):
    assert [pair for pair in imports if get_layer_index(pair[1]) > get_layer_index(pair[0])] == []


def test_only_a_task_imports_its_own_subpackage(imports):
    task_imports = [(module, imported) for module, imported in imports if get_task_name(imported)]
    assert {get_task_name(imported) for _, imported in task_imports} == {"colour", "generic", "text"}
    for module, imported in task_imports:
        owner = get_task_name(module) or TASKS_BY_COMMAND.get(module)
        assert get_task_name(imported) in ((owner, "generic") if owner == "text" else (owner,)), (module, imported)


def test_modules_have_no_import_cycle(import_graph):
    assert len(list(TopologicalSorter(import_graph).static_order())) == len(import_graph)  # it raises on a cycle


def run_program(program):
    completed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr


def test_planning_loads_no_large_library_and_the_analyses_no_torch():
    run_program("""
import sys
from pathlib import Path

import sca.workflow.graph
from sca.cache import registry
from sca.settings.config import load_config
from sca.tasks.protocol import list_task_names
from sca.workflow.job_keys import Project
from sca.workflow.memory import estimate_memory_fraction

Path("texts.csv").touch()
text = {"recipe": {"task": {"name": "text", "data_file": "texts.csv", "concept": "law"}}, "conditions": {"a": {}}}
project = Project(load_config(scale="smoke", experiments={"text": text}))
for name in ("rivals", "text"):
    project.get_key("report", {"experiment": name})
    estimate_memory_fraction(project[name].experiment.recipe)
loaded = {"torch", "numpy", "pandas", "matplotlib", "transformers"} & set(sys.modules)
assert not loaded, loaded

for task_name in list_task_names():
    for kind in ("table", "figure", "section"):
        for component in registry.list_components(kind, task_name).values():
            assert callable(component.function)
            assert "torch" not in sys.modules, component.module
""")


def test_a_job_imports_no_settings_until_it_runs():
    run_program("import sys, sca.workflow.jobs; assert not {'pydantic', 'numpy'} & set(sys.modules)")
