"""The code that only a GPU runs, rehearsed without one: on the meta device, and with a mock CUDA graph."""

import gc
import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import CPU, create_smoke_run
from torch.fx.experimental import _config as fx_config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sca
from sca.settings.config import load_config
from sca.tasks.colour.data.datasets import make_corpus
from sca.tasks.colour.model.edits import compose_edits
from sca.tasks.colour.model.reference import Sublayers
from sca.tasks.colour.settings.recipe import Run
from sca.tasks.colour.training.coarse import get_coarse_run, transfer_state
from sca.tasks.colour.training.objective import ObjectiveTrainer
from sca.tasks.colour.training.resources import estimate_reference_gpu_memory
from sca.tasks.colour.training.stack import BatchedTrainer, ForkState

pytest.importorskip("triton")
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from sca.tasks.colour.model.backends.gpu import GpuSublayers
from sca.tasks.colour.training.graph import CudaGraphTrainer

META = torch.device("meta")
SMALL = {"width": 32, "blocks": 1, "head_width": 16, "mlp_width": 64, "residual_rate": 0.5}


class OperationTracer(TorchDispatchMode):
    """A meta tensor has no values, so reading one on the host raises. This records mixed devices, and peak memory."""

    def __init__(self):
        super().__init__()
        self.mixed_device_calls = []
        self.storage_bytes = {}
        self.peak_bytes = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        input_tensors = [x for x in tree_leaves((arguments, options)) if torch.is_tensor(x)]
        if len({x.device for x in input_tensors if x.dim()}) > 1:
            self.mixed_device_calls.append(str(function))
        result = function(*arguments, **(options or {}))
        input_storages = {x.untyped_storage()._cdata for x in input_tensors}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x) and x.is_meta):
            if storage._cdata not in input_storages and storage._cdata not in self.storage_bytes:
                self.storage_bytes[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self.storage_bytes.pop, storage._cdata)
                self.peak_bytes = max(self.peak_bytes, sum(self.storage_bytes.values()))
        return result


@pytest.fixture
def launched_kernels(monkeypatch):
    """Kernels are not run, but their arguments must be on the device and their grids within CUDA's limits."""
    names = set()

    def launch(kernel, *arguments, grid, warmup, **options):
        assert all(x.is_meta for x in arguments if torch.is_tensor(x))
        assert min(grid) > 0 and all(size < 2**16 for size in grid[1:])
        assert options["enable_fp_fusion"] is True
        names.add(kernel.fn.__name__)

    for kernel_type in (JITFunction, InterpretedFunction):
        monkeypatch.setattr(kernel_type, "run", launch)
    # For the branch that the compiled pull takes. Dynamo caches torch's own functions, so torch itself is not patched.
    compiling_torch = SimpleNamespace(**vars(torch) | {"compiler": SimpleNamespace(is_compiling=lambda: True)})
    monkeypatch.setattr("sca.tasks.colour.training.anchor.torch", compiling_torch)
    return names


def list_runs(experiment, scale, *conditions):
    resolved_experiment = load_config(scale=scale, recipe={"task": {"contexts": 2000}}).get_experiment(experiment)
    return [c.create_run(seed) for c, seed in resolved_experiment.runs if not conditions or c.name in conditions]


def create_meta_trainer(runs, fused=True):
    model_config = runs[0].recipe.model
    corpora = {task: make_corpus(task) for task in {run.recipe.task for run in runs}}
    sublayers = GpuSublayers(model_config, META) if fused else Sublayers(model_config)
    if runs[0].recipe.objective:
        return ObjectiveTrainer(runs, corpora, sublayers, META, Sublayers(model_config))
    return BatchedTrainer(runs, corpora, sublayers, META)


def trace_step(trainer):
    with OperationTracer() as tracer:
        trainer.train_steps(1)
    assert not tracer.mixed_device_calls
    return tracer


def test_the_tracer_sees_a_host_read_and_a_stray_tensor():
    with OperationTracer() as tracer, pytest.raises(RuntimeError, match="meta"):
        torch.zeros(3, device=META)[torch.tensor([1])].sum().item()
    assert tracer.mixed_device_calls == ["aten.index.Tensor"]


@pytest.mark.parametrize("experiment", ["ex2.2.22", "two-ops"])
def test_a_step_reads_nothing_on_the_host_before_or_after_the_change_of_levels(launched_kernels, experiment):
    runs = list_runs(experiment, "fast")
    coarse, fine = create_meta_trainer(list(map(get_coarse_run, runs))), create_meta_trainer(runs)
    trace_step(coarse)
    transfer_state(coarse, fine)
    trace_step(fine)
    assert {"attention_backward", "mlp_backward", "compute_cross_entropy"} <= launched_kernels


@pytest.mark.parametrize("scale", ["paper", "fast"])
def test_a_step_with_an_edited_pass_reads_nothing_on_the_host(launched_kernels, scale):
    recipe = sca.recipe(scale, task={"contexts": 2000}, anchor={"edit_aware": {}})
    trace_step(create_meta_trainer([Run(recipe=recipe, seed=seed) for seed in (1, 2)]))


def test_a_step_of_a_fork_with_a_kept_edit_reads_nothing_on_the_host(launched_kernels):
    runs = list_runs("late", "paper", "from-half")
    edit = load_config(scale="paper").get_experiment("late").edits["main"].resolve(runs[0].recipe, 1)
    trainer = create_meta_trainer(runs)
    trainer.load_fork_state(ForkState(trainer.weights, trainer.gains, compose_edits([edit])))
    trace_step(trainer)


@pytest.mark.parametrize(
    "method", ["filter", "routing", "sgtm", "rmu", "gradient-difference", "npo", "expand-route-ablate"]
)
def test_a_rivals_step_keeps_to_its_device(launched_kernels, method):
    # It picks out its labelled lines, which on a GPU is a host read. That is why it has no graph.
    trainer = create_meta_trainer([Run(recipe=sca.recipe("fast", anchor=None, labels=1, objective=method), seed=1)])
    trainer.load_fork_state(ForkState(trainer.weights, trainer.gains, None))
    with fx_config.patch(meta_nonzero_assume_all_nonzero=True):
        trace_step(trainer)


@pytest.mark.parametrize("scale", ["paper", "fast"])
def test_the_reference_backends_memory_is_as_estimated(launched_kernels, scale):
    runs = list_runs("ex2.2.22", scale)
    peak_bytes = trace_step(create_meta_trainer(runs, fused=False)).peak_bytes
    per_run, _ = estimate_reference_gpu_memory(runs[0].recipe)
    assert peak_bytes < len(runs) * per_run < 3 * peak_bytes
    assert trace_step(create_meta_trainer(runs)).peak_bytes < peak_bytes / 3


@pytest.fixture
def mock_graph(monkeypatch):
    """Capturing runs nothing, and a replay runs the step that was captured."""

    class Graph:
        def replay(self):
            BatchedTrainer.train_steps(self.get_trainer(), 1)

    @contextmanager
    def capture_graph(graph, stream):
        with mock.patch.object(
            BatchedTrainer, "train_steps", lambda trainer, count: setattr(graph, "get_trainer", weakref.ref(trainer))
        ):
            yield

    mocks = {"CUDAGraph": Graph, "graph": capture_graph, "stream": lambda stream: nullcontext()}
    for name, replacement in (mocks | {"Stream": mock.Mock(), "current_stream": mock.Mock()}).items():
        monkeypatch.setattr(torch.cuda, name, replacement)


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py runs the real thing")
@pytest.mark.filterwarnings("error::FutureWarning")  # it would reach the console
def test_the_graph_passes_its_check_on_inductor_and_a_capture_leaves_no_trace(mock_graph, monkeypatch):
    """Two concepts and an edited pass, in a coarse part with its smoothing."""
    monkeypatch.setattr("torch._inductor.config.compile_threads", 1)
    # A GPU runs none of the generated C++, so it is compiled without SIMD headers or optimisation, which are slow.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
    monkeypatch.setattr("torch._inductor.config.cpp.extra_cflags", ["-O0"])
    coarse = {"levels": 2, "share": 0.5, "noise": 0, "rate": 1}
    training = {"windows": 2, "window": 32, "smoothing": 10, "coarse": coarse}  # the interpreter's cost is per tile
    task = {"ops": ["difference", "lighten", "mix"], "concept": ["difference", "lighten"], "examples": 1}
    shared = {"model": SMALL, "task": task, "training": training}
    runs = [
        get_coarse_run(
            create_smoke_run(seed, anchor={"label_rate": 1, "pull": {"cap": cap}, "edit_aware": {}}, **shared)
        )
        for seed, cap in ((1, 0.8), (2, None))
    ]
    corpora = {runs[0].recipe.task: make_corpus(runs[0].recipe.task)}
    trainer = CudaGraphTrainer(runs, corpora, CPU)
    initial_state = {name: tensor.clone() for name, tensor in (trainer.get_state() | {"step": trainer.step}).items()}
    eager_trainer = BatchedTrainer(runs, corpora, trainer.model.sublayers, CPU)
    assert trainer.matches_eager_steps(eager_trainer)
    assert eager_trainer.loss_sums.all()  # every loss of each run was active in the compared steps
    assert not trainer.matches_eager_steps(BatchedTrainer(runs[1:], corpora, Sublayers(runs[0].recipe.model), CPU))
    torch.testing.assert_close(trainer.get_state() | {"step": trainer.step}, initial_state, atol=0, rtol=0)


def test_a_deleted_stack_is_freed_without_the_garbage_collector():
    """Or its graph could be freed during the next stack's capture, which CUDA refuses."""
    run = create_smoke_run(model=SMALL, anchor={"edit_aware": {}})
    corpora = {run.recipe.task: make_corpus(run.recipe.task)}
    CudaGraphTrainer([run], corpora, CPU)  # the first one imports torch's compiler, which keeps its callers' frames
    gc.disable()
    try:
        get_trainer = weakref.ref(CudaGraphTrainer([run], corpora, CPU))
        assert get_trainer() is None
    finally:
        gc.enable()
