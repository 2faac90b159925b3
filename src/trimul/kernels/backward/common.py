"""Small pieces that the backward kernels share."""

import triton
import triton.language as tl

from trimul.kernels.common import BLOCK, locate


@triton.jit
def find_positions(first: tl.tensor, n: tl.tensor, stride: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """For a run of padded positions: where each is in x and in planes, and whether it is not padding."""
    steps = first + tl.arange(0, COUNT)
    line, column, row, offset = locate(steps // BLOCK, n, n)
    column += steps % BLOCK
    return line.to(tl.int64) * n + column, row.to(tl.int64) * stride + offset + steps % BLOCK, column < n


@triton.jit
def find_channels(channels: tl.tensor, strides: tl.tuple, HIDDEN: tl.constexpr) -> tl.tensor:
    """Where channels of the work planes are, counting from the start of a slot."""
    slot_stride, channel_stride = strides
    return (channels // HIDDEN).to(tl.int64) * slot_stride + (channels % HIDDEN).to(tl.int64) * channel_stride


@triton.jit
def narrow(values: tl.tensor, dtype: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """As an operand. Tensor cores would truncate float32 to TF32, and shrink every gradient a little."""
    if dtype == tl.float32 and PRECISION == "tf32":
        rounded = (values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        values = tl.where(values == values, rounded.to(tl.float32, bitcast=True), values)
    return values.to(dtype)


@triton.jit
def within(indices: tl.tensor, COUNT: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Which of STEP indices, from a multiple of STEP, are under COUNT. Often that is known beforehand."""
    if COUNT % STEP == 0:
        return tl.full(indices.shape, True, tl.int1)
    else:
        return indices < COUNT
