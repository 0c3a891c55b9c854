"""The manual's examples, at `smoke` scale."""

import re
import shlex
from pathlib import Path

import pytest
import yaml
from support import ROOT, Workspace, build_report, build_target

from sca.cache import registry
from sca.cli.main import main
from sca.settings.config import load_config
from sca.settings.files import read_yaml
from sca.workflow.job_keys import Project

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def list_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.S | re.M)


def list_heading_ids(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def list_figures(report):
    return set(re.findall(r'id="figure-([\w-]+)"', report.read_text()))


def test_from_an_idea_to_a_report(tmp_path):
    project, (command,) = (
        Workspace.create(tmp_path / "project", {"scale": "smoke"}),
        list_code_blocks("experiments.md", "sh"),
    )
    (project.path / "mine.yaml").write_text(text := list_code_blocks("experiments.md", "yaml")[0])
    command = command.replace("--cores 4", "--cores 1")  # each further worker imports torch
    project.snakemake(*shlex.split(command)[1:], cores=None)
    assert len(text.splitlines()) <= 10
    expected = {
        "task-score",
        "trajectories",
        "alignment-by-slice",
        "dose-response",
        "landing",
        "confusion",
        "contrasts",
    }
    assert expected <= list_figures(project.path / "results/mine/report.html")


@pytest.mark.parametrize(("index", "figure"), [(1, "sweep"), (2, "snapshots"), (3, "landing"), (4, "mixed-counts")])
def test_further_experiments(index, figure):
    Path("my_ops.py").write_text(*list_code_blocks("experiments.md", "python"))
    Path("mine.yaml").write_text(list_code_blocks("experiments.md", "yaml")[index])
    (name,) = read_yaml(Path("mine.yaml"))["experiments"]
    assert figure in list_figures(build_report(name, "mine.yaml", drawn_figures=[figure]) / "report.html")


def test_the_api_and_the_commands(capsys):
    Path("config.yaml").write_text("scale: smoke")
    build_target(Project(load_config())["demo"], "runs/hinge/700/edits.parquet")
    names = {}
    for code in list_code_blocks("api.md", "python"):
        exec(code, names)
    assert names["states"][0].shape == (8, 24, 16)
    assert len(names["drop"]) == 7
    assert Path("mine.safetensors").exists()
    for page in ("api.md", "caching.md", "method.md"):
        for line in "".join(list_code_blocks(page, "sh")).splitlines():
            main(shlex.split(line)[1:])
            assert capsys.readouterr().out, line


@pytest.mark.parametrize("page", sorted((ROOT / "docs").glob("*.md")), ids=lambda page: page.name)
def test_the_yaml_of_the_manual_is_valid_in_a_configfile(page):
    for text in list_code_blocks(page.name, "yaml"):
        yaml.safe_load(text)  # as Snakemake does, before sca reads the file


def test_links_lead_somewhere_and_every_part_is_listed():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for target, fragment in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            assert not fragment or fragment in list_heading_ids(path), (page, target, fragment)
    listed = set(re.findall(r"`([\w-]+)`", (ROOT / "docs/experiments.md").read_text()))
    assert {*registry.list_components("section", "colour"), *registry.list_components("figure", "colour")} - {
        "published"
    } <= listed
