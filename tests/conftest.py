import contextlib
import os
import signal
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side

import pytest
import torch
from hypothesis import settings
from support import TINY, Workspace, list_jobs, run_in_process, write_blank_figure

import sca
from sca.settings.components import DECLARED
from sca.settings.config import load_config
from sca.settings.plugins import PLUGINS
from sca.tasks.colour.settings.ops import CUSTOM_OPS
from sca.workflow.job_keys import Project

PHONE_FIGURES = ("cleaner", "before-after", "spill-map", "confusion", "leak", "rivals")  # the most crowded

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Under nohup it is ignored, and so would it be by the calls that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _own_plugins():
    yield
    for registry in (CUSTOM_OPS, PLUGINS, *DECLARED.values()):
        registry.clear()


@pytest.fixture
def fresh(tmp_path):
    """A new project with the tiny experiment."""
    return Workspace.create(tmp_path / "project", TINY)


@pytest.fixture(scope="session")
def _built(tmp_path_factory):
    workspace = Workspace.create(tmp_path_factory.mktemp("built") / "project", TINY)
    workspace.snakemake()
    return workspace


@pytest.fixture
def built(_built, tmp_path):
    """A project whose tiny report is up to date."""
    return _built.copy(tmp_path / "project")


@pytest.fixture(scope="module")
def parent():
    """A control for an objective to start from."""
    return sca.train(sca.recipe("smoke", anchor=None), 1)


@pytest.fixture(scope="session")
def shipped_reports(tmp_path_factory):
    """Build the shipped experiments with the steps of `smoke` but the published task, so published values apply."""
    coarse = {"levels": 3, "share": 0.4, "noise": 0, "rate": 1}
    settings = {"scales": {"smoke": {"task": {"levels": 6}, "training": {"coarse": coarse, "steps": 16}}}}
    settings["experiments"] = {name: {"seeds": [700, 701]} for name in ("seeds", "recipes", "baselines")}
    with contextlib.chdir(tmp_path_factory.mktemp("shipped")):
        project = Project(load_config(scale="smoke", **settings))
        plotted_figures = set()
        for name in ("ex2.2.22", "ex2.2.18", "seeds", "recipes", "baselines"):
            for rule, job in list_jobs(project[name], "report.html"):
                figure = (job.wildcards.get("name"), job.wildcards.get("format"))
                is_unused_layout = figure[1] == "webp" and figure[0] not in PHONE_FIGURES
                # Plotting takes most of the time, so each figure is plotted for only the first experiment that has it.
                if rule == "figure" and (figure in plotted_figures or is_unused_layout):
                    write_blank_figure(job.output_paths[0])
                else:
                    run_in_process(project, rule, job)
                plotted_figures.add(figure)
        return {path.name: path.resolve() for path in Path("results").iterdir()}
