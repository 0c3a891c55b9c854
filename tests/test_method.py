"""`sca.method` against the formulas, written out in NumPy."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp

from sca import method


def compute_soft_minimum(x, tau):
    return np.mean(x) if math.isinf(tau) else -tau * (logsumexp(-np.array(x) / tau) - math.log(len(x)))


def draw_normal(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@given(st.lists(st.floats(0, 2, width=32), min_size=1, max_size=30), st.sampled_from([1e-3, 0.1, 1, 1e3, math.inf]))
def test_soft_minimum_and_its_gradient_match_logsumexp(values, tau):
    x = torch.tensor([*values, -5.0], requires_grad=True)
    among = torch.arange(len(values) + 1) < len(values)
    result = method.soft_minimum(x, tau, among)
    result.backward()
    assert result.item() == pytest.approx(compute_soft_minimum(values, tau), abs=1e-5)
    torch.testing.assert_close(x.grad, torch.cat([(-x[:-1] / tau).softmax(0), torch.zeros(1)]), atol=2e-4, rtol=0)


@given(st.integers(0, 99), st.sampled_from([None, 0.8]))
def test_the_pull_and_the_repulsion_ignore_padding(seed, cap):
    h, axes = draw_normal(seed, 2, 3, 5, 4), torch.eye(4)[:2]
    alpha = method.alignment(h, axes)  # [example, slice, position, concept]
    cosines = (h / h.norm(dim=-1, keepdim=True))[..., :2].numpy()
    misses = 0.05 / cap * np.logaddexp(0, (cap - cosines) / 0.05) if cap else 1 - cosines
    mask = torch.arange(5) < torch.tensor([[5], [2]])
    expected = []
    for example, length in zip(misses, (5, 2), strict=True):
        slice_minima = [compute_soft_minimum(row[:length, 0], 0.1) for row in example]
        expected.append(compute_soft_minimum(slice_minima, 1))
    assert method.pull(method.miss(alpha[..., 0], cap), 0.1, 1, mask).tolist() == pytest.approx(expected, abs=1e-5)
    squares = np.concatenate([cosines[0], cosines[1, :, :2]], 1) ** 2
    assert method.repulsion(alpha.mT, mask).tolist() == pytest.approx(squares.sum(-1).mean(-1), abs=1e-6)


@given(st.integers(0, 99), st.floats(0, 2))
def test_each_edit_moves_its_components_and_no_others(seed, dose):
    h = draw_normal(seed, 6, 4)
    a, b, other = torch.linalg.qr(draw_normal(seed + 1, 4, 3)).Q.T
    x, y, z = h @ a, h @ b, h @ other
    for edited, expected in (
        (method.remove(h, a, dose), [(1 - dose) * x, y, z]),
        (method.add(h, a, dose), [x + dose, y, z]),
        (method.swap(h, a, b, dose), [x + dose * (y - x), y + dose * (x - y), z]),
    ):
        torch.testing.assert_close([edited @ a, edited @ b, edited @ other], expected, atol=1e-5, rtol=0)


def test_an_unknown_kind_of_edit_is_refused():
    with pytest.raises(ValueError, match="got 'ablate'"):
        method.edit("ablate", torch.ones(2), torch.eye(2))
