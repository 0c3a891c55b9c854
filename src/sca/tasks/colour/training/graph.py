"""A trainer whose whole step is one CUDA graph."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sca.tasks.colour.data.datasets import Corpus
from sca.tasks.colour.model.backends.gpu import GpuSublayers
from sca.tasks.colour.settings.recipe import Run
from sca.tasks.colour.settings.task_config import TaskConfig
from sca.tasks.colour.training.batches import Batch
from sca.tasks.colour.training.stack import BatchedTrainer

# A run's bits must not depend on timings taken at start-up, nor on the size of its stack.
INDUCTOR_OPTIONS: dict[str, Any] = {"deterministic": True, "batch_invariant": True, "split_reductions": False}
COMPARED_STEP_COUNT = 3


class CudaGraphTrainer(BatchedTrainer):
    """The step of `BatchedTrainer`, with fused sublayers and torch.compile on the code around them."""

    def __init__(self, runs: Sequence[Run], corpora: Mapping[TaskConfig, Corpus], device: torch.device) -> None:
        super().__init__(runs, corpora, GpuSublayers(runs[0].recipe.model, device), device)
        self.stride = 100
        self.graphs: dict[bool, torch.cuda.CUDAGraph] = {}  # by `skips_edited_pass`
        torch.compiler.reset()  # each stack has its own shapes, and few may be compiled in one process
        compile_function = partial(torch.compile, dynamic=False, fullgraph=True, options=INDUCTOR_OPTIONS)
        # Unbound, since a bound method stored on its object is a reference cycle that would keep the graph alive.
        self._compiled_draw = compile_function(BatchedTrainer.draw_batches)
        self._compiled_update = compile_function(BatchedTrainer.apply_gradients)
        self.terms = {name: compile_function(term) if term else None for name, term in self.terms.items()}
        if self.edited_pass:
            self.edited_pass.compile_with(compile_function)

    def draw_batches(self, count: int) -> tuple[Batch, Tensor]:
        return self._compiled_draw(self, count)

    def apply_gradients(self, gradients: Sequence[Tensor], losses: Tensor, schedule_row: Tensor) -> None:
        self._compiled_update(self, gradients, losses, schedule_row)

    @contextmanager
    def _restore_state(self) -> Iterator[None]:
        """Undo any steps that are taken within the block."""
        tensors = [self.step, *self.get_state().values()]
        saved_tensors = [tensor.clone() for tensor in tensors]
        yield
        for tensor, saved in zip(tensors, saved_tensors, strict=True):
            tensor.copy_(saved)

    def _capture_graph(self) -> torch.cuda.CUDAGraph:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(2):  # real steps, to compile everything
                with self._restore_state():
                    super().train_steps(1)
        torch.cuda.current_stream().wait_stream(stream)
        gc.collect()  # CUDA refuses to free an earlier stack's graph during a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            super().train_steps(1)
        return graph

    def train_steps(self, count: int) -> None:
        """Replay the step's graph, which is captured on first use."""
        if self.skips_edited_pass not in self.graphs:
            self.graphs[self.skips_edited_pass] = self._capture_graph()
        for _ in range(count):
            self.graphs[self.skips_edited_pass].replay()

    def matches_eager_steps(self, eager: BatchedTrainer) -> bool:
        """Return whether a few steps agree with those of `eager`, a new trainer of this one's first runs."""
        run_count = len(eager.runs)
        step_count = min(COMPARED_STEP_COUNT, len(self.schedule))
        first_step = min(len(self.schedule) * 2 // 3, len(self.schedule) - step_count)  # every loss is on by then
        initial_weights = eager.weights.clone()
        with self._restore_state():
            for trainer in (self, eager):
                trainer.step.fill_(first_step)
                for _ in range(step_count):
                    trainer.train_steps(1)
            distance = (self.weights[:run_count] - eager.weights).norm()
            # Adam's first steps follow the sign of a gradient however small it is, so the moves agree only loosely.
            has_same_weights = distance < 0.3 * (eager.weights - initial_weights).norm()
            has_same_losses = torch.allclose(self.loss_sums[:run_count], eager.loss_sums, rtol=0.02, atol=1e-3)
        return bool(has_same_weights) and has_same_losses
