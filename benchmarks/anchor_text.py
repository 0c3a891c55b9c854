"""sca.Anchor's defaults on language models, beside a control, a withheld model and a tuned difference of means.

    python benchmarks/anchor_text.py language|distilgpt2|smollm2

Each finished run appends a line to results/anchor-text/STUDY.jsonl, and a second call trains only the missing ones.
To tune, use `--tuning`, whose seeds are never reported, with `--options '{"pull": 0.02}'`.
"""

import argparse
import json
import time
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import islice
from pathlib import Path

import pandas as pd
import torch
from text_studies import LanguageStudy, PretrainedStudy
from torch import nn

import sca
from sca.anchoring.sites import find_sites
from sca.method.erasure import fit_mean_difference
from sca.method.moments import RunningMoments

STUDIES = {  # each with its reporting seeds
    "language": (LanguageStudy, range(201, 209)),
    "distilgpt2": (partial(PretrainedStudy, "distilbert/distilgpt2", uses_lora=False), range(211, 214)),
    "smollm2": (partial(PretrainedStudy, "HuggingFaceTB/SmolLM2-135M", uses_lora=True), range(211, 214)),
}
TUNING_SEED = 1


def train_model(study, seed: int, condition: str, concept: str | None, options: dict):
    """Return the trained model, and its anchor if `condition` is "anchored"."""
    torch.manual_seed(seed)
    model = study.create_model().train()
    anchor = None
    if condition == "anchored":
        anchor = sca.Anchor(model, concepts=[concept], steps=study.step_count, **options)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(weights, betas=(0.9, 0.95), weight_decay=0.01, fused=True)
    batches = study.iter_batches(seed, withheld=concept if condition == "withheld" else None)
    for step, (tokens, labels) in enumerate(islice(batches, study.step_count)):
        optimiser.param_groups[0]["lr"] = study.get_learning_rate(step)
        torch.manual_seed(seed * study.step_count + step)  # the same dropout in every condition
        loss = study.compute_loss(model, tokens)
        if anchor:
            is_after_start = torch.arange(tokens.shape[1] - 1).expand(len(tokens), -1) > 0
            loss = loss + anchor.loss(labels, is_after_start)
            loss = loss + anchor.compute_edited_loss(
                lambda rows, tokens=tokens: study.compute_loss(model, tokens[rows])
            )
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1)
        optimiser.step()
    return (model.merge_and_unload() if hasattr(model, "merge_and_unload") else model).eval(), anchor


def compute_losses(study, model: nn.Module, groups: dict, edit=nullcontext) -> dict[str, float]:
    with edit():
        return {name: study.compute_loss(model, tokens).item() for name, tokens in groups.items()}


def fit_erasers(study, model: nn.Module, concept: str) -> dict:
    """Return each site's difference of means, from the anchor's labelled texts and known texts of other groups."""
    tokens, is_labelled = study.create_fitting_set(concept)
    erasers = {}

    def fit_site(site, inputs, h):
        moments = RunningMoments(h.shape[-1])
        moments.update(h[:, 1:].flatten(0, 1), is_labelled.bool().repeat_interleave(h.shape[1] - 1))
        erasers[site] = [vector.float() for vector in fit_mean_difference(moments)]

    with ExitStack() as hooks:
        for site in find_sites(model):
            hooks.enter_context(site.register_forward_hook(fit_site))
        study.compute_loss(model, tokens)
    return erasers


def apply_erasers(erasers: dict, sites: list[nn.Module], dose: float) -> ExitStack:
    """Return a context manager that brings every token but the first towards the other groups' mean, at `sites`."""

    def erase_states(site, inputs, h):
        reads, writes, centre = erasers[site]
        return torch.cat([h[:, :1], sca.method.remove(h[:, 1:], writes, dose, reads, centre @ reads)], 1)

    hooks = ExitStack()
    for site in sites:
        hooks.enter_context(site.register_forward_hook(erase_states))
    return hooks


def measure_tuned_edit(study, model: nn.Module, concept: str, edit) -> dict:
    """Return the test losses of the `edit(sites=, dose=)` that removes most within the spill limit on tuning texts."""
    sites = find_sites(model)
    site_sets = {"all": sites} | {str(index): [sites[index]] for index in {len(sites) * k // 4 for k in (1, 2, 3)}}
    unedited = pd.Series(compute_losses(study, model, study.tuning))
    best = (0.0, "all", 0.0)
    for name, site_set in site_sets.items():
        for dose in study.doses[::-1]:  # the strongest dose within the limit
            rise = pd.Series(compute_losses(study, model, study.tuning, partial(edit, sites=site_set, dose=dose)))
            rise -= unedited
            if rise.drop(concept).max() <= study.max_spill:
                best = max(best, (rise[concept], name, dose))
                break
    _, name, dose = best
    losses = compute_losses(study, model, study.test, partial(edit, sites=site_sets[name], dose=dose))
    return {"concept": concept, "setting": f"site {name}, dose {dose}", "losses": losses}


@torch.no_grad()
def measure_run(study, model: nn.Module, anchor: sca.Anchor | None, condition: str, concepts: list[str]) -> dict:
    """Return the test losses of the unedited model, and under each edit that applies to `condition`."""
    result = {"losses": compute_losses(study, model, study.test), "edits": []}
    for concept in concepts if condition == "control" else ():
        edit = partial(apply_erasers, fit_erasers(study, model, concept))
        result["edits"].append(measure_tuned_edit(study, model, concept, edit) | {"method": "mean difference, tuned"})
    if anchor:
        (concept,) = anchor.concepts
        result["metrics"] = anchor.get_metrics()
        losses = compute_losses(study, model, study.test, anchor.edit)
        result["edits"].append({"concept": concept, "method": "anchor", "losses": losses})
        result["edits"].append(measure_tuned_edit(study, model, concept, anchor.edit) | {"method": "anchor, tuned"})
        anchor.bake()
        losses = compute_losses(study, model, study.test)
        result["edits"].append({"concept": concept, "method": "anchor, baked", "losses": losses})
    return result


def create_table(runs: list[dict]) -> pd.DataFrame:
    """Return a row for each edit. `share` is the rise as a fraction of the way to the withheld model's loss."""
    losses = {(run["seed"], run["condition"], run["concept"]): pd.Series(run["losses"]) for run in runs}
    rows = []
    for run in runs:
        unedited = pd.Series(run["losses"])
        for edit in run["edits"]:
            concept, rise = edit["concept"], pd.Series(edit["losses"]) - unedited
            if (withheld := losses.get((run["seed"], "withheld", concept))) is None:
                continue
            row = {"concept": concept, "method": edit["method"], "seed": run["seed"], "rise": rise[concept]}
            row["share"] = rise[concept] / (withheld - unedited)[concept]
            row["spill"] = rise.drop(concept).max()
            row["pre_edit_loss_increase"] = (unedited - losses[run["seed"], "control", None]).max()
            rows.append(row)
    return pd.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--tuning", action="store_true", help="run the tuning seed, and not the reporting seeds")
    parser.add_argument("--options", type=json.loads, default={}, help="options of sca.Anchor, as JSON")
    parser.add_argument("--concept", help="run only this one")
    parser.add_argument("--out", type=Path, default=Path("results/anchor-text"))
    arguments = parser.parse_args()
    create_study, seeds = STUDIES[arguments.study]
    study = create_study()
    if arguments.concept not in (None, *study.concepts):
        parser.error(f"--concept must be one of {study.concepts}, got {arguments.concept!r}.")
    concepts = [arguments.concept] if arguments.concept else list(study.concepts)
    path = arguments.out / f"{arguments.study}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    finished_runs = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    runs = []
    conditions = [(condition, concept) for concept in concepts for condition in ("anchored", "withheld")]
    for seed in [TUNING_SEED] if arguments.tuning else seeds:
        for condition, concept in [("control", None), *conditions]:
            key = {"seed": seed, "condition": condition, "concept": concept}
            key |= {"anchored": {"options": arguments.options}, "control": {"fitted": concepts}}.get(condition, {})
            run = next((run for run in finished_runs if run.items() >= key.items()), None)
            if run is None:
                start = time.process_time()
                model, anchor = train_model(study, seed, condition, concept, arguments.options)
                run = key | {"training_cpu_seconds": time.process_time() - start}
                run |= measure_run(study, model, anchor, condition, concepts)
                run["cpu_seconds"] = time.process_time() - start
                with path.open("a") as file:
                    print(json.dumps(run), file=file)
                print(f"{key}: {run['cpu_seconds']:.0f} s", flush=True)
            runs.append(run)
    table = create_table(runs).drop(columns="seed")
    print(table.groupby(["concept", "method"]).agg(["median", "min", "max"]).round(3).to_string())


if __name__ == "__main__":
    main()
