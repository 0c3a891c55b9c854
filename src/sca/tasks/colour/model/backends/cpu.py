"""The CPU back end: the sublayers on Numba kernels, which compile once per machine.

States keep the shape [*run, B, T, D] but lie in memory as [*run, B, D, T]. The code between
kernels uses NumPy views, whose call overhead is a fraction of torch's.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sca.tasks.colour.data.colours import Array
from sca.tasks.colour.model.backends import cpu_kernels as kernels
from sca.tasks.colour.model.backends.cpu_products import run_newton_schulz
from sca.tasks.colour.model.backends.simd import CACHE_LINE_FLOATS
from sca.tasks.colour.model.backends.threads import get_group_count, get_group_size, run_in_parallel
from sca.tasks.colour.model.reference import ActivationHook, AxisRemoval, Sublayers, Targets, compute_rope_table
from sca.tasks.colour.settings.recipe import ModelConfig


def _allocate_aligned(*shape: int) -> Array:
    """Return an uninitialised float32 array aligned to a cache line, so that no vector load spans two."""
    raw = np.empty(math.prod(shape) + CACHE_LINE_FLOATS, np.float32)
    byte_offset = -raw.__array_interface__["data"][0] % (4 * CACHE_LINE_FLOATS)
    return np.ndarray(shape, np.float32, raw, byte_offset)


def _reshape_by_run(array: Array, axis_count: int) -> Array:
    """Return `array` as contiguous, with exactly one run axis before its last `axis_count` axes."""
    return np.ascontiguousarray(array).reshape(-1, *array.shape[array.ndim - axis_count :])


def _to_kernel_layout(h: Tensor) -> Array:
    """Return the states `h` [*run, B, T, D] as an array [run, B, D, T]."""
    return _reshape_by_run(h.numpy(force=True).swapaxes(-1, -2), 3)


def _from_kernel_layout(columns: Array, shape: Sequence[int]) -> Tensor:
    """Return `columns` [run, B, D, T] as states of `shape`; the inverse of `_to_kernel_layout`."""
    return torch.from_numpy(columns.swapaxes(-1, -2).reshape(shape))


class _BufferPool:
    """Reuses large arrays, because the page faults of new ones would cost more than the kernels save."""

    def __init__(self) -> None:
        self.free_buffers: defaultdict[tuple[int, ...], list[Array]] = defaultdict(list)

    def acquire(self, *shape: int) -> Array:
        return self.free_buffers[shape].pop() if self.free_buffers[shape] else _allocate_aligned(*shape)

    def release(self, *arrays: Array) -> None:
        for array in arrays:
            self.free_buffers[array.shape].append(array)


class _SublayerKernels(NamedTuple):
    """The kernels of one kind of sublayer, with their arguments for one batch."""

    forward: Callable[..., None]
    backward: Callable[..., None]
    saved_rows: int  # per window, stored by `forward` for `backward`
    extra_arguments: tuple[Any, ...]  # the last arguments of both


class _FusedBlocks(torch.autograd.Function):
    """Consecutive blocks as one autograd node. Returns the last state, and α [*run, B, block + 1, axis, T].

    A kernel evicts Python and torch from the CPU cache, so each return to them costs far more than its calls.
    """

    @staticmethod
    def forward(
        ctx: Any,
        h: Tensor,
        lookback: Array,
        sublayers: Sequence[_SublayerKernels],
        pool: _BufferPool,
        requires_grad: bool,
        axis_count: int,
        removed_axis: int | None,
        *parameters: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """`parameters` is each sublayer's weight and then its gain. `removed_axis` is that of an `AxisRemoval`."""
        first = _to_kernel_layout(h)
        run_count, B, D, T = first.shape
        weights = [weight.numpy(force=True).reshape(run_count, -1, D) for weight in parameters[::2]]
        gains = [gain.numpy(force=True).ravel().tolist() for gain in parameters[1::2]]
        states = [first, *(pool.acquire(*first.shape) for _ in sublayers[1:]), _allocate_aligned(*first.shape)]
        inputs = list(states)  # of each sublayer, and then the result: the state, after any edit
        if removed_axis is not None:
            inputs[::2] = [_allocate_aligned(*first.shape) for _ in states[::2]]
        # Without gradients nothing need be saved, and a group of windows shares one scratch buffer.
        buffer_count = B if requires_grad else get_group_count(B)
        saved = [pool.acquire(run_count, buffer_count, sublayer.saved_rows, T) for sublayer in sublayers]

        def run_partition(run: int, window_slice: slice, group_slice: slice) -> None:
            index = run, window_slice
            if removed_axis is not None:
                kernels.remove_axis_forward(inputs[0][index], states[0][index], removed_axis)
            for i, sublayer in enumerate(sublayers):
                buffer = saved[i][index] if requires_grad else saved[i][run, group_slice]
                arrays = states[i + 1][index], inputs[i][index], lookback[index], buffer
                weight = np.ascontiguousarray(weights[i][run])
                sublayer.forward(*arrays, weight, gains[i][run], *sublayer.extra_arguments)
                if i % 2 and removed_axis is not None:
                    kernels.remove_axis_forward(inputs[i + 1][index], states[i + 1][index], removed_axis)

        run_in_parallel(run_partition, run_count, B)
        alpha = np.stack([state[:, :, :axis_count] for state in inputs[::2]], 2)
        alpha = alpha.reshape(*h.shape[:-2], -1, axis_count, T)
        ctx.forward_state = lookback, sublayers, pool, weights, gains, states, inputs, removed_axis, saved
        if not requires_grad:
            pool.release(*saved, *states[1:-1])
        return _from_kernel_layout(inputs[-1], h.shape), torch.from_numpy(alpha)

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dalpha: Tensor) -> tuple[Tensor | None, ...]:
        lookback, sublayers, pool, weights, gains, states, inputs, removed_axis, saved = ctx.forward_state
        del ctx.forward_state  # a second backward pass would read buffers that the pool has reused
        run_count, B, D, T = states[0].shape
        run_shape = dout.shape[:-3]
        axis_count = dalpha.shape[-2]
        dalphas = dalpha.numpy().reshape(run_count, B, -1, axis_count, T)
        dstates = [_allocate_aligned(run_count, B, D, T) for _ in range(2)]  # at a slice, and within a block
        dstates[0][:] = _to_kernel_layout(dout)
        dgains = np.empty((len(sublayers), run_count, B), np.float32)
        partial_sums = [pool.acquire(run_count, get_group_count(B), *weight.shape[1:]) for weight in weights]

        def backpropagate_slice(index: tuple[int, slice], slice_index: int) -> None:
            dstate = dstates[0][index]
            dstate[:, :axis_count] += dalphas[index][:, slice_index]
            if removed_axis is not None:
                i = 2 * slice_index
                kernels.remove_axis_backward(dstate, inputs[i][index], states[i][index], removed_axis)

        def run_partition(run: int, window_slice: slice, group_slice: slice) -> None:
            index = run, window_slice
            for i, sublayer in reversed(list(enumerate(sublayers))):
                dh, dnext = dstates[i % 2][index], dstates[(i + 1) % 2][index]
                if i % 2:  # an MLP, whose output is a slice
                    backpropagate_slice(index, i // 2 + 1)
                gradients = dh, dgains[i][index], partial_sums[i][run, group_slice], get_group_size(B), dnext
                arrays = states[i + 1][index], inputs[i][index], lookback[index], saved[i][index]
                weight = np.ascontiguousarray(weights[i][run])
                sublayer.backward(*gradients, *arrays, weight, gains[i][run], *sublayer.extra_arguments)
            backpropagate_slice(index, 0)

        run_in_parallel(run_partition, run_count, B)
        dparameters = []
        for partial_sum, dgain in zip(partial_sums, dgains.sum(2), strict=True):
            dparameters += [partial_sum.sum(1).reshape(*run_shape, -1, D), dgain.reshape(run_shape)]
        pool.release(*partial_sums, *saved, *states[1:-1])
        non_tensor_gradients = [None] * 6
        return _from_kernel_layout(dstates[0], dout.shape), *non_tensor_gradients, *map(torch.from_numpy, dparameters)


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor) -> Tensor:
        ctx.tokens = _reshape_by_run(tokens.long().numpy(), 2)
        ctx.weights = _reshape_by_run(weight.numpy(force=True), 2)
        ctx.weight_shape = weight.shape
        V, D = weight.shape[-2:]
        if ctx.tokens.size and not 0 <= ctx.tokens.min() <= ctx.tokens.max() < V:  # the kernels check no bounds
            raise IndexError(f"tokens: expected values from 0 to {V - 1}, got {tokens.min()} to {tokens.max()}.")
        run_count, B, T = ctx.tokens.shape
        out = _allocate_aligned(run_count, B, D, T)
        for arguments in zip(out, ctx.weights, ctx.tokens, strict=True):
            kernels.embed_forward(*arguments)
        return _from_kernel_layout(out, (*tokens.shape, D))

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[None, Tensor]:
        dweights = np.zeros_like(ctx.weights)
        for arguments in zip(dweights, _to_kernel_layout(dout), ctx.weights, ctx.tokens, strict=True):
            kernels.embed_backward(*arguments)
        return None, torch.from_numpy(dweights.reshape(ctx.weight_shape))


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, weight: Tensor, gain: Tensor, targets: Targets, is_quantised: bool) -> Tensor:
        states = _to_kernel_layout(h)
        run_count, B, _, T = states.shape
        target_index = _reshape_by_run(targets.index.numpy(), 2)
        tables = np.zeros((run_count, 1, 1), np.float32)  # unread without exact targets
        if targets.table is not None:
            tables = _reshape_by_run(targets.table.numpy(), 2)
        ctx.weights = weight.numpy(force=True)
        ctx.gains = gain.numpy(force=True).reshape(-1, 1, 1)
        ctx.dh = _allocate_aligned(*states.shape)
        scaled = (weight * gain.view(-1, 1, 1)).contiguous().numpy(force=True)
        losses = np.empty((run_count, B))
        partial_sums = _allocate_aligned(run_count, get_group_count(B), *scaled.shape[1:])

        def run_partition(run: int, window_slice: slice, group_slice: slice) -> None:
            index = run, window_slice
            outputs = losses[index], ctx.dh[index], partial_sums[run, group_slice], get_group_size(B)
            inputs = states[index], target_index[index], scaled[run], tables[run]
            kernels.compute_cross_entropy(*outputs, *inputs, 1 / (B * T), is_quantised)

        run_in_parallel(run_partition, run_count, B)
        ctx.dscaled = partial_sums.sum(1)
        return torch.from_numpy(losses.sum(1).astype(np.float32))

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        scale = dloss.numpy().reshape(-1, 1, 1)
        dh, dscaled = ctx.dh, ctx.dscaled
        if (scale != 1).any():
            dh, dscaled = dh * scale[..., None], dscaled * scale
        dgain = (dscaled * ctx.weights).reshape(len(scale), -1).sum(1)
        return torch.from_numpy(dh).mT, torch.from_numpy(dscaled * ctx.gains), torch.from_numpy(dgain), None, None


@cache
def _get_rope_table(shape: ModelConfig, length: int) -> Array:
    return compute_rope_table(shape, length).mT.contiguous().numpy()


class CpuSublayers(Sublayers):
    """The reference sublayers, computed by the Numba kernels. If `is_quantised`, products take 16-bit operands."""

    name = "numba"
    row_multiple = 16  # the largest lane count, so that the layout of contexts is the same on every CPU

    def __init__(self, shape: ModelConfig, is_quantised: bool = False) -> None:
        super().__init__(shape)
        self.is_quantised = is_quantised
        self.pool = _BufferPool()

    def prepare_attention(self, lookback: Tensor) -> Any:
        """Return `lookback` as an array [run, B, T], and the kernels of attention and of the MLP."""
        shape = self.shape
        # The band is as wide as the longest line, rounded up to the four rows of a tile.
        bandwidth = int(lookback.max()) // 4 * 4 + 4
        saved_rows = 2 + 5 * shape.width + shape.width // shape.head_width * (bandwidth + 3)
        mlp_arguments = shape.rate, self.is_quantised
        arguments = *mlp_arguments, _get_rope_table(shape, lookback.shape[-1]), bandwidth
        attention = _SublayerKernels(kernels.attention_forward, kernels.attention_backward, saved_rows, arguments)
        saved_rows = 2 + shape.width + shape.mlp_width
        mlp = _SublayerKernels(kernels.mlp_forward, kernels.mlp_backward, saved_rows, mlp_arguments)
        return _reshape_by_run(lookback.numpy().astype(np.float32), 2), [attention, mlp]

    def embed_tokens(self, tokens: Tensor, weight: Tensor) -> Tensor:
        return _Embed.apply(tokens, weight)

    def _run_fused(
        self, h: Tensor, blocks: Sequence[Any], context: Any, axis_count: int = 1, removed_axis: int | None = None
    ) -> tuple[Tensor, Tensor]:
        lookback, block_kernels = context
        sublayers = block_kernels * len(blocks)
        layers = [layer for block in blocks for layer in (block.attention, block.mlp)]
        parameters = [parameter for layer in layers for parameter in (layer.weight, layer.gain)]
        outputs: tuple[Tensor, Tensor] = _FusedBlocks.apply(
            h, lookback, sublayers, self.pool, torch.is_grad_enabled(), axis_count, removed_axis, *parameters
        )
        return outputs

    def run_blocks(
        self, h: Tensor, blocks: Iterable[Any], context: Any, hook: ActivationHook | None, axis_count: int
    ) -> tuple[Tensor, Tensor]:
        if hook is None:
            return self._run_fused(h, list(blocks), context, axis_count)
        if isinstance(hook, AxisRemoval):
            return self._run_fused(h, list(blocks), context, axis_count, int(hook.axis.argmax()))
        # Any other hook runs between blocks, so each block is its own autograd node.
        functions = [lambda h, context, block=block: self._run_fused(h, [block], context)[0] for block in blocks]
        return super().run_blocks(h, functions, context, hook, axis_count)

    def compute_cross_entropy(self, h: Tensor, weight: Tensor, gain: Tensor, targets: Targets) -> Tensor:
        return _CrossEntropy.apply(h, weight, gain, targets, self.is_quantised)

    def run_newton_schulz(self, x: Tensor, coefficients: Sequence[tuple[float, float, float]]) -> Tensor:
        matrices = _reshape_by_run(x.numpy(), 2)
        out = _allocate_aligned(*x.shape)
        table = np.array(coefficients, np.float32)

        def run_partition(_run: int, matrix_slice: slice, _group_slice: slice) -> None:
            run_newton_schulz(out[matrix_slice], matrices[matrix_slice], table, self.is_quantised)

        run_in_parallel(run_partition, 1, len(x))
        return torch.from_numpy(out)
