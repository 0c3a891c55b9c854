"""The measurement `remove`: apply a condition's removal to one run, and score the model before and after it."""

from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from sca.benchmark.adapter import Adapter, Dataset, Labelled, Model
from sca.benchmark.criteria import get_score_sign
from sca.benchmark.distillation import distill_model
from sca.benchmark.probes import compute_probe_aucs
from sca.benchmark.tuning import compare_scores, select_candidate
from sca.cache import registry
from sca.report.spreadsheets import escape_formulas
from sca.settings.benchmark import DistillationConfig, ErasureConfig, TuningConfig
from sca.settings.components import measurement
from sca.settings.errors import ScaError, wrap_plugin_errors
from sca.settings.files import format_setting
from sca.settings.recipe import LabelShares

TUNED_SETTINGS = ("slices", "roles", "dose")


def apply_removal(
    adapter: Adapter, model: Model, labelled: Labelled | None, name: str, settings: dict[str, Any]
) -> Model:
    """Return the result of the removal `name` with `settings`. `model` is the run's, and is not modified."""
    removal = registry.get_component("removal", name, task_name=adapter.task.name)
    if removal.built_in:
        inputs = {"adapter": adapter, "model": model, "labelled": labelled}
        return removal.function(*(inputs[parameter] for parameter in removal.inputs), **settings)
    arguments = (adapter.load_model(), labelled)  # a copy, since a plugin may modify it
    with wrap_plugin_errors(f"the removal {name!r}"):
        result = removal.function(*arguments[: len(removal.inputs)], **settings)
    if not isinstance(result, type(model)):
        raise ScaError(f"the removal {name!r} must return a model, not a {type(result).__name__}.")
    return result


def select_labelled_lines(adapter: Adapter, labels: LabelShares | None) -> Labelled | None:
    """Return the forget and retain lines that a removal is given, or None without `labels`."""
    return Labelled(*map(adapter.select_lines, adapter.draw_labels(labels))) if labels else None


def _has_same_weights(model: Model, other: Model) -> bool:
    pairs = zip(model.parameters(), other.parameters(), strict=True)
    return all(weight.cpu().equal(other_weight.cpu()) for weight, other_weight in pairs)


def override_settings(settings: dict[str, Any], choice: dict[str, Any]) -> dict[str, Any]:
    """Return a removal's `settings` with the slices, roles and dose of `choice`."""
    if "dose" in settings:
        return settings | {name: choice[name] for name in TUNED_SETTINGS}
    update = {"slices": choice["slices"], "roles": choice["roles"], "doses": (choice["dose"],)}
    return {"edit": settings["edit"].model_copy(update=update)}


def tune_removal(
    adapter: Adapter, remove_at: Callable[[dict[str, Any]], Model], tuning_set: Dataset, tuning: TuningConfig
) -> dict[str, Any] | None:
    """Return the best slices, roles and dose on `tuning_set`, or None if no candidate removes the concept.

    `remove_at(choice)` returns the model after the removal. Every method has the same candidates.
    """
    sign = get_score_sign(adapter.task)

    def score_model(model: Model) -> Any:
        return sign * adapter.score_groups(model, tuning_set)[adapter.task.score_column]

    before = score_model(adapter.load_model())
    null_score = sign * adapter.compute_null_score(tuning_set)
    candidates = []
    for (slices, roles), dose in product(adapter.list_edit_sites(), tuning.doses):
        choice = {"slices": slices, "roles": roles, "dose": dose}
        after = score_model(remove_at(choice))
        candidates.append(choice | compare_scores(before, after, [adapter.concept], null_score))
    return select_candidate(candidates, tuning.min_removal, tuning.max_spill)


@measurement(
    "remove",
    files=["removed.safetensors", "removal.csv"],
    conditions=["methods", "controls", "withheld"],
    section="rivals",
)
def measure_removal(
    output_directory: Path,
    adapter: Adapter,
    removal: tuple[str, dict[str, Any]] | None,
    labels: LabelShares | None,
    distillation: DistillationConfig | None,
    training: Any,
    erasure: ErasureConfig,
    scored_on: str,
    tuning: TuningConfig | None,
) -> None:
    """Write the model after `removal`, and a row of scores for each group. Without a removal, it is the run's model."""
    model = adapter.load_model()
    fitting_set, tuning_set = adapter.draw_fitting_and_tuning_sets(erasure.fit, erasure.tune)
    test_set = tuning_set if scored_on == "tuning" else adapter.holdout
    before = after = adapter.score_groups(model, test_set)
    choice = None
    if removal and not adapter.has_diverged:
        name, settings = removal
        remove = partial(apply_removal, adapter, model, select_labelled_lines(adapter, labels), name)
        if tuning and (name == "edit" or set(TUNED_SETTINGS) <= set(settings)):
            choice = tune_removal(adapter, lambda trial: remove(override_settings(settings, trial)), tuning_set, tuning)
        model = remove(override_settings(settings, choice) if choice else settings)
    if distillation and labels and not adapter.has_diverged:
        model = distill_model(adapter, model, labels, distillation, training)
    if removal or distillation:
        after = adapter.score_groups(model, test_set)

    score_column = adapter.task.score_column
    aucs = [np.nan] * len(adapter.probe_names)
    if after[score_column].notna().all():
        aucs = compute_probe_aucs(adapter, model, fitting_set, test_set)
    columns = {f"{score_column}_before": before[score_column], "tv_before": before["tv"]}
    columns["labelled"], columns["retain_labelled"] = map(len, adapter.draw_labels(labels)) if labels else (0, 0)
    columns["is_hook"] = bool(removal) and _has_same_weights(model, adapter.load_model())
    columns |= {f"auc_{name}": auc for name, auc in zip(adapter.probe_names, aucs, strict=True)}
    if tuning:
        columns |= {name: format_setting("", choice[name]) if choice else "" for name in TUNED_SETTINGS}
    adapter.save_model(model, output_directory / "removed.safetensors")
    escape_formulas(after.assign(**columns).reset_index()).to_csv(output_directory / "removal.csv", index=False)
