"""Each stage is traced as it runs. Every function of sca or of a plugin that it executes must be in its job's key."""

import ast
import inspect
import sys
import traceback
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
from support import clear_fingerprints, list_jobs, run_in_process, write_blank_figure

from sca.cache import code, plugin_code, sources, stamps
from sca.settings.config import load_config
from sca.workflow import jobs, trainer
from sca.workflow.job_keys import Project

TOOL_ID = 3
STAGE_FUNCTIONS = ("write_data_file", "measure_checkpoint", "write_table", "write_figure", "write_report")
# All that may run outside a key. It is listed here and not imported, so that a new exemption has to be made twice.
EXEMPT_MODULES = {
    "sca",  # looks up the public names; a key holds the module that each one resolves to
    "sca.cache.backends",
    "sca.cache.code",
    "sca.cache.locks",
    "sca.cache.outline",
    "sca.cache.sources",
    "sca.settings.errors",
    "sca.settings.file_access",
    "sca.tasks.colour.model.backends.dispatch",
    "sca.tasks.colour.model.backends.limits",
    "sca.tasks.colour.training.provenance",
    "sca.workflow.devices",  # counts the cores, on which no result depends; see test_coarse.py
}
PLUGIN = """
import matplotlib.pyplot as plt
import pandas as pd
import helper
import sca

@sca.term("sparse")
def compute_sparsity(states, batch, strength: float = 0.01):
    return helper.scale(strength) * states.abs().mean() * len(batch.task.hsv_ops)

@sca.objective("plain")
def compute_plain_loss(step):
    return step.loss(step.lines)

@sca.removal("nothing")
def remove_nothing(model, labelled):
    return model

@sca.measurement("lean")
def measure_lean(model):
    return pd.DataFrame({"lean": [helper.scale(model.score()["eem"].mean())]})

@sca.table("most-lean", tables="lean")
def compute_most_lean(lean, results):
    return lean.assign(concept=results.experiment.get_main_concept(results.experiment.conditions["control"]))

@sca.figure("lean", tables="most-lean")
def plot_lean(table):
    figure, ax = plt.subplots()
    ax.plot(table["lean"])
    return figure

@sca.section("leaning", tables="most-lean", figures="lean")
def render_leaning(table):
    return f"{len(table)} runs."
"""
COLOUR_EXPERIMENT = {
    "seeds": [1],
    "recipe": {"task": {"ops": ["mix", "lighten", "difference"]}, "training": {"steps": 8, "records": 2}},
    "conditions": {
        "control": {"anchor": None, "training": {"snapshots": [0.5]}},
        "anchored": {
            "labels": 0.5,
            "anchor": {"edit_aware": {}},
            "terms": {"sparse": {}},
            "training": {"coarse": {"levels": 2, "share": 0.5, "noise": 0, "rate": 1}},
        },
        "fork": {
            "from": {"condition": "anchored", "edit": "main"},
            "anchor": None,
            "labels": 0.5,
            "objective": "plain",
        },
        "rmu": {"from": "control", "anchor": None, "labels": 0.5, "objective": "rmu", "removal": "nothing"},
        "leace": {"anchor": None, "labels": 0.5, "removal": "leace"},
    },
    "sections": ["design", "edit", "spill-map", "rivals", {"relearning": {"conditions": ["leace"]}}, "leaning"],
}
TEXT_EXPERIMENT = {
    "seeds": [1],
    "recipe": {"task": {"name": "text", "data_file": "texts.csv", "concept": "a"}, "training": {"steps": 4}},
    "conditions": {
        "control": {"anchor": None},
        "withheld": {"anchor": None, "task": {"withhold": "a"}},
        "anchored": {},
    },
    "sections": ["edit", "generations", "texts", "relearning"],
}


def get_module_name(filename):
    """Return the name under which a closure holds the file, or None if it is a library's."""
    path = Path(filename)
    if path.is_relative_to(sources.SOURCE_ROOT / "sca"):
        return ".".join(path.relative_to(sources.SOURCE_ROOT).with_suffix("").parts).removesuffix(".__init__")
    return {Path.cwd() / "mine.py": plugin_code.PLUGIN_MODULE, Path.cwd() / "helper.py": "helper"}.get(path)


def is_importing_or_hashing():
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = get_module_name(frame.f_code.co_filename)
        if module == "sca.cache.code" or (module and frame.f_code.co_name == "<module>"):
            return True
    return False


class StageTracer:
    """Collects the code objects that start within the functions that it wraps, on any thread."""

    def __init__(self):
        self.executed = set()

    def on_start(self, code_object, _offset):
        if get_module_name(code_object.co_filename) not in (None, *EXEMPT_MODULES):
            if is_importing_or_hashing():
                return None
            self.executed.add(code_object)
        return sys.monitoring.DISABLE

    @contextmanager
    def set_enabled(self, is_enabled):
        previous_events = sys.monitoring.get_events(TOOL_ID)
        sys.monitoring.set_events(TOOL_ID, sys.monitoring.events.PY_START if is_enabled else 0)
        yield
        sys.monitoring.set_events(TOOL_ID, previous_events)

    def wrap(self, stage):
        def run_stage(*arguments):
            sys.monitoring.restart_events()
            with self.set_enabled(True):
                return stage(*arguments)

        return run_stage


@pytest.fixture
def tracer(monkeypatch):
    tracer = StageTracer()
    sys.monitoring.use_tool_id(TOOL_ID, "test")
    sys.monitoring.register_callback(TOOL_ID, sys.monitoring.events.PY_START, tracer.on_start)
    for name in STAGE_FUNCTIONS:
        monkeypatch.setattr(jobs, name, tracer.wrap(getattr(jobs, name)))
    monkeypatch.setattr(trainer, "train_runs", tracer.wrap(trainer.train_runs))
    # The monitor is the workflow's callback. This replacement calls back into the stage, as saving a state does.
    monkeypatch.setattr(trainer._StackMonitor, "on_step", lambda self, loop, get_resume_states: get_resume_states())
    yield tracer
    sys.monitoring.free_tool_id(TOOL_ID)


def clear_caches():
    """Clear the package's caches, or a job would skip the functions that an earlier one has run."""
    for name, module in list(sys.modules.items()):
        is_slow_to_fill = name == "sca.cache.store" or name in EXEMPT_MODULES
        if name.startswith("sca.") and not is_slow_to_fill:
            for value in vars(module).values():
                if type(value) is type(parse_file) and value.__module__ == name:
                    value.cache_clear()


def list_key_closures(config, rule, job):
    """Return the closures that are really hashed for the key of `job`, and for the backends in its stamp."""
    closures = []
    compute_fingerprint = code.Closure.compute_fingerprint
    clear_fingerprints()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            code.Closure, "compute_fingerprint", lambda self: closures.append(self) or compute_fingerprint(self)
        )
        assert str(Project(config).get_key(rule, job.wildcards)) == job.key
        assert code.are_fingerprints_current(stamps.read_stamp(job.output_paths[0])["backends"])
    return closures


@cache
def parse_file(filename):
    return ast.parse(Path(filename).read_text())


def find_enclosing_statement(body, line):
    return next((statement for statement in body if line <= statement.end_lineno), None)


def is_counted(code_object, closure):
    """Return whether `closure` counts the method or else the top-level statement that holds `code_object`."""
    module = get_module_name(code_object.co_filename)
    if module not in closure.outlines:
        return False
    statement = find_enclosing_statement(parse_file(code_object.co_filename).body, code_object.co_firstlineno)
    uncounted = {(definition.name, definition.is_method) for definition in closure.uncounted[module].values()}
    if isinstance(statement, ast.ClassDef):
        member = find_enclosing_statement(statement.body, code_object.co_firstlineno)
        method = (getattr(member, "name", None), True)
        if method in {(definition.name, definition.is_method) for definition in closure.outlines[module]}:
            return method not in uncounted
    targets = getattr(statement, "targets", [getattr(statement, "target", None)])
    name = getattr(statement, "name", None) or getattr(targets[0], "id", None)
    return (name, False) not in uncounted


def trace_jobs(tracer, experiment, target):
    """Build `target`. Return the rules that ran traced code, and each function that ran outside its job's key."""
    Path("mine.py").write_text(PLUGIN)
    Path("helper.py").write_text("def scale(value):\n    return 2 * value\n")
    rows = [f"{group} text number {index},{group}\n" for group in "ab" for index in range(40)]
    Path("texts.csv").write_text("text,group\n" + "".join(rows))
    config = load_config(scale="smoke", plugins=["mine.py"], experiments={"mine": experiment})
    project = Project(config)
    traced_rules = set()
    unkeyed_functions = set()
    for rule, job in list_jobs(project["mine"], target):
        if job.wildcards.get("format") == "webp":  # the same code draws the SVG
            write_blank_figure(job.output_paths[0])
            continue
        tracer.executed.clear()
        clear_caches()
        run_in_process(project, rule, job)
        closures = list_key_closures(config, rule, job)
        for code_object in tracer.executed:
            traced_rules.add(rule)
            if not any(is_counted(code_object, closure) for closure in closures):
                unkeyed_functions.add(f"{rule}: {get_module_name(code_object.co_filename)}.{code_object.co_qualname}")
    return traced_rules, unkeyed_functions


@pytest.fixture(autouse=True)
def _restore_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "helper", raising=False)
    yield
    sys.modules.pop("helper", None)


def test_the_stages_of_the_colour_task_run_only_what_their_keys_cover(tracer):
    traced_rules, unkeyed_functions = trace_jobs(tracer, COLOUR_EXPERIMENT, "report.html")
    assert not unkeyed_functions, "\n".join(sorted(unkeyed_functions))
    measurement_rules = {"score", "edit", "locate", "remove", "relearn", "measure"}
    assert traced_rules == {"corpus", "holdout", "probe", "train", *measurement_rules, "table", "figure", "report"}


def test_the_stages_of_the_text_task_run_only_what_their_keys_cover(tracer):
    traced_rules, unkeyed_functions = trace_jobs(tracer, TEXT_EXPERIMENT, "report.html")
    assert not unkeyed_functions, "\n".join(sorted(unkeyed_functions))
    assert traced_rules == {"corpus", "train", "measure", "remove", "relearn", "table", "figure", "report"}


def test_the_trace_reports_a_module_a_method_and_a_backend_that_a_key_lacks(tracer, monkeypatch):
    is_counted_in_closure = code.Closure.is_counted
    find_outline = code.Closure.find_outline
    monkeypatch.setattr(
        code.Closure,
        "is_counted",
        lambda self, module, definition: (
            definition.name != "total_steps" and is_counted_in_closure(self, module, definition)
        ),
    )
    monkeypatch.setattr(
        code.Closure,
        "find_outline",
        lambda self, module: None if module == "sca.method.terms" else find_outline(self, module),
    )
    monkeypatch.setattr("sca.tasks.colour.model.backends.dispatch.record_backend", lambda module: None)
    clear_fingerprints()
    try:
        _, unkeyed_functions = trace_jobs(tracer, COLOUR_EXPERIMENT, "runs/anchored/1/checkpoint.safetensors")
    finally:
        clear_fingerprints()
    report = "\n".join(unkeyed_functions)
    assert "train: sca.tasks.colour.settings.recipe.TrainingConfig.total_steps" in report
    assert "train: sca.method.terms." in report
    assert "train: sca.tasks.colour.model.backends.cpu.CpuSublayers." in report
