"""Train the arms of one of edit-aware training's studies as stacks, and write a row of raw scores for each run.

python benchmarks/edit_aware.py STUDY OUTPUT.csv [cpu|cuda]

benchmarks/edit-aware.yaml has the studies: `tuning` for the defaults, and the others for the limits of the method.
"""

import sys
from functools import cache
from pathlib import Path

import pandas as pd
import torch

import sca
from sca.benchmark.criteria import is_clean
from sca.settings.config import load_config
from sca.settings.files import merge_settings, read_yaml
from sca.tasks.colour.data.datasets import make_holdout
from sca.tasks.colour.data.ideal import compute_expected_match
from sca.tasks.colour.measurements.answers import IdealReference, compute_total_variation
from sca.tasks.colour.model.edits import compose_edits
from sca.tasks.colour.model.inference import run_inference
from sca.tasks.colour.model.ngpt import NGPT
from sca.tasks.colour.settings.edits import Edit
from sca.tasks.colour.settings.recipe import Run
from sca.tasks.colour.settings.task_config import TaskConfig
from sca.tasks.colour.training.batches import Batch, Sampler, draw_uniform
from sca.tasks.colour.training.launch import build_loop
from sca.tasks.colour.training.loop import History, Loop

STUDIES_PATH = Path(__file__).with_name("edit-aware.yaml")
WRONG_LABEL_SEED_OFFSET = 2**20  # gives the wrong labels their own random stream


def add_wrong_labels(wrong_fraction: float) -> None:
    """Patch `Sampler` to label a fixed subset of other ops' lines, so that `wrong_fraction` of all labels is wrong."""
    read_batch = Sampler.read_windows

    def read_mislabelled_batch(sampler: Sampler, start: torch.Tensor, window: torch.Tensor) -> Batch:
        batch = read_batch(sampler, start, window)
        other_op_count = sampler.results.shape[3] - 1
        rate = sampler.label_rate * wrong_fraction / (1 - wrong_fraction) / other_op_count
        is_drawn = draw_uniform(sampler.seed + WRONG_LABEL_SEED_OFFSET, 0, batch.context) < rate
        is_present = torch.arange(batch.op.shape[-1], device=start.device) <= batch.line[..., -1:]
        is_other = batch.op[..., None] != sampler.concept_ops
        return batch._replace(labelled=batch.labelled | ((is_drawn & is_present)[..., None] & is_other))

    Sampler.read_windows = read_mislabelled_batch


@cache
def get_reference(task: TaskConfig, concept: str) -> IdealReference:
    return IdealReference(task, make_holdout(task.grammar, task.usual_examples, task.holdout), (concept,))


def score_run(loop: Loop, history: History, concept: str) -> dict[str, float]:
    """Return the raw scores of the run in `history` under the default main edit, targeting `concept`."""
    recipe = history.run.recipe
    reference = get_reference(recipe.task, concept)
    tensors = history.get_checkpoint(loop.total_steps, {}).to_tensors(str(loop.trainer.device))
    model = NGPT(loop.inference_backend, recipe.task.levels, *tensors)
    edit = get_main_edit().model_copy(update={"concept": (concept,)})
    edits = [None, *(compose_edits([edit.resolve(recipe, dose)]) for dose in edit.doses)]
    answers = [run_inference(model, reference.holdout.contexts, intervention).probabilities for intervention in edits]
    contexts = reference.context_table
    # [op, dose]
    eem = pd.DataFrame([compute_expected_match(p, reference.truth) for p in answers]).T.groupby(contexts["op"]).mean()
    bounds = contexts.groupby("op")[["floor", "ceiling", "null"]].mean()
    drops = eem.rsub(eem[0], axis=0).iloc[:, 1:]
    gain, max_gain = eem[0] - bounds["floor"], bounds["ceiling"] - bounds["floor"]
    is_concept = (contexts["op"] == concept).to_numpy()
    distances = [
        compute_total_variation(p[is_concept], reference.null[is_concept]).mean() for p in (answers[0], answers[-1])
    ]
    suffix = "" if concept == recipe.task.concepts[0] else f"_{concept}"
    names = ("pseudo_positive_fraction", "pseudo_true_positive_rate", "pseudo_false_positive_rate")
    return {
        "eem": eem[0].mean(),
        "other_eem": eem[0].drop(concept).mean(),
        "skill": gain.sum() / max_gain.sum(),
        "hsv_skill": (gain / max_gain)[recipe.task.hsv_ops].mean(),
        "removal_raw": drops.loc[concept].iloc[-1] / (eem[0] - bounds["null"])[concept],
        "spill_raw": drops.drop(concept).max(axis=None),
        "tv_clean": distances[0],
        "tv_edited": distances[1],
        "pseudo_labels_unsound": history.records[-1].get("pseudo_labels_unsound"),
    } | {name: history.records[-1].get(name + suffix) for name in names}


@cache
def get_main_edit() -> Edit:
    return load_config().get_experiment("demo").edits["main"]


def run_study(study: dict, device: torch.device) -> pd.DataFrame:
    if wrong_fraction := study.get("wrong_labels"):
        add_wrong_labels(wrong_fraction)
    first_seed, last_seed = study["seeds"]
    stacks: dict[tuple, list[tuple[str, Run]]] = {}
    for arm, overrides in study["arms"].items():
        recipe = sca.recipe(study.get("scale", "fast"), **merge_settings(study["recipe"], overrides))
        for run in (Run(recipe=recipe, seed=seed) for seed in range(first_seed, last_seed + 1)):
            stacks.setdefault(run.stack_shape, []).append((arm, run))
    rows = []
    for members in stacks.values():
        arms, runs = zip(*members, strict=True)
        loop = build_loop(runs, device)
        list(loop)  # iterating trains
        for arm, history in zip(arms, loop.histories, strict=True):
            for concept in history.run.recipe.task.concepts:
                scores = score_run(loop, history, concept)
                rows.append({"arm": arm, "seed": history.run.seed, "concept": concept} | scores)
    return pd.DataFrame(rows)


if __name__ == "__main__":
    name, output_path, *device_name = sys.argv[1:]
    torch.set_num_threads(1)
    table = run_study(read_yaml(STUDIES_PATH)[name], torch.device(*device_name or ["cpu"]))
    table.round(4).to_csv(output_path, index=False)
    table["clean"] = is_clean(table["removal_raw"], table["spill_raw"], min_removal=0.9, max_harm=0.02)
    print(table.drop(columns="seed").groupby(["arm", "concept"], sort=False).mean().round(3).to_string())
