"""--check: one call's error against plain PyTorch, in bounded memory."""

import math

import torch

from trimul.dispatch.call import allows_tf32
from trimul.dispatch.frugal import Call, within
from trimul.dispatch.pytorch import wide_dtype
from trimul.dispatch.workspace import in_pytorch_blocks, pytorch_lines
from trimul.runtime.limit import Limit

BLOCK_BYTES = 2**28
"""For temporaries, beyond the two results and one operand."""


@torch.no_grad()
def first_call_error(call: Call, limit: Limit | None) -> float:
    """The norm of the update's error over its own. It leaves x be, and a NaN gives infinity."""
    x, mask, weights = call.x, call.mask, call.weights
    # A residual would hide the update's error.
    variant = call.variant._replace(
        residual=False, in_place=False, output=call.variant.update_dtype, update=None
    )
    got = within(limit, Call(x, mask, weights, variant)).run()  # First, while the most memory is free.
    # The job's setting is not ours to change. Where it would spoil float32, `ieee` takes float64.
    exact = variant._replace(ieee=x.is_cuda and allows_tf32(), output=torch.float32)
    operand = x.shape[-2] ** 2 * weights.out.shape[1] * wide_dtype(x, exact).itemsize
    want = in_pytorch_blocks(exact, pytorch_lines(x, weights, exact, operand + BLOCK_BYTES), x, mask, weights)
    squares = want.new_zeros(2, dtype=torch.float64)
    pieces = (result.flatten().split(BLOCK_BYTES // 32) for result in (got, want))
    for ours, theirs in zip(*pieces, strict=True):
        squares += torch.stack([(ours.double() - theirs).square_().sum(), theirs.double().square_().sum()])
    error, size = squares.sqrt().tolist()
    if error == 0:  # as in an untrained layer, whose update is zero
        return 0.0
    return error / size if size > 0 and math.isfinite(error) else math.inf
