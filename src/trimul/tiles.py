"""Which kernel serves each pass, and with what tiles: rules measured on an H100, with no run-time tuning."""

from dataclasses import dataclass, replace

import torch

from trimul.problem import TILE, Problem, ceil_div
from trimul.support import Support

KIB = 1024
BLOCK_BYTES = 8 * KIB  # 64 by 64 in float16
HOPPER_SHARED = 227 * KIB - 512  # less the projection's barriers; the finish has twice as many
CUBLAS_ABOVE = 128
"""Up to this length our contraction is as quick as cuBLAS's on the GPU, and quicker to launch."""


@dataclass(frozen=True)
class ProjectTiles:
    positions: int
    channels: int
    chunk: int  # columns of x in one product
    warps: int
    stages: int = 1


@dataclass(frozen=True)
class ProjectRings:
    """How the Hopper projection spends its shared memory."""

    warpgroups: int  # that multiply
    piece_rows: int  # positions in a piece of x
    pieces: int
    weight_slots: int  # of 128 rows by 64 columns
    staging: int  # blocks on their way out, for each warpgroup


@dataclass(frozen=True)
class ContractTiles:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


@dataclass(frozen=True)
class FinishTiles:
    positions: int
    outputs: int
    warps: int


@dataclass(frozen=True)
class FinishRings:
    """How the Hopper finish spends its shared memory, in blocks for each warpgroup."""

    plane_slots: int  # for the product, and then any stored gate
    x_slots: int  # if the gate is computed from x
    staging: int


@dataclass(frozen=True)
class Choice:
    problem: Problem  # with `regate` decided
    pack_rows: int
    project: ProjectTiles | ProjectRings
    contract: ContractTiles
    cublas: bool
    finish: FinishTiles | FinishRings


def choose(problem: Problem, support: Support) -> Choice:
    hopper = support.family == "hopper" and not hopper_obstacle(problem)
    if hopper:
        # A narrow x costs no more to read again than the gate does to write and read.
        problem = replace(problem, regate=problem.dim <= 128 and problem.hidden in (64, 128))
    return Choice(
        problem,
        pack_rows=TILE if support.family == "interpreter" else 4,
        project=project_rings(problem) if hopper else project_tiles(problem, support),
        contract=contract_tiles(problem),
        # Whether torch.bmm keeps to float32 depends on a global setting.
        cublas=problem.n > CUBLAS_ABOVE and support.family != "interpreter" and not problem.variant.ieee,
        finish=(finish_rings(problem) if hopper else None) or finish_tiles(problem),
    )


def hopper_obstacle(problem: Problem) -> str:
    """Why the Hopper kernels cannot serve a problem, if they cannot."""
    if problem.variant.ieee:
        return "the Hopper kernels have no full float32 mode"
    if torch.float64 in (problem.dtype, problem.variant.output):
        return "the Hopper kernels take no float64"
    if problem.dim % 64 or problem.dim > 384:  # A tile of x has to fit a warpgroup's registers.
        return f"the Hopper kernels need a dim that is a multiple of 64 up to 384, not {problem.dim}"
    return ""


def project_rings(problem: Problem) -> ProjectRings:
    chunks, row_bytes = problem.dim // 64, problem.dim * problem.dtype.itemsize
    steps = ceil_div(2 * problem.operand_channels + problem.stored_gates, 128)
    warpgroups = 3 if chunks <= 2 else 2  # as many as have the registers
    piece_rows = 64 if chunks == 1 else 32 if row_bytes <= 512 else 16
    pieces = max(2, min(4, 32 * KIB // (piece_rows * row_bytes)))
    free = HOPPER_SHARED - steps * 512 - pieces * piece_rows * row_bytes - (chunks + warpgroups) * BLOCK_BYTES
    weight_slots = min(steps * chunks, free // (2 * BLOCK_BYTES))  # A deep ring matters most.
    spare = free - weight_slots * 2 * BLOCK_BYTES >= warpgroups * BLOCK_BYTES
    return ProjectRings(warpgroups, piece_rows, pieces, weight_slots, staging=2 if spare else 1)


def finish_rings(problem: Problem) -> FinishRings | None:
    """None unless the weights fit in shared memory, and a tile of the product in registers."""
    dim, hidden, gates = problem.dim, problem.hidden, problem.gates if problem.regate else 0
    if hidden % 64 or hidden > 256:
        return None
    free = HOPPER_SHARED - 512 - 2 * dim * (hidden + gates) - 4 * (2 * dim + 3 * hidden + gates)
    x_bytes, y_bytes = (64 * 64 * dtype.itemsize for dtype in (problem.dtype, problem.variant.output))
    if problem.regate:
        options = [(2, 2, 2), (2, 1, 2), (2, 2, 1), (1, 1, 2), (1, 1, 1)]
    else:  # More loads in flight only get in the way of the stores where the output is wide.
        options = [] if dim > 2 * hidden else [(4, 0, 2), (4, 0, 1), (3, 0, 1)]
        options += [(2, 0, 2), (2, 0, 1)]
    for slots, x_slots, staging in options:
        if 2 * (slots * BLOCK_BYTES + x_slots * x_bytes + staging * y_bytes) <= free:
            return FinishRings(slots, x_slots, staging)
    return None


def project_tiles(problem: Problem, support: Support) -> ProjectTiles:
    dim = problem.padded_dim
    chunk = 64 if dim % 128 else 128
    roomy = support.shared_memory >= 160 * KIB
    if problem.variant.ieee:
        return ProjectTiles(32 if dim <= 256 else 16, 32, 64, warps=4)
    if dim <= 128:
        return ProjectTiles(64, 64, chunk, warps=4, stages=2 if roomy else 1)
    if dim <= 768 and roomy:
        return ProjectTiles(64, 64 if problem.stored_gates % 128 else 128, chunk, warps=8)
    return ProjectTiles(32 if dim <= 512 or roomy else 16, 64, chunk, warps=4)


def contract_tiles(problem: Problem) -> ContractTiles:
    if problem.variant.ieee:
        return ContractTiles(64, 64, 32, warps=4, stages=2)
    if problem.n <= CUBLAS_ABOVE:
        return ContractTiles(64, 64, 64, warps=4, stages=3)
    return ContractTiles(128, 128, 64, warps=4, stages=3)


def finish_tiles(problem: Problem) -> FinishTiles:
    row_bytes = problem.padded_hidden * problem.operand.itemsize
    if row_bytes <= 256:
        return FinishTiles(64, 64, warps=8)
    return FinishTiles(32, 32, warps=4) if row_bytes <= 512 else FinishTiles(16, 16, warps=4)
