"""Helpers that several test files share."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import torch
from PIL import Image

import sca
from sca.cache import code, layout, plugin_code
from sca.cli.main import main
from sca.report.results import Results
from sca.settings.config import load_config
from sca.settings.files import merge_settings
from sca.tasks.colour.data.datasets import make_corpus
from sca.tasks.colour.model.reference import Sublayers
from sca.tasks.colour.settings.recipe import Run
from sca.tasks.colour.training.stack import BatchedTrainer
from sca.workflow import context, jobs, paths
from sca.workflow.job_keys import Project
from sca.workflow.plan import Plan
from sca.workflow.run_keys import RunId, parse_run_id
from sca.workflow.runner import Job

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
CPU = torch.device("cpu")
REPORT = "results/tiny/report.html"
JOB_FUNCTIONS = {rule: getattr(jobs, f"build_{rule}") for rule in ("corpus", "table", "figure", "report", "methods")}
JOB_FUNCTIONS["format_table"] = jobs.build_formatted_table
JOB_FUNCTIONS |= {rule: partial(jobs.build_holdout, rule=rule) for rule in ("holdout", "probe")}
JOB_FUNCTIONS |= {"train": jobs.train_run, "snapshot": jobs.copy_snapshot, "bake": jobs.bake_model}
KNOWN_OPS = ["mix", "lighten", "difference"]
TINY = {
    "scale": "smoke",
    "experiments": {
        "tiny": {
            "seeds": [1],
            "conditions": {"control": {"anchor": None}, "capped": {"anchor": {"pull": {"cap": 0.8}}}},
            "sections": ["task-score"],
        }
    },
}


def create_smoke_run(seed=1, **overrides):
    return Run(recipe=sca.recipe("smoke", **overrides), seed=seed)


def create_trainer(runs, sublayers=None, device=CPU):
    corpora = {run.recipe.task: make_corpus(run.recipe.task) for run in runs}
    return BatchedTrainer(runs, corpora, sublayers or Sublayers(runs[0].recipe.model), device)


def clear_fingerprints():
    code.compute_stage_fingerprint.cache_clear()
    code.compute_settings_fingerprint.cache_clear()
    plugin_code._FINGERPRINTS.clear()


def get_run_key(keys, condition, seed):
    return keys.get_checkpoint_key(RunId(keys.experiment.name, condition, str(seed)))


def _list_named_inputs(keys, rule, wildcards):
    """The inputs that rules/ declares. test_rules.py compares these with Snakemake's."""
    experiment = keys.experiment
    if rule in ("corpus", "holdout", "probe"):
        return {}
    if rule == "report":
        return {"files": paths.list_report_inputs(experiment)}
    if rule in ("format_table", "methods"):
        return {"table": [layout.get_path("table", experiment=experiment.name, name=wildcards.get("name", "runs"))]}
    if rule in ("table", "figure"):
        return {"files": paths.list_component_inputs(experiment, keys.get_component(rule, wildcards["name"]))}
    run_id = parse_run_id(wildcards)
    condition = keys.get_condition(run_id.condition)
    corpus = layout.get_path("corpus", experiment=experiment.name, task=condition.task_name)
    parent = keys.get_parent(run_id)
    checkpoint = run_id.checkpoint_path
    holdouts = paths.list_holdouts(experiment, condition)
    usual = {"checkpoint": [checkpoint], "holdouts": holdouts[:1]}
    withheld = [other.checkpoint_path for other in paths.list_null_runs(experiment, condition, run_id.seed)]
    control = [other.checkpoint_path for other in paths.list_control_runs(experiment, condition, run_id.seed)]
    removed = [checkpoint.with_name("removed.safetensors")]
    return {
        "train": {
            "corpus": [corpus],
            "probe": [corpus.with_name("probe.npz")] if "probe" in experiment.task.training_data else [],
            "parent": [parent.checkpoint_path] if parent else [],
        },
        "snapshot": {"final": [run_id.final.checkpoint_path]},
        "score": usual | {"holdouts": holdouts},
        "edit": usual | {"scores": [checkpoint.with_name("scores.parquet")]},
        "locate": usual | {"scores": [checkpoint.with_name("scores.parquet")]},
        "remove": usual | {"withheld": withheld, "corpus": [corpus]},
        "relearn": usual | {"checkpoint": removed, "withheld": withheld, "control": control},
        "bake": {"checkpoint": [checkpoint]},
        "measure": {"checkpoint": [checkpoint]},
    }[rule]


def _find_producer(path):
    candidates = [path, path.with_name(layout.CHECKPOINT_NAME)]
    if wildcards := layout.match_pattern(layout.RUN_DIRECTORY, path.parent):
        first_outputs = [paths.list_outputs(rule, wildcards)[0] for rule in paths.MEASUREMENT_RULES[:-1]]
        candidates = [*first_outputs, *candidates]
    matches = filter(None, map(paths.identify_job, candidates))
    return next(job for job in matches if path in paths.list_outputs(*job))


def list_jobs(keys, target):
    """The rule and the `Job` of each job that `target`, a path within the experiment's results, needs; in order."""
    ordered = {}

    @cache
    def visit(path):
        rule, wildcards = _find_producer(path)
        outputs = paths.list_outputs(rule, wildcards)
        if outputs[0] in ordered:
            return
        inputs = _list_named_inputs(keys, rule, wildcards)
        key = str(keys.get_key(rule, wildcards))
        names = ["measurement" if rule == "measure" else rule] if rule in ("measure", *layout.PATTERNS) else []
        named_outputs = dict(zip([*names, *(output.stem for output in outputs[len(names) :])], outputs, strict=True))
        job = Job(rule, wildcards, inputs, named_outputs, key, Path("job.log"), {}, False, Plan())
        for input_path in job.input_paths:
            visit(input_path)
        ordered[outputs[0]] = (rule, job)

    visit(Path("results", keys.experiment.name, target))
    return list(ordered.values())


def get_upstream_keys(keys, target):
    """The keys of the job that makes `target` and of all those before it. It reruns if any of them changes."""
    return [job.key for _, job in list_jobs(keys, target)]


def run_in_process(project, rule, job):
    for path in job.output_paths:
        path.parent.mkdir(parents=True, exist_ok=True)
    with patch.object(context, "load_project", lambda job: project):
        if rule in JOB_FUNCTIONS:
            JOB_FUNCTIONS[rule](job)
        else:
            jobs.measure_run(job, job.wildcards.get("name", rule))


def write_blank_figure(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".svg":
        path.write_text('<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 9 9"/>')
    else:
        Image.new("RGB", (9, 9)).save(path)


def build_target(keys, target, figures=None):
    """Make `target` in this process, which is far quicker than a Snakemake job for each file.

    Drawing takes most of the time, so the phone's layouts are left blank, as is any figure that is not in `figures`.
    """
    project = Project(keys.config)
    for rule, job in list_jobs(keys, target):
        is_skipped = rule == "figure" and figures is not None and job.wildcards["name"] not in figures
        if is_skipped or job.wildcards.get("format") == "webp":
            write_blank_figure(job.output_paths[0])
        else:
            run_in_process(project, rule, job)
    return Path("results", keys.experiment.name, target).resolve()


def build_report(name, *files, drawn_figures=None, **overrides):
    keys = Project(load_config(*files, **{"scale": "smoke", **overrides}))[name]
    return build_target(keys, "report.html", drawn_figures).parent


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {seconds} s"
        time.sleep(0.05)


class Workspace:
    """A user's project, driven through the real `snakemake`."""

    def __init__(self, path, config):
        self.path, self.config = path, config
        self.env = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}

    @classmethod
    def create(cls, path, config):
        main(["init", str(path)])
        workspace = cls(path, {})
        workspace.set(**config)
        return workspace

    def copy(self, path):
        shutil.copytree(self.path, path)
        return Workspace(path, self.config)

    def set(self, **settings):
        self.config = merge_settings(self.config, settings)
        (self.path / "config.yaml").write_text(json.dumps({"log": "full"} | self.config))

    def update_experiment(self, **experiment):
        self.set(experiments={"tiny": experiment})

    def get_source_path(self, name):
        """A file of this project's own copy of the package."""
        if not (package := self.path / "code/sca").exists():
            shutil.copytree(ROOT / "src/sca", package)
            self.env["PYTHONPATH"] = str(package.parent)
        return package / name

    def edit_source(self, name, old, new):
        text = self.get_source_path(name).read_text()
        assert old in text
        self.get_source_path(name).write_text(text.replace(old, new))

    def start(self, *arguments, cores=2, **options):
        command = [BIN / "snakemake", *(["--cores", str(cores)] if cores else []), *(arguments or [REPORT])]
        options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "start_new_session": True}
        return subprocess.Popen(command, cwd=self.path, env=self.env, text=True, **options)

    def snakemake(self, *arguments, ok=True, **options):
        process = self.start(*arguments, **options)
        output = process.communicate(timeout=900)[0]
        assert (process.returncode == 0) == ok, output
        return output

    def count_pending_jobs(self, *arguments):
        """The jobs that a call would run, by rule."""
        output = self.snakemake(*(arguments or [REPORT]), "--dry-run")
        return {rule: int(n) for rule, n in re.findall(r"^(\w+) +(\d+)$", output, re.M) if rule != "total"}

    def get_mtimes(self, pattern):
        return {path: path.stat().st_mtime_ns for path in self.path.glob(pattern)}

    def read(self, name):
        return (self.path / name).read_bytes()


def list_trained_runs(output):
    """The runs that a call's output says it trained or resumed."""
    return sorted(re.findall(r"^(?:Training|Resuming) (.+?)(?: at step [\d,]+)?, on ", output, re.M))


class FakeResults(Results):
    """An experiment whose files the test writes."""

    def __init__(self, **written):
        written = {
            "seeds": [1, 2, 3],
            "recipe": {"task": {"ops": KNOWN_OPS}},
            "edits": {"main": {"doses": [1]}},
        } | written
        super().__init__(load_config(scale="smoke", experiments={"x": written}).get_experiment("x"), [])

    def write_table(self, name, frame):
        path = Path("results/x", name if "/" in name else f"tables/{name}.csv")
        path.parent.mkdir(parents=True, exist_ok=True)
        frame.to_parquet(path) if path.suffix == ".parquet" else frame.to_csv(path, index=False)
        self.inputs.add(path)
        return frame
