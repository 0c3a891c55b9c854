"""Interruptions, damage and bad input, through the real `snakemake`."""

import os
import re
import resource
import signal

import numpy as np
import pytest
import torch
from support import CPU, REPORT, TINY, Workspace, create_smoke_run, list_trained_runs, wait_until

import sca
from sca.tasks.colour.model.checkpoint import Checkpoint
from sca.tasks.colour.training.launch import build_loop
from sca.workflow.checks import check_arguments
from sca.workflow.errors import INTERRUPTED_MESSAGE

CHECKPOINTS = [f"results/tiny/runs/{name}/1/checkpoint.safetensors" for name in ("capped", "control")]


def load_weights(workspace, name=CHECKPOINTS[0]):
    return Checkpoint.load(workspace.path / name).arrays["weights"]


def test_an_interrupted_stack_resumes_and_ends_on_the_bits_of_a_lone_unbroken_run(fresh):
    fresh.update_experiment(recipe={"training": {"steps": 2500}})
    fresh.set(stack_size=2)
    for stop in (signal.SIGINT, signal.SIGKILL, signal.SIGTERM):
        before, process = fresh.get_mtimes(".store/resume/[0-9a-f]*"), fresh.start(*CHECKPOINTS)

        def saved(before=before):
            now = fresh.get_mtimes(".store/resume/[0-9a-f]*")
            return len(now) == 2 and not set(now.items()) & set(before.items())

        wait_until(saved)
        os.killpg(process.pid, stop)
        output = process.communicate()[0]
        if stop == signal.SIGINT:
            assert output.endswith(INTERRUPTED_MESSAGE + "\n") and process.returncode != 0
        assert "Traceback" not in output and "Error in rule" not in output
    assert "Resuming a stack of 2 runs at step" in fresh.snakemake(*CHECKPOINTS, cores=1)
    alone = sca.train(create_smoke_run(training={"steps": 2500}, anchor={"pull": {"cap": 0.8}}).recipe, seed=1)
    np.testing.assert_array_equal(load_weights(fresh), torch.cat(alone.matrices).detach())
    assert not list(fresh.path.glob(".store/resume/[0-9a-f]*"))


def test_a_diverged_run_is_named_and_its_stack_mate_finishes(fresh, _built):
    fresh.update_experiment(conditions={"wild": {"training": {"rate": 1e6}}})
    assert "wild/1 diverged by step 5" in fresh.snakemake(REPORT, "--config", "stack_size=3")
    assert b"Diverged and stopped: wild/1" in fresh.read(REPORT)
    assert fresh.read(CHECKPOINTS[0]) == _built.read(CHECKPOINTS[0])
    assert fresh.count_pending_jobs() == {}  # although this call has no stack among the inputs of its runs


def test_a_truncated_entry_or_result_is_noticed_and_remade(built):
    whole = built.read(CHECKPOINTS[0])
    key = Checkpoint.load(built.path / CHECKPOINTS[0]).about["key"]
    for path in (built.path / f".store/train/{key}/checkpoint.safetensors", built.path / CHECKPOINTS[0]):
        path.write_bytes(whole[:-100])
    assert list_trained_runs(built.snakemake(*CHECKPOINTS)) == ["capped/1"]
    assert built.read(CHECKPOINTS[0]) == whole


def test_a_write_that_fails_gives_a_clear_error_and_leaves_the_store_whole(built):
    """A limit on file size stands in for a full disk."""
    before = built.get_mtimes(".store/*/*/*")
    built.update_experiment(conditions={"capped": {"task": {"contexts": 50_000}}})
    output = built.snakemake(
        CHECKPOINTS[0], ok=False, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**20,) * 2)
    )
    assert re.search(r"Error: could not write \S*.store/corpus/\S+: File too large.*ulimit -f", output)
    assert "Traceback" not in output
    assert built.get_mtimes(".store/*/*/*") == before
    assert list_trained_runs(built.snakemake(CHECKPOINTS[0])) == ["capped/1"]


def test_a_write_that_fails_before_any_job_names_its_path(fresh):
    (fresh.path / "results").write_text("not a directory")
    assert "Error: results/tiny: Not a directory" in fresh.snakemake(ok=False)


FAILING_PLUGIN = """
import os, sys, sca

@sca.table("raises")
def divide_by_zero(results):
    return 1 / 0

@sca.table("exits")
def exit_successfully(results):
    sys.exit(0)

@sca.table("killed")
def kill_process(results):
    os.kill(os.getpid(), 9)
"""


def test_a_failed_job_gives_one_message_and_names_a_log_with_the_traceback(fresh):
    (fresh.path / "mine.py").write_text(FAILING_PLUGIN)
    fresh.set(plugins=["mine.py"], log="brief")
    targets = [f"results/tiny/tables/{name}.csv" for name in ("raises", "exits", "killed")]
    output = fresh.snakemake(*targets, "--keep-going", ok=False)
    errors = re.findall(r"^Error: (.*)\nCould not make \S+/(\w+).csv. Log: (.*)", output, re.M)
    messages = {name: message for message, name, _ in errors}
    assert len(errors) == 3, output
    assert "ZeroDivisionError" in messages["raises"]
    assert "exit" in messages["exits"].lower()
    assert "process was killed" in messages["killed"]
    logs = {name: fresh.read(log_path).decode() for _, name, log_path in errors}
    assert "return 1 / 0" in logs["raises"] and "sys.exit(0)" in logs["exits"]
    assert not re.search("Traceback|RuleException|Error in rule|WorkflowError|Up to date", output)


@pytest.mark.parametrize("arguments", ["--list-changes params", "--lc=params", "-c 1 --list-params-changes"])
def test_list_changes_params_is_refused_rather_than_listing_every_file(arguments):
    check_arguments(["--list-changes", "code", "results/params"])
    with pytest.raises(sca.ScaError, match="Use --dry-run"):
        check_arguments(arguments.split())


def test_two_calls_that_share_a_store_train_each_run_once(tmp_path):
    projects = [Workspace.create(tmp_path / name, TINY | {"store": str(tmp_path / "store")}) for name in "ab"]
    processes = [project.start(*CHECKPOINTS) for project in projects]
    assert list_trained_runs("".join(process.communicate()[0] for process in processes)) == ["capped/1", "control/1"]
    assert [process.returncode for process in processes] == [0, 0]
    assert projects[0].read(CHECKPOINTS[0]) == projects[1].read(CHECKPOINTS[0])


def test_a_checkpoint_says_what_made_it_and_a_report_says_when_devices_or_libraries_are_mixed(built):
    about = Checkpoint.load(built.path / CHECKPOINTS[0]).about
    assert about["versions"]["torch"] == torch.__version__
    assert about["device"].startswith("CPU")
    assert b"This report mixes" not in built.read(REPORT)
    built.edit_source("tasks/colour/training/provenance.py", '"device": get_device_name(device)', '"device": "another"')
    built.edit_source("tasks/colour/training/provenance.py", "str(torch.__version__)", '"0.1"')
    built.snakemake(REPORT, "--forcerun", CHECKPOINTS[0])
    assert b"This report mixes devices" in built.read(REPORT)
    assert b"This report mixes library versions" in built.read(REPORT)
    assert built.read("results/tiny/tables/runs.csv").count(b"torch 0.1") == 1


def test_one_changed_digit_is_noticed_and_restored_from_the_store(built):
    names = ["results/tiny/runs/capped/1/distance.csv", "results/tiny/tables/doses.csv", "results/tiny/tables/runs.csv"]
    whole = list(map(built.read, names))
    for path in (built.path / name for name in names[:2]):
        times = path.stat()
        path.write_bytes(path.read_bytes().replace(b",0.", b",1.", 1))
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert list_trained_runs(built.snakemake(names[2])) == []
    assert list(map(built.read, names)) == whole


def test_a_damaged_resume_state_is_not_resumed(fresh, _built):
    key = Checkpoint.load(_built.path / CHECKPOINTS[0]).about["key"]
    loop = build_loop([create_smoke_run(anchor={"pull": {"cap": 0.8}})], CPU)
    next(iter(loop))
    (state := fresh.path / ".store/resume" / key).parent.mkdir(parents=True)
    loop.get_resume_state(0, loop.get_provenance() | {"key": key}).save(state)
    whole = state.read_bytes()
    state.write_bytes(whole[:-4000] + bytes(1000) + whole[-3000:])
    assert "is damaged" in fresh.snakemake(CHECKPOINTS[0])
    assert fresh.read(CHECKPOINTS[0]) == _built.read(CHECKPOINTS[0])


def test_another_directory_keeps_the_projects_config_and_plugins(fresh):
    (fresh.path / "ops.py").write_text("import sca\nsca.op('own')(lambda a, b: a * a)")
    fresh.set(plugins=["ops.py"], recipe={"task": {"ops": ["own", "difference"]}})
    fresh.snakemake("results/tiny/tables/bounds.csv", "--directory", "elsewhere")
    assert (fresh.path / "elsewhere/results/tiny/tables/bounds.csv").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["results/tinny/report.html"], "unknown experiment 'tinny'. Did you mean 'tiny'?"),
        (["results/tiny/figures/landng.svg"], "unknown figure 'landng'. Did you mean 'landing'?"),
        (["results/tiny/runs/caped/1/scores.parquet"], "unknown condition 'caped'. Did you mean 'capped'?"),
        ([REPORT, "--config", "scale=quik"], "scale: unknown scale 'quik'. Did you mean 'quick'?"),
        ([REPORT, "--config", "scael=quick"], "scael: unknown setting 'scael'. Did you mean 'scale'?"),
        ([REPORT, "--configfile", "twice.yaml"], "scale: duplicate key, on lines 1 and 2"),
        ([REPORT, "--configfile", "escape.yaml"], "'../x' is not a valid name"),
        ([REPORT, "--configfile", "huge.yaml"], "GB of memory, and this machine has"),
        ([REPORT, "--profile", "profiles/gpu", "--config", "scale=smoke"], "device: 'cuda' asks for a GPU"),
    ],
)
def test_bad_input_fails_before_any_job_without_a_traceback(fresh, arguments, message):
    (fresh.path / "twice.yaml").write_text("\ufeffscale: smoke\r\nscale: quick\r\n")
    (fresh.path / "escape.yaml").write_text("experiments: {../x: {conditions: {a: {}}}}")
    huge = "{model: {width: 1024, mlp_width: 8192, blocks: 32}, training: {windows: 1024, window: 512}}"
    (fresh.path / "huge.yaml").write_text(f"experiments: {{tiny: {{recipe: {huge}}}}}")
    fresh.env["CUDA_VISIBLE_DEVICES"] = ""
    output = fresh.snakemake(*arguments, ok=False)
    assert message in output
    assert "Traceback" not in output
    assert not list(fresh.path.glob("results/*/data"))
