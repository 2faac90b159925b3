"""The numbers that the kernels and the layouts share."""

TILE = 64
"""Rows of the planes, and their channels, are padded to a multiple of this."""
MASK_SHARES = 512
"""The most programs that share the packing of one batch element's mask."""
HALF_RANGE = 2.0**15
"""Scaled values stay under this: half of float16's range, which leaves room for rounding."""
