"""The reference model against a token-by-token implementation, and the CPU kernels against the reference model."""

import contextlib
import json
import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numba import njit
from safetensors.numpy import save_file
from support import create_smoke_run, create_trainer

import sca
from sca.tasks.colour.model.backends.cpu import CpuSublayers
from sca.tasks.colour.model.backends.cpu_products import build_tile_kernel, multiply_matrices, prepare_operand
from sca.tasks.colour.model.backends.dispatch import _select_cpu_backend
from sca.tasks.colour.model.checkpoint import Checkpoint
from sca.tasks.colour.model.inference import run_inference
from sca.tasks.colour.model.ngpt import NGPT
from sca.tasks.colour.model.reference import Sublayers
from sca.tasks.colour.model.weights import create_initial_gains, create_initial_weights

TRAINED_CHECKPOINT = Path(__file__).with_name("trained") / "hinge.safetensors"
SHAPE = create_smoke_run().recipe.model


def create_model(sublayers):
    return NGPT(
        sublayers, 3, create_initial_weights(sublayers.shape, 3, 5), create_initial_gains(sublayers.shape) * 1.3
    )


def compute_logits_by_token(model, line):
    def normalise(x):
        return x / np.linalg.norm(x)

    def apply_rope(x, position):
        pairs = x[::2] + 1j * x[1::2]
        return normalise(pairs * np.exp(1j * position * SHAPE.rope_base ** (-np.arange(len(pairs)) / len(pairs))))

    def get_weights(layer):
        return layer.weight.detach().double().numpy()

    states = [normalise(get_weights(model.embedding)[token]) for token in line]
    for block in model.blocks:
        q, k, v, out = np.split(get_weights(block.attention), 4)
        w_in, w_out = np.split(get_weights(block.mlp), 2)
        next_states = []
        for i, h in enumerate(states):
            head_outputs = []
            for head in np.split(np.arange(SHAPE.width), SHAPE.width // SHAPE.head_width):
                visible = list(enumerate(states[: i + 1]))
                scores = np.array(
                    [np.vdot(apply_rope(q[head] @ h, i), apply_rope(k[head] @ x, j)).real for j, x in visible]
                )
                p = np.exp(block.attention.gain.item() * scores)
                head_outputs.extend(sum(p[j] / p.sum() * v[head] @ x for j, x in visible))
            h = normalise(h + (normalise(np.array(head_outputs) @ out) - h) / SHAPE.blocks)
            u = block.mlp.gain.item() * w_in @ h
            gelu = u / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (u + 0.044715 * u**3)))
            next_states.append(normalise(h + (normalise(gelu @ w_out) - h) / SHAPE.blocks))
        states = next_states
    return model.readout.gain.item() * np.array(states) @ get_weights(model.readout).T


def test_packed_lines_give_the_logits_of_each_line_alone():
    model = create_model(Sublayers(SHAPE))
    task = create_smoke_run().recipe.task
    lines = [sca.sample(task, 1, examples=k, seed=k).tokens[0] for k in (1, 2)]
    lines[0] = lines[0][5:]  # cut by the window's edge
    expected = np.concatenate([compute_logits_by_token(model, line) for line in lines])
    np.testing.assert_allclose(model(torch.cat(lines)[None])[0].detach(), expected, atol=1e-5)


def test_initial_values():
    shape = sca.recipe("paper").model
    model = NGPT(Sublayers(shape), 6, create_initial_weights(shape, 6, 0), create_initial_gains(shape))
    assert model.embedding.weight.shape == (256, 64)
    assert torch.equal(model.embedding.weight, model.readout.weight)
    torch.testing.assert_close(torch.cat(model.matrices).norm(dim=1), torch.ones(512 + 4 * 768))
    gains = (model.readout.gain, model.blocks[0].attention.gain, model.blocks[0].mlp.gain)
    assert [gain.item() for gain in gains] == pytest.approx([1, 8**0.5, 8])


@given(
    width=st.sampled_from([16, 48, 64]),
    head_width=st.sampled_from([4, 8, 16]),
    mlp_width=st.sampled_from([12, 64]),
    window=st.sampled_from([48, 96]),
    examples=st.sampled_from([[1], [3], [7], [1, 2, 3, 4, 5]]),
    sharpen=st.sampled_from([1, 6]),
    targets=st.sampled_from(["exact", "sampled"]),
    windows=st.sampled_from([1, 8]),
    concept=st.sampled_from(["difference", ["mix", "lighten", "difference"]]),
)
def test_cpu_kernels_give_the_reference_gradients(
    width, head_width, mlp_width, window, examples, sharpen, targets, windows, concept
):
    model = {"width": width, "head_width": head_width, "mlp_width": mlp_width, "sharpen": sharpen, "blocks": 2}
    model["residual_rate"] = 0.4
    training = {"window": window, "windows": windows, "batches": "windows", "targets": targets}
    settings = {"model": model, "task": {"examples": examples, "concept": concept}, "training": training}
    runs = [create_smoke_run(seed, anchor={"label_rate": 1}, **settings) for seed in (1, 2)]
    results = []
    for backend in (Sublayers, CpuSublayers, partial(CpuSublayers, is_quantised=True)):
        stack = create_trainer(runs, backend(runs[0].recipe.model))
        stack.step += 10
        batch, schedule_rows = stack.draw_batches(1)
        losses = stack.compute_losses(batch.select_step(0), schedule_rows[0])
        gradients = stack.compute_gradients(losses)
        results.append([losses.detach(), *gradients[:6], torch.stack(gradients[6:])])
    for reference, fused, quantised in zip(*results, strict=True):
        assert (fused - reference).norm() < 2e-4 * reference.norm()
        assert (quantised - reference).norm() < 2e-2 * reference.norm()


@pytest.mark.parametrize("k", [1, 2, 3, 4, 5])
def test_inference_is_the_same_on_both_back_ends(k):
    contexts = sca.sample(create_smoke_run().recipe.task, 37, examples=k)
    reference, fused = (
        run_inference(create_model(backend(SHAPE)), contexts.colours) for backend in (Sublayers, CpuSublayers)
    )
    logits = create_model(Sublayers(SHAPE))(contexts.tokens)[:, -3]
    np.testing.assert_allclose(reference.probabilities, logits.softmax(-1)[:, :27].detach(), atol=1e-6)
    np.testing.assert_allclose(fused.probabilities, reference.probabilities, atol=1e-6)
    np.testing.assert_allclose(fused.states, reference.states, atol=1e-5)


@pytest.mark.parametrize("token", [-1, 32])
def test_the_kernels_reject_a_token_outside_the_vocabulary(token):
    with pytest.raises(IndexError, match="from 0 to 31"):
        create_model(CpuSublayers(SHAPE))(torch.full((1, 16), token))


@pytest.mark.parametrize(
    ("method", "replacement"),
    [
        ("apply_residual", lambda self, h, y: torch.nn.functional.normalize(h + y, dim=-1)),
        ("embed_tokens", lambda self, tokens, weight: weight[0, tokens] / 2),
        ("compute_logits", lambda self, h, weight, gain: (h @ weight[0].T * gain).tanh()),
        ("read_alignment", lambda self, h, axis_count: (h, h[..., 1 : axis_count + 1])),
        ("embed_tokens", lambda self, tokens, weight: weight.detach()[0, tokens] + 0 * weight.sum()),  # gradients alone
        ("run_newton_schulz", lambda self, x, coefficients: x),
    ],
)
def test_unsupported_shapes_and_an_edited_model_fall_back_to_the_reference(monkeypatch, caplog, method, replacement):
    select_backend = _select_cpu_backend.__wrapped__
    assert select_backend(SHAPE, window=16, is_training=True).name == "numba"
    assert select_backend(SHAPE, window=90, is_training=True).name == "plain"
    monkeypatch.setattr(Sublayers, method, replacement)
    assert select_backend(SHAPE, window=16, is_training=True).name == "plain"
    assert "multiples of 16" in caplog.text
    assert "no longer agree" in caplog.text


def test_checkpoints_round_trip_and_unreadable_files_are_rejected(tmp_path, monkeypatch):
    run = create_smoke_run(anchor={"repel": {"weight": {0: [0.2, 0.1], 1: 0}}})
    path = tmp_path / "c.safetensors"
    Checkpoint(run, {"weights": np.ones((2, 2), np.float32)}, {"step": 3, "diverged": False}).save(path)
    assert (Checkpoint.load(path).run, Checkpoint.load(path).about) == (run, {"step": 3, "diverged": False})
    monkeypatch.setattr("sca.tasks.checkpoint.FORMAT", 0)
    with pytest.raises(sca.ScaError, match="has format 1"):
        Checkpoint.load(path)
    torch.save({}, path)
    with pytest.raises(sca.ScaError, match="cannot be read"):
        Checkpoint.load(path)


@pytest.mark.parametrize(("lane_count", "vector_count"), [(8, 3), (16, 2)])
def test_tiles_of_any_cpu_give_the_product(lane_count, vector_count):
    rng = np.random.default_rng(0)
    compute_tile = build_tile_kernel(lane_count, vector_count)
    add_tile = njit(lambda out, a, b, steps: compute_tile(out, a.T, b, steps, 4, 48, True))
    tile = np.s_[4:, 48 : 48 + lane_count * vector_count]
    out, a, b = (rng.random(size, np.float32) for size in ((8, 96), (5, 8), (5, 96)))
    expected = out.copy()
    expected[tile] += (a.T @ b)[tile]
    add_tile(out, a, b, None)
    np.testing.assert_allclose(out, expected, rtol=1e-6)

    a, b = (rng.integers(-9000, 9000, (5, size, 2), np.int16) for size in (8, 96))  # [word, row or column, half]
    row_steps, column_steps = (rng.random((1, size), np.float32) for size in (8, 96))
    expected[tile] += (np.einsum("kih,kjh->ij", a, b, dtype=int) * row_steps.T * column_steps)[tile]
    add_tile(out, a.view(np.float32)[..., 0], b.view(np.float32)[..., 0], (row_steps, column_steps))
    np.testing.assert_allclose(out, expected, rtol=1e-5)


@given(seed=st.integers(0, 1000), term_count=st.sampled_from([32, 96, 256]), order=st.sampled_from("CF"))
def test_a_quantised_product_has_a_bounded_error_at_any_scale(seed, term_count, order):
    rng = np.random.default_rng(seed)
    a = (rng.standard_cauchy((16, term_count)) * 10 ** rng.uniform(-9, 6, (16, 1))).astype(np.float32, order=order)
    b = (rng.standard_cauchy((term_count, 32)) * 10 ** rng.uniform(-9, 6, 32)).astype(np.float32)
    a[1], a[2] = 0, np.eye(term_count)[3]
    b[:, :16] = -a.T  # the largest sums that there can be
    b[0, -1] = np.nan
    out = np.empty((16, 32), np.float32)
    operand = prepare_operand(a, True)
    assert operand[0].shape == (16, term_count // 2)
    multiply_matrices(out, operand, b, False, b)
    a, b = a.astype(float), b[:, :-1].astype(float)
    # Each operand is within half a step of its value in every term.
    bound = 1.1 * term_count**0.5 / 32_000 * np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=0))
    assert (abs(out[:, :-1] - a @ b) <= bound).all()
    assert np.isnan(out[:, -1]).all()  # so that divergence is detected


@given(fraction=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7), truncate=st.booleans())
def test_a_corrupt_checkpoint_is_rejected_or_unchanged(fraction, bit, truncate):
    path = Path("corrupt.safetensors")
    content = bytearray(TRAINED_CHECKPOINT.read_bytes())
    index = int(fraction**6 * len(content))  # most often in the header
    content[index] ^= 1 << bit
    path.write_bytes(content[:index] if truncate else content)
    expected = sca.load(TRAINED_CHECKPOINT).state_dict()
    with contextlib.suppress(sca.ScaError):
        torch.testing.assert_close(sca.load(path).state_dict(), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    "header", ["[]", "{", "{}", '{"format": 1, "settings": 3, "step": 1, "diverged": false}', None]
)
def test_a_checkpoint_without_a_checksum_is_still_checked(header):
    about = {"format": 1, "settings": json.loads(create_smoke_run().model_dump_json()), "step": 1, "diverged": False}
    save_file({"weights": np.ones((3, 3), np.float32)}, "odd.safetensors", {"sca": header or json.dumps(about)})
    with pytest.raises(sca.ScaError):
        sca.load("odd.safetensors")
