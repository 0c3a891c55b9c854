"""Triton kernels for the attention sublayer, over tiles of whole lines. `gpu_common` explains the names."""

import triton
import triton.language as tl

from sca.tasks.colour.model.backends.gpu_common import locate_rows, residual_backward, residual_forward

LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def apply_rope(x: tl.tensor, cos: tl.tensor, sin: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Apply RoPE to adjacent pairs of columns, which share a thread."""
    a, b = tl.split(tl.reshape(x, (T, 8, 2)))
    return tl.reshape(tl.join(a * cos - b * sin, a * sin + b * cos), (T, 16))


@triton.jit
def sum_by_head(x: tl.tensor, DH: tl.constexpr) -> tl.tensor:
    if DH == 16:
        total = tl.sum(x, 1)[:, None]
    else:
        first = tl.arange(0, 16)[None, :] < 8  # the columns of the first of two heads
        total = tl.where(first, tl.sum(tl.where(first, x, 0), 1)[:, None], tl.sum(tl.where(first, 0, x), 1)[:, None])
    return total


@triton.jit
def project_heads(
    h: tl.tensor, w: tl.tensor, cos: tl.tensor, sin: tl.tensor, T: tl.constexpr, DH: tl.constexpr
) -> tl.tensor:
    x = apply_rope(tl.dot(h, tl.trans(w)), cos, sin, T)
    r = tl.rsqrt(tl.maximum(sum_by_head(x * x, DH), 1e-24))
    return x * r, r


@triton.jit
def compute_weights(q: tl.tensor, k: tl.tensor, visible: tl.tensor) -> tl.tensor:
    score = tl.where(visible, tl.dot(q, tl.trans(k)), -1e9)
    p = tl.exp2(score - tl.max(score, 1)[:, None])
    return p * (1 / tl.sum(p, 1))[:, None]


@triton.jit
def partition_tiles(
    LOOKBACK: tl.tensor, TILES: tl.tensor,
    WINDOW: tl.constexpr, BLOCK: tl.constexpr, SLOTS: tl.constexpr, T: tl.constexpr,
) -> None:  # fmt: skip
    """Partition each window into tiles of at most T tokens: TILES [run, slot, window, (start, length)].

    No line is split, so the mask is exact. Unused slots get length 0.
    """
    window, window_count, run = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    i = tl.arange(0, BLOCK)
    is_boundary = (tl.load(LOOKBACK + (run * window_count + window) * WINDOW + i, i < WINDOW, 1) == 0) | (i == WINDOW)
    start = 0
    for slot in range(SLOTS):
        end = tl.max(tl.where(is_boundary & (i <= start + T), i, 0))
        pointer = TILES + 2 * ((run * SLOTS + slot) * window_count + window)
        tl.store(pointer, window * WINDOW + start)
        tl.store(pointer + 1, end - start)
        start = end


@triton.jit
def get_tile_index() -> tl.tensor:
    return tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def load_tile(TILES: tl.tensor, LOOKBACK: tl.tensor, ROPE: tl.tensor, N: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Return this program's token indices, their validity mask, the attention mask, and RoPE's cosines and sines."""
    pointer = TILES + 2 * get_tile_index()
    i = tl.arange(0, T)
    valid = i < tl.load(pointer + 1)
    t = tl.program_id(1) * N + tl.load(pointer) + i
    distance = i[:, None] - i[None, :]
    visible = (distance >= 0) & (distance <= tl.load(LOOKBACK + t, valid, 0)[:, None])
    return t, valid[:, None], visible, tl.load(locate_rows(ROPE, i, 8)), tl.load(locate_rows(ROPE, T + i, 8))


@triton.jit
def attention_forward(
    H: tl.tensor,
    W: tl.tensor,
    S: tl.tensor,
    TILES: tl.tensor,
    LOOKBACK: tl.tensor,
    ROPE: tl.tensor,
    HEADS: tl.tensor,
    Y: tl.tensor,
    OUT: tl.tensor,
    N: tl.tensor,
    w_stride: tl.tensor,
    s_stride: tl.tensor,
    A: tl.constexpr,
    D: tl.constexpr,
    DH: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Tensor cores need 16 columns, so heads of width 8 are paired, each with the other's columns zeroed."""
    if tl.load(TILES + 2 * get_tile_index() + 1) == 0:
        return
    t, valid, visible, cos, sin = load_tile(TILES, LOOKBACK, ROPE, N, T)
    W += tl.program_id(1) * w_stride
    s = tl.load(S + tl.program_id(1) * s_stride)
    h = tl.load(locate_rows(H, t, D), valid, 0)
    y = tl.zeros((T, D), tl.float32)
    column = tl.arange(0, 16)
    for c0 in range(0, D, 16):
        c = c0 + column
        q, _ = project_heads(h, tl.load(locate_rows(W, c, D)), cos, sin, T, DH)
        k, _ = project_heads(h, tl.load(locate_rows(W, D + c, D)), cos, sin, T, DH)
        v = tl.dot(h, tl.trans(tl.load(locate_rows(W, 2 * D + c, D)))).to(tl.float16)
        q, k = (q * (s * LOG2E)).to(tl.float16), k.to(tl.float16)
        o = tl.zeros((T, 16), tl.float32)
        for head in tl.static_range(16 // DH):
            in_head = (column // DH == head)[None, :]
            p = compute_weights(tl.where(in_head, q, 0).to(tl.float16), k, visible)
            o = tl.where(in_head, tl.dot(p.to(tl.float16), v), o)
        o = o.to(tl.float16)
        tl.store(HEADS + t[:, None] * D + c[None, :], o, valid)
        y = tl.dot(o, tl.load(locate_rows(W, 3 * D + c, D)), y)
    tl.store(locate_rows(Y, t, D), y, valid)
    tl.store(locate_rows(OUT, t, D), residual_forward(h.to(tl.float32), y, A), valid)


@triton.jit
def attention_backward(
    H: tl.tensor,
    W: tl.tensor,
    S: tl.tensor,
    TILES: tl.tensor,
    LOOKBACK: tl.tensor,
    ROPE: tl.tensor,
    Y: tl.tensor,
    DOUT: tl.tensor,
    DHIN: tl.tensor,
    DY: tl.tensor,
    DQKV: tl.tensor,
    DS: tl.tensor,
    N: tl.tensor,
    w_stride: tl.tensor,
    s_stride: tl.tensor,
    A: tl.constexpr,
    D: tl.constexpr,
    DH: tl.constexpr,
    T: tl.constexpr,
) -> None:
    if tl.load(TILES + 2 * get_tile_index() + 1) == 0:
        tl.store(DS + get_tile_index(), 0.0)
        return
    t, valid, visible, cos, sin = load_tile(TILES, LOOKBACK, ROPE, N, T)
    W += tl.program_id(1) * w_stride
    s = tl.load(S + tl.program_id(1) * s_stride)
    h = tl.load(locate_rows(H, t, D), valid, 0)
    y = tl.load(locate_rows(Y, t, D), valid, 1).to(tl.float32)
    dh, dy = residual_backward(h.to(tl.float32), y, tl.load(locate_rows(DOUT, t, D), valid, 0).to(tl.float32), A)
    dy = dy.to(tl.float16)
    tl.store(locate_rows(DY, t, D), dy, valid)
    column = tl.arange(0, 16)
    ds = tl.zeros((T, 16), tl.float32)
    for c0 in range(0, D, 16):
        c = c0 + column
        wq = tl.load(locate_rows(W, c, D))
        wk = tl.load(locate_rows(W, D + c, D))
        wv = tl.load(locate_rows(W, 2 * D + c, D))
        q, rq = project_heads(h, wq, cos, sin, T, DH)
        k, rk = project_heads(h, wk, cos, sin, T, DH)
        v = tl.dot(h, tl.trans(wv)).to(tl.float16)
        do = tl.dot(dy, tl.trans(tl.load(locate_rows(W, 3 * D + c, D)))).to(tl.float16)
        q16, k16 = (q * (s * LOG2E)).to(tl.float16), k.to(tl.float16)
        dq, dk, dv = tl.zeros((T, 16), tl.float32), tl.zeros((T, 16), tl.float32), tl.zeros((T, 16), tl.float32)
        for head in tl.static_range(16 // DH):
            in_head = (column // DH == head)[None, :]
            p = compute_weights(tl.where(in_head, q16, 0).to(tl.float16), k16, visible)
            dp = tl.dot(tl.where(in_head, do, 0).to(tl.float16), tl.trans(v))
            dscore = (p * (dp - tl.sum(p * dp, 1)[:, None])).to(tl.float16)
            dq = tl.where(in_head, tl.dot(dscore, k16), dq)
            dk = tl.where(in_head, tl.dot(tl.trans(dscore), q16), dk)
            dv = tl.where(in_head, tl.dot(tl.trans(p.to(tl.float16)), do), dv)
        ds += dq * q
        dq = apply_rope((dq - q * sum_by_head(dq * q, DH)) * (rq * s), cos, -sin, T).to(tl.float16)
        dk = apply_rope((dk - k * sum_by_head(dk * k, DH)) * (rk / LOG2E), cos, -sin, T).to(tl.float16)
        dv = dv.to(tl.float16)
        pointer = DQKV + t[:, None] * (3 * D) + c[None, :]
        tl.store(pointer, dq, valid)
        tl.store(pointer + D, dk, valid)
        tl.store(pointer + 2 * D, dv, valid)
        dh = tl.dot(dv, wv, tl.dot(dk, wk, tl.dot(dq, wq, dh)))
    tl.store(locate_rows(DHIN, t, D), dh, valid)
    tl.store(DS + get_tile_index(), tl.sum(ds))
