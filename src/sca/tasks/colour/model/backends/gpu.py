"""The GPU back end: each sublayer of a whole stack in a few Triton launches, with fp16 states."""

import math
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from sca.tasks.colour.model.backends import gpu_attention, gpu_common, gpu_mlp
from sca.tasks.colour.model.backends.limits import GPU_TILE
from sca.tasks.colour.model.reference import Sublayers, Targets, compute_rope_table
from sca.tasks.colour.settings.recipe import ModelConfig

LOSS_SCALE = 256.0
BLOCK_TOKENS = 64  # tokens per program, or per iteration of a loop
MAX_SPLIT_COUNT = 8  # partial sums per weight gradient; fixes the summation order, whatever the stack size
WINDOWS_PER_GROUP = 8  # whose lines may share an attention tile


def _launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Launch `kernel`. Every tensor must be contiguous, except the gains, whose stride is an argument."""
    # Fusion changes the rounding, and Triton's default for it depends on its version.
    kernel[grid](*arguments, enable_fp_fusion=True, **options)


@torch.library.custom_op("sca::sum_rows", mutates_args=())
def sum_rows(x: Tensor) -> Tensor:
    """Return the sums [row] of `x` [row, n]. Unlike torch's, the summation order does not depend on the row count."""
    out = x.new_empty(len(x))
    _launch_kernel(gpu_common.sum_rows, (len(x),), x.contiguous(), out, x.shape[1])
    return out


sum_rows.register_fake(lambda x: x.new_empty(x.shape[0]))


class _WeightGradient:
    """The gradient of `w` [run, rows, D], accumulated as partial sums over tokens."""

    def __init__(self, w: Tensor, token_count: int) -> None:
        self.w = w
        self.token_count = token_count
        self.split_count = min(cdiv(token_count, 8 * BLOCK_TOKENS), MAX_SPLIT_COUNT)
        self.partial_sums = w.new_empty((len(w), self.split_count, *w.shape[1:]), dtype=torch.float32)

    def write_outer_products(self, x: Tensor, h: Tensor, first_row: int, rows: int) -> None:
        """Set `rows` rows from `first_row` on to xᵀh. An integer `x` represents its one-hot vectors."""
        run_count, _, D = self.w.shape
        block = math.gcd(rows, 64)
        _launch_kernel(
            gpu_common.sum_outer_products, (rows // block, self.split_count, run_count),
            x, h, self.partial_sums[:, :, first_row:], self.token_count, self.w[0].numel(),
            rows, D, BLOCK_TOKENS, block, self.split_count, not x.is_floating_point(), num_stages=4,
        )  # fmt: skip

    def compute_total(self) -> tuple[Tensor, Tensor]:
        """Return the gradient, and each row's dot product with its weights, whose sum / gain is the gain's gradient."""
        run_count, rows, D = self.w.shape
        dw, radial = self.partial_sums.new_empty(self.w.shape), self.partial_sums.new_empty(run_count, rows)
        _launch_kernel(
            gpu_common.sum_partials, (rows // 32, run_count),
            self.partial_sums, self.w, dw, radial, rows, D, 32, self.split_count,
        )  # fmt: skip
        return dw, radial


def _get_sizes(h: Tensor) -> tuple[int, int, int]:
    """Return the run count, the tokens per run and the width of `h` [run, B, T, D]."""
    return h.shape[0], h.shape[1] * h.shape[2], h.shape[3]


def _get_grid(h: Tensor, block: int = BLOCK_TOKENS) -> tuple[int, int]:
    run_count, token_count, _ = _get_sizes(h)
    return cdiv(token_count, block), run_count


def _pack_half(x: Tensor) -> Tensor:
    """Return `x` as contiguous fp16, which the kernels require. A hook may return any dtype and layout."""
    return x.half().contiguous()


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor) -> Tensor:
        norms = torch.linalg.vector_norm(weight, dim=-1, keepdim=True).clamp_(min=1e-12)  # [run, V, 1]
        tokens, w = tokens.contiguous(), _pack_half(weight / norms)
        out = w.new_empty(*tokens.shape, w.shape[-1])
        _, N, D = _get_sizes(out)
        _launch_kernel(gpu_common.embed_tokens, _get_grid(out), tokens, w, out, N, w.shape[1], D, BLOCK_TOKENS)
        ctx.save_for_backward(tokens, w, norms)
        return out

    @staticmethod
    def backward(ctx: Any, dh: Tensor) -> tuple[None, Tensor]:
        tokens, w, norms = ctx.saved_tensors
        gradient = _WeightGradient(w, _get_sizes(dh)[1])
        gradient.write_outer_products(tokens, _pack_half(dh), 0, w.shape[1])
        dw, radial = gradient.compute_total()
        # The normalisation's gradient is the component orthogonal to each row. Autograd takes 14 launches for it.
        return None, dw.addcmul_(w, radial[..., None], value=-1).div_(norms)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, h: Tensor, weight: Tensor, gain: Tensor, context: tuple[Tensor, ...], shape: ModelConfig
    ) -> Tensor:
        h, w = _pack_half(h), _pack_half(weight)
        run_count, N, D = _get_sizes(h)
        head_outputs, y, out = (torch.empty_like(h) for _ in range(3))
        ctx.grid = (context[0].shape[1], run_count)
        ctx.sizes = (N, w[0].numel(), gain.stride(0), shape.rate, D, shape.head_width, GPU_TILE)
        _launch_kernel(
            gpu_attention.attention_forward, ctx.grid, h, w, gain, *context, head_outputs, y, out, *ctx.sizes,
            num_stages=2, maxnreg=128,
        )  # fmt: skip
        ctx.save_for_backward(h, w, gain, *context, y, head_outputs)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, head_outputs = ctx.saved_tensors
        h, w, gain = inputs[:3]
        run_count, N, D = _get_sizes(h)
        dh, dy, dqkv = torch.empty_like(h), torch.empty_like(h), h.new_empty(run_count, N, 3 * D)
        dgain = gain.new_empty(run_count, ctx.grid[0])
        _launch_kernel(
            gpu_attention.attention_backward, ctx.grid, *inputs, _pack_half(dout), dh, dy, dqkv, dgain, *ctx.sizes,
            num_stages=2, maxnreg=168,
        )  # fmt: skip
        gradient = _WeightGradient(w, N)
        gradient.write_outer_products(dqkv, h, 0, 3 * D)
        gradient.write_outer_products(head_outputs, dy, 3 * D, D)
        return dh, gradient.compute_total()[0], sum_rows(dgain), None, None


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, weight: Tensor, gain: Tensor, shape: ModelConfig) -> Tensor:
        h, w = _pack_half(h), _pack_half(weight)
        _, N, D = _get_sizes(h)
        y, out = torch.empty_like(h), torch.empty_like(h)
        ctx.sizes = (N, w[0].numel(), gain.stride(0), shape.rate, D, shape.mlp_width)
        _launch_kernel(
            gpu_mlp.mlp_forward, _get_grid(h), h, w, gain, y, out, *ctx.sizes, BLOCK_TOKENS, 64, num_stages=3
        )
        ctx.save_for_backward(h, w, gain, y)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        h, w, gain, y = ctx.saved_tensors
        run_count, N, D = _get_sizes(h)
        F = ctx.sizes[-1]
        dh, dy = torch.empty_like(h), torch.empty_like(h)
        gradient = _WeightGradient(w, N)
        _launch_kernel(
            gpu_mlp.mlp_backward, _get_grid(h),
            h, w, gain, y, _pack_half(dout), dh, dy, *ctx.sizes, BLOCK_TOKENS, 64, num_stages=2,
        )  # fmt: skip
        _launch_kernel(
            gpu_mlp.mlp_weight_backward, (F // 64, gradient.split_count, run_count),
            h, w, gain, dy, gradient.partial_sums, *ctx.sizes[:3], D, F, BLOCK_TOKENS, 64, gradient.split_count,
            num_stages=3, maxnreg=168,
        )  # fmt: skip
        dw, radial = gradient.compute_total()
        return dh, dw, sum_rows(radial[:, :F]) / gain, None


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, weight: Tensor, gain: Tensor, targets: Targets) -> Tensor:
        h, w = _pack_half(h), _pack_half(weight)
        run_count, N, D = _get_sizes(h)
        V = w.shape[1]
        loss, dlogit, dh = gain.new_empty(run_count, N), h.new_empty(run_count, N, V), torch.empty_like(h)
        table = loss if targets.table is None else targets.table.contiguous()  # unread without exact targets
        block = BLOCK_TOKENS if targets.table is None else BLOCK_TOKENS // 2  # rows of the table need registers too
        _launch_kernel(
            gpu_common.compute_cross_entropy, _get_grid(h, block),
            h, w, gain, targets.index.contiguous(), table, loss, dlogit, dh, N, gain.stride(0), table[0].numel(),
            LOSS_SCALE / N, D, V, block, targets.table is not None,
        )  # fmt: skip
        ctx.save_for_backward(h, w, gain, dlogit, dh)
        return sum_rows(loss) / N

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        h, w, gain, dlogit, dh = ctx.saved_tensors
        relative_scale = scale / LOSS_SCALE
        gradient = _WeightGradient(w, _get_sizes(h)[1])
        gradient.write_outer_products(dlogit, h, 0, w.shape[1])
        dw, radial = gradient.compute_total()
        dgain = sum_rows(radial) * relative_scale / gain
        return dh * relative_scale.half().view(-1, 1, 1, 1), dw * relative_scale.view(-1, 1, 1), dgain, None


class _Alignment(torch.autograd.Function):
    """Reads α. Its backward pass adds to α's columns only, where autograd would pad the gradient to a whole state."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, axis_count: int) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)  # no loss reads the edited pass's α
        ctx.shape, ctx.dtype = h.shape, h.dtype
        return h.view_as(h), h[..., :axis_count].to(torch.float32, copy=True)

    @staticmethod
    def backward(ctx: Any, dh: Tensor | None, dalpha: Tensor | None) -> tuple[Tensor | None, None]:
        if dalpha is None:
            return dh, None
        if dh is None:
            dh = dalpha.new_zeros(ctx.shape, dtype=ctx.dtype)
        dh = dh.contiguous()  # a hook's gradient may be a broadcast view
        dh[..., : dalpha.shape[-1]].add_(dalpha)  # in place: no other node reads `dh`
        return dh, None


class GpuSublayers(Sublayers):
    """The reference sublayers, computed by the Triton kernels."""

    name = "triton"
    loss_scale = LOSS_SCALE

    def __init__(self, shape: ModelConfig, device: torch.device) -> None:
        super().__init__(shape)
        # The kernels rotate 16 columns at a time: one head of 16, or two of 8.
        self.rope = compute_rope_table(shape, GPU_TILE).repeat(1, 1, 16 // shape.head_width).to(device)

    def prepare_attention(self, lookback: Tensor) -> Any:
        run_count, B, T = lookback.shape
        # A window starts at lookback 0, as a line does, so a group of windows is partitioned as one, into fuller tiles.
        group_length = T * math.gcd(B, WINDOWS_PER_GROUP)
        group_count = B * T // group_length
        # Two consecutive tiles hold more than GPU_TILE tokens, or they would be one. That bounds the tile count.
        slot_count = 2 * (group_length // (GPU_TILE + 1)) + 1
        lookback = lookback.int().contiguous()
        tiles = lookback.new_empty(run_count, slot_count * group_count, 2)
        block = 1 << group_length.bit_length()
        grid = group_count, run_count
        _launch_kernel(gpu_attention.partition_tiles, grid, lookback, tiles, group_length, block, slot_count, GPU_TILE)
        return tiles, lookback, self.rope

    def embed_tokens(self, tokens: Tensor, weight: Tensor) -> Tensor:
        return _Embed.apply(tokens, weight)

    def apply_attention(self, h: Tensor, weight: Tensor, gain: Tensor, context: Any) -> Tensor:
        return _Attention.apply(h, weight, gain, context, self.shape)

    def apply_mlp(self, h: Tensor, weight: Tensor, gain: Tensor) -> Tensor:
        return _Mlp.apply(h, weight, gain, self.shape)

    def compute_cross_entropy(self, h: Tensor, weight: Tensor, gain: Tensor, targets: Targets) -> Tensor:
        return _CrossEntropy.apply(h, weight, gain, targets)

    def read_alignment(self, h: Tensor, axis_count: int) -> tuple[Tensor, Tensor]:
        outputs: tuple[Tensor, Tensor] = _Alignment.apply(h, axis_count)
        return outputs

    def compute_matrix_norms(self, x: Tensor) -> Tensor:
        return sum_rows(x.square().flatten(1)).sqrt()
