"""Which kernel serves each pass, and with what tiles: rules measured on an H100, with no run-time tuning."""

from dataclasses import replace

import torch

from trimul.kernels.configs import (
    Contract,
    CublasContract,
    Finish,
    HopperFinish,
    HopperProject,
    Kernels,
    Pack,
    Project,
)
from trimul.problem.constants import TILE
from trimul.problem.sizes import Problem, ceil_div
from trimul.runtime.support import Support

KIB = 1024
BLOCK_BYTES = 8 * KIB  # 64 by 64 in float16
HOPPER_SMEM = 227 * KIB - 512  # less the projection's barriers; the finish has twice as many
CUBLAS_ABOVE = 128
"""Up to this length our contraction is as quick as cuBLAS's on the GPU, and quicker to launch."""


def choose_kernels(problem: Problem, support: Support) -> tuple[Problem, Kernels]:
    """The kernels, and the problem with `recompute_gate` decided."""
    pack = Pack(TILE if support.family == "interpreter" else 4)
    contract = choose_contract(problem, support, problem.operand)
    if support.family == "hopper" and not hopper_obstacle(problem):
        # A narrow x costs no more to read again than the gate does to write and read.
        problem = replace(problem, recompute_gate=problem.dim <= 128 and problem.hidden in (64, 128))
        cramped = replace(
            portable_finish(problem), why="because the Hopper kernel has no room for these widths"
        )
        finish = hopper_finish(problem, support) or cramped
        return problem, Kernels(pack, hopper_project(problem, support), contract, finish)
    why = f"because {support.reason or hopper_obstacle(problem)}"
    project = replace(portable_project(problem, support), why=why)
    return problem, Kernels(pack, project, contract, replace(portable_finish(problem), why=why))


def hopper_obstacle(problem: Problem) -> str:
    """Why the Hopper kernels cannot serve a problem, if they cannot."""
    if problem.variant.ieee:
        return "the Hopper kernels have no full float32 mode"
    if torch.float64 in (problem.dtype, problem.variant.output):
        return "the Hopper kernels take no float64"
    if problem.dim % 64 or problem.dim > 384:  # A tile of x has to fit a warpgroup's registers.
        return f"the Hopper kernels need a dim that is a multiple of 64 up to 384, not {problem.dim}"
    return ""


def hopper_project(problem: Problem, support: Support) -> HopperProject:
    chunks, row_bytes = problem.dim // 64, problem.dim * problem.dtype.itemsize
    steps = ceil_div(2 * problem.operand_channels + problem.stored_gates, 128)
    warpgroups = 3 if chunks <= 2 else 2  # as many as have the registers
    piece_rows = 64 if chunks == 1 else 32 if row_bytes <= 512 else 16
    pieces = max(2, min(4, 32 * KIB // (piece_rows * row_bytes)))
    free = HOPPER_SMEM - steps * 512 - pieces * piece_rows * row_bytes - (chunks + warpgroups) * BLOCK_BYTES
    stages = min(steps * chunks, free // (2 * BLOCK_BYTES))  # A deep ring matters most.
    spare = free - stages * 2 * BLOCK_BYTES >= warpgroups * BLOCK_BYTES
    return HopperProject(support.num_sms, warpgroups, piece_rows, pieces, stages, staging=2 if spare else 1)


def hopper_finish(problem: Problem, support: Support) -> HopperFinish | None:
    """None unless the weights fit in shared memory, and a tile of the product in registers."""
    dim, hidden, gates = problem.dim, problem.hidden, problem.gates if problem.recompute_gate else 0
    if hidden % 64 or hidden > 256:
        return None
    free = HOPPER_SMEM - 512 - 2 * dim * (hidden + gates) - 4 * (2 * dim + 3 * hidden + gates)
    x_bytes, y_bytes = (64 * 64 * dtype.itemsize for dtype in (problem.dtype, problem.variant.output))
    if problem.recompute_gate:
        options = [(2, 2, 2), (2, 1, 2), (2, 2, 1), (1, 1, 2), (1, 1, 1)]
    else:  # More loads in flight only get in the way of the stores where the output is wide.
        options = [] if dim > 2 * hidden else [(4, 0, 2), (4, 0, 1), (3, 0, 1)]
        options += [(2, 0, 2), (2, 0, 1)]
    why = "computing the output gate from x" if problem.recompute_gate else ""
    for plane_stages, x_stages, staging in options:
        if 2 * (plane_stages * BLOCK_BYTES + x_stages * x_bytes + staging * y_bytes) <= free:
            return HopperFinish(support.num_sms, plane_stages, x_stages, staging, why=why)
    return None


def portable_project(problem: Problem, support: Support) -> Project:
    dim = problem.padded_dim
    chunk = 64 if dim % 128 else 128
    roomy = support.smem_bytes >= 160 * KIB
    if problem.variant.ieee:
        return Project(32 if dim <= 256 else 16, 32, 64, warps=4)
    if dim <= 128:
        return Project(64, 64, chunk, warps=4, stages=2 if roomy else 1)
    if dim <= 768 and roomy:
        return Project(64, 128, chunk, warps=8)
    return Project(32 if dim <= 512 or roomy else 16, 64, chunk, warps=4)


def choose_contract(problem: Problem, support: Support, dtype: torch.dtype) -> Contract | CublasContract:
    """For planes of this dtype, in either pass."""
    if dtype == torch.float32:  # Whether torch.bmm keeps to float32 depends on a global setting.
        return Contract(64, 64, 32, warps=4, stages=2, why="because cuBLAS might use TF32")
    side = 64 if problem.n <= CUBLAS_ABOVE else 128
    ours = Contract(side, side, 64, warps=4, stages=3, why=f"which is faster up to N = {CUBLAS_ABOVE}")
    if support.family == "interpreter":
        return replace(ours, why=f"because {support.reason}")
    if problem.n <= CUBLAS_ABOVE:
        return ours
    return CublasContract(ours, why=f"which is faster above N = {CUBLAS_ABOVE}")


def portable_finish(problem: Problem) -> Finish:
    row_bytes = problem.padded_hidden * problem.operand.itemsize
    if row_bytes <= 256:
        return Finish(64, 64, warps=8)
    return Finish(32, 32, warps=4) if row_bytes <= 512 else Finish(16, 16, warps=4)
