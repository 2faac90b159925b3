#!POPCORN leaderboard trimul
#!POPCORN gpu H100
"""AlphaFold's triangle multiplicative update, for GPU MODE's `trimul` problem. MIT licence.

Generated from src/trimul by tools/bundle.py: edit the package, not this file. It has the entry point and the
passes, then the kernels, and then the code that checks a call, chooses its kernels and launches them.

Between calls it remembers plans: sizes, compiled kernels, and descriptors of a bounded number of addresses.
It keeps no memory, weights or results. Triton's own runner says where every launch goes.
"""

import contextlib
import functools
import inspect
import itertools
import math
import numbers
import operator
import os
import re
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl
from torch.autograd import forward_ad
from torch.nn.functional import layer_norm, linear


def custom_kernel(data: "Data") -> torch.Tensor:
    """The outgoing triangle multiplicative update of `(x, mask, weights, config)`, as a new float32 tensor.

    x is [batch, N, N, dim]. The mask is None or broadcasts to [batch, N, N]. Raises TypeError or ValueError
    for anything else, before any kernel is launched.
    """
    try:
        x, mask, named, config = data
        weights = in_order(named)
        sizes = operator.index(config["dim"]), operator.index(config["hidden_dim"])
        plan = find_plan(sizes, (x, mask, *weights), plan_leaderboard, data)
    except MALFORMED:
        check_data(data)  # It says what is wrong, if the data is to blame.
        raise
    return plan(x, mask, weights + NO_BIASES)


def plan_leaderboard(data: "Data") -> "Plan":
    """Run once for each signature of the tensors: check, decide which kernels, and list their launches."""
    check_data(data)
    x, mask, named, _ = data
    weights = Weights(*in_order(named))
    if (decision := decide(x, mask, weights, Variant())).surprising:
        warn_once(decision.path, decision.reason, 4)  # at the call of custom_kernel
    return plan_forward(decision, x, mask, weights)


def passes(
    schedule: "Schedule", kernels: "Kernels", weights: "Weights", mask_strides: Sequence[int]
) -> "Iterator[Step]":
    """The launches of a call. Planes are [row, channel, column], so each channel is a matrix."""

    # Pack: weights, mask -> tables. Folds the norms in, and scales so that float16 cannot overflow.
    yield plan_pass(kernels.pack, schedule.problem, weights, mask_strides, schedule.swap)
    yield from schedule.after.get("tables", ())
    for block in schedule.blocks:
        # Project: x -> planes of left and right. LayerNorm, projections, gates and mask.
        for planes, part in block.projections.items():
            if part.tiles:
                yield plan_pass(kernels.project, part, planes)
            yield from schedule.after.get(planes, ())

        # Contract: left, right -> product. One matrix product for each channel.
        if block.gemm.channels:
            yield plan_pass(kernels.contract, block.gemm)
        yield from schedule.after.get(block.gemm.out.start.tensor, ())

        # Finish: product, and x or the stored gate -> y. LayerNorm, output gate and output projection.
        if part.tiles:
            yield plan_pass(kernels.finish, part, planes)


# ============================================ runtime/release.py ============================================
# Which Triton is installed, and whether it compiles or interprets.


HOPPER_RELEASES = ((3, 6), (3, 7), (3, 8), (3, 9))
"""The Triton releases on which the Hopper kernels are known to compile. Gluon is still changing."""


def triton_release(parts: int = 2) -> tuple[int, ...] | None:
    try:
        import triton
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise  # It is installed, and broken.
        return None
    return tuple(map(int, re.findall(r"\d+", triton.__version__)[:parts]))


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes")


def has_gluon() -> bool:
    """Whether the Hopper kernels can be imported."""
    return triton_release() in HOPPER_RELEASES and not interpreting()


# =========================================== problem/constants.py ===========================================
# The numbers that the kernels and the layouts share.


TILE = 64
"""Rows of the planes, and their channels, are padded to a multiple of this."""
MASK_SHARES = 512
"""The most programs that share the packing of one batch element's mask."""
HALF_RANGE = 2.0**15
"""Scaled values stay under this: half of float16's range, which leaves room for rounding."""


# ============================================ problem/weights.py ============================================
# A layer's parameters.


class Weights(NamedTuple):
    """Every parameter, as the caller stores it.

    Without `right` and `right_gate`, the four tensors for left hold right's rows too, in their second halves.
    """

    norm_weight: torch.Tensor
    norm_bias: torch.Tensor | None
    left: torch.Tensor
    left_gate: torch.Tensor
    right: torch.Tensor | None
    right_gate: torch.Tensor | None
    out_gate: torch.Tensor
    out_norm_weight: torch.Tensor
    out_norm_bias: torch.Tensor | None
    out: torch.Tensor
    left_bias: torch.Tensor | None = None
    left_gate_bias: torch.Tensor | None = None
    right_bias: torch.Tensor | None = None
    right_gate_bias: torch.Tensor | None = None
    out_gate_bias: torch.Tensor | None = None
    out_bias: torch.Tensor | None = None


# ============================================ kernels/common.py =============================================
# Small pieces that the kernels share.


# Compiled kernels can read only globals that are constexprs, and the interpreter mishandles those.
constant = (lambda value: value) if interpreting() else tl.constexpr
BLOCK = constant(TILE)
SHARES = constant(MASK_SHARES)
CEILING = constant(HALF_RANGE)  # It is also what the output gate holds when fully open.
INTERPRETED = constant(interpreting())


@triton.jit
def follow_last_kernel() -> None:
    """With `launch_pdl` a kernel starts while the last is ending. Wait for that one, and admit the next."""
    text: tl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0"
    tl.inline_asm_elementwise(text, "=r", [], dtype=tl.int32, is_pure=False, pack=1)


@triton.jit
def scale_above(magnitude: tl.tensor) -> tl.tensor:
    """The least power of two that is at least `magnitude`, kept within 2^-100 and 2^100."""
    bits = magnitude.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    bits = tl.minimum(tl.maximum(bits, (127 - 100) << 23), (127 + 100) << 23)
    return ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def reciprocal(scale: tl.tensor) -> tl.tensor:
    """The exact reciprocal of a power of two."""
    return (0x7F000000 - scale.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def rounded(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if INTERPRETED and dtype == tl.bfloat16:  # The interpreter would truncate.
        nudged = (values.to(tl.int32, bitcast=True) + 0x8000).to(tl.float32, bitcast=True)
        values = tl.where(values == values, nudged, values)
    return values.to(dtype)


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if INTERPRETED or a.dtype != b.dtype:  # The interpreter cannot multiply in bfloat16.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def gated(value: tl.tensor, logit: tl.tensor) -> tl.tensor:
    """value * sigmoid(v), where logit is -v / ln 2: gate weights are packed with that factor."""
    root = tl.rsqrt(1.0 + tl.exp2(logit))  # Squaring this is cheaper than dividing.
    return value * root * root


@triton.jit
def packed_row(channel: tl.tensor) -> tl.tensor:
    return channel + channel // BLOCK * BLOCK


@triton.jit
def padded(columns: tl.tensor) -> tl.tensor:
    return (columns + (BLOCK - 1)) // BLOCK * BLOCK


@triton.jit
def locate(tile: tl.tensor, rows: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr = BLOCK) -> tl.tuple:
    """A tile's line (batch element * rows + row), its first column, and its row and offset in the planes."""
    row_tiles = (columns + (WIDTH - 1)) // WIDTH
    line = tile // row_tiles
    column = (tile - line * row_tiles) * WIDTH
    element = line // rows
    return line, column, line - element * rows, element * padded(columns) + column


@triton.jit
def median(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))


@triton.jit
def standardise(total: tl.tensor, squares: tl.tensor, eps: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """The factor and shift, [rows, 1], that give rows with these sums zero mean and unit variance.

    The sums are taken about an *origin* in the midst of the row. That is exact for a constant row, and a
    large offset cancels before anything is squared. An outlier as the origin would cost the variance 7 bits.
    """
    mean = total * (1.0 / COUNT)
    rstd = tl.rsqrt(squares * (1.0 / COUNT) - mean * mean + eps)
    return rstd[:, None], (-mean * rstd)[:, None]


# ============================================= kernels/pack.py ==============================================
# Pass 0: scale and round the weights to float16, and copy the mask to the planes' layout.
#
# Every scale is a power of two, taken from a bound that holds for any x. docs/accuracy.md has the argument.


RUN = constant(1024)  # columns of the mask at a time
TO_LOGIT = constant(-1 / math.log(2))


@triton.jit
def load_rows(matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, shape: tl.tuple) -> tl.tensor:
    inside = (rows < shape[0])[:, None] & (columns < shape[1])[None, :]
    return tl.load(matrix + rows[:, None] * shape[1] + columns[None, :], inside, 0.0).to(tl.float32)


@triton.jit
def load_vector(vector: tl.tensor, indices: tl.tensor, length: tl.tensor) -> tl.tensor:
    if vector is None:
        return tl.zeros(indices.shape, tl.float32)
    else:
        return tl.load(vector + indices, indices < length, 0.0).to(tl.float32)


@triton.jit
def load_layer(
    matrix: tl.tensor, bias: tl.tensor, norm: tl.tuple, rows: tl.tensor, shape: tl.tuple
) -> tl.tuple:
    """Rows of a projection of the scaled norm: (weight, bias, centre, reach).

    A normalised row is no longer than sqrt(dim), so every output lies within `reach` of `centre`. The 1% and
    the last term cover rounding both factors to float16.
    """
    gamma, beta, norm_scale, columns = norm
    weight, offset = load_rows(matrix, rows, columns, shape), load_vector(bias, rows, shape[0])
    spread, shift = weight * gamma[None, :], weight * beta[None, :]
    scale = scale_above(tl.max(tl.abs(spread), 1))
    small = spread * reciprocal(scale)[:, None]  # The squares of the weights themselves could overflow.
    reach = tl.sqrt(1.01 * shape[1] * tl.sum(small * small, 1)) * scale + tl.sum(tl.abs(shift), 1) * 2.0**-9
    return weight * norm_scale[None, :], offset, offset + tl.sum(shift, 1), reach


@triton.jit
def store_rows(tables: tl.tuple, rows: tl.tensor, layer: tl.tuple, factor: tl.tensor) -> None:
    projection, bias, columns, width = tables
    pointers = projection + rows[:, None] * width + columns[None, :]
    tl.store(pointers, layer[0] * factor[:, None], (columns < width)[None, :])
    tl.store(bias + rows, layer[1] * factor)


@triton.jit
def store_gate(tables: tl.tuple, rows: tl.tensor, layer: tl.tuple) -> tl.tensor:
    """Pack a gate, and return the most that it can open.

    A gate with weights beyond float16's range is a step function, and stays one when scaled down to fit.
    """
    weight, _, centre, reach = layer
    factor = TO_LOGIT * tl.minimum(reciprocal(scale_above(tl.max(tl.abs(weight), 1))) * CEILING, 1.0)
    store_rows(tables, rows, layer, factor)
    return gated(1.0, (centre + reach) * factor)


@triton.jit
def store_operand(
    tables: tl.tuple, rows: tl.tensor, value: tl.tuple, gate: tl.tuple, limit: tl.tensor
) -> tl.tensor:
    """Pack left or right so that its planes stay within `limit`, and return the scale that they are in."""
    weight, _, centre, reach = value
    most, opening = tl.abs(centre) + reach, store_gate(tables, rows + BLOCK, gate)
    # The floor keeps the weights themselves in range when they make up for a gate that is nearly shut.
    floor = tl.maximum(most, tl.max(tl.abs(weight), 1)) * (1.0 / CEILING)
    scale = scale_above(tl.maximum(most * opening / limit, floor))
    store_rows(tables, rows, value, reciprocal(scale))
    return scale


@triton.jit
def pack_mask(
    mask: tl.tensor, strides: tl.tuple, packed: tl.tensor, program: tl.tensor, sizes: tl.tuple
) -> tl.tensor:
    """Copy every `shares`-th row of one batch element as float32, and return their finite amax."""
    n, height, shares = sizes
    element, row, amax = (program // shares).to(tl.int64), program % shares, tl.zeros([RUN], tl.float32)
    while row < height:
        start = 0
        while start < n:
            columns = start + tl.arange(0, RUN)
            values = (columns < n).to(tl.float32)
            if mask is not None:
                source = mask + element * strides[0] + row * strides[1] + columns * strides[2]
                values = tl.load(source, columns < n, 0).to(tl.float32)
            tl.store(packed + (element * height + row) * padded(n) + columns, values, columns < padded(n))
            amax = tl.maximum(amax, tl.where(tl.abs(values) < float("inf"), tl.abs(values), 0.0))
            start += RUN
        row += shares
    return tl.max(amax)


MASK_ARGUMENTS = "mask", "batch_stride", "row_stride", "column_stride", "n", "height", "shares"


@triton.jit(do_not_specialize=[*Weights._fields, *MASK_ARGUMENTS])
def pack_kernel(
    mask: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    left: tl.tensor,
    left_gate: tl.tensor,
    right: tl.tensor,
    right_gate: tl.tensor,
    out_gate: tl.tensor,
    out_norm_weight: tl.tensor,
    out_norm_bias: tl.tensor,
    out: tl.tensor,
    left_bias: tl.tensor,
    left_gate_bias: tl.tensor,
    right_bias: tl.tensor,
    right_gate_bias: tl.tensor,
    out_gate_bias: tl.tensor,
    out_bias: tl.tensor,
    input_affine: tl.tensor,
    projection: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    output_affine: tl.tensor,
    product_affine: tl.tensor,
    packed_mask: tl.tensor,
    mask_amax: tl.tensor,
    batch_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    n: tl.int32,
    height: tl.int32,
    shares: tl.int32,
    limit: tl.float32,
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    GATE_LAST: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Each program packs ROWS rows of one part of the weights, or a share of the mask."""
    PADDED_DIM: tl.constexpr = (DIM + BLOCK - 1) // BLOCK * BLOCK
    PADDED_HIDDEN: tl.constexpr = (HIDDEN + BLOCK - 1) // BLOCK * BLOCK
    GATES: tl.constexpr = DIM if GATE_LAST else HIDDEN
    INPUT_ROWS: tl.constexpr = PADDED_HIDDEN + (GATES + 2 * BLOCK - 1) // (2 * BLOCK) * (2 * BLOCK)
    if DEPENDENT:
        follow_last_kernel()
    first, columns = tl.program_id(0) * ROWS, tl.arange(0, SPAN)
    if first < INPUT_ROWS:
        gamma, beta = load_vector(norm_weight, columns, DIM), load_vector(norm_bias, columns, DIM)
        norm_scale = scale_above(tl.abs(gamma) + tl.abs(beta) * (1.0 / 32))  # The norm then stays under 64.
        norm, tables = (gamma, beta, norm_scale, columns), (projection, bias, columns, PADDED_DIM)
        if first < PADDED_HIDDEN:
            channels = first + tl.arange(0, ROWS)
            a = load_layer(left, left_bias, norm, channels, (HIDDEN, DIM))
            a_gate = load_layer(left_gate, left_gate_bias, norm, channels, (HIDDEN, DIM))
            b = load_layer(right, right_bias, norm, channels, (HIDDEN, DIM))
            b_gate = load_layer(right_gate, right_gate_bias, norm, channels, (HIDDEN, DIM))
            a_scale = store_operand(tables, packed_row(channels), a, a_gate, limit)
            b_scale = store_operand(tables, packed_row(channels + PADDED_HIDDEN), b, b_gate, limit)
            tl.store(product_affine + channels, a_scale * b_scale)
            tl.store(product_affine + 3 * PADDED_HIDDEN + channels, a_scale)
            tl.store(product_affine + 4 * PADDED_HIDDEN + channels, b_scale)
        else:
            gates = first - PADDED_HIDDEN + tl.arange(0, ROWS)
            gate = load_layer(out_gate, out_gate_bias, norm, gates, (GATES, DIM))
            store_gate(tables, gates + 4 * PADDED_HIDDEN, gate)
            if first == PADDED_HIDDEN:
                tl.store(input_affine + columns, gamma * reciprocal(norm_scale), columns < PADDED_DIM)
                tl.store(
                    input_affine + PADDED_DIM + columns, beta * reciprocal(norm_scale), columns < PADDED_DIM
                )
    elif first < INPUT_ROWS + PADDED_DIM:
        outputs, inside = first - INPUT_ROWS + tl.arange(0, ROWS), columns < PADDED_HIDDEN
        gamma, beta = (
            load_vector(out_norm_weight, columns, HIDDEN),
            load_vector(out_norm_bias, columns, HIDDEN),
        )
        norm_scale = scale_above((HIDDEN**0.5 * tl.abs(gamma) + tl.abs(beta)) * (1.0 / CEILING))
        weight = load_rows(out, outputs, columns, (DIM, HIDDEN)) * norm_scale[None, :]
        offset = load_vector(out_bias, outputs, DIM)
        # Whatever the output gate multiplies takes back its factor of CEILING.
        if first == INPUT_ROWS:
            factor = reciprocal(norm_scale) * (1.0 if GATE_LAST else 1.0 / CEILING)
            tl.store(product_affine + PADDED_HIDDEN + columns, gamma * factor, inside)
            tl.store(product_affine + 2 * PADDED_HIDDEN + columns, beta * factor, inside)
        scale = scale_above(tl.max(tl.abs(weight), 1) * (1.0 / CEILING))
        pointers = output + outputs[:, None] * PADDED_HIDDEN + columns[None, :]
        tl.store(pointers, weight * reciprocal(scale)[:, None], inside[None, :])
        tl.store(output_affine + outputs, scale * (1.0 / CEILING if GATE_LAST else 1.0))
        tl.store(output_affine + PADDED_DIM + outputs, offset * (1.0 / CEILING))
    else:
        share, strides = (first - INPUT_ROWS - PADDED_DIM) // ROWS, (batch_stride, row_stride, column_stride)
        tl.store(mask_amax + share, pack_mask(mask, strides, packed_mask, share, (n, height, shares)))


# ========================================= kernels/hopper/gluon.py ==========================================
# Gluon's names, which drift between Triton releases.

if has_gluon():
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia import hopper
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    async_load = (
        getattr(hopper.async_copy, "async_load", None) or hopper.async_copy.async_copy_global_to_shared
    )
    sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
    tma_load = getattr(hopper.tma, "async_load", None) or hopper.tma.async_copy_global_to_shared
    tma_store = getattr(hopper.tma, "async_store", None) or hopper.tma.async_copy_shared_to_global


# ========================================= kernels/hopper/memory.py =========================================
# How the Hopper kernels move blocks through shared memory: barriers and rings.

if has_gluon():

    @gluon.jit
    def locate_tile(tile: gl.tensor, sizes: gl.tuple, WIDTH: gl.constexpr = 64) -> gl.tuple:
        """`locate` for descriptors, which see planes that keep each channel whole as one long row."""
        _, rows, columns, _, row_step = sizes
        line, column, row, offset = locate(tile, rows, columns, WIDTH)
        return line, column, row * (row_step == 0), offset + row * row_step

    @gluon.jit
    def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
        barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], hopper.mbarrier.MBarrierLayout())
        for index in range(COUNT):
            hopper.mbarrier.init(barriers.index(index), count=ARRIVALS)
        return barriers

    @gluon.jit
    def begin() -> None:
        """Once the barriers are made, and before anything that an earlier kernel wrote is touched."""
        hopper.fence_async_shared()  # The copy engine must see them initialised.
        follow_last_kernel()

    @gluon.jit
    def signal(barrier: gl.shared_memory_descriptor) -> None:
        sync_warps()  # One thread arrives for all of the role's warps.
        hopper.mbarrier.arrive(barrier)

    @gluon.jit
    def allocate_blocks(
        like: hopper.tma.tensor_descriptor, COUNT: gl.constexpr
    ) -> gl.shared_memory_descriptor:
        return gl.allocate_shared_memory(like.dtype, [COUNT] + like.block_type.shape, like.layout)

    @gluon.jit
    def allocate_numbers(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
        return gl.allocate_shared_memory(gl.int32, [COUNT, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))

    @gluon.jit
    def write_number(place: gl.shared_memory_descriptor, number: gl.tensor) -> None:
        place.store(gl.full([1], number, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))

    @gluon.jit
    def read_number(place: gl.shared_memory_descriptor) -> gl.tensor:
        return gl.max(place.load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)

    @gluon.jit
    def make_ring(stages: gl.shared_memory_descriptor, READERS: gl.constexpr) -> gl.tuple:
        """(stages, ready, empty). Every reader must wait for every use of the ring, in order."""
        return stages, make_barriers(stages.shape[0], 1), make_barriers(stages.shape[0], READERS)

    @gluon.jit
    def await_stage(ring: gl.tuple, use: gl.tensor, FULL: gl.constexpr) -> gl.tuple:
        """The stage of a ring's `use`-th block once it is FULL, or else free; and its other barrier."""
        stages, ready, empty = ring
        use &= 0x7FFFFFFF  # Dividing is quicker when the compiler can see that it is not negative.
        stage, phase = use % stages.shape[0], use // stages.shape[0] & 1
        hopper.mbarrier.wait((ready if FULL else empty).index(stage), phase if FULL else phase ^ 1)
        return stages.index(stage), (empty if FULL else ready).index(stage)

    @gluon.jit
    def release(ring: gl.tuple, use: gl.tensor, COUNT: gl.constexpr = 1) -> None:
        stages, _, empty = ring
        sync_warps()  # One thread arrives for all of the role's warps.
        for later in gl.static_range(COUNT):
            hopper.mbarrier.arrive(empty.index(((use + later) & 0x7FFFFFFF) % stages.shape[0]))

    @gluon.jit
    def fill(ring: gl.tuple, use: gl.tensor, source: hopper.tma.tensor_descriptor, corner: gl.tuple) -> None:
        stage, ready = await_stage(ring, use, False)
        hopper.mbarrier.expect(ready, source.block_type.nbytes)
        tma_load(source, corner, ready, stage)

    @gluon.jit
    def request_vectors(
        source: gl.tensor, COUNT: gl.constexpr, LENGTH: gl.constexpr
    ) -> gl.shared_memory_descriptor:
        """Start copying a float32 [COUNT, LENGTH] table to shared memory."""
        table = gl.allocate_shared_memory(gl.float32, [COUNT, LENGTH], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        source += gl.arange(0, LENGTH, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        for row in range(COUNT):
            async_load(table.index(row), source + row * LENGTH)
        hopper.async_copy.commit_group()
        return table

    @gluon.jit
    def store_block(
        out: gl.tuple, stored: gl.tensor, values: gl.tensor, corner: gl.tuple, TRANSPOSE: gl.constexpr
    ) -> gl.tensor:
        """Send a block of values out through the next staging block. `stored` counts them, and is returned."""
        target, staging = out
        values, block = values.to(staging.dtype), staging.index(stored % staging.shape[0])
        hopper.tma.store_wait(staging.shape[0] - 1)
        sync_warps()  # Only the thread that issued the block's last store knows that it has been read.
        (block.reshape([64, 64]).permute((1, 0)) if TRANSPOSE else block.reshape(values.shape)).store(values)
        hopper.fence_async_shared()  # The copy engine must see every warp's writes.
        sync_warps()
        tma_store(target, corner, block)
        return stored + 1


# ======================================= kernels/hopper/arithmetic.py =======================================
# The products, the LayerNorm and the sigmoid of the Hopper kernels.

if has_gluon():

    @gluon.constexpr_function
    def mma_layout(columns: int, warps: int = 4) -> gl.NVMMADistributedLayout:
        """An accumulator, of 16 rows to a warp."""
        return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 16])

    @gluon.jit
    def halves(values: gl.tensor) -> gl.tuple:
        first, second = gl.split(
            values.reshape([values.shape[0], 2, values.shape[1] // 2]).permute((0, 2, 1))
        )
        layout: gl.constexpr = mma_layout(first.shape[1], gl.num_warps())
        return gl.convert_layout(first, layout, True), gl.convert_layout(second, layout, True)

    @gluon.jit
    def multiply(
        operands: gl.tuple,
        weights: gl.tuple,
        first: gl.tensor,
        CYCLING: gl.constexpr,
        MEANWHILE: gl.constexpr = None,
        state: gl.tuple = None,
    ) -> gl.tuple:
        """Operands of [positions, 64] by as many blocks of weights, [rows, 64], from the ring's `first` on.

        Weights that are not CYCLING stay where they are, and are waited for only while the warps are `fresh`. As
        each block is multiplied, a function may do other work MEANWHILE. Its `state` follows the product.
        """
        ring, fresh = weights
        stages, ready, _ = ring
        ROWS: gl.constexpr = stages.shape[1]
        total = gl.zeros([16 * gl.num_warps(), ROWS], gl.float32, mma_layout(ROWS, gl.num_warps()))
        if not CYCLING:
            for block in range(len(operands) if fresh else 0):
                hopper.mbarrier.wait(ready.index(first + block), 0)
        for chunk in gl.static_range(len(operands)):
            weight = await_stage(ring, first + chunk, True)[0] if CYCLING else stages.index(first + chunk)
            total = hopper.warpgroup_mma(
                operands[chunk], weight.permute((1, 0)), total, use_acc=chunk > 0, is_async=True
            )
            if CYCLING and chunk > 0:
                total = hopper.warpgroup_mma_wait(1, (total,))
                release(ring, first + chunk - 1)
            if MEANWHILE is not None:
                state = MEANWHILE(state, chunk, len(operands))
        total = hopper.warpgroup_mma_wait(0, (total,))
        if CYCLING:
            release(ring, first + len(operands) - 1)
        return (total,) if MEANWHILE is None else (total, state)

    @gluon.jit
    def fast_sigmoid(logit: gl.tensor, SCALE: gl.constexpr) -> gl.tensor:
        """SCALE * sigmoid(v), where logit is -v / ln 2. Unlike tanh.approx, it suits a gate nearly shut."""
        odds = gl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [logit], gl.float32, True, 1)
        total = odds * (1.0 / SCALE) + 1.0 / SCALE
        return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [total], gl.float32, True, 1)

    @gluon.jit
    def widen(values: gl.tensor) -> gl.tensor:
        if values.dtype == gl.bfloat16:  # The compiler takes three instructions for each pair.
            text: gl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;"
            return gl.inline_asm_elementwise(text, "=r,=r,r", [values], gl.float32, True, 2)
        else:
            return values.to(gl.float32)

    @gluon.jit
    def add_moments(sums: gl.tuple, centred: gl.tensor) -> gl.tuple:
        """Sums and sums of squares, [rows, 64], with one more chunk of rows that have had an origin taken off."""
        return (
            (sums[0] + centred, sums[1] + centred * centred)
            if len(sums) > 0
            else (centred, centred * centred)
        )

    @gluon.jit
    def finish_moments(sums: gl.tuple, eps: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
        return standardise(gl.sum(sums[0], 1), gl.sum(sums[1], 1), eps, WIDTH)

    @gluon.jit
    def normalise_chunk(
        centred: gl.tensor, moments: gl.tuple, gamma: gl.tensor, beta: gl.tensor
    ) -> gl.tensor:
        return (centred * moments[0] + moments[1]) * gamma + beta


# ======================================== kernels/hopper/project.py =========================================
# Pass 1 on Hopper: a persistent kernel whose warps have four roles.
#
#     x -> [pieces] -> normalise (4 warps) -> [normed] --ready, for each--> multiply -> [staging] -> planes
#     mask -> scale (1 warp) ---------> [keep, corner] <------empty------- (2 or 3 warpgroups)
#     weights -> load (1 warp) ---------> [weight ring] <--ready, empty--> all of them
#
# The multiplying warpgroups take tiles of 64 positions in turn. Each holds its tile in registers and multiplies
# it by 128 packed rows a *step*. While one gates and stores a step, another has the tensor cores.

if has_gluon():

    @gluon.jit
    def count_iterations(sizes: gl.tuple) -> gl.tensor:
        _, _, _, tiles, _ = sizes
        return gl.cdiv(tiles - gl.program_id(0), gl.num_programs(0))

    @gluon.jit
    def first_step(iteration: gl.tensor, WARPGROUPS: gl.constexpr, STEPS: gl.constexpr) -> gl.tensor:
        """The weights pass by in a cycle, which a tile may join anywhere: the warpgroups join evenly apart."""
        return iteration // WARPGROUPS * STEPS + iteration % WARPGROUPS * (STEPS // WARPGROUPS)

    @gluon.constexpr_function
    def piece_layout(bits: int, threads: int) -> gl.BlockedLayout:
        """So many threads to a row of 64, and up to 16 bytes to a thread."""
        return gl.BlockedLayout(
            [1, min(128 // bits, 64 // threads)], [32 // threads, threads], [4, 1], [1, 0]
        )

    @gluon.jit
    def request_piece(source: gl.tuple, piece: gl.tensor, CHUNKS: gl.constexpr) -> None:
        """Start copying the program's `piece`-th run of positions. Past the end of a row or of x, it is zeros."""
        x, pieces, sizes = source
        n, _, columns, tiles, _ = sizes
        ROWS: gl.constexpr = pieces.shape[1]
        layout: gl.constexpr = piece_layout(pieces.dtype.primitive_bitwidth, 8)
        tile = piece // (64 // ROWS) * gl.num_programs(0) + gl.program_id(0)
        line, column, _, _ = locate_tile(tile, sizes)
        run = column + piece % (64 // ROWS) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
        x += (line.to(gl.int64) * n + run) * (64 * CHUNKS) + gl.arange(0, 64, gl.SliceLayout(0, layout))[
            None, :
        ]
        for chunk in gl.static_range(CHUNKS):
            stage = pieces.index(piece % (pieces.shape[0] // CHUNKS) * CHUNKS + chunk)  # [ROWS, 64]
            async_load(stage, x + chunk * 64, (run < columns) & (tile < tiles))
        hopper.async_copy.commit_group()

    @gluon.jit
    def normalise_role(
        source: gl.tuple, handover: gl.tuple, affine: gl.tensor, eps: gl.tensor, THREADS: gl.constexpr
    ) -> None:
        """It copies x ahead of time. THREADS share a row, and keep the norm's weight and bias in registers."""
        _, pieces, sizes = source
        normed, _, _, ready, empty = handover
        CHUNKS: gl.constexpr = normed.shape[0]
        ROWS: gl.constexpr = pieces.shape[1]
        AHEAD: gl.constexpr = pieces.shape[0] // CHUNKS
        layout: gl.constexpr = piece_layout(pieces.dtype.primitive_bitwidth, THREADS)
        affine += gl.arange(0, 64, gl.SliceLayout(0, layout))
        norm: gl.tuple = ()
        for row in gl.static_range(2 * CHUNKS):
            norm = norm + (gl.load(affine + row * 64),)
        for iteration in range(count_iterations(sizes)):
            for part in gl.static_range(64 // ROWS):
                piece = iteration * (64 // ROWS) + part
                hopper.async_copy.wait_group(AHEAD - 1)
                sync_warps()  # A thread reads what others copied.
                first = piece % AHEAD * CHUNKS
                samples: gl.tuple = ()  # [ROWS, 1]
                for column in gl.static_range(3):
                    samples = samples + (
                        pieces.index(first).slice(column, 1, dim=1).load(layout).to(gl.float32),
                    )
                origin = median(samples[0], samples[1], samples[2])
                chunks: gl.tuple = ()
                sums: gl.tuple = ()
                for chunk in gl.static_range(CHUNKS):
                    chunks = chunks + (widen(pieces.index(first + chunk).load(layout)) - origin,)
                    sums = add_moments(sums, chunks[chunk])
                sync_warps()  # They must not copy over what it has yet to read.
                request_piece(source, piece + AHEAD, CHUNKS)
                moments = finish_moments(sums, eps, 64 * CHUNKS)
                if part == 0:
                    hopper.mbarrier.wait(empty, (iteration & 1) ^ 1)
                for chunk in gl.static_range(CHUNKS):
                    gamma = norm[chunk] if CHUNKS <= 4 else gl.load(affine + chunk * 64)  # It would not fit.
                    values = normalise_chunk(
                        chunks[chunk], moments, gamma[None, :], norm[CHUNKS + chunk][None, :]
                    )
                    normed.index(chunk).slice(part * ROWS, ROWS).store(values.to(gl.float16))
            # Each warpgroup has a barrier of its own, so that it cannot mistake another's phase for its own.
            signal(ready.index(iteration % ready.shape[0]))
        hopper.async_copy.wait_group(0)

    @gluon.jit
    def mask_role(masks: gl.tuple, handover: gl.tuple, sizes: gl.tuple) -> None:
        """It hands over each tile's mask, in the scale of its batch element, and its corner in the planes."""
        mask, mask_amax, mask_scale, shares = masks
        _, keep, corner, ready, empty = handover
        n, rows, _, _, _ = sizes
        lanes: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
        element, scale = -1, 1.0
        for iteration in range(count_iterations(sizes)):
            line, column, row, offset = locate_tile(iteration * gl.num_programs(0) + gl.program_id(0), sizes)
            values = gl.load(mask + (line * padded(n) + column + gl.arange(0, 64, lanes)))
            if line // rows != element:
                element, scale = line // rows, 0.0
                for first in range(0, shares, 256):
                    share = first + gl.arange(0, 256, lanes)
                    amax = gl.load(mask_amax + element * shares + share, share < shares, 0.0)
                    scale = gl.maximum(scale, scale_above(gl.max(amax, 0)))
                gl.store(mask_scale + element, scale)
            hopper.mbarrier.wait(empty, (iteration & 1) ^ 1)
            keep.store(values * reciprocal(scale))
            write_number(corner.index(0), row)
            write_number(corner.index(1), offset)
            signal(ready.index(iteration % ready.shape[0]))

    @gluon.jit
    def load_weights_role(
        weights: hopper.tma.tensor_descriptor,
        ring: gl.tuple,
        steps: gl.tensor,
        CHUNKS: gl.constexpr,
        STEPS: gl.constexpr,
    ) -> None:
        """Weights that fit are loaded once. Otherwise they cycle through the ring, for all warpgroups at once."""
        for use in range(STEPS * CHUNKS if ring[0].shape[0] == STEPS * CHUNKS else steps * CHUNKS):
            fill(ring, use, weights, (use // CHUNKS % STEPS * 128, use % CHUNKS * 64))

    @gluon.jit
    def skip_weights(ring: gl.tuple, first: gl.tensor, last: gl.tensor) -> None:
        """Let stages go by that only other warpgroups need."""
        for use in range(first, last):
            signal(await_stage(ring, use, True)[1])

    @gluon.jit
    def multiply_role(
        out: gl.tuple, inputs: gl.tuple, WARPGROUP: gl.constexpr, PAIRS: gl.constexpr, GATES: gl.constexpr
    ) -> None:
        handover, ring, biases, sizes, steps = inputs
        normed, mask, corner, ready, empty = handover
        CHUNKS: gl.constexpr = normed.shape[0]
        WARPGROUPS: gl.constexpr = ready.shape[0]
        STEPS: gl.constexpr = PAIRS + (GATES + 1) // 2
        CYCLING: gl.constexpr = ring[0].shape[0] < STEPS * CHUNKS

        reached = gl.minimum(first_step(WARPGROUP, WARPGROUPS, STEPS), steps)
        if CYCLING:
            skip_weights(ring, 0, reached * CHUNKS)
        stored = 0
        for iteration in range(WARPGROUP, count_iterations(sizes), WARPGROUPS):
            hopper.mbarrier.wait(ready.index(WARPGROUP), iteration // WARPGROUPS & 1)
            row, offset = read_number(corner.index(0)), read_number(corner.index(1))
            keep = mask.load(gl.SliceLayout(1, mma_layout(64)))[:, None]
            operands: gl.tuple = ()
            for chunk in gl.static_range(CHUNKS):
                operands = operands + (normed.index(chunk).load(gl.DotOperandLayout(0, mma_layout(128), 2)),)
            signal(empty)

            for step in range(reached, reached + STEPS):
                block = step % STEPS
                total = multiply(
                    operands, (ring, iteration == WARPGROUP), (step if CYCLING else block) * CHUNKS, CYCLING
                )[0]
                if len(biases) > 0:
                    total += biases[0].index(block).load(gl.SliceLayout(0, mma_layout(128)))[None, :]
                first, second = halves(total)  # [64 positions, 64 channels]
                if GATES == 0 or block < PAIRS:  # left or right: values, then their gates
                    values = first * keep * fast_sigmoid(second, 1.0)
                    stored = store_block(out, stored, values, (row, block * 64, offset), True)
                else:  # output gates
                    channel = (2 * block - PAIRS) * 64
                    stored = store_block(
                        out, stored, fast_sigmoid(first, CEILING), (row, channel, offset), True
                    )
                    if GATES % 2 == 0 or block < STEPS - 1:
                        stored = store_block(
                            out, stored, fast_sigmoid(second, CEILING), (row, channel + 64, offset), True
                        )
            reached += STEPS
        if CYCLING:
            skip_weights(ring, reached * CHUNKS, steps * CHUNKS)
        hopper.tma.store_wait(0)  # Shared memory must outlive the last stores.

    @gluon.jit(do_not_specialize=["n", "rows", "columns", "tiles", "row_step", "shares"])
    def project_hopper_kernel(
        weights: hopper.tma.tensor_descriptor,
        planes: hopper.tma.tensor_descriptor,
        x: gl.tensor,
        input_affine: gl.tensor,
        bias: gl.tensor,
        mask: gl.tensor,
        mask_amax: gl.tensor,
        mask_scale: gl.tensor,
        next_tile: gl.tensor,
        n: gl.int32,
        rows: gl.int32,
        columns: gl.int32,
        tiles: gl.int32,
        row_step: gl.int32,
        shares: gl.int32,
        eps: gl.float32,
        CHUNKS: gl.constexpr,
        PAIRS: gl.constexpr,
        GATES: gl.constexpr,
        WARPGROUPS: gl.constexpr,
        REGISTERS: gl.constexpr,
        PIECE_ROWS: gl.constexpr,
        ROW_THREADS: gl.constexpr,
        X_STAGES: gl.constexpr,
        WEIGHT_STAGES: gl.constexpr,
        STAGING: gl.constexpr,
    ) -> None:
        """CHUNKS, PAIRS and GATES count 64s: of x's columns, of left and right together, of stored gates."""
        STEPS: gl.constexpr = PAIRS + (GATES + 1) // 2
        sizes = (n, rows, columns, tiles, row_step)
        plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        source = (
            x,
            gl.allocate_shared_memory(x.dtype.element_ty, [X_STAGES * CHUNKS, PIECE_ROWS, 64], plain),
            sizes,
        )
        for piece in range(X_STAGES):  # Before anything else, since these take longest to arrive.
            request_piece(source, piece, CHUNKS)
        normed = gl.allocate_shared_memory(gl.float16, [CHUNKS, 64, 64], weights.layout)
        keep = gl.allocate_shared_memory(gl.float32, [64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        handover = (
            normed,
            keep,
            allocate_numbers(2),
            make_barriers(WARPGROUPS, 2),
            make_barriers(1, 1).index(0),
        )
        ring = make_ring(allocate_blocks(weights, WEIGHT_STAGES), WARPGROUPS)  # [128, 64]
        outs: gl.tuple = ()
        for _ in gl.static_range(WARPGROUPS):
            outs = outs + ((planes, allocate_blocks(planes, STAGING)),)
        begin()  # The last kernel does not write these positions of x, and has itself waited for any that do.
        gl.store(next_tile, 0, gl.program_id(0) == 0)

        steps = first_step(count_iterations(sizes) - 1, WARPGROUPS, STEPS) + STEPS
        biases: gl.tuple = ()
        if bias is not None:
            biases = (request_vectors(bias, STEPS, 128),)
            hopper.async_copy.wait_group(0)
        inputs, masks = (handover, ring, biases, sizes, steps), (mask, mask_amax, mask_scale, shares)
        if WARPGROUPS == 2:
            gl.warp_specialize(
                [
                    (normalise_role, (source, handover, input_affine, eps, ROW_THREADS)),
                    (multiply_role, (outs[0], inputs, 0, PAIRS, GATES)),
                    (multiply_role, (outs[1], inputs, 1, PAIRS, GATES)),
                    (load_weights_role, (weights, ring, steps, CHUNKS, STEPS)),
                    (mask_role, (masks, handover, sizes)),
                ],
                [4, 4, 1, 1],
                [REGISTERS, REGISTERS, 24, 24],  # The first role gets the rest.
            )
        else:
            gl.warp_specialize(
                [
                    (normalise_role, (source, handover, input_affine, eps, ROW_THREADS)),
                    (multiply_role, (outs[0], inputs, 0, PAIRS, GATES)),
                    (multiply_role, (outs[1], inputs, 1, PAIRS, GATES)),
                    (multiply_role, (outs[2], inputs, 2, PAIRS, GATES)),
                    (load_weights_role, (weights, ring, steps, CHUNKS, STEPS)),
                    (mask_role, (masks, handover, sizes)),
                ],
                [4, 4, 4, 1, 1],
                [REGISTERS, REGISTERS, REGISTERS, 24, 24],
            )


# ======================================== kernels/hopper/contract.py ========================================
# Pass 2 on Hopper: a persistent kernel whose tiles are 128 by 256, summed 64 terms at a time.
#
#     left, right -> load (1 warp) -> [ring of 4] <--ready, empty--> multiply -> [staging] -> product
#                                                                    (2 warpgroups, of 64 rows each)
#
# A stage is two blocks of left, [64, 64], and one of right, [256, 64] or if transposed [64, 256]. A descriptor
# sees a row of every matrix as one row, and gives zeros beyond the last.

if has_gluon():

    @gluon.jit
    def place_tile(tile: gl.tensor, sizes: gl.tuple) -> gl.tuple:
        """A tile's matrix, and its corner in that."""
        _, rows, columns, _ = sizes
        down, across = gl.cdiv(rows, 128), gl.cdiv(columns, 256)
        return tile // (down * across), tile // across % down * 128, tile % across * 256

    @gluon.jit
    def load_operands_role(inputs: gl.tuple, sources: gl.tuple, LEFT_TRANSPOSED: gl.constexpr) -> None:
        ring, lefts, sizes = inputs
        left, right, left_step, right_step = sources
        tiles, _, _, depth = sizes
        use = 0
        for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
            matrix, i, j = place_tile(tile, sizes)
            a, b = matrix * left_step, matrix * right_step
            for k in range(0, depth, 64):
                stage, ready = await_stage(ring, use, False)
                hopper.mbarrier.expect(ready, 2 * left.block_type.nbytes + right.block_type.nbytes)
                tma_load(right, (k, b + j) if stage.shape[0] == 64 else (j, b + k), ready, stage)
                for half in gl.static_range(2):
                    corner = (k, a + i + half * 64) if LEFT_TRANSPOSED else (i + half * 64, a + k)
                    tma_load(left, corner, ready, lefts.index((use & 3) * 2 + half))
                use += 1

    @gluon.jit
    def contract_role(
        inputs: gl.tuple, out: gl.tuple, HALF: gl.constexpr, LEFT_TRANSPOSED: gl.constexpr
    ) -> None:
        ring, lefts, sizes = inputs
        tiles, _, columns, depth = sizes
        target, staging, step = out
        use, stored = 0, 0
        for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
            total = gl.zeros([64, 256], gl.float32, mma_layout(256))
            for k in range(0, depth, 64):
                a, b = lefts.index((use & 3) * 2 + HALF), await_stage(ring, use, True)[0]
                left = a.permute((1, 0)) if LEFT_TRANSPOSED else a
                right = b if b.shape[0] == 64 else b.permute((1, 0))
                total = hopper.warpgroup_mma_wait(
                    1, (hopper.warpgroup_mma(left, right, total, is_async=True),)
                )
                if k > 0:
                    release(ring, use - 1)
                use += 1
            total = hopper.warpgroup_mma_wait(0, (total,))
            release(ring, use - 1)
            first, second = halves(total.to(staging.dtype))
            blocks = halves(first) + halves(second)
            matrix, i, j = place_tile(tile, sizes)
            for block in gl.static_range(4):
                if j + block * 64 < columns:  # Beyond that lies the next matrix.
                    corner = (i + HALF * 64, matrix * step + j + block * 64)
                    stored = store_block((target, staging), stored, blocks[block], corner, False)
        hopper.tma.store_wait(0)  # Shared memory must outlive the last stores.

    @gluon.jit(do_not_specialize=["tiles", "rows", "columns", "depth"])
    def contract_hopper_kernel(
        left: hopper.tma.tensor_descriptor,
        right: hopper.tma.tensor_descriptor,
        out: hopper.tma.tensor_descriptor,
        tiles: gl.int32,
        rows: gl.int32,
        columns: gl.int32,
        depth: gl.int32,
        left_step: gl.int32,
        right_step: gl.int32,
        out_step: gl.int32,
        LEFT_TRANSPOSED: gl.constexpr,
    ) -> None:
        inputs = (
            make_ring(allocate_blocks(right, 4), 2),
            allocate_blocks(left, 8),
            (tiles, rows, columns, depth),
        )
        upper, lower = (out, allocate_blocks(out, 2), out_step), (out, allocate_blocks(out, 2), out_step)
        begin()
        gl.warp_specialize(
            [
                (contract_role, (inputs, upper, 0, LEFT_TRANSPOSED)),
                (contract_role, (inputs, lower, 1, LEFT_TRANSPOSED)),
                (load_operands_role, (inputs, (left, right, left_step, right_step), LEFT_TRANSPOSED)),
            ],
            [4, 1],
            [232, 40],  # registers; the first role gets the rest
        )


# ========================================= kernels/hopper/finish.py =========================================
# Pass 3 on Hopper: a persistent kernel whose warps have three roles.
#
#     counter -> load tiles (1 warp) -> [tile queue] <--ready, empty--> both other roles
#     product, then any stored gate --> [plane ring] <--ready, empty--> finish -> [staging] -> y
#     x, for gate and residual -----------> [x ring] <--ready, empty--> (1 or 2 warpgroups)
#     weights -> load (1 warp) ------> [weight ring] <--ready, empty-->
#
# Tiles are runs of 64 positions for each warpgroup, and are drawn from a counter, so that the whole GPU moves
# through memory in order. The warpgroups are one role, since a second copy of its code would not fit the cache.

if has_gluon():

    class FinishShape(NamedTuple):
        """All that is compiled in. Counts are of blocks, which are 64 wide."""

        chunks: int  # across x
        blocks: int  # across the product
        gate_last: bool
        biased: bool
        add: bool
        cycling: bool  # The weights do not all fit their ring.
        plane_stages: int
        x_stages: int  # none if the gate is stored
        staging: int
        weight_stages: int
        parked: int

    @gluon.constexpr_function
    def as_constants(shape: FinishShape) -> FinishShape:
        return FinishShape(*map(gl.constexpr, shape))

    @gluon.constexpr_function
    def count_reads(blocks: int, stages: int, planes: bool) -> int:
        """Between its moments and its norm, a tile stays in registers (0) or its ring (1), or comes again (2)."""
        return 0 if blocks <= (4 if planes else 2) else 1 if blocks <= stages else 2

    @gluon.jit
    def push(queue: gl.tuple, iteration: gl.tensor, tile: gl.tensor) -> None:
        stage, ready = await_stage(queue, iteration, False)
        write_number(stage, tile)
        signal(ready)

    @gluon.jit
    def pop(queue: gl.tuple, iteration: gl.tensor) -> gl.tensor:
        stage, empty = await_stage(queue, iteration, True)
        tile = read_number(stage)
        signal(empty)
        return tile

    @gluon.jit
    def feed(
        source: gl.tuple,
        use: gl.tensor,
        corner: gl.tuple,
        AXIS: gl.constexpr,
        COUNT: gl.constexpr,
        TIMES: gl.constexpr = 1,
    ) -> gl.tensor:
        """Load COUNT blocks along an axis, so many TIMES."""
        array, ring = source
        for block in range(TIMES * COUNT):
            fill(ring, use + block, array, corner[:AXIS] + (block % COUNT * 64,) + corner[AXIS:])
        return use + TIMES * COUNT

    @gluon.jit
    def load_tiles_role(
        sources: gl.tuple, queue: gl.tuple, next_tile: gl.tensor, sizes: gl.tuple, S: gl.constexpr
    ) -> None:
        product, gate_source = sources
        # x stays in its ring to be added, if it fits. Otherwise it comes again, from L2.
        X_TIMES: gl.constexpr = (
            1 + count_reads(S.chunks, S.x_stages, False) // 2 + (S.add and S.x_stages < S.chunks)
        )
        iteration, plane_use, x_use, tile = 0, 0, 0, gl.program_id(0)
        while tile < sizes[3]:
            push(queue, iteration, tile)
            line, column, row, offset = locate_tile(tile, sizes, product[0].block_type.shape[2])
            if S.x_stages and not S.gate_last:
                x_use = feed(gate_source, x_use, (line, column), 2, S.chunks, X_TIMES)
            plane_use = feed(
                product,
                plane_use,
                (row, offset),
                1,
                S.blocks,
                1 + count_reads(S.blocks, S.plane_stages, True) // 2,
            )
            if S.gate_last:
                x_use = feed(gate_source, x_use, (line, column), 2, S.chunks, X_TIMES)
            elif not S.x_stages:
                plane_use = feed(gate_source, plane_use, (row, offset), 1, S.blocks)
            iteration, tile = iteration + 1, gl.num_programs(0) + gl.atomic_add(next_tile, 1, sem="relaxed")
        push(queue, iteration, tile)  # This tells the others to stop.

    @gluon.jit
    def cycle_weights_role(sources: gl.tuple, queue: gl.tuple, tiles: gl.tensor, S: gl.constexpr) -> None:
        """In the order of their use: once if they fit, and otherwise for each tile."""
        gate, output = sources
        iteration, use = 0, 0
        while pop(queue, iteration) < tiles:
            if S.cycling or iteration == 0:
                for block in range(S.blocks if S.x_stages and not S.gate_last else 0):
                    use = feed(gate, use, (block * 64,), 1, S.chunks)
                for chunk in range(S.chunks):
                    if S.gate_last:
                        use = feed(gate, use, (chunk * 64,), 1, S.chunks)
                    use = feed(output, use, (chunk * 64,), 1, S.blocks)
            iteration += 1

    @gluon.jit
    def take(ring: gl.tuple, use: gl.tensor, PLANES: gl.constexpr, RELEASE: gl.constexpr = 1) -> gl.tensor:
        """A ring's `use`-th block, as float32 [positions, 64 channels]. Then it frees the last RELEASE blocks."""
        stage = await_stage(ring, use, True)[0]
        block = stage.reshape([stage.shape[1], stage.shape[2]])
        values = (block.permute((1, 0)) if PLANES else block).load(mma_layout(64, gl.num_warps()))
        if RELEASE:
            hopper.fence_async_shared()  # Otherwise the copy engine can refill a stage before a slow read of it.
            release(ring, use + 1 - RELEASE, RELEASE)
        return widen(values)

    @gluon.jit
    def across(table: gl.shared_memory_descriptor, row: gl.tensor) -> gl.tensor:
        return table.index(row).load(gl.SliceLayout(0, mma_layout(64, gl.num_warps())))[None, :]

    @gluon.jit
    def pinned(values: gl.tensor) -> gl.tensor:
        """Both compilers would put off computing these until their use: an impure move and a branch stop them."""
        PACK: gl.constexpr = 32 // values.dtype.primitive_bitwidth
        values = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], values.dtype, False, PACK)
        never: gl.constexpr = (
            "{ .reg .pred p; L: mov.u32 $0, %clock_hi; setp.eq.u32 p, $0, -1; @p bra.uni L; }"
        )
        gl.inline_asm_elementwise(never, "=r", [], gl.int32, False, 1)
        return values

    @gluon.jit
    def as_operand(chunk: gl.tensor) -> gl.tensor:
        return gl.convert_layout(
            pinned(chunk.to(gl.float16)), gl.DotOperandLayout(0, chunk.type.layout, 2), True
        )

    @gluon.jit
    def read(source: gl.tuple, use: gl.tensor, BLOCK: gl.constexpr, KEEP: gl.constexpr) -> gl.tensor:
        """A block of x, from (ring, table); or of the product, from (ring, table, the mask's scale squared)."""
        COUNT: gl.constexpr = source[1].shape[0] // len(source)
        FREED: gl.constexpr = 1 if source[0][0].shape[0] < COUNT else COUNT * (BLOCK == COUNT - 1)
        values = take(source[0], use + BLOCK, len(source) > 2, 0 if KEEP else FREED)
        return values * (across(source[1], BLOCK) * source[2]) if len(source) > 2 else values

    @gluon.jit
    def survey(source: gl.tuple, use: gl.tensor, eps: gl.tensor, HOLD: gl.constexpr) -> gl.tuple:
        """A tile's origin and moments; its blocks, if they stay in registers; and the use at which it is last."""
        COUNT: gl.constexpr = source[1].shape[0] // len(source)
        READS: gl.constexpr = count_reads(COUNT, source[0][0].shape[0], len(source) > 2)
        blocks: gl.tuple = ()
        sums: gl.tuple = ()
        for block in gl.static_range(COUNT):
            values = read(source, use, block, READS == 1 or HOLD)
            if block == 0:
                origin = values
                for _ in gl.static_range(3):  # Summed in pairs, equal values have an exact mean.
                    first, second = halves(origin)
                    origin = first + second
                origin = gl.sum(origin, 1)[:, None] * (1.0 / 64)
                origin = gl.convert_layout(origin, values.type.layout, True)
            blocks, sums = blocks + (values - origin,), add_moments(sums, values - origin)
        return (
            origin,
            finish_moments(sums, eps, 64 * COUNT),
            () if READS else blocks,
            use + READS // 2 * COUNT,
        )

    @gluon.jit
    def normalise_block(
        source: gl.tuple, tile: gl.tuple, BLOCK: gl.constexpr, HOLD: gl.constexpr
    ) -> gl.tensor:
        origin, moments, blocks, use = tile
        COUNT: gl.constexpr = source[1].shape[0] // len(source)  # The norm's weight and bias end the table.
        centred = blocks[BLOCK] if len(blocks) > 0 else read(source, use, BLOCK, HOLD) - origin
        row: gl.constexpr = (len(source) - 2) * COUNT + BLOCK
        return normalise_chunk(centred, moments, across(source[1], row), across(source[1], row + COUNT))

    @gluon.jit
    def normalise_x(source: gl.tuple, use: gl.tensor, eps: gl.tensor, S: gl.constexpr) -> gl.tuple:
        """Its operands, and the use at which to find x to add it."""
        HOLD: gl.constexpr = S.add and S.x_stages >= S.chunks
        tile = survey(source, use, eps, HOLD)
        operands: gl.tuple = ()
        for chunk in gl.static_range(S.chunks):
            operands = operands + (as_operand(normalise_block(source, tile, chunk, HOLD)),)
        return operands, tile[3] + (S.add and not HOLD) * S.chunks

    @gluon.jit
    def open_gate(quarters: gl.tuple, STEP: gl.constexpr, STEPS: gl.constexpr) -> gl.tuple:
        """Turn a step's share of the logits into gates."""
        done: gl.tuple = ()
        for index in gl.static_range(4):
            part = quarters[index]
            done = done + (pinned(fast_sigmoid(part, CEILING)) if index * STEPS // 4 == STEP else part,)
        return done

    @gluon.jit
    def store_last(state: gl.tuple, STEP: gl.constexpr, STEPS: gl.constexpr) -> gl.tensor:
        out, stored, update, corner = state
        if STEP == STEPS // 4 and corner[2] >= 0:
            store_block(out, stored - 1, update, corner, False)
        return state

    @gluon.jit
    def joined(first: gl.tensor, second: gl.tensor) -> gl.tensor:
        both = gl.join(first, second).permute((0, 2, 1)).reshape([first.shape[0], 2 * first.shape[1]])
        return gl.convert_layout(both, mma_layout(both.shape[1], gl.num_warps()), True)

    @gluon.jit
    def finish_role(out: gl.tuple, rings: gl.tuple, inputs: gl.tuple, S: gl.constexpr) -> None:
        queue, plane_ring, x_ring, weight_ring, parking = rings
        input_affine, gate_bias, product_affine, output_affine, mask_scale, sizes, eps = inputs
        _, rows, _, tiles, _ = sizes
        hopper.async_copy.wait_group(0)
        sync_warps()  # Each thread copied a part of the tables.
        stored, iteration, plane_use, x_use, use, tile = 0, 0, 0, 0, 0, pop(queue, 0)
        while tile < tiles:
            line, column, _, _ = locate_tile(tile, sizes, out[1].shape[2])
            scale, weights = gl.load(mask_scale + line // rows), (weight_ring, iteration == 0)
            if S.x_stages and not S.gate_last:
                x, x_use = normalise_x((x_ring, input_affine), x_use, eps, S)

            # Positions in the padding may hold anything. Each row keeps to itself, and the store clips those.
            product = (plane_ring, product_affine, scale * scale)
            surveyed = survey(product, plane_use, eps, False)
            plane_use = surveyed[3] + S.blocks
            z: gl.tuple = ()
            for block in gl.static_range(S.blocks):
                values = normalise_block(product, surveyed, block, False)
                if not S.x_stages:
                    values, plane_use = values * take(plane_ring, plane_use, True), plane_use + 1
                elif not S.gate_last:
                    values *= fast_sigmoid(multiply(x, weights, use, S.cycling)[0], CEILING)
                    use += S.chunks
                if block < S.parked:
                    parking.index(block).store(values.to(gl.float16))
                    hopper.fence_async_shared()  # The tensor cores must see it. Each warp reads its own rows.
                z = z + (parking.index(block) if block < S.parked else as_operand(values),)
            if S.gate_last:
                x, x_use = normalise_x((x_ring, input_affine), x_use, eps, S)

            # While the tensor cores work on a gate, the last block is stored; while on an update, its gate opens.
            last = gl.zeros([16 * gl.num_warps(), 64], out[1].dtype, mma_layout(64, gl.num_warps()))
            for chunk in range(S.chunks):
                if S.gate_last:
                    logit = multiply(
                        x,
                        weights,
                        use,
                        S.cycling,
                        store_last,
                        (out, stored, last, (line, column, chunk * 64 - 64)),
                    )[0]
                    first, second = halves(logit + across(gate_bias, chunk) if S.biased else logit)
                    use += S.chunks
                    update, gate = multiply(
                        z, weights, use, S.cycling, open_gate, halves(first) + halves(second)
                    )
                    update *= across(output_affine, chunk)
                    if S.biased:
                        update += across(output_affine, S.chunks + chunk)
                    update *= joined(joined(gate[0], gate[1]), joined(gate[2], gate[3]))
                    last = (update + take(x_ring, x_use + chunk, False) if S.add else update).to(last.dtype)
                else:
                    update = multiply(z, weights, use, S.cycling)[0] * across(output_affine, chunk)
                    store_block(out, stored, update, (line, column, chunk * 64), False)
                stored, use = stored + 1, use + S.blocks
            if S.gate_last:
                store_block(out, stored - 1, last, (line, column, S.chunks * 64 - 64), False)
            iteration, x_use, use = iteration + 1, x_use + S.chunks, use * S.cycling
            tile = pop(queue, iteration)
        hopper.tma.store_wait(0)  # Shared memory must outlive the last stores.

    @gluon.jit(do_not_specialize=["n", "rows", "columns", "tiles", "row_step"])
    def finish_hopper_kernel(
        product: hopper.tma.tensor_descriptor,
        gate_source: hopper.tma.tensor_descriptor,
        y: hopper.tma.tensor_descriptor,
        weights: hopper.tma.tensor_descriptor,
        gate_weights: hopper.tma.tensor_descriptor,
        input_affine: gl.tensor,
        gate_bias: gl.tensor,
        output_affine: gl.tensor,
        product_affine: gl.tensor,
        mask_scale: gl.tensor,
        next_tile: gl.tensor,
        n: gl.int32,
        rows: gl.int32,
        columns: gl.int32,
        tiles: gl.int32,
        row_step: gl.int32,
        eps: gl.float32,
        SHAPE: gl.constexpr,
    ) -> None:
        """The gate's source is x if there are `x_stages`, and otherwise its planes."""
        S: gl.constexpr = as_constants(SHAPE)
        queue = make_ring(allocate_numbers(2), 2)
        weight_ring = make_ring(allocate_blocks(weights, S.weight_stages), 1)  # [64, 64]
        plane_ring = make_ring(allocate_blocks(product, S.plane_stages), 1)  # [64 channels, positions]
        x_ring = make_ring(allocate_blocks(gate_source, S.x_stages), 1) if S.x_stages else plane_ring
        parking = (
            gl.allocate_shared_memory(gl.float16, [S.parked, 16 * gl.num_warps(), 64], weights.layout)
            if S.parked
            else ()
        )
        begin()
        sizes = (n, rows, columns, tiles, row_step)
        tables = (
            request_vectors(input_affine, 2 * S.chunks, 64) if S.x_stages else (),
            request_vectors(gate_bias, S.chunks, 64) if S.biased else (),
            request_vectors(product_affine, 3 * S.blocks, 64),
            request_vectors(output_affine, (1 + S.biased) * S.chunks, 64),
        )
        out, rings = (y, allocate_blocks(y, S.staging)), (queue, plane_ring, x_ring, weight_ring, parking)
        gl.warp_specialize(
            [
                (finish_role, (out, rings, tables + (mask_scale, sizes, eps), S)),
                (
                    load_tiles_role,
                    (((product, plane_ring), (gate_source, x_ring)), queue, next_tile, sizes, S),
                ),
                (
                    cycle_weights_role,
                    (((gate_weights, weight_ring), (weights, weight_ring)), queue, tiles, S),
                ),
            ],
            [1, 1],
            [24, 24],  # registers; the first role gets the rest
        )


# ============================================ kernels/project.py ============================================
# Pass 1: LayerNorm, five projections, gates and mask. Reads x once and writes channel-major planes.


@triton.jit
def normalise(
    x: tl.tensor, real: tl.tensor, norm: tl.tuple, dtype: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tuple:
    """LayerNorm of the rows at pointers `x`, as a tuple of [rows, CHUNK] pieces."""
    affine, eps = norm
    CHUNKS: tl.constexpr = (DIM + CHUNK - 1) // CHUNK
    a, b, c = tl.load(x, real, 0.0), tl.load(x + 1 % DIM, real, 0.0), tl.load(x + 2 % DIM, real, 0.0)
    origin = median(a.to(tl.float32), b.to(tl.float32), c.to(tl.float32))[:, None]
    columns = tl.arange(0, CHUNK)[None, :]
    pieces: tl.tuple = ()
    for first in tl.static_range(0, DIM, CHUNK):
        used = columns < DIM - first
        piece = tl.load(x[:, None] + first + columns, real[:, None] & used, 0.0).to(tl.float32) - origin
        pieces = pieces + (tl.where(used, piece, 0.0) if first + CHUNK > DIM else piece,)
    total, squares = pieces[0], pieces[0] * pieces[0]
    for chunk in tl.static_range(1, CHUNKS):
        total, squares = total + pieces[chunk], squares + pieces[chunk] * pieces[chunk]
    rstd, shift = standardise(tl.sum(total, 1), tl.sum(squares, 1), eps, DIM)
    normed: tl.tuple = ()
    for chunk in tl.static_range(CHUNKS):
        gamma, beta = (
            tl.load(affine + chunk * CHUNK + columns),
            tl.load(affine + (CHUNKS + chunk) * CHUNK + columns),
        )
        normed = normed + (((pieces[chunk] * rstd + shift) * gamma + beta).to(dtype),)
    return normed


@triton.jit
def project_rows(inputs: tl.tuple, rows: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """[rows, positions]: rows of the packed projection, from (chunks of normalised x, weights, any bias)."""
    normed, weights = inputs[0], inputs[1]
    CHUNK: tl.constexpr = normed[0].shape[1]
    total = tl.zeros([rows.shape[0], normed[0].shape[0]], tl.float32)
    for chunk in tl.static_range(len(normed)):
        columns = chunk * CHUNK + tl.arange(0, CHUNK)
        weight = tl.load(weights + rows[:, None] * (len(normed) * CHUNK) + columns[None, :])
        total = matmul(weight, tl.trans(normed[chunk]), total, PRECISION)
    return total + tl.load(inputs[2] + rows)[:, None] if len(inputs) > 2 else total


@triton.jit(do_not_specialize=["n", "rows", "columns", "shares"])
def project_kernel(
    x: tl.tensor,
    planes: tl.tensor,
    input_affine: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    mask_amax: tl.tensor,
    mask_scale: tl.tensor,
    n: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    row_stride: tl.int64,
    channel_stride: tl.int64,
    shares: tl.int32,
    eps: tl.float32,
    DIM: tl.constexpr,
    OPERANDS: tl.constexpr,
    GATES: tl.constexpr,
    CHUNK: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program takes POSITIONS positions of one batch element."""
    positions = rows * padded(columns)
    programs = tl.cdiv(positions, POSITIONS)
    element, start = tl.program_id(0) // programs, tl.program_id(0) % programs * POSITIONS
    steps = start + tl.arange(0, POSITIONS)
    line, column, row, offset = locate((element * positions + steps) // BLOCK, rows, columns)
    column, live = column + steps % BLOCK, steps < positions
    x += (line.to(tl.int64) * n + column) * DIM
    normed = normalise(
        x, live & (column < columns), (input_affine, eps), weights.dtype.element_ty, DIM, CHUNK
    )
    share = tl.arange(0, SHARES)
    scale = scale_above(tl.max(tl.load(mask_amax + element * shares + share, share < shares, 0.0)))
    tl.store(mask_scale + element, scale, start == 0)
    keep = tl.load(mask + line * padded(n) + column, live, 0.0) * reciprocal(scale)
    planes += (row.to(tl.int64) * row_stride + offset + steps % BLOCK)[None, :]
    inputs = (normed, weights) if bias is None else (normed, weights, bias)

    for first in range(0, OPERANDS, CHANNELS):  # left, then right
        channels = first + tl.arange(0, CHANNELS)
        value = project_rows(inputs, packed_row(channels), PRECISION) * keep[None, :]
        value = gated(value, project_rows(inputs, packed_row(channels) + BLOCK, PRECISION))
        targets = planes + channels.to(tl.int64)[:, None] * channel_stride
        tl.store(targets, rounded(value, planes.dtype.element_ty), live[None, :])
    for first in range(OPERANDS, OPERANDS + GATES, CHANNELS):  # the output gate
        channels = first + tl.arange(0, CHANNELS)
        value = gated(CEILING, project_rows(inputs, channels + OPERANDS, PRECISION))
        targets = planes + channels.to(tl.int64)[:, None] * channel_stride
        tl.store(targets, rounded(value, planes.dtype.element_ty), live[None, :])


# =========================================== kernels/contract.py ============================================
# Pass 2: one matrix product for each channel and batch element.


@triton.jit
def load_lines(
    matrix: tl.tensor,
    stride: tl.tensor,
    lines: tl.tensor,
    k: tl.tensor,
    sizes: tl.tuple,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    count, depth = sizes
    if TRANSPOSED:
        values = tl.load(matrix + k.to(tl.int64) * stride + lines, (k < depth) & (lines < padded(count)), 0.0)
    else:
        values = tl.load(matrix + lines.to(tl.int64) * stride + k, lines < count, 0.0)
    return values


@triton.jit(do_not_specialize=["rows", "columns", "depth", "steps"])
def contract_kernel(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    depth: tl.int32,
    steps: tl.int32,
    left_step: tl.int64,
    left_stride: tl.int64,
    right_step: tl.int64,
    right_stride: tl.int64,
    out_step: tl.int64,
    out_stride: tl.int64,
    LEFT_TRANSPOSED: tl.constexpr,
    RIGHT_TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    matrix = (tl.program_id(0) // (down * across)).to(tl.int64)
    left += matrix * left_step
    right += matrix * right_step
    i = tl.program_id(0) // across % down * ROWS + tl.arange(0, ROWS)[:, None]
    j = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(steps):
        k = step * DEPTH + tl.arange(0, DEPTH)
        a = load_lines(left, left_stride, i, k[None, :], (rows, depth), LEFT_TRANSPOSED)
        b = load_lines(right, right_stride, j, k[:, None], (columns, depth), RIGHT_TRANSPOSED)
        total = matmul(a, b, total, PRECISION)
    out += matrix * out_step + i.to(tl.int64) * out_stride + j
    tl.store(out, rounded(total, out.dtype.element_ty), (i < rows) & (j < padded(columns)))


# ============================================ kernels/finish.py =============================================
# Pass 3: LayerNorm over the channels, output gate and output projection.


@triton.jit(do_not_specialize=["n", "rows", "columns"])
def finish_kernel(
    product: tl.tensor,
    gate: tl.tensor,
    y: tl.tensor,
    weights: tl.tensor,
    output_affine: tl.tensor,
    product_affine: tl.tensor,
    mask_scale: tl.tensor,
    n: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    product_stride: tl.int64,
    gate_stride: tl.int64,
    product_channel_stride: tl.int64,
    gate_channel_stride: tl.int64,
    eps: tl.float32,
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    HIDDEN_SPAN: tl.constexpr,
    GATE_LAST: tl.constexpr,
    ADD: tl.constexpr,
    POSITIONS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    PADDED_DIM: tl.constexpr = (DIM + BLOCK - 1) // BLOCK * BLOCK
    PADDED_HIDDEN: tl.constexpr = (HIDDEN + BLOCK - 1) // BLOCK * BLOCK
    start = tl.program_id(0) * POSITIONS
    line, column, row, offset = locate(start // BLOCK, rows, columns)
    steps = start % BLOCK + tl.arange(0, POSITIONS)
    product += row.to(tl.int64) * product_stride + offset + steps[:, None]
    gate += row.to(tl.int64) * gate_stride + offset + steps[:, None]
    hidden = tl.arange(0, HIDDEN_SPAN)
    used = hidden < HIDDEN
    channels = hidden.to(tl.int64)[None, :]

    # Positions in the padding may hold anything. Each row of the tile keeps to itself, and is not stored.
    z = tl.load(product + channels * product_channel_stride, used[None, :], 0.0).to(tl.float32)
    if not GATE_LAST:
        opening = tl.load(gate + channels * gate_channel_stride, used[None, :], 0.0)
    scale = tl.load(mask_scale + line // rows)
    z *= (tl.load(product_affine + hidden, used, 0.0) * scale * scale)[None, :]
    z -= tl.sum(z, 1)[:, None] * (1.0 / HIDDEN)
    if HIDDEN < HIDDEN_SPAN:
        z = tl.where(used[None, :], z, 0.0)
    z *= tl.rsqrt(tl.sum(z * z, 1)[:, None] * (1.0 / HIDDEN) + eps)
    z *= tl.load(product_affine + PADDED_HIDDEN + hidden, used, 0.0)[None, :]
    z += tl.load(product_affine + 2 * PADDED_HIDDEN + hidden, used, 0.0)[None, :]
    if not GATE_LAST:
        z *= opening.to(tl.float32)
    operand = z.to(weights.dtype.element_ty)

    y += (line.to(tl.int64) * n + column + steps[:, None]) * DIM
    for first in range(0, DIM, OUTPUTS):
        outputs = first + tl.arange(0, OUTPUTS)
        places = outputs[None, :] * PADDED_HIDDEN + hidden[:, None]
        weight = tl.load(weights + places, (hidden < PADDED_HIDDEN)[:, None], 0.0)
        update = matmul(operand, weight, tl.zeros([POSITIONS, OUTPUTS], tl.float32), PRECISION)
        update *= tl.load(output_affine + outputs)[None, :]
        if GATE_LAST:
            update += tl.load(output_affine + PADDED_DIM + outputs)[None, :]
            update *= tl.load(gate + outputs.to(tl.int64)[None, :] * gate_channel_stride).to(tl.float32)
        real = (column + steps < columns)[:, None] & (outputs < DIM)[None, :]
        if ADD:
            update += tl.load(y + outputs[None, :], real).to(tl.float32)
            tl.debug_barrier()  # Several threads may read an element that one of them writes.
        tl.store(y + outputs[None, :], rounded(update, y.dtype.element_ty), real)


# ============================================ runtime/support.py ============================================
# Which family of kernels a device can run.


OLDEST = {100: "3.3", 101: "3.3.1", 120: "3.3.1", 103: "3.6", 121: "3.6", 110: "3.7", 107: "3.9"}
"""The first Triton for each compute capability from Blackwell on. An older one may abort the process."""
Family = Literal["hopper", "portable", "interpreter", "pytorch"]


@dataclass(frozen=True)
class Support:
    family: Family
    reason: str = ""  # why it is not the fastest family
    num_sms: int = 1
    smem_bytes: int = 0  # that one program may have
    tf32: bool = True


@functools.cache
def find_support(device: torch.device) -> Support:
    if device.type != "cuda" and not (device.type == "cpu" and interpreting()):
        return Support("pytorch", f"the tensors are on {device.type}, not on a CUDA or ROCm GPU")
    if (release := triton_release(3)) is None:
        return Support("pytorch", "Triton is not installed")
    name = "Triton " + ".".join(map(str, release))
    if release < (3, 3):
        return Support("pytorch", f"{name} is older than 3.3: install a newer one")
    if interpreting():
        return Support("interpreter", "TRITON_INTERPRET is set")
    card = torch.cuda.get_device_properties(device)
    if not torch.version.hip and card.major < 8:
        return Support("pytorch", f"{card.name} is older than Ampere")
    oldest = OLDEST.get(10 * card.major + card.minor, "3.10")  # None up to 3.9 knows any other card.
    if not torch.version.hip and card.major > 9 and release < tuple(map(int, oldest.split("."))):
        return Support("pytorch", f"{name} is too old for {card.name}: install {oldest} or newer")
    with ORDINARY_LAUNCH:
        if obstacle := triton_obstacle():
            return Support("pytorch", obstacle)
    resources = card.multi_processor_count, getattr(card, "shared_memory_per_block_optin", 0)
    if torch.version.hip or card.major != 9:
        return Support("portable", f"{card.name} is not a Hopper GPU", *resources, tf32=not torch.version.hip)
    if not has_gluon():
        return Support("portable", f"the Hopper kernels are not known to compile on {name}", *resources)
    return Support("hopper", "", *resources)


# ============================================ runtime/compat.py =============================================
# Every private name of torch and Triton that trimul uses. Each has a public way to fall back on.
#
# They save host time: the GPU idles until the projection is launched, so each microsecond before that counts.


GUARDS = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
"""What torch.compile's own generated code uses to check its inputs and to allocate."""
FUNCTORCH_ACTIVE = getattr(torch._C, "_are_functorch_transforms_active", None)
forward_level = partial(getattr, forward_ad, "_current_level", None)
DIRECT_RELEASES = ((3, 6), (3, 7), (3, 8), (3, 9))
"""The Triton releases whose C launcher has been called directly on a GPU."""


def is_transformed(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Whether these are under torch.func or forward-mode differentiation."""
    if FUNCTORCH_ACTIVE is not None and (level := forward_level()) is not None:
        return FUNCTORCH_ACTIVE() or level >= 0
    given = [tensor for tensor in tensors if isinstance(tensor, torch.Tensor)]
    return any(torch.func.debug_unwrap(t) is not t or forward_ad.unpack_dual(t)[1] is not None for t in given)


def make_guard(tensors: Sequence[torch.Tensor | None]) -> Callable[..., bool]:
    """A quick test that other tensors, and torch's modes, are as these are now. It may wrongly say no.

    It does not see `forward_level`.
    """
    if GUARDS is None or not hasattr(GUARDS, "TensorGuards") or forward_level() is None:
        return lambda *others: False
    given, types = [tensor for tensor in tensors if tensor is not None], list(map(type, tensors))
    tracked = torch.is_grad_enabled()
    check = GUARDS.TensorGuards(*given, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    if len(given) == len(tensors) and not any(tensor.requires_grad for tensor in given):
        return check  # The gradient mode cannot matter.

    def guard(*others: torch.Tensor | None) -> bool:
        alike = tracked == torch.is_grad_enabled() and list(map(type, others)) == types
        return alike and check(*[tensor for tensor in others if tensor is not None])

    return guard


def allocator(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    """A function that makes an uninitialised tensor. `device` must be the current one when it is called."""
    if device.type == "cuda" and GUARDS is not None and hasattr(GUARDS, "_empty_strided_cuda"):
        strides = torch.empty(shape, device="meta").stride()
        return partial(GUARDS._empty_strided_cuda, tuple(shape), strides, dtype)
    return partial(torch.empty, shape, dtype=dtype, device=device)


@cache
def triton_obstacle() -> str:
    """Why Triton cannot start, if it cannot. This queues no work, so a CUDA graph may be being captured."""
    from triton import runtime

    needs = "a folder that it can write to: set TRITON_CACHE_DIR"
    try:
        with TemporaryDirectory(dir=Path(runtime.cache.FileCacheManager("_").cache_dir).parent) as at:
            needs = "a C compiler (install gcc, or set CC), python3-dev and libcuda (set TRITON_LIBCUDA_PATH)"
            runtime.driver.active.get_current_target()  # It builds its driver, or finds it in the cache.
            if triton_release() in ((3, 3), (3, 4), (3, 5), (3, 6)):  # These build for each new kernel too.
                (source := Path(at, "probe.c")).write_text("#include <Python.h>\n")
                lists = 3 + ("ccflags" in inspect.signature(runtime.build._build).parameters)
                runtime.build._build("probe", str(source), at, *[[]] * lists)
    except Exception as error:  # If one of those names has gone, the first launch will tell instead.
        return "" if isinstance(error, AttributeError) else f"Triton needs {needs}. It said: {error!s:.200}"
    return ""


def launches_directly() -> bool:
    return triton_release() in DIRECT_RELEASES and not torch.version.hip


def with_queue(
    function: Callable[[Any, int, Any], None], device: torch.device
) -> tuple[Callable[[Any], None], Any]:
    """A way to call `function(_, queue, argument)`, and Triton's settings that hold any launch hooks.

    Triton's own runner makes the call, and so says where all the function's launches go.
    """
    if device.type != "cuda" or not launches_directly():  # Each launch enters the runner for itself.
        return partial(function, None, 0), SimpleNamespace(launch_enter_hook=None, launch_exit_hook=None)
    from triton import compiler, knobs

    nothing = dict.fromkeys(("run", "_init_handles", "function", "packed_metadata"), lambda *_: None)
    stand_in = SimpleNamespace(launch_metadata=function, **nothing)  # The runner calls that first.
    return compiler.CompiledKernel.__getitem__(stand_in, (1, 1, 1)), knobs.runtime


class Launcher(NamedTuple):
    start: Callable[..., None]  # takes the queue, then `fixed`, then the kernel's arguments
    fixed: tuple[Any, ...] = ()
    flat: bool = True  # Otherwise it takes those as one tuple.
    encoders: Sequence[Callable[[int], list[Any]]] = ()  # for each descriptor, from its address to arguments


def make_launcher(binary: Any, programs: int, descriptors: Sequence[Any]) -> Launcher | None:
    """None if only an ordinary launch will do."""
    runner, launcher, flat = binary[programs, 1, 1], binary.run, triton_release() == (3, 6)
    if not launches_directly() or launcher.global_scratch_size or binary.metadata.instrumentation_mode:
        return None if descriptors else Launcher(lambda _, *arguments: runner(*arguments))
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
    from triton.runtime import driver

    fill = driver.active.utils.fill_tma_descriptor if flat else driver.active.utils.fill_tma_descriptor_tiled

    def encoder(array: Any, meta: Any) -> Callable[[int], list[Any]]:
        form = meta["swizzle"], meta["elem_size"], TMA_DTYPE_DEVICE_TO_HOST[meta["elem_type"]]
        block, shape, strides = meta["block_size"], array.shape, array.strides
        return lambda address: [fill(address, *form, block, shape, strides, 0), *shape, *strides]

    in_c, encoders = launcher.launch, list(map(encoder, descriptors, binary.metadata.tensordesc_meta or ()))
    if inspect.isfunction(in_c):  # a wrapper that would encode every descriptor again on each launch
        in_c = inspect.getclosurevars(in_c).nonlocals["launcher"]
    fixed: tuple[Any, ...] = binary.function, launcher.launch_cooperative_grid, launcher.launch_pdl
    no_scratch, about = (None, None), (binary.packed_metadata, None, None, None)  # and no hooks
    if flat:
        fixed += no_scratch + about
    else:
        fixed += (*about, *no_scratch, launcher.arg_annotations, launcher.kernel_signature)
    return Launcher(partial(in_c, programs, 1, 1), fixed, flat, encoders)


# ============================================ runtime/launch.py =============================================
# Launch lists: kernels whose arguments are wired by name when planning, and are flat lists when running.


Tensors = Sequence[torch.Tensor | None]

KNOWN_ADDRESSES = 64  # for each launch. The allocator keeps handing out the same few.
ORDINARY_LAUNCH = threading.Lock()
"""Triton's interpreter, and its loading of a new kernel, are not safe from several threads."""


class Pointer(NamedTuple):
    """A pointer into one of a launch list's tensors."""

    tensor: str
    offset: int = 0  # in bytes
    dtype: torch.dtype | None = None  # None for the tensor as it is

    @property
    def element(self) -> int:
        assert self.dtype is not None
        return self.offset // self.dtype.itemsize

    def plus(self, elements: int) -> "Pointer":
        assert self.dtype is not None
        return self._replace(offset=self.offset + elements * self.dtype.itemsize)

    def view(self, whole: torch.Tensor | None) -> Any:
        if whole is None or self.dtype is None:
            return whole
        return whole.detach().view(-1).view(self.dtype)[self.element :]


NOTHING = Pointer("nothing")
"""The kernel gets None."""


class Descriptor(NamedTuple):
    """A TMA descriptor of the array at `start`."""

    start: Pointer
    build: Callable[[torch.Tensor], Any]


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class HostStep(NamedTuple):
    """Work that is not a kernel of ours, called with the tensors that it names."""

    function: Callable[..., object]
    tensors: Sequence[str]

    def run(self, slots: Mapping[str, int], tensors: Tensors) -> None:
        self.function(*[tensors[slots[name]] for name in self.tensors])


@dataclass
class Launch:
    """A kernel whose parameters are descriptors, then pointers, then scalars."""

    kernel: Any
    programs: int
    arguments: Mapping[str, Any]
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        names = self.kernel.arg_names
        if wrong := sorted(self.arguments.keys() ^ set(names)):
            raise TypeError(f"{self.kernel.fn.__name__} lacks or does not take {', '.join(wrong)}")
        values = [self.arguments[name] for name in names]
        self.descriptors = [value for value in values if isinstance(value, Descriptor)]
        self.pointers = [value for value in values if isinstance(value, Pointer)]
        self.scalars = [value for value in values if not isinstance(value, Descriptor | Pointer)]
        if not all(map(operator.is_, values, self.descriptors + self.pointers + self.scalars)):
            raise TypeError(f"{self.kernel.fn.__name__} must take descriptors, then pointers, then scalars")
        self.tensors = [start.tensor for start in (*(d.start for d in self.descriptors), *self.pointers)]

    def run(self, slots: Mapping[str, int], tensors: Tensors) -> Launcher | None:
        """Triton's ordinary launch, which inspects every argument. It returns any quicker way to launch."""
        descriptors = [build(start.view(tensors[slots[start.tensor]])) for start, build in self.descriptors]
        pointers = [pointer.view(tensors[slots[pointer.tensor]]) for pointer in self.pointers]
        with ORDINARY_LAUNCH:
            # Triton's default for fusing multiplies and adds differs between releases.
            self.binary = self.kernel[(self.programs,)](
                *descriptors, *pointers, *self.scalars, **self.options, enable_fp_fusion=True
            )
        # The interpreter compiles nothing.
        return self.binary and make_launcher(self.binary, self.programs, descriptors)

    def lower(self, launcher: Launcher, slots: Mapping[str, int]) -> tuple[Any, ...]:
        """Leading pointers to a run of whole tensors pass straight through. The rest is kept by address."""
        places = [(slots[pointer.tensor], pointer.offset) for pointer in self.pointers]
        first = places[0][0] if places else 0
        count = next((i for i, place in enumerate(places) if place != (first + i, 0)), len(places))
        arrays, parts = [descriptor.start for descriptor in self.descriptors], self.pointers[count:]
        key = operator.itemgetter(*{slots[pointer.tensor] for pointer in arrays + parts or [NOTHING]})
        self.loaded = self.binary  # Triton unloads one that nothing refers to.
        known: dict[Any, tuple[list[Any], list[Any]]] = {}

        def flatten(addresses: list[int]) -> tuple[list[Any], list[Any]]:
            at = [addresses[slots[pointer.tensor]] + pointer.offset for pointer in arrays + parts]
            encoded = [encode(start) for encode, start in zip(launcher.encoders, at, strict=False)]
            if len(known) >= KNOWN_ADDRESSES:
                known.clear()
            return known.setdefault(
                key(addresses), ([*itertools.chain(*encoded)], at[len(arrays) :] + self.scalars)
            )

        return launcher.start, launcher.fixed, launcher.flat, known, key, flatten, slice(first, first + count)


Step = Launch | HostStep


class LaunchList:
    """Steps in order, called with `inputs`. It holds sizes and compiled code, and nothing of a call's values.

    A buffer is allocated for its first step, so that the GPU is already at work, and is freed after its last
    unless it is an output. Every call must bring tensors of the same dtypes and on the current device,
    aligned to 16 bytes unless a kernel lists them in `do_not_specialize`. A None must stay None.
    """

    def __init__(
        self,
        steps: Iterable[Step],
        inputs: Sequence[str],
        buffers: Mapping[str, Buffer],
        outputs: Sequence[str],
        device: torch.device,
    ) -> None:
        self.steps = list(steps)
        self.slots = {name: slot for slot, name in enumerate((*inputs, *buffers, NOTHING.tensor))}
        last = {name: index for index, step in enumerate(self.steps) for name in step.tensors}
        if unknown := sorted({*last, *outputs} - self.slots.keys()):
            raise TypeError(f"a launch list has no tensor named {', '.join(unknown)}")
        self.blanks, self.outputs = [None] * (len(buffers) + 1), [self.slots[name] for name in outputs]
        self.stages: list[list[Any]] = []
        waiting = dict(buffers)
        for index, step in enumerate(self.steps):
            due = [name for name in waiting if name in step.tensors or name not in last]
            fresh = tuple((self.slots[name], allocator(*waiting.pop(name), device)) for name in due)
            spent = [self.slots[name] for name in buffers if last.get(name) == index and name not in outputs]
            self.stages.append([fresh, None, step, tuple(spent)])
        self.enter, self.hooks = with_queue(self.run, device)

    def __call__(self, *inputs: Any) -> list[Any]:
        self.enter(tensors := list(inputs))
        return tensors

    def run(self, _grid: Any, queue: int, tensors: list[Any]) -> None:
        """It turns the list of inputs into that of the outputs."""
        # The host's caches are often cold, and then each frame and object on the way to a launch costs 1 µs.
        tensors += self.blanks
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        enter, leave = self.hooks.launch_enter_hook, self.hooks.launch_exit_hook
        hooked = getattr(enter, "calls", enter) or getattr(leave, "calls", leave)  # by a profiler
        for stage in self.stages:
            fresh, lowered, step, spent = stage
            for slot, allocate in fresh:
                tensors[slot] = allocate()
                addresses[slot] = tensors[slot].data_ptr()
            if lowered and not hooked:
                start, fixed, flat, known, key, flatten, passed = lowered
                head, tail = known.get(key(addresses)) or flatten(addresses)
                if flat:
                    start(queue, *fixed, *head, *addresses[passed], *tail)
                else:
                    start(queue, *fixed, (*head, *addresses[passed], *tail))
            elif (launcher := step.run(self.slots, tensors)) and not lowered:
                stage[1] = step.lower(launcher, self.slots)
            for slot in spent:
                tensors[slot] = None
        tensors[:] = [tensors[slot] for slot in self.outputs]


# ============================================= problem/sizes.py =============================================
# A call's formula and sizes, and the layout of its planes.


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def power_of_two(value: int) -> int:
    """The least power of two that is at least `value`."""
    return 1 << (value - 1).bit_length()


class Variant(NamedTuple):
    """Which formula. The defaults are the leaderboard's."""

    incoming: bool = False
    gate_last: bool = False  # The output gate follows the output projection, as in real models.
    eps: float = 1e-5
    ieee: bool = False  # float32 throughout, instead of float16 operands
    output: torch.dtype = torch.float32
    add: bool = False  # The result is x plus the update.

    @property
    def target(self) -> str:
        """The name of the tensor that takes the result."""
        return "x" if self.add else "y"


class Planes(NamedTuple):
    """The layout of a [row, channel, batch element and column] array."""

    shape: tuple[int, int, int]
    strides: tuple[int, int, int]

    @property
    def elements(self) -> int:
        return self.shape[0] * self.shape[1] * self.shape[2]


class Window(NamedTuple):
    """A rectangle of positions."""

    row: int
    column: int
    rows: int
    columns: int


@dataclass(frozen=True)
class Problem:
    """x is a contiguous [batch, n, n, dim] of `dtype`, and by default the passes cover all of it."""

    batch: int
    n: int
    dim: int
    hidden: int
    dtype: torch.dtype
    variant: Variant
    biased: bool = False  # Some linear layer has a bias.
    recompute_gate: bool = False  # The finish computes the output gate from x, so none is stored.
    shard_rows: int | None = None  # x holds this many rows instead of n.
    part: Window | None = None  # The passes cover only this, of a batch of one.
    sides: range = range(2)  # Which of the two packed operands to project. The gate goes with the second.

    @property
    def operand(self) -> torch.dtype:
        """The dtype of the packed weights, and of what they multiply."""
        return torch.float32 if self.variant.ieee else torch.float16

    @property
    def plane_dtype(self) -> torch.dtype:
        """A bfloat16 result gets float32's range throughout."""
        return (
            torch.bfloat16
            if self.variant.output == torch.bfloat16 and not self.variant.ieee
            else self.operand
        )

    @property
    def height(self) -> int:
        return self.n if self.shard_rows is None else self.shard_rows

    @property
    def window(self) -> Window:
        return self.part or Window(0, 0, self.height, self.n)

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.window.columns, TILE)

    @property
    def tiles(self) -> int:
        """Runs of TILE positions in the window, over the whole batch."""
        return self.batch * self.window.rows * self.row_tiles

    @property
    def padded_dim(self) -> int:
        return round_up(self.dim, TILE)

    @property
    def padded_hidden(self) -> int:
        return round_up(self.hidden, TILE)

    @property
    def gates(self) -> int:
        return self.dim if self.variant.gate_last else self.hidden

    @property
    def stored_gates(self) -> int:
        return 0 if self.recompute_gate or 1 not in self.sides else round_up(self.gates, TILE)

    @property
    def operand_channels(self) -> int:
        return len(self.sides) * self.padded_hidden

    @property
    def projection_rows(self) -> int:
        """Rows of the packed projection: left and right with their gates, then the output gate."""
        return 4 * self.padded_hidden + round_up(self.gates, 2 * TILE)

    @property
    def planes(self) -> Planes:
        """What the first pass writes: left, then right, then the output gate."""
        return self.lay_out(self.operand_channels + self.stored_gates)

    @property
    def product(self) -> Planes:
        return self.lay_out(self.hidden)

    @property
    def plane_shape(self) -> tuple[int, int]:
        """The rows and the width of one channel, padding included."""
        # cuBLAS is several times slower unless sizes are multiples of 8, so there are spare rows. They are
        # never written, and what is computed from them lands in padding.
        return round_up(self.window.rows, 8), self.batch * self.row_tiles * TILE

    def lay_out(self, channels: int) -> Planes:
        rows, width = self.plane_shape
        # Keeping a row's channels together speeds up the first pass. Once planes are very large, spreading
        # each over the whole buffer costs the contraction more than that gains.
        together = rows <= 2048 or self.batch > 1
        return Planes(
            (rows, channels, width), (channels * width, width, 1) if together else (width, rows * width, 1)
        )


# ============================================ problem/tables.py =============================================
# The scratch tables that the packing kernel fills on every call, and that the passes read.


class Tables(NamedTuple):
    """Where each table lies in their buffer."""

    input_affine: Pointer  # [2, padded_dim]: the first LayerNorm's weight and bias
    # [projection_rows, padded_dim]. Runs of TILE value rows and their TILE gate rows, for left and then for
    # right; after them the output gate.
    projection: Pointer
    bias: Pointer  # [projection_rows]
    output: Pointer  # [padded_dim, padded_hidden]: the output projection
    output_affine: Pointer  # [2, padded_dim]: the scales of its rows, and its bias
    # [5, padded_hidden]: the product's scales; the second norm's weight and bias; left's and right's scales
    product_affine: Pointer
    mask: Pointer  # [batch, rows, padded columns]
    mask_amax: Pointer  # [batch, mask_shares]: the largest magnitude in each program's share of the mask
    mask_scale: Pointer  # [batch]. The projection writes this and the next.
    next_tile: Pointer  # [1]: the counter from which the Hopper finish deals out its tiles
    end: Pointer

    def named(self, *names: str) -> dict[str, Pointer]:
        return {name: getattr(self, name) for name in names}


def mask_shares(problem: Problem) -> int:
    return torch.sym_min(problem.height, MASK_SHARES)


def lay_out_tables(problem: Problem) -> Tables:
    rows, dim, hidden = problem.projection_rows, problem.padded_dim, problem.padded_hidden
    contents = {
        "input_affine": (2 * dim, torch.float32),
        "projection": (rows * dim, problem.operand),
        "bias": (rows, torch.float32),
        "output": (dim * hidden, problem.operand),
        "output_affine": (2 * dim, torch.float32),
        "product_affine": (5 * hidden, torch.float32),
        "mask": (problem.batch * problem.height * round_up(problem.n, TILE), torch.float32),
        "mask_amax": (problem.batch * mask_shares(problem), torch.float32),
        "mask_scale": (problem.batch, torch.float32),
        "next_tile": (1, torch.int32),
        "end": (0, torch.uint8),
    }
    pointers, offset = {}, 0
    for name, (count, dtype) in contents.items():
        pointers[name] = Pointer("tables", offset, dtype)
        offset = offset + round_up(count * dtype.itemsize, 1024)
    return Tables(**pointers)


def tables_buffer(problem: Problem) -> Buffer:
    return Buffer((lay_out_tables(problem).end.offset,), torch.uint8)


def window_tables(problem: Problem) -> Tables:
    """The tables from the problem's first side and from the corner of its window."""
    tables, window = lay_out_tables(problem), problem.window
    row = 2 * problem.padded_hidden * problem.sides.start
    return tables._replace(
        projection=tables.projection.plus(row * problem.padded_dim),
        bias=tables.bias.plus(row),
        mask=tables.mask.plus(window.row * round_up(problem.n, TILE) + window.column),
    )


# ============================================= problem/gemm.py ==============================================
# A batch of matrix products between planes.


class Operand(NamedTuple):
    """Matrices in planes: one for each batch element of each channel."""

    start: Pointer
    planes: Planes
    transposed: bool = False  # A product sums down their columns instead of along their rows.


class Gemm(NamedTuple):
    """out[i, j] sums left[i, k] * right[j, k] over k, with the indices of a transposed operand swapped.

    The padding of each row must be zeros. So must the spare rows, if just one operand is transposed.
    """

    left: Operand
    right: Operand
    out: Operand
    channels: int
    batch: int
    rows: int
    columns: int
    depth: int

    @property
    def operands(self) -> dict[str, Operand]:
        return {"left": self.left, "right": self.right, "out": self.out}

    def strides(self, operand: Operand) -> tuple[int, int]:
        """To the next matrix, and to the next row."""
        return operand.planes.strides[1] // self.batch, operand.planes.strides[0]


def operand_in(tensor: str, problem: Problem, channel: int = 0) -> Operand:
    """The projection's planes from a channel on."""
    start = Pointer(tensor, 0, problem.plane_dtype).plus(channel * problem.planes.strides[1])
    return Operand(start, problem.planes, problem.variant.incoming)


def product_gemm(problem: Problem, left: Operand, right: Operand) -> Gemm:
    """The contraction that gives the product in the problem's window."""
    out, window = Operand(Pointer("product", 0, problem.plane_dtype), problem.product), problem.window
    return Gemm(left, right, out, problem.hidden, problem.batch, window.rows, window.columns, problem.n)


# ============================================ kernels/configs.py ============================================
# One configuration for each implementation of a pass. Its type says which kernel runs.


Precision = Literal["ieee", "tf32", "tf32x3"]  # of products in float32


@dataclass(frozen=True)
class Config:
    pass_name: ClassVar[str]
    label: ClassVar[str] = "portable kernel"
    why: str = field(default="", kw_only=True, compare=False)  # what `explain` says after the label


@dataclass(frozen=True)
class Pack(Config):
    pass_name = "pack"
    rows: int  # of the weights, for each program
    dependent: bool = False  # It starts while the last kernel ends, and lets the next do so.


@dataclass(frozen=True)
class Project(Config):
    pass_name = "project"
    positions: int
    channels: int
    chunk: int  # columns of x in one product
    warps: int
    stages: int = 1
    precision: Precision = "ieee"


@dataclass(frozen=True)
class HopperProject(Config):
    pass_name, label = "project", "Hopper kernel"
    num_sms: int
    warpgroups: int  # that multiply
    registers: int  # for each of their threads
    piece_rows: int  # positions in a piece of x
    row_threads: int  # that normalise one position
    x_stages: int  # pieces
    weight_stages: int  # of 128 rows by 64 columns
    staging: int  # blocks on their way out, for each warpgroup


@dataclass(frozen=True)
class Contract(Config):
    pass_name = "contract"
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    precision: Precision = "ieee"


@dataclass(frozen=True)
class HopperContract(Config):
    pass_name, label = "contract", "Hopper kernel"
    num_sms: int


@dataclass(frozen=True)
class CublasContract(Config):
    pass_name, label = "contract", "cuBLAS"
    otherwise: Contract  # once the user has told cuBLAS to accumulate in float16


@dataclass(frozen=True)
class Finish(Config):
    pass_name = "finish"
    positions: int
    outputs: int
    warps: int
    stages: int = 1
    precision: Precision = "ieee"


@dataclass(frozen=True)
class HopperFinish(Config):
    """Counts are of blocks that are 64 wide."""

    pass_name, label = "finish", "Hopper kernel"
    num_sms: int
    warpgroups: int  # 2, or else 1 in each of two programs that share an SM
    plane_stages: int  # for the product, and then any stored gate
    x_stages: int  # if the gate is computed from x
    staging: int
    weight_stages: int
    parked: int  # of the normalised product, for which there are no registers


AnyContract = Contract | HopperContract | CublasContract


class Kernels(NamedTuple):
    pack: Pack
    project: Project | HopperProject
    contract: AnyContract
    finish: Finish | HopperFinish


# ========================================== kernels/heuristics.py ===========================================
# Which kernel serves each pass, and with what tiles: rules measured on an H100, with no run-time tuning.


KIB = 1024
BLOCK_BYTES = 8 * KIB  # 64 by 64 in 16 bits
HOPPER_SMEM = 226 * KIB  # less barriers and the like


def choose_kernels(problem: Problem, support: Support) -> tuple[Problem, Kernels]:
    """The kernels, and the problem with `recompute_gate` decided."""
    contract = choose_contract(problem, support, problem.plane_dtype)
    if support.family != "hopper" or hopper_obstacle(problem):
        why = f"because {support.reason or hopper_obstacle(problem)}"
        pack, project = (
            Pack(TILE if support.family == "interpreter" else 4),
            portable_project(problem, support),
        )
        return problem, Kernels(
            pack, replace(project, why=why), contract, portable_finish(problem, support, why)
        )
    last: Finish | HopperFinish
    if problem.hidden % 64 or problem.hidden > 384:
        last = portable_finish(problem, support, "because the Hopper kernel has no room for these widths")
    else:
        # Reading x again costs no more than storing the gate, unless x is wider than the gate. A product of
        # more than 256 channels stays in the ring that a stored gate would need.
        recompute = problem.variant.gate_last or problem.dim <= 128 or problem.hidden > 256
        problem = replace(problem, recompute_gate=recompute)
        last = hopper_finish(problem, support.num_sms)
    return problem, Kernels(Pack(4, dependent=True), hopper_project(problem, support.num_sms), contract, last)


def full_precision(support: Support) -> Precision:
    """Three TF32 products are as accurate as one in float32, and are several times faster."""
    return "tf32x3" if support.tf32 else "ieee"


def hopper_obstacle(problem: Problem) -> str:
    """Why the Hopper kernels cannot serve a problem, if they cannot."""
    if problem.variant.ieee:
        return "the Hopper kernels have no full float32 mode"
    if torch.float64 in (problem.dtype, problem.variant.output):
        return "the Hopper kernels take no float64"
    if problem.dim % 64 or problem.dim > 384:  # A tile of x has to fit a warpgroup's registers.
        return f"the Hopper kernels need a dim that is a multiple of 64 up to 384, not {problem.dim}"
    return ""


def hopper_project(problem: Problem, num_sms: int) -> HopperProject:
    chunks, row_bytes = problem.dim // 64, problem.dim * problem.dtype.itemsize
    steps = ceil_div(2 * problem.operand_channels + problem.stored_gates, 128)
    warpgroups, registers = (3, 128) if chunks <= 2 else (2, 176 if chunks <= 4 else 192)
    piece_rows = 64 if chunks == 1 else 16
    pieces = max(2, min(8, 32 * KIB // (piece_rows * row_bytes)))
    free = HOPPER_SMEM - steps * 512 * problem.biased - pieces * piece_rows * row_bytes
    free -= (chunks + warpgroups) * BLOCK_BYTES
    stages = min(steps * chunks, free // (2 * BLOCK_BYTES))  # A deep ring matters most.
    staging = 1 + (free - stages * 2 * BLOCK_BYTES >= warpgroups * BLOCK_BYTES)
    threads = 8 if chunks <= 4 else 16
    return HopperProject(num_sms, warpgroups, registers, piece_rows, threads, pieces, stages, staging)


def hopper_finish(problem: Problem, num_sms: int) -> HopperFinish:
    """The first rings that leave room for all the weights, or failing that for enough of them to cycle."""
    chunks, blocks = problem.dim // 64, problem.hidden // 64
    weights = chunks * (blocks + problem.gates // 64 * problem.recompute_gate)
    parked, tables = max(0, chunks * problem.recompute_gate + blocks - 8), 256 * (5 * chunks + 3 * blocks + 2)
    x_bytes, y_bytes = (64 * 64 * dtype.itemsize for dtype in (problem.dtype, problem.variant.output))
    rings = [(2, 0, 2), (2, 0, 1)]  # (plane_stages, x_stages, staging)
    if problem.recompute_gate:
        rings = [*itertools.product((min(max(2, blocks), 4), 2), (max(2, chunks), 2), (2, 1)), (2, 1, 1)]
    why = "computing the output gate from x" if problem.recompute_gate else ""
    # Two programs to an SM overlap better than the two warpgroups of one, but each needs all the weights.
    attempts = (1, weights, rings[:2]), (2, weights if weights <= 12 else 8, rings), (2, 2, rings[-1:])
    for groups, enough, tried in attempts:
        for planes, x, staging in tried:
            each = (planes + parked) * BLOCK_BYTES + x * x_bytes + staging * y_bytes
            if (room := (groups * (HOPPER_SMEM // 2 - each) - tables) // BLOCK_BYTES) >= enough:
                return HopperFinish(num_sms, groups, planes, x, staging, min(weights, room), parked, why=why)
    raise AssertionError(f"no rings fit {problem}")


def portable_project(problem: Problem, support: Support) -> Project:
    dim = problem.padded_dim
    chunk = 64 if dim % 128 else 128
    roomy = support.smem_bytes >= 160 * KIB
    if problem.variant.ieee:
        positions = 64 if dim <= 128 else 32 if dim <= 256 else 16
        return Project(positions, max(32, positions), 64, warps=4, precision=full_precision(support))
    if dim <= 128:
        return Project(128, 64, chunk, warps=8, stages=1 + roomy)
    if dim <= 768 and roomy:
        return Project(64, 128, chunk, warps=4 if dim <= 384 else 8)
    return Project(32 if dim <= 512 or roomy else 16, 64, chunk, warps=4)


def choose_contract(problem: Problem, support: Support, dtype: torch.dtype) -> AnyContract:
    """For planes of this dtype, in either pass."""
    if dtype == torch.float32:  # Whether torch.bmm keeps to float32 depends on a global setting.
        return Contract(
            64,
            64,
            32,
            warps=4,
            stages=2,
            precision=full_precision(support),
            why="because cuBLAS might use TF32",
        )
    # The leaderboard's host is cold, and so cuBLAS's slow launch counts for longer than in a model.
    longest = 128 if support.family != "hopper" else 256 if problem.variant.gate_last else 512
    side, why = 64 if problem.n <= 128 else 128, f"which is faster up to N = {longest}"
    ours = Contract(side, side, 64, warps=4, stages=3, why=why)
    if support.family == "interpreter":
        return replace(ours, why=f"because {support.reason}")
    if problem.n > longest:
        return CublasContract(ours, why=f"which is faster above N = {longest}")
    return HopperContract(support.num_sms, why=why) if support.family == "hopper" else ours


def portable_finish(problem: Problem, support: Support, why: str) -> Finish:
    row_bytes = problem.padded_hidden * problem.operand.itemsize
    most = 512 if support.smem_bytes >= 160 * KIB else 256
    side = 64 if row_bytes <= most else 32 if row_bytes <= 2 * most else 16
    stages = 3 if problem.dim > 128 and row_bytes <= 256 and not problem.variant.ieee else 1
    return Finish(side, side, 4, stages, full_precision(support) if problem.variant.ieee else "ieee", why=why)


# =========================================== kernels/launches.py ============================================
# From a configuration to its launch: the portable kernels and cuBLAS.
#
# The tensors are named "x", "mask", "tables", "product" and "y", and the weights as in `Weights`.


@functools.singledispatch
def plan_pass(config: Config, *work: Any) -> Step:
    """Every implementation of a pass takes the same `work`."""
    raise TypeError(f"{config} has no kernel here")


def point_at_weights(weights: Weights, swap: bool = False) -> dict[str, Pointer]:
    """The weights where they lie. With `swap`, left and right change places."""
    pointers = {name: Pointer(name) for name in Weights._fields}
    for part in ("", "_gate", "_bias", "_gate_bias"):
        left, right = f"left{part}", f"right{part}"
        if weights.right is None and (both := getattr(weights, left)) is not None:
            pointers[right] = Pointer(left, both.nbytes // 2, both.dtype)
        if swap:
            pointers[left], pointers[right] = pointers[right], pointers[left]
    return pointers


def window_corner(problem: Problem, result: bool = False) -> Pointer:
    """The corner of the window in x, or in the result."""
    tensor = problem.variant.target if result else "x"
    start = Pointer(tensor, 0, problem.variant.output if result else problem.dtype)
    return start.plus((problem.window.row * problem.n + problem.window.column) * problem.dim)


def window_arguments(problem: Problem) -> dict[str, Any]:
    """What every project and finish takes."""
    window = problem.window
    return {"n": problem.n, "rows": window.rows, "columns": window.columns, "eps": problem.variant.eps}


def project_arguments(problem: Problem) -> dict[str, Any]:
    tables = window_tables(problem)
    named = tables.named("input_affine", "mask", "mask_amax", "mask_scale")
    named |= {"x": window_corner(problem), "bias": tables.bias if problem.biased else NOTHING}
    return window_arguments(problem) | named | {"shares": mask_shares(problem)}


def finish_arguments(problem: Problem) -> dict[str, Any]:
    return window_arguments(problem) | lay_out_tables(problem).named(
        "output_affine", "product_affine", "mask_scale"
    )


@plan_pass.register
def plan_pack(config: Pack, problem: Problem, weights: Weights, strides: Sequence[int], swap: bool) -> Launch:
    """For weights stored as these are, and a mask with these strides or None."""
    tables = lay_out_tables(problem)
    arguments = dict(
        **point_at_weights(weights, swap),
        **tables.named(
            "input_affine", "projection", "bias", "output", "output_affine", "product_affine", "mask_amax"
        ),
        **dict(zip(("batch_stride", "row_stride", "column_stride"), strides, strict=True)),
        mask=Pointer("mask"),
        packed_mask=tables.mask,
        n=problem.n,
        height=problem.height,
        shares=mask_shares(problem),
        limit=math.sqrt(HALF_RANGE / problem.n),  # n products of two such values still fit.
        DIM=problem.dim,
        HIDDEN=problem.hidden,
        GATE_LAST=problem.variant.gate_last,
        SPAN=power_of_two(max(problem.padded_dim, problem.padded_hidden)),
        ROWS=config.rows,
        DEPENDENT=config.dependent,
    )
    weight_rows = problem.projection_rows - 3 * problem.padded_hidden + problem.padded_dim
    programs = weight_rows // config.rows + problem.batch * mask_shares(problem)
    return Launch(pack_kernel, programs, arguments, {"launch_pdl": True} if config.dependent else {})


@plan_pass.register
def plan_project(config: Project, problem: Problem, planes: str) -> Launch:
    arguments = dict(
        **project_arguments(problem),
        planes=Pointer(planes, 0, problem.plane_dtype),
        weights=window_tables(problem).projection,
        row_stride=problem.planes.strides[0],
        channel_stride=problem.planes.strides[1],
        DIM=problem.dim,
        OPERANDS=problem.operand_channels,
        GATES=problem.stored_gates,
        CHUNK=config.chunk,
        POSITIONS=config.positions,
        CHANNELS=math.gcd(config.channels, problem.operand_channels, problem.stored_gates),
        PRECISION=config.precision,
    )
    options = {"num_warps": config.warps, "num_stages": config.stages}
    programs = problem.batch * ceil_div(problem.tiles // problem.batch * TILE, config.positions)
    return Launch(project_kernel, programs, arguments, options)


def loop_count(count: int) -> object:
    """Before Triton 3.7, the interpreter cannot loop up to an ordinary argument under NumPy 2.4."""
    return tl.constexpr(count) if interpreting() else count


@plan_pass.register
def plan_contract(config: Contract, gemm: Gemm) -> Launch:
    arguments: dict[str, Any] = dict(
        rows=gemm.rows,
        columns=gemm.columns,
        depth=gemm.depth,
        steps=loop_count(ceil_div(gemm.depth, config.depth)),
        LEFT_TRANSPOSED=gemm.left.transposed,
        RIGHT_TRANSPOSED=gemm.right.transposed,
        PRECISION=config.precision,
        ROWS=config.rows,
        COLUMNS=config.columns,
        DEPTH=config.depth,
    )
    for name, operand in gemm.operands.items():
        step, stride = gemm.strides(operand)
        arguments |= {name: operand.start, f"{name}_step": step, f"{name}_stride": stride}
    per_matrix = ceil_div(gemm.rows, config.rows) * ceil_div(gemm.columns, config.columns)
    options = {"num_warps": config.warps, "num_stages": config.stages}
    return Launch(contract_kernel, gemm.channels * gemm.batch * per_matrix, arguments, options)


@plan_pass.register
def plan_cublas(config: CublasContract, gemm: Gemm) -> HostStep:
    """Each buffer must begin its storage."""
    count, rows, columns = gemm.channels * gemm.batch, round_up(gemm.rows, 8), round_up(gemm.columns, 8)
    # A sum down both operands must stop short of the spare rows.
    depth = gemm.depth if gemm.left.transposed and gemm.right.transposed else round_up(gemm.depth, 8)

    def view(operand: Operand, height: int, width: int, turned: bool) -> tuple[Any, ...]:
        step, stride = gemm.strides(operand)
        return (
            (count, height, width),
            (step, 1, stride) if turned else (step, stride, 1),
            operand.start.element,
        )

    a = view(gemm.left, rows, depth, gemm.left.transposed)
    b = view(gemm.right, depth, columns, not gemm.right.transposed)
    c = view(gemm.out, rows, columns, False)
    names, settings = [operand.start.tensor for operand in gemm.operands.values()], torch.backends.cuda.matmul
    ours = functools.cache(
        lambda device: LaunchList([plan_pass(config.otherwise, gemm)], names, {}, (), device)
    )

    def contract(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
        if settings.allow_fp16_accumulation:
            ours(out.device)(left, right, out)
        else:
            torch.bmm(left.as_strided(*a), right.as_strided(*b), out=out.as_strided(*c))

    return HostStep(contract, names)


@plan_pass.register
def plan_finish(config: Finish, problem: Problem, planes: str) -> Launch:
    arguments = dict(
        **finish_arguments(problem),
        product=Pointer("product", 0, problem.plane_dtype),
        gate=operand_in(planes, problem, problem.operand_channels).start,
        y=window_corner(problem, result=True),
        weights=lay_out_tables(problem).output,
        product_stride=problem.product.strides[0],
        gate_stride=problem.planes.strides[0],
        product_channel_stride=problem.product.strides[1],
        gate_channel_stride=problem.planes.strides[1],
        DIM=problem.dim,
        HIDDEN=problem.hidden,
        HIDDEN_SPAN=power_of_two(problem.padded_hidden),
        POSITIONS=config.positions,
        OUTPUTS=math.gcd(config.outputs, problem.padded_dim),
        GATE_LAST=problem.variant.gate_last,
        ADD=problem.variant.add,
        PRECISION=config.precision,
    )
    options = {"num_warps": config.warps, "num_stages": config.stages}
    return Launch(finish_kernel, problem.tiles * TILE // config.positions, arguments, options)


# ======================================== kernels/hopper/launches.py ========================================
# From a configuration to its launch: the Hopper kernels.

if has_gluon():

    def describe(
        start: Pointer, shape: Sequence[int], strides: Sequence[int], block: Sequence[int]
    ) -> Descriptor:
        """The array at `start`, moved in swizzled blocks."""

        def build(base: torch.Tensor) -> TensorDescriptor:
            layout = gl.NVMMASharedLayout(128, 8 * base.element_size(), len(shape))
            return TensorDescriptor(base, list(shape), list(strides), list(block), layout)

        return Descriptor(start, build)

    def describe_matrix(start: Pointer, rows: int, columns: int, block_rows: int) -> Descriptor:
        return describe(start, (rows, columns), (columns, 1), (block_rows, 64))

    def describe_planes(start: Pointer, planes: Planes, positions: int = 64) -> Descriptor:
        """Strides must grow outwards, so planes that keep each channel whole are described as one long row."""
        (rows, channels, width), (_, stride, _) = planes
        shape, strides = (
            planes if stride == width else ((1, channels, rows * width), (channels * stride, stride, 1))
        )
        return describe(start, shape, strides, (1, 64, positions))

    def tile_arguments(problem: Problem, positions: int) -> dict[str, Any]:
        (row_step, stride, _), window = problem.product.strides, problem.window
        tiles, next_tile = (
            problem.batch * window.rows * ceil_div(window.columns, positions),
            lay_out_tables(problem).next_tile,
        )
        return {"tiles": tiles, "next_tile": next_tile, "row_step": row_step if row_step < stride else 0}

    def describe_pairs(start: Pointer, problem: Problem, positions: int) -> Descriptor:
        """The window of x or of the result."""
        shape = (problem.batch * problem.window.rows, problem.window.columns, problem.dim)
        return describe(start, shape, (problem.n * problem.dim, problem.dim, 1), (1, positions, 64))

    @plan_pass.register
    def plan_hopper_project(config: HopperProject, problem: Problem, planes: str) -> Launch:
        chunks, steps = problem.dim // 64, ceil_div(2 * problem.operand_channels + problem.stored_gates, 128)
        arguments = dict(
            **project_arguments(problem),
            weights=describe_matrix(window_tables(problem).projection, steps * 128, problem.dim, 128),
            planes=describe_planes(Pointer(planes, 0, problem.plane_dtype), problem.planes),
            **tile_arguments(problem, 64),
            CHUNKS=chunks,
            PAIRS=problem.operand_channels // 64,
            GATES=problem.stored_gates // 64,
            WARPGROUPS=config.warpgroups,
            REGISTERS=config.registers,
            PIECE_ROWS=config.piece_rows,
            ROW_THREADS=config.row_threads,
            X_STAGES=config.x_stages,
            WEIGHT_STAGES=min(config.weight_stages, steps * chunks),  # One side alone has fewer steps.
            STAGING=config.staging,
        )
        options = {"num_warps": 4, "maxnreg": 128 if config.warpgroups == 2 else 96, "launch_pdl": True}
        return Launch(project_hopper_kernel, min(config.num_sms, problem.tiles), arguments, options)

    @plan_pass.register
    def plan_hopper_contract(config: HopperContract, gemm: Gemm) -> Launch:
        """For planes that keep a row's channels together."""
        matrices, arguments = gemm.channels * gemm.batch, dict[str, Any]()
        for name, operand in gemm.operands.items():
            (step, stride), (lines, block) = (
                gemm.strides(operand),
                (gemm.columns, 256) if name == "right" else (gemm.rows, 64),
            )
            rows, box = (gemm.depth, (64, block)) if operand.transposed else (lines, (block, 64))
            arguments[name] = describe(operand.start, (rows, matrices * step), (stride, 1), box)
            arguments[f"{name}_step"] = step
        tiles = matrices * ceil_div(gemm.rows, 128) * ceil_div(gemm.columns, 256)
        arguments |= {"tiles": tiles, "rows": gemm.rows, "columns": gemm.columns, "depth": gemm.depth}
        arguments |= {"LEFT_TRANSPOSED": gemm.left.transposed}
        return Launch(
            contract_hopper_kernel,
            min(config.num_sms, tiles),
            arguments,
            {"num_warps": 4, "maxnreg": 168, "launch_pdl": True},
        )

    @plan_pass.register
    def plan_hopper_finish(config: HopperFinish, problem: Problem, planes: str) -> Launch:
        tables, gate_row, variant = lay_out_tables(problem), 4 * problem.hidden, problem.variant
        chunks, blocks, positions = problem.dim // 64, problem.hidden // 64, 64 * config.warpgroups
        if problem.recompute_gate:
            gate_source = describe_pairs(window_corner(problem), problem, positions)
        else:
            rows, width = problem.plane_shape
            stored = problem.planes._replace(shape=(rows, problem.gates, width))
            gate_source = describe_planes(
                operand_in(planes, problem, problem.operand_channels).start, stored, positions
            )
        cycling = config.weight_stages < chunks * (blocks + problem.gates // 64 * problem.recompute_gate)
        rings = {name: count for name, count in vars(config).items() if name in FinishShape._fields}
        arguments: dict[str, Any] = dict(
            **finish_arguments(problem) | tile_arguments(problem, positions) | tables.named("input_affine"),
            product=describe_planes(Pointer("product", 0, problem.plane_dtype), problem.product, positions),
            gate_source=gate_source,
            y=describe_pairs(window_corner(problem, result=True), problem, positions),
            weights=describe_matrix(tables.output, problem.dim, problem.hidden, 64),
            gate_weights=describe_matrix(
                tables.projection.plus(gate_row * problem.dim), problem.gates, problem.dim, 64
            ),
            gate_bias=tables.bias.plus(gate_row),
            SHAPE=FinishShape(
                chunks, blocks, variant.gate_last, problem.biased, variant.add, cycling, **rings
            ),
        )
        options = {
            "num_warps": 4 * config.warpgroups,
            "maxnreg": 168 if config.warpgroups > 1 else 128,
            "launch_pdl": True,
        }
        programs = min(config.num_sms * 2 // config.warpgroups, arguments["tiles"])
        return Launch(finish_hopper_kernel, programs, arguments, options)


# ============================================ forward/passes.py =============================================
# The passes, in order. The whole, chunked and sharded schedules all run them.


INPUTS = ("x", "mask", *Weights._fields)


class Block(NamedTuple):
    """A part of the result, and what it takes."""

    projections: Mapping[str, Problem]  # by the name of their planes; the last one covers the block
    gemm: Gemm


class Schedule(NamedTuple):
    problem: Problem
    blocks: Sequence[Block]
    swap: bool = False  # Right is packed first, and left second.
    after: Mapping[str, Sequence[Step]] = {}  # what follows the pass that writes a buffer


def pass_buffers(problem: Problem) -> dict[str, Buffer]:
    """What the passes write for a problem, apart from the result."""
    return {
        "tables": tables_buffer(problem),
        "planes": Buffer((problem.planes.elements,), problem.plane_dtype),
        "product": Buffer((problem.product.elements,), problem.plane_dtype),
    }


def result_buffer(problem: Problem, x: torch.Tensor) -> dict[str, Buffer]:
    return {} if problem.variant.add else {"y": Buffer(tuple(x.shape), problem.variant.output)}


def is_dense(x: torch.Tensor) -> bool:
    """Whether the kernels can read x where it lies."""
    return x.is_contiguous() and not x.data_ptr() % 16


def packed_densely(x: torch.Tensor) -> torch.Tensor:
    return x if is_dense(x) else x.clone(memory_format=torch.contiguous_format)


# ============================================= forward/whole.py =============================================
# The ordinary schedule: all of x at once.


def whole_schedule(problem: Problem) -> Schedule:
    left, right = operand_in("planes", problem), operand_in("planes", problem, problem.padded_hidden)
    return Schedule(problem, [Block({"planes": problem}, product_gemm(problem, left, right))])


def plan_whole(
    problem: Problem,
    kernels: Kernels,
    x: torch.Tensor,
    weights: Weights,
    mask_strides: Sequence[int],
    saved: Sequence[str] = (),
) -> LaunchList:
    """Called with INPUTS. It returns the result, and then the `saved` buffers."""
    steps = passes(whole_schedule(problem), kernels, weights, mask_strides)
    buffers = pass_buffers(problem) | result_buffer(problem, x)
    return LaunchList(steps, INPUTS, buffers, (problem.variant.target, *saved), x.device)


# ================================================= naive.py =================================================
# The formula in plain PyTorch: read this first. It also serves machines that cannot run the kernels.


def naive_update(
    x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant
) -> torch.Tensor:
    """The update of x, [..., N, N, dim], computed in x's dtype."""
    weights = weights_as(weights, x.dtype)
    normed, left, right = naive_project(x, mask, weights, variant)
    return naive_finish(naive_contract(left, right, variant), normed, weights, variant)


def weights_as(weights: Weights, dtype: torch.dtype) -> Weights:
    return Weights._make(None if weight is None else weight.to(dtype) for weight in weights)


def naive_project(
    x: torch.Tensor, mask: torch.Tensor | None, w: Weights, variant: Variant
) -> tuple[torch.Tensor, ...]:
    """Normalised x, left and right."""
    keep = 1.0 if mask is None else mask.to(x.dtype).unsqueeze(-1)
    normed = layer_norm(x, w.norm_weight.shape, w.norm_weight, w.norm_bias, variant.eps)
    left = linear(normed, w.left, w.left_bias) * keep
    left = left * linear(normed, w.left_gate, w.left_gate_bias).sigmoid()
    if w.right is None or w.right_gate is None:
        return normed, *left.chunk(2, -1)
    right = linear(normed, w.right, w.right_bias) * keep
    return normed, left, right * linear(normed, w.right_gate, w.right_gate_bias).sigmoid()


def naive_contract(left: torch.Tensor, right: torch.Tensor, variant: Variant) -> torch.Tensor:
    return torch.einsum("...kih,...kjh->...ijh" if variant.incoming else "...ikh,...jkh->...ijh", left, right)


def naive_finish(z: torch.Tensor, normed: torch.Tensor, w: Weights, variant: Variant) -> torch.Tensor:
    z = layer_norm(z, w.out_norm_weight.shape, w.out_norm_weight, w.out_norm_bias, variant.eps)
    gate = linear(normed, w.out_gate, w.out_gate_bias).sigmoid()
    if variant.gate_last:
        return linear(z, w.out, w.out_bias) * gate
    return linear(z * gate, w.out, w.out_bias)


# =========================================== dispatch/pytorch.py ============================================
# Plain PyTorch, for calls that the kernels cannot serve.


def without_autocast(x: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    device = x.device.type
    casting = device != "meta" and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if casting else contextlib.nullcontext()


def wide_dtype(x: torch.Tensor, variant: Variant) -> torch.dtype:
    """float32 at least, since float16 overflows in the contraction long before the result would."""
    if variant.ieee and x.is_cuda:  # Whether float32 products use TF32 depends on a global setting.
        return torch.float64
    return torch.promote_types(x.dtype, torch.float32)


def in_pytorch(
    variant: Variant, x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors
) -> torch.Tensor:
    with without_autocast(x):
        update = naive_update(x.to(wide_dtype(x, variant)), mask, Weights._make(weights), variant)
        return (update + x if variant.add else update).to(variant.output).contiguous()


# ============================================ dispatch/checks.py ============================================
# What is refused, before anything is launched.


MAX_DIM = 1024
MAX_HIDDEN = 512
MAX_POSITIONS = 2**30
"""The kernels count positions in 32 bits, and elements in 64."""
MAX_WIDTH = 2**19
"""cuBLAS takes the distance between a plane's rows, which spans the batch and all channels, in 32 bits."""
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_tensor(name: str, value: object, device: torch.device | None = None) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is {type(value).__name__}; expected a torch.Tensor")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor; expected a dense one")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}; expected {device}, where x is")
    return value


def check_floats(name: str, value: object, device: torch.device | None = None) -> torch.Tensor:
    tensor = check_tensor(name, value, device)
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected float32, bfloat16, float16 or float64")
    return tensor


def check_weight(name: str, value: object, shape: Sequence[int], device: torch.device) -> None:
    got = check_floats(name, value, device).shape
    if got != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(got)}; expected {tuple(shape)}")


def check_fit(x: torch.Tensor, dim: int, weights: Sequence[torch.Tensor]) -> None:
    """x is to blame where the weights agree against it."""
    if x.shape[-1] != dim:
        raise ValueError(f"x has shape {tuple(x.shape)}; expected a last size of {dim}, as in the weights")
    if all(x.device != weight.device == weights[0].device for weight in weights):
        raise ValueError(f"x is on {x.device}; expected {weights[0].device}, where the weights are")


def check_mask(value: object, x: torch.Tensor) -> None:
    if value is None:
        return
    mask = check_tensor("mask", value, x.device)
    if mask.is_complex() or mask.is_quantized or (mask.is_floating_point() and mask.dtype not in FLOATS):
        raise TypeError(
            f"mask has dtype {mask.dtype}; expected bool, an integer, or a float of 16 bits or more"
        )
    target = x.shape[:-1]
    pairs = zip(reversed(mask.shape), reversed(target), strict=False)
    if mask.dim() > len(target) or any(size != 1 and size != wanted for size, wanted in pairs):
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}; expected one that broadcasts to {tuple(target)}"
        )


def check_sizes(x: torch.Tensor, hidden: int, hidden_source: str) -> None:
    """x ends in [N, N, dim], and everything is within the kernels' limits."""
    *_, rows, columns, dim = x.shape
    if rows != columns:
        raise ValueError(f"x has shape {tuple(x.shape)}, which is {rows} by {columns}; expected a square")
    if not 1 <= dim <= MAX_DIM:
        raise ValueError(f"x has dim {dim}; expected 1 to {MAX_DIM}")
    if not 1 <= hidden <= MAX_HIDDEN:
        raise ValueError(f"{hidden_source} gives a hidden width of {hidden}; expected 1 to {MAX_HIDDEN}")
    width = math.prod(x.shape[:-3]) * round_up(columns, TILE)
    if width > MAX_WIDTH or width * rows > MAX_POSITIONS:
        raise ValueError(
            f"x has shape {tuple(x.shape)}; expected batch * N at most {MAX_WIDTH} and batch * N * N at most "
            f"{MAX_POSITIONS}, with N rounded up to a multiple of {TILE}"
        )


# =========================================== dispatch/decision.py ===========================================
# The one decision: which path a checked call takes, with which kernels, and why.


PATHS = {
    "hopper": "its Hopper kernels",
    "portable": "its portable kernels",
    "interpreter": "Triton's interpreter",
    "pytorch": "plain PyTorch",
}
WIDEST_GRADIENTS = 256


class Decision(NamedTuple):
    path: Family
    reason: str  # why it is not the fastest path
    surprising: bool  # The caller did not ask for that, and is warned.
    problem: Problem
    support: Support
    kernels: Kernels | None  # None for plain PyTorch
    gradients: bool


def decide(x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant) -> Decision:
    """It depends on the tensors' signatures, the machine and TRIMUL_KERNELS, and changes nothing."""
    tensors = (x, mask, *weights)
    problem, support = describe_problem(x, weights, variant), allowed_support(x.device)
    gradients, empty = wants_gradients(tensors), not problem.batch * problem.n
    reason = formula_obstacle(x, mask, weights, variant) or ("x is empty" if empty else "")
    if reason := reason or (support.reason if support.family == "pytorch" else memory_obstacle(tensors)):
        return Decision("pytorch", reason, not empty, problem, support, None, gradients)
    problem, kernels = choose_kernels(problem, support)
    reason = support.reason or hopper_obstacle(problem)
    path = "portable" if reason and support.family == "hopper" else support.family
    surprising = bool(support.reason or (reason and not variant.ieee))
    return Decision(path, reason, surprising, problem, support, kernels, gradients)


def describe_problem(x: torch.Tensor, weights: Weights, variant: Variant) -> Problem:
    biased = any(getattr(weights, field) is not None for field in Weights._field_defaults)
    return Problem(
        math.prod(x.shape[:-3]), x.shape[-2], x.shape[-1], weights.out.shape[1], x.dtype, variant, biased
    )


def allowed_support(device: torch.device) -> Support:
    """What the device can run, unless TRIMUL_KERNELS asks for less."""
    asked = os.environ.get("TRIMUL_KERNELS", "")
    if asked not in ("", "portable", "pytorch"):
        raise ValueError(f"TRIMUL_KERNELS is {asked!r}; expected 'portable', 'pytorch' or nothing")
    if asked == "pytorch":
        return Support("pytorch", "TRIMUL_KERNELS is pytorch")
    support = find_support(device)
    if asked and support.family == "hopper":
        return replace(support, family="portable", reason="TRIMUL_KERNELS is portable")
    return support


def formula_obstacle(x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant) -> str:
    """Why a call needs plain PyTorch on any machine, if it does. A tracer can follow this."""
    if variant.gate_last and x.dtype == torch.float64:
        return "x is float64, and the kernels compute in float32"
    if is_transformed((x, mask, *weights)):
        return "the kernels cannot serve torch.func or forward-mode differentiation"
    if not wants_gradients((x, mask, *weights)):
        return ""
    if not variant.gate_last:
        return "custom_kernel was asked for gradients; without them, use torch.no_grad()"
    if wants_gradients((mask,)):
        return "the mask needs a gradient"
    if x.shape[-1] > WIDEST_GRADIENTS or weights.out.shape[1] > WIDEST_GRADIENTS:
        return f"the kernels for gradients take a dim and a hidden width of up to {WIDEST_GRADIENTS}"
    return ""


def memory_obstacle(tensors: Iterable[torch.Tensor | None]) -> str:
    kinds = [type(tensor).__name__ for tensor in tensors if tensor is not None and is_virtual(tensor)]
    return f"a {kinds[0]} among the arguments does not hold its values in plain memory" if kinds else ""


def is_virtual(tensor: torch.Tensor) -> bool:
    """Whether its values are other than those at its address, as for a wrapper or a lazy negation."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or tensor.is_neg():
        return True
    try:
        return tensor.numel() > 0 and not tensor.data_ptr()  # as for a tensor that only stands for zeros
    except RuntimeError:  # It has no storage.
        return True


def wants_gradients(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Inference mode records none even if they are switched on. torch.compile cannot ask about it."""
    wanted = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    return wanted and (torch.compiler.is_dynamo_compiling() or not torch.is_inference_mode_enabled())


# ============================================ dispatch/cache.py =============================================
# A plan is built once for each signature: the types, shapes, strides, dtypes and devices of a call.


Plan = Callable[[torch.Tensor, torch.Tensor | None, Tensors], Any]
"""Called with (x, mask, weights)."""
Built = TypeVar("Built")

PLANS: dict[Hashable, tuple[Callable[..., bool], Any, Any]] = {}
"""(guard, forward_level, plan) by signature. The latest is kept by options, and by options and shape, too."""
UNKNOWN: Any = lambda *tensors: False, None, None
IS_NESTED = itertools.repeat("is_nested"), itertools.repeat(False)
MAX_PLANS = 8192
MALFORMED = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)
"""What looking up a plan may raise for arguments that the checks would refuse."""


def find_plan(options: Hashable, tensors: tuple[Any, ...], build: Callable[..., Built], *call: Any) -> Built:
    """What `build(*call)` gave for these options and tensors of this signature, x first."""
    if True in map(getattr, tensors, *IS_NESTED):  # A guard would abort the process.
        raise TypeError("an argument is a nested tensor; expected a dense one")
    guard, level, plan = PLANS.get(options, UNKNOWN)
    if level == forward_level() and guard(*tensors):
        return plan
    guard, level, plan = entry = PLANS.get(key := (options, tensors[0].shape), UNKNOWN)
    if not (level == forward_level() and guard(*tensors)):
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), is_transformed(tensors)
        signature = key, modes, *map(signature_of, tensors)
        plan = PLANS.get(signature, UNKNOWN)[2] or build(*call)
        if len(PLANS) >= MAX_PLANS:
            PLANS.clear()
        guard = UNKNOWN[0] if memory_obstacle(tensors) else make_guard(tensors)  # It is blind to storage.
        PLANS[signature] = PLANS[key] = entry = guard, forward_level(), plan
    PLANS[options] = entry
    return plan


def signature_of(t: torch.Tensor | None) -> Hashable:
    return t is not None and (type(t), t.shape, t.stride(), t.dtype, t.device, t.requires_grad, is_virtual(t))


# ============================================ dispatch/plans.py =============================================
# From a decision to its plan.


WARNED: set[tuple[str, str]] = set()


def warn_once(path: str, reason: str, level: int) -> None:
    """`level` is the caller's own `stacklevel`."""
    if (path, reason) not in WARNED:
        warnings.warn(f"trimul is using {PATHS[path]}, because {reason}.", RuntimeWarning, level + 1)
        WARNED.add((path, reason))


def batch_strides(mask: torch.Tensor, x: torch.Tensor) -> tuple[int, ...] | None:
    """The mask's strides as a [batch, n, n], or None if it cannot be seen as one."""
    try:
        return mask.expand(x.shape[:-1]).view(-1, *x.shape[-3:-1]).stride()
    except RuntimeError:
        return None


def mask_strides(x: torch.Tensor, mask: torch.Tensor | None) -> tuple[int, ...]:
    """Those of the mask that `prepared` passes on."""
    rows, columns = x.shape[-3:-1]
    return (0, 0, 0) if mask is None else batch_strides(mask, x) or (rows * columns, columns, 1)


def prepared(
    run: Callable[[list[Any]], None], x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors
) -> Plan:
    """A plan that gives `run` dense tensors, a mask with three strides and the right device.

    `run` turns its list of inputs into a list of outputs. The plan returns that, or its only one.
    """
    dense = all(w is None or w.is_contiguous() for w in weights)
    strided = mask is None or batch_strides(mask, x) is not None
    device = x.get_device() if x.is_cuda and torch.cuda.device_count() > 1 else -1

    def plan(x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors) -> Any:
        if not dense:
            weights = [None if weight is None else weight.contiguous() for weight in weights]
        if not strided and mask is not None:
            mask = mask.expand(x.shape[:-1]).contiguous()
        tensors = [packed_densely(x), mask, *weights]
        if device < 0 or device == torch.cuda.current_device():
            run(tensors)
        else:
            with torch.cuda.device(device):  # Triton launches on the current device.
                run(tensors)
        return tensors if len(tensors) > 1 else tensors[0]

    def direct(x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors) -> Any:
        if x.data_ptr() % 16:
            return plan(x, mask, weights)
        run(tensors := [x, mask, *weights])
        return tensors if len(tensors) > 1 else tensors[0]

    return direct if x.is_contiguous() and dense and strided and device < 0 else plan


def plan_forward(
    decision: Decision, x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, *saved: str
) -> Plan:
    """All of x at once. With `saved`, the plan returns a list: the result, and then those buffers."""
    if decision.kernels is None:
        return functools.partial(in_pytorch, decision.problem.variant)
    launches = plan_whole(decision.problem, decision.kernels, x, weights, mask_strides(x, mask), saved)
    return prepared(launches.enter, x, mask, weights)


# ============================================== leaderboard.py ==============================================
# The entry point of GPU MODE's `trimul` problem.


Data = tuple[torch.Tensor, torch.Tensor | None, Mapping[str, torch.Tensor], Mapping[str, int]]

KEYS = {
    "norm_weight": "norm.weight",
    "norm_bias": "norm.bias",
    "left": "left_proj.weight",
    "left_gate": "left_gate.weight",
    "right": "right_proj.weight",
    "right_gate": "right_gate.weight",
    "out_gate": "out_gate.weight",
    "out_norm_weight": "to_out_norm.weight",
    "out_norm_bias": "to_out_norm.bias",
    "out": "to_out.weight",
}
"""What the leaderboard calls each field of `Weights`. It has no linear biases."""
SHAPES: dict[str, tuple[str, ...]] = dict.fromkeys(KEYS.values(), ("hidden_dim", "dim"))
SHAPES |= {"norm.weight": ("dim",), "norm.bias": ("dim",), "to_out.weight": ("dim", "hidden_dim")}
SHAPES |= {"to_out_norm.weight": ("hidden_dim",), "to_out_norm.bias": ("hidden_dim",)}
NO_BIASES = tuple(Weights._field_defaults.values())
in_order = operator.itemgetter(*(KEYS[field] for field in Weights._fields if field in KEYS))


def check_data(data: Data) -> None:
    if not isinstance(data, Sequence) or len(data) != 4:
        got = f"has {len(data)} items" if isinstance(data, Sequence) else f"is {type(data).__name__}"
        raise TypeError(f"data {got}; expected the tuple (x, mask, weights, config)")
    x, mask, weights, config = data
    if check_floats("x", x).dim() != 4:
        raise ValueError(f"x has shape {tuple(x.shape)}; expected [batch, N, N, dim]")
    for name, mapping, keys in (("weights", weights, SHAPES), ("config", config, ("dim", "hidden_dim"))):
        if not isinstance(mapping, Mapping):
            raise TypeError(f"{name} is {type(mapping).__name__}; expected a dict")
        if missing := [key for key in keys if key not in mapping]:
            raise ValueError(f"{name} lacks {', '.join(map(repr, missing))}; expected all of {list(keys)}")
    given = {key: check_floats(f"weights[{key!r}]", weights[key]) for key in SHAPES}
    for key in ("dim", "hidden_dim"):  # Blame the config if the weights agree among themselves.
        if not isinstance(config[key], numbers.Integral):
            raise TypeError(f"config[{key!r}] is {config[key]!r}; expected an int")
        heights = {given[name].shape[:1] for name, sizes in SHAPES.items() if sizes[0] == key}
        if len(heights) == 1 and (height := heights.pop()) and height[0] != config[key]:
            raise ValueError(f"config[{key!r}] is {config[key]}; expected {height[0]}, as in the weights")
    check_fit(x, config["dim"], list(given.values()))
    check_sizes(x, config["hidden_dim"], "config['hidden_dim']")
    check_mask(mask, x)
    for key, sizes in SHAPES.items():
        check_weight(f"weights[{key!r}]", weights[key], [config[size] for size in sizes], x.device)
