"""The rules as a Snakemake user meets them: their graph, copies and overrides, profiles, and the workers."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import REPORT, ROOT, list_jobs, list_trained_runs, wait_until

from sca.settings.config import load_config
from sca.workflow import workers
from sca.workflow.job_keys import Project
from sca.workflow.profiles import requests_gpu

RUN = "results/tiny/runs/capped/1"


def append_rules(project, text):
    snakefile = project.path / "Snakefile"
    snakefile.write_text(snakefile.read_text() + text)


def test_each_rule_has_a_script_of_its_own_that_makes_one_call():
    text = "".join(path.read_text() for path in (ROOT / "rules").iterdir())
    rules = re.findall(r"^rule (\w+):", text, re.M)
    assert re.findall(r'SCRIPTS / "(\w+).py"', text) == rules
    for rule in rules:
        body = ast.parse((ROOT / f"workflow/scripts/{rule}.py").read_text()).body
        assert [type(node) for node in body if not isinstance(node, ast.ImportFrom)] == [ast.Expr]


def test_the_workflow_reads_no_private_name_of_another_object():
    for path in [*(ROOT / "src/sca/workflow").glob("*.py"), ROOT / "src/snakemake_logger_plugin_sca/__init__.py"]:
        attributes = {ast.unparse(n) for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.Attribute)}
        private = {name for name in attributes if re.search(r"\._[a-z]", name) and not name.startswith("self._")}
        assert private <= {"os._exit"} and not {"inspect.stack", "self.workflow.dag"} & attributes, path


def test_the_in_process_builder_of_the_tests_has_the_graph_of_the_rules(fresh):
    fork = {"from": {"condition": "control", "snapshot": 0.5}, "labels": 0.5}
    conditions = {"control": {"training": {"snapshots": [0.5]}}, "fork": fork}
    fresh.update_experiment(conditions=conditions, sections=["spill-map", "relearning", "snapshots", "design"])
    actual = {}
    for inputs, outputs in re.findall(r"input: (.*)\n +output: (.*)", fresh.snakemake(REPORT, "--dry-run")):
        actual[outputs] = {path for path in inputs.split(", ") if not path.endswith(".flag")}
    jobs = list_jobs(Project(load_config(fresh.path / "config.yaml"))["tiny"], "report.html")
    assert actual == {", ".join(map(str, job.output_paths)): set(map(str, job.input_paths)) for _, job in jobs}


def test_a_copied_rule_measures_its_own_input_and_leaves_the_original_alone(built):
    append_rules(
        built,
        """
use rule score as score_other with:
    input:
        checkpoint="results/{experiment}/runs/control/{run}/checkpoint.safetensors",
        holdouts=graph.list_holdouts,
    output:
        scores="mine/{experiment}/{condition}/{run}/a.parquet",
        alignment="mine/{experiment}/{condition}/{run}/b.parquet",
        evidence="mine/{experiment}/{condition}/{run}/c.parquet",
""",
    )
    original = built.read(f"{RUN}/scores.parquet")
    built.snakemake("mine/tiny/capped/1/a.parquet")
    assert built.read("mine/tiny/capped/1/a.parquet") == built.read("results/tiny/runs/control/1/scores.parquet")
    (built.path / RUN / "scores.parquet").unlink()
    built.snakemake(f"{RUN}/scores.parquet")
    assert built.read(f"{RUN}/scores.parquet") == original


def test_an_overridden_rule_runs_unless_it_would_store_a_run_under_a_false_key(fresh, _built):
    append_rules(fresh, "\nuse rule train as my_train with:\n    threads: 2\n\nruleorder: my_train > train\n")
    assert "rule my_train" in fresh.snakemake(f"{RUN}/checkpoint.safetensors")
    assert fresh.read(f"{RUN}/checkpoint.safetensors") == _built.read(f"{RUN}/checkpoint.safetensors")
    shutil.copy(fresh.path / "results/tiny/data/base/corpus.npz", fresh.path / "other.npz")
    snakefile = fresh.path / "Snakefile"
    snakefile.write_text(snakefile.read_text().replace("threads: 2", 'input: corpus="other.npz"'))
    output = fresh.snakemake("results/tiny/runs/control/1/checkpoint.safetensors", ok=False)
    assert "Error: rule my_train: the input `corpus`" in output and list_trained_runs(output) == []


def test_a_change_upstream_of_deleted_files_still_rebuilds_the_report(built):
    for name in (".snakemake", "results/tiny/runs"):
        shutil.rmtree(built.path / name)
    built.edit_source("method/terms.py", "SOFTNESS = 0.05", "SOFTNESS = 0.5")
    assert built.count_pending_jobs().keys() >= {"train", "score", "table", "report"}


def test_the_gpu_profile_plans_one_stack_at_paper_scale(fresh):
    fresh.config = {}
    fresh.set(scale="quick")
    call = ["results/ex2.2.22/tables/trajectories.csv", "--profile", "profiles/gpu"]
    assert fresh.count_pending_jobs(*call) == {"corpus": 2, "probe": 2, "stack": 1, "train": 44, "table": 1}
    assert fresh.count_pending_jobs(*call, "--config", "stack_size=20")["stack"] == 3


def test_the_gpu_profile_starts_two_jobs_per_gpu(fresh):
    append_rules(fresh, '\nrule mine:\n    output: touch("mine.txt")\n    resources: gpu=1\n')
    gpu_count = max(1, len(list(Path("/dev").glob("nvidia[0-9]*"))))
    output = fresh.snakemake("mine.txt", "--profile", "profiles/gpu")
    assert int(re.search(r"Provided resources: gpu=\D*(\d+)", output)[1]) == 2 * gpu_count


@pytest.mark.parametrize(
    ("flags", "expected", "absent"),
    [
        (["stack:mem_mb=32000"], ["gpu=1", "mem_mb=32000", "runtime=120"], "mem_mb=16000"),
        (["stack:slurm_partition=gpu", "score:runtime=5"], ["gpu=1", "slurm_partition=gpu"], "gres"),
        (["stack:gres=gpu:a100:1", "--directory", "elsewhere"], ["gres=gpu:a100:1"], "gpu=1"),
    ],
)
def test_a_resource_flag_changes_neither_the_science_nor_the_other_resources(fresh, flags, expected, absent):
    (fresh.path / "config.yaml").write_text("")
    target = "results/demo/runs/hinge/700/trajectory.csv"
    output = fresh.snakemake(target, "-n", "--profile", "profiles/slurm", "--set-resources", *flags)
    assert "Scale paper, on cuda" in output
    resources = re.search(r"rule stack:.*?resources: ([^\n]*)", output, re.S)[1].split(", ")
    assert set(expected) <= set(resources) and not any(resource.startswith(absent) for resource in resources)


def test_a_flag_that_requests_a_gpu_does_not_select_one(fresh):
    assert "Scale smoke, on cpu" in fresh.snakemake(REPORT, "-n", "--set-resources", "stack:gpu=1")


@pytest.mark.parametrize("flags", [[], ["--set-resources", "stack:mem_mb=1000"]])
def test_a_gpu_profile_of_0_3_0_is_refused_with_the_upgrade_step(fresh, flags):
    (fresh.path / "profiles/gpu/config.yaml").write_text("cores: all\nset-resources:\n  stack: {gpu: 1}\n")
    assert "Replace it with a copy from" in fresh.snakemake(REPORT, "-n", "--profile", "profiles/gpu", *flags, ok=False)


def test_another_snakefile_does_not_silently_switch_the_gpu_profile_off(fresh):
    output = fresh.snakemake(REPORT, "-n", "--profile", "profiles/gpu", "--snakefile", "Snakefile", ok=False)
    assert "Error: --snakefile replaces the gpu.smk" in output


@pytest.mark.parametrize(
    ("resources", "expected"),
    [({}, False), ({"gpu": 0}, False), ({"gres": "tmp:1G"}, False), ({"gpu": 1}, True), ({"gres": "gpu:1"}, True)],
)
def test_which_resources_request_a_gpu(resources, expected):
    assert requests_gpu(resources) == expected


def start_client(expression, pool="a"):
    program = "import os, time; from functools import partial; from sca.workflow.workers import call_in_worker\n"
    program += f"print(call_in_worker({expression}, {pool!r}), flush=True)"
    return subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True)


def get_worker_pid(pool="a"):
    with start_client("os.getpid", pool) as client:
        return int(client.stdout.readline())


def has_exited(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_worker_serves_one_pool_and_exits_with_its_client_or_its_call(monkeypatch):
    monkeypatch.setenv(workers.DIRECTORY_VARIABLE, "")  # so that it is restored
    with workers.enable_workers():
        first_pid = get_worker_pid()
        assert get_worker_pid() == first_pid != get_worker_pid("b") != os.getpid()
        with start_client("partial(os.system, 'touch started; sleep 5')") as busy_client:
            wait_until(Path("started").exists)
            second_pid = get_worker_pid()
            assert second_pid != first_pid
            busy_client.kill()
        wait_until(lambda: has_exited(first_pid), 4)
        assert not has_exited(second_pid)
    wait_until(lambda: has_exited(second_pid), 10)
