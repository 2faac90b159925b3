"""The numbers that the kernels and the layouts share."""

from enum import IntEnum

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
