"""profiles/slurm on a real SLURM. Its GPUs are stand-ins, so the stacks train on the CPU."""

import subprocess

import pytest
from support import REPORT, ROOT, list_trained_runs, wait_until

from sca.settings.files import read_yaml

pytestmark = pytest.mark.cluster
CALL = [
    *(REPORT, "--profile", "profiles/slurm", "--slurm-no-account", "--slurm-status-command", "squeue"),
    *("--slurm-init-seconds-before-status-checks", "2", "--seconds-between-status-checks", "2"),
    *("--slurm-keep-successful-logs", "--config", "device=cpu", "stack_size=2"),
]


def list_slurm_jobs(states):
    """Each job's id, rule and partition, its memory, and whether it asked for a GPU."""
    columns = "--Format=JobID:20,Comment:200,Partition:20,MinMemory:20,tres-per-job:40,tres-per-node:40"
    output = subprocess.check_output(["squeue", "--noheader", f"--states={states}", columns], text=True)
    rows = map(str.split, output.splitlines())
    return [
        (id, comment.split("_")[1], partition, memory, "gpu" in "".join(asked))
        for id, comment, partition, memory, *asked in rows
    ]


def test_stacks_train_side_by_side_on_gpu_jobs_and_resume_when_cancelled(fresh):
    fresh.update_experiment(seeds=[1, 2], recipe={"training": {"steps": 2000}})
    # The profile's partitions are filled in. Its scale is made small, and chosen by nothing but the profile.
    for path in (fresh.path / "profiles/slurm").iterdir():
        path.write_text(path.read_text().replace("# slurm_partition", "slurm_partition"))
    fresh.set(scale="quick", scales={"paper": read_yaml(ROOT / "config.yaml")["scales"]["smoke"]})
    process = fresh.start(*CALL, "--set-resources", "stack:mem_mb=3000", cores=None)
    wait_until(lambda: len(fresh.get_mtimes(".store/resume/[0-9a-f]*")) == 4 or process.poll() is not None)
    running = list_slurm_jobs("running")
    assert [job[1:] for job in running] == [("stack", "gpu", "3000M", True)] * 2, process.communicate()[0]
    subprocess.check_call(["scancel", *(job[0] for job in running)])
    process.communicate()
    assert process.returncode != 0

    output = fresh.snakemake(*CALL, "--set-resources", "stack:gres=gpu:1", cores=None)
    assert "Scale paper, on cpu: 4 of 4 runs will train and 0 are stored, in 2 stacks" in output
    logs = "".join(path.read_text() for path in fresh.path.glob(".snakemake/slurm_logs/**/*.log"))
    assert (logs.count("Training a stack of 2"), logs.count("Resuming a stack of 2"), len(list_trained_runs(logs))) == (
        2,
        2,
        4,
    )
    placed = {(rule, partition, has_gpu) for _, rule, partition, _, has_gpu in list_slurm_jobs("all")}
    assert placed == {("stack", "gpu", True), ("score", "cpu", False), ("edit", "cpu", False)}
    assert b"4 runs in 2 conditions" in fresh.read(REPORT)
