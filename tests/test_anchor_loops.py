"""`sca.Anchor` in the training loops that people write, on plain PyTorch models."""

import copy
import json
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import sca
from sca.anchoring.edit_aware import select_examples

X = torch.randn(16, 3, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(16) == 5


def create_anchor(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    return sca.Anchor(model, concepts=["c"], **{"pull": 1, "repel": 1, "position_tau": 1} | options)


def compute_task_loss(model, x=X):
    return (model(x) - 3).square().mean()


def flatten(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def compute_gradient(combine, **options):
    """Return the gradient of `combine(task loss, anchor's loss)` at the third step, from `torch.autograd.grad`."""
    anchor = create_anchor(**options)
    for _ in range(3):
        loss = combine(compute_task_loss(anchor.module), anchor.loss(LABELS))
        gradient = flatten(torch.autograd.grad(loss, list(anchor.module.parameters())))
    return gradient


@pytest.mark.parametrize(
    ("combine", "scale", "weight"),
    [
        (lambda task, term: task + 0.01 * term, 1, 0.01),
        (lambda task, term: term * 100 + task, 1, 100),
        (lambda task, term: 1024 * (task + term / 2), 1024, 0.5),
        (lambda task, term: task.add_(term * torch.tensor(3.0)) / 8, 1 / 8, 3),
        (lambda task, term: sum([2 * term, task]), 1, 2),
        (lambda task, term: torch.stack([task, term]) @ torch.tensor([1.0, 4]), 1, 4),
    ],
)
def test_a_factor_on_the_anchors_loss_is_its_weight_and_a_factor_on_the_sum_is_not(combine, scale, weight):
    task = compute_gradient(lambda task, term: task)
    anchored = compute_gradient(lambda task, term: task + term)
    assert (anchored - task).norm() > 0.1 * task.norm()
    expected = task + weight * (anchored - task)
    torch.testing.assert_close(compute_gradient(combine) / scale, expected, atol=1e-4 * weight, rtol=1e-3)


def test_the_unit_is_the_tasks_gradient_despite_a_warm_up_and_other_backward_passes():
    anchor = create_anchor()
    model = anchor.module
    h = F.linear(X, model[0].weight, model[0].bias)
    (gradient,) = torch.autograd.grad(compute_task_loss(model[1:], h), h)
    for weight in (0, 0.01, 1):
        (compute_task_loss(model) + weight * anchor.loss(LABELS)).backward(inputs=list(model.parameters()))
        (7 * compute_task_loss(model)).backward()
    assert anchor.get_metrics()["anchor/unit"] == pytest.approx((h.norm(dim=-1) * gradient.norm(dim=-1)).sum().item())


def test_a_loss_that_is_never_added_to_the_tasks_is_refused():
    anchor = create_anchor()
    with pytest.raises(sca.ScaError, match="Add `anchor.loss"):
        for _ in range(9):
            anchor.module(X)
            anchor.loss(LABELS).backward()


def test_accumulated_parts_give_the_gradient_of_the_whole_batch():
    task = compute_gradient(lambda task, term: task)
    terms = []
    for part_count in (1, 8):
        anchor = create_anchor()
        for _ in range(30):
            anchor.module.zero_grad()
            for x, labels in zip(X.chunk(part_count), LABELS.chunk(part_count), strict=True):
                ((compute_task_loss(anchor.module, x) + anchor.loss(labels)) / part_count).backward()
        terms.append(flatten(weight.grad for weight in anchor.module.parameters()) - task)
    assert (terms[1] - terms[0]).norm() < 0.1 * terms[0].norm()


def train_rows(direction_init, rows=slice(None), wrap=lambda model: model):
    """Return the anchor's part of the third step's gradient, and its directions; then run an edit-aware step."""
    anchor = create_anchor(direction_init=direction_init, steps=10)
    model, x, labels = wrap(anchor.module), X[rows], (torch.arange(16) % 8 == 0)[rows]
    for _ in range(3):
        model.zero_grad()
        (compute_task_loss(model, x) + anchor.loss(labels)).backward()
    gradient = flatten(weight.grad for weight in model.parameters()) - compute_gradient(lambda task, term: task)
    loss = compute_task_loss(model, x) + anchor.loss(labels)
    (loss + anchor.compute_edited_loss(lambda indices: compute_task_loss(model, x[indices]))).backward()
    return gradient, anchor.directions


def save_rank_results(rank, directory):
    torch.distributed.init_process_group("gloo", f"file://{directory}/rendezvous", rank=rank, world_size=2)
    rows, wrap = slice(8 * rank, 8 * rank + 8), nn.parallel.DistributedDataParallel
    torch.save([train_rows(name, rows, wrap) for name in ("axis", "mean_difference")], f"{directory}/{rank}")


def test_two_processes_agree_with_each_other_and_with_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.multiprocessing.spawn(save_rank_results, (tmp_path,), 2)
    first, second = (torch.load(tmp_path / str(rank)) for rank in (0, 1))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    expected, _ = train_rows("axis")
    assert (first[0][0] - expected).norm() < 0.15 * expected.norm()


def test_a_run_without_a_label_is_refused_at_its_end_and_at_an_edit():
    anchor = create_anchor(steps=2)
    anchor.module(X)
    anchor.loss(["other"] * 16)
    for call in (anchor.edit().__enter__, anchor.bake, lambda: anchor.loss([None] * 16)):
        with pytest.raises(sca.ScaError, match="no example had the label 'c'"):
            call()


def test_a_removed_anchor_refuses_to_act():
    anchor = create_anchor()
    anchor.module(X)
    anchor.remove()
    for call in (anchor.edit().__enter__, lambda: anchor.bake(writers="0"), lambda: anchor.loss(LABELS)):
        with pytest.raises(sca.ScaError, match="detached"):
            call()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_edited_and_unedited_passes_under_checkpointing_have_the_plain_gradient(use_reentrant):
    anchor, x = create_anchor(), X.clone().requires_grad_()
    model, plain = anchor.module, copy.deepcopy(anchor.module)
    expected = plain(x).square().sum() + plain[1:](plain[0](x) * (torch.arange(8) > 0)).sin().sum()
    expected.backward()
    loss = checkpoint(model, x, use_reentrant=use_reentrant).square().sum()
    with anchor.edit():
        loss = loss + checkpoint(model, x, use_reentrant=use_reentrant).sin().sum()
    with anchor.edit(axis=3):  # which neither pass was under
        loss.backward()
    torch.testing.assert_close(*(flatten(weight.grad for weight in each.parameters()) for each in (model, plain)))


@pytest.mark.parametrize("direction_init", ["axis", "mean_difference"])
def test_a_nan_under_the_mask_changes_neither_the_loss_nor_the_gradient(direction_init):
    mask = torch.arange(3).expand(16, 3) > 0
    results = []
    for value in (0.5, torch.nan):
        model, x = nn.Sequential(nn.Identity()), X.masked_fill(~mask[..., None], value).requires_grad_()
        anchor = sca.Anchor(model, "0", "c", direction_init=direction_init, steps=3)
        for _ in range(3):
            loss = model(x)[mask].square().sum() + anchor.loss(LABELS, mask)
            (gradient,) = torch.autograd.grad(loss, x)
        results.append((loss, gradient))
    torch.testing.assert_close(*results)


def test_a_copy_of_the_model_is_plain_and_a_copy_with_its_anchor_is_independent():
    anchor = create_anchor()
    (compute_task_loss(anchor.module) + anchor.loss(LABELS)).backward()
    unedited = anchor.module(X)
    with anchor.edit():
        edited = anchor.module(X)
        model_copy, anchor_copy = copy.deepcopy(anchor.module), copy.deepcopy(anchor)
        assert torch.equal(model_copy(X), unedited) and torch.equal(anchor_copy.module(X), unedited)
    with anchor_copy.edit():
        assert torch.equal(anchor_copy.module(X), edited) and torch.equal(anchor.module(X), unedited)
    anchor.bake(writers="0")
    contents = pickle.dumps(anchor.module)
    assert b"sca." not in contents
    torch.testing.assert_close(pickle.loads(contents)(X), edited)


def test_a_transformer_encoder_in_evaluation_has_its_sites_found_and_is_unchanged():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model, padding = nn.TransformerEncoder(layer, 2).eval(), torch.arange(3).expand(16, 3) > 1
    expected = model(X, src_key_padding_mask=padding)
    anchor = sca.Anchor(model, concepts="c")
    with torch.no_grad():
        torch.testing.assert_close(model(X, src_key_padding_mask=padding)[~padding], expected[~padding])
    assert anchor.alignment().shape == (2, 16, 3, 1)
    for sites in (None, "layers.*", model.layers, ["layers.0", model.layers[1]]):
        assert sca.Anchor(model, sites, "c").sites == ["layers.0", "layers.1"]


def test_packed_rows_have_the_loss_of_their_examples():
    anchor = create_anchor(balance=False)
    mask = torch.arange(3) < torch.arange(16)[:, None] % 3 + 1
    anchor.module(X)
    expected = anchor.loss(LABELS, mask)
    anchor.module(X[mask][None])
    starts = (torch.arange(3) == 0).expand(16, 3)[mask][None]
    torch.testing.assert_close(anchor.loss(LABELS, example_starts=starts), expected)


@pytest.mark.parametrize("batch_size", [1, 12])
def test_the_edited_loss_is_the_edited_models_on_examples_without_the_concept(batch_size):
    is_concept = torch.arange(240) % 4 == 0
    x = torch.randn(240, 1, 4).mul(0.1).add(torch.eye(4)[(~is_concept).long(), None]).requires_grad_()
    model = nn.Sequential(nn.Identity())
    anchor = sca.Anchor(model, "0", "c", steps=240 // batch_size, edit_aware={"start_fraction": 0.5, "loss_weight": 2})
    selected = []
    for rows in torch.arange(240).split(batch_size):
        model(x[rows])
        anchor.loss(rows % 24 == 0)
        alignment, selected_count = anchor.alignment(), len(selected)

        def compute_loss(indices, rows=rows):
            selected.extend(rows[indices].tolist())
            return model(x[rows[indices]]).square().sum(-1).mean()

        loss = anchor.compute_edited_loss(compute_loss)
        assert torch.equal(anchor.alignment(), alignment)
        negatives = [row for row in selected[selected_count:] if not is_concept[row]]
        assert loss.item() == pytest.approx(2 * x[negatives, :, 1:].square().sum().item() / (0.167 * batch_size))
    assert len(selected) == 20 and min(selected) >= 120


def test_a_classifiers_edited_pass_runs_on_the_concepts_edited_states():
    x = torch.tensor([[9.0, 1, 0], [0, 0, 2], [0, 0, 3], [0, 0, 4]], requires_grad=True)
    model = nn.Sequential(nn.Identity())
    anchor = sca.Anchor(model, "0", "c", edit_aware={"start_fraction": 0, "batch_fraction": 0.5, "loss_weight": 1})
    model(x)
    anchor.loss([1, 0, 0, 0])
    assert anchor.compute_edited_loss(lambda indices: model(x[indices]) @ torch.tensor([100.0, 7, 100])) == 7


@given(st.integers(1, 40), st.floats(0.05, 1))
def test_the_edited_pass_has_a_mean_weight_of_one_at_any_batch_size(batch_size, fraction):
    is_negative = torch.ones(1, batch_size, dtype=torch.bool)
    weights = [select_examples(is_negative, fraction, step)[2] for step in range(1, 201)]
    assert sum(weights) / 200 == pytest.approx(1, abs=0.1)


def test_a_mean_difference_removes_each_concept_and_leaves_the_others_and_the_sink():
    torch.manual_seed(0)
    basis = torch.linalg.qr(torch.randn(8, 8)).Q
    groups = torch.tensor([0, 1, 2, 2, 2, 0, 1, 2] * 8)
    means = 5 * basis[0] + torch.stack([3 * basis[1], basis[1] + 3 * basis[2], 0 * basis[0]])
    x = means[groups, None] + 0.01 * torch.randn(64, 4, 8)
    x[:, 0] = 100 * basis[3] + 20 * basis[0]
    model = nn.Sequential(nn.Identity())
    anchor = sca.Anchor(model, "0", ["a", "b"], direction_init="mean_difference", balance=False)
    with pytest.raises(sca.ScaError, match="has not been fitted"):
        anchor.edit().__enter__()
    for _ in range(8):
        model(x.requires_grad_())
        anchor.loss(["a", "b", None, None, None, "a", "b"] + [None] * 57)
    anchor.save("saved")
    anchor.remove()
    loaded = sca.Anchor.load(model, "saved")
    assert torch.equal(loaded.directions, anchor.directions)
    with loaded.edit("a"):
        torch.testing.assert_close(model(x)[groups > 0], x[groups > 0], atol=0.3, rtol=0)
    with loaded.edit(["a", "b"]):
        torch.testing.assert_close(model(x)[:, 1:], means[2].expand(64, 3, 8), atol=0.3, rtol=0)
        torch.testing.assert_close(model(x)[:, 0], x[:, 0])


def test_an_anchor_that_0_3_0_wrote_gives_the_edit_and_the_loss_that_it_gave():
    shutil.unpack_archive(Path(__file__).with_name("store-0.3.0.tar.xz"))
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    model.load_state_dict(load_file("saved-anchor/model.safetensors"))
    expected = load_file("saved-anchor/expected.safetensors")
    anchor = sca.Anchor.load(model, "saved-anchor")
    with torch.no_grad():
        model(expected["x"])
        torch.testing.assert_close(anchor.loss(expected["labels"]), expected["anchor_loss"])
        with anchor.edit("b", dose=0.75):
            torch.testing.assert_close(model(expected["x"]), expected["edited"])


def test_an_anchor_in_format_1_keeps_its_weights_and_its_state():
    options = {"sites": ["0"], "concepts": ["c"], "pulled": ["0"], "steps": 10, "balance": True, "pull": [[0, 0.2]]}
    options |= {"repel": [[0, 0.4]], "target": None, "cap": None, "position_tau": [[0, "Infinity"]]}
    options |= {"site_tau": [[0, 0.1]], "feature_dim": None}
    state = {"step": 7, "steps": 10, "unit": 3.0, "gains": [5.0]}
    Path("anchor.json").write_text(json.dumps({"format": 1, "options": options, "state": state}))
    model = nn.Sequential(nn.Identity())
    anchor = sca.Anchor.load(model, ".")
    assert anchor.state_dict().items() >= state.items()
    alpha = F.normalize(model(X), dim=-1)[..., 0]
    with torch.no_grad():
        torch.testing.assert_close(anchor.loss(LABELS), 3 * (0.2 * 5 * (1 - alpha[5].mean()) + 0.4 * (alpha**2).mean()))
    with pytest.raises(sca.ScaError, match="needs an anchor with direction_init='axis'"):
        sca.Anchor(model, "0", "c", direction_init="mean_difference").load_state_dict(state)


def test_the_report_covers_every_batch_without_padding_and_compares_with_a_control():
    anchor, control = create_anchor(), nn.Linear(4, 1)
    model = anchor.module
    groups = {"c": X[:8], "rest": X[8:]}

    def compute_losses(x):
        return torch.stack([compute_task_loss(model, part) for part in x.split(2)])

    report = anchor.report(groups, compute_losses, mask_fn=lambda x: x[..., 0] > 0, control_model=control, doses=[1])
    for name, x in groups.items():
        row = report.table.set_index("group").loc[name].iloc[0]
        assert row["alpha"] == pytest.approx(F.normalize(model[0](x), dim=-1)[x[..., 0] > 0][:, 0].mean().item())
        expected = (compute_task_loss(model, x) - compute_task_loss(control, x)).item()
        assert row["pre_edit_loss_increase"] == report.pre_edit_loss_increase[name] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(sca.ScaError, match="must call the anchored module"):
        anchor.report(groups, lambda x: model[:2](x), control_model=control)
