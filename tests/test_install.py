"""The package as users install it, away from this checkout. Its dependencies come from this environment."""

import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from packaging.requirements import Requirement
from support import ROOT, Workspace, list_trained_runs

from sca.settings.files import read_yaml

# In one process, which is far quicker than Snakemake. None in `sys.modules` makes an import fail.
BUILD_WITHOUT_HF = """
import sys

sys.modules |= dict.fromkeys(["transformers", "peft", "tokenizers", "huggingface_hub"])
from support import Project, build_target, load_config, main

build_target(Project(load_config())["digits"], "tables/runs.csv")
main(["status"])  # resolves every shipped experiment
"""


def pip(*arguments):
    subprocess.check_call([sys.executable, "-m", "pip", "--quiet", *arguments, "--no-deps"])


def reuse_compiled_kernels(site_directory):
    """Copy Numba's cache, which takes over a minute to fill. It is valid for sources with the same timestamps."""
    source, destination = (root / "sca/tasks/colour/model/backends" for root in (ROOT / "src", site_directory))
    for path in source.glob("*.py"):
        shutil.copystat(path, destination / path.name)
    (destination / "__pycache__").mkdir(exist_ok=True)
    for path in source.glob("__pycache__/*.nb[ic]"):
        shutil.copy(path, destination / "__pycache__")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The wheel, which is installed in the directory `site` beside it."""
    directory = tmp_path_factory.mktemp("wheel")
    pip("wheel", ROOT, "--wheel-dir", directory)
    (path,) = directory.glob("*.whl")
    pip("install", path, "--target", directory / "site")
    reuse_compiled_kernels(directory / "site")
    return path


@pytest.fixture
def project(wheel, tmp_path):
    """A project that `sca init` of the installed wheel has written."""
    site_directory = wheel.with_name("site")
    project = Workspace(tmp_path / "project", {})
    project.env["PYTHONPATH"] = str(site_directory)
    command = [sys.executable, "-c", "import sca; print(sca.__file__)"]
    assert subprocess.check_output(command, env=project.env, text=True).startswith(str(site_directory))
    subprocess.check_call([site_directory / "bin/sca", "init", project.path], env=project.env)
    return project


def test_a_project_on_the_installed_wheel_follows_the_page_on_extending(project):
    assert project.count_pending_jobs("results/ex2.2.22/report.html", "--config", "scale=smoke")["train"] == 44

    page = (ROOT / "docs/extending.md").read_text()
    plugin, config, rule, command = (
        re.search(rf"```{kind}\n(.*?)```", page, re.S)[1] for kind in ("python", "yaml", "snakemake", "sh")
    )
    (project.path / "mine.py").write_text(plugin)
    (project.path / "config.yaml").write_text(config.replace("1..2", "1"))
    (project.path / "Snakefile").write_text(project.read("Snakefile").decode() + rule)
    command = command.replace("--cores 4", "--cores 1")  # each further worker imports torch
    arguments = [*command.split()[1:], "--config", "scale=smoke", "log=full"]
    figures = [f"results/mine/figures/lean.{kind}" for kind in ("png", "pdf")]
    assert len(list_trained_runs(project.snakemake(*arguments[:2], *figures, *arguments[2:], cores=None))) == 5
    assert [project.read(figure)[:4] for figure in figures] == [b"\x89PNG", b"%PDF"]
    report = re.sub(r"</?a\b[^>]*>", "", project.read("results/mine/report.html").decode())
    for words in ("Does each op come out alone?", 'id="figure-take-up"', "of 5 runs, some token"):
        assert words in report
    assert set(pd.read_csv(project.path / "results/mine/tables/criteria.csv")["edit"]) == {"main", "commas", "lighten"}
    assert len(pd.read_csv(project.path / "results/mine/tables/best.csv")) == 1
    (project.path / "mine.py").write_text(plugin.replace("stripplot", "boxplot"))
    assert project.count_pending_jobs(*arguments) == {"figure": 2, "report": 1}


def test_the_manuals_task_runs_on_the_installed_wheel_without_the_hf_extra(project):
    task_page = (ROOT / "docs/extending.md").read_text(encoding="utf-8").partition("## A task of your own")[2]
    plugin, config = (re.search(rf"```{kind}\n(.*?)```", task_page, re.S)[1] for kind in ("python", "yaml"))
    assert len((plugin + config).splitlines()) < 60
    (project.path / "digits.py").write_text(plugin)
    (project.path / "config.yaml").write_text(
        config + "    seeds: 1\ntasks: {digits: {recipe: {training: {steps: 300}}}}\n"
    )
    project.env["PYTHONPATH"] += f":{ROOT / 'tests'}"
    subprocess.check_call([sys.executable, "-c", BUILD_WITHOUT_HF], cwd=project.path, env=project.env)
    runs = pd.read_csv(project.path / "results/digits/tables/runs.csv", index_col="condition")
    assert runs.loc["control", "skill"] > 0.9
    assert runs.loc["anchored", "increase"] > max(0.5, 5 * runs.loc["anchored", "null_increase"])


def test_a_git_url_gives_the_same_wheel(wheel, tmp_path):
    ignored = shutil.ignore_patterns(".*", "results", "__pycache__")
    shutil.copytree(ROOT, tmp_path / "repository", symlinks=True, ignore=ignored)
    for command in ("init -q", "add .", "-c user.name=a -c user.email=a@example.org commit -qm all"):
        subprocess.check_call(["git", *command.split()], cwd=tmp_path / "repository")
    pip("wheel", f"git+{(tmp_path / 'repository').as_uri()}", "--wheel-dir", tmp_path / "from-git")
    listings = [
        {f.filename: f.CRC for f in zipfile.ZipFile(w).infolist()} for w in (wheel, tmp_path / "from-git" / wheel.name)
    ]
    assert listings[0] == listings[1]


def test_every_dependency_is_pinned_at_its_lower_bound():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pins = map(Requirement, read_yaml(ROOT / "envs/sca.yaml")["dependencies"][-1]["pip"])
    pinned_versions = {pin.name.lower(): next(iter(pin.specifier)).version for pin in pins}
    for requirement in map(Requirement, declared):
        (lower_bound,) = (clause.version for clause in requirement.specifier if clause.operator == ">=")
        assert pinned_versions[requirement.name].startswith(f"{lower_bound}.")


def run_make_setup(python):
    for name in ("Makefile", "pyproject.toml", "envs/sca.yaml"):
        Path(name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, name)
    # MAKE=true leaves out the installation of the libraries.
    return subprocess.run(["make", "setup", f"PYTHON={python}", "MAKE=true"], capture_output=True, text=True)


def test_setup_refuses_an_older_python_before_it_makes_anything(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 14, 8)")
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nPYTHONPATH={tmp_path} exec {sys.executable} "$@"')
    python.chmod(0o755)
    result = run_make_setup(python)
    assert result.returncode and "sca needs Python 3.15 or newer" in result.stderr
    assert not Path(".venv").exists()


def test_setup_replaces_a_virtual_environment_only_if_another_python_made_it():
    Path(".venv/bin").mkdir(parents=True)
    Path(".venv/bin/python").write_text("#!/bin/sh\necho '(3, 11) /usr'")
    Path(".venv/bin/python").chmod(0o755)
    for is_kept in (False, True):
        Path(".venv/.installed").touch()
        assert run_make_setup(sys.executable).returncode == 0
        assert Path(".venv/.installed").exists() == is_kept
