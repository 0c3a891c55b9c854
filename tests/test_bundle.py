"""What is made of a finished experiment: `sca.load_runs`, methods.md, `sca export` and `sca import`."""

import hashlib
import io
import json
import shutil
import tarfile
from contextlib import chdir
from pathlib import Path

import pytest
from support import build_target

import sca
from sca.cli.main import main
from sca.settings.config import load_config
from sca.settings.plugins import PLUGINS
from sca.workflow import training_jobs
from sca.workflow.job_keys import Project

CONFIG = """
scale: smoke
plugins: [../plugins/plugin.py]
recipe: {training: {steps: 8, records: 2, warmup: 0.25, hold: 0.5}}
figures: {spill: {conditions: unrelated, palette: {unrelated: red}}}
experiments:
  private: {conditions: {unrelated: {}}}
  earlier: {seeds: 1, conditions: {control: {anchor: null}}}
  mine:
    title: 5% <b> *x*
    edits: {main: {doses: 1}}
    conditions:
      swept: {sweep: {anchor.pull.cap: [0.6, null]}}
      control: {like: earlier/control}
"""
PLUGIN = """
from pathlib import Path
import helper, sca
Path("plugin-ran").touch()

@sca.table("scaled", tables="runs", reads="factor.txt")
def scale_skill(runs):
    return runs[["eem"]] * helper.parse(Path(__file__).with_name("factor.txt").read_text())
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("finished")
    files = {"study/config.yaml": CONFIG, "plugins/plugin.py": PLUGIN, "plugins/helper.py": "parse = float"}
    for name, text in (files | {"plugins/factor.txt": "2"}).items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    with chdir(root / "study"):
        build_target(Project(load_config())["mine"], "tables/scaled.csv")
        main(["export", "mine", "mine.tar.gz"])
    return root / "study"


def test_load_runs_has_the_settings_of_each_current_run(project):
    runs = sca.load_runs("mine", directory=project).set_index("condition")
    assert list(runs.index) == ["swept-cap-0.6", "swept-cap-null", "control"]
    assert list(runs["anchor"]) == [True, True, False]
    assert list(runs["anchor.pull.cap"].fillna(-1)) == [0.6, -1, -1]
    assert list(runs["training.steps"]) == [8] * 3
    model = sca.load(runs["checkpoint"]["swept-cap-0.6"])
    assert model.score()["eem"].mean() == pytest.approx(runs["eem"]["swept-cap-0.6"], abs=1e-5)
    with pytest.raises(sca.ScaError, match="runs.csv is missing, or is not current"):
        sca.load_runs("mine", directory=project, recipe={"training": {"rate": 0.02}})


def test_a_dropped_condition_has_no_row(project):
    shutil.copytree(project.parent, "copy")
    with chdir("copy/study"):
        Path("config.yaml").write_text(CONFIG.replace("sweep: {anchor.pull.cap: [0.6, null]}", ""))
        build_target(Project(load_config())["mine"], "tables/runs.csv")
        assert list(sca.load_runs("mine")["condition"]) == ["swept", "control"]


def test_methods_gives_the_real_schedule(project):
    with chdir(project):
        text = build_target(Project(load_config())["mine"], "methods.md").read_text()
    assert text.startswith(r"# Methods: 5% \<b\> \*x\*")
    assert "from 0.0001 to 0.01 by step 2, stays there until step 5, and then follows a cosine" in text
    assert all(part in text for part in ("anchor.pull.cap: 0.6", r"doses: \[1\]", "spill: 0.02", "torch 2."))


def test_an_imported_bundle_builds_the_same_tables_without_training(project, monkeypatch, capsys):
    main(["import", str(project / "mine.tar.gz"), "review"])
    assert "external/helper.py" in capsys.readouterr().out
    assert not list(Path().rglob("plugin-ran"))
    assert "unrelated" not in Path("review/config.yaml").read_text()
    PLUGINS.clear()
    monkeypatch.setattr(training_jobs, "train_into_store", None)
    with chdir("review"):
        build_target(Project(load_config())["mine"], "tables/scaled.csv")
    for name in ("results/mine/tables/runs.csv", "results/mine/tables/scaled.csv"):
        assert Path("review", name).read_bytes() == (project / name).read_bytes()
    with pytest.raises(SystemExit, match="not an empty directory"):
        main(["import", str(project / "mine.tar.gz"), "review"])


def test_an_unfinished_experiment_is_not_exported(project):
    with chdir(project), pytest.raises(SystemExit, match="2 of the 3 runs of private are not stored"):
        main(["export", "private", "private.tar.gz"])


def assert_refused(message):
    with pytest.raises(SystemExit, match=message):
        main(["import", "bad.tar.gz", "review"])
    assert list(Path().iterdir()) == [Path("bad.tar.gz")]


@pytest.mark.parametrize("fraction", [0, 0.001, 0.5, 1])
def test_a_truncated_or_corrupted_bundle_is_refused_whole(project, fraction):
    data = (project / "mine.tar.gz").read_bytes()
    index = int(fraction * (len(data) - 1))
    for damaged in (data[:index], data[:index] + bytes([data[index] ^ 0xFF]) + data[index + 1 :]):
        Path("bad.tar.gz").write_bytes(damaged)
        assert_refused("is damaged")


@pytest.mark.parametrize(
    ("name", "member_type", "listed_contents", "message"),
    [
        ("a", tarfile.REGTYPE, b"other", "does not have the listed hash"),
        ("../a", tarfile.REGTYPE, b"", "not allowed"),
        ("a", tarfile.SYMTYPE, b"", "not allowed"),
        ("Snakefile", tarfile.REGTYPE, b"", "not allowed"),
    ],
)
def test_an_invalid_entry_is_refused(name, member_type, listed_contents, message):
    hashes = {name: hashlib.sha256(listed_contents).hexdigest()}
    manifest = json.dumps({"format": 1, "experiment": "mine", "versions": {}, "files": hashes}).encode()
    members = [tarfile.TarInfo("bundle.json"), tarfile.TarInfo(name)]
    members[0].size = len(manifest)
    members[1].type = member_type
    with tarfile.open("bad.tar.gz", "w:gz") as tar:
        tar.addfile(members[0], io.BytesIO(manifest))
        tar.addfile(members[1])
    assert_refused(message)


def test_a_bundle_has_the_texts_that_are_read_and_the_commit_of_a_hub_model(monkeypatch):
    for name in ("used.csv", "unused.csv"):
        Path(name).touch()
    recipe = {"task": {"name": "text", "data_file": "../used.csv", "concept": "law"}, "model": {"pretrained": "a/b"}}
    config = {"experiments": {"mine": {"recipe": recipe, "conditions": {"anchored": None}}}}
    config["tasks"] = {"text": {"recipe": {"task": {"data_file": "../unused.csv"}}}}
    Path("study").mkdir()
    Path("study/config.yaml").write_text(json.dumps(config))
    monkeypatch.setattr("sca.cli.export._list_store_files", lambda *_, **__: ())
    monkeypatch.setattr("sca.tasks.text.settings.sources.find_model_config", lambda *_: Path("1" * 40, "config.json"))
    with chdir("study"):
        main(["export", "mine", "../mine.tar.gz"])
    main(["import", "mine.tar.gz", "review"])
    assert list(Path("review").rglob("*.csv")) == [Path("review/external/used.csv")]
    monkeypatch.setattr("sca.tasks.text.settings.sources.find_model_config", lambda *_: Path("2" * 40, "config.json"))
    with chdir("review"):
        assert load_config().get_experiment("mine").conditions["anchored"].recipe.model.commit == "1" * 40
