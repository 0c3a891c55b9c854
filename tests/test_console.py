"""What a call prints."""

import itertools
import re
from pathlib import Path
from unittest.mock import Mock

import matplotlib as mpl
import matplotlib.pyplot as plt
import pytest
from support import REPORT, create_smoke_run

from sca.cache import timings
from sca.report.output import save_figure
from sca.settings.config import load_config
from sca.settings.report import FigureConfig
from sca.workflow import display, forecast
from sca.workflow.job_keys import Project
from sca.workflow.tracker import ProgressTracker


def test_by_default_a_call_prints_its_forecast_its_findings_and_little_else(fresh):
    fresh.set(log="brief")
    fresh.update_experiment(conditions={"wild": {"training": {"rate": 1e6}}})
    forecast = "3 of 3 runs will train and 0 are stored. The time left is shown once training has begun."
    assert forecast in fresh.snakemake(REPORT, "--dry-run").splitlines()[-1]
    assert fresh.count_pending_jobs()["train"] == 3
    output = fresh.snakemake(REPORT, "--configfile", str(fresh.path / "config.yaml"))
    for words in (forecast, "wild/1 diverged", "learned too little", f"The report is {REPORT}"):
        assert words in output
    assert len(output.splitlines()) < 25
    assert "localrule train" in "".join(path.read_text() for path in fresh.path.glob(".snakemake/log/*"))
    made = re.search(r'<p id="made">(.*)', fresh.read(REPORT).decode())[1]
    assert f"snakemake --cores 2 {REPORT} --configfile config.yaml" in made
    assert f"The report is {REPORT}" in fresh.snakemake("--nocolor")  # no target means the project's experiments


def test_a_target_that_no_job_makes_is_not_reported_as_up_to_date(fresh):
    fresh.set(log="brief")
    output = fresh.snakemake(REPORT, "--omit-from", "corpus", "probe", "holdout", "table")
    assert f"Not built: {REPORT}" in output
    assert "up to date" not in output.lower()


def test_a_snakefile_without_a_default_target_gets_a_hint(fresh):
    snakefile = fresh.path / "Snakefile"
    snakefile.write_text(snakefile.read_text().partition("rule ")[0])
    assert f"No target was given. Name one, as in: snakemake --cores 4 {REPORT}" in fresh.snakemake("--nocolor")


def test_a_figure_ignores_matplotlibrc():
    def draw_line():
        return plt.plot([0, 1])[0].axes

    save_figure(draw_line, FigureConfig(), Path("expected.svg"))
    Path("matplotlibrc").write_text("lines.linewidth: 4\nsavefig.facecolor: red")
    with mpl.rc_context(fname="matplotlibrc"):
        save_figure(draw_line, FigureConfig(), Path("actual.svg"))
    assert Path("actual.svg").read_bytes() == Path("expected.svg").read_bytes()


def test_progress_without_timings_covers_training_measuring_and_drawing(monkeypatch):
    """On a simulated clock: 30 s of compiling, 170 s of training, 80 s of measuring and 40 s of drawing."""
    run_fractions = [0.0] * 44
    tracker = ProgressTracker({"stack": 1, "score": 80, "figure": 40}, {}, run_fractions.copy)
    progress = display.ProgressDisplay(tracker)
    lines = {}
    clock = itertools.count(1)
    monkeypatch.setattr(display, "print_status", lambda text: lines.update({tracker.elapsed_seconds: text}))
    tracker.start_job(0, "stack")
    for second in range(-29, 171):
        run_fractions[:] = [max(0, second / 170)] * 44
        progress.refresh(Mock(disable=True), next(clock))
    tracker.end_job(0)
    for rule in ["score"] * 80 + ["figure"] * 40:
        tracker.start_job(1, rule)
        progress.refresh(Mock(disable=True), next(clock))
        tracker.end_job(1)
    assert list(lines) == list(range(30, 301, 30))
    assert "0:30 elapsed: training (0 of 44 runs done, 0% of steps)" in lines[30]
    assert "at least 50 s left: training" in lines[150]
    assert "at least 11 s left: measuring (69 of 80 done)" in lines[270]
    assert "about 21 s left: drawing" in lines[300]


@pytest.mark.parametrize(("elapsed", "seconds_left", "expected"), [(300, 300, 30), (7200, 7200, 720), (7200, 50, 30)])
def test_only_the_middle_of_a_long_call_spaces_its_lines_widely(elapsed, seconds_left, expected):
    assert display.get_line_interval(elapsed, seconds_left) == expected


def test_the_forecast_comes_from_the_timings_in_the_store(built):
    """Two new runs of 2 hours and four measurements of half an hour, on one core."""
    built.update_experiment(seeds=[1, 2])
    project = Project(load_config(built.path / "config.yaml", store=built.path / ".store"))
    run = project["tiny"].experiment.conditions["capped"].create_run(2)
    assert timings.read_seconds(project.store, forecast.get_run_workload(project.config, run)) > 0
    timings.record_seconds(project.store, forecast.get_run_workload(project.config, run), 7200)
    for rule in ("score", "edit"):
        timings.record_seconds(project.store, forecast.get_rule_workload(project.config, rule), 1800)
    assert "This is a long run: it should take about 6.0 hours" in built.snakemake(REPORT, "--dry-run", cores=1)
    for path in (built.path / ".store/timings").iterdir():
        if path.read_text() != "7200":
            path.unlink()
    assert "it should take at least 4.0 hours" in built.snakemake(REPORT, "--dry-run", cores=1)


def test_a_run_without_a_timing_is_forecast_by_its_steps():
    project = Project(load_config(scale="smoke"))
    timed, short = create_smoke_run(), create_smoke_run(training={"length": 0.1})
    timings.record_seconds(project.store, forecast.get_run_workload(project.config, timed), 100)
    assert forecast.estimate_training_seconds(project.config, project.store, [timed, short]) == pytest.approx(110)
