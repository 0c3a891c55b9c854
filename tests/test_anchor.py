"""`sca.Anchor` on plain PyTorch models."""

import subprocess
import sys
from itertools import chain, repeat

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp
from torch import nn
from torch.utils.checkpoint import checkpoint

import sca
from sca.anchoring.alignment import FeatureFunction, compute_alignment


def create_mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 32), nn.ReLU(inplace=True), nn.Linear(32, 8), nn.Linear(8, 4))


def test_importing_anchor_loads_no_workflow_library():
    program = (
        "import sys, sca; sca.Anchor; assert not {'snakemake', 'numba', 'transformers', 'pandas'} & set(sys.modules)"
    )
    subprocess.check_call([sys.executable, "-c", program])


@pytest.mark.parametrize("has_token_labels", [False, True])
def test_the_loss_is_the_formula_with_padding_and_several_concepts(has_token_labels):
    model, x = create_mlp(), torch.randn(3, 5, 6)
    states = [model[0](x).detach(), model[:3](x).detach()]
    anchor = sca.Anchor(model, ["0", "2"], ["a", "b"], balance=False, pull=2, repel=3, position_tau=0.5, site_tau=0.2)
    model(x)
    alpha = np.stack([F.normalize(h, dim=-1)[..., :2] for h in states])
    np.testing.assert_allclose(anchor.alignment().detach(), alpha, atol=1e-6)
    mask = np.arange(5) < np.array([[5], [2], [4]])
    labels = np.array([[1, 0], [1, 1], [0, 0]], bool)
    token_labels = labels[:, None] & (np.arange(5) > 0)[:, None]

    def compute_soft_minimum(x, tau):
        return -tau * (logsumexp(-np.array(x) / tau) - np.log(len(x)))

    def compute_pull(row, concept):
        misses = 1 - alpha[:, row, :, concept]
        if has_token_labels:
            site_pulls = misses[:, mask[row] & token_labels[row, :, concept]].mean(1)
        else:
            site_pulls = [compute_soft_minimum(site_misses[mask[row]], 0.5) for site_misses in misses]
        return compute_soft_minimum(site_pulls, 0.2)

    pull = (compute_pull(0, 0) + compute_pull(1, 0)) / 2 + compute_pull(1, 1)
    expected = 2 * pull + 3 * (alpha[:, mask] ** 2).sum(-1).mean()
    loss = anchor.loss(token_labels if has_token_labels else labels, mask)
    assert loss.item() == pytest.approx(expected, rel=1e-5)
    loss.backward()  # although the ReLU has overwritten the first site's output


@given(st.integers(0, 99), st.integers(1, 3), st.booleans())
def test_the_feature_function_has_the_gradient_of_the_cosine(seed, axis_count, is_fitted):
    h = torch.randn(2, 3, 5, generator=torch.Generator().manual_seed(seed), requires_grad=True)
    gradient_sum = torch.zeros(())
    directions = F.normalize(h.detach()[0, :axis_count] + 1) if is_fitted else torch.eye(5)[:axis_count]
    output, features = FeatureFunction.apply(h, h.detach(), directions if is_fitted else axis_count, gradient_sum)
    fused_loss = (3 * output).sum() + compute_alignment(features).sin().sum()
    unfused_loss = (3 * h).sum() + sca.method.alignment(h, directions).sin().sum()
    torch.testing.assert_close(torch.autograd.grad(fused_loss, h), torch.autograd.grad(unfused_loss, h))
    torch.testing.assert_close(gradient_sum, (3 * 5**0.5 * h.norm(dim=-1)).sum())


@given(st.integers(0, 99), st.sampled_from([None, 0.5]), st.sampled_from([0.01, 1, float("inf")]))
def test_the_closed_form_gradient_is_that_of_the_methods_terms(seed, cap, tau):
    generator = torch.Generator().manual_seed(seed)
    h = torch.randn(4, 3, 5, generator=generator, requires_grad=True)
    mask = (torch.rand(4, 3, generator=generator) < 0.6) | (torch.arange(3) == 1)
    labels = torch.tensor([[1, 0], [1, 1], [0, 0], [0, 0]], dtype=torch.bool)
    model = nn.Sequential(nn.Identity(), nn.Tanh(), nn.Softplus())
    options = {"pull": 2, "repel": 3, "cap": cap, "position_tau": tau, "site_tau": 0.3, "pulled": ["0", "2"]}
    anchor = sca.Anchor(model, "*", ["a", "b"], balance=False, **options)
    model(h)
    loss = anchor.loss(labels, mask)
    states = torch.stack([h, h.tanh(), F.softplus(h.tanh())], 1)
    alpha = sca.method.alignment(states, torch.eye(5)[:2]).mT  # [example, site, concept, token]
    expected = 3 * sca.method.repulsion(alpha, mask).mean()
    for index in range(2):
        pulls = sca.method.pull(sca.method.miss(alpha[:, ::2, index], cap), tau, 0.3, mask)
        expected = expected + 2 * pulls[labels[:, index]].mean()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, h), torch.autograd.grad(expected, h), atol=1e-4, rtol=1e-4)


def train_classifier(scale=1.0, steps=400, **options):
    """Return the anchor and report of a classifier of four clusters, with a tenth of the first class labelled."""
    model = create_mlp()
    y = torch.arange(400) % 4
    x = 2 * torch.eye(6)[y] + 0.4 * torch.randn(400, 6)
    labels = (y == 0) & (torch.arange(400) < 40)
    anchor = sca.Anchor(model, "2", "first", steps=steps, **options)
    optimiser = torch.optim.Adam(model.parameters(), 0.01, eps=1e-30)
    sampler = sca.LabelledBatches(labels, 41)
    for batch in chain.from_iterable(repeat(sampler, steps // len(sampler))):
        loss = scale * F.cross_entropy(model(x[batch]), y[batch]) + anchor.loss(labels[batch])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    groups = {name: (x[y == index], y[y == index]) for index, name in enumerate(["first", "b", "c", "d"])}
    return anchor, anchor.report(groups, lambda data: F.cross_entropy(model(data[0]), data[1]))


def test_the_defaults_anchor_a_classifier_whatever_the_scale_of_its_loss():
    _, report = train_classifier()
    _, scaled = train_classifier(scale=2.0**-12)
    full_dose = report.table.query("anchored and dose == 1").set_index("group")
    assert report.reads and report.carries
    assert full_dose["alpha"]["first"] > 0.9 and full_dose["rise"]["first"] > 10 * full_dose["rise"].drop("first").max()
    assert full_dose["loss"].drop("first").max() < 0.1
    np.testing.assert_allclose(scaled.table["loss"], report.table["loss"], atol=1e-3)
    assert len(report.plot().axes[0].get_legend().get_texts()) == 5


def test_the_report_says_when_an_axis_reads_a_concept_but_does_not_carry_it():
    model = nn.Sequential(nn.Identity(), nn.Linear(4, 1, bias=False))
    model[1].weight.data = torch.tensor([[0.0, 1, 1, 1]])
    groups = {"c": torch.ones(2, 4), "rest": torch.tensor([[0.0, 1, 1, 1]])}
    report = sca.Anchor(model, "0", "c").report(groups, lambda x: (model(x) - 4).square())
    assert report.verdict.startswith(
        "The axis reads 'c' but does not carry it: its mean α leads every other group's by 0.50"
    )
    assert model.training


def test_edits_on_an_image_and_on_a_module_that_returns_a_tuple():
    convolution, x = nn.Conv2d(3, 4, 1), torch.randn(2, 3, 5, 5)
    h = convolution(x)
    anchor = sca.Anchor(convolution, "", ["a", "b"])
    norm = h.norm(dim=1)
    for edit, expected in (
        ({"concept": "b", "dose": 0.5}, [h[:, 0], h[:, 1] / 2]),
        ({"kind": "swap"}, [h[:, 1], h[:, 0]]),
        ({"kind": "add"}, [h[:, 0] + norm, h[:, 1]]),
        ({"direction": [0, 2, 0, 0]}, [h[:, 0], 0 * h[:, 1]]),
    ):
        with anchor.edit(**edit):
            torch.testing.assert_close(convolution(x), torch.stack([*expected, h[:, 2], h[:, 3]], 1))
    assert torch.equal(convolution(x), h)
    gru = nn.GRU(3, 4, batch_first=True)
    with sca.Anchor(gru, "", "a").edit(mask=[[1, 0]]):
        assert (gru(torch.ones(1, 2, 3))[0][0, :, 0] == 0).tolist() == [True, False]


def test_a_loaded_anchor_gives_the_loss_of_the_saved_one():
    anchor, _ = train_classifier(steps=20, pull={0: 0, 0.4: 0.2}, site_tau=float("inf"))
    anchor.save("saved")
    model, x = create_mlp(), torch.randn(4, 6)
    model.load_state_dict(anchor.module.state_dict())
    loaded = sca.Anchor.load(model, "saved")
    model(x)
    anchor.module(x)
    assert loaded.loss([1, 0, 0, 0]) == anchor.loss([1, 0, 0, 0]) > 0


def test_bake_on_named_writers_is_the_hooks_edit():
    model, x = create_mlp(), torch.randn(4, 6)
    anchor = sca.Anchor(model, "2", "a")
    with anchor.edit():
        expected = model(x)
    for writers, message in ((None, "Give `writers`"), (["2", "1"], "'1' is a ReLU"), (["2", "3"], "widths")):
        with pytest.raises(sca.ScaError, match=message):
            anchor.bake(writers=writers)
    assert not torch.allclose(model(x), expected)
    anchor.bake(writers=["2"])
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: sca.Anchor(model, ["22"], ["a"]), "sites: unknown module '22'"),
        (lambda model: sca.Anchor(model, ["2"], ["a"], pul=1), "Did you mean 'pull'"),
        (lambda model: sca.Anchor(model, ["2"], ["a"]).loss([1]), "no forward pass"),
        (
            lambda model: create_anchor_after_pass(model).loss(torch.ones(3, 2)),
            r"\[batch, concept\] = \[3, 1\].*got \[3, 2\]",
        ),
        (lambda model: create_anchor_after_pass(model).loss([0, 2, 1]), "0 and 1, got 2"),
        (lambda model: create_anchor_after_pass(model).loss([0, 1, 1], torch.ones(3, 4)), r"mask:.*\[3, 5\]"),
        (lambda model: create_anchor_after_pass(model.requires_grad_(False)).loss([0, 1, 1]), "have no gradient"),
        (lambda model: create_anchor_after_pass(model).edit("b").__enter__(), "unknown concept 'b'"),
        (lambda model: sca.Anchor(model, ["2"], ["a"]).report({"a": 0}, model), "groups: expected at least 2, got 1"),
    ],
)
def test_an_invalid_argument_is_named_in_the_error(call, message):
    with pytest.raises(sca.ScaError, match=message):
        call(create_mlp())


def test_reentrant_checkpointing_around_a_site_is_refused_and_not_ignored():
    model = create_mlp()
    anchor = sca.Anchor(model, ["2"], ["a"])
    checkpoint(model, torch.ones(1, 6, requires_grad=True), use_reentrant=True)
    with pytest.raises(sca.ScaError, match="use_reentrant=False"):
        anchor.loss([1])


def create_anchor_after_pass(model):
    anchor = sca.Anchor(model, ["2"], ["a"])
    model(torch.ones(3, 5, 6))
    return anchor


@given(st.integers(4, 60), st.integers(3, 9), st.integers(1, 3))
def test_every_batch_has_each_label_and_an_epoch_has_every_example(example_count, batch_size, processes):
    labels = np.arange(example_count)[:, None] == [1, 3]
    samplers = [sca.LabelledBatches(labels, batch_size, 0, rank, processes) for rank in range(processes)]
    batches = [batch for sampler in samplers for batch in sampler]
    assert len(batches) == processes * len(samplers[0])
    assert all(len(batch) == batch_size and labels[batch].any(0).all() for batch in batches)
    assert {index for batch in batches for index in batch[2:]} == set(range(example_count))
