"""Triton kernels for the readout and for weight gradients, and the helpers that all sublayers use.

States are [run, token, D] in fp16 and sums are fp32. Capitals name pointers and compile-time
constants: H the input states, W the weights as rows of length D, S the gain, Y a sublayer's update,
A the residual rate, N the tokens per run, BM and BF the block sizes in tokens and in weight rows, and a
leading D a gradient. There are no atomics, so a step is reproducible bit for bit.
Loop bounds are compile-time constants, which Triton's interpreter needs.
"""

import triton
import triton.language as tl


@triton.jit
def locate_rows(base: tl.tensor, index: tl.tensor, D: tl.constexpr) -> tl.tensor:
    return base + index[:, None] * D + tl.arange(0, D)[None, :]


@triton.jit
def locate_tokens(run: tl.tensor, first: tl.tensor, N: tl.constexpr, BM: tl.constexpr) -> tl.tensor:
    """Return the indices [BM] of a run's tokens from `first` on, and a mask [BM, 1] of those below N."""
    offset = first + tl.arange(0, BM)
    return run * N + offset, (offset < N)[:, None]


@triton.jit
def compute_inverse_norm(x: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.maximum(tl.sum(x * x, 1), 1e-24))[:, None]


@triton.jit
def residual_forward(h: tl.tensor, y: tl.tensor, A: tl.constexpr) -> tl.tensor:
    z = (1 - A) * h + A * y * compute_inverse_norm(y)
    return z * compute_inverse_norm(z)


@triton.jit
def residual_backward(h: tl.tensor, y: tl.tensor, dout: tl.tensor, A: tl.constexpr) -> tl.tensor:
    ry = compute_inverse_norm(y)
    y = y * ry
    z = (1 - A) * h + A * y
    rz = compute_inverse_norm(z)
    z = z * rz
    dz = (dout - z * tl.sum(dout * z, 1)[:, None]) * rz
    return (1 - A) * dz, A * ry * (dz - y * tl.sum(dz * y, 1)[:, None])


@triton.jit
def embed_tokens(
    TOKEN: tl.tensor, W: tl.tensor, OUT: tl.tensor, N: tl.constexpr, V: tl.constexpr, D: tl.constexpr, BM: tl.constexpr
) -> None:
    """Set OUT [run, N, D] to the rows of W [run, V, D] at TOKEN [run, N]."""
    run = tl.program_id(1)
    t, valid = locate_tokens(run, tl.program_id(0) * BM, N, BM)
    token = tl.load(TOKEN + t[:, None], valid, 0).to(tl.int32)
    tl.store(locate_rows(OUT, t, D), tl.load(W + (run * V + token) * D + tl.arange(0, D)[None, :]), valid)


@triton.jit
def sum_outer_products(
    X: tl.tensor,
    H: tl.tensor,
    G: tl.tensor,
    N: tl.constexpr,
    w_stride: tl.tensor,
    M: tl.constexpr,
    D: tl.constexpr,
    BM: tl.constexpr,
    BF: tl.constexpr,
    SPLIT: tl.constexpr,
    ONE_HOT: tl.constexpr,
) -> None:
    """Set G [run, SPLIT, rows, D] to partial sums of XᵀH over tokens. With ONE_HOT, X holds token ids."""
    run, split = tl.program_id(2), tl.program_id(1)
    f = tl.program_id(0) * BF + tl.arange(0, BF)
    g = tl.zeros((BF, D), tl.float32)
    for t0 in range(0, N, SPLIT * BM):
        t, valid = locate_tokens(run, t0 + split * BM, N, BM)
        if ONE_HOT:
            x = (tl.load(X + t[None, :], tl.trans(valid), 0) == f[:, None]).to(tl.float16)
        else:
            x = tl.trans(tl.load(X + t[:, None] * M + f[None, :], valid, 0))
        g = tl.dot(x, tl.load(locate_rows(H, t, D), valid, 0), g)
    tl.store(locate_rows(G + (run * SPLIT + split) * w_stride, f, D), g)


@triton.jit
def sum_partials(
    G: tl.tensor,
    W: tl.tensor,
    DW: tl.tensor,
    RADIAL: tl.tensor,
    ROWS: tl.constexpr,
    D: tl.constexpr,
    BF: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """Set DW to the ordered sum of the partial sums G, and RADIAL [run, ROWS] to each row's dot product with W."""
    run = tl.program_id(1)
    f = tl.program_id(0) * BF + tl.arange(0, BF)
    g = tl.zeros((BF, D), tl.float32)
    for split in tl.static_range(SPLIT):
        g += tl.load(locate_rows(G, (run * SPLIT + split) * ROWS + f, D))
    tl.store(locate_rows(DW, run * ROWS + f, D), g)
    tl.store(RADIAL + run * ROWS + f, tl.sum(g * tl.load(locate_rows(W, run * ROWS + f, D)).to(tl.float32), 1))


@triton.jit
def sum_rows(X: tl.tensor, OUT: tl.tensor, COUNT: tl.constexpr) -> None:
    """Set OUT [row] to the sums of X [row, COUNT], with one program per row."""
    row = tl.program_id(0)
    total = tl.zeros((1024,), tl.float32)
    for start in range(0, COUNT, 1024):
        i = start + tl.arange(0, 1024)
        total += tl.load(X + row * COUNT + i, i < COUNT, 0)
    tl.store(OUT + row, tl.sum(total))


@triton.jit
def compute_cross_entropy(
    H: tl.tensor,
    W: tl.tensor,
    S: tl.tensor,
    TARGET: tl.tensor,
    TABLE: tl.tensor,
    LOSS: tl.tensor,
    DLOGIT: tl.tensor,
    DH: tl.tensor,
    N: tl.constexpr,
    s_stride: tl.tensor,
    table_stride: tl.tensor,
    SCALE: tl.constexpr,
    D: tl.constexpr,
    V: tl.constexpr,
    BM: tl.constexpr,
    EXACT: tl.constexpr,
) -> None:
    """Compute each token's cross-entropy, and SCALE times its gradient, in one pass. See `Targets` for TABLE."""
    run = tl.program_id(1)
    t, valid = locate_tokens(run, tl.program_id(0) * BM, N, BM)
    s = tl.load(S + run * s_stride)
    w = tl.load(locate_rows(W, run * V + tl.arange(0, V), D))
    logit = tl.dot(tl.load(locate_rows(H, t, D), valid, 0), tl.trans(w)) * s
    logit -= tl.max(logit, 1)[:, None]
    p = tl.exp(logit)
    total = tl.sum(p, 1, keep_dims=True)
    target = tl.load(TARGET + t[:, None], valid, 0).to(tl.int32)
    column = tl.arange(0, V)[None, :]
    expected = (target == column).to(tl.float32)
    if EXACT:
        expected += tl.load(TABLE + run * table_stride + (target - V) * V + column, target >= V, 0)
    tl.store(LOSS + t[:, None], tl.log(total) - tl.sum(expected * logit, 1, keep_dims=True), valid)
    d = ((p * (1 / total) - expected) * (SCALE * s)).to(tl.float16)
    tl.store(locate_rows(DLOGIT, t, V), d, valid)
    tl.store(locate_rows(DH, t, D), tl.dot(d, w), valid)
