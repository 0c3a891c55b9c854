"""Numba kernels for one run's sublayers, forward and backward.

They process one window at a time, so that the values between two matrix products stay in cache. A window's states
are [D, T]: tokens lie along the SIMD lanes, so no sum crosses lanes. The forward kernels store what the backward
ones need in `saved` [window, rows, T], which may hold just one window when no gradient is required.

So that threads can split the windows, the weight gradient `dw` [group, rows, D] is a partial sum for every
`group_size` windows, and the gain gradient `dgains` is per window. A leading `d` names a gradient.
"""

from typing import Any

import numpy as np

from sca.tasks.colour.data.colours import Array
from sca.tasks.colour.model.backends.cpu_products import (
    compute_band_scores,
    compute_weight_gradient,
    gather_band,
    multiply_matrices,
    prepare_operand,
    scatter_band,
    transpose_matrix,
)
from sca.tasks.colour.model.backends.simd import (
    LANE_COUNT,
    allocate_scratch,
    broadcast,
    compile_kernel,
    dot_columns,
    dot_rows,
    exp2,
    load,
    maximum,
    minimum,
    sqrt,
    store,
    sum_lanes,
)

LOG2E = 1.4426950408889634
GELU_LINEAR, GELU_CUBIC = 1.5957691216, 0.0713548163  # of the sigmoid's argument
GELU_BLOCK_ROWS = 16  # rows of the MLP's activation that are computed together, and fit the L1 cache


@compile_kernel
def compute_inverse_norm(x: Array, t: int) -> Any:
    return 1.0 / sqrt(maximum(dot_columns(x, x, t), 1e-24))


@compile_kernel
def residual_forward(out: Array, h: Array, y: Array, norms: Array, rate: float) -> None:
    """Set out = unit(h + rate·(unit(y) − h)), and store both inverse norms in `norms`."""
    for t in range(0, h.shape[1], LANE_COUNT):
        ry = compute_inverse_norm(y, t)
        for d in range(h.shape[0]):
            store(out, d, t, (1 - rate) * load(h, d, t) + rate * ry * load(y, d, t))
        rz = compute_inverse_norm(out, t)
        for d in range(h.shape[0]):
            store(out, d, t, load(out, d, t) * rz)
        store(norms, 0, t, ry)
        store(norms, 1, t, rz)


@compile_kernel
def residual_backward(dh: Array, dy: Array, dout: Array, out: Array, y: Array, norms: Array, rate: float) -> None:
    for t in range(0, out.shape[1], LANE_COUNT):
        ry, rz, radial = load(norms, 0, t), load(norms, 1, t), dot_columns(dout, out, t)
        for d in range(out.shape[0]):
            store(dy, d, t, (load(dout, d, t) - load(out, d, t) * radial) * rz)
        radial = dot_columns(dy, y, t) * ry * ry
        for d in range(out.shape[0]):
            dz = load(dy, d, t)
            store(dh, d, t, (1 - rate) * dz)
            store(dy, d, t, rate * ry * (dz - load(y, d, t) * radial))


@compile_kernel
def compute_gelu_gates(gates: Array, pre: Array, gain: float) -> None:
    """Set `gates` to gelu(u) / u at u = gain · pre, in the tanh form, which is a sigmoid.

    Three short loops pipeline better than one long dependency chain.
    """
    linear, cubic = -GELU_LINEAR * LOG2E * gain, -GELU_CUBIC * LOG2E * gain**3
    for i in range(0, pre.size, LANE_COUNT):
        x = load(pre, 0, i)
        store(gates, 0, i, minimum(maximum(x * (linear + cubic * (x * x)), -50), 50))
    for i in range(0, pre.size, LANE_COUNT):
        store(gates, 0, i, exp2(load(gates, 0, i)))
    for i in range(0, pre.size, LANE_COUNT):
        store(gates, 0, i, 1.0 / (1.0 + load(gates, 0, i)))


@compile_kernel
def gelu_forward(hidden: Array, pre: Array, gain: float) -> None:
    compute_gelu_gates(hidden, pre, gain)
    for i in range(0, pre.size, LANE_COUNT):
        store(hidden, 0, i, load(hidden, 0, i) * (load(pre, 0, i) * gain))


@compile_kernel
def gelu_backward(dpre: Array, hidden: Array, pre: Array, gain: float) -> Any:
    """Convert `dpre` in place from the gradient of `hidden` to that of `pre`. Set `hidden`; return `dgain`."""
    compute_gelu_gates(hidden, pre, gain)
    dgain = broadcast(0)
    for i in range(0, pre.size, LANE_COUNT):
        x, gate = load(pre, 0, i), load(hidden, 0, i)
        u = x * gain
        du = load(dpre, 0, i) * (gate + (u * gate) * ((1.0 - gate) * (GELU_LINEAR + 3 * GELU_CUBIC * (u * u))))
        dgain += du * x
        store(hidden, 0, i, u * gate)
        store(dpre, 0, i, du * gain)
    return dgain


@compile_kernel
def split_mlp_buffer(saved: Array, width: int) -> tuple[Array, Array, Array]:
    return saved[:2], saved[2 : 2 + width], saved[2 + width :]  # norms, y, W_in·h


@compile_kernel
def mlp_forward(
    out: Array, h: Array, _lookback: Array, saved: Array, w: Array, gain: float, rate: float, is_quantised: bool
) -> None:
    B, D, T = h.shape
    F = len(w) // 2  # the MLP width
    hidden = allocate_scratch(F, T)
    w_in = prepare_operand(w[:F], is_quantised)
    w_out = prepare_operand(w[F:].T, is_quantised)
    for b in range(B):
        next_b = min(b + 1, B - 1)
        norms, y, pre = split_mlp_buffer(saved[b % len(saved)], D)
        multiply_matrices(pre, w_in, h[b], False, saved[next_b % len(saved)])
        for row in range(0, F, GELU_BLOCK_ROWS):
            gelu_forward(hidden[row : row + GELU_BLOCK_ROWS], pre[row : row + GELU_BLOCK_ROWS], gain)
        multiply_matrices(y, w_out, hidden, False, out[b])
        residual_forward(out[b], h[b], y, norms, rate)


@compile_kernel
def mlp_backward(
    dh: Array, dgains: Array, dw: Array, group_size: int, dout: Array,
    out: Array, h: Array, _lookback: Array, saved: Array, w: Array, gain: float, rate: float, is_quantised: bool,
) -> None:  # fmt: skip
    B, D, T = h.shape
    F = len(w) // 2
    hidden, dpre = allocate_scratch(F, T), allocate_scratch(F, T)
    dy = allocate_scratch(D, T)
    w_in = prepare_operand(w[:F].T, is_quantised)
    w_out = prepare_operand(w[F:], is_quantised)
    for b in range(B):
        next_b = min(b + 1, B - 1)
        dw_group, accumulate = dw[b // group_size], b % group_size > 0
        dgain = broadcast(0)
        norms, y, pre = split_mlp_buffer(saved[b], D)
        residual_backward(dh[b], dy, dout[b], out[b], y, norms, rate)
        multiply_matrices(dpre, w_out, dy, False, dh[b])
        for row in range(0, F, GELU_BLOCK_ROWS):
            rows = slice(row, row + GELU_BLOCK_ROWS)
            dgain += gelu_backward(dpre[rows], hidden[rows], pre[rows], gain)
        multiply_matrices(dh[b], w_in, dpre, True, dout[next_b])
        compute_weight_gradient(dw_group[F:], hidden, dy, is_quantised, accumulate, h[b])
        compute_weight_gradient(dw_group[:F], dpre, h[b], is_quantised, accumulate, saved[next_b])
        dgains[b] = sum_lanes(dgain)


@compile_kernel
def split_attention_buffer(saved: Array, width: int, head_count: int) -> tuple[Array, ...]:
    """Return views of `saved`: norms, y, qkv, head outputs, inverse norms of q and k, and weights by distance."""
    qkv, outputs, scales = 2 + width, 2 + 4 * width, 2 + 5 * width  # first rows
    weights = scales + 2 * head_count
    return saved[:2], saved[2:qkv], saved[qkv:outputs], saved[outputs:scales], saved[scales:weights], saved[weights:]


@compile_kernel
def apply_rope(x: Array, t: int, cos: Array, sin: Array, sign: float, scale: Any) -> None:
    for pair in range(len(cos)):
        even, odd = load(x, 2 * pair, t), load(x, 2 * pair + 1, t)
        c, s = load(cos, pair, t) * scale, load(sin, pair, t) * scale * sign
        store(x, 2 * pair, t, even * c - odd * s)
        store(x, 2 * pair + 1, t, even * s + odd * c)


@compile_kernel
def compute_bandwidths(lookback: Array) -> tuple[Array, Array]:
    """Return, for each vector of a window's tokens, the count of distances to their keys and to their queries."""
    key_bands = np.zeros(len(lookback) // LANE_COUNT, np.intp)
    query_bands = np.zeros_like(key_bands)
    remaining = 0  # tokens from t to the end of its line
    for t in range(len(lookback) - 1, -1, -1):
        remaining += 1
        vector = t // LANE_COUNT
        key_bands[vector] = max(key_bands[vector], int(lookback[t]) // 4 * 4 + 4)  # a tile has four rows
        query_bands[vector] = max(query_bands[vector], remaining)
        if lookback[t] == 0:
            remaining = 0
    return key_bands, query_bands


@compile_kernel
def apply_softmax(p: Array, lookback: Array, b: int, gain: float, key_bands: Array) -> None:
    """Convert the scores `p` [distance, T] of window `b` to weights in place, exactly 0 before a line's start."""
    for t in range(0, p.shape[1], LANE_COUNT):
        max_score, norm = broadcast(-1e30), broadcast(0)
        max_distance = load(lookback, b, t)
        distance_count = key_bands[t // LANE_COUNT]
        for distance in range(distance_count):
            score = load(p, distance, t) * (gain * LOG2E) + minimum(max_distance - distance, 0) * 1e30
            store(p, distance, t, score)
            max_score = maximum(max_score, score)
        for distance in range(distance_count):
            is_visible = minimum(maximum(max_distance - (distance - 1), 0), 1)
            weight = exp2(maximum(load(p, distance, t) - max_score, -50)) * is_visible
            store(p, distance, t, weight)
            norm += weight
        norm = 1.0 / norm
        for distance in range(distance_count):
            store(p, distance, t, load(p, distance, t) * norm)
        for distance in range(distance_count, len(p)):
            store(p, distance, t, broadcast(0))


@compile_kernel
def attention_forward(
    out: Array, h: Array, lookback: Array, saved: Array, w: Array,
    gain: float, rate: float, is_quantised: bool, rope: Array, bandwidth: int,
) -> None:  # fmt: skip
    B, D, T = h.shape
    DH = 2 * rope.shape[1]  # the head width
    cos, sin = rope[0], rope[1]
    w_qkv = prepare_operand(w[: 3 * D], is_quantised)
    w_out = prepare_operand(w[3 * D :].T, is_quantised)
    for b in range(B):
        next_b = min(b + 1, B - 1)
        norms, y, qkv, head_outputs, scales, weights = split_attention_buffer(saved[b % len(saved)], D, D // DH)
        key_bands, _ = compute_bandwidths(lookback[b])
        multiply_matrices(qkv, w_qkv, h[b], False, saved[next_b % len(saved)])
        for head in range(2 * D // DH):  # those of q, then of k
            x = qkv[head * DH : (head + 1) * DH]
            for t in range(0, T, LANE_COUNT):
                scale = compute_inverse_norm(x, t)
                apply_rope(x, t, cos, sin, 1.0, scale)
                store(scales, head, t, scale)
        for head in range(D // DH):
            c, p = head * DH, weights[head * (bandwidth + 1) : (head + 1) * (bandwidth + 1)]
            p[bandwidth] = 0  # the backward pass reads a little past the last row
            compute_band_scores(p, qkv[c : c + DH], qkv[D + c :], key_bands)
            apply_softmax(p[:bandwidth], lookback, b, gain, key_bands)
            gather_band(head_outputs[c : c + DH], p, qkv[2 * D + c :], key_bands)
        multiply_matrices(y, w_out, head_outputs, False, out[b])
        residual_forward(out[b], h[b], y, norms, rate)


@compile_kernel
def attention_backward(
    dh: Array, dgains: Array, dw: Array, group_size: int, dout: Array,
    out: Array, h: Array, lookback: Array, saved: Array, w: Array,
    gain: float, rate: float, is_quantised: bool, rope: Array, bandwidth: int,
) -> None:  # fmt: skip
    B, D, T = h.shape
    DH = 2 * rope.shape[1]
    cos, sin = rope[0], rope[1]
    dy, dqkv = allocate_scratch(D, T), allocate_scratch(3 * D, T)
    dhead_outputs, dscore = allocate_scratch(D + 1, T), allocate_scratch(bandwidth + 1, T)
    dhead_outputs[:], dscore[:] = 0, 0  # `scatter_band` reads a little past the last row
    dhead_outputs, dscore = dhead_outputs[:D], dscore[:bandwidth]
    w_qkv = prepare_operand(w[: 3 * D].T, is_quantised)
    w_out = prepare_operand(w[3 * D :], is_quantised)
    for b in range(B):
        next_b = min(b + 1, B - 1)
        dw_group, accumulate = dw[b // group_size], b % group_size > 0
        dgain = broadcast(0)
        norms, y, qkv, head_outputs, scales, weights = split_attention_buffer(saved[b], D, D // DH)
        residual_backward(dh[b], dy, dout[b], out[b], y, norms, rate)
        key_bands, query_bands = compute_bandwidths(lookback[b])
        multiply_matrices(dhead_outputs, w_out, dy, False, dh[b])
        for head in range(D // DH):
            q, k, v = head * DH, D + head * DH, 2 * D + head * DH  # first rows in `qkv`
            p = weights[head * (bandwidth + 1) :][:bandwidth]
            compute_band_scores(dscore, dhead_outputs[q : q + DH], qkv[v:], key_bands)
            for t in range(0, T, LANE_COUNT):
                distance_count = key_bands[t // LANE_COUNT]
                mean = dot_columns(p[:distance_count], dscore, t)
                for distance in range(distance_count):
                    store(dscore, distance, t, load(p, distance, t) * (load(dscore, distance, t) - mean))
                for distance in range(distance_count, bandwidth):
                    store(dscore, distance, t, broadcast(0))
            gather_band(dqkv[q : q + DH], dscore, qkv[k:], key_bands)
            scatter_band(dqkv[k : k + DH], dscore, qkv[q:], query_bands)
            scatter_band(dqkv[v : v + DH], p, dhead_outputs[q:], query_bands)
        for head in range(2 * D // DH):
            x, dx = qkv[head * DH : (head + 1) * DH], dqkv[head * DH : (head + 1) * DH]
            for t in range(0, T, LANE_COUNT):
                radial = dot_columns(x, dx, t)
                dgain += 0.5 * radial  # q and k each contribute the full gradient
                for c in range(DH):
                    store(dx, c, t, load(dx, c, t) - load(x, c, t) * radial)
                apply_rope(dx, t, cos, sin, -1.0, load(scales, head, t) * gain)
        multiply_matrices(dh[b], w_qkv, dqkv, True, dout[next_b])
        compute_weight_gradient(dw_group[3 * D :], head_outputs, dy, is_quantised, accumulate, h[b])
        compute_weight_gradient(dw_group[: 3 * D], dqkv, h[b], is_quantised, accumulate, saved[next_b])
        dgains[b] = sum_lanes(dgain)


@compile_kernel
def remove_axis_forward(out: Array, h: Array, axis: int) -> None:
    for b in range(len(h)):
        state, edited = h[b], out[b]
        for t in range(0, h.shape[2], LANE_COUNT):
            for d in range(h.shape[1]):
                store(edited, d, t, load(state, d, t))
            store(edited, axis, t, broadcast(0))
            scale = compute_inverse_norm(edited, t)
            for d in range(h.shape[1]):
                store(edited, d, t, load(edited, d, t) * scale)


@compile_kernel
def remove_axis_backward(gradient: Array, out: Array, h: Array, axis: int) -> None:
    """Convert `gradient` in place from that of `out` to that of `h`."""
    for b in range(len(h)):
        dstate = gradient[b]
        for t in range(0, h.shape[2], LANE_COUNT):
            scale = 1.0 / maximum(dot_columns(out[b], h[b], t), 1e-12)  # out·h is the forward pass's divisor
            radial = dot_columns(dstate, out[b], t)
            for d in range(h.shape[1]):
                store(dstate, d, t, (load(dstate, d, t) - radial * load(out[b], d, t)) * scale)
            store(dstate, axis, t, broadcast(0))


@compile_kernel
def embed_forward(out: Array, w: Array, tokens: Array) -> None:
    B, D, T = out.shape
    transposed, scales = allocate_scratch(T, D), np.empty(len(w), np.float32)
    for token in range(len(w)):
        scales[token] = 1 / np.sqrt(max(dot_rows(w, w, token), 1e-24))
    for b in range(B):
        for t in range(T):
            for d in range(0, D, LANE_COUNT):
                store(transposed, t, d, load(w, tokens[b, t], d) * scales[tokens[b, t]])
        transpose_matrix(out[b], transposed)


@compile_kernel
def embed_backward(dw: Array, dout: Array, w: Array, tokens: Array) -> None:
    """Accumulate the gradient of `w` into `dw`, which must start at zero."""
    B, D, T = dout.shape
    transposed = allocate_scratch(T, D)
    for b in range(B):
        transpose_matrix(transposed, dout[b])
        for t in range(T):
            for d in range(0, D, LANE_COUNT):
                store(dw, tokens[b, t], d, load(dw, tokens[b, t], d) + load(transposed, t, d))
    for token in range(len(w)):  # backpropagate through the normalisation
        scale = 1 / np.sqrt(max(dot_rows(w, w, token), 1e-24))
        radial = dot_rows(dw, w, token) * scale**2
        for d in range(0, D, LANE_COUNT):
            store(dw, token, d, (load(dw, token, d) - load(w, token, d) * radial) * scale)


@compile_kernel
def compute_cross_entropy(
    losses: Array, dh: Array, dw: Array, group_size: int,
    h: Array, index: Array, w: Array, table: Array, token_weight: float, is_quantised: bool,
) -> None:  # fmt: skip
    """Compute each window's loss and its gradients in one pass. Each token's loss is scaled by `token_weight`."""
    B, D, T = h.shape
    V = len(w)
    logits, target = allocate_scratch(V, T), allocate_scratch(V, T)
    sums = allocate_scratch(3, T)
    readout = prepare_operand(w, is_quantised)
    transposed_readout = prepare_operand(w.T, is_quantised)
    for b in range(B):
        next_b = min(b + 1, B - 1)
        dw_group, accumulate = dw[b // group_size], b % group_size > 0
        target[:] = 0
        for t in range(T):
            if index[b, t] < V:
                target[index[b, t], t] = 1
            else:
                for v in range(V):
                    target[v, t] = table[index[b, t] - V, v]
        multiply_matrices(logits, readout, h[b], False, dh[b])
        for t in range(0, T, LANE_COUNT):
            max_score = load(logits, 0, t)
            for v in range(V):
                max_score = maximum(max_score, load(logits, v, t))
            norm = mass = target_logit = broadcast(0)
            for v in range(V):
                logit = load(logits, v, t) - max_score
                weight = exp2(maximum(logit * LOG2E, -50))
                store(logits, v, t, weight)
                norm += weight
                mass += load(target, v, t)
                target_logit += load(target, v, t) * logit
            store(sums, 0, t, norm)
            store(sums, 1, t, mass)
            store(sums, 2, t, target_logit)
            scale = mass / norm
            for v in range(V):  # overwrite `logits` with their gradient
                store(logits, v, t, (load(logits, v, t) * scale - load(target, v, t)) * token_weight)
        loss = 0.0
        for t in range(T):
            loss += sums[1, t] * np.log(sums[0, t]) - sums[2, t]
        losses[b] = loss * token_weight
        multiply_matrices(dh[b], transposed_readout, logits, False, h[next_b])
        compute_weight_gradient(dw_group, logits, h[b], is_quantised, accumulate, h[next_b])
