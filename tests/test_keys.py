"""Which edits to the package change which keys, and which make a stored result outdated."""

import ast
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support import TINY, build_target, clear_fingerprints, create_smoke_run, get_upstream_keys

from sca.cache import code, sources
from sca.cache.keys import Key
from sca.cache.outline import get_outline, hash_json, serialize_tree
from sca.cache.store import MANIFEST, Store
from sca.settings.config import load_config
from sca.tasks.colour.model.checkpoint import Checkpoint
from sca.workflow import trainer
from sca.workflow.job_keys import Project
from sca.workflow.run_keys import RunId

COLOUR = "tasks/colour"
TARGETS = {
    "corpus": "data/base/corpus.npz",
    "train": "runs/hinge/700/checkpoint.safetensors",
    "score": "runs/hinge/700/scores.parquet",
    "edit": "runs/hinge/700/edits.parquet",
    "table": "tables/landing.csv",
    "figure": "figures/landing.svg",
    "report": "report.html",
}
CPU_KERNEL_EDIT = (f"{COLOUR}/model/backends/cpu_kernels.py", "1e-24", "1e-25")
GPU_KERNEL_EDIT = (f"{COLOUR}/model/backends/gpu.py", "LOSS_SCALE = 256.0", "LOSS_SCALE = 128.0")
IRRELEVANT_EDITS = [  # to a run on a CPU
    GPU_KERNEL_EDIT,
    (f"{COLOUR}/training/graph.py", "range(2):", "range(3):"),
    (f"{COLOUR}/training/gpu_dispatch.py", "CHECK_TIMEOUT_SECONDS = 900", "CHECK_TIMEOUT_SECONDS = 901"),
    (f"{COLOUR}/model/backends/limits.py", "GPU_TILE = 64", "GPU_TILE = 128"),
    (f"{COLOUR}/training/loop.py", "may not be clean", "might not be clean"),
    (
        f"{COLOUR}/training/launch.py",
        "    return Loop(",
        '    log.info("Starting at step %d.", step)\n    return Loop(',
    ),
    ("workflow/trainer.py", "Resuming", "Continuing"),
    ("workflow/console.py", "LONG_CALL_SECONDS = 3600", "LONG_CALL_SECONDS = 3601"),
]
KEY = Key("0" * 16, "1" * 16)


def run_program(project, program):
    return subprocess.check_output([sys.executable, "-c", program], env=project.env, cwd=project.path, text=True)


@pytest.fixture
def edit_source(monkeypatch):
    """Return a function that edits a file of the package as fingerprints see it. The loaded code stays as it is."""

    def apply_edit(file, old, new):
        read_text = sources.read_text
        edited_path = sources.SOURCE_ROOT / "sca" / file
        assert old in read_text(edited_path)
        edited_text = read_text(edited_path).replace(old, new)
        monkeypatch.setattr(sources, "read_text", lambda path: edited_text if path == edited_path else read_text(path))
        code._get_package_outline.cache_clear()
        clear_fingerprints()

    yield apply_edit
    code._get_package_outline.cache_clear()
    clear_fingerprints()


def compute_keys():
    keys = Project(load_config(scale="fast"))["demo"]
    return {rule: get_upstream_keys(keys, target) for rule, target in TARGETS.items()}


@pytest.mark.parametrize(
    ("file", "old", "new", "first_changed_rule"),
    [
        (f"{COLOUR}/settings/task_config.py", "6 * examples + 6", "6 * (examples + 2)", "corpus"),
        ("tasks/__init__.py", '"""\n', '"""\nimport os\nos.environ["A"] = "1"\n', "corpus"),
        ("stages/train.py", 'about["started_from"]', 'about["parent"]', "train"),
        (f"{COLOUR}/settings/recipe.py", "or 1 / self.blocks", "or 0.5 / self.blocks", "train"),
        (f"{COLOUR}/settings/recipe.py", "round(self.steps * self.length)", "int(self.steps * self.length)", "train"),
        (f"{COLOUR}/settings/recipe.py", '"redraw": False', '"redraw": True', "train"),  # in a validator
        ("settings/components.py", "deepcopy(", "dict(", "corpus"),
        ("settings/fields.py", '"no-emb": (1, 0)', '"no-emb": (2, 0)', "corpus"),
        ("method/terms.py", "SOFTNESS = 0.05", "SOFTNESS = 0.06", "train"),
        (f"{COLOUR}/model/roles.py", "length + role", "length + role - 1", "train"),
        (f"{COLOUR}/model/edits.py", "dose = edit.dose *", "dose = 2 * edit.dose *", "score"),
        (f"{COLOUR}/measurements/evaluation.py", "fill_(torch.nan)", "fill_(0)", "score"),
        (f"{COLOUR}/settings/applied_edit.py", '"separators": (5,)', '"separators": (1, 5)', "train"),
        ("settings/edits.py", "abs(dose - 1)", "abs(dose - 0.5)", "score"),
        ("settings/experiment.py", "self.get_section(part).conditions", "()", "table"),
        ("report/ratios.py", "NEAR_ZERO = 0.02", "NEAR_ZERO = 0.03", "table"),
        (f"{COLOUR}/measurements/edits.py", "import pandas as pd\n", "import pandas as pd\npd.NA\n", "edit"),
        (f"{COLOUR}/analyses/landing.py", "TV from the target null", "TV", "figure"),
        (f"{COLOUR}/analyses/landing.py", "The judged runs.", "The runs.", "report"),
        ("settings/recipe.py", "le=8192", "le=9000", None),
        (f"{COLOUR}/settings/recipe.py", "<= MAX_STEPS", "< MAX_STEPS", None),
        ("tasks/checkpoint.py", "upgrade sca.", "please upgrade sca.", None),
        (f"{COLOUR}/training/provenance.py", '"CPU (', '"processor (', None),
        ("tasks/generic/training.py", "WARMUP_FRACTION = ", "WARMUP_FRACTION = 2 * ", None),
    ],
)
def test_an_edit_changes_the_keys_of_what_it_can_change(edit_source, file, old, new, first_changed_rule):
    original_keys = compute_keys()
    edit_source(file, old, new)
    changed_rules = [rule for rule, keys in compute_keys().items() if keys != original_keys[rule]]
    assert next(iter(changed_rules), None) == first_changed_rule


def test_a_log_line_a_gpu_constant_or_the_console_retrains_no_cpu_run_and_a_cpu_kernel_does(built):
    for edit in IRRELEVANT_EDITS:
        built.edit_source(*edit)
    assert built.count_pending_jobs() == {}
    built.edit_source(*CPU_KERNEL_EDIT)
    assert built.count_pending_jobs()["train"] == 2
    pending_jobs = built.count_pending_jobs("results/tiny/report.html", "--config", "keep_stored_runs=true")
    assert "train" not in pending_jobs and pending_jobs["score"] == 2


def test_a_stored_run_records_its_backend_and_is_outdated_once_that_is_edited(edit_source):
    def is_stored(**settings):
        return bool(Project(load_config(**TINY | settings))["tiny"].get_stored_hashes(RunId("tiny", "control", "1")))

    checkpoint_path = build_target(Project(load_config(**TINY))["tiny"], "runs/control/1/checkpoint.safetensors")
    (manifest_path,) = Path(".store/train").glob(f"*/{MANIFEST}")
    manifest = json.loads(manifest_path.read_text())
    assert list(manifest["backends"]) == ["sca.tasks.colour.model.backends.cpu"]
    assert Checkpoint.load(checkpoint_path).about["backends"] == manifest["backends"]
    edit_source(*CPU_KERNEL_EDIT)
    assert not is_stored() and is_stored(keep_stored_runs=True)
    del manifest["backends"]  # as 0.3.0 wrote it
    manifest_path.write_text(json.dumps(manifest))
    assert is_stored()


def test_an_entry_from_a_gpu_is_outdated_by_its_own_kernels_only(edit_source):
    store = Store(Path("store"))
    module = "sca.tasks.colour.training.graph"
    with store.write_entry("relearn", KEY, backends={module: code.compute_fingerprint(module)}) as directory:
        (directory / "relearning.csv").touch()
    edit_source(*CPU_KERNEL_EDIT)
    assert store.find_entry("relearn", KEY)
    edit_source(*GPU_KERNEL_EDIT)
    assert not store.find_entry("relearn", KEY)
    assert not Store(Path("store"), keep_stored_runs=True).find_entry("relearn", KEY)


@pytest.mark.parametrize("keep_stored_runs", [False, True])
def test_a_resume_state_from_an_edited_backend_is_restarted_or_stays_marked(monkeypatch, caplog, keep_stored_runs):
    def interrupt(monitor, loop, get_resume_states):
        if loop.step:
            states = get_resume_states()
            monitor._save_resume_states(
                [replace(state, about=state.about | {"backends": outdated}) for state in states]
            )
            raise KeyboardInterrupt

    outdated = {"sca.tasks.colour.model.backends.cpu": "0" * 16}
    store = Store(Path("store"), keep_stored_runs)
    corpus_path = build_target(Project(load_config(**TINY))["tiny"], "data/base/corpus.npz")
    requests = [trainer.TrainingRequest(create_smoke_run(), KEY, "anchored/1", corpus_path, None)]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer._StackMonitor, "on_step", interrupt)
        trainer.train_into_store(store, requests, "cpu", 1, lambda key, fraction: None)
    trainer.train_into_store(store, requests, "cpu", 1, lambda key, fraction: None)
    assert ("anchored/1 starts again" in caplog.text) == (not keep_stored_runs)
    assert code.are_fingerprints_current(store.get_backends("train", KEY)) == (not keep_stored_runs)


def test_an_outline_is_cached_on_disk_and_survives_a_damaged_or_unwritable_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    expected = get_outline.__wrapped__(SAMPLE)
    with monkeypatch.context() as patch:
        patch.delattr("sca.cache.outline._parse_outline")
        assert get_outline.__wrapped__(SAMPLE) == expected
    (cache_path,) = tmp_path.glob("sca/code/*")
    cache_path.write_bytes(cache_path.read_bytes()[:-1])
    assert get_outline.__wrapped__(SAMPLE) == expected
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_path))  # a file, under which no directory can be created
    assert get_outline.__wrapped__(SAMPLE) == expected


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        (
            "tasks/colour/model/reference.py",
            "(expected * log_p)",
            "((0.999999 * expected + 1e-6 / expected.shape[-1]) * log_p)",
        ),
        ("tasks/colour/model/ngpt.py", "self.embedding(tokens)", "self.embedding(tokens) * 1.000001"),
    ],
)
def test_the_smallest_edit_to_the_model_disables_the_kernels(fresh, file, old, new):
    fresh.edit_source(file, old, new)
    assert run_program(fresh, "import sca; print(sca.train(sca.recipe('smoke'), 1).about['backend'])") == "plain\n"


def test_the_code_that_runs_is_the_code_that_was_hashed(fresh):
    file = fresh.get_source_path("tasks/colour/training/schedules.py")
    program = f"""
from sca.cache import sources
sources.pin_sources()
from sca.cache.code import compute_fingerprint
compute_fingerprint("sca.tasks.colour.training.launch")
file = sources.Path({str(file)!r})
file.write_text(file.read_text().replace("return training.rate *", "return 5 * training.rate *"))
import numpy, sca
from sca.tasks.colour.training.schedules import compute_learning_rate
print(compute_learning_rate(sca.recipe("paper").training, numpy.array(1320)))
"""
    assert float(run_program(fresh, program)) == pytest.approx(0.00316)
    assert "5 * training.rate" in file.read_text()


def test_the_kernels_agree_with_the_reference_backend_at_the_other_register_width(fresh):
    """That of AVX-512 on a CPU without it, and the reverse, in both precisions."""
    fresh.edit_source("tasks/colour/model/backends/simd.py", "COUNT = 16 if", "COUNT = 16 if not")
    fresh.edit_source("tasks/colour/model/backends/cpu_quantisation.py", "PRODUCTS = bool(", "PRODUCTS = True or bool(")
    program = "import sca; print(sca.train(sca.recipe('smoke', model={'width': 64}), 1).about['backend'])"
    assert run_program(fresh, program).splitlines()[-1] == "numba"  # a slow run first prints its progress


SAMPLE = """
import a.b as c
from . import d
from e import f
def g(x: int = 0, *, y=None) -> str:
    return f"{x!r}" + "".join(str(z) for z in y if z is not False)
"""


def test_a_fingerprint_is_the_same_in_every_python_release():
    """The expected value is also what Python 3.11 and 3.14 give."""
    assert hash_json(serialize_tree(ast.parse(SAMPLE))) == "5f616c870c9953e9"


@pytest.mark.parametrize("default", [0, None, [], False])
def test_a_new_field_at_its_default_changes_no_fingerprint(default):
    node = ast.parse("import a").body[0]
    expected = serialize_tree(node)
    node._fields = (*node._fields, "new_field")
    node.new_field = default
    assert serialize_tree(node) == expected


def test_falsy_constants_and_lazy_imports_have_distinct_fingerprints():
    programs = ["0", "0.0", "False", "None", "''", "b''", "()", "[]", "import a", "lazy import a"]
    programs += [f"match x:\n case {value}: pass" for value in ("None", "False")]
    assert len({hash_json(serialize_tree(ast.parse(program))) for program in programs}) == len(programs)
