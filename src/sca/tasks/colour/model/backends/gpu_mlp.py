"""Triton kernels for the MLP sublayer. `gpu_common` explains the names."""

import triton
import triton.language as tl

from sca.tasks.colour.model.backends.gpu_common import locate_rows, locate_tokens, residual_backward, residual_forward


@triton.jit
def compute_gelu_gate(u: tl.tensor) -> tl.tensor:
    """Return gelu(u) / u in the tanh form."""
    t = u * (0.7978845608 + 0.0356774081 * u * u)
    return 0.5 + 0.5 * tanh(t)


@triton.jit
def compute_gelu_slope(u: tl.tensor, gate: tl.tensor) -> tl.tensor:
    return gate + u * gate * (1 - gate) * (1.5957691216 + 0.2140644488 * u * u)


if triton.knobs.runtime.interpret:

    @triton.jit
    def tanh(x: tl.tensor) -> tl.tensor:
        return 2 / (1 + tl.exp(tl.minimum(-2 * x, 80))) - 1
else:

    @triton.jit
    def tanh(x: tl.tensor) -> tl.tensor:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def mlp_forward(
    H: tl.tensor,
    W: tl.tensor,
    S: tl.tensor,
    Y: tl.tensor,
    OUT: tl.tensor,
    N: tl.constexpr,
    w_stride: tl.tensor,
    s_stride: tl.tensor,
    A: tl.constexpr,
    D: tl.constexpr,
    F: tl.constexpr,
    BM: tl.constexpr,
    BF: tl.constexpr,
) -> None:
    run = tl.program_id(1)
    t, valid = locate_tokens(run, tl.program_id(0) * BM, N, BM)
    W += run * w_stride
    s = tl.load(S + run * s_stride)
    h = tl.load(locate_rows(H, t, D), valid, 0)
    y = tl.zeros((BM, D), tl.float32)
    for f0 in range(0, F, BF):
        f = f0 + tl.arange(0, BF)
        u = tl.dot(h, tl.trans(tl.load(locate_rows(W, f, D)))) * s
        y = tl.dot((u * compute_gelu_gate(u)).to(tl.float16), tl.load(locate_rows(W, F + f, D)), y)
    tl.store(locate_rows(Y, t, D), y, valid)
    tl.store(locate_rows(OUT, t, D), residual_forward(h.to(tl.float32), y, A), valid)


@triton.jit
def mlp_backward(
    H: tl.tensor,
    W: tl.tensor,
    S: tl.tensor,
    Y: tl.tensor,
    DOUT: tl.tensor,
    DH: tl.tensor,
    DY: tl.tensor,
    N: tl.constexpr,
    w_stride: tl.tensor,
    s_stride: tl.tensor,
    A: tl.constexpr,
    D: tl.constexpr,
    F: tl.constexpr,
    BM: tl.constexpr,
    BF: tl.constexpr,
) -> None:
    run = tl.program_id(1)
    t, valid = locate_tokens(run, tl.program_id(0) * BM, N, BM)
    W += run * w_stride
    s = tl.load(S + run * s_stride)
    h = tl.load(locate_rows(H, t, D), valid, 0)
    dout = tl.load(locate_rows(DOUT, t, D), valid, 0).to(tl.float32)
    dh, dy = residual_backward(h.to(tl.float32), tl.load(locate_rows(Y, t, D), valid, 0).to(tl.float32), dout, A)
    dy = dy.to(tl.float16)
    tl.store(locate_rows(DY, t, D), dy, valid)
    for f0 in range(0, F, BF):
        f = f0 + tl.arange(0, BF)
        w_in = tl.load(locate_rows(W, f, D))
        u = tl.dot(h, tl.trans(w_in)) * s
        du = tl.dot(dy, tl.trans(tl.load(locate_rows(W, F + f, D)))) * compute_gelu_slope(u, compute_gelu_gate(u)) * s
        dh = tl.dot(du.to(tl.float16), w_in, dh)
    tl.store(locate_rows(DH, t, D), dh, valid)


@triton.jit
def mlp_weight_backward(
    H: tl.tensor,
    W: tl.tensor,
    S: tl.tensor,
    DY: tl.tensor,
    G: tl.tensor,
    N: tl.constexpr,
    w_stride: tl.tensor,
    s_stride: tl.tensor,
    D: tl.constexpr,
    F: tl.constexpr,
    BM: tl.constexpr,
    BF: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """Set G [run, SPLIT, rows, D] to partial sums of the gradient of W, recomputing the hidden layer."""
    run, split = tl.program_id(2), tl.program_id(1)
    f = tl.program_id(0) * BF + tl.arange(0, BF)
    W += run * w_stride
    s = tl.load(S + run * s_stride)
    w_in, w_out = tl.load(locate_rows(W, f, D)), tl.load(locate_rows(W, F + f, D))
    g_in, g_out = tl.zeros((BF, D), tl.float32), tl.zeros((BF, D), tl.float32)
    for t0 in range(0, N, SPLIT * BM):
        t, valid = locate_tokens(run, t0 + split * BM, N, BM)
        h, dy = tl.load(locate_rows(H, t, D), valid, 0), tl.load(locate_rows(DY, t, D), valid, 0)
        u = tl.dot(w_in, tl.trans(h)) * s
        gate = compute_gelu_gate(u)
        du = tl.dot(w_out, tl.trans(dy)) * compute_gelu_slope(u, gate)
        g_out = tl.dot((u * gate).to(tl.float16), dy, g_out)
        g_in = tl.dot(du.to(tl.float16), h, g_in)
    G += (run * SPLIT + split) * w_stride
    tl.store(locate_rows(G, f, D), g_in * s)
    tl.store(locate_rows(G, F + f, D), g_out)
