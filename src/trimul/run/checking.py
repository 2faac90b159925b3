"""--check: one call's error against plain PyTorch, in bounded memory."""

import math

import torch

from trimul.dispatch.call import allows_tf32, update
from trimul.dispatch.pytorch import wide_dtype
from trimul.dispatch.workspace import in_pytorch_blocks, pytorch_lines
from trimul.problem.sizes import Variant
from trimul.problem.weights import Weights

BLOCK_BYTES = 2**28
"""For temporaries, beyond the two results and one operand."""


@torch.no_grad()
def first_call_error(x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant) -> float:
    """The norm of the update's error over its own. It leaves x be, and a NaN gives infinity."""
    # A residual would hide the update's error.
    variant = variant._replace(residual=False, in_place=False, output=variant.update_dtype, update=None)
    # The job's setting is not ours to change. Where it would spoil float32, `ieee` takes float64.
    exact = variant._replace(ieee=x.is_cuda and allows_tf32(), output=torch.float32)
    operand = x.shape[-2] ** 2 * weights.out.shape[1] * wide_dtype(x, exact).itemsize
    want = in_pytorch_blocks(exact, pytorch_lines(x, weights, exact, operand + BLOCK_BYTES), x, mask, weights)
    got = update(x, mask, weights, variant)
    squares = want.new_zeros(2, dtype=torch.float64)
    pieces = (result.flatten().split(BLOCK_BYTES // 32) for result in (got, want))
    for ours, theirs in zip(*pieces, strict=True):
        squares += torch.stack([(ours.double() - theirs).square_().sum(), theirs.double().square_().sum()])
    error, size = squares.sqrt().tolist()
    if error == 0:  # as in an untrained layer, whose update is zero
        return 0.0
    return error / size if size > 0 and math.isfinite(error) else math.inf
