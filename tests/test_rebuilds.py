"""What a change rebuilds, through the real `snakemake`."""

import copy
import json
import re
import shutil

from support import REPORT, list_trained_runs

from sca.workflow.checks import OLD_TRIGGERS_LINE

CHECKPOINT = "results/tiny/runs/capped/1/checkpoint.safetensors"
RUNS = "results/tiny/tables/runs.csv"


def read_page(project):
    return re.sub(rb'<p id="made">.*', b"", project.read(REPORT))


def test_a_new_seed_or_changed_condition_trains_those_runs_only(built):
    before = built.get_mtimes("results/tiny/runs/control/1/*")
    built.update_experiment(conditions={"control": {"seeds": [1, 2]}, "capped": {"anchor": {"pull": {"cap": 0.9}}}})
    output = built.snakemake()
    assert list_trained_runs(output) == ["capped/1", "control/2"]
    assert "Scale smoke, on cpu: 2 of 3 runs will train and 1 are stored" in output
    assert built.get_mtimes("results/tiny/runs/control/1/*") == before
    assert built.count_pending_jobs() == {}


def test_each_change_reruns_only_what_depends_on_it(built):
    built.edit_source("report/analyses/task_score.py", "ms=4", "ms=5")
    assert built.count_pending_jobs() == {"figure": 2, "report": 1}
    built.update_experiment(edits={"main": {"doses": [0.5, 1]}, "query": {"roles": "query-equals"}})
    assert set(built.count_pending_jobs()) == {"edit", "table", "figure", "report"}
    built.edit_source("tasks/colour/measurements/scores.py", "concept=concept)", "concept=concept, more=1)")
    assert set(built.count_pending_jobs()) == {"score", "edit", "table", "figure", "report"}


def test_a_users_rule_reruns_when_its_code_or_its_set_of_inputs_changes(built):
    snakefile = built.path / "Snakefile"
    rule = """
rule count:
    input: graph.runs("tiny", "scores.parquet")
    output: "count.txt"
    shell: "echo {input} | wc -w > {output}"
"""
    snakefile.write_text(snakefile.read_text() + rule)
    built.snakemake("count.txt")
    snakefile.write_text(snakefile.read_text().replace("wc -w", "wc -w | sed s/$/0/"))
    built.snakemake("count.txt")
    assert built.read("count.txt") == b"20\n"
    config = copy.deepcopy(built.config)
    del config["experiments"]["tiny"]["conditions"]["capped"]
    (built.path / "config.yaml").write_text(json.dumps(config))
    built.snakemake("count.txt")
    assert built.read("count.txt") == b"10\n"

    (built.path / "profiles/default/config.yaml").write_text(f"nolock: true\n{OLD_TRIGGERS_LINE}\n")
    assert "profiles/default/config.yaml: delete line 2" in built.snakemake("count.txt", ok=False)
    snakefile.write_text(snakefile.read_text().partition("rule count")[0])
    assert "0 of 1 runs will train" in built.snakemake(RUNS)


def test_changing_the_loss_or_the_model_retrains(built):
    before = built.read(CHECKPOINT)
    built.edit_source("method/terms.py", "SOFTNESS = 0.05", "SOFTNESS = 0.5")
    built.edit_source(
        "tasks/colour/model/reference.py", "(expected * log_p)", "((0.5 * expected + 0.5 / expected.shape[-1]) * log_p)"
    )
    assert "Training capped/1, on CPU" in (output := built.snakemake(CHECKPOINT))
    assert "with the plain back end" in output
    assert built.read(CHECKPOINT)[-500:] != before[-500:]


def test_changes_that_mean_nothing_rebuild_nothing(built):
    built.edit_source("method/terms.py", "# the width of the hinge at the cap", "# reworded")
    built.edit_source("tasks/colour/training/loop.py", "The training loop:", "A new docstring:")
    built.edit_source("workflow/trainer.py", "INTERVAL_SECONDS = 20", "INTERVAL_SECONDS = 30")
    for name in ("tasks/colour/model/ngpt.py", "project/rules/train.smk"):
        built.get_source_path(name).touch()
    tiny = built.config["experiments"]["tiny"]
    reordered = {"experiments": {"tiny": dict(reversed(tiny.items()))}, "scale": "smoke"}
    (built.path / "config.yaml").write_text("# a comment\n" + json.dumps(reordered, indent=2))
    assert built.count_pending_jobs() == {}


def test_the_store_outlives_results_names_and_scales(built):
    report, weights = read_page(built), built.read(CHECKPOINT)
    built.set(
        scales={"other": {"task": {"levels": 2, "contexts": 500, "probe": 2}, "training": {"steps": 2, "windows": 1}}}
    )
    assert list_trained_runs(built.snakemake(CHECKPOINT, "--config", "scale=other")) == ["capped/1"]
    assert list_trained_runs(built.snakemake(CHECKPOINT)) == []
    assert built.read(CHECKPOINT) == weights
    shutil.rmtree(built.path / "results")
    built.set(
        experiments={
            "second": {
                "seeds": 1,
                "conditions": {"renamed": {"anchor": {"pull": {"slices": [3, 2, 1, 0], "cap": 0.8}}}},
            }
        }
    )
    renamed = "results/second/runs/renamed/1/checkpoint.safetensors"
    assert list_trained_runs(built.snakemake(REPORT, renamed)) == []
    assert (read_page(built), built.read(renamed)) == (report, weights)


def test_kept_runs_are_marked_in_the_report(built):
    built.edit_source("method/terms.py", "SOFTNESS = 0.05", "SOFTNESS = 0.5")
    assert built.count_pending_jobs()["train"] == 2
    assert list_trained_runs(built.snakemake(REPORT, "--config", "keep_stored_runs=true")) == []
    assert b"kept by keep_stored_runs: all" in built.read(REPORT)


def test_forcing_a_run_trains_it_again(built):
    assert list_trained_runs(built.snakemake(CHECKPOINT, "--forcerun", CHECKPOINT)) == ["capped/1"]
    (aside,) = built.path.glob(".store/replaced/*/checkpoint.safetensors")
    assert aside.read_bytes() == built.read(CHECKPOINT)


def test_no_stale_number_survives_a_crash_or_lost_metadata(built):
    old = built.read(RUNS)
    built.update_experiment(conditions={"capped": {"training": {"rate": 0.03}}})
    built.edit_source("workflow/trainer.py", "self.progress.update(loop.step)", "raise SystemExit(9)")
    built.snakemake(ok=False)
    built.edit_source("workflow/trainer.py", "raise SystemExit(9)", "self.progress.update(loop.step)")
    built.snakemake(REPORT, "--touch")
    shutil.rmtree(built.path / ".snakemake")
    built.snakemake()
    assert built.read(RUNS) != old
    built.update_experiment(conditions={"capped": {"training": {"rate": 0.01}}})
    shutil.rmtree(built.path / ".snakemake")
    assert list_trained_runs(built.snakemake(RUNS)) == []
    assert built.read(RUNS) == old
    assert built.count_pending_jobs() == {"figure": 2, "report": 1}


def test_an_edit_while_a_job_starts_does_not_reach_its_run(fresh, _built):
    """The edit is made by the job itself, after it has its key and before it imports the training code."""
    schedules = fresh.get_source_path("tasks/colour/training/schedules.py")
    faster = schedules.read_text().replace("return training.rate *", "return 5 * training.rate *")
    edit = f"Path({str(schedules)!r}).write_text({faster!r})"
    fresh.edit_source("workflow/training_jobs.py", "    trained_keys = ", f"    {edit}\n    trained_keys = ")
    fresh.snakemake(CHECKPOINT)
    assert schedules.read_text() == faster
    assert fresh.read(CHECKPOINT) == _built.read(CHECKPOINT)
