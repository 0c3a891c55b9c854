"""Users' own terms, measurements, tables, figures and sections, and what editing them rebuilds."""

import re
from pathlib import Path

import pytest
import torch
from support import ROOT, Workspace, build_report, create_smoke_run, create_trainer, get_run_key, get_upstream_keys

import sca
from sca.settings.config import load_config
from sca.tasks.colour.model.backends.cpu import CpuSublayers
from sca.tasks.colour.model.reference import Sublayers
from sca.workflow.job_keys import Project

PAGE = (ROOT / "docs/extending.md").read_text()
PLUGIN, CONFIG = (re.search(rf"```{language}\n(.*?)```", PAGE, re.S)[1] for language in ("python", "yaml"))
HELPED = "import helper\nSCALE = 1\n" + PLUGIN.replace("return strength *", "return SCALE * helper.ONE * strength *")
HELPED = HELPED.replace('"lean")', '"lean", reads="data.txt")', 1)
ALL = ["control", "sparse", "measurement", "table", "figure", "report"]


def compute_keys():
    mine = Project(load_config(scale="smoke"))["mine"]
    targets = [f"runs/{condition}/1/checkpoint.safetensors" for condition in ("control", "sparse")]
    targets += ["runs/control/1/lean.parquet", "tables/most-lean.csv", "figures/lean.svg", "report.html"]
    return {name: get_upstream_keys(mine, target) for name, target in zip(ALL, targets, strict=True)}


@pytest.mark.parametrize(
    ("file", "old", "new", "changed"),
    [
        ("mine.py", ".abs().sum", ".square().sum", "sparse table figure report"),
        ("mine.py", "SCALE = 1", "SCALE = 2", "sparse measurement table figure report"),
        ("mine.py", "SCALE = 1", "SCALE = 1\nif True:\n    SCALE += 1", "sparse measurement table figure report"),
        ("helper.py", "1", "2", "sparse measurement table figure report"),
        ("mine.py", "detach().abs()", "detach()", "measurement table figure report"),
        ("data.txt", "a", "b", "measurement table figure report"),
        ("config.yaml", "plugins:", "measurements: {lean: {axis: 1}}\nplugins:", "measurement table figure report"),
        ("mine.py", ".max()", ".min()", "table report"),
        ("mine.py", "sns.stripplot", "sns.boxplot", "figure report"),
        ("mine.py", "import sca\n", "import sca\nsns.set_theme\n", "sparse measurement table figure report"),
        ("mine.py", "some token", "a token", "report"),
        ("config.yaml", "come out alone", "go", "report"),
        ("mine.py", "Added to the loss.", "Reworded.", ""),
        ("mine.py", "import sca\n", "import sca, os\n@sca.term('more')\ndef more(states): return 0\n", ""),
    ],
)
def test_an_edit_to_a_plugin_changes_the_keys_of_what_uses_it(file, old, new, changed):
    for name, text in {"mine.py": HELPED, "config.yaml": CONFIG, "helper.py": "ONE = 1", "data.txt": "a"}.items():
        Path(name).write_text(text)
    before = compute_keys()
    assert old in Path(file).read_text()
    Path(file).write_text(Path(file).read_text().replace(old, new))
    assert [name for name, key in compute_keys().items() if key != before[name]] == changed.split()


def test_a_term_has_the_plain_gradients_on_the_kernels():
    told = []

    @sca.term("own")
    def own(states, batch, strength=1.0):
        told.append(batch)
        return strength * (states[2] * batch.labelled * torch.arange(16)).square().mean()

    runs, actual = [create_smoke_run(terms={"own": {"strength": s}}, anchor={"label_rate": 1}) for s in (0, 3)], []
    for kind in (Sublayers, CpuSublayers):
        stack = create_trainer(runs, kind(runs[0].recipe.model))
        batch, rows = stack.draw_batches(1)
        actual.append(torch.cat(stack.compute_gradients(stack.compute_losses(batch.select_step(0), rows[0]))[:8], 1))
    torch.testing.assert_close(*actual, atol=1e-4, rtol=1e-3)
    assert not torch.allclose(*actual[0], atol=1e-2)
    assert torch.equal(told[0].labelled[..., 0], told[0].op == told[0].task.ops.index("difference"))


def test_a_term_of_zero_changes_nothing_and_its_model_loads_without_it():
    sca.term("idle")(lambda states, scale=(1, 2): 0)
    sca.train(sca.recipe("smoke", terms="idle"), 1).save("idle.safetensors")
    sca.settings.components.DECLARED["term"].clear()
    idle, stock = sca.load("idle.safetensors"), sca.train(sca.recipe("smoke"), 1)
    # A term changes the memory layout of α, and so the rounding, which 16-bit products amplify.
    torch.testing.assert_close(idle.state_dict(), stock.state_dict(), atol=2e-3, rtol=0)
    assert (idle.about["backend"], idle.trajectory["term_idle"].max()) == ("numba", 0)


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        ("config.yaml", "strength", "strenght", "sparse.strenght: unknown setting 'strenght'. Did you mean 'strength'"),
        ("config.yaml", "0.001", "much", "sparse.strength: should be a valid number"),
        ("config.yaml", "{strength: 0.001}", "", "For its defaults, write {}"),
        ("config.yaml", "plugins: [mine.py]", "", "unknown term 'sparse'"),
        ("config.yaml", "limit", "limt", "leaning.limt: unknown setting 'limt'. Did you mean 'limit'"),
        ("config.yaml", "name: lean", "name: leen", "unknown figure 'leen'"),
        ("mine.py", '"most-lean", tables', '"runs", tables', "the table 'runs' is built in"),
        ("mine.py", '"most-lean", tables=["lean"]', '"most-lean", tables=["most-lean"]', "is made from itself"),
        ("mine.py", "def draw_lean(lean)", "def draw_lean(lean, runs)", "takes (lean, runs), but lists 1"),
        ("mine.py", ".sum(-1).mean()", "", "must return a tensor of one number"),
        ("mine.py", "model.W_E", "model.W_X", "the measurement 'lean' failed at line 17 of mine.py: AttributeError"),
        ("mine.py", "    return figure", "", "the figure 'lean' must return a matplotlib Figure"),
    ],
)
def test_a_mistake_in_a_plugin_is_named(file, old, new, said):
    brief = re.sub(r"      (control|anchored|late|relearn|- edit|- take-up|- alignment)\b.*\n", "", CONFIG)
    for name, text in {"mine.py": PLUGIN, "config.yaml": brief.replace("1..2", "1")}.items():
        assert name != file or old in text
        Path(name).write_text(text.replace(old, new) if name == file else text)
    with pytest.raises(sca.ScaError, match=re.escape(said)):
        build_report("mine")


def test_the_workflow_as_a_module(tmp_path):
    (tmp_path / "config.yaml").write_text("samples: [a, b]")
    own = """
configfile: "config.yaml"
use rule train from sca as sca_train with:
    priority: 9
onstart:
    print("mine too")
rule sizes:
    input: sca.graph.runs("brief", "scores.parquet")
    output: "sizes.txt"
    shell: "wc -c {input} > {output}; echo {config[samples]} >> {output}"
"""
    (tmp_path / "Snakefile").write_text(re.findall(r"```snakemake\n(.*?)```", PAGE, re.S)[1] + own)
    project = Workspace(tmp_path, {})
    output = project.snakemake("sizes.txt")
    assert "1 of 1 runs will train" in output and "mine too" in output
    assert re.fullmatch(rb"\d+ results/brief/runs/anchored/1/scores.parquet\na b\n", project.read("sizes.txt"))
    assert project.count_pending_jobs("sizes.txt") == {}


MODERN_PLUGIN = """
from typing import TYPE_CHECKING
import sca
lazy import helper
if TYPE_CHECKING:
    from collections.abc import Sequence
    from torch import Tensor

@sca.term("modern")
def compute_term[T](states: Tensor, batch: "T", *, count: Count = 1, slices: Sequence[int] = (0,), scale: "float" = 1):
    return scale * helper.ONE * count * states[list(slices)].abs().mean()

type Count = int
"""


def test_a_plugin_may_use_deferred_annotations_type_parameters_and_lazy_imports():
    Path("modern.py").write_text(MODERN_PLUGIN.replace("helper", "modern_helper"))
    Path("modern_helper.py").write_text("ONE = 1")
    Path("config.yaml").write_text("plugins: modern.py")
    terms = {"modern": {"count": "3", "slices": [1], "scale": "0.5"}}

    def get_key():
        experiment = {"seeds": 1, "conditions": {"a": {"terms": terms}}}
        return get_run_key(Project(load_config(scale="smoke", experiments={"x": experiment}))["x"], "a", 1)

    key = get_key()
    recipe = sca.recipe("smoke", terms=terms)
    assert recipe.terms == (("modern", (("count", 3), ("scale", 0.5), ("slices", (1,)))),)
    assert sca.train(recipe, 1).trajectory["term_modern"].min() > 0
    Path("modern_helper.py").write_text("ONE = 2")
    assert get_key() != key
