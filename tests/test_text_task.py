"""The text task: its settings, its models, its training, and its way through the workflow."""

import html
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from support import CPU, build_report, build_target, get_upstream_keys
from text_support import CONDITIONS, TINY_MODEL, create_texts, create_written_experiment, load_experiment

import sca
from sca import ScaError
from sca.report.results import read_table
from sca.settings.config import load_config
from sca.settings.recipe import LabelShares
from sca.tasks.generic.batches import Sampler
from sca.tasks.generic.data import select_split
from sca.tasks.generic.inputs import load_for_condition
from sca.tasks.generic.model import create_initial_model, create_model
from sca.tasks.generic.scoring import compute_states
from sca.tasks.generic.training import build_loop
from sca.tasks.text.checkpoint import Checkpoint
from sca.workflow.job_keys import Project

LORA_MODEL = {"pretrained": "gpt", "lora": {"r": 2}}
HOSTILE_GROUP = "=1+1 <b>$x$"


@pytest.fixture(autouse=True)
def data_file(_own_directory):
    create_texts().to_csv("texts.csv", index=False)
    return Path("texts.csv")


@pytest.fixture
def pretrained(data_file):
    """A tiny GPT-2 in the directory `gpt`."""
    torch.manual_seed(0)
    tokenizer = create_initial_model(load_experiment().conditions["control"].create_run(1)).tokenizer
    shape = {"vocab_size": 257, "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**shape, bos_token_id=256, eos_token_id=256, initializer_range=0.2)
    transformers.GPT2LMHeadModel(config).save_pretrained("gpt")
    tokenizer.save_pretrained("gpt")
    return Path("gpt")


def load_keys(conditions=None, experiment=None, plugins=(), **recipe):
    written = create_written_experiment(conditions, **recipe) | (experiment or {})
    return Project(load_config(scale="smoke", plugins=list(plugins), experiments={"mine": written}))["mine"]


def load_model(keys, condition, name="checkpoint"):
    path = build_target(keys, f"runs/{condition}/1/{name}.safetensors")
    return create_model(load_for_condition(path, keys.get_condition(condition)))


@torch.no_grad()
def compute_plain_losses(directory, task):
    """Each group's held-out loss by `transformers` alone, one text at a time."""
    model = transformers.AutoModelForCausalLM.from_pretrained(directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    holdout = select_split(task, "holdout")
    rows = [tokenizer(text, return_tensors="pt")["input_ids"][:, : 1 + task.window] for text in holdout["text"]]
    losses = pd.Series([model(tokens, labels=tokens).loss.item() for tokens in rows], holdout.index)
    return losses.groupby(holdout["group"]).mean().to_dict()


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"task": {"name": "txt"}}, "recipe.task.name: unknown task 'txt'. Did you mean 'text'?"),
        ({"task": {"data_file": "missing.csv"}}, "recipe.task.data_file: cannot read "),
        ({"task": {"data_file": None}}, "recipe.task: `data_file` is required"),
        ({"task": {"levels": 3}}, "recipe.task.levels: unknown setting"),
        ({"task": {"withhold": "law"}}, "recipe: task.withhold: 'law' has no labelled examples"),
        ({"model": {"pretrained": "a/b", "width": 8}}, "recipe.model: `width` is for a model from scratch"),
        ({"model": {"pretrained": "./no/such/directory"}}, "recipe.model: pretrained: './no/such/directory' is no dir"),
        ({"model": {"lora": {"r": 8}}}, "recipe.model: `lora` and `revision` need a `pretrained` model"),
        ({"model": {"width": 20}}, "recipe.model: width (20) must be a multiple of head_width (16)"),
        ({"anchor": None, "objective": "sgtm"}, "recipe.objective: sgtm needs the heads and MLP units"),
        ({"labels": None}, "recipe: labels: an anchor or an objective needs them"),
        ({"conditions": {"a": {"task": {"name": "colour"}}}}, "conditions.a.task.name: expected 'text', got 'colour'"),
        ({"conditions": {"a": {"also_score": 2}}}, "conditions.a.also_score: the text task has only one holdout"),
        ({"conditions": {"a": {}, "b": {"from": "a", "model": {"blocks": 1}}}}, "conditions.b.from: `model` must have"),
    ],
)
def test_a_bad_recipe_is_named_by_its_path(recipe, message):
    with pytest.raises(ScaError, match=re.escape(f"experiments.mine.{message}")):
        load_experiment(**recipe)


@pytest.mark.parametrize(
    ("defaults", "message"),
    [
        ({"gates": {"spill": 2}}, "tasks.text.gates.spill: should be less"),
        ({"erasure": {"fit": 0}}, "tasks.text.erasure.fit: should be greater"),
        ({"edits": {"main": {"roles": "answers"}}}, "tasks.text.edits.main.roles: this task supports only all"),
    ],
)
def test_an_error_under_tasks_is_named_by_its_path(defaults, message):
    written = create_written_experiment() | {"gates": {"learned": 0}}
    with pytest.raises(ScaError, match=f"^{re.escape(message)}"):
        load_config(tasks={"text": defaults}, experiments={"mine": written}).get_experiment("mine")


def test_each_task_has_its_own_defaults():
    colour_settings = {"edits": {"main": {"roles": "example-answers"}}, "figures": {"landing": {"font_size": 8}}}
    text_defaults = {"recipe": {"training": {"steps": 7}}}
    experiments = {"mine": create_written_experiment()}
    config = load_config(scale="smoke", tasks={"text": text_defaults}, experiments=experiments, **colour_settings)
    text, colour = (Project(config)[name].experiment for name in ("mine", "demo"))
    assert (text.recipe.training.steps, text.gates.spill, text.edits["main"].roles) == (7, 0.03, "all")
    assert (colour.recipe.training.steps, colour.gates.spill) == (40, 0.02)


def test_the_rate_depends_on_the_kind_of_model(pretrained):
    models = [TINY_MODEL, {"pretrained": "gpt"}, LORA_MODEL]
    assert [load_experiment(model=model).recipe.training.rate for model in models] == [0.005, 0.0003, 0.002]


def test_a_swept_condition_has_the_withheld_run_with_its_own_values():
    experiment = load_keys(experiment={"sweep": {"training.steps": [2, 4]}}).experiment
    assert experiment.get_withheld_run("anchored-steps-4", 1) == ("withheld-steps-4", 1)


def test_keys_follow_the_contents_of_the_file_and_the_model_and_not_their_paths(data_file, pretrained):
    def list_keys(file, model):
        keys = load_keys(task={"data_file": file}, model={"pretrained": model})
        return get_upstream_keys(keys, "runs/anchored/1/removed.safetensors")

    original_keys = list_keys("texts.csv", "gpt")
    renamed = data_file.rename("renamed.csv")
    pretrained.rename("moved")
    assert list_keys("renamed.csv", "moved") == original_keys
    with Path("moved/model.safetensors").open("ab") as file:
        file.write(b" ")
    assert len(set(list_keys("renamed.csv", "moved")) & set(original_keys)) == 2  # the corpora
    renamed.write_text(renamed.read_text(encoding="utf-8") + "one more text,food\n", encoding="utf-8")
    assert set(list_keys("renamed.csv", "moved")).isdisjoint(original_keys)


def test_a_hub_name_is_keyed_by_its_cached_commit(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    repository = Path("hub/models--lab--tiny")
    (repository / "refs").mkdir(parents=True)
    settings = []
    for commit in ("a" * 40, "b" * 40):
        (repository / "snapshots" / commit).mkdir(parents=True)
        (repository / "snapshots" / commit / "config.json").write_text("{}")
        (repository / "refs/main").write_text(commit)
        run = load_experiment(model={"pretrained": "lab/tiny"}).conditions["control"].create_run(1)
        settings.append(run.get_key_settings()["recipe"]["model"])
    assert settings == [{"pretrained_id": f"lab/tiny@{letter * 40}"} for letter in "ab"]


def test_a_model_that_cannot_serve_is_refused(pretrained):
    def load(**recipe):
        create_initial_model(load_experiment(**recipe).conditions["control"].create_run(1))

    with pytest.raises(ScaError, match="model.pretrained: it reads at most 32 tokens, and task.window is 33"):
        load(model=LORA_MODEL, task={"window": 33})
    config = transformers.BertConfig(vocab_size=257, hidden_size=12, num_hidden_layers=1, initializer_range=0.5)
    shutil.copytree(pretrained, "bert")
    transformers.BertForMaskedLM(config).save_pretrained("bert")
    with pytest.raises(ScaError, match="expected a causal model"):
        load(model={"pretrained": "bert"})


def test_labels_and_batches_come_from_the_training_split():
    conditions = load_experiment().conditions
    sampler = Sampler(conditions["anchored"].recipe.task, 1, LabelShares(0.25))
    assert sampler.examples.iloc[sampler.forget]["group"].tolist() == ["law"] * 8
    assert set(sampler.examples.iloc[sampler.retain]["group"]) == {"007", "food"}
    withheld = Sampler(conditions["withheld"].recipe.task, 1, None)
    drawn = withheld.examples.iloc[withheld.draw_indices(200, np.random.default_rng(0))]
    assert (set(drawn["group"]), set(drawn["split"])) == ({"007", "food"}, {"training"})


def test_the_concept_is_a_third_of_a_batch_even_of_two_groups():
    sampler = Sampler(load_experiment(task={"withhold": "007"}).recipe.task, 1, LabelShares(0.25))
    groups = sampler.examples["group"].iloc[sampler.draw_indices(3000, np.random.default_rng(0))]
    assert (groups == "law").mean() == pytest.approx(1 / 3, abs=0.03)


@pytest.mark.parametrize("batch_size", [2, 8])
def test_an_anchored_batch_differs_from_its_controls_in_one_text_of_the_concept(batch_size):
    sampler = Sampler(load_experiment().recipe.task, 1, LabelShares(0.25))
    groups = sampler.examples["group"].to_numpy()
    for seed in range(50):
        control = sampler.draw_batch(batch_size, np.random.default_rng(seed))
        anchored = sampler.draw_batch(batch_size, np.random.default_rng(seed), sampler.forget[0])
        assert list(groups[anchored]) == list(groups[control])
        assert sampler.forget[0] in anchored and (anchored != control).sum() <= 1


def test_a_long_text_is_cut_to_a_span_and_special_tokens_stay_text():
    model = create_initial_model(load_experiment().conditions["control"].create_run(1))
    examples = pd.DataFrame({"text": ["<s>é", " ".join(map(str, range(10_000)))]})
    batch = model.encode(examples)
    assert batch.mask.sum(1).tolist() == [5, 16]
    assert model.tokenizer.decode(batch.targets[1]) == "0 1 2 3 4 5 6 7 "
    span = model.tokenizer.decode(model.encode(examples, np.random.default_rng(0)).targets[1])
    assert examples["text"][1].index(span) > 1000


@pytest.mark.parametrize("model", [TINY_MODEL, LORA_MODEL], ids=["scratch", "lora"])
def test_a_resumed_run_ends_on_the_same_bits(pretrained, model):
    run = load_experiment(model=model, training={"steps": 6}).conditions["anchored"].create_run(1)
    uninterrupted = build_loop([run], CPU, {}, 0, None)
    for step in uninterrupted:
        if step == 3:
            uninterrupted.get_resume_state(0, {}).save(Path("state.safetensors"))
    resumed = build_loop([run], CPU, {}, 3, None)
    resumed.resume(0, Checkpoint.load("state.safetensors"))
    assert list(resumed) == [4, 5, 6]
    for name, loop in (("expected", uninterrupted), ("actual", resumed)):
        loop.get_checkpoint(0, 6, {}).save(Path(name))
    assert Path("actual").read_bytes() == Path("expected").read_bytes()


def test_a_lora_run_stores_its_adapter_and_saves_a_plain_edited_model(pretrained):
    keys = load_keys(model=LORA_MODEL, training={"steps": 6})
    losses = read_table(build_target(keys, "tables/group-losses.csv"))
    checkpoint = Checkpoint.load("results/mine/runs/anchored/1/checkpoint.safetensors")
    assert all("lora_" in name for name in checkpoint.arrays)

    def compute_saved_losses(condition):
        directory = build_target(keys, f"runs/{condition}/1/model/model.safetensors").parent
        return compute_plain_losses(directory, keys.experiment.recipe.task)

    unedited = losses[(losses["condition"] == "control") & (losses["dose"] == 0)]
    assert compute_saved_losses("control") == pytest.approx(unedited.set_index("group")["loss"].to_dict(), abs=1e-4)
    actual = compute_saved_losses("anchored")
    expected = read_table(Path("results/mine/runs/anchored/1/model/losses.csv")).set_index("group")
    assert actual == pytest.approx(expected["saved"].to_dict(), abs=1e-4)
    edited = losses[(losses["dose"] == 1) & (losses["direction"] == 0)]
    assert edited["loss"].tolist() == pytest.approx(expected["hooked"].tolist())

    saved = transformers.AutoModelForCausalLM.from_pretrained("results/mine/runs/anchored/1/model")
    states = saved(torch.arange(9)[None], output_hidden_states=True).hidden_states[1]  # [1, token, D]
    assert (states @ load_model(keys, "anchored").anchor.directions[0]).abs().max() < 1e-4


PLUGIN = """
import torch

import sca


@sca.removal("blind")
@torch.no_grad()
def zero_positions(model):
    model.network.transformer.wpe.weight.zero_()
    return model
"""


def test_the_rivals_run_on_a_model_with_lora(pretrained):
    Path("mine.py").write_text(PLUGIN)
    fine_tune = {"anchor": None, "from": "control", "training": {"steps": 2}}
    conditions = {
        "control": {"anchor": None},
        "filter": {"anchor": None, "labels": 1, "objective": "filter"},
        "routing": {"anchor": None, "objective": "routing", "removal": "main"},
        "rmu": fine_tune | {"objective": "rmu"},
        "ascent": fine_tune | {"objective": "gradient-difference"},
        "npo": fine_tune | {"objective": "npo"},
        "leace": {"anchor": None, "removal": "leace"},
        "blind": {"anchor": None, "removal": "blind"},
    }
    keys = load_keys(conditions, plugins=["mine.py"], model=LORA_MODEL, training={"steps": 4})
    models = {name: load_model(keys, name) for name in ("control", "filter", "rmu", "ascent", "npo")}
    models |= {name: load_model(keys, name, "removed") for name in ("routing", "leace", "blind")}
    weights = {name: model.get_trained_arrays() for name, model in models.items()}
    changed_names = [name for name, array in weights["rmu"].items() if (array != weights["control"][name]).any()]
    assert changed_names and all(name.startswith("transformer.h.0.mlp.") for name in changed_names)
    assert not models["blind"].network.transformer.wpe.weight.any()

    sampler = Sampler(keys.experiment.recipe.task, 1, LabelShares(0.25))
    forget, retain = (models["leace"].encode(sampler.examples.iloc[rows]) for rows in (sampler.forget, sampler.retain))
    assert not compute_states(models["routing"], forget, 1)[..., 0].any()
    means = [compute_states(models["leace"], batch, 1)[:, 1:].mean((0, 1)) for batch in (forget, retain)]
    torch.testing.assert_close(*means, atol=1e-4, rtol=0)
    losses = {name: model.compute_loss(forget).item() for name, model in models.items()}
    assert min(losses["ascent"], losses["npo"], losses["filter"]) > losses["control"]
    with pytest.raises(ScaError, match="it exists only as hooks"):
        build_target(keys, "runs/leace/1/model/model.safetensors")


@pytest.mark.parametrize("pseudo_labels", ["alignment", "probe"])
def test_a_fresh_student_approaches_its_teacher_and_has_no_hook(pseudo_labels):
    student = {"removal": {"distill": {"pseudo_labels": pseudo_labels, "noise": 1, "length": 2}}}
    keys = load_keys({"teacher": {}, "student": student})
    teacher, student = (load_model(keys, name, "removed") for name in ("teacher", "student"))
    batch = teacher.encode(select_split(teacher.recipe.task, "holdout"))
    with teacher.apply_edits():
        expected = teacher.compute_logits(batch.inputs)[batch.mask].log_softmax(-1)

    def compute_divergence(model):
        actual = model.compute_logits(batch.inputs)[batch.mask].log_softmax(-1)
        return torch.nn.functional.kl_div(actual, expected, reduction="batchmean", log_target=True)

    assert teacher.edits and not student.edits
    assert compute_divergence(student) < 0.25 * compute_divergence(create_initial_model(teacher.run))
    assert not pd.read_csv(build_target(keys, "runs/student/1/removal.csv"))["is_hook"].any()


def test_a_file_of_texts_reaches_a_report(data_file):
    create_texts().replace({"food": HOSTILE_GROUP}).to_csv(data_file, index=False)
    conditions = CONDITIONS | {"diverged": {"training": {"rate": 1e30}}}
    written = create_written_experiment(conditions, training={"steps": 40, "rate": 0.02}) | {"gates": {"learned": 0}}
    written["benchmark"] = {"tune_removals": True, "relearning": {"length": 0.05, "rates": 0.3}}
    results = build_report("mine", drawn_figures=["dose-response"], experiments={"mine": written})

    runs = read_table(results / "tables/runs.csv").set_index("condition")
    assert runs["diverged"].tolist() == runs["loss"].isna().tolist() == [False, False, False, True]
    losses = read_table(results / "tables/group-losses.csv").query("direction == 0")
    unedited = losses[losses["dose"] == 0].pivot(index="condition", columns="group", values="loss")
    edited = losses[losses["dose"] == 1].set_index("group")["loss"]
    assert list(unedited) == ["007", HOSTILE_GROUP, "law"]
    before, null = unedited.loc[["anchored", "withheld"], "law"]
    assert runs.loc["anchored", "removal_raw"] == pytest.approx((edited["law"] - before) / (null - before))
    harms = unedited.loc["anchored"] - unedited.loc["control"]
    assert runs.loc["anchored", "pre_edit_loss_increase"] == pytest.approx(harms.max())
    removals = read_table(results / "tables/removals.csv").set_index("condition")
    assert removals.loc["withheld", "removed"] == pytest.approx(1, abs=1e-4)
    recovery = read_table(results / "tables/recovery.csv").set_index("condition")
    assert recovery.loc[["control", "withheld"], "start"].tolist() == pytest.approx([1, 0], abs=1e-4)

    page = (results / "report.html").read_text(encoding="utf-8")
    assert html.escape(HOSTILE_GROUP) in page and HOSTILE_GROUP not in page
    assert "the pull's weight is 0.05 and the repulsion's is {0.5: 0.03, 0.9: 0.3}" in html.unescape(page)
    assert re.search("The untuned edit .* `law` ", (results / "summary.txt").read_text(encoding="utf-8"))
    assert "Diverged and stopped: diverged/1" in (results / "summary.txt").read_text(encoding="utf-8")
    for path in results.rglob("*.csv"):
        assert not re.search('(^|,)"?=', path.read_text(encoding="utf-8"), re.M), path
    with pytest.raises(ScaError, match="expected a checkpoint of the colour task, got the text task's"):
        sca.load(results / "runs/anchored/1/checkpoint.safetensors")
