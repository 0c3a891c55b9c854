"""Looking after a store and a results folder: pruning, damage and sharing."""

import json
import os
import re
import shutil
import stat
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import ROOT, TINY, build_report, build_target, create_smoke_run, list_trained_runs
from test_unreadable import deny_access

import sca
from sca.cache import stamps
from sca.cache.inventory import list_items
from sca.cache.keys import Key
from sca.cache.store import MANIFEST, Store, hash_inputs
from sca.cli import store as store_command
from sca.cli.main import main
from sca.settings.config import load_config
from sca.tasks.colour.model.checkpoint import Checkpoint
from sca.workflow import importer, paths
from sca.workflow.job_keys import Project
from sca.workflow.run_keys import RunId

KEY = Key("0" * 16, "1" * 16)
CHECKPOINT = Path("results/tiny/runs/capped/1/checkpoint.safetensors")


@pytest.fixture
def project(built, monkeypatch):
    """In a project with 7 stored entries, whose store knows of no other."""
    monkeypatch.chdir(built.path)
    shutil.rmtree(".store/projects")
    return built


def prune_and_count(*arguments):
    main(["store", "prune", "--yes", *arguments])
    return len(list(Path(".store").glob(f"*/*/{MANIFEST}")))


def test_prune_shows_first_and_keeps_what_any_scale_uses(project, capsys):
    shutil.rmtree("results")
    project.update_experiment(conditions={"capped": {"seeds": [2]}})
    project.set(scale="quick")
    main(["store", "prune"])
    assert "3 unused" in capsys.readouterr().out
    assert len(project.get_mtimes(".store/train/*")) == 2
    assert prune_and_count() == 4
    main(["status", "tiny", "--scale", "smoke"])
    pattern = r"1 stored, 1 pending; 1 to train, and about \d+ s to .*\n  control  stored 1\n  capped   pending 2"
    assert re.search(pattern, capsys.readouterr().out)


def test_prune_keeps_what_any_one_config_uses(project):
    shutil.rmtree("results")
    Path("config.yaml").rename("tiny.yaml")
    Path("other.yaml").write_text("recipe: {task: {op_noise: 0.2}}")
    Path("deep.yaml").write_text("experiments: {deep: {conditions: {a: {anchor: {pull: {slices: [4]}}}}}}")
    assert prune_and_count("--configfile", "tiny.yaml", "--configfile", "other.yaml", "deep.yaml") == 7
    Path("tiny.yaml").write_text(json.dumps(TINY).replace("cap", "kap"))
    with pytest.raises(SystemExit, match="unknown setting 'kap'"):
        prune_and_count("--configfile", "tiny.yaml")


def test_prune_allows_a_recipe_that_shipped_experiments_do_not_fit_but_no_mistake(project):
    shutil.rmtree("results")
    Path("shallow.yaml").write_text("recipe: {model: {blocks: 1}}")
    assert prune_and_count("--configfile", "shallow.yaml") == 7
    Path("config.yaml").write_text("gates: {spil: 0.1}")
    with pytest.raises(SystemExit, match="unknown setting 'spil'"):
        prune_and_count()


def test_prune_keeps_what_the_results_of_any_project_use(project, tmp_path):
    Path("config.yaml").unlink()
    assert prune_and_count() == 7
    shutil.move("results", tmp_path / "results")
    Store(Path(".store")).add_project(tmp_path)
    assert prune_and_count() == 7
    shutil.rmtree(tmp_path / "results")
    assert prune_and_count() == 1  # the corpus, which the shipped experiments use too


def test_prune_keeps_the_runs_that_keep_stored_runs_would_use(project):
    shutil.rmtree("results")
    for run in list(Path(".store/train").iterdir()):
        run.rename(run.with_name(run.name[:17] + "0" * 16))  # as if earlier code had trained it
    assert prune_and_count() == 7


def test_files_of_a_renamed_condition_are_listed_and_removed(project, capsys):
    main(["results"])
    assert capsys.readouterr().out == "0 files are left over.\n"
    Path("config.yaml").write_text(json.dumps(TINY).replace("capped", "renamed"))
    (notes := Path("results/tiny/runs/capped/1/notes.txt")).write_text("mine")
    kept = project.get_mtimes("results/tiny/runs/control/1/*")
    main(["results"])
    assert "results/tiny/runs/capped/1/scores.parquet\n" in capsys.readouterr().out
    main(["results", "prune", "--yes"])
    assert list(notes.parent.iterdir()) == [notes]
    assert project.get_mtimes("results/tiny/runs/control/1/*") == kept


def write_files(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")


def read_files(directory, pattern="**/*"):
    return {path: path.read_bytes() for path in Path(directory).glob(pattern) if path.is_file()}


def test_prune_deletes_only_what_sca_wrote():
    store = create_store_with_entry()
    Path("config.yaml").write_text("store: store")
    for _ in range(2):
        store.invalidate_entry("train", KEY)
        with store.write_entry("train", KEY) as directory:
            write_files(directory / "a")
    assert len(store.list_replaced(KEY)) == 2
    names = ["train/cats/1.jpg", "scratch/notes.txt", "resume/cv.pdf", "replaced/old/a", "projects/agenda.txt"]
    names += [f"train/{KEY}/notes.txt", f"score/{KEY}/a", f"scratch/{KEY}.copy/a", "edit/photos/manifest.json"]
    user_files = {Path("store", name) for name in names}
    write_files(*user_files, f"store/scratch/{KEY}.a1_b2c3d/entry/a", f"store/resume/.{KEY}.123.partial")
    assert store.find_entry("train", KEY)
    main(["store", "prune", "--yes"])
    assert set(read_files("store")) == user_files | {Path(f"store/locks/{KEY}")}


def test_prune_keeps_the_resume_state_and_parent_of_a_run_that_no_config_names():
    store = create_store_with_entry()
    Path("config.yaml").write_text("store: store")
    about = {"step": 5, "diverged": False, "sources": hash_inputs([store.find_entry("train", KEY) / "a"])}
    with store.write_file("resume", str(Key("2" * 16, "3" * 16))) as path:
        Checkpoint(create_smoke_run(), {}, about).save(path)
    expected = read_files("store")
    main(["store", "prune", "--yes"])
    assert read_files("store") == expected


@pytest.mark.parametrize("denied_path", ["store/projects", "other", "other/results", "disk", "disk/t/runs", None])
def test_unreadable_or_unmounted_results_are_an_error(monkeypatch, denied_path):
    monkeypatch.setattr(store_command, "resolve_possible_experiments", lambda files: [])
    store = create_store_with_entry()
    store.add_project(Path("other"))
    write_files("disk/t/runs/a", "other/results/notes.txt")
    Path("other/results/t").symlink_to("../../disk/t" if denied_path else "../../unmounted/t")
    with deny_access(Path(denied_path or "disk")), pytest.raises(sca.ScaError, match="cannot determine which entries"):
        store_command.find_users(store, [])


def test_results_copied_without_their_store_survive_a_build_with_other_settings(project, capsys):
    expected = CHECKPOINT.read_bytes()
    shutil.rmtree(".store")
    shutil.rmtree(".snakemake")
    main(["status", "tiny"])
    assert "2 stored, 0 pending\n" in capsys.readouterr().out
    project.update_experiment(conditions={"capped": {"training": {"steps": 2}}})
    assert list_trained_runs(project.snakemake(CHECKPOINT)) == ["capped/1"]
    assert expected in read_files(".store/train").values()


def test_a_run_that_differs_from_the_stored_one_is_stored_before_it_is_replaced(project):
    stored = CHECKPOINT.read_bytes()
    checkpoint = Checkpoint.load(CHECKPOINT)
    checkpoint.about["device"] = "a colleague's GPU"
    checkpoint.save(CHECKPOINT)
    copied = CHECKPOINT.read_bytes()
    assert list_trained_runs(project.snakemake(CHECKPOINT)) == []
    assert CHECKPOINT.read_bytes() == stored
    assert copied in read_files(".store/replaced").values()


def test_imported_runs_equal_the_original_entries_with_forks_and_snapshots_and_without_stamps(fresh, monkeypatch):
    conditions = {
        "parent": {"training": {"snapshots": [0.5]}},
        "fork": {"from": {"condition": "parent", "snapshot": 0.5}},
    }
    fresh.set(experiments={"t": {"seeds": [1], "conditions": conditions}})
    monkeypatch.chdir(fresh.path)
    artifacts = Project(load_config())["t"]
    fork_path = build_target(artifacts, "runs/fork/1/checkpoint.safetensors")
    expected = read_files(".store/train")
    shutil.rmtree(".store")
    stamps.get_stamp_path(fork_path).unlink()
    fork_path.with_name("trajectory.csv").write_text("edited")
    importer.import_unknown_runs(artifacts.store)
    actual = read_files(".store/train")
    assert set(actual) == set(expected)
    for path, contents in expected.items():
        parse = json.loads if path.name == MANIFEST else bytes  # a manifest lists its files in any order
        assert parse(actual[path]) == parse(contents)

    fork = RunId("t", "fork", "1")
    shutil.rmtree(artifacts.get_parent(fork).checkpoint_path.parent)
    shutil.rmtree(".store")
    importer.import_unknown_runs(artifacts.store)
    assert not artifacts.is_trained(fork)
    assert "--forcerun results/t/runs/parent/1/" in fresh.snakemake(fork.checkpoint_path, ok=False)


def test_results_prune_stores_runs_first_and_keeps_modified_files(project):
    expected = CHECKPOINT.read_bytes()
    shutil.rmtree(".store")
    Path("config.yaml").write_text(json.dumps(TINY).replace("capped", "renamed"))
    write_files(modified_path := CHECKPOINT.with_name("distance.csv"))
    main(["results", "prune", "--yes"])
    assert list(CHECKPOINT.parent.iterdir()) == [modified_path]
    assert expected in read_files(".store/train").values()


def test_results_names_a_figure_from_another_scale(project, capsys):
    path = Path("results/tiny/figures/task-score.pdf")
    write_files(path)
    key = Project(load_config(scale="quick")).get_key(*paths.identify_job(path))
    stamps.write_stamp([path], key, [Path("results/tiny/tables/runs.csv")], {})
    main(["results"])
    assert re.findall(r"(\S+) is stale", capsys.readouterr().out) == [str(path)]


@pytest.mark.parametrize("command", ["status", "store", "results"])
def test_outside_a_project_there_is_nothing_to_count(command):
    with pytest.raises(SystemExit, match="is not a project"):
        main([command])


def test_snakemakes_config_flag_is_not_taken_for_a_file(capsys):
    with pytest.raises(SystemExit):
        main(["status", "--config", "scale=quick"])
    assert "sca has no --config" in capsys.readouterr().err


def create_store_with_entry(mode=0o755):
    Path("store").mkdir()
    Path("store").chmod(mode)
    store = Store(Path("store"))
    with store.create_lock(KEY), store.write_entry("train", KEY) as directory:
        for name in "ab":
            (directory / name).write_text(name)
    return store


@pytest.mark.parametrize(
    "manifest",
    [b"", b"[]", b"3", b"null", b"\xff", b'{"files": []}', b'{"files": {}, "made_from": ""}', b'{"files": 1}'],
)
def test_an_entry_with_a_damaged_manifest_is_absent(manifest):
    store = create_store_with_entry()
    (store.find_entry("train", KEY) / MANIFEST).write_bytes(manifest)
    assert store.find_entry("train", KEY) is None


def test_reading_an_entry_writes_nothing_to_the_store():
    store = create_store_with_entry()
    shutil.rmtree("store/locks")
    before = sorted(Path("store").rglob("*"))
    assert (store.find_entry("train", KEY) / "b").read_text() == "b"
    assert sorted(Path("store").rglob("*")) == before


@pytest.mark.parametrize(("mode", "umask"), [(0o2775, 0o077), (0o700, 0o002)])
def test_what_a_store_holds_is_as_open_as_the_store(mode, umask):
    usual = os.umask(umask)
    try:
        create_store_with_entry(mode).add_project(Path.cwd())
    finally:
        os.umask(usual)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in Path("store").rglob("*")}
    assert modes == {(True, mode), (False, mode & 0o666)}


@pytest.mark.parametrize("version", ["0.2.0", "0.3.0"])
def test_a_store_and_checkpoints_that_a_release_wrote_open_whole(version):
    subprocess.run(["tar", "-xf", ROOT / f"tests/store-{version}.tar.xz"], check=True)
    store = Store(Path(".store"))
    entries = list(list_items(store))
    assert {kind for kind, _, _ in entries} == {"corpus", "train", "score", "edit"}
    assert all(store.find_entry(kind, Key(*key.split("-")), None) for kind, key, _ in entries)
    stored = {path: path.read_bytes() for path in Path(".store").glob("*/*/*")}
    their_scores = [pd.read_parquet(path)["eem"] for path in Path(".store").glob("score/*/scores.parquet")]
    checkpoints = list(Path(".store").glob("train/*/*.safetensors"))
    assert len(checkpoints) == 3
    for model in map(sca.load, checkpoints):
        assert model.about["versions"]["sca"] == version
        assert sum(np.allclose(model.score()["eem"], theirs, atol=1e-6) for theirs in their_scores) == 1

    directory = build_report("old", Path("mine.yaml"), keep_stored_runs=True)
    assert {path.read_bytes() for path in directory.rglob("*.safetensors")} == {stored[path] for path in checkpoints}
    main(["store", "prune", "--yes", "--configfile", "mine.yaml"])
    assert all(path.read_bytes() == stored[path] for path in checkpoints)
