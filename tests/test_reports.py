"""Whole reports, built in this process."""

import html
import re

import numpy as np
import pandas as pd
import pytest
from support import build_report, build_target, list_jobs

import sca
from sca.cache import registry
from sca.settings.config import load_config
from sca.workflow.job_keys import Project

pytestmark = pytest.mark.xdist_group("reports")
SECTION_NAMES = [
    name for name, section in registry.list_components("section", "colour").items() if not section.settings
]
BASELINE_SECTIONS = ("mixed-counts", "cleaner", "reliability")
FIGURES = {
    "ex2.2.22": "posterior-cdf task-score dose-response alignment-by-slice alignment-by-role caps mixed-counts "
    "skill-by-count answer-posteriors evidence evidence-by-index landing confusion distance-split trajectories "
    "margin-trajectories",
    "ex2.2.18": "scores gap-by-op hsv-curves leak training-time",
    "seeds": "rising",
    "recipes": "yardstick",
    "baselines": "rivals",
}


def extract_text(output_directory):
    page = re.sub(r"<(script|style).*?</\1>", "", (output_directory / "report.html").read_text(), flags=re.S)
    text = html.unescape(re.sub(r"<[^>]+>", " ", re.sub(r"</?(a|code)\b[^>]*>", "", page)))
    assert not re.search(r"\b(nan|None|NaN|NA)\b", text)
    return " ".join(text.split())


@pytest.mark.parametrize("name", FIGURES)
def test_a_shipped_report_has_its_figures_and_the_published_values(shipped_reports, name):
    page, text = (shipped_reports[name] / "report.html").read_text(), extract_text(shipped_reports[name])
    assert all(f'id="figure-{figure}"' in page for figure in FIGURES[name].split())
    assert "Beside the published values" in text
    assert "The task is the published one, but the recipe is not" in text
    assert "Its first 6 steps are on 27 colours" in text or "Its first 13 steps" in text
    assert "learned too little of the task to answer" in text
    assert set(re.findall(r'class="verdict ([\w-]+)', page)) <= {"no-verdict"}


def test_the_runs_table_follows_from_the_per_context_files(shipped_reports):
    output_directory = shipped_reports["ex2.2.22"]

    def load_drops(run):
        clean = pd.read_parquet(output_directory / f"runs/{run}/scores.parquet").query("examples == 3")
        edited = pd.read_parquet(output_directory / f"runs/{run}/edits.parquet")
        by_op = clean.groupby("op", observed=True)["eem"].mean() - edited.pivot_table(
            "eem", "dose", "op", observed=True
        )
        return clean, edited, by_op

    clean, edited, raw_drops = load_drops("hinge/701")
    net = raw_drops - sum(load_drops(f"control/{seed}")[2] for seed in range(700, 705)) / 5
    tv = [rows.query("op == 'difference'")["tv"].mean() for rows in (edited.query("dose == 1"), clean)]
    runs = pd.read_csv(output_directory / "tables/runs.csv", index_col=["condition", "seed"])
    expected = {
        "eem": clean["eem"].mean(),
        "net_eem": clean["eem"].mean() - load_drops("control/701")[0]["eem"].mean(),
        "spill": net.drop(columns="difference").max(axis=None),
        "spill_raw": raw_drops.drop(columns="difference").max(axis=None),
        "landing": 1 - tv[0] / tv[1],
        "margin": pd.read_parquet(output_directory / "runs/hinge/701/alignment.parquet")["margin"].max(),
    }
    assert runs.loc[("hinge", 701), list(expected)].to_dict() == pytest.approx(expected, abs=1e-6)
    assert len(runs) == 44
    assert np.isnan(runs["net_eem"]["hinge", 705])  # the control lacks that seed
    assert list(pd.read_csv(output_directory / "tables/landing.csv")["seed"]) == [703, 704, 705]


def test_the_leak_section_states_how_often_pairs_agree(shipped_reports):
    assert "17% for lighten and screen" in extract_text(shipped_reports["ex2.2.18"])


def test_figure_settings_apply_and_change_only_that_figures_key():
    experiment = {
        "seeds": 1,
        "conditions": {"control": {"anchor": None}, "kept": {}, "left": {"anchor": {"label_rate": 1}}},
    }
    figure_config = {"size": [3.3, 2.5], "font_size": 8, "font": "serif", "title": "For $5", "conditions": "kept"}
    plain, paper = (
        Project(load_config(scale="smoke", experiments={"x": experiment}, figures=figures))["x"]
        for figures in ({}, {"dose-response": figure_config})
    )
    plain_keys = {job.key for _, job in list_jobs(plain, "report.html")}
    changed_jobs = [
        job for rule, job in list_jobs(paper, "report.html") if job.key not in plain_keys and rule != "report"
    ]
    changed = {job.wildcards["name"] for job in changed_jobs}
    assert changed == {"dose-response"}
    svg, pdf = (build_target(paper, f"figures/dose-response.{kind}").read_bytes() for kind in ("svg", "pdf"))
    assert b'width="237.6pt" height="180pt"' in svg
    assert [text in svg for text in (b"<!-- For $5 -->", b"<!-- kept -->", b"<!-- left -->")] == [True, True, False]
    assert b"/FontFile2" in pdf and b"DejaVuSerif" in pdf and b"/Type3" not in pdf


@pytest.mark.parametrize(
    ("figures", "message"),
    [
        ({"dose-respnse": {}}, "Did you mean 'dose-response'"),
        ({"spill": {"conditions": "hnge"}}, "figures.spill.conditions: unknown condition"),
        ({"spill": {"size": 3}}, "figures.spill.size"),
    ],
)
def test_an_invalid_figure_setting_is_named_in_the_error(figures, message):
    with pytest.raises(sca.ScaError, match=message):
        Project(load_config(figures=figures))["demo"]


@pytest.mark.parametrize(
    ("conditions", "seeds", "expected"),
    [
        ({"1": {"anchor": None}}, [1], ["The edit: left out, since no condition in it is anchored", "has no edit"]),
        ({"a": {}}, [1], ["no condition has a control", "left out"]),
        ({"control": {"anchor": None}, "a": {}}, [1], ["one seed gives no interval"]),
    ],
)
def test_a_section_that_does_not_apply_is_left_out_with_its_reason(conditions, seeds, expected):
    sections = ["task-score", "edit", "contrasts", "decision", "explorer"]
    text = extract_text(
        build_report("x", experiments={"x": {"conditions": conditions, "seeds": seeds, "sections": sections}})
    )
    assert all(line in text for line in [*expected, "this is not a replication"])


def test_every_section_handles_diverged_runs_unusual_shapes_and_markup():
    conditions = {
        "control": {"anchor": None},
        "wild": {"training": {"rate": 1e6, "snapshots": 0.5}, "anchor": {"edit_aware": {}}},
        "calm": {"description": "<img src=x> `<b>`"},
        "odd": {"task": {"ops": ["mix", "difference"], "examples": 1}, "model": {"blocks": 1, "width": 8}},
        "unseen": {"anchor": None, "task": {"withhold": "difference"}, "sweep": {"task.examples": [2, 3]}},
        "lost": {"labels": 0.5, "objective": "sgtm", "removal": "reserved-off", "training": {"rate": 1e6}},
        "fitted": {"anchor": None, "labels": 0.5, "removal": "leace", "seeds": [2, 3]},
        "later": {"from": "control", "labels": 1},
    }
    sections = [name for name in SECTION_NAMES if name not in BASELINE_SECTIONS]
    sections += [{"cleaner": {"baseline": "wild"}}, {"reliability": {"baseline": "wild"}}]
    sections.append({"mixed-counts": {"conditions": "wild", "baseline": "control"}})
    experiment = {
        "title": "<script>alert(1)</script> $x$",
        "seeds": [1, 2],
        "conditions": conditions,
        "sections": sections,
        "edits": {"more": {"kind": "add", "doses": 1}, "along": {"kind": "add", "doses": 1, "fitted": True}},
        "gates": {"learned": 0},
    }
    output_directory = build_report("x", experiments={"x": experiment})
    text = extract_text(output_directory)
    assert "<script>alert(1)</script> $x$" in text
    assert "<img src=x> <b>" in text
    assert "Diverged and stopped: wild/1 (by step 5), wild/2" in text
    rates = pd.read_csv(output_directory / "tables/rates.csv").query("condition == 'wild'")
    assert (rates["n"] == 2).all() and (rates["count"] == 0).all()


@pytest.mark.parametrize(
    "task", [{"op_noise": 0.8}, {"op_noise": 0, "cube_noise": 1, "levels": 2, "probe": 1, "holdout": 1}]
)
def test_a_task_that_leaves_skill_undefined_still_gives_a_report(task):
    experiment = {
        "seeds": 1,
        "conditions": {"nan": {"task": task}},
        "sections": ["task-score", "edit", "trajectories", "training-time"],
    }
    output_directory = build_report("x", experiments={"x": experiment})
    assert pd.read_csv(output_directory / "tables/trajectories.csv").filter(like="skill").isna().any(axis=None)
    assert list(pd.read_csv(output_directory / "tables/runs.csv", keep_default_na=False)["condition"]) == ["nan"]


def test_a_section_limited_to_seeds_equals_an_experiment_with_only_those():
    def render_sections(name, seeds, options):
        conditions = {
            "control": {"anchor": None, "seeds": [2, 3]},
            "unseen": {"anchor": None, "task": {"withhold": "difference"}},
            "a": {"training": {"snapshots": 0.5}, "anchor": {"edit_aware": {}}},
            "b": {"sweep": {"anchor.pull.cap": [0.6, 0.8]}},
            "c": {"from": "unseen", "labels": 1},
        }
        # The landing's figure shows every run on purpose.
        section_names = [
            name for name in SECTION_NAMES if name not in ("design", "published", "landing", *BASELINE_SECTIONS)
        ]
        section_configs = [{name: options} for name in section_names]
        section_configs.append({"mixed-counts": options | {"conditions": "a", "baseline": "control"}})
        section_configs.append({"reliability": options | {"baseline": "a"}})
        experiment = {
            "seeds": seeds,
            "conditions": conditions,
            "sections": section_configs,
            "edits": {"more": {"kind": "add"}},
        }
        page = (build_report(name, experiments={name: experiment}, gates={"learned": 0}) / "report.html").read_text()
        html_by_section = dict(re.findall(r'<section id="([\w-]+)">(.*?)</section>', page, re.S))
        assert set(section_names) <= set(html_by_section)
        assert (", at the seeds 2 and 3." in page) == bool(options)
        html_by_section = {name: re.sub(r'<span class="caveat">.*', "", text) for name, text in html_by_section.items()}
        return {name: html_by_section[name] for name in [*section_names, "mixed-counts", "reliability"]}

    subset_sections, full_sections = (
        render_sections("some", [1, 2, 3], {"seeds": [2, 3]}),
        render_sections("only", [2, 3], {}),
    )
    assert [name for name in full_sections if subset_sections[name] != full_sections[name]] == []
