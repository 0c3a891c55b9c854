"""Distillation after a removal: its settings, its pseudo-labels and its student."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import CPU, ROOT, create_smoke_run, get_run_key, get_upstream_keys

import sca
from sca.benchmark.distillation import distill_model, find_pseudo_positive_lines
from sca.settings.benchmark import DistillationConfig
from sca.settings.config import load_config
from sca.settings.recipe import LabelShares
from sca.tasks.colour.benchmark import ColourAdapter
from sca.tasks.colour.data.datasets import make_corpus, make_holdout
from sca.tasks.colour.measurements.answers import IdealReference
from sca.tasks.colour.training.student import StudentTrainer, create_noised_state, replace_lines
from sca.workflow.job_keys import Project

LABELS = LabelShares(0.2)


def create_adapter(name, directory):
    """Return the adapter of a trained model, with a small corpus."""
    checkpoint = sca.load(ROOT / f"tests/trained/{name}.safetensors").to_checkpoint()
    task = checkpoint.run.recipe.task.model_copy(update={"contexts": 3000})
    make_corpus(task).save(directory / "corpus.npz")
    holdout = IdealReference(task, make_holdout(task.grammar, 3, 40))
    return ColourAdapter(checkpoint.copy_with_task_config(task), holdout, CPU, directory / "corpus.npz")


def test_a_student_shares_its_teachers_run_and_is_keyed_by_its_teachers_settings():
    fitted = {"anchor": None, "labels": 0.2}
    conditions = {
        "control": {"anchor": None},
        "anchor": {"labels": 0.2},
        "student": {"like": "anchor", "removal": {"distill": {"teacher": "main"}}},
        "implicit": {"like": "anchor", "removal": "distill"},
        "fitted": fitted | {"sweep": {"removal.distill.teacher.leace.slices": [1, 2]}},
    }
    keys = Project(load_config(scale="smoke", experiments={"x": {"conditions": conditions}}))["x"]
    run_keys = {name: get_run_key(keys, name, 1) for name in keys.experiment.conditions}
    assert run_keys["student"] == run_keys["anchor"] and run_keys["fitted-slices-1"] == run_keys["control"]
    removal_keys = {name: get_upstream_keys(keys, f"runs/{name}/1/removal.csv")[-1] for name in run_keys}
    assert removal_keys.pop("implicit") == removal_keys["student"]
    assert len(set(removal_keys.values())) == 5


@given(st.sets(st.integers(0, 179), max_size=170))
def test_replacing_lines_keeps_each_other_line_whole(excluded):
    corpus = make_corpus(create_smoke_run(task={"contexts": 200, "examples": [1, 3, 5]}).recipe.task)

    def list_lines(corpus):
        lines = np.split(corpus.tokens, np.cumsum(6 * (corpus.examples.astype(int) + 1))[:-1])
        return [(op, line.tobytes()) for op, line in zip(corpus.op, lines, strict=True)]

    before, after = list_lines(corpus), list_lines(replace_lines(corpus, np.array(list(excluded), int), 180))
    assert set(after[:180]) == {line for index, line in enumerate(before[:180]) if index not in excluded}
    assert after[180:] == before[180:]


@pytest.mark.parametrize(("name", "kind"), [("hinge", "alignment"), ("control", "probe")])
def test_pseudo_labels_find_unlabelled_lines_of_the_concept(tmp_path, name, kind):
    adapter = create_adapter(name, tmp_path)
    task = adapter.recipe.task
    is_positive = np.isin(np.arange(2700), find_pseudo_positive_lines(adapter, adapter.load_model(), LABELS, kind, 0.5))
    is_concept = make_corpus(task).op[:2700] == task.ops.index("difference")
    assert is_positive[adapter.draw_labels(LABELS)[0]].all()
    assert is_positive[is_concept].mean() > 0.8 and is_positive[~is_concept].mean() < 0.2
    with pytest.raises(sca.ScaError, match="need forget and retain lines, got 0 and 0"):
        find_pseudo_positive_lines(adapter, adapter.load_model(), LabelShares(1e-9), kind, 0.5)


def test_the_students_loss_is_the_cross_entropy_from_the_edited_teacher(tmp_path):
    adapter = create_adapter("hinge", tmp_path)
    unedited = adapter.load_model()
    teacher = unedited.edited(dose=1)
    run = unedited.run.create_fork(unedited.recipe.model_copy(update={"anchor": None}), 1)
    trainer = StudentTrainer(run, make_corpus(unedited.task), teacher.to_checkpoint(), CPU)
    trainer.load_fork_state(create_noised_state(teacher.to_checkpoint(), 0))
    batch = trainer.draw_batches(1)[0].select_step(0)
    expected = F.cross_entropy(unedited(batch.tokens[0]).mT, teacher(batch.tokens[0]).softmax(-1).mT)
    assert trainer.compute_task_loss(batch)[0].item() == pytest.approx(expected.item(), abs=2e-3)
    fresh = create_noised_state(teacher.to_checkpoint(), 1)
    assert torch.cosine_similarity(fresh.weights, trainer.weights, -1).mean().abs() < 0.02


def test_distilling_a_model_into_itself_moves_its_edit_into_the_weights(tmp_path):
    adapter = create_adapter("hinge", tmp_path)
    model = adapter.load_model()
    config = DistillationConfig(noise=0, length=0.01, rate=0.1)
    student = distill_model(adapter, model.edited(dose=1), LABELS, config, model.recipe.training)
    before, after = (adapter.score_groups(scored, adapter.holdout)["eem"] for scored in (model, student))
    assert not student.run.edits
    assert after["difference"] < 0.5 * before["difference"] and after["mix"] > 0.5 * before["mix"]
