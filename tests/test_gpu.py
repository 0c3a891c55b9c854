"""The GPU path. Without a GPU, the kernels run in Triton's interpreter and are compiled for an H100 offline."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, create_smoke_run, create_trainer

import sca
from sca.tasks.colour.data.datasets import make_corpus
from sca.tasks.colour.model.backends import toolchain
from sca.tasks.colour.model.backends.limits import check_gpu_limits
from sca.tasks.colour.model.reference import Sublayers
from sca.tasks.colour.training.loop import Loop
from sca.tasks.colour.training.objective import ObjectiveTrainer
from sca.tasks.colour.training.stack import ForkState

pytest.importorskip("triton")
from sca.tasks.colour.model.backends.gpu import GpuSublayers, sum_rows
from sca.tasks.colour.model.ngpt import NGPT
from sca.tasks.colour.model.reference import Targets
from sca.tasks.colour.model.weights import create_initial_gains, create_initial_weights
from sca.tasks.colour.settings.recipe import Run
from sca.tasks.colour.training.check import compute_gradient_error
from sca.tasks.colour.training.graph import CudaGraphTrainer
from sca.tasks.colour.training.launch import build_trainer

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
SMALL = {"width": 32, "blocks": 1, "head_width": 16, "mlp_width": 64, "residual_rate": 0.5}
needs_gpu = pytest.mark.skipif(DEVICE.type == "cpu", reason="needs a GPU")


def create_gpu_trainer(runs):
    return create_trainer(runs, GpuSublayers(runs[0].recipe.model, DEVICE), DEVICE)


@pytest.mark.parametrize(
    ("model", "levels", "targets"),
    [({"width": 64, "blocks": 2, "head_width": 8, "mlp_width": 128}, 6, "sampled"), (SMALL, 3, "exact")],
)
def test_kernels_give_the_reference_gradients(model, levels, targets):
    shared = {"model": model, "training": {"targets": targets, "batches": "windows"}, "anchor": {"label_rate": 1}}
    task = {"levels": levels, "concept": ["difference", "mix"][: model["blocks"]]}
    runs = [create_smoke_run(i, task=task | {"examples": k}, **shared) for i, k in enumerate(([1, 5, 9], [5]))]
    assert check_gpu_limits(runs[0].recipe) is None
    assert compute_gradient_error(create_gpu_trainer(runs), create_trainer(runs, device=DEVICE)) < 0.005


def add_storage_offset(x):
    return torch.cat([x.new_zeros(3), x.flatten()])[3:].view_as(x)


LAYOUTS = {
    "transposed": lambda x: x.mT.contiguous().mT,
    "strided": lambda x: torch.stack([x, x], -1)[..., 0],
    "offset": add_storage_offset,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("windows", "window"), [(1, 18), (3, 42)])
def test_every_kernel_takes_any_layout_and_a_ragged_token_count(layout, windows, window):
    """Each input, state and gradient is laid out anew. Neither token count is a multiple of a block."""
    shape = create_smoke_run(model=SMALL).recipe.model
    change_layout = LAYOUTS[layout]
    tokens = (
        create_trainer([create_smoke_run(1), create_smoke_run(2)], device=DEVICE)
        .draw_batches(1)[0]
        .tokens[0, :, :windows, :window]
    )
    table = torch.arange(2 * 32 * 32, device=DEVICE).view(2, 32, 32).sin().softmax(-1)
    targets = Targets(change_layout(tokens.roll(1, -1) + 32 * (tokens % 2)), change_layout(table))
    weights = torch.stack([create_initial_weights(shape, 3, seed) for seed in (1, 2)]).to(DEVICE)
    gains = create_initial_gains(shape).repeat(2, 1).to(DEVICE) + 1

    def relayout_states(index, h):
        h = change_layout(h.float())
        h.register_hook(change_layout)
        return h

    results = []
    for sublayers in (GpuSublayers(shape, DEVICE), Sublayers(shape)):
        model = NGPT(sublayers, 3, change_layout(weights), change_layout(gains))
        h, alpha = model.compute_state_and_alpha(change_layout(tokens), relayout_states)
        loss = sublayers.compute_cross_entropy(h, model.readout.weight, model.s_z, targets) + alpha.square().mean()
        gradients = torch.autograd.grad(64 * loss.sum(), [*model.matrices, *model.gains])
        results.append([h, loss, *gradients[: len(model.matrices)], torch.stack(gradients[len(model.matrices) :])])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < 0.005 * expected.norm()


@pytest.mark.parametrize("output_index", [0, 1], ids=["states", "alpha"])
def test_the_embeddings_gradient_is_the_references_for_rows_of_any_norm(output_index):
    """The loss reads only one of the two outputs, so the other has no gradient."""
    shape = create_smoke_run(model=SMALL).recipe.model
    generator = torch.Generator().manual_seed(0)
    row_scales = torch.logspace(-2, 2, 32)[:, None]
    weight = (torch.randn(2, 32, 32, generator=generator) * row_scales).to(DEVICE).requires_grad_()
    tokens = torch.arange(80, device=DEVICE).view(2, 1, 40) % 32
    gradients = []
    for sublayers in (GpuSublayers(shape, DEVICE), Sublayers(shape)):
        outputs = sublayers.read_alignment(sublayers.embed_tokens(tokens, weight), 2)
        gradients += torch.autograd.grad(outputs[output_index].float().exp().sum(), weight)
    actual, expected = gradients
    assert ((actual - expected).norm(dim=-1) < 0.005 * expected.norm(dim=-1)).all()


@given(st.integers(1, 5), st.integers(1, 3000), st.sampled_from(list(LAYOUTS)))
def test_row_sums_do_not_depend_on_the_other_rows(row_count, column_count, layout):
    x = torch.randn(row_count, column_count, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    sums = sum_rows(LAYOUTS[layout](x))
    torch.testing.assert_close(sums, x.double().sum(1).float(), atol=1e-4, rtol=0)
    assert sums[-1] == sum_rows(x[-1:].clone())


@given(st.lists(st.integers(1, 9), min_size=45, max_size=45), st.integers(0, 11), st.sampled_from([64, 96, 130, 512]))
def test_tiles_cover_a_window_and_never_split_a_line(counts, offset, window):
    lookback = torch.cat([torch.arange(6 * k + 6) for k in counts])[offset : offset + window]
    lookback = torch.minimum(lookback, torch.arange(window))
    sublayers = GpuSublayers(create_smoke_run(model=SMALL).recipe.model, DEVICE)
    slots, _, _ = sublayers.prepare_attention(lookback.view(1, 1, -1).to(DEVICE))
    tiles = [(start, length) for start, length in slots[0].tolist() if length]
    assert [t for start, length in tiles for t in range(start, start + length)] == list(range(window))
    assert all(lookback[start] == 0 and length <= 64 for start, length in tiles)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_overflow_backs_off_in_that_run_alone():
    stable, overflowing = (
        create_smoke_run(1, model=SMALL),
        create_smoke_run(2, model=SMALL, anchor={"repel": {"weight": 1e9}}),
    )
    pair, alone = create_gpu_trainer([overflowing, stable]), create_gpu_trainer([stable])
    pair.train_steps(1)
    alone.train_steps(1)
    assert pair.backoff.tolist() == [0.5, 1]
    assert pair.weights.isfinite().all()
    assert torch.equal(pair.weights[1], alone.weights[0])


@pytest.mark.parametrize("objective", ["filter", "routing", "sgtm", "rmu", "gradient-difference"])
def test_an_objective_has_the_reference_gradients_on_the_kernels(objective):
    run = create_smoke_run(model=SMALL | {"blocks": 2}, anchor=None, labels=1, objective=objective)
    corpora = {run.recipe.task: make_corpus(run.recipe.task)}
    reference = Sublayers(run.recipe.model)
    gradients = []
    for sublayers in (GpuSublayers(run.recipe.model, DEVICE), reference):
        stack = ObjectiveTrainer([run], corpora, sublayers, DEVICE, reference)
        stack.load_fork_state(ForkState(stack.weights.clone(), stack.gains.clone(), None))
        batch, schedule_rows = stack.draw_batches(1)
        parts = stack.compute_gradients(stack.compute_losses(batch.select_step(0), schedule_rows[0]))
        gradients.append(torch.cat([part.flatten() for part in parts]) / stack.get_loss_scale().item())
    assert (gradients[0] - gradients[1]).norm() < 0.005 * gradients[1].norm()


def test_coarse_to_fine_on_the_kernels_matches_the_reference():
    training = {"steps": 4, "records": 1, "smoothing": 10, "coarse": {"levels": 2, "share": 0.5, "noise": 0, "rate": 1}}
    run = create_smoke_run(model=SMALL, task={"levels": 4}, training=training)
    loops = [
        Loop([run], build, Sublayers(run.recipe.model))
        for build in (create_gpu_trainer, partial(create_trainer, device=DEVICE))
    ]
    for loop in loops:
        loop._record_metrics = lambda: None  # slow in the interpreter, and no part of the change of levels
        list(loop)
    assert (loops[0].backend_names, loops[0].trainer.model.levels) == (["triton"] * 2, 4)
    torch.testing.assert_close(loops[0].trainer.loss_sums, loops[1].trainer.loss_sums, rtol=0.01, atol=1e-4)


def test_every_kernel_compiles_for_an_h100_with_the_ptxas_that_it_would_get():
    ptxas = toolchain.select_ptxas(toolchain.list_ptxas(), (9, 0), (13, 0))
    assert ptxas.release[0] == 13
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env[toolchain.BLACKWELL_VARIABLE] = ptxas.path
    output = subprocess.check_output([sys.executable, ROOT / "benchmarks/compile_kernels.py"], env=env, text=True)
    expected = {"partition_tiles", "attention_forward", "attention_backward"}
    expected |= {"mlp_weight_backward", "compute_cross_entropy"}
    assert expected <= set(output.split())


@needs_gpu
@pytest.mark.parametrize("edit_aware", [None, {"start_fraction": 0}])
@pytest.mark.parametrize("scale", ["paper", "fast"])
def test_on_a_gpu_the_graph_passes_its_check_and_the_stack_size_changes_no_bits(scale, edit_aware):
    recipe = sca.recipe(scale, task={"contexts": 5000}, anchor={"edit_aware": edit_aware})
    corpora = {recipe.task: make_corpus(recipe.task)}
    weights = []
    for run_count in (1, 5, 44):
        stack = build_trainer([Run(recipe=recipe, seed=seed) for seed in range(run_count)], corpora, DEVICE)
        assert isinstance(stack, CudaGraphTrainer)
        stack.step += recipe.training.steps // 2
        stack.train_steps(300)
        weights.append(stack.weights[0])
    assert [torch.equal(weights[0], other) for other in weights[1:]] == [True, True]
