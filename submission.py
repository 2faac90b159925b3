#!POPCORN leaderboard trimul
#!POPCORN gpu H100
"""AlphaFold's triangle multiplicative update, for GPU MODE's `trimul` problem. MIT licence.

Generated from src/trimul by tools/bundle.py: edit the package, not this file. It has the entry point and the
passes, then the kernels, and then the code that checks a call, chooses its kernels and launches them.

Between calls it remembers plans: sizes, compiled kernels, and descriptors of a bounded number of addresses.
It keeps no memory, weights or results. Triton's own runner says where every launch goes.
"""

import contextlib
import inspect
import math
import numbers
import operator
import os
import re
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cache, lru_cache, partial, singledispatch
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar, cast

import torch
import triton
import triton.language as tl
from torch.autograd import forward_ad
from torch.nn.functional import layer_norm, linear


def custom_kernel(data: "Data") -> "torch.Tensor":
    """The outgoing triangle multiplicative update of `(x, mask, weights, config)`, as a new float32 tensor.

    x is [batch, N, N, dim]. The mask is None or broadcasts to [batch, N, N]. Raises TypeError or ValueError
    for anything else, before any kernel is launched.
    """
    try:
        x, mask, named, config = data
        weights = in_order(named)
        dim, hidden = config["dim"], config["hidden_dim"]
        plan = find_plan((dim, hidden, type(dim), type(hidden)), (x, mask, *weights), plan_leaderboard, data)
    except MALFORMED:
        check_data(data)  # It says what is wrong, if the data is to blame.
        raise
    return plan(x, mask, weights + NO_BIASES)


def plan_leaderboard(data: "Data") -> "Plan":
    """Run once for each signature of the tensors: check, decide which kernels, and list their launches."""
    check_data(data)
    x, mask, named, _ = data
    weights = Weights(*in_order(named))
    decision = decide_forward(x, mask, weights, Variant())
    if decision.surprising:
        warn_once(f"is using {decision.summary}", 4)  # at the call of custom_kernel
    return plan_forward(decision, x, mask, weights)


def passes(schedule: "Schedule", kernels: "Kernels", strides: "Sizes") -> "Steps":
    """The launches of a call, whose mask has these strides. Planes are [row, channel, column]."""

    # Pack: weights, mask -> tables. Rounds the weights, in scales at which float16 cannot overflow.
    yield from plan_pass(kernels.pack, schedule.problem, strides, schedule.swap)
    yield from schedule.after.get("tables", ())
    for block in schedule.blocks:
        # Project: x -> planes of left and right. LayerNorm, projections, gates and mask.
        for planes, part in block.projections.items():
            if part.tiles:
                yield from plan_pass(kernels.project, part, planes)
            yield from schedule.after.get(planes, ())

        # Contract: left, right -> product. One matrix product for each channel.
        if block.gemm.channels:
            yield from plan_pass(kernels.contract, block.gemm)
        yield from schedule.after.get(block.gemm.out.start.tensor, ())

        # Finish: product, and x or the stored gate -> y. LayerNorm, output gate and output projection.
        if part.tiles:
            yield from plan_pass(kernels.finish, part, planes)


# ==== runtime/release.py: Which Triton is installed, and whether it compiles or interprets.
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


# ==== problem/constants.py: The numbers that the kernels and the layouts share.
TILE = 64
"""Rows of the planes, and their channels, are padded to a multiple of this."""
MAX_MASK_SPLITS = 512
"""The most programs among which the packing of one batch element's mask is split."""
HALF_RANGE = 2.0**15
"""Scaled values stay under this: half of float16's range, which leaves room for rounding."""


class InputAffine(IntEnum):
    """The rows of the table `input_affine`: the first LayerNorm."""

    GAMMA = 0
    BETA = 1


class ProductAffine(IntEnum):
    """The rows of the table `product_affine`."""

    SCALE = 0  # The stored product times this, and times the mask's scale squared, is the true one.
    GAMMA = 1  # of the second LayerNorm
    BETA = 2
    LEFT_SCALE = 3  # The two factors of SCALE, which only the gradients need.
    RIGHT_SCALE = 4


class Moment(IntEnum):
    """The rows of x's moments. (x - pivot) * rstd + shift is the standardised x."""

    PIVOT = 0
    RSTD = 1
    SHIFT = 2


class OutputAffine(IntEnum):
    """The rows of the table `output_affine`: what follows the product with the packed output weights."""

    SCALE = 0
    BIAS = 1


# ==== problem/weights.py: A layer's parameters, and its mask.
Mask = torch.Tensor | None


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


INPUTS = ("x", "mask", *Weights._fields)


# ==== kernels/common.py: Small pieces that the kernels share.
# Compiled kernels can read only globals that are constexprs, and the interpreter mishandles those.
constant = (lambda value: value) if interpreting() else tl.constexpr
BLOCK = constant(TILE)
MAX_SPLITS = constant(MAX_MASK_SPLITS)
CEILING = constant(HALF_RANGE)  # It is also what the output gate holds when fully open.
INTERPRETED = constant(interpreting())

DROPOUT_STEPS = ("dropout_batch_step", "dropout_row_step", "dropout_column_step")

# The rows of the tables
INPUT_GAMMA = constant(InputAffine.GAMMA.value)
INPUT_BETA = constant(InputAffine.BETA.value)
PRODUCT_SCALE = constant(ProductAffine.SCALE.value)
PRODUCT_GAMMA = constant(ProductAffine.GAMMA.value)
PRODUCT_BETA = constant(ProductAffine.BETA.value)
LEFT_SCALE = constant(ProductAffine.LEFT_SCALE.value)
RIGHT_SCALE = constant(ProductAffine.RIGHT_SCALE.value)
OUTPUT_SCALE = constant(OutputAffine.SCALE.value)
OUTPUT_BIAS = constant(OutputAffine.BIAS.value)
PIVOT = constant(Moment.PIVOT.value)
RSTD = constant(Moment.RSTD.value)
SHIFT = constant(Moment.SHIFT.value)
MOMENTS = constant(len(Moment))


class Place(NamedTuple):
    """Where a tile of positions starts."""

    line: tl.tensor  # in x: batch element * rows + row
    column: tl.tensor
    plane_row: tl.tensor
    plane_offset: tl.tensor  # in that row of a channel


class Positions(NamedTuple):
    """Consecutive positions, counted with their rows' padding. Each has its tile's `Place`."""

    line: tl.tensor
    column: tl.tensor
    plane_row: tl.tensor
    plane_offset: tl.tensor
    element: tl.tensor  # of the batch
    inside: tl.tensor  # its own place in that tile
    live: tl.tensor  # It is in the planes, if only as padding.
    real: tl.tensor  # It is in x too.


class DropoutMask(NamedTuple):
    """Its steps count its own positions, and are 0 along an axis that shares it."""

    start: tl.tensor
    batch_step: tl.tensor
    row_step: tl.tensor
    column_step: tl.tensor
    rows: tl.tensor  # of the window, in each batch element


class RowStats(NamedTuple):
    """(row - pivot) * rstd + shift is the standardised row. Each is [rows, 1]."""

    rstd: tl.tensor
    shift: tl.tensor


@triton.jit
def pdl_wait() -> None:
    """With `launch_pdl` a kernel starts while the last is ending. Wait for that one, and admit the next."""
    PTX: tl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0"
    tl.inline_asm_elementwise(PTX, "=r", [], dtype=tl.int32, is_pure=False, pack=1)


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
def matmul(a: tl.tensor, b: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if INTERPRETED or a.dtype != b.dtype:  # The interpreter cannot multiply in bfloat16.
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, acc, input_precision=PRECISION)


@triton.jit
def half_matmul(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Of 16-bit operands, for which there is no precision to choose."""
    return matmul(a, b, acc, "ieee")


@triton.jit
def gated(value: tl.tensor, logit: tl.tensor) -> tl.tensor:
    """value * sigmoid(v), where logit is -v / ln 2: gate weights are packed with that factor."""
    root = tl.rsqrt(1.0 + tl.exp2(logit))  # Squaring this is cheaper than dividing.
    return value * root * root


@triton.jit
def packed_row(channel: tl.tensor) -> tl.tensor:
    """The row of the packed projection that gives an operand's channel. Its gate's row is BLOCK later."""
    return channel + channel // BLOCK * BLOCK


@triton.jit
def padded(columns: tl.tensor) -> tl.tensor:
    return (columns + (BLOCK - 1)) // BLOCK * BLOCK


@triton.jit
def locate(tile: tl.tensor, rows: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr = BLOCK) -> Place:
    """Tiles are WIDTH positions long, and are counted along the rows of each batch element in turn."""
    row_tiles = (columns + (WIDTH - 1)) // WIDTH
    line = tile // row_tiles
    column = (tile - line * row_tiles) * WIDTH
    element = line // rows
    return Place(line, column, line - element * rows, element * padded(columns) + column)


@triton.jit
def locate_positions(
    first: tl.tensor, rows: tl.tensor, columns: tl.tensor, COUNT: tl.constexpr, tiles: tl.tensor = None
) -> Positions:
    """COUNT positions that lie in one tile, or fill two. With `tiles`, only so many tiles are live.

    It divides scalars alone, since a vector's division would be repeated for each row that a thread holds.
    """
    tl.static_assert(COUNT <= 2 * BLOCK)
    steps = tl.arange(0, COUNT)
    tile = first // BLOCK
    place = locate(tile, rows, columns)
    lines = place.line + tl.zeros_like(steps)
    starts = place.column + tl.zeros_like(steps)
    elements = place.line // rows + tl.zeros_like(steps)
    if COUNT > BLOCK:  # With tl.where here, Triton 3.9 would load and store the planes one value at a time.
        second = steps // BLOCK
        following = locate(tile + 1, rows, columns)
        lines += second * (following.line - place.line)
        starts += second * (following.column - place.column)
        elements += second * (following.line // rows - place.line // rows)
    inside = steps % BLOCK
    if COUNT < BLOCK:
        inside += tl.multiple_of(first % BLOCK, COUNT)
    live = tl.full([COUNT], True, tl.int1)
    if tiles is not None:
        live = tile + steps // BLOCK < tiles
    return Positions(
        line=lines,
        column=starts,
        plane_row=lines - elements * rows,
        plane_offset=elements * padded(columns) + starts,
        element=elements,
        inside=inside,
        live=live,
        real=live & (inside < columns - starts),
    )


@triton.jit
def rows_in_x(x: tl.tensor, at: Positions, n: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return x + (at.line.to(tl.int64) * n + at.column) * DIM + at.inside * DIM


@triton.jit
def plane_offsets(at: Positions, row_stride: tl.tensor) -> tl.tensor:
    return at.plane_row.to(tl.int64) * row_stride + at.plane_offset + at.inside


@triton.jit
def dropout_line(dropout: DropoutMask, line: tl.tensor) -> tl.tensor:
    """The mask's position for the first column of this line of x."""
    element = line // dropout.rows
    return element * dropout.batch_step + (line - element * dropout.rows) * dropout.row_step


@triton.jit
def dropout_at(dropout: DropoutMask, line: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Pointers to the mask for these positions of x. It has WIDTH values for each: 1, or x's channels."""
    start = dropout_line(dropout, line)
    return dropout.start + (start + column * dropout.column_step).to(tl.int64) * WIDTH


@triton.jit
def median(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))


@triton.jit
def stats_of_sums(sums: tl.tensor, squares: tl.tensor, eps: tl.tensor, COUNT: tl.constexpr) -> RowStats:
    """From the sums of each row's COUNT values and of their squares.

    The sums are taken about a *pivot* in the midst of the row. That is exact for a constant row, and a large
    offset cancels before anything is squared. An outlier as the pivot would cost the variance 7 bits.
    """
    mean = sums * (1.0 / COUNT)
    rstd = tl.rsqrt(squares * (1.0 / COUNT) - mean * mean + eps)
    return RowStats(rstd=rstd[:, None], shift=(-mean * rstd)[:, None])


@triton.jit
def row_stats(centred: tl.tuple, eps: tl.tensor, COUNT: tl.constexpr) -> RowStats:
    """From blocks of columns that have had a pivot taken off."""
    sums = centred[0]
    squares = centred[0] * centred[0]
    for block in tl.static_range(1, len(centred)):
        sums += centred[block]
        squares += centred[block] * centred[block]
    return stats_of_sums(tl.sum(sums, 1), tl.sum(squares, 1), eps, COUNT)


@triton.jit
def apply_norm(centred: tl.tensor, stats: RowStats, gamma: tl.tensor, beta: tl.tensor) -> tl.tensor:
    return (centred * stats.rstd + stats.shift) * gamma + beta


# ==== kernels/pack.py: Pass 0: scale and round the weights to float16, and lay out the mask.
#
# Every scale is a power of two, taken from a bound that holds for any x. docs/accuracy.md has the argument.
MASK_COLUMNS = constant(1024)  # at a time
TO_LOGIT = constant(-1 / math.log(2))


class FirstNorm(NamedTuple):
    gamma: tl.tensor
    beta: tl.tensor
    scale: tl.tensor  # The projection multiplies the norm's output divided by this.
    columns: tl.tensor


class LinearRows(NamedTuple):
    """Rows of a linear layer that follows the first norm. Each output lies within `radius` of `centre`."""

    weight: tl.tensor
    bias: tl.tensor
    centre: tl.tensor
    radius: tl.tensor


class ProjectionTable(NamedTuple):
    weights: tl.tensor
    bias: tl.tensor
    columns: tl.tensor
    width: tl.tensor


class MaskLayout(NamedTuple):
    batch_stride: tl.tensor
    row_stride: tl.tensor
    column_stride: tl.tensor
    height: tl.tensor
    n: tl.tensor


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
def load_linear(
    matrix: tl.tensor, bias: tl.tensor, norm: FirstNorm, rows: tl.tensor, shape: tl.tuple
) -> LinearRows:
    """A standardised row is no longer than sqrt(dim), which gives the radius.

    Its extra 1% and its last term cover rounding both factors to float16.
    """
    weight = load_rows(matrix, rows, norm.columns, shape)
    offset = load_vector(bias, rows, shape[0])
    spread = weight * norm.gamma[None, :]
    shift = weight * norm.beta[None, :]
    scale = scale_above(tl.max(tl.abs(spread), 1))
    small = spread * reciprocal(scale)[:, None]  # The squares of the weights themselves could overflow.
    radius = tl.sqrt(1.01 * shape[1] * tl.sum(small * small, 1)) * scale + tl.sum(tl.abs(shift), 1) * 2.0**-9
    return LinearRows(weight * norm.scale[None, :], offset, offset + tl.sum(shift, 1), radius)


@triton.jit
def store_rows(table: ProjectionTable, rows: tl.tensor, linear: LinearRows, factor: tl.tensor) -> None:
    pointers = table.weights + rows[:, None] * table.width + table.columns[None, :]
    tl.store(pointers, linear.weight * factor[:, None], (table.columns < table.width)[None, :])
    tl.store(table.bias + rows, linear.bias * factor)


@triton.jit
def store_gate(table: ProjectionTable, rows: tl.tensor, gate: LinearRows) -> tl.tensor:
    """Pack a gate, and return the largest value that it can take.

    A gate with weights beyond float16's range is a step function, and stays one when scaled down to fit.
    """
    factor = TO_LOGIT * tl.minimum(reciprocal(scale_above(tl.max(tl.abs(gate.weight), 1))) * CEILING, 1.0)
    store_rows(table, rows, gate, factor)
    return gated(1.0, (gate.centre + gate.radius) * factor)


@triton.jit
def store_operand(
    table: ProjectionTable, rows: tl.tensor, value: LinearRows, gate: LinearRows, limit: tl.tensor
) -> tl.tensor:
    """Pack left or right so that its planes stay within `limit`, and return the scale that they are in."""
    value_max = tl.abs(value.centre) + value.radius
    gate_max = store_gate(table, rows + BLOCK, gate)
    # The floor keeps the weights themselves in range when they make up for a gate that is nearly shut.
    floor = tl.maximum(value_max, tl.max(tl.abs(value.weight), 1)) * (1.0 / CEILING)
    scale = scale_above(tl.maximum(value_max * gate_max / limit, floor))
    store_rows(table, rows, value, reciprocal(scale))
    return scale


@triton.jit
def pack_mask(
    mask: tl.tensor, layout: MaskLayout, packed: tl.tensor, program: tl.tensor, splits: tl.tensor
) -> tl.tensor:
    """Copy every `splits`-th row of one batch element as float32, and return their finite amax."""
    n = layout.n
    element = (program // splits).to(tl.int64)
    row = program % splits
    amax = tl.zeros([MASK_COLUMNS], tl.float32)
    while row < layout.height:
        start = 0
        while start < n:
            columns = start + tl.arange(0, MASK_COLUMNS)
            values = (columns < n).to(tl.float32)
            if mask is not None:
                source = mask + element * layout.batch_stride + row * layout.row_stride
                values = tl.load(source + columns * layout.column_stride, columns < n, 0).to(tl.float32)
            target = packed + (element * layout.height + row) * padded(n) + columns
            tl.store(target, values, columns < padded(n))
            amax = tl.maximum(amax, tl.where(tl.abs(values) < float("inf"), tl.abs(values), 0.0))
            start += MASK_COLUMNS
        row += splits
    return tl.max(amax)


@triton.jit
def prefetch_pages(x: tl.tensor, pages: tl.tensor) -> None:
    """Bring the first pages of x, of 4096 bytes, into L2. Each thread takes one."""
    PTX: tl.constexpr = "{.reg .pred p; setp.lt.s32 p,$2,$3; @p cp.async.bulk.prefetch.L2.global [$1],4096;}"
    page = tl.program_id(0) + tl.num_programs(0) * tl.arange(0, 32)
    address = x.to(tl.int64) + page * 4096
    tl.inline_asm_elementwise(PTX, "=r,l,r,r", [address, page, pages], tl.int32, is_pure=False, pack=1)


PACK_SCALARS = ("batch_stride", "row_stride", "column_stride", "n", "height", "mask_splits", "pages", "swap")


@triton.jit(do_not_specialize=["x", "mask", *Weights._fields, *PACK_SCALARS])
def pack_kernel(
    # The call's tensors. Those that `Weights` may lack may be None, and so may the mask.
    x: tl.tensor,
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
    # The tables that it fills
    input_affine: tl.tensor,
    projection: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    output_affine: tl.tensor,
    product_affine: tl.tensor,
    packed_mask: tl.tensor,
    mask_amax: tl.tensor,
    # The mask's layout
    batch_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    n: tl.int32,
    height: tl.int32,
    mask_splits: tl.int32,
    # Options
    pages: tl.int32,  # of x to prefetch
    swap: tl.int32,  # 1 to pack right first, and left second
    limit: tl.float32,  # of an operand's magnitude in the planes
    # The layer
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    GATE_LAST: tl.constexpr,
    # A program's tile, and its launch
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Each program packs ROWS rows of the operands, the output gate or the output, or a split of the mask."""
    PADDED_DIM: tl.constexpr = (DIM + BLOCK - 1) // BLOCK * BLOCK
    PADDED_HIDDEN: tl.constexpr = (HIDDEN + BLOCK - 1) // BLOCK * BLOCK
    GATES: tl.constexpr = DIM if GATE_LAST else HIDDEN
    INPUT_ROWS: tl.constexpr = PADDED_HIDDEN + (GATES + 2 * BLOCK - 1) // (2 * BLOCK) * (2 * BLOCK)
    if DEPENDENT:
        pdl_wait()
        prefetch_pages(x, pages)  # Memory is idle while a cold host launches the projection.
    if right is None:
        right = left + HIDDEN * DIM
        right_gate = left_gate + HIDDEN * DIM
        right_bias = None if left_bias is None else left_bias + HIDDEN
        right_gate_bias = None if left_gate_bias is None else left_gate_bias + HIDDEN
    first = tl.program_id(0) * ROWS
    columns = tl.arange(0, SPAN)

    if first < INPUT_ROWS:  # the layers that follow the first norm
        gamma = load_vector(norm_weight, columns, DIM)
        beta = load_vector(norm_bias, columns, DIM)
        norm_scale = scale_above(tl.abs(gamma) + tl.abs(beta) * (1.0 / 32))  # The norm then stays under 64.
        norm = FirstNorm(gamma, beta, norm_scale, columns)
        table = ProjectionTable(projection, bias, columns, PADDED_DIM)
        if first < PADDED_HIDDEN:  # left and right
            channels = first + tl.arange(0, ROWS)
            shift = swap * PADDED_HIDDEN
            a = load_linear(left, left_bias, norm, channels, (HIDDEN, DIM))
            a_gate = load_linear(left_gate, left_gate_bias, norm, channels, (HIDDEN, DIM))
            b = load_linear(right, right_bias, norm, channels, (HIDDEN, DIM))
            b_gate = load_linear(right_gate, right_gate_bias, norm, channels, (HIDDEN, DIM))
            a_scale = store_operand(table, packed_row(channels + shift), a, a_gate, limit)
            b_scale = store_operand(table, packed_row(channels + PADDED_HIDDEN - shift), b, b_gate, limit)
            tl.store(product_affine + PRODUCT_SCALE * PADDED_HIDDEN + channels, a_scale * b_scale)
            tl.store(product_affine + LEFT_SCALE * PADDED_HIDDEN + shift + channels, a_scale)
            tl.store(product_affine + RIGHT_SCALE * PADDED_HIDDEN - shift + channels, b_scale)
        else:  # the output gate
            gates = first - PADDED_HIDDEN + tl.arange(0, ROWS)
            gate = load_linear(out_gate, out_gate_bias, norm, gates, (GATES, DIM))
            store_gate(table, gates + 4 * PADDED_HIDDEN, gate)
            if first == PADDED_HIDDEN:
                inside = columns < PADDED_DIM
                factor = reciprocal(norm_scale)
                tl.store(input_affine + INPUT_GAMMA * PADDED_DIM + columns, gamma * factor, inside)
                tl.store(input_affine + INPUT_BETA * PADDED_DIM + columns, beta * factor, inside)

    elif first < INPUT_ROWS + PADDED_DIM:  # the second norm and the output projection
        outputs = first - INPUT_ROWS + tl.arange(0, ROWS)
        inside = columns < PADDED_HIDDEN
        gamma = load_vector(out_norm_weight, columns, HIDDEN)
        beta = load_vector(out_norm_bias, columns, HIDDEN)
        norm_scale = scale_above((HIDDEN**0.5 * tl.abs(gamma) + tl.abs(beta)) * (1.0 / CEILING))
        weight = load_rows(out, outputs, columns, (DIM, HIDDEN)) * norm_scale[None, :]
        offset = load_vector(out_bias, outputs, DIM)
        # The output gate is CEILING times too large, so whatever it multiplies is divided by CEILING.
        if first == INPUT_ROWS:
            factor = reciprocal(norm_scale) * (1.0 if GATE_LAST else 1.0 / CEILING)
            tl.store(product_affine + PRODUCT_GAMMA * PADDED_HIDDEN + columns, gamma * factor, inside)
            tl.store(product_affine + PRODUCT_BETA * PADDED_HIDDEN + columns, beta * factor, inside)
        scale = scale_above(tl.max(tl.abs(weight), 1) * (1.0 / CEILING))
        pointers = output + outputs[:, None] * PADDED_HIDDEN + columns[None, :]
        tl.store(pointers, weight * reciprocal(scale)[:, None], inside[None, :])
        scales = output_affine + OUTPUT_SCALE * PADDED_DIM + outputs
        tl.store(scales, scale * (1.0 / CEILING if GATE_LAST else 1.0))
        tl.store(output_affine + OUTPUT_BIAS * PADDED_DIM + outputs, offset * (1.0 / CEILING))

    else:  # the mask
        split = (first - INPUT_ROWS - PADDED_DIM) // ROWS
        layout = MaskLayout(batch_stride, row_stride, column_stride, height, n)
        tl.store(mask_amax + split, pack_mask(mask, layout, packed_mask, split, mask_splits))


if has_gluon():
    # ==== kernels/hopper/gluon.py: Gluon's names, which drift between Triton releases.
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia import hopper
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    TMA = hopper.tma.tensor_descriptor
    Smem = gl.shared_memory_descriptor
    async_copy = hopper.async_copy
    async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
    sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
    tma_load = getattr(hopper.tma, "async_load", None) or hopper.tma.async_copy_global_to_shared
    tma_store = getattr(hopper.tma, "async_store", None) or hopper.tma.async_copy_shared_to_global

    # ==== kernels/hopper/memory.py: Blocks on their way through shared memory: barriers, rings of stages, tables and staged stores.
    class Tiling(NamedTuple):
        """The window of x that a kernel covers, as tiles of positions."""

        n: gl.tensor
        rows: gl.tensor
        columns: gl.tensor
        tiles: gl.tensor
        row_step: gl.tensor  # Not 0 if the planes keep each channel whole, as one long row for a descriptor.

    class Ring(NamedTuple):
        """A pipeline. Its producer and each consumer count its blocks with a *pipeline index*, and miss none."""

        stages: Smem
        full: Smem  # a barrier for each stage, on which the producer arrives
        empty: Smem  # and one on which the consumers arrive

    class Stage(NamedTuple):
        block: Smem
        done: Smem  # the barrier on which to arrive when done with the block

    class StagedOutput(NamedTuple):
        descriptor: TMA
        staging: Smem  # blocks that wait for the TMA to store them

    @gluon.jit
    def locate_tile(tile: gl.tensor, tiling: Tiling, WIDTH: gl.constexpr = 64) -> Place:
        """`locate`, with the place in the planes as a descriptor sees it."""
        place = locate(tile, tiling.rows, tiling.columns, WIDTH)
        return Place(
            line=place.line,
            column=place.column,
            plane_row=place.plane_row * (tiling.row_step == 0),
            plane_offset=place.plane_offset + place.plane_row * tiling.row_step,
        )

    @gluon.jit
    def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Smem:
        barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], hopper.mbarrier.MBarrierLayout())
        for index in range(COUNT):
            hopper.mbarrier.init(barriers.index(index), count=ARRIVALS)
        return barriers

    @gluon.jit
    def end_prologue() -> None:
        """Call it once the barriers are made, and before touching anything that an earlier kernel wrote."""
        hopper.fence_async_shared()  # The TMA must see the barriers initialised.
        pdl_wait()

    @gluon.jit
    def arrive(barrier: Smem) -> None:
        sync_warps()  # One thread arrives for all of the role's warps.
        hopper.mbarrier.arrive(barrier)

    @gluon.jit
    def allocate_blocks(like: TMA, COUNT: gl.constexpr) -> Smem:
        return gl.allocate_shared_memory(like.dtype, [COUNT] + like.block_type.shape, like.layout)

    @gluon.jit
    def allocate_messages(COUNT: gl.constexpr) -> Smem:
        """A message is three int32 values that one warp hands to other roles."""
        return gl.allocate_shared_memory(gl.int32, [COUNT, 4], gl.SwizzledSharedLayout(1, 1, 1, [0]))

    @gluon.jit
    def write_message(message: Smem, a: gl.tensor, b: gl.tensor, c: gl.tensor) -> None:
        index = gl.arange(0, 4, gl.BlockedLayout([1], [32], [1], [0]))
        message.store(gl.where(index == 0, a, gl.where(index == 1, b, c)))

    @gluon.jit
    def read_message(message: Smem) -> gl.tuple:
        index = gl.arange(0, 4, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))
        numbers = message.load(index.type.layout)
        return [gl.sum(gl.where(index == wanted, numbers, 0), 0) for wanted in (0, 1, 2)]

    @gluon.jit
    def make_ring(stages: Smem, CONSUMERS: gl.constexpr) -> Ring:
        return Ring(stages, make_barriers(stages.shape[0], 1), make_barriers(stages.shape[0], CONSUMERS))

    @gluon.jit
    def wait_for_stage(ring: Ring, index: gl.tensor, PRODUCER: gl.constexpr) -> Stage:
        index &= 0x7FFFFFFF  # Dividing is quicker when the compiler can see that it is not negative.
        stage = index % ring.stages.shape[0]
        phase = index // ring.stages.shape[0] & 1
        if PRODUCER:
            hopper.mbarrier.wait(ring.empty.index(stage), phase ^ 1)
            return Stage(ring.stages.index(stage), ring.full.index(stage))
        else:
            hopper.mbarrier.wait(ring.full.index(stage), phase)
            return Stage(ring.stages.index(stage), ring.empty.index(stage))

    @gluon.jit
    def producer_acquire(ring: Ring, index: gl.tensor) -> Stage:
        return wait_for_stage(ring, index, PRODUCER=True)

    @gluon.jit
    def consumer_wait(ring: Ring, index: gl.tensor) -> Stage:
        return wait_for_stage(ring, index, PRODUCER=False)

    @gluon.jit
    def consumer_release(ring: Ring, index: gl.tensor, COUNT: gl.constexpr = 1) -> None:
        """Free COUNT stages, from that of `index` on."""
        sync_warps()  # One thread arrives for all of the role's warps.
        for later in gl.static_range(COUNT):
            hopper.mbarrier.arrive(ring.empty.index(((index + later) & 0x7FFFFFFF) % ring.stages.shape[0]))

    @gluon.jit
    def produce_block(ring: Ring, index: gl.tensor, source: TMA, corner: gl.tuple) -> None:
        stage = producer_acquire(ring, index)
        hopper.mbarrier.expect(stage.done, source.block_type.nbytes)
        tma_load(source, corner, stage.done, stage.block)

    @gluon.jit
    def table_slots(LENGTH: gl.constexpr) -> gl.tensor:
        return gl.arange(0, LENGTH, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))

    @gluon.jit
    def gather_table(first_row: gl.tensor, ROWS: gl.constexpr) -> Smem:
        """As `request_table`, from a pointer for each of the first row's `table_slots`."""
        LENGTH: gl.constexpr = first_row.shape[0]
        table = gl.allocate_shared_memory(gl.float32, [ROWS, LENGTH], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        for row in range(ROWS):
            async_load(table.index(row), first_row + row * LENGTH)
        hopper.async_copy.commit_group()
        return table

    @gluon.jit
    def request_table(source: gl.tensor, ROWS: gl.constexpr, LENGTH: gl.constexpr) -> Smem:
        """Start copying a float32 [ROWS, LENGTH] table to shared memory, with cp.async."""
        return gather_table(source + table_slots(LENGTH), ROWS)

    @gluon.jit
    def store_block(
        out: StagedOutput, stored: gl.tensor, values: gl.tensor, corner: gl.tuple, TRANSPOSE: gl.constexpr
    ) -> gl.tensor:
        """Send a block of values out through the next staging block. `stored` counts them, and is returned."""
        STAGING: gl.constexpr = out.staging.shape[0]
        values = values.to(out.staging.dtype)
        block = out.staging.index(stored % STAGING)
        hopper.tma.store_wait(STAGING - 1)
        sync_warps()  # Only the thread that issued the block's last store knows that it has been read.
        if TRANSPOSE:
            block.reshape([64, 64]).permute((1, 0)).store(values)
        else:
            block.reshape(values.shape).store(values)
        hopper.fence_async_shared()  # The TMA must see every warp's writes.
        sync_warps()
        tma_store(out.descriptor, corner, block)
        return stored + 1

    # ==== kernels/hopper/arithmetic.py: The products and the sigmoid of the Hopper kernels.
    class WeightBlocks(NamedTuple):
        """The weights of one product: blocks of [outputs, 64], one or two to a stage."""

        ring: Ring
        first: gl.tensor  # the pipeline index of their first stage
        arriving: (
            gl.tensor
        )  # Resident weights may not have landed yet. That is so for a consumer's first tile.

    @gluon.constexpr_function
    def mma_layout(columns: int, warps: int = 4) -> gl.NVMMADistributedLayout:
        """An accumulator, of 16 rows to a warp."""
        return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 16])

    @gluon.jit
    def halves(values: gl.tensor) -> gl.tuple:
        """An accumulator's first and second half of the columns. No value leaves its thread."""
        first, second = values.reshape([values.shape[0], 2, values.shape[1] // 2]).permute((0, 2, 1)).split()
        layout: gl.constexpr = mma_layout(first.shape[1], gl.num_warps())
        return gl.convert_layout(first, layout, True), gl.convert_layout(second, layout, True)

    @gluon.jit
    def quarters(values: gl.tensor) -> gl.tuple:
        first, second = halves(values)
        return halves(first) + halves(second)

    @gluon.jit
    def multiply_overlapped(
        operands: gl.tuple,
        weights: WeightBlocks,
        RESIDENT: gl.constexpr,
        OVERLAP: gl.constexpr,
        state: gl.tuple,
    ) -> gl.tuple:
        """`multiply`, which calls `state = OVERLAP(state, block, blocks)` while each block's wgmma is in flight.

        It returns the product and the state.
        """
        ring = weights.ring
        OUTPUTS: gl.constexpr = ring.stages.shape[1]
        PER_STAGE: gl.constexpr = ring.stages.shape[2] // 64
        acc = gl.zeros([16 * gl.num_warps(), OUTPUTS], gl.float32, mma_layout(OUTPUTS, gl.num_warps()))
        if RESIDENT:
            for later in range((len(operands) + PER_STAGE - 1) // PER_STAGE if weights.arriving else 0):
                hopper.mbarrier.wait(ring.full.index(weights.first + later), 0)
        for block in gl.static_range(len(operands)):
            index = weights.first + block // PER_STAGE
            if block % PER_STAGE == 0:
                stage = ring.stages.index(index) if RESIDENT else consumer_wait(ring, index).block
            weight = stage.slice(block % PER_STAGE * 64, 64, dim=1) if PER_STAGE > 1 else stage
            acc = hopper.warpgroup_mma(
                operands[block], weight.permute((1, 0)), acc, use_acc=block > 0, is_async=True
            )
            if not RESIDENT and block > 0:
                acc = hopper.warpgroup_mma_wait(1, (acc,))  # The block before has then been read.
                if block % PER_STAGE == 0:
                    consumer_release(ring, index - 1)
            if OVERLAP is not None:
                state = OVERLAP(state, block, len(operands))
        acc = hopper.warpgroup_mma_wait(0, (acc,))
        if not RESIDENT:
            consumer_release(ring, index)
        return acc, state

    @gluon.jit
    def multiply(operands: gl.tuple, weights: WeightBlocks, RESIDENT: gl.constexpr) -> gl.tensor:
        """Blocks of [positions, 64] by as many blocks of weights, as float32 [positions, outputs].

        RESIDENT weights were loaded once and stay in their stages. Others pass through the ring for each tile.
        """
        acc, _ = multiply_overlapped(operands, weights, RESIDENT, None, ())
        return acc

    @gluon.jit
    def unhoisted(blocks: Smem, INDEX: gl.constexpr, iteration: gl.tensor) -> Smem:
        """A block whose address seems to vary. Otherwise each wgmma's would be hoisted into its own register."""
        return blocks.index(INDEX + (iteration >> 30))

    @gluon.jit
    def smem_operands(room: Smem, COUNT: gl.constexpr, counter: gl.tensor) -> gl.tuple:
        """The first COUNT blocks, as left operands in a loop that has this counter."""
        operands: gl.tuple = ()
        for block in gl.static_range(COUNT):
            operands = operands + (unhoisted(room, block, counter),)
        return operands

    @gluon.jit
    def fast_sigmoid(logit: gl.tensor, SCALE: gl.constexpr) -> gl.tensor:
        """SCALE * sigmoid(v), where logit is -v / ln 2. Unlike tanh.approx, it suits a gate nearly shut."""
        odds = gl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [logit], gl.float32, True, 1)
        divisor = odds * (1.0 / SCALE) + 1.0 / SCALE
        return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [divisor], gl.float32, True, 1)

    @gluon.jit
    def widen(values: gl.tensor) -> gl.tensor:
        """To float32."""
        if (
            values.dtype == gl.bfloat16
        ):  # The compiler's own conversion takes three instructions for each pair.
            PTX: gl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;"
            return gl.inline_asm_elementwise(PTX, "=r,=r,r", [values], gl.float32, is_pure=True, pack=2)
        else:
            return values.to(gl.float32)

    # ==== kernels/hopper/project.py: Pass 1 on Hopper: a persistent kernel with five roles.
    #
    #     x -> [subtiles] -> normalise (4 warps) -> [normed] --full, for each--> multiply -> [staging] -> planes
    #     mask -> scale (1 warp) ----------> [mask, corner] <------empty------ (2 or 3 warpgroups)
    #     weights -> load (1 warp) ----------> [weight ring] <--full, empty--> all of them
    #     for a wide finish: normalise ------> [moments] <--full, empty--> store (1 warp) -> x's moments
    #
    # The multiplying warpgroups take tiles of 64 positions in turn. Each holds its tile, in registers as far as
    # they go, and multiplies it by 128 packed rows a *step*. While one gates and stores a step, another has the
    # tensor cores.
    class SubtileSource(NamedTuple):
        """x, on its way in through cp.async. A subtile is a run of a tile's positions."""

        x: gl.tensor
        subtiles: Smem  # [stages * C_BLOCKS, positions, 64]
        tiling: Tiling

    class Handover(NamedTuple):
        """One tile, on its way from the normalising and mask roles to a multiplying warpgroup."""

        normed: Smem  # [C_BLOCKS, 64 positions, 64]
        mask: Smem  # [64 positions]
        moments: gl.tuple  # x's, as [MOMENTS, 64 positions, 1], or () if the finish finds its own
        corner: Smem  # a message: the tile's row and offset in the planes
        full: Smem  # a barrier for each warpgroup, so that it cannot mistake another's phase for its own
        empty: Smem

    class MaskTables(NamedTuple):
        mask: gl.tensor
        amax: gl.tensor
        scale: gl.tensor
        splits: gl.tensor

    class OwnBlocks(NamedTuple):
        """A multiplying warpgroup's part of shared memory."""

        out: StagedOutput
        room: gl.tuple  # Smem for the first blocks of its tile if the registers cannot hold them all, or ()

    class MultiplyInputs(NamedTuple):
        handover: Handover
        weights: Ring
        bias: Smem  # [STEPS, 128], or () if the layer has none
        tiling: Tiling
        steps: gl.tensor  # until the program's last tile is done

    @gluon.jit
    def count_iterations(tiling: Tiling) -> gl.tensor:
        """How many tiles this program takes."""
        return gl.cdiv(tiling.tiles - gl.program_id(0), gl.num_programs(0))

    @gluon.jit
    def first_step(iteration: gl.tensor, WARPGROUPS: gl.constexpr, STEPS: gl.constexpr) -> gl.tensor:
        """The weights pass through the ring in a cycle of STEPS, and a tile may start at any of them.

        Each warpgroup starts a fraction of the cycle after the last, so that their epilogues do not coincide.
        """
        return iteration // WARPGROUPS * STEPS + iteration % WARPGROUPS * (STEPS // WARPGROUPS)

    @gluon.constexpr_function
    def subtile_layout(bits: int, threads: int) -> gl.BlockedLayout:
        """So many threads to a row of 64, and up to 16 bytes to a thread."""
        each = min(128 // bits, 64 // threads)
        return gl.BlockedLayout([1, each], [32 // threads, threads], [4, 1], [1, 0])

    @gluon.jit
    def request_subtile(source: SubtileSource, subtile: gl.tensor, C_BLOCKS: gl.constexpr) -> None:
        """Start copying the program's `subtile`-th. Past the end of a row or of x, it is zeros."""
        ROWS: gl.constexpr = source.subtiles.shape[1]
        PER_TILE: gl.constexpr = 64 // ROWS
        STAGES: gl.constexpr = source.subtiles.shape[0] // C_BLOCKS
        layout: gl.constexpr = subtile_layout(source.subtiles.dtype.primitive_bitwidth, 8)
        tiling = source.tiling
        tile = subtile // PER_TILE * gl.num_programs(0) + gl.program_id(0)
        place = locate_tile(tile, tiling)
        columns = (
            place.column + subtile % PER_TILE * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
        )
        x = source.x + (place.line.to(gl.int64) * tiling.n + columns) * (64 * C_BLOCKS)
        x += gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
        for block in gl.static_range(C_BLOCKS):
            stage = source.subtiles.index(subtile % STAGES * C_BLOCKS + block)  # [ROWS, 64]
            async_load(stage, x + block * 64, (columns < tiling.columns) & (tile < tiling.tiles))
        hopper.async_copy.commit_group()

    @gluon.jit
    def hand_over_moments(moments: Smem, FIRST: gl.constexpr, pivot: gl.tensor, stats: RowStats) -> None:
        """Those of a subtile, which starts at the tile's position FIRST."""
        ROWS: gl.constexpr = pivot.shape[0]
        moments.index(PIVOT).slice(FIRST, ROWS).store(pivot)
        moments.index(RSTD).slice(FIRST, ROWS).store(stats.rstd)
        moments.index(SHIFT).slice(FIRST, ROWS).store(stats.shift)

    @gluon.jit
    def normalise_role(
        source: SubtileSource,
        handover: Handover,
        affine: gl.tensor,
        eps: gl.tensor,
        ROW_THREADS: gl.constexpr,
    ) -> None:
        """It copies x ahead of time, and keeps what it can of the norm's weight and bias in registers."""
        subtiles = source.subtiles
        C_BLOCKS: gl.constexpr = handover.normed.shape[0]
        ROWS: gl.constexpr = subtiles.shape[1]
        PER_TILE: gl.constexpr = 64 // ROWS
        STAGES: gl.constexpr = subtiles.shape[0] // C_BLOCKS
        RELOAD_GAMMA: gl.constexpr = C_BLOCKS > 4  # The registers could not hold both it and beta.
        BETA_BLOCKS: gl.constexpr = 6  # nor more of beta than these
        layout: gl.constexpr = subtile_layout(subtiles.dtype.primitive_bitwidth, ROW_THREADS)
        affine += gl.arange(0, 64, gl.SliceLayout(0, layout))
        gammas: gl.tuple = ()
        for block in gl.static_range(C_BLOCKS):
            gammas = gammas + (gl.load(affine + (INPUT_GAMMA * C_BLOCKS + block) * 64)[None, :],)
        betas: gl.tuple = ()
        for block in gl.static_range(C_BLOCKS):
            betas = betas + (gl.load(affine + (INPUT_BETA * C_BLOCKS + block) * 64)[None, :],)

        for iteration in range(count_iterations(source.tiling)):
            for part in gl.static_range(PER_TILE):
                subtile = iteration * PER_TILE + part
                hopper.async_copy.wait_group(STAGES - 1)
                sync_warps()  # A thread reads what others copied.
                first = subtile % STAGES * C_BLOCKS
                samples = [subtiles.index(first).slice(column, 1, dim=1) for column in (0, 1, 2)]  # [ROWS, 1]
                a, b, c = [sample.load(layout).to(gl.float32) for sample in samples]
                pivot = median(a, b, c)
                centred: gl.tuple = ()
                for block in gl.static_range(C_BLOCKS):
                    centred = centred + (widen(subtiles.index(first + block).load(layout)) - pivot,)
                sync_warps()  # No thread may copy over what another has yet to read.
                request_subtile(source, subtile + STAGES, C_BLOCKS)
                stats = row_stats(centred, eps, 64 * C_BLOCKS)
                if part == 0:
                    hopper.mbarrier.wait(handover.empty, (iteration & 1) ^ 1)
                if len(handover.moments):
                    hand_over_moments(handover.moments[0], part * ROWS, pivot, stats)
                for block in gl.static_range(C_BLOCKS):
                    gamma = gammas[block]
                    if RELOAD_GAMMA:
                        gamma = gl.load(affine + (INPUT_GAMMA * C_BLOCKS + block) * 64)[None, :]
                    beta = betas[block]
                    if block >= BETA_BLOCKS:
                        beta = gl.load(affine + (INPUT_BETA * C_BLOCKS + block) * 64)[None, :]
                    values = apply_norm(centred[block], stats, gamma, beta)
                    handover.normed.index(block).slice(part * ROWS, ROWS).store(values.to(gl.float16))
            arrive(handover.full.index(iteration % handover.full.shape[0]))
        hopper.async_copy.wait_group(0)

    @gluon.jit
    def mask_role(tables: MaskTables, handover: Handover, tiling: Tiling) -> None:
        """It hands over each tile's mask, in the scale of its batch element, and its corner in the planes."""
        lanes: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
        element = -1
        scale = 1.0
        for iteration in range(count_iterations(tiling)):
            place = locate_tile(iteration * gl.num_programs(0) + gl.program_id(0), tiling)
            values = gl.load(
                tables.mask + (place.line * padded(tiling.n) + place.column + gl.arange(0, 64, lanes))
            )
            if place.line // tiling.rows != element:
                element = place.line // tiling.rows
                scale = 0.0
                for first in range(0, tables.splits, 256):
                    split = first + gl.arange(0, 256, lanes)
                    amax = gl.load(tables.amax + element * tables.splits + split, split < tables.splits, 0.0)
                    scale = gl.maximum(scale, scale_above(gl.max(amax, 0)))
                gl.store(tables.scale + element, scale)
            hopper.mbarrier.wait(handover.empty, (iteration & 1) ^ 1)
            handover.mask.store(values * reciprocal(scale))
            # The offset fills the unused third place too: with one more live value, this role would spill.
            write_message(handover.corner, place.plane_row, place.plane_offset, place.plane_offset)
            arrive(handover.full.index(iteration % handover.full.shape[0]))

    @gluon.jit
    def store_moments_role(handover: Handover, moments: gl.tensor, tiling: Tiling) -> None:
        """A warp of its own, since a multiplying warpgroup's next fence would wait for these stores."""
        WARPGROUPS: gl.constexpr = handover.full.shape[0]
        layout: gl.constexpr = gl.BlockedLayout([1, 1], [32, 1], [1, 1], [0, 1])
        for iteration in range(count_iterations(tiling)):
            tile = iteration * gl.num_programs(0) + gl.program_id(0)
            target = moments + tile * 64 + gl.arange(0, 64, gl.SliceLayout(1, layout))[:, None]
            hopper.mbarrier.wait(handover.full.index(iteration % WARPGROUPS), iteration // WARPGROUPS & 1)
            for row in range(MOMENTS):
                gl.store(target, handover.moments[0].index(row).load(layout))
                target += 64 * tiling.tiles
            arrive(handover.empty)

    @gluon.jit
    def load_weights_role(
        weights: TMA, ring: Ring, steps: gl.tensor, C_BLOCKS: gl.constexpr, STEPS: gl.constexpr
    ) -> None:
        """Resident weights are loaded once. Others cycle through the ring, for all the warpgroups at once."""
        RESIDENT: gl.constexpr = ring.stages.shape[0] == STEPS * C_BLOCKS
        for index in range(STEPS * C_BLOCKS if RESIDENT else steps * C_BLOCKS):
            produce_block(ring, index, weights, (index // C_BLOCKS % STEPS * 128, index % C_BLOCKS * 64))

    @gluon.jit
    def skip_weights(ring: Ring, first: gl.tensor, last: gl.tensor) -> None:
        """Release stages that only other warpgroups need."""
        for index in range(first, last):
            arrive(consumer_wait(ring, index).done)

    @gluon.jit
    def multiply_role(
        own: OwnBlocks,
        inputs: MultiplyInputs,
        WARPGROUP: gl.constexpr,
        OPERAND_BLOCKS: gl.constexpr,
        GATE_BLOCKS: gl.constexpr,
        BIASED: gl.constexpr,
    ) -> None:
        """A step gives a block of left or right, from its values and gates, or two blocks of the output gate."""
        handover = inputs.handover
        out = own.out
        C_BLOCKS: gl.constexpr = handover.normed.shape[0]
        SMEM_BLOCKS: gl.constexpr = own.room[0].shape[0] if len(own.room) else 0
        WARPGROUPS: gl.constexpr = handover.full.shape[0]
        STEPS: gl.constexpr = OPERAND_BLOCKS + (GATE_BLOCKS + 1) // 2
        RESIDENT: gl.constexpr = inputs.weights.stages.shape[0] == STEPS * C_BLOCKS

        next_step = gl.minimum(first_step(WARPGROUP, WARPGROUPS, STEPS), inputs.steps)
        if not RESIDENT:
            skip_weights(inputs.weights, 0, next_step * C_BLOCKS)
        stored = 0
        for iteration in range(WARPGROUP, count_iterations(inputs.tiling), WARPGROUPS):
            hopper.mbarrier.wait(handover.full.index(WARPGROUP), iteration // WARPGROUPS & 1)
            row, offset, _ = read_message(handover.corner)
            mask = handover.mask.load(gl.SliceLayout(1, mma_layout(64)))[:, None]
            for c_block in gl.static_range(SMEM_BLOCKS):
                own.room[0].index(c_block).store(handover.normed.index(c_block).load(mma_layout(64)))
            if SMEM_BLOCKS:
                hopper.fence_async_shared()  # The tensor cores must see them. Each warp reads its own rows.
            normed: gl.tuple = ()
            for c_block in gl.static_range(SMEM_BLOCKS, C_BLOCKS):
                normed = normed + (
                    handover.normed.index(c_block).load(gl.DotOperandLayout(0, mma_layout(128), 2)),
                )
            arrive(handover.empty)

            for step in range(next_step, next_step + STEPS):
                block = step % STEPS
                index = (block if RESIDENT else step) * C_BLOCKS
                operands = normed
                if SMEM_BLOCKS:
                    operands = smem_operands(own.room[0], SMEM_BLOCKS, step) + normed
                acc = multiply(
                    operands, WeightBlocks(inputs.weights, index, iteration == WARPGROUP), RESIDENT
                )
                if BIASED:
                    acc += inputs.bias.index(block).load(gl.SliceLayout(0, mma_layout(128)))[None, :]
                first, second = halves(acc)  # [64 positions, 64 channels]
                if GATE_BLOCKS == 0 or block < OPERAND_BLOCKS:
                    values = first * mask * fast_sigmoid(second, 1.0)
                    stored = store_block(out, stored, values, (row, block * 64, offset), TRANSPOSE=True)
                else:
                    channel = (2 * block - OPERAND_BLOCKS) * 64
                    gates = fast_sigmoid(first, CEILING)
                    stored = store_block(out, stored, gates, (row, channel, offset), TRANSPOSE=True)
                    if GATE_BLOCKS % 2 == 0 or block < STEPS - 1:
                        gates = fast_sigmoid(second, CEILING)
                        stored = store_block(out, stored, gates, (row, channel + 64, offset), TRANSPOSE=True)
            next_step += STEPS
        if not RESIDENT:
            skip_weights(inputs.weights, next_step * C_BLOCKS, inputs.steps * C_BLOCKS)
        hopper.tma.store_wait(0)  # Shared memory must outlive the last stores.

    @gluon.jit(do_not_specialize=["n", "rows", "columns", "tiles", "row_step", "mask_splits"])
    def project_hopper_kernel(
        weights: TMA,
        planes: TMA,
        x: gl.tensor,
        moments: gl.tensor,  # written here, or None
        # Tables
        input_affine: gl.tensor,
        bias: gl.tensor,  # or None
        mask: gl.tensor,
        mask_amax: gl.tensor,
        mask_scale: gl.tensor,  # written here
        next_tile: gl.tensor,  # reset here, for the finish
        # Tiling
        n: gl.int32,
        rows: gl.int32,
        columns: gl.int32,
        tiles: gl.int32,
        row_step: gl.int32,
        mask_splits: gl.int32,
        # The layer, in blocks of 64 channels
        eps: gl.float32,
        C_BLOCKS: gl.constexpr,  # of x
        OPERAND_BLOCKS: gl.constexpr,  # of left and right together
        GATE_BLOCKS: gl.constexpr,  # of the output gate to store
        # HopperProject
        WARPGROUPS: gl.constexpr,
        REGISTERS: gl.constexpr,
        SUBTILE_ROWS: gl.constexpr,
        ROW_THREADS: gl.constexpr,
        X_STAGES: gl.constexpr,
        WEIGHT_STAGES: gl.constexpr,
        STAGING: gl.constexpr,
        SMEM_BLOCKS: gl.constexpr,
    ) -> None:
        STEPS: gl.constexpr = OPERAND_BLOCKS + (GATE_BLOCKS + 1) // 2
        tiling = Tiling(n, rows, columns, tiles, row_step)
        plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        subtiles = gl.allocate_shared_memory(
            x.dtype.element_ty, [X_STAGES * C_BLOCKS, SUBTILE_ROWS, 64], plain
        )
        source = SubtileSource(x, subtiles, tiling)
        # These loads of x come before the PDL wait, which saves about a microsecond. That relies on two things.
        # The kernel before this one does not write these positions. And it lets this one start only after its own
        # wait, so all earlier kernels have completed. tests/kernels/test_pdl.py pins both.
        for subtile in range(X_STAGES):
            request_subtile(source, subtile, C_BLOCKS)

        normed = gl.allocate_shared_memory(gl.float16, [C_BLOCKS, 64, 64], weights.layout)
        tile_mask = gl.allocate_shared_memory(gl.float32, [64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        full = make_barriers(WARPGROUPS, ARRIVALS=2)
        empty = make_barriers(1, ARRIVALS=1 if moments is None else 2).index(0)
        tile_moments: gl.tuple = ()
        if moments is not None:
            tile_moments = (gl.allocate_shared_memory(gl.float32, [MOMENTS, 64, 1], plain),)
        handover = Handover(normed, tile_mask, tile_moments, allocate_messages(1).index(0), full, empty)
        ring = make_ring(allocate_blocks(weights, WEIGHT_STAGES), CONSUMERS=WARPGROUPS)  # [128, 64]
        rooms: gl.tuple = ()
        for _ in gl.static_range(WARPGROUPS):
            room: gl.tuple = ()
            if SMEM_BLOCKS:
                room = (gl.allocate_shared_memory(gl.float16, [SMEM_BLOCKS, 64, 64], weights.layout),)
            rooms = rooms + (room,)
        owns = [OwnBlocks(StagedOutput(planes, allocate_blocks(planes, STAGING)), room) for room in rooms]
        end_prologue()
        gl.store(next_tile, 0, gl.program_id(0) == 0)

        steps = first_step(count_iterations(tiling) - 1, WARPGROUPS, STEPS) + STEPS
        BIASED: gl.constexpr = bias is not None
        biases: Smem = ()
        if BIASED:
            biases = request_table(bias, STEPS, 128)
            hopper.async_copy.wait_group(0)
        inputs = MultiplyInputs(handover, ring, biases, tiling, steps)
        mask_tables = MaskTables(mask, mask_amax, mask_scale, mask_splits)
        # Without moments to store, the lists below are cut short of their last role.
        WORKERS: gl.constexpr = WARPGROUPS + (2 if moments is None else 3)
        if WARPGROUPS == 2:
            gl.warp_specialize(
                [
                    (normalise_role, (source, handover, input_affine, eps, ROW_THREADS)),
                    (multiply_role, (owns[0], inputs, 0, OPERAND_BLOCKS, GATE_BLOCKS, BIASED)),
                    (multiply_role, (owns[1], inputs, 1, OPERAND_BLOCKS, GATE_BLOCKS, BIASED)),
                    (load_weights_role, (weights, ring, steps, C_BLOCKS, STEPS)),
                    (mask_role, (mask_tables, handover, tiling)),
                    (store_moments_role, (handover, moments, tiling)),
                ][: 1 + WORKERS],
                worker_num_warps=[4, 4, 1, 1, 1][:WORKERS],
                worker_num_regs=[REGISTERS, REGISTERS, 24, 24, 24][:WORKERS],
            )
        else:
            gl.warp_specialize(
                [
                    (normalise_role, (source, handover, input_affine, eps, ROW_THREADS)),
                    (multiply_role, (owns[0], inputs, 0, OPERAND_BLOCKS, GATE_BLOCKS, BIASED)),
                    (multiply_role, (owns[1], inputs, 1, OPERAND_BLOCKS, GATE_BLOCKS, BIASED)),
                    (multiply_role, (owns[2], inputs, 2, OPERAND_BLOCKS, GATE_BLOCKS, BIASED)),
                    (load_weights_role, (weights, ring, steps, C_BLOCKS, STEPS)),
                    (mask_role, (mask_tables, handover, tiling)),
                    (store_moments_role, (handover, moments, tiling)),
                ][: 1 + WORKERS],
                worker_num_warps=[4, 4, 4, 1, 1, 1][:WORKERS],
                worker_num_regs=[REGISTERS, REGISTERS, REGISTERS, 24, 24, 24][:WORKERS],
            )

    # ==== kernels/hopper/contract.py: Pass 2 on Hopper: persistent, with tiles of 128 by 256 by 64.
    #
    #     left, right -> producer (1 warp) -> [ring of 4] <--full, empty--> consumers -> [staging] -> product
    #                                                                       (2 warpgroups, of 64 rows each)
    #
    # A stage is two blocks of left, [64, 64], and one of right, [256, 64] or if transposed [64, 256]. A descriptor
    # sees a row of every matrix as one row, and gives zeros beyond the last.
    CONTRACT_STAGES = gl.constexpr(4)  # a power of two

    class GemmSizes(NamedTuple):
        tiles: gl.tensor  # of all the matrices
        rows: gl.tensor
        columns: gl.tensor
        depth: gl.tensor

    class GemmTile(NamedTuple):
        matrix: gl.tensor
        row: gl.tensor
        column: gl.tensor

    class GemmPipeline(NamedTuple):
        ring: Ring  # of right. Its barriers serve left too.
        lefts: Smem  # a block for each stage and consumer
        sizes: GemmSizes

    class GemmSources(NamedTuple):
        left: TMA
        right: TMA
        left_step: gl.tensor  # columns to the next matrix
        right_step: gl.tensor

    @gluon.jit
    def find_gemm_tile(tile: gl.tensor, sizes: GemmSizes) -> GemmTile:
        down = gl.cdiv(sizes.rows, 128)
        across = gl.cdiv(sizes.columns, 256)
        return GemmTile(
            matrix=tile // (down * across), row=tile // across % down * 128, column=tile % across * 256
        )

    @gluon.jit
    def left_block(pipeline: GemmPipeline, index: gl.tensor, HALF: gl.constexpr) -> Smem:
        return pipeline.lefts.index((index & (CONTRACT_STAGES - 1)) * 2 + HALF)

    @gluon.jit
    def contract_producer(
        pipeline: GemmPipeline, sources: GemmSources, LEFT_TRANSPOSED: gl.constexpr
    ) -> None:
        RIGHT_TRANSPOSED: gl.constexpr = pipeline.ring.stages.shape[1] == 64
        STAGE_BYTES: gl.constexpr = 2 * sources.left.block_type.nbytes + sources.right.block_type.nbytes
        index = 0
        for number in range(gl.program_id(0), pipeline.sizes.tiles, gl.num_programs(0)):
            tile = find_gemm_tile(number, pipeline.sizes)
            left_start = tile.matrix * sources.left_step
            right_start = tile.matrix * sources.right_step
            for k in range(0, pipeline.sizes.depth, 64):
                stage = producer_acquire(pipeline.ring, index)
                hopper.mbarrier.expect(stage.done, STAGE_BYTES)
                corner = (
                    (k, right_start + tile.column) if RIGHT_TRANSPOSED else (tile.column, right_start + k)
                )
                tma_load(sources.right, corner, stage.done, stage.block)
                for half in gl.static_range(2):
                    if LEFT_TRANSPOSED:
                        corner = (k, left_start + tile.row + half * 64)
                    else:
                        corner = (tile.row + half * 64, left_start + k)
                    tma_load(sources.left, corner, stage.done, left_block(pipeline, index, half))
                index += 1

    @gluon.jit
    def contract_consumer(
        pipeline: GemmPipeline,
        out: StagedOutput,
        out_step: gl.tensor,
        HALF: gl.constexpr,
        LEFT_TRANSPOSED: gl.constexpr,
    ) -> None:
        """It takes the upper or the lower HALF of each tile's rows."""
        RIGHT_TRANSPOSED: gl.constexpr = pipeline.ring.stages.shape[1] == 64
        index = 0
        stored = 0
        for number in range(gl.program_id(0), pipeline.sizes.tiles, gl.num_programs(0)):
            acc = gl.zeros([64, 256], gl.float32, mma_layout(256))
            for k in range(0, pipeline.sizes.depth, 64):
                a = left_block(pipeline, index, HALF)
                b = consumer_wait(pipeline.ring, index).block
                left = a.permute((1, 0)) if LEFT_TRANSPOSED else a
                right = b if RIGHT_TRANSPOSED else b.permute((1, 0))
                acc = hopper.warpgroup_mma(left, right, acc, is_async=True)
                acc = hopper.warpgroup_mma_wait(1, (acc,))  # The stage before has then been read.
                if k > 0:
                    consumer_release(pipeline.ring, index - 1)
                index += 1
            acc = hopper.warpgroup_mma_wait(0, (acc,))
            consumer_release(pipeline.ring, index - 1)

            blocks = quarters(acc.to(out.staging.dtype))
            tile = find_gemm_tile(number, pipeline.sizes)
            for block in gl.static_range(4):
                if tile.column + block * 64 < pipeline.sizes.columns:  # Beyond that lies the next matrix.
                    corner = (tile.row + HALF * 64, tile.matrix * out_step + tile.column + block * 64)
                    stored = store_block(out, stored, blocks[block], corner, TRANSPOSE=False)
        hopper.tma.store_wait(0)  # Shared memory must outlive the last stores.

    @gluon.jit(do_not_specialize=["tiles", "rows", "columns", "depth"])
    def contract_hopper_kernel(
        left: TMA,
        right: TMA,
        out: TMA,
        # GemmSizes
        tiles: gl.int32,
        rows: gl.int32,
        columns: gl.int32,
        depth: gl.int32,
        # Each array's step to the next matrix
        left_step: gl.int32,
        right_step: gl.int32,
        out_step: gl.int32,
        LEFT_TRANSPOSED: gl.constexpr,
    ) -> None:
        pipeline = GemmPipeline(
            ring=make_ring(allocate_blocks(right, CONTRACT_STAGES), CONSUMERS=2),
            lefts=allocate_blocks(left, 2 * CONTRACT_STAGES),
            sizes=GemmSizes(tiles, rows, columns, depth),
        )
        upper = StagedOutput(out, allocate_blocks(out, 2))
        lower = StagedOutput(out, allocate_blocks(out, 2))
        end_prologue()
        gl.warp_specialize(
            [
                (contract_consumer, (pipeline, upper, out_step, 0, LEFT_TRANSPOSED)),
                (contract_consumer, (pipeline, lower, out_step, 1, LEFT_TRANSPOSED)),
                (
                    contract_producer,
                    (pipeline, GemmSources(left, right, left_step, right_step), LEFT_TRANSPOSED),
                ),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[232, 40],
        )

    # ==== kernels/hopper/tiles.py: What the finishes share: the queue of tiles, and the loading and reading of their blocks.
    #
    # Tiles are runs of 64 positions for each warpgroup. They are drawn from a counter, so that the whole GPU moves
    # through memory in order. Except in the wide finish, the warpgroups are one role, since a second copy of the
    # code would not fit the cache.
    class Source(NamedTuple):
        """An array in global memory, and the ring into which its blocks are loaded."""

        descriptor: TMA
        ring: Ring

    class Scheduler(NamedTuple):
        """What the producer needs to describe a tile to the consumers."""

        queue: Ring  # of messages, each a QueuedTile
        tiling: Tiling
        mask_scale: gl.tensor

    class QueuedTile(NamedTuple):
        line: gl.tensor  # -1 once there are no more tiles
        column: gl.tensor
        mask_scale: gl.tensor

    @gluon.jit
    def push_tile(scheduler: Scheduler, iteration: gl.tensor, tile: gl.tensor, WIDTH: gl.constexpr) -> None:
        tiling = scheduler.tiling
        place = locate_tile(tile, tiling, WIDTH)
        scale = gl.load(scheduler.mask_scale + place.line // tiling.rows, tile < tiling.tiles)
        scale_bits = scale.to(gl.int32, bitcast=True)
        stage = producer_acquire(scheduler.queue, iteration)
        write_message(stage.block, place.line if tile < tiling.tiles else -1, place.column, scale_bits)
        arrive(stage.done)

    @gluon.jit
    def pop_tile(queue: Ring, iteration: gl.tensor) -> QueuedTile:
        stage = consumer_wait(queue, iteration)
        line, column, scale_bits = read_message(stage.block)
        arrive(stage.done)
        return QueuedTile(line, column, scale_bits.to(gl.float32, bitcast=True))

    @gluon.jit
    def draw_tile(next_tile: gl.tensor) -> gl.tensor:
        """A program's first tile is its own number, so the counter deals out those from the last program's on."""
        return gl.num_programs(0) + gl.atomic_add(next_tile, 1, sem="relaxed")

    @gluon.jit
    def produce_blocks(
        source: Source, index: gl.tensor, corner: gl.tuple, AXIS: gl.constexpr, BLOCKS: gl.constexpr
    ) -> gl.tensor:
        """Load BLOCKS times 64 along an axis. It returns the next pipeline index."""
        STEP: gl.constexpr = source.descriptor.block_type.shape[AXIS]
        for first in range(corner[AXIS], corner[AXIS] + 64 * BLOCKS, STEP):
            produce_block(
                source.ring, index, source.descriptor, corner[:AXIS] + (first,) + corner[AXIS + 1 :]
            )
            index += 1
        return index

    @gluon.jit
    def consume_block(
        ring: Ring, index: gl.tensor, PLANES: gl.constexpr, RELEASE: gl.constexpr = 1
    ) -> gl.tensor:
        """A block, as float32 [positions, channels]. Then it frees the RELEASE stages that end with this one."""
        stage = consumer_wait(ring, index).block
        block = stage.reshape([stage.shape[1], stage.shape[2]])
        if PLANES:
            block = block.permute((1, 0))
        values = block.load(mma_layout(block.shape[1], gl.num_warps()))
        if RELEASE:
            hopper.fence_async_shared()  # Otherwise the TMA can refill a stage before a slow read of it.
            consumer_release(ring, index + 1 - RELEASE, RELEASE)
        return widen(values)

    @gluon.jit
    def channel_row(table: Smem, row: gl.tensor) -> gl.tensor:
        """64 values of a table, as [1, channels]."""
        return table.index(row).load(gl.SliceLayout(0, mma_layout(64, gl.num_warps())))[None, :]

    @gluon.jit
    def find_pivot(block: gl.tensor) -> gl.tensor:
        """Each row's mean, [positions, 1]. It is summed in pairs, so that it is exact for a constant row."""
        sums = block
        for _ in gl.static_range(3):
            first, second = halves(sums)
            sums = first + second
        return gl.convert_layout(gl.sum(sums, 1)[:, None] * (1.0 / 64), block.type.layout, True)

    @gluon.jit
    def as_operand(block: gl.tensor) -> gl.tensor:
        """A 16-bit block as the left operand of a wgmma, in registers."""
        return gl.convert_layout(block, gl.DotOperandLayout(0, block.type.layout, 2), True)

    # ==== kernels/hopper/finish.py: Pass 3 on Hopper, with the gate before the output projection: a persistent kernel with three roles.
    #
    #     counter -> load tiles (1 warp) -> [tile queue] <--full, empty--> both other roles
    #     product, then any stored gate --> [plane ring] <--full, empty--> finish -> [staging] -> y
    #     or x, to compute the gate ----------> [x ring] <--full, empty--> (1 or 2 warpgroups)
    #     weights -> load (1 warp) ------> [weight ring] <--full, empty-->
    #
    # The gate is either GATE_FROM_X, or was stored by the projection.
    class GateFirstRings(NamedTuple):
        queue: Ring
        planes: Ring
        x: Ring
        weights: Ring

    class GateFirstTables(NamedTuple):
        """In shared memory, as [rows * blocks, 64]."""

        input_affine: Smem  # or () if the gate is stored
        product_affine: Smem
        output_affine: Smem

    class CentredTile(NamedTuple):
        blocks: gl.tuple  # each [positions, 64], less the pivot
        stats: RowStats

    @gluon.jit
    def load_tiles_role(
        product: Source,
        gate_source: Source,
        next_tile: gl.tensor,
        scheduler: Scheduler,
        C_BLOCKS: gl.constexpr,
        H_BLOCKS: gl.constexpr,
        GATE_FROM_X: gl.constexpr,
    ) -> None:
        WIDTH: gl.constexpr = product.descriptor.block_type.shape[2]
        iteration = 0
        index = 0  # in the plane ring
        tile = gl.program_id(0)
        while tile < scheduler.tiling.tiles:
            push_tile(scheduler, iteration, tile, WIDTH)
            place = locate_tile(tile, scheduler.tiling, WIDTH)
            if GATE_FROM_X:
                produce_blocks(gate_source, iteration * C_BLOCKS, (place.line, place.column, 0), 2, C_BLOCKS)
            index = produce_blocks(product, index, (place.plane_row, 0, place.plane_offset), 1, H_BLOCKS)
            if not GATE_FROM_X:
                index = produce_blocks(
                    gate_source, index, (place.plane_row, 0, place.plane_offset), 1, H_BLOCKS
                )
            iteration += 1
            tile = draw_tile(next_tile)
        push_tile(scheduler, iteration, tile, 64)  # This tells the others to stop.

    @gluon.jit
    def load_finish_weights_role(
        gate_weights: Source,  # or () if the gate is stored
        output_weights: Source,
        queue: Ring,
        C_BLOCKS: gl.constexpr,
        H_BLOCKS: gl.constexpr,
        GATE_FROM_X: gl.constexpr,
        RESIDENT: gl.constexpr,
    ) -> None:
        """Resident weights are loaded once, and others for each tile."""
        iteration = 0
        index = 0
        while pop_tile(queue, iteration).line >= 0:
            if iteration == 0 or not RESIDENT:
                if GATE_FROM_X:
                    for h_block in range(H_BLOCKS):
                        index = produce_blocks(gate_weights, index, (h_block * 64, 0), 1, C_BLOCKS)
                for c_block in range(C_BLOCKS):
                    index = produce_blocks(output_weights, index, (c_block * 64, 0), 1, H_BLOCKS)
            iteration += 1

    @gluon.constexpr_function
    def stages_to_release(block: int, blocks: int, stages: int) -> int:
        """One release for the whole tile takes fewer barriers. It needs a ring that holds the whole tile."""
        if stages < blocks:
            return 1
        return blocks if block == blocks - 1 else 0

    @gluon.jit
    def centre(blocks: gl.tuple, eps: gl.tensor) -> CentredTile:
        pivot = find_pivot(blocks[0])
        centred = [values - pivot for values in blocks]
        return CentredTile(centred, row_stats(centred, eps, 64 * len(blocks)))

    @gluon.jit
    def read_x(ring: Ring, index: gl.tensor, C_BLOCKS: gl.constexpr) -> gl.tuple:
        blocks: gl.tuple = ()
        for block in gl.static_range(C_BLOCKS):
            values = consume_block(
                ring, index + block, False, stages_to_release(block, C_BLOCKS, ring.stages.shape[0])
            )
            blocks = blocks + (values,)
        return blocks

    @gluon.jit
    def read_product(
        ring: Ring, index: gl.tensor, affine: Smem, scale: gl.tensor, H_BLOCKS: gl.constexpr
    ) -> gl.tuple:
        """In its true scale. `scale` is the square of the mask's."""
        blocks: gl.tuple = ()
        for block in gl.static_range(H_BLOCKS):
            values = consume_block(
                ring, index + block, True, stages_to_release(block, H_BLOCKS, ring.stages.shape[0])
            )
            blocks = blocks + (values * (channel_row(affine, PRODUCT_SCALE * H_BLOCKS + block) * scale),)
        return blocks

    @gluon.jit
    def normalise_centred(
        tile: CentredTile, affine: Smem, BLOCK: gl.constexpr, GAMMA: gl.constexpr, BETA: gl.constexpr
    ) -> gl.tensor:
        gamma = channel_row(affine, GAMMA * len(tile.blocks) + BLOCK)
        beta = channel_row(affine, BETA * len(tile.blocks) + BLOCK)
        return apply_norm(tile.blocks[BLOCK], tile.stats, gamma, beta)

    @gluon.jit
    def gate_first_role(
        out: StagedOutput,
        rings: GateFirstRings,
        tables: GateFirstTables,
        eps: gl.tensor,
        C_BLOCKS: gl.constexpr,
        H_BLOCKS: gl.constexpr,
        GATE_FROM_X: gl.constexpr,
        RESIDENT: gl.constexpr,
    ) -> None:
        PLANE_BLOCKS: gl.constexpr = H_BLOCKS if GATE_FROM_X else 2 * H_BLOCKS  # of each tile
        hopper.async_copy.wait_group(0)
        sync_warps()  # Each thread copied a part of the tables.
        stored = 0
        iteration = 0
        index = 0  # in the weight ring
        tile = pop_tile(rings.queue, 0)
        while tile.line >= 0:
            arriving = iteration == 0
            x: gl.tuple = ()
            if GATE_FROM_X:
                x_tile = centre(read_x(rings.x, iteration * C_BLOCKS, C_BLOCKS), eps)
                for block in gl.static_range(C_BLOCKS):
                    normed = normalise_centred(x_tile, tables.input_affine, block, INPUT_GAMMA, INPUT_BETA)
                    x = x + (as_operand(normed.to(gl.float16)),)

            # Positions in the padding may hold anything. Each row keeps to itself, and the store clips those.
            first = iteration * PLANE_BLOCKS
            scale = tile.mask_scale * tile.mask_scale
            product = centre(read_product(rings.planes, first, tables.product_affine, scale, H_BLOCKS), eps)
            z: gl.tuple = ()
            for block in gl.static_range(H_BLOCKS):
                if GATE_FROM_X:
                    logit = multiply(x, WeightBlocks(rings.weights, index, arriving), RESIDENT)
                    gate = fast_sigmoid(logit, CEILING)
                    index += C_BLOCKS
                else:
                    gate = consume_block(rings.planes, (2 * iteration + 1) * H_BLOCKS + block, True)
                normed = normalise_centred(product, tables.product_affine, block, PRODUCT_GAMMA, PRODUCT_BETA)
                z = z + (as_operand((normed * gate).to(gl.float16)),)

            for c_block in range(C_BLOCKS):
                update = multiply(
                    z, WeightBlocks(rings.weights, index + c_block * H_BLOCKS, arriving), RESIDENT
                )
                update *= channel_row(tables.output_affine, OUTPUT_SCALE * C_BLOCKS + c_block)
                stored = store_block(
                    out, stored, update, (tile.line, tile.column, c_block * 64), TRANSPOSE=False
                )
            iteration += 1
            index = 0 if RESIDENT else index + C_BLOCKS * H_BLOCKS
            tile = pop_tile(rings.queue, iteration)
        hopper.tma.store_wait(0)  # Shared memory must outlive the last stores.

    @gluon.jit(do_not_specialize=["n", "rows", "columns", "tiles", "row_step"])
    def finish_hopper_kernel(
        product: TMA,
        gate_source: TMA,  # x if there are X_STAGES, and otherwise the stored gate
        gate_weights: TMA,
        weights: TMA,
        y: TMA,
        # Tables
        input_affine: gl.tensor,
        product_affine: gl.tensor,
        output_affine: gl.tensor,
        mask_scale: gl.tensor,
        next_tile: gl.tensor,
        # Tiling
        n: gl.int32,
        rows: gl.int32,
        columns: gl.int32,
        tiles: gl.int32,
        row_step: gl.int32,
        # The layer, in blocks of 64 channels
        eps: gl.float32,
        C_BLOCKS: gl.constexpr,  # of x
        H_BLOCKS: gl.constexpr,  # of the product
        # GateFirstFinish
        X_STAGES: gl.constexpr,
        WEIGHT_STAGES: gl.constexpr,
        STAGING: gl.constexpr,
    ) -> None:
        GATE_FROM_X: gl.constexpr = X_STAGES > 0
        RESIDENT: gl.constexpr = (2 if GATE_FROM_X else 1) * C_BLOCKS * H_BLOCKS <= WEIGHT_STAGES
        queue = make_ring(allocate_messages(2), CONSUMERS=2)
        weight_ring = make_ring(allocate_blocks(weights, WEIGHT_STAGES), CONSUMERS=1)  # [64, 64]
        plane_ring = make_ring(allocate_blocks(product, 2), CONSUMERS=1)  # [64 channels, positions]
        gate_ring = (
            make_ring(allocate_blocks(gate_source, X_STAGES), CONSUMERS=1) if GATE_FROM_X else plane_ring
        )
        end_prologue()

        tables = GateFirstTables(
            input_affine=request_table(input_affine, (INPUT_BETA + 1) * C_BLOCKS, 64) if GATE_FROM_X else (),
            product_affine=request_table(product_affine, (PRODUCT_BETA + 1) * H_BLOCKS, 64),
            output_affine=request_table(output_affine, (OUTPUT_SCALE + 1) * C_BLOCKS, 64),
        )
        out = StagedOutput(y, allocate_blocks(y, STAGING))
        rings = GateFirstRings(queue=queue, planes=plane_ring, x=gate_ring, weights=weight_ring)
        scheduler = Scheduler(queue, Tiling(n, rows, columns, tiles, row_step), mask_scale)
        products = Source(product, plane_ring)
        gates = Source(gate_source, gate_ring)
        for_gate = Source(gate_weights, weight_ring) if GATE_FROM_X else ()
        for_output = Source(weights, weight_ring)
        gl.warp_specialize(
            [
                (gate_first_role, (out, rings, tables, eps, C_BLOCKS, H_BLOCKS, GATE_FROM_X, RESIDENT)),
                (load_tiles_role, (products, gates, next_tile, scheduler, C_BLOCKS, H_BLOCKS, GATE_FROM_X)),
                (
                    load_finish_weights_role,
                    (for_gate, for_output, queue, C_BLOCKS, H_BLOCKS, GATE_FROM_X, RESIDENT),
                ),
            ],
            worker_num_warps=[1, 1],
            worker_num_regs=[24, 24],
        )


# ==== kernels/norms.py: Both LayerNorms: for a kernel that keeps their output in registers, and as kernels of their own.
#
# A norm's own kernel writes *by position*: [position, channel], with both padded as in the planes.
@triton.jit
def load_past_l1(pointers: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """For a program's own tile, which would push the weights and tables that all programs read out of L1."""
    return tl.load(pointers, wanted, 0.0, cache_modifier=".cg")


@triton.jit
def normalise_x(
    x: tl.tensor,
    real: tl.tensor,
    affine: tl.tensor,
    eps: tl.tensor,
    dtype: tl.constexpr,
    DIM: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tuple:
    """LayerNorm of the rows at pointers `x`, as a tuple of [rows, DEPTH] blocks."""
    PADDED_DIM: tl.constexpr = (DIM + BLOCK - 1) // BLOCK * BLOCK
    a = tl.load(x, real, 0.0)
    b = tl.load(x + 1 % DIM, real, 0.0)
    c = tl.load(x + 2 % DIM, real, 0.0)
    pivot = median(a.to(tl.float32), b.to(tl.float32), c.to(tl.float32))[:, None]
    columns = tl.arange(0, DEPTH)[None, :]
    centred: tl.tuple = ()
    for first in tl.static_range(0, PADDED_DIM, DEPTH):
        used = columns < DIM - first
        values = load_past_l1(x[:, None] + first + columns, real[:, None] & used).to(tl.float32) - pivot
        if first + DEPTH > DIM:
            values = tl.where(used, values, 0.0)
        centred = centred + (values,)
    stats = row_stats(centred, eps, DIM)
    normed: tl.tuple = ()
    for block in tl.static_range(PADDED_DIM // DEPTH):
        gamma = tl.load(affine + INPUT_GAMMA * PADDED_DIM + block * DEPTH + columns)
        beta = tl.load(affine + INPUT_BETA * PADDED_DIM + block * DEPTH + columns)
        normed = normed + (apply_norm(centred[block], stats, gamma, beta).to(dtype),)
    return normed


@triton.jit
def normalise_product(
    z: tl.tensor, mask_scale: tl.tensor, affine: tl.tensor, eps: tl.tensor, HIDDEN: tl.constexpr
) -> tl.tensor:
    """LayerNorm of [positions, channels] from the product's planes, in float32. Past HIDDEN it is zeros."""
    PADDED_HIDDEN: tl.constexpr = (HIDDEN + BLOCK - 1) // BLOCK * BLOCK
    hidden = tl.arange(0, z.shape[1])
    used = hidden < HIDDEN
    channel_scales = tl.load(affine + PRODUCT_SCALE * PADDED_HIDDEN + hidden, used, 0.0)
    gamma = tl.load(affine + PRODUCT_GAMMA * PADDED_HIDDEN + hidden, used, 0.0)
    beta = tl.load(affine + PRODUCT_BETA * PADDED_HIDDEN + hidden, used, 0.0)
    z = z.to(tl.float32) * (channel_scales * mask_scale * mask_scale)[None, :]
    z -= tl.sum(z, 1)[:, None] * (1.0 / HIDDEN)
    if z.shape[1] > HIDDEN:
        z = tl.where(used[None, :], z, 0.0)
    z *= tl.rsqrt(tl.sum(z * z, 1)[:, None] * (1.0 / HIDDEN) + eps)
    return z * gamma[None, :] + beta[None, :]


@triton.jit
def find_mask_scale(mask_amax: tl.tensor, splits: tl.tensor, element: tl.tensor) -> tl.tensor:
    split = tl.arange(0, MAX_SPLITS)
    return scale_above(tl.max(tl.load(mask_amax + element * splits + split, split < splits, 0.0)))


@triton.jit(do_not_specialize=["n", "rows", "columns", "first_tile", "mask_splits"])
def project_norm_kernel(
    x: tl.tensor,
    normed: tl.tensor,  # from `first_tile` on
    # Tables
    input_affine: tl.tensor,
    mask_amax: tl.tensor,
    mask_scale: tl.tensor,  # written here
    # The window of x
    n: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    first_tile: tl.int32,
    mask_splits: tl.int32,
    # The layer
    eps: tl.float32,
    DIM: tl.constexpr,
    # A program's tile
    POSITIONS: tl.constexpr,  # at most BLOCK
) -> None:
    PADDED_DIM: tl.constexpr = (DIM + BLOCK - 1) // BLOCK * BLOCK
    start = tl.program_id(0) * POSITIONS
    first = first_tile * BLOCK + start
    if first % (rows * padded(columns)) == 0:
        element = first // (rows * padded(columns))
        tl.store(mask_scale + element, find_mask_scale(mask_amax, mask_splits, element))

    at = locate_positions(first, rows, columns, POSITIONS)
    x = rows_in_x(x, at, n, DIM)
    blocks = normalise_x(x, at.real, input_affine, eps, normed.dtype.element_ty, DIM, BLOCK)
    normed += start.to(tl.int64) * PADDED_DIM
    normed += tl.arange(0, POSITIONS)[:, None] * PADDED_DIM + tl.arange(0, BLOCK)[None, :]
    for block in tl.static_range(len(blocks)):
        tl.store(normed + block * BLOCK, blocks[block])


# ==== kernels/project.py: Pass 1: LayerNorm, five projections, gates and mask, from x to planes.
#
# `project_kernel` keeps a normalised tile on the SM, and takes every channel in turn. For a tile that is too
# wide for that, `project_tiled_kernel` is an ordinary product that follows a kernel for the norm.
@triton.jit
def project_rows(normed: tl.tuple, weights: tl.tensor, bias: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """[rows, positions]: these rows of the packed projection, of the blocks of normalised x."""
    POSITIONS: tl.constexpr = normed[0].shape[0]
    DEPTH: tl.constexpr = normed[0].shape[1]
    acc = tl.zeros([rows.shape[0], POSITIONS], tl.float32)
    for block in tl.static_range(len(normed)):
        columns = block * DEPTH + tl.arange(0, DEPTH)
        weight = tl.load(weights + rows[:, None] * (len(normed) * DEPTH) + columns[None, :])
        acc = half_matmul(weight, tl.trans(normed[block]), acc)
    if bias is not None:
        acc += tl.load(bias + rows)[:, None]
    return acc


@triton.jit
def load_mask(mask: tl.tensor, at: Positions, n: tl.tensor) -> tl.tensor:
    return tl.load(mask + (at.line * padded(n) + at.column) + at.inside, at.live, 0.0)


@triton.jit
def store_channels(
    planes: tl.tensor, channel_stride: tl.tensor, channels: tl.tensor, live: tl.tensor, values: tl.tensor
) -> None:
    """[channels, positions]. `planes` points to those positions in channel 0."""
    targets = planes[None, :] + channels.to(tl.int64)[:, None] * channel_stride
    tl.store(targets, rounded(values, planes.dtype.element_ty), live[None, :])


@triton.jit
def channel_zero(
    planes: tl.tensor, right: tl.tensor, channel: tl.tensor, channel_stride: tl.tensor, OPERANDS: tl.constexpr
) -> tl.tensor:
    """Where the planes would have to start, for this channel to land in its place."""
    if right is not None:
        # As integers, since Triton 3.6 for ROCm cannot choose between these pointers.
        for_right = (right - OPERANDS // 2 * channel_stride).to(tl.int64)
        address = tl.where(channel < OPERANDS // 2, planes.to(tl.int64), for_right)
        planes = tl.multiple_of(address.to(planes.dtype), 16)
    return planes


@triton.jit(do_not_specialize=["n", "rows", "columns", "mask_splits"])
def project_kernel(
    x: tl.tensor,
    planes: tl.tensor,
    right: tl.tensor,  # its planes, if they do not follow left's, or None
    # Tables
    input_affine: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,  # or None
    mask: tl.tensor,
    mask_amax: tl.tensor,
    mask_scale: tl.tensor,  # written here
    # The window of x, and the strides of the planes
    n: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    row_stride: tl.int64,
    channel_stride: tl.int64,
    mask_splits: tl.int32,
    # The layer
    eps: tl.float32,
    DIM: tl.constexpr,
    OPERANDS: tl.constexpr,  # channels of left and right together
    GATES: tl.constexpr,  # channels of the output gate to store
    # One product's tile
    DEPTH: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A program takes POSITIONS positions of one batch element."""
    tiles = rows * tl.cdiv(columns, BLOCK)
    programs = tl.cdiv(tiles * BLOCK, POSITIONS)
    element = tl.program_id(0) // programs
    start = tl.program_id(0) % programs * POSITIONS
    at = locate_positions(element * tiles * BLOCK + start, rows, columns, POSITIONS, (element + 1) * tiles)
    scale = find_mask_scale(mask_amax, mask_splits, element)
    tl.store(mask_scale + element, scale, start == 0)
    scaled_mask = load_mask(mask, at, n) * reciprocal(scale)

    x = rows_in_x(x, at, n, DIM)
    normed = normalise_x(x, at.real, input_affine, eps, weights.dtype.element_ty, DIM, DEPTH)

    offsets = plane_offsets(at, row_stride)
    for first in range(0, OPERANDS, CHANNELS):  # left, then right
        channels = first + tl.arange(0, CHANNELS)
        # The gate goes first, so that its arithmetic hides the wait for the value's weights.
        gate = gated(scaled_mask[None, :], project_rows(normed, weights, bias, packed_row(channels) + BLOCK))
        value = project_rows(normed, weights, bias, packed_row(channels)) * gate
        start_of_planes = channel_zero(planes, right, first, channel_stride, OPERANDS)
        store_channels(start_of_planes + offsets, channel_stride, channels, at.live, value)
    for first in range(OPERANDS, OPERANDS + GATES, CHANNELS):  # the output gate
        channels = first + tl.arange(0, CHANNELS)
        value = gated(CEILING, project_rows(normed, weights, bias, channels + OPERANDS))
        store_channels(planes + offsets, channel_stride, channels, at.live, value)


@triton.jit(do_not_specialize=["n", "rows", "columns", "first_tile", "tiles"])
def project_tiled_kernel(
    normed: tl.tensor,  # by position: `tiles` tiles, from `first_tile` on
    planes: tl.tensor,
    right: tl.tensor,  # its planes, if they do not follow left's, or None
    # Tables
    weights: tl.tensor,
    bias: tl.tensor,  # or None
    mask: tl.tensor,
    mask_scale: tl.tensor,
    # The window of x, and the strides of the planes
    n: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    first_tile: tl.int32,
    tiles: tl.int32,
    row_stride: tl.int64,
    channel_stride: tl.int64,
    # The layer
    PADDED_DIM: tl.constexpr,
    OPERANDS: tl.constexpr,  # channels of left and right together
    GATES: tl.constexpr,  # channels of the output gate to store
    # A program's tile
    DEPTH: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,  # at most BLOCK
    PRECISION: tl.constexpr,
) -> None:
    """A program multiplies two runs of packed rows, BLOCK apart: an operand and its gate, or the output gate.

    Neighbouring programs share their positions, which so stay in L2.
    """
    PROGRAMS: tl.constexpr = (OPERANDS + (GATES + 2 * BLOCK - 1) // (2 * BLOCK) * BLOCK) // CHANNELS
    start = tl.program_id(0) // PROGRAMS * POSITIONS
    first = tl.program_id(0) % PROGRAMS * CHANNELS
    channels = first + tl.arange(0, CHANNELS)
    weight_rows = packed_row(first) + tl.arange(0, CHANNELS)
    at = locate_positions(first_tile * BLOCK + start, rows, columns, POSITIONS, first_tile + tiles)
    scaled_mask = load_mask(mask, at, n) * reciprocal(tl.load(mask_scale + at.element, at.live, 1.0))

    depths = tl.arange(0, DEPTH)
    normed += start.to(tl.int64) * PADDED_DIM
    normed += tl.arange(0, POSITIONS)[None, :] * PADDED_DIM + depths[:, None]
    weights += weight_rows[:, None] * PADDED_DIM + depths[None, :]
    low = tl.zeros([CHANNELS, POSITIONS], tl.float32)
    high = tl.zeros([CHANNELS, POSITIONS], tl.float32)
    for depth in range(0, PADDED_DIM, DEPTH):
        block = tl.load(normed + depth, at.live[None, :], 0.0)  # [DEPTH, POSITIONS]
        low = matmul(tl.load(weights + depth), block, low, PRECISION)
        high = matmul(tl.load(weights + BLOCK * PADDED_DIM + depth), block, high, PRECISION)
    if bias is not None:
        low += tl.load(bias + weight_rows)[:, None]
        high += tl.load(bias + weight_rows + BLOCK)[:, None]

    planes = channel_zero(planes, right, first, channel_stride, OPERANDS) + plane_offsets(at, row_stride)
    if GATES == 0 or first < OPERANDS:
        store_channels(planes, channel_stride, channels, at.live, gated(low * scaled_mask[None, :], high))
    else:
        store_channels(planes, channel_stride, weight_rows - OPERANDS, at.live, gated(CEILING, low))
        if packed_row(first) + BLOCK < 2 * OPERANDS + GATES:
            store_channels(
                planes, channel_stride, weight_rows + BLOCK - OPERANDS, at.live, gated(CEILING, high)
            )


# ==== kernels/contract.py: Pass 2: one matrix product for each channel and batch element.
@triton.jit
def load_operand(
    matrix: tl.tensor,
    stride: tl.tensor,
    lines: tl.tensor,
    k: tl.tensor,
    line_count: tl.tensor,
    depth: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """A matrix's rows are padded with zeros, so the bound along them is a multiple of the tile."""
    if TRANSPOSED:
        pointers = matrix + k.to(tl.int64) * stride + lines
        return tl.load(pointers, (k < depth) & (lines < padded(line_count)), 0.0)
    else:
        return tl.load(matrix + lines.to(tl.int64) * stride + k, lines < line_count, 0.0)


@triton.jit(do_not_specialize=["rows", "columns", "depth", "steps"])
def contract_kernel(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    # One product's sizes
    rows: tl.int32,
    columns: tl.int32,
    depth: tl.int32,
    steps: tl.int32,  # of DEPTH
    # Each array's step to the next matrix, and stride to the next row
    left_step: tl.int64,
    left_stride: tl.int64,
    right_step: tl.int64,
    right_stride: tl.int64,
    out_step: tl.int64,
    out_stride: tl.int64,
    LEFT_TRANSPOSED: tl.constexpr,
    RIGHT_TRANSPOSED: tl.constexpr,
    # A program's tile
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    down = tl.cdiv(rows, ROWS)
    across = tl.cdiv(columns, COLUMNS)
    matrix = (tl.program_id(0) // (down * across)).to(tl.int64)
    left += matrix * left_step
    right += matrix * right_step
    i = tl.program_id(0) // across % down * ROWS + tl.arange(0, ROWS)[:, None]
    j = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(steps):
        k = step * DEPTH + tl.arange(0, DEPTH)
        a = load_operand(left, left_stride, i, k[None, :], rows, depth, LEFT_TRANSPOSED)
        b = load_operand(right, right_stride, j, k[:, None], columns, depth, RIGHT_TRANSPOSED)
        acc = matmul(a, b, acc, PRECISION)
    out += matrix * out_step + i.to(tl.int64) * out_stride + j
    tl.store(out, rounded(acc, out.dtype.element_ty), (i < rows) & (j < padded(columns)))


# ==== kernels/finish.py: Pass 3: LayerNorm over the channels, output gate and output projection, and any dropout and residual.
#
# `finish_kernel` keeps a normalised tile on the SM, and takes every output in turn. For a tile that is too wide
# for that, `finish_tiled_kernel` is two ordinary products that follow a kernel for each norm.
@triton.jit
def multiply_blocks(blocks: tl.tuple, weights: tl.tensor, outputs: tl.tensor) -> tl.tensor:
    """[positions, outputs], from blocks of [positions, inputs] and those rows of the weights."""
    DEPTH: tl.constexpr = blocks[0].shape[1]
    weights += outputs[None, :] * (len(blocks) * DEPTH) + tl.arange(0, DEPTH)[:, None]
    acc = tl.zeros([blocks[0].shape[0], outputs.shape[0]], tl.float32)
    for block in tl.static_range(len(blocks)):
        acc = half_matmul(blocks[block], tl.load(weights + block * DEPTH), acc)
    return acc


@triton.jit
def output_gate(logit: tl.tensor, bias: tl.tensor, outputs: tl.tensor) -> tl.tensor:
    if bias is not None:
        logit += tl.load(bias + outputs)[None, :]
    return gated(CEILING, logit)


@triton.jit
def output_row(affine: tl.tensor, ROW: tl.constexpr, outputs: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """[1, outputs], from a row of the output projection's table."""
    PADDED_DIM: tl.constexpr = (DIM + BLOCK - 1) // BLOCK * BLOCK
    return tl.load(affine + ROW * PADDED_DIM + outputs)[None, :]


@triton.jit
def find_factors(
    dropout: tl.tensor, steps: tl.tuple, rows: tl.tensor, at: Positions, WIDTH: tl.constexpr
) -> tl.tensor:
    """Pointers to the dropout mask for these positions, if there is one."""
    if dropout is None:
        return 0
    else:
        batch_step, row_step, column_step = steps
        layout = DropoutMask(dropout, batch_step, row_step, column_step, rows)
        return dropout_at(layout, at.line, at.column + at.inside, WIDTH)


@triton.jit
def store_result(
    update: tl.tensor,
    y: tl.tensor,
    residual: tl.tensor,  # or None
    factors: tl.tensor,  # pointers to the dropout mask, if DROPOUT_WIDTH is not 0
    at: Positions,
    n: tl.tensor,
    outputs: tl.tensor,
    DIM: tl.constexpr,
    DROPOUT_WIDTH: tl.constexpr,
    IN_PLACE: tl.constexpr,
) -> None:
    real = at.real[:, None]
    if DIM % BLOCK:
        real &= (outputs < DIM)[None, :]
    if DROPOUT_WIDTH > 1:
        update *= tl.load(factors[:, None] + outputs[None, :], real).to(tl.float32)
    elif DROPOUT_WIDTH == 1:
        update *= tl.load(factors, at.real).to(tl.float32)[:, None]
    if residual is not None:
        update += tl.load(rows_in_x(residual, at, n, DIM)[:, None] + outputs[None, :], real).to(tl.float32)
    if IN_PLACE:
        tl.debug_barrier()  # Several threads may read an element that one of them writes.
    tl.store(rows_in_x(y, at, n, DIM)[:, None] + outputs[None, :], rounded(update, y.dtype.element_ty), real)


@triton.jit(do_not_specialize=["n", "rows", "columns", *DROPOUT_STEPS])
def finish_kernel(
    product: tl.tensor,
    gate: tl.tensor,  # or None, if it is computed from x
    x: tl.tensor,  # or None, if the gate is stored
    residual: tl.tensor,  # x, or None. It may be y.
    dropout: tl.tensor,  # or None
    y: tl.tensor,
    # Tables
    weights: tl.tensor,
    gate_weights: tl.tensor,
    gate_bias: tl.tensor,  # or None
    input_affine: tl.tensor,
    output_affine: tl.tensor,
    product_affine: tl.tensor,
    mask_scale: tl.tensor,
    # The window of y, and the strides of the planes
    n: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    product_stride: tl.int64,
    product_channel_stride: tl.int64,
    gate_stride: tl.int64,
    gate_channel_stride: tl.int64,
    # The dropout mask's layout
    dropout_batch_step: tl.int32,
    dropout_row_step: tl.int32,
    dropout_column_step: tl.int32,
    DROPOUT_WIDTH: tl.constexpr,
    # The layer
    eps: tl.float32,
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    HIDDEN_SPAN: tl.constexpr,
    GATE_LAST: tl.constexpr,
    IN_PLACE: tl.constexpr,
    # One product's tile
    POSITIONS: tl.constexpr,  # at most BLOCK
    OUTPUTS: tl.constexpr,
) -> None:
    """Positions in the padding may hold anything. No position affects another, and those are not stored."""
    PADDED_HIDDEN: tl.constexpr = (HIDDEN + BLOCK - 1) // BLOCK * BLOCK
    start = tl.program_id(0) * POSITIONS
    at = locate_positions(start, rows, columns, POSITIONS)
    scale = tl.load(mask_scale + start // (rows * padded(columns)))
    hidden = tl.arange(0, HIDDEN_SPAN)
    channels = hidden.to(tl.int64)[None, :]
    used = (hidden < HIDDEN)[None, :]
    product += plane_offsets(at, product_stride)[:, None]
    z = load_past_l1(product + channels * product_channel_stride, used)
    if gate is None:
        x = rows_in_x(x, at, n, DIM)
        normed = normalise_x(x, at.real, input_affine, eps, weights.dtype.element_ty, DIM, BLOCK)
        if OUTPUTS >= DIM:  # x is then spent before the product takes its place in shared memory.
            every = tl.arange(0, OUTPUTS)
            logit = multiply_blocks(normed, gate_weights, every)
            gates = output_gate(logit, gate_bias, every).to(weights.dtype.element_ty)
    else:
        gate += plane_offsets(at, gate_stride)[:, None]
    if not GATE_LAST:
        gates = tl.load(gate + channels * gate_channel_stride, used, 0.0)
    z = normalise_product(z, scale, product_affine, eps, HIDDEN)
    if not GATE_LAST:
        z *= gates.to(tl.float32)
    operand = z.to(weights.dtype.element_ty)

    dropout_steps = dropout_batch_step, dropout_row_step, dropout_column_step
    factors = find_factors(dropout, dropout_steps, rows, at, DROPOUT_WIDTH)
    for first in range(0, DIM, OUTPUTS):
        outputs = first + tl.arange(0, OUTPUTS)
        offsets = outputs[None, :] * PADDED_HIDDEN + hidden[:, None]
        weight = tl.load(weights + offsets, (hidden < PADDED_HIDDEN)[:, None], 0.0)
        scales = output_row(output_affine, OUTPUT_SCALE, outputs, DIM)  # Early, to overlap the product.
        update = half_matmul(operand, weight, tl.zeros([POSITIONS, OUTPUTS], tl.float32)) * scales
        if gate_bias is not None:
            update += output_row(output_affine, OUTPUT_BIAS, outputs, DIM)
        if gate is None and OUTPUTS >= DIM:
            update *= gates.to(tl.float32)
        elif gate is None:
            update *= output_gate(multiply_blocks(normed, gate_weights, outputs), gate_bias, outputs)
        elif GATE_LAST:
            update *= tl.load(gate + outputs.to(tl.int64)[None, :] * gate_channel_stride).to(tl.float32)
        store_result(update, y, residual, factors, at, n, outputs, DIM, DROPOUT_WIDTH, IN_PLACE)


# ==== runtime/support.py: Which family of kernels a device can run.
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
    wgmma: bool = False  # Only Hopper has it. A product then takes its operands from shared memory.


@cache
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
        return Support(
            "portable", f"the Hopper kernels are not known to compile on {name}", *resources, wgmma=True
        )
    return Support("hopper", "", *resources, wgmma=True)


# ==== runtime/compat.py: Every private name of torch and Triton in use, each with a public fallback.
#
# They save host time: the GPU idles until the projection is launched, so each microsecond before that counts.
GUARDS = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
"""What torch.compile's own generated code uses to check its inputs and to allocate."""
FUNCTORCH_ACTIVE = getattr(torch._C, "_are_functorch_transforms_active", None)
forward_level = partial(vars(forward_ad).get, "_current_level")
HAS_LEVEL = forward_level() is not None
DIRECT_RELEASES = ((3, 6), (3, 7), (3, 8), (3, 9))
"""The Triton releases whose C launcher has been called directly on a GPU."""


def is_transformed(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Whether these are under torch.func or forward-mode differentiation."""
    if FUNCTORCH_ACTIVE is not None and HAS_LEVEL:
        return FUNCTORCH_ACTIVE() or forward_ad._current_level >= 0
    given = [tensor for tensor in tensors if isinstance(tensor, torch.Tensor)]
    return any(torch.func.debug_unwrap(t) is not t or forward_ad.unpack_dual(t)[1] is not None for t in given)


def make_guard(tensors: Sequence[torch.Tensor | None]) -> Callable[..., bool]:
    """A quick test that other tensors, and torch's modes, are as these are now. It may wrongly say no.

    It does not see `forward_level`.
    """
    if GUARDS is None or not hasattr(GUARDS, "TensorGuards") or not HAS_LEVEL:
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


def with_queue(function: Callable[..., None], device: torch.device) -> tuple[Callable[[Any], None], Any]:
    """A way to call `function(_, queue, argument)`, and Triton's settings that hold any launch hooks.

    A *queue* is CUDA's ordered list of launches. The leaderboard forbids work on any but the current one, and
    refuses a file that has their usual name. So we never pick one: Triton's own runner finds the current one
    and calls `function` with it. All the function's launches then go where Triton's would, for one lookup.
    """
    if device.type != "cuda" or not launches_directly():  # Each launch enters the runner for itself.
        return partial(function, None, 0), SimpleNamespace(launch_enter_hook=None, launch_exit_hook=None)
    from triton import compiler, knobs

    nothing = dict.fromkeys(("run", "_init_handles", "function", "packed_metadata"), lambda *_: None)
    stand_in = SimpleNamespace(launch_metadata=function, **nothing)  # The runner calls that first.
    return compiler.CompiledKernel.__getitem__(stand_in, (1, 1, 1)), knobs.runtime


class Launcher(NamedTuple):
    start: Callable[..., None]  # takes the grid, the queue, `fixed`, and then the kernel's arguments
    fixed: tuple[Any, ...] = ()
    flat: bool = True  # Otherwise it takes those as one tuple.
    encoders: Sequence[Callable[[int], list[Any]]] = ()  # for each descriptor, from its address to arguments
    binary: Any = None  # Triton unloads one that nothing refers to.


def make_launcher(binary: Any, programs: int, descriptors: Sequence[Any]) -> Launcher | None:
    """None if only an ordinary launch will do."""
    runner, launcher, flat = binary[programs, 1, 1], binary.run, triton_release() == (3, 6)
    if not launches_directly() or launcher.global_scratch_size or binary.metadata.instrumentation_mode:
        return None if descriptors else Launcher(lambda *given: runner(*given[4:]), binary=binary)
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
    return Launcher(in_c, fixed, flat, encoders, binary)


# ==== runtime/launch.py: Launch lists: arguments are wired by name when planning, and flat when running.
Tensors = Sequence[torch.Tensor | None]
Arguments = dict[str, Any]
Sizes = Sequence[int]
Names = Sequence[str]

address_of = torch.Tensor.data_ptr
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
    launcher: None = None

    def run(self, slots: Mapping[str, int], tensors: Tensors) -> None:
        self.function(*[tensors[slots[name]] for name in self.tensors])


class Lowered(NamedTuple):
    """A launch at known addresses, as the arguments of Triton's C launcher."""

    start: Callable[..., None]
    flat: bool  # as in Launcher
    fixed: tuple[Any, ...]  # the grid, the queue and the kernel
    head: tuple[Any, ...]  # the encoded descriptors
    tail: tuple[Any, ...]  # the pointers, and then the scalars


@dataclass
class Launch:
    """A kernel whose parameters are descriptors, then pointers, then scalars."""

    kernel: Any
    programs: int
    arguments: Mapping[str, Any]
    options: Mapping[str, Any] = field(default_factory=dict)
    launcher: Launcher | None = None  # once it has run

    def __post_init__(self) -> None:
        if wrong := sorted(self.arguments.keys() ^ set(self.kernel.arg_names)):
            raise TypeError(f"{self.kernel.fn.__name__} lacks or does not take {', '.join(wrong)}")
        values = [self.arguments[name] for name in self.kernel.arg_names]
        self.descriptors = [value for value in values if isinstance(value, Descriptor)]
        self.pointers = [value for value in values if isinstance(value, Pointer)]
        self.scalars = [value for value in values if not isinstance(value, Descriptor | Pointer)]
        if not all(map(operator.is_, values, self.descriptors + self.pointers + self.scalars)):
            raise TypeError(f"{self.kernel.fn.__name__} must take descriptors, then pointers, then scalars")
        self.places = [descriptor.start for descriptor in self.descriptors] + self.pointers
        self.tensors = [place.tensor for place in self.places]
        self.lowered = lru_cache(KNOWN_ADDRESSES)(self.lower)

    def run(self, slots: Mapping[str, int], tensors: Tensors) -> Launcher | None:
        """Triton's ordinary launch, which inspects every argument. It finds any quicker way to launch."""
        descriptors = [build(start.view(tensors[slots[start.tensor]])) for start, build in self.descriptors]
        pointers = [pointer.view(tensors[slots[pointer.tensor]]) for pointer in self.pointers]
        start = partial(self.kernel[(self.programs,)], enable_fp_fusion=True)  # Releases differ in that.
        with ORDINARY_LAUNCH:
            binary = start(*descriptors, *pointers, *self.scalars, **self.options)  # None if interpreted
        self.launcher = self.launcher or (binary and make_launcher(binary, self.programs, descriptors))
        return self.launcher

    def lower(self, queue: int, *addresses: int) -> Lowered:
        """For `tensors` at these addresses."""
        launcher = cast(Launcher, self.launcher)
        at = [address + place.offset for address, place in zip(addresses, self.places, strict=True)]
        return Lowered(
            launcher.start,
            launcher.flat,
            fixed=(self.programs, 1, 1, queue, *launcher.fixed),
            head=tuple(part for index, encode in enumerate(launcher.encoders) for part in encode(at[index])),
            tail=(*at[len(self.descriptors) :], *self.scalars),
        )


Step = Launch | HostStep
Steps = Iterable[Step]


class ListedStep(NamedTuple):
    """A step of a launch list. Tensors are known by their slots."""

    fresh: dict[int, Callable[[], torch.Tensor]]  # the buffers to allocate before it
    step: Step
    pick: Callable[[list[int]], tuple[int, ...]]  # from every address to the queue and the step's own
    spent: list[int]  # the buffers to free after it


class FastStart(NamedTuple):
    """A schedule's word that it begins with pack and project, which write these two buffers.

    The GPU idles until the projection is launched, and on a cold host each Python object that is touched by
    then costs a cache miss. So these two launches take one lookup and no loop. For that, pack's leading
    pointers must be all the inputs, and project's the first input. Neither may use an input otherwise.
    """

    tables: str
    planes: str


class LaunchList:
    """Steps in order, called with `inputs`. It holds sizes and compiled code, and nothing of a call's values.

    A buffer is allocated for its first step, and freed after its last unless it is an output. Every call must
    bring tensors of the same dtypes and on the current device, aligned to 16 bytes unless a kernel lists them
    in `do_not_specialize`. A None must stay None. The first step has no descriptors: see `lower_project`.
    """

    def __init__(
        self,
        steps: Steps,
        inputs: Names,
        buffers: dict[str, Buffer],
        outputs: Names,
        device: torch.device,
        fast_start: FastStart | None = None,
    ) -> None:
        if len(set(inputs)) < len(inputs):
            raise TypeError(f"a launch list's inputs must have distinct names, not {', '.join(inputs)}")
        self.steps = list(steps)
        self.inputs = inputs
        names = dict.fromkeys((*inputs, *(fast_start or ()), *buffers, NOTHING.tensor))
        self.slots = {name: slot for slot, name in enumerate(names)}
        last = {name: index for index, step in enumerate(self.steps) for name in step.tensors}
        if unknown := sorted({*last, *outputs} - self.slots.keys()):
            raise TypeError(f"a launch list has no tensor named {', '.join(unknown)}")
        self.outputs = [self.slots[name] for name in outputs]

        self.stages: list[ListedStep] = []
        waiting = dict(buffers)
        for index, step in enumerate(self.steps):
            due = [name for name in waiting if name in step.tensors or name not in last]
            fresh = {self.slots[name]: allocator(*waiting.pop(name), device) for name in due}
            pick = operator.itemgetter(-1, *[self.slots[name] for name in step.tensors])  # The queue is last.
            spent = [self.slots[name] for name in buffers if last.get(name) == index and name not in outputs]
            self.stages.append(ListedStep(fresh, step, pick, spent))

        self.fast_start = fast_start
        self.starts_fast = False  # It does once both launches have run, and have a launcher.
        if fast_start:
            self.new_tables = self.check_fast_launch(self.stages[0], fast_start.tables, inputs)
            self.new_planes = self.check_fast_launch(self.stages[1], fast_start.planes, inputs[:1])
            self.known_starts: dict[tuple[int, int, int], tuple[Any, Any]] = {}
        self.enter, self.hooks = with_queue(self.run, device)

    def __call__(self, *inputs: Any) -> list[Any]:
        self.enter(tensors := list(inputs))
        return tensors

    def check_fast_launch(self, stage: ListedStep, buffer: str, leading: Names) -> Callable[[], torch.Tensor]:
        """It returns the allocator of the buffer."""
        launch = stage.step
        if not (
            isinstance(launch, Launch)
            and [(p.tensor, p.offset) for p in launch.pointers[: len(leading)]] == [(n, 0) for n in leading]
            and [name for name in launch.tensors if name in self.inputs] == list(leading)
        ):
            raise TypeError(
                f"a fast start's launch must lead with {', '.join(leading)}, and take no other input"
            )
        if list(stage.fresh) != [self.slots[buffer]] or stage.spent:
            raise TypeError(f"a fast start's launch must allocate {buffer} alone, and free nothing")
        return stage.fresh[self.slots[buffer]]

    def lower_fast_launch(self, index: int, inputs: int, key: tuple[int, int, int]) -> Lowered:
        """The key is the two buffers' addresses and the queue. The tail lacks the leading `inputs`."""
        tables, planes, queue = key
        addresses = [0] * len(self.inputs) + [tables, planes]
        addresses += [0] * (len(self.slots) - len(addresses)) + [queue]
        stage = self.stages[index]
        lowered = cast(Launch, stage.step).lower(*stage.pick(addresses))
        return lowered._replace(tail=lowered.tail[inputs:])

    def lower_project(self, key: tuple[int, int, int], pack: Iterable[Any]) -> Lowered:
        """Call it after pack's launch, which gives a new thread the CUDA context that descriptors need."""
        project = self.lower_fast_launch(1, inputs=1, key=key)
        if len(self.known_starts) >= KNOWN_ADDRESSES:
            self.known_starts.clear()
        self.known_starts[key] = tuple(pack), tuple(project)  # Python unpacks plain tuples faster.
        return project

    def run(self, _grid: Any, queue: int, tensors: list[Any]) -> None:
        """It turns the list of inputs into that of the outputs."""
        addresses = [0 if tensor is None else address_of(tensor) for tensor in tensors]
        enter = self.hooks.launch_enter_hook
        leave = self.hooks.launch_exit_hook
        try:
            hooked = enter.calls or leave.calls  # by a profiler
        except AttributeError:  # A chain of hooks was replaced by a function, or by None.
            hooked = getattr(enter, "calls", enter) or getattr(leave, "calls", leave)

        if fast := self.starts_fast and not hooked:
            tables = self.new_tables()
            planes = self.new_planes()
            key = address_of(tables), address_of(planes), queue
            pack, project = self.known_starts.get(key) or (
                self.lower_fast_launch(0, len(addresses), key),
                None,
            )
            start, flat, fixed, head, tail = pack
            start(*fixed, *head, *addresses, *tail) if flat else start(*fixed, (*head, *addresses, *tail))
            start, flat, fixed, head, tail = project or self.lower_project(key, pack)
            start(*fixed, *head, addresses[0], *tail) if flat else start(*fixed, (*head, addresses[0], *tail))
            tensors += tables, planes
            addresses += key[:2]
            del tables, planes  # Only `tensors` may keep them alive.

        addresses += [0] * (len(self.slots) - len(tensors)) + [queue]
        tensors += [None] * (len(self.slots) - len(tensors))
        for fresh, step, pick, spent in self.stages[2 if fast else 0 :]:
            for slot, allocate in fresh.items():
                tensors[slot] = allocate()
                addresses[slot] = address_of(tensors[slot])
            if step.launcher and not hooked:
                start, flat, fixed, head, tail = step.lowered(*pick(addresses))
                start(*fixed, *head, *tail) if flat else start(*fixed, head + tail)
            elif step.run(self.slots, tensors) and self.fast_start:
                self.starts_fast = all(launch.launcher for launch in self.steps[:2])
            for slot in spent:
                tensors[slot] = None
        tensors[:] = [tensors[slot] for slot in self.outputs]


# ==== problem/sizes.py: A call's formula and sizes, and the layout of its planes.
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
    residual: bool = False  # The result is x plus the update.
    in_place: bool = False  # The result is written over x.
    update: torch.dtype | None = None  # The update's dtype, if the residual or the dropout widens the result.
    dropout: object | None = None  # The update is multiplied by such a mask.

    @property
    def update_dtype(self) -> torch.dtype:
        """It decides the accuracy."""
        return self.update or self.output

    @property
    def target(self) -> str:
        """The name of the tensor that takes the result."""
        return "x" if self.in_place else "y"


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
    stores_normed: bool = False  # The first norm has a kernel of its own, which writes the buffer "normed".
    late_norm: bool = False  # The finish multiplies the raw product, and is handed x's moments.
    tables_apart: bool = True  # Otherwise they follow the product in its buffer.
    shard_rows: int | None = None  # x holds this many rows instead of n.
    part: Window | None = None  # The passes cover only this, of a batch of one.
    slab: int | None = None  # "normed" holds only this many tiles, so they are projected a slab at a time.
    sides: range = range(2)  # Which of the two packed operands to project. The gate goes with the second.

    @property
    def operand(self) -> torch.dtype:
        """The dtype of the packed weights, and of what they multiply."""
        return torch.float32 if self.variant.ieee else torch.float16

    @property
    def plane_dtype(self) -> torch.dtype:
        """A bfloat16 update gets float32's range throughout."""
        ranged = self.variant.update_dtype == torch.bfloat16 and not self.variant.ieee
        return torch.bfloat16 if ranged else self.operand

    @property
    def tables_tensor(self) -> str:
        return "tables" if self.tables_apart else "product"

    @property
    def height(self) -> int:
        return self.n if self.shard_rows is None else self.shard_rows

    @property
    def window(self) -> Window:
        return self.part or Window(0, 0, self.height, self.n)

    @property
    def tiles(self) -> int:
        """Runs of TILE positions in the window, over the whole batch."""
        return self.batch * self.window.rows * ceil_div(self.window.columns, TILE)

    @property
    def padded_dim(self) -> int:
        return round_up(self.dim, TILE)

    @property
    def padded_hidden(self) -> int:
        return round_up(self.hidden, TILE)

    @property
    def gates(self) -> int:
        return self.hidden

    @property
    def stored_gates(self) -> int:
        return 0 if self.recompute_gate or 1 not in self.sides else round_up(self.gates, TILE)

    @property
    def stores_moments(self) -> bool:
        return self.late_norm and 1 in self.sides

    @property
    def operand_channels(self) -> int:
        return len(self.sides) * self.padded_hidden

    @property
    def projection_rows(self) -> int:
        """Rows of the packed projection: left and right with their gates, then the output gate."""
        return 4 * self.padded_hidden + round_up(self.gates, 2 * TILE)

    @property
    def projection_steps(self) -> int:
        """Runs of 128 packed rows that these sides take."""
        return ceil_div(2 * self.operand_channels + self.stored_gates, 2 * TILE)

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
        return round_up(self.window.rows, 8), self.batch * round_up(self.window.columns, TILE)

    def lay_out(self, channels: int) -> Planes:
        rows, width = self.plane_shape
        # Keeping a row's channels together speeds up the first pass. Once planes are very large, spreading
        # each over the whole buffer costs the contraction more than that gains.
        together = rows <= 2048 or self.batch > 1
        strides = (channels * width, width, 1) if together else (width, rows * width, 1)
        return Planes((rows, channels, width), strides)


# ==== problem/tables.py: The scratch tables that pack fills on every call, and that the passes read.
class Tables(NamedTuple):
    """Where each table lies in their buffer."""

    input_affine: Pointer  # [InputAffine, padded_dim]
    # [projection_rows, padded_dim]. Runs of TILE value rows and their TILE gate rows, for left and then for
    # right; after them the output gate.
    projection: Pointer
    bias: Pointer  # [projection_rows]
    output: Pointer  # [padded_dim, padded_hidden]: the output projection
    output_affine: Pointer  # [OutputAffine, padded_dim]
    product_affine: Pointer  # [ProductAffine, padded_hidden]
    mask: Pointer  # [batch, rows, padded columns]
    mask_amax: Pointer  # [batch, mask_splits]: the largest magnitude in each split of the mask
    mask_scale: Pointer  # [batch]. The projection writes this and the next.
    next_tile: Pointer  # [1]: the counter from which the Hopper finish deals out its tiles
    end: Pointer

    def named(self, *names: str) -> dict[str, Pointer]:
        return {name: getattr(self, name) for name in names}


def mask_splits(problem: Problem) -> int:
    return torch.sym_min(problem.height, MAX_MASK_SPLITS)


def lay_out_tables(problem: Problem) -> Tables:
    rows, dim, hidden = problem.projection_rows, problem.padded_dim, problem.padded_hidden
    contents = {
        "input_affine": (len(InputAffine) * dim, torch.float32),
        "projection": (rows * dim, problem.operand),
        "bias": (rows, torch.float32),
        "output": (dim * hidden, problem.operand),
        "output_affine": (len(OutputAffine) * dim, torch.float32),
        "product_affine": (len(ProductAffine) * hidden, torch.float32),
        "mask": (problem.batch * problem.height * round_up(problem.n, TILE), torch.float32),
        "mask_amax": (problem.batch * mask_splits(problem), torch.float32),
        "mask_scale": (problem.batch, torch.float32),
        "next_tile": (1, torch.int32),
        "end": (0, torch.uint8),
    }
    pointers = {}
    offset = 0 if problem.tables_apart else problem.product.elements * problem.plane_dtype.itemsize
    for name, (count, dtype) in contents.items():
        pointers[name] = Pointer(problem.tables_tensor, offset, dtype)
        offset = offset + round_up(count * dtype.itemsize, 1024)
    return Tables(**pointers)


def tables_buffer(problem: Problem) -> Buffer:
    dtype = torch.uint8 if problem.tables_apart else problem.plane_dtype
    return Buffer((lay_out_tables(problem).end.offset // dtype.itemsize,), dtype)


def window_tables(problem: Problem) -> Tables:
    """The tables from the problem's first side and from the corner of its window."""
    tables, window = lay_out_tables(problem), problem.window
    row = 2 * problem.padded_hidden * problem.sides.start
    projection, bias = tables.projection.plus(row * problem.padded_dim), tables.bias.plus(row)
    mask = tables.mask.plus(window.row * round_up(problem.n, TILE) + window.column)
    return tables._replace(projection=projection, bias=bias, mask=mask)


# ==== problem/gemm.py: A batch of matrix products between planes.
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


def product_operand(problem: Problem) -> Operand:
    return Operand(Pointer("product", 0, problem.plane_dtype), problem.product)


def product_gemm(problem: Problem, left: Operand, right: Operand) -> Gemm:
    """The contraction that gives the product in the problem's window."""
    out, window = product_operand(problem), problem.window
    return Gemm(left, right, out, problem.hidden, problem.batch, window.rows, window.columns, problem.n)


# ==== kernels/configs.py: A configuration for each implementation of a pass: its type picks the kernel.
Precision = Literal["ieee", "tf32", "tf32x3"]  # of products in float32


@dataclass(frozen=True)
class Config:
    pass_name: ClassVar[str]
    label: ClassVar[str] = "portable kernel"
    why: str = field(default="", kw_only=True, compare=False)  # what `explain` says after the label
    fallback: str = field(default="", kw_only=True, compare=False)  # why the pass has no Hopper kernel


@dataclass(frozen=True)
class NormTiles:
    """For a kernel that serves a norm alone."""

    positions: int  # at most TILE
    warps: int


@dataclass(frozen=True)
class Pack(Config):
    pass_name = "pack"
    rows: int  # of the weights, for each program
    dependent: bool = False  # It starts while the last kernel ends, and lets the next do so.
    prefetch: int = 0  # bytes of x, if it is dependent


@dataclass(frozen=True)
class Project(Config):
    pass_name = "project"
    positions: int
    channels: int
    depth: int  # channels of x in one product
    warps: int
    stages: int = 1


@dataclass(frozen=True)
class TiledProject(Project):
    """A kernel for the first norm, and then an ordinary product."""

    norm: NormTiles = field(kw_only=True)
    precision: Precision = "ieee"


@dataclass(frozen=True)
class HopperProject(Config):
    pass_name = "project"
    label = "Hopper kernel"
    num_sms: int
    warpgroups: int  # that multiply
    registers: int  # for each of their threads
    subtile_rows: int  # positions of x in one cp.async group
    row_threads: int  # that normalise one position
    x_stages: int  # subtiles
    weight_stages: int  # of 128 rows by 64 columns
    staging: int  # blocks on their way out, for each warpgroup
    smem_blocks: int  # of a warpgroup's tile, for which there are no registers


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
    pass_name = "contract"
    label = "Hopper kernel"
    num_sms: int


@dataclass(frozen=True)
class CublasContract(Config):
    pass_name = "contract"
    label = "cuBLAS"
    otherwise: Contract  # once the user has told cuBLAS to accumulate in float16


@dataclass(frozen=True)
class Finish(Config):
    pass_name = "finish"
    positions: int
    outputs: int
    warps: int
    stages: int = 1


@dataclass(frozen=True)
class HopperFinish(Config):
    """Counts are of blocks that are 64 wide."""

    pass_name = "finish"
    label = "Hopper kernel"
    num_sms: int
    warpgroups: int  # 2, or else 1 in each of two programs that share an SM
    staging: int


@dataclass(frozen=True)
class GateFirstFinish(HopperFinish):
    x_stages: int  # if the gate is computed from x
    weight_stages: int


AnyContract = Contract | HopperContract | CublasContract


class Kernels(NamedTuple):
    pack: Pack
    project: Project | HopperProject
    contract: AnyContract
    finish: Finish | HopperFinish


# ==== kernels/rules/portable.py: The rules for the portable kernels, on which the other families fall back.
KIB = 1024


def portable_forward(problem: Problem, support: Support) -> tuple[Problem, Kernels]:
    problem = replace(problem, stores_normed=not tile_stays_on_sm(problem))
    return problem, Kernels(
        pack=Pack(rows=4),
        project=replace(portable_project(problem, support), fallback=support.reason),
        contract=portable_contract(problem, support, problem.plane_dtype, longest=128),
        finish=replace(portable_finish(problem, support), fallback=support.reason),
    )


def tile_stays_on_sm(problem: Problem) -> bool:
    """A wider tile leaves too few programs to an SM, and for TF32x3 it would lie there twice over."""
    widest = problem.dim
    return not problem.variant.ieee and widest <= 128


def full_precision(support: Support) -> Precision:
    """Three TF32 products are as accurate as one in float32, and are several times faster."""
    return "tf32x3" if support.tf32 else "ieee"


def has_deep_stages(support: Support) -> bool:
    """Whether two programs with stages that are 64 deep fit an SM, as on an A100 and not on Ada."""
    return support.smem_bytes >= 160 * KIB


def portable_project(problem: Problem, support: Support) -> Project:
    return tiled_project(problem, support) if problem.stores_normed else untiled_project(problem, support)


def untiled_project(problem: Problem, support: Support) -> Project:
    if support.wgmma:
        return Project(positions=128, channels=64, depth=problem.padded_dim, warps=8, stages=2)
    return Project(positions=128, channels=64, depth=64, warps=4, stages=2 if has_deep_stages(support) else 1)


def tiled_project(problem: Problem, support: Support) -> TiledProject:
    norm = NormTiles(32 if problem.dim <= 256 else 16, warps=4)
    if problem.variant.ieee:
        channels, depth = (64, 32) if support.wgmma else (32, 16)
        precision = full_precision(support)
        return TiledProject(128, channels, depth=depth, warps=4, stages=3, norm=norm, precision=precision)
    return TiledProject(128, 64, depth=64 if has_deep_stages(support) else 32, warps=4, stages=3, norm=norm)


def portable_contract(
    problem: Problem, support: Support, dtype: torch.dtype, longest: int
) -> Contract | CublasContract:
    """For planes of this dtype, in either pass. cuBLAS takes an N above `longest`."""
    if dtype == torch.float32:  # Whether torch.bmm keeps to float32 depends on a global setting.
        why = "because cuBLAS might use TF32"
        ours = Contract(64, 64, depth=32, warps=4, stages=2, precision=full_precision(support), why=why)
        return replace(ours, rows=128, warps=8, stages=3) if support.wgmma and problem.variant.ieee else ours
    side = 64 if problem.n <= 128 else 128
    ours = Contract(side, side, depth=64, warps=4, stages=3, why=f"which is faster up to N = {longest}")
    return CublasContract(ours, why=f"which is faster above N = {longest}") if problem.n > longest else ours


def portable_finish(problem: Problem, support: Support) -> Finish:
    return untiled_finish(problem, support)


def untiled_finish(problem: Problem, support: Support) -> Finish:
    if problem.recompute_gate:
        return Finish(64, 32, warps=4, stages=2) if has_deep_stages(support) else Finish(64, 128, warps=4)
    row_bytes = problem.padded_hidden * problem.operand.itemsize
    most = 512 if has_deep_stages(support) else 256
    side = 64 if row_bytes <= most else 32 if row_bytes <= 2 * most else 16
    return Finish(side, side, warps=4, stages=3 if problem.dim > 128 and row_bytes <= 256 else 1)


# ==== kernels/rules/interpreter.py: The rules for the portable kernels in Triton's interpreter, whose time goes by the number of tiles.
def interpreter_forward(problem: Problem, support: Support) -> tuple[Problem, Kernels]:
    problem, kernels = portable_forward(problem, support)
    contract = interpreter_contract(kernels.contract, support)
    return problem, kernels._replace(pack=Pack(rows=TILE), contract=contract)


def interpreter_contract(config: AnyContract, support: Support) -> AnyContract:
    """Our own kernel at every N."""
    ours = config.otherwise if isinstance(config, CublasContract) else config
    return replace(ours, why=f"because {support.reason}")


# ==== kernels/rules/hopper.py: The rules for the Hopper kernels: what each serves, and how it divides an SM's shared memory.
BLOCK_BYTES = 8 * KIB  # 64 by 64 in 16 bits
HOPPER_SMEM = 226 * KIB  # less barriers and the like


def hopper_forward(problem: Problem, support: Support) -> tuple[Problem, Kernels]:
    contract = hopper_contract(problem, support, problem.plane_dtype)
    if obstacle := hopper_obstacle(problem):
        problem, kernels = portable_forward(problem, replace(support, reason=obstacle))
        return problem, kernels._replace(contract=contract)
    pack = Pack(rows=1, dependent=True, prefetch=(30 * KIB * KIB))
    if obstacle := finish_obstacle(problem):
        portable = replace(untiled_finish(problem, support), fallback=obstacle)
        return problem, Kernels(pack, hopper_project(problem, support), contract, portable)

    # Reading x again costs no more than storing the gate, unless x is wider than the gate.
    problem = replace(problem, recompute_gate=problem.variant.gate_last or problem.dim <= 128)
    finish = gate_first_finish(problem, support)
    if problem.recompute_gate:
        finish = replace(finish, why="computing the output gate from x")
    return problem, Kernels(pack, hopper_project(problem, support), contract, finish)


def hopper_obstacle(problem: Problem) -> str:
    """Why neither the projection nor the finish can serve a problem, if they cannot."""
    if problem.variant.ieee:
        return "the Hopper kernels have no full float32 mode"
    if torch.float64 in (problem.dtype, problem.variant.output):
        return "the Hopper kernels take no float64"
    if problem.dim % 64 or problem.dim > 512:  # Each warpgroup's tile of x has to stay on the SM.
        return f"the Hopper kernels need a dim that is a multiple of 64 up to 512, not {problem.dim}"
    return ""


def finish_obstacle(problem: Problem) -> str:
    widest = 256
    if problem.hidden % 64 or problem.hidden > widest:
        expected = f"a hidden width that is a multiple of 64 up to {widest}"
        return f"the Hopper finish needs {expected}, not {problem.hidden}"
    return ""


def hopper_project(problem: Problem, support: Support) -> HopperProject:
    c_blocks = problem.dim // 64
    warpgroups = 3 if c_blocks <= 2 else 2
    smem_blocks = max(0, c_blocks - 6)  # A warpgroup's registers hold 6 blocks of its tile.
    subtile_rows = 64 if c_blocks == 1 else 8 if smem_blocks else 16
    registers = 128 if warpgroups == 3 else 176 if c_blocks <= 4 else 200 if smem_blocks else 192
    if c_blocks == 4 and problem.dtype.itemsize == 2:  # The normalising warps have room for twice the rows.
        subtile_rows, registers = 32, 160
    subtile_bytes = subtile_rows * problem.dim * problem.dtype.itemsize
    x_stages = max(2, min(8, (16 if smem_blocks else 32) * KIB // subtile_bytes))

    free = HOPPER_SMEM - x_stages * subtile_bytes
    free -= (c_blocks + warpgroups) * BLOCK_BYTES  # the normalised tile, and a staging block for each
    free -= warpgroups * smem_blocks * BLOCK_BYTES
    if problem.biased:
        free -= problem.projection_steps * 128 * torch.float32.itemsize
    if problem.late_norm:
        free -= len(Moment) * TILE * torch.float32.itemsize
    weight_stages = min(problem.projection_steps * c_blocks, free // (2 * BLOCK_BYTES))  # These matter most.
    free -= weight_stages * 2 * BLOCK_BYTES
    return HopperProject(
        num_sms=support.num_sms,
        warpgroups=warpgroups,
        registers=registers,
        subtile_rows=subtile_rows,
        row_threads=8 if c_blocks <= 4 else 16,
        x_stages=x_stages,
        weight_stages=weight_stages,
        staging=2 if free >= warpgroups * BLOCK_BYTES else 1,
        smem_blocks=smem_blocks,
    )


def hopper_contract(problem: Problem, support: Support, dtype: torch.dtype) -> AnyContract:
    # The leaderboard's host is cold, and so cuBLAS's slow launch counts for longer than in a model.
    config = portable_contract(problem, support, dtype, longest=(512))
    if isinstance(config, Contract) and dtype != torch.float32:
        return HopperContract(support.num_sms, why=config.why)
    return config


def finish_room(problem: Problem, warpgroups: int) -> int:
    """Blocks of shared memory for a program, beside its tables. Two programs of one warpgroup share an SM."""
    tables = (5 * problem.dim + 3 * problem.hidden) * torch.float32.itemsize
    return (warpgroups * HOPPER_SMEM // 2 - tables - 512) // BLOCK_BYTES


def gate_first_finish(problem: Problem, support: Support) -> GateFirstFinish:
    """Two programs to an SM overlap better than the two warpgroups of one, but each needs all the weights."""
    x_stages = 2 if problem.recompute_gate else 0
    matrices = 2 if problem.recompute_gate else 1
    weight_blocks = matrices * problem.dim * problem.hidden // 64**2
    choices = [(2, 2), (2, 1)]  # of warpgroups and staging blocks, best first
    if weight_blocks <= 8:
        choices = [(1, 2), (1, 1), *choices]
    for warpgroups, staging in choices:
        x_blocks = x_stages * problem.dtype.itemsize // 2
        y_blocks = staging * problem.variant.output.itemsize // 2
        room = finish_room(problem, warpgroups) - warpgroups * (2 + x_blocks + y_blocks)  # 2 for the planes
        if room >= min(weight_blocks, 8):
            break
    return GateFirstFinish(
        support.num_sms, warpgroups, staging, x_stages, weight_stages=min(weight_blocks, room)
    )


# ==== kernels/rules/choose.py: From a device's family to its rules.
FORWARD_RULES = {"hopper": hopper_forward, "portable": portable_forward, "interpreter": interpreter_forward}


def choose_kernels(problem: Problem, support: Support) -> tuple[Problem, Kernels]:
    """The kernels, and the problem with `recompute_gate` and `stores_normed` decided."""
    return FORWARD_RULES[support.family](problem, support)


# ==== kernels/launches.py: From a configuration to its launch: the portable kernels and cuBLAS.
#
# The tensors are named "x", "mask", "dropout", "tables", "normed", "product" and "y", and the weights as in
# `Weights`.
NO_DROPOUT = dict(dict.fromkeys(DROPOUT_STEPS, 0), dropout=NOTHING, DROPOUT_WIDTH=0)


@singledispatch
def plan_pass(config: Config, *work: Any) -> Steps:
    """Every implementation of a pass takes the same `work`, and yields its steps."""
    raise TypeError(f"{config} has no kernel here")


def window_corner(problem: Problem, result: bool = False) -> Pointer:
    """The corner of the window in x, or in the result."""
    tensor = problem.variant.target if result else "x"
    start = Pointer(tensor, 0, problem.variant.output if result else problem.dtype)
    return start.plus((problem.window.row * problem.n + problem.window.column) * problem.dim)


def constants(config: Config, kernel: Any) -> Arguments:
    """The fields of a configuration that a kernel takes, under their names in capitals."""
    return {name.upper(): value for name, value in vars(config).items() if name.upper() in kernel.arg_names}


def portable_launch(
    kernel: Any, programs: int, config: Project | Contract | Finish, arguments: Arguments
) -> Launch:
    options = {"num_warps": config.warps, "num_stages": config.stages}
    return Launch(kernel, programs, constants(config, kernel) | arguments, options)


def norm_alone(kernel: Any, tiles: int, config: NormTiles, arguments: Arguments) -> Launch:
    arguments = dict(arguments, POSITIONS=config.positions)
    return Launch(kernel, tiles * TILE // config.positions, arguments, {"num_warps": config.warps})


def window_sizes(problem: Problem) -> Arguments:
    return dict(n=problem.n, rows=problem.window.rows, columns=problem.window.columns)


def window_arguments(problem: Problem, *tables: str) -> Arguments:
    """What every project and finish takes, and these tables."""
    named = window_tables(problem).named("mask_scale", *tables)
    return dict(named | window_sizes(problem), eps=problem.variant.eps)


def dropout_arguments(problem: Problem) -> Arguments:
    """The dropout mask, from the corner of the window."""
    if (dropout := problem.variant.dropout) is None:
        return dict(NO_DROPOUT)
    width = problem.dim if dropout.by_channel else 1
    columns = problem.n if dropout.by_column else 1
    rows = problem.height if dropout.by_row else 1
    row_step = columns if dropout.by_row else 0
    column_step = 1 if dropout.by_column else 0
    corner = problem.window.row * row_step + problem.window.column * column_step
    return dict(
        dropout=Pointer("dropout", 0, dropout.dtype).plus(corner * width),
        dropout_batch_step=rows * columns if dropout.by_batch else 0,
        dropout_row_step=row_step,
        dropout_column_step=column_step,
        DROPOUT_WIDTH=width,
    )


def project_arguments(problem: Problem) -> Arguments:
    named = window_arguments(problem, "input_affine", "mask", "mask_amax")
    bias = window_tables(problem).bias if problem.biased else NOTHING
    return dict(named, x=window_corner(problem), bias=bias, mask_splits=mask_splits(problem))


@plan_pass.register
def plan_pack(config: Pack, problem: Problem, strides: Sequence[int], swap: bool) -> Steps:
    """For a mask with these strides, or None. With `swap`, left and right change places."""
    tables = lay_out_tables(problem)
    batch_stride, row_stride, column_stride = strides
    x_bytes = problem.batch * problem.height * problem.n * problem.dim * problem.dtype.itemsize
    arguments: Arguments = dict(
        **{name: Pointer(name) for name in INPUTS},
        **tables.named("input_affine", "projection", "bias", "output", "output_affine", "product_affine"),
        packed_mask=tables.mask,
        mask_amax=tables.mask_amax,
        n=problem.n,
        height=problem.height,
        batch_stride=batch_stride,
        row_stride=row_stride,
        column_stride=column_stride,
        mask_splits=mask_splits(problem),
        pages=min(config.prefetch, x_bytes) // 4096,
        swap=int(swap),
        limit=math.sqrt(HALF_RANGE / problem.n),  # N products of two such values still fit.
        DIM=problem.dim,
        HIDDEN=problem.hidden,
        SPAN=power_of_two(max(problem.padded_dim, problem.padded_hidden)),
        GATE_LAST=problem.variant.gate_last,
        **constants(config, pack_kernel),
    )
    weight_rows = problem.projection_rows - 3 * problem.padded_hidden + problem.padded_dim
    programs = weight_rows // config.rows + problem.batch * mask_splits(problem)
    options = dict(launch_pdl=True, num_warps=1) if config.dependent else {}  # One warp needs no barriers.
    yield Launch(pack_kernel, programs, arguments, options)


@plan_pass.register
def plan_project(config: Project, problem: Problem, planes: str) -> Steps:
    row_stride, channel_stride, _ = problem.planes.strides
    arguments = dict(
        project_arguments(problem),
        planes=operand_in(planes, problem).start,
        right=NOTHING,
        weights=window_tables(problem).projection,
        row_stride=row_stride,
        channel_stride=channel_stride,
        DIM=problem.dim,
        OPERANDS=problem.operand_channels,
        GATES=problem.stored_gates,
    )
    programs = problem.batch * ceil_div(problem.tiles // problem.batch * TILE, config.positions)
    yield portable_launch(project_kernel, programs, config, arguments)


@plan_pass.register
def plan_tiled_project(config: TiledProject, problem: Problem, planes: str) -> Steps:
    tables = window_tables(problem)
    row_stride, channel_stride, _ = problem.planes.strides
    slab = problem.slab or problem.tiles
    for first_tile in range(0, problem.tiles, slab):
        tiles = min(slab, problem.tiles - first_tile)
        shared = dict(
            window_sizes(problem),
            normed=Pointer("normed", 0, problem.operand),
            mask_scale=tables.mask_scale,
            first_tile=first_tile,
        )
        norm = dict(
            shared | tables.named("input_affine", "mask_amax"),
            x=window_corner(problem),
            mask_splits=mask_splits(problem),
            eps=problem.variant.eps,
            DIM=problem.dim,
        )
        yield norm_alone(project_norm_kernel, tiles, config.norm, norm)
        product = dict(
            shared,
            planes=operand_in(planes, problem).start,
            right=NOTHING,
            weights=tables.projection,
            bias=tables.bias if problem.biased else NOTHING,
            mask=tables.mask,
            tiles=tiles,
            row_stride=row_stride,
            channel_stride=channel_stride,
            PADDED_DIM=problem.padded_dim,
            OPERANDS=problem.operand_channels,
            GATES=problem.stored_gates,
        )
        across = problem.projection_steps * TILE // config.channels
        programs = ceil_div(tiles * TILE, config.positions) * across
        yield portable_launch(project_tiled_kernel, programs, config, product)


def loop_count(count: int) -> object:
    """Before Triton 3.7, the interpreter cannot loop up to an ordinary argument under NumPy 2.4."""
    return tl.constexpr(count) if interpreting() else count


@plan_pass.register
def plan_contract(config: Contract, gemm: Gemm) -> Steps:
    arguments: Arguments = dict(
        rows=gemm.rows,
        columns=gemm.columns,
        depth=gemm.depth,
        steps=loop_count(ceil_div(gemm.depth, config.depth)),
        LEFT_TRANSPOSED=gemm.left.transposed,
        RIGHT_TRANSPOSED=gemm.right.transposed,
    )
    for name, operand in gemm.operands.items():
        step, stride = gemm.strides(operand)
        arguments |= {name: operand.start, f"{name}_step": step, f"{name}_stride": stride}
    per_matrix = ceil_div(gemm.rows, config.rows) * ceil_div(gemm.columns, config.columns)
    yield portable_launch(contract_kernel, gemm.channels * gemm.batch * per_matrix, config, arguments)


@plan_pass.register
def plan_cublas(config: CublasContract, gemm: Gemm) -> Steps:
    """Each buffer must begin its storage."""
    count = gemm.channels * gemm.batch
    rows = round_up(gemm.rows, 8)
    columns = round_up(gemm.columns, 8)
    # A sum down both operands must stop short of the spare rows.
    depth = gemm.depth if gemm.left.transposed and gemm.right.transposed else round_up(gemm.depth, 8)

    def view(operand: Operand, height: int, width: int, turned: bool) -> tuple[Any, ...]:
        step, stride = gemm.strides(operand)
        strides = (step, 1, stride) if turned else (step, stride, 1)
        return (count, height, width), strides, operand.start.element

    a = view(gemm.left, rows, depth, gemm.left.transposed)
    b = view(gemm.right, depth, columns, not gemm.right.transposed)
    c = view(gemm.out, rows, columns, False)
    names = [operand.start.tensor for operand in gemm.operands.values()]
    settings = torch.backends.cuda.matmul
    distinct = list(dict.fromkeys(names))  # Left and right may lie in one buffer.
    ours = cache(lambda device: LaunchList(plan_pass(config.otherwise, gemm), distinct, {}, (), device))

    def contract(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
        if settings.allow_fp16_accumulation:
            by_name = dict(zip(names, (left, right, out), strict=True))
            ours(out.device)(*by_name.values())
        else:
            torch.bmm(left.as_strided(*a), right.as_strided(*b), out=out.as_strided(*c))

    yield HostStep(contract, names)


def outputs_at_once(config: Finish, problem: Problem) -> int:
    return math.gcd(config.outputs, problem.padded_dim)


def result_arguments(config: Finish, problem: Problem) -> Arguments:
    """What both finishes take for their products and their result."""
    tables = lay_out_tables(problem)
    gate_row = 4 * problem.padded_hidden
    return dict(
        window_sizes(problem) | dropout_arguments(problem),
        residual=window_corner(problem) if problem.variant.residual else NOTHING,
        y=window_corner(problem, result=True),
        weights=tables.output,
        gate_weights=tables.projection.plus(gate_row * problem.padded_dim),
        gate_bias=tables.bias.plus(gate_row) if problem.biased else NOTHING,
        output_affine=tables.output_affine,
        DIM=problem.dim,
        IN_PLACE=problem.variant.in_place,
        OUTPUTS=outputs_at_once(config, problem),
    )


@plan_pass.register
def plan_finish(config: Finish, problem: Problem, planes: str) -> Steps:
    product = product_operand(problem)
    product_stride, product_channel_stride, _ = product.planes.strides
    gate = operand_in(planes, problem, problem.operand_channels)
    gate_stride, gate_channel_stride, _ = gate.planes.strides
    arguments = dict(
        window_arguments(problem, "input_affine", "product_affine") | result_arguments(config, problem),
        product=product.start,
        gate=NOTHING if problem.recompute_gate else gate.start,
        x=window_corner(problem) if problem.recompute_gate else NOTHING,
        product_stride=product_stride,
        product_channel_stride=product_channel_stride,
        gate_stride=gate_stride,
        gate_channel_stride=gate_channel_stride,
        HIDDEN=problem.hidden,
        HIDDEN_SPAN=power_of_two(problem.padded_hidden),
        GATE_LAST=problem.variant.gate_last,
    )
    yield portable_launch(finish_kernel, problem.tiles * TILE // config.positions, config, arguments)


if has_gluon():
    # ==== kernels/hopper/launches.py: From a configuration to its launch: the Hopper kernels that the leaderboard's formula takes too.
    def describe(
        start: Pointer, shape: Sizes, strides: Sizes, block: Sizes, swizzle: int = 128
    ) -> Descriptor:
        """The array at `start`, moved in blocks."""

        def build(base: torch.Tensor) -> TensorDescriptor:
            layout = gl.NVMMASharedLayout(swizzle, 8 * base.element_size(), len(shape))
            return TensorDescriptor(base, list(shape), list(strides), list(block), layout)

        return Descriptor(start, build)

    def describe_weights(start: Pointer, rows: int, columns: int, block: Sizes) -> Descriptor:
        return describe(start, (rows, columns), (columns, 1), block)

    def describe_planes(operand: Operand, channels: int, positions: int = 64, block: int = 64) -> Descriptor:
        """Strides must grow outwards, so planes that keep each channel whole are described as one long row."""
        rows, _, width = operand.planes.shape
        row_stride, stride, _ = operand.planes.strides
        box = (1, block, positions)
        if stride != width:
            return describe(operand.start, (1, channels, rows * width), (channels * stride, stride, 1), box)
        return describe(operand.start, (rows, channels, width), (row_stride, stride, 1), box)

    def describe_pairs(start: Pointer, problem: Problem, positions: int, block: int = 64) -> Descriptor:
        """The window of x or of the result."""
        shape = (problem.batch * problem.window.rows, problem.window.columns, problem.dim)
        return describe(start, shape, (problem.n * problem.dim, problem.dim, 1), (1, positions, block))

    def tile_arguments(problem: Problem, positions: int) -> Arguments:
        row_step, stride, _ = problem.product.strides
        tiles = problem.batch * problem.window.rows * ceil_div(problem.window.columns, positions)
        return dict(tiles=tiles, row_step=row_step if row_step < stride else 0)

    def persistent(
        kernel: Any, programs: int, arguments: Arguments, warps: int, registers: int, smem_blocks: int = 0
    ) -> Launch:
        """`registers` is each thread's at the start. The first role gets what the others give up.

        `smem_blocks` counts the operands that wait in shared memory because the others fill the registers.
        """
        options = dict(num_warps=warps, maxnreg=registers, launch_pdl=True)
        # Triton 3.9 computes a whole loop's wgmma descriptors at its start, which spills once the operands fill
        # the registers. Its scheduler for register pressure cures that, but makes some other kernels spill.
        if smem_blocks and triton_release() == (3, 9):
            options["sched4reg"] = True
        return Launch(kernel, min(programs, arguments["tiles"]), arguments, options)

    @plan_pass.register
    def plan_hopper_project(config: HopperProject, problem: Problem, planes: str) -> Steps:
        tables = window_tables(problem)
        channels = problem.operand_channels + problem.stored_gates
        arguments = dict(
            constants(config, project_hopper_kernel)
            | project_arguments(problem)
            | tile_arguments(problem, 64),
            weights=describe_weights(
                tables.projection, problem.projection_steps * 128, problem.dim, (128, 64)
            ),
            planes=describe_planes(operand_in(planes, problem), channels),
            moments=(NOTHING),
            next_tile=tables.next_tile,
            C_BLOCKS=problem.dim // 64,
            OPERAND_BLOCKS=problem.operand_channels // 64,
            GATE_BLOCKS=problem.stored_gates // 64,
            # A schedule that projects one side at a time has fewer weights than the configuration allows for.
            WEIGHT_STAGES=min(config.weight_stages, problem.projection_steps * problem.dim // 64),
        )
        registers = 128 if config.warpgroups == 2 else 96
        yield persistent(
            project_hopper_kernel,
            config.num_sms,
            arguments,
            warps=4,
            registers=registers,
            smem_blocks=config.smem_blocks,
        )

    @plan_pass.register
    def plan_hopper_contract(config: HopperContract, gemm: Gemm) -> Steps:
        """For planes that keep a row's channels together."""
        matrices = gemm.channels * gemm.batch
        arguments: Arguments = dict(rows=gemm.rows, columns=gemm.columns, depth=gemm.depth)
        for name, operand in gemm.operands.items():
            step, stride = gemm.strides(operand)
            lines = gemm.columns if name == "right" else gemm.rows
            block = 256 if name == "right" else 64
            rows = gemm.depth if operand.transposed else lines
            box = (64, block) if operand.transposed else (block, 64)
            arguments[name] = describe(operand.start, (rows, matrices * step), (stride, 1), box)
            arguments[f"{name}_step"] = step
        tiles = matrices * ceil_div(gemm.rows, 128) * ceil_div(gemm.columns, 256)
        arguments |= dict(tiles=tiles, LEFT_TRANSPOSED=gemm.left.transposed)
        yield persistent(contract_hopper_kernel, config.num_sms, arguments, warps=4, registers=168)

    def finish_arguments(config: HopperFinish, problem: Problem, width: int) -> Arguments:
        """What every finish takes. The weights come `width` columns at a time."""
        tables = lay_out_tables(problem)
        positions = 64 * config.warpgroups
        gate_weights = tables.projection.plus(4 * problem.hidden * problem.dim)
        return dict(
            tile_arguments(problem, positions),
            **window_arguments(problem, "input_affine", "product_affine", "output_affine", "next_tile"),
            product=describe_planes(product_operand(problem), problem.hidden, positions),
            gate_weights=describe_weights(gate_weights, problem.gates, problem.dim, (64, width)),
            weights=describe_weights(tables.output, problem.dim, problem.hidden, (64, width)),
            y=describe_pairs(window_corner(problem, result=True), problem, positions),
        )

    def launch_finish(kernel: Any, config: HopperFinish, arguments: Arguments) -> Launch:
        """For a kernel whose warpgroups are one role."""
        if config.warpgroups == 1:
            return persistent(kernel, 2 * config.num_sms, arguments, warps=4, registers=128)
        return persistent(kernel, config.num_sms, arguments, warps=8, registers=168)

    @plan_pass.register
    def plan_gate_first(config: GateFirstFinish, problem: Problem, planes: str) -> Steps:
        positions = 64 * config.warpgroups
        if problem.recompute_gate:
            source = describe_pairs(window_corner(problem), problem, positions)
        else:
            source = describe_planes(
                operand_in(planes, problem, problem.operand_channels), problem.gates, positions
            )
        arguments = dict(
            constants(config, finish_hopper_kernel) | finish_arguments(config, problem, width=64),
            gate_source=source,
            C_BLOCKS=problem.dim // 64,
            H_BLOCKS=problem.hidden // 64,
        )
        yield launch_finish(finish_hopper_kernel, config, arguments)


# ==== forward/passes.py: The passes, in order, for the whole, chunked and sharded schedules.
class Block(NamedTuple):
    """A part of the result, and what it takes."""

    projections: Mapping[str, Problem]  # by the name of their planes; the last one covers the block
    gemm: Gemm


class Schedule(NamedTuple):
    problem: Problem
    blocks: Sequence[Block]
    swap: bool = False  # Right is packed first, and left second.
    after: Mapping[str, Sequence[Step]] = {}  # what follows the pass that writes a buffer


def pass_inputs(problem: Problem) -> Names:
    return (*INPUTS, "dropout") if problem.variant.dropout else INPUTS


def pass_buffers(problem: Problem) -> dict[str, Buffer]:
    """What the passes write for a problem, apart from the result."""
    buffers = {
        "planes": Buffer((problem.planes.elements,), problem.plane_dtype),
        "product": Buffer((problem.product.elements,), problem.plane_dtype),
    }
    buffers[problem.tables_tensor] = tables_buffer(problem)
    if problem.late_norm:
        buffers["late norm"] = Buffer((problem.dim + len(Moment) * problem.tiles * TILE,), torch.float32)
    return buffers | normed_buffer(problem)


def normed_buffer(problem: Problem) -> dict[str, Buffer]:
    size = problem.tiles * TILE * problem.padded_dim
    return {"normed": Buffer((size,), problem.operand)} if problem.stores_normed else {}


def result_buffer(problem: Problem, x: torch.Tensor) -> dict[str, Buffer]:
    return {} if problem.variant.in_place else {"y": Buffer(tuple(x.shape), problem.variant.output)}


def is_dense(x: torch.Tensor) -> bool:
    """Whether the kernels can read x where it lies."""
    return x.is_contiguous() and not x.data_ptr() % 16


def packed_densely(x: torch.Tensor) -> torch.Tensor:
    return x if is_dense(x) else x.clone(memory_format=torch.contiguous_format)


# ==== forward/whole.py: The ordinary schedule: all of x at once.
def whole_schedule(problem: Problem) -> Schedule:
    left, right = operand_in("planes", problem), operand_in("planes", problem, problem.padded_hidden)
    return Schedule(problem, [Block({"planes": problem}, product_gemm(problem, left, right))])


def plan_whole(
    problem: Problem, kernels: Kernels, x: torch.Tensor, strides: Sizes, saved: Names = ()
) -> LaunchList:
    """Called with `pass_inputs`. It returns the result, and then the `saved` buffers."""
    # A small buffer of their own would move from call to call, and new addresses need new descriptors.
    problem = replace(problem, tables_apart=bool(saved))
    steps = passes(whole_schedule(problem), kernels, strides)
    buffers = pass_buffers(problem) | result_buffer(problem, x)
    # A fast start gives every input to pack, which takes no dropout mask. The projection must follow at once,
    # and write only the planes.
    slow = problem.variant.dropout or problem.stores_normed or problem.late_norm
    fast_start = None if slow else FastStart(tables=problem.tables_tensor, planes="planes")
    outputs = problem.variant.target, *saved
    return LaunchList(steps, pass_inputs(problem), buffers, outputs, x.device, fast_start)


# ==== naive.py: The formula in plain PyTorch: read this first. It also serves where kernels cannot.
def naive_update(x: torch.Tensor, mask: Mask, weights: Weights, variant: Variant) -> torch.Tensor:
    """The update of x, [..., N, N, dim], computed in x's dtype."""
    weights = weights_as(weights, x.dtype)
    normed, left, right = naive_project(x, mask, weights, variant)
    return naive_finish(naive_contract(left, right, variant), normed, weights, variant)


def weights_as(weights: Weights, dtype: torch.dtype) -> Weights:
    return Weights._make(None if weight is None else weight.to(dtype) for weight in weights)


def naive_project(x: torch.Tensor, mask: Mask, w: Weights, variant: Variant) -> tuple[torch.Tensor, ...]:
    """Normalised x, left and right."""
    factor = 1.0 if mask is None else mask.to(x.dtype).unsqueeze(-1)
    normed = layer_norm(x, w.norm_weight.shape, w.norm_weight, w.norm_bias, variant.eps)
    left = linear(normed, w.left, w.left_bias) * factor
    left = left * linear(normed, w.left_gate, w.left_gate_bias).sigmoid()
    if w.right is None or w.right_gate is None:
        return normed, *left.chunk(2, -1)
    right = linear(normed, w.right, w.right_bias) * factor
    return normed, left, right * linear(normed, w.right_gate, w.right_gate_bias).sigmoid()


def naive_contract(left: torch.Tensor, right: torch.Tensor, variant: Variant) -> torch.Tensor:
    return torch.einsum("...kih,...kjh->...ijh" if variant.incoming else "...ikh,...jkh->...ijh", left, right)


def naive_finish(z: torch.Tensor, normed: torch.Tensor, w: Weights, variant: Variant) -> torch.Tensor:
    z = layer_norm(z, w.out_norm_weight.shape, w.out_norm_weight, w.out_norm_bias, variant.eps)
    gate = linear(normed, w.out_gate, w.out_gate_bias).sigmoid()
    return linear(z * gate, w.out, w.out_bias)


# ==== dispatch/pytorch.py: Plain PyTorch, for calls that the kernels cannot serve.
def without_autocast(x: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    device = x.device.type
    casting = device != "meta" and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if casting else contextlib.nullcontext()


def wide_dtype(x: torch.Tensor, variant: Variant) -> torch.dtype:
    """float32 at least, since float16 overflows in the contraction long before the result would."""
    if variant.ieee and x.is_cuda:  # Whether float32 products use TF32 depends on a global setting.
        return torch.float64
    return torch.promote_types(x.dtype, torch.float32)


def result_of(update: torch.Tensor, x: torch.Tensor, dropout: Mask, variant: Variant) -> torch.Tensor:
    if dropout is not None:
        update = update * dropout
    return (update + x if variant.residual else update).to(variant.output).contiguous()


def in_pytorch(
    variant: Variant, x: torch.Tensor, mask: Mask, weights: Tensors, dropout: Mask = None
) -> torch.Tensor:
    with without_autocast(x):
        update = naive_update(x.to(wide_dtype(x, variant)), mask, Weights._make(weights), variant)
        return result_of(update, x, dropout, variant)


# ==== dispatch/checks.py: What is refused, before anything is launched.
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


def check_real(name: str, value: object, device: torch.device | None = None) -> torch.Tensor:
    mask = check_tensor(name, value, device)
    if mask.is_complex() or mask.is_quantized or (mask.is_floating_point() and mask.dtype not in FLOATS):
        raise TypeError(f"{name} has dtype {mask.dtype}; expected bool, an integer, or a float of 16+ bits")
    return mask


def check_broadcast(name: str, value: object, target: Sequence[int], device: torch.device) -> None:
    shape = tuple(check_real(name, value, device).shape)
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(size != 1 and size != wanted for size, wanted in pairs):
        raise ValueError(f"{name} has shape {shape}; expected one that broadcasts to {tuple(target)}")


def check_mask(value: object, x: torch.Tensor) -> None:
    if value is not None:
        check_broadcast("mask", value, x.shape[:-1], x.device)


def check_widths(dim: int, hidden: int, hidden_source: str) -> None:
    if not 1 <= dim <= MAX_DIM:
        raise ValueError(f"x has dim {dim}; expected 1 to {MAX_DIM}")
    if not 1 <= hidden <= MAX_HIDDEN:
        raise ValueError(f"{hidden_source} gives a hidden width of {hidden}; expected 1 to {MAX_HIDDEN}")


def check_sizes(x: torch.Tensor, hidden: int, hidden_source: str) -> None:
    """x ends in [N, N, dim], and everything is within the kernels' limits."""
    *_, rows, columns, dim = x.shape
    if rows != columns:
        raise ValueError(f"x has shape {tuple(x.shape)}, which is {rows} by {columns}; expected a square")
    check_widths(dim, hidden, hidden_source)
    width = math.prod(x.shape[:-3]) * round_up(columns, TILE)
    if width > MAX_WIDTH or width * rows > MAX_POSITIONS:
        raise ValueError(
            f"x has shape {tuple(x.shape)}; expected batch * N at most {MAX_WIDTH} and batch * N * N at most "
            f"{MAX_POSITIONS}, with N rounded up to a multiple of {TILE}"
        )


# ==== dispatch/decision.py: The one decision: a checked call's path, its kernels, and why.
PLAIN_PYTORCH = "plain PyTorch"
TRANSFORMED = "the kernels cannot serve torch.func or forward-mode differentiation"


class Decision(NamedTuple):
    """What the plans follow, and what `explain`, the warning and `trimul run` report."""

    path: str  # in words
    reason: str  # why some forward pass is not on the fastest path
    surprising: bool  # The caller did not ask for that, and is warned.
    problem: Problem
    support: Support
    kernels: Kernels | None = None  # None for plain PyTorch
    gradients: object | None = None  # if the kernels are to give them

    @property
    def summary(self) -> str:
        return f"{self.path}, because {self.reason}" if self.reason else self.path


def decide_forward(x: torch.Tensor, mask: Mask, weights: Weights, variant: Variant) -> Decision:
    problem = describe_problem(x, weights, variant)
    support = allowed_support(x.device)
    empty = not problem.batch * problem.n
    obstacle = (
        formula_obstacle(x, mask, weights, variant)
        or ("x is empty" if empty else "")
        or (support.reason if support.family == "pytorch" else "")
        or memory_obstacle((x, mask, *weights))
    )
    if obstacle:
        return Decision(PLAIN_PYTORCH, obstacle, not empty, problem, support)
    problem, kernels = choose_kernels(problem, support)
    reason = kernels.project.fallback or kernels.finish.fallback
    asked = variant.ieee and not support.reason
    return Decision(
        describe_path(kernels, support), reason, bool(reason) and not asked, problem, support, kernels
    )


def describe_path(kernels: Kernels, support: Support) -> str:
    if support.family == "interpreter":
        return "Triton's interpreter"
    if kernels.project.fallback:
        return "its portable kernels"
    return "its Hopper kernels with a portable finish" if kernels.finish.fallback else "its Hopper kernels"


def describe_problem(x: torch.Tensor, weights: Weights, variant: Variant) -> Problem:
    biased = any(getattr(weights, field) is not None for field in Weights._field_defaults)
    *batch, _, n, dim = x.shape
    return Problem(math.prod(batch), n, dim, weights.out.shape[1], x.dtype, variant, biased)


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
    if is_transformed((x, mask, *weights)):
        return TRANSFORMED
    if not wants_gradients((x, mask, *weights)):
        return ""
    if not variant.gate_last:
        return "custom_kernel was asked for gradients; without them, use torch.no_grad()"
    if wants_gradients((mask,)):
        return "the mask needs a gradient"
    return ""


def memory_obstacle(tensors: Iterable[torch.Tensor | None]) -> str:
    kinds = [type(tensor).__name__ for tensor in tensors if tensor is not None and is_virtual(tensor)]
    return f"a {kinds[0]} among the arguments does not hold its values in plain memory" if kinds else ""


def is_virtual(tensor: torch.Tensor) -> bool:
    """Whether its values are other than those at its address, as for a wrapper or a lazy negation."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or tensor.is_neg():
        return True
    try:
        return tensor.numel() > 0 and not tensor.untyped_storage().data_ptr()  # freed, or standing for zeros
    except RuntimeError:  # It has no storage.
        return True


def wants_gradients(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Inference mode records none even if they are switched on. torch.compile cannot ask about it."""
    wanted = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    return wanted and (torch.compiler.is_dynamo_compiling() or not torch.is_inference_mode_enabled())


# ==== dispatch/cache.py: One plan for each signature: a call's types, shapes, strides, dtypes, devices.
Plan = Callable[..., Any]
"""Called with (x, mask, weights), and for a model then with the dropout mask or None."""
Built = TypeVar("Built")

PLANS: dict[object, tuple[Callable[..., bool], Any, Any]] = {}
"""(guard, forward_level, plan) by signature. The latest is kept by options, and by options and shape, too."""
UNKNOWN: Any = lambda *tensors: False, None, None
MAX_PLANS = 8192
MALFORMED = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)
"""What looking up a plan may raise for arguments that the checks would refuse."""


def find_plan(options: object, tensors: tuple[Any, ...], build: Callable[..., Built], *call: Any) -> Built:
    """What `build(*call)` gave for these options and tensors of this signature, x first."""
    for tensor in tensors:
        if tensor is not None and tensor.is_nested:  # A guard would abort the process.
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


# ==== dispatch/plans.py: From a decision to its plan.
WARNED: set[str] = set()


def warn_once(text: str, level: int) -> None:
    """`text` follows the word "trimul". `level` is the caller's own `stacklevel`."""
    if text not in WARNED:
        warnings.warn(f"trimul {text}.", RuntimeWarning, level + 1)
        WARNED.add(text)


def batch_strides(mask: torch.Tensor, x: torch.Tensor) -> tuple[int, ...] | None:
    """The mask's strides as a [batch, n, n], or None if it cannot be seen as one."""
    try:
        return mask.expand(x.shape[:-1]).view(-1, *x.shape[-3:-1]).stride()
    except RuntimeError:
        return None


def mask_strides(x: torch.Tensor, mask: Mask) -> tuple[int, ...]:
    """Those of the mask that `prepared` passes on."""
    rows, columns = x.shape[-3:-1]
    return (0, 0, 0) if mask is None else batch_strides(mask, x) or (rows * columns, columns, 1)


def prepared(run: Callable[[list[Any]], None], x: torch.Tensor, mask: Mask, weights: Tensors) -> Plan:
    """A plan that gives `run` dense tensors, a mask with three strides and the right device.

    `run` turns its list of inputs into a list of outputs. The plan returns that, or its only one.
    """
    strided = mask is None or batch_strides(mask, x) is not None
    ready = strided and x.is_contiguous() and all(w is None or w.is_contiguous() for w in weights)
    if x.is_cuda and torch.cuda.device_count() > 1:
        run = partial(on_device, x.get_device(), run)

    def plan(x: torch.Tensor, mask: Mask, weights: Tensors) -> Any:
        if not ready or address_of(x) % 16:
            x = packed_densely(x)
            weights = [None if w is None else w.contiguous() for w in weights]
            mask = mask if mask is None or strided else mask.expand(x.shape[:-1]).contiguous()
        run(tensors := [x, mask, *weights])
        return tensors if len(tensors) > 1 else tensors[0]

    return plan


def on_device(device: int, run: Callable[[list[Any]], None], tensors: list[Any]) -> None:
    """Triton launches on the current device."""
    with contextlib.nullcontext() if device == torch.cuda.current_device() else torch.cuda.device(device):
        run(tensors)


def plan_forward(decision: Decision, x: torch.Tensor, mask: Mask, weights: Weights, *saved: str) -> Plan:
    """All of x at once. With `saved`, the plan returns a list: the result, and then those buffers."""
    if decision.kernels is None:
        return partial(in_pytorch, decision.problem.variant)
    launches = plan_whole(decision.problem, decision.kernels, x, mask_strides(x, mask), saved)
    return prepared(launches.enter, x, mask, weights)


# ==== leaderboard.py: The entry point of GPU MODE's `trimul` problem.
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
