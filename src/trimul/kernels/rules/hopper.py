"""The rules for the Hopper kernels: what each serves, and how it divides an SM's shared memory."""

from dataclasses import replace

import torch

from trimul.kernels.backward.configs import (
    BackwardChoice,
    HopperFused,
    HopperWide,
    SourceGradient,
    operands_problem,
)
from trimul.kernels.configs import (
    AnyContract,
    Contract,
    GateFirstFinish,
    GateLastFinish,
    HopperContract,
    HopperProject,
    Kernels,
    Pack,
    WideFinish,
)
from trimul.kernels.rules.portable import (
    KIB,
    portable_backward,
    portable_contract,
    portable_forward,
    untiled_finish,
)
from trimul.problem.constants import TILE, Moment
from trimul.problem.sizes import Problem, round_up
from trimul.runtime.support import Support

BLOCK_BYTES = 8 * KIB  # 64 by 64 in 16 bits
HOPPER_SMEM = 226 * KIB  # less barriers and the like


def hopper_forward(problem: Problem, support: Support) -> tuple[Problem, Kernels]:
    contract = hopper_contract(problem, support, problem.plane_dtype)
    if obstacle := hopper_obstacle(problem):
        problem, kernels = portable_forward(problem, replace(support, reason=obstacle))
        return problem, kernels._replace(contract=contract)
    pack = Pack(rows=1, dependent=True, prefetch=0 if problem.variant.gate_last else 30 * KIB * KIB)
    if obstacle := finish_obstacle(problem):
        portable = replace(untiled_finish(problem, support), fallback=obstacle)
        return problem, Kernels(pack, hopper_project(problem, support), contract, portable)

    # Reading x again costs no more than storing the gate, unless x is wider than the gate.
    problem = replace(problem, recompute_gate=problem.variant.gate_last or problem.dim <= 128)
    finish = (
        gate_last_finish(problem, support)
        if problem.variant.gate_last
        else gate_first_finish(problem, support)
    )
    if problem.variant.gate_last and isinstance(finish, WideFinish):
        problem = replace(problem, late_norm=True)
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
    widest = 512 if problem.variant.gate_last else 256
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
    config = portable_contract(problem, support, dtype, longest=256 if problem.variant.gate_last else 512)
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


def gate_last_finish(problem: Problem, support: Support) -> GateLastFinish | WideFinish:
    """The weights are resident if a whole tile fits beside them, and in float32 fits the registers."""
    c_blocks = problem.dim // 64
    h_blocks = problem.hidden // 64
    weight_blocks = c_blocks * (round_up(c_blocks, 2) + round_up(h_blocks, 2))
    tile_stages = h_blocks + c_blocks * problem.dtype.itemsize // 2
    y_stages = problem.variant.output.itemsize // 2  # the room of one block of the result
    for warpgroups in 1, 2:
        room = (finish_room(problem, warpgroups) - weight_blocks) // warpgroups - y_stages
        if room >= tile_stages and h_blocks <= 4:
            staging = 2 if room >= 2 * tile_stages + y_stages else 1
            return GateLastFinish(support.num_sms, warpgroups, staging, stages=min(room, 2 * tile_stages))
    smem_blocks = max(0, c_blocks + h_blocks - 8)  # The registers hold 8 blocks of operands.
    room = finish_room(problem, warpgroups=2) // 2 - smem_blocks
    staging = y_stages if room >= 8 else 1
    return WideFinish(support.num_sms, 2, staging, stages=room - staging, smem_blocks=smem_blocks)


def hopper_backward(problem: Problem, support: Support, of_x: bool) -> BackwardChoice:
    _, forward = hopper_forward(operands_problem(problem), support)
    choice = replace(portable_backward(problem, support, of_x), project=forward.project)
    if problem.variant.ieee:
        return replace(choice, fallback=hopper_obstacle(problem))
    if choice.dtype != torch.bfloat16:
        return replace(choice, fallback="the Hopper backward kernels take only a bfloat16 or float16 update")
    choice = replace(choice, contract=forward.contract)
    if obstacle := layers_obstacle(problem, of_x):
        return replace(choice, fallback=obstacle)
    return replace(choice, layers=hopper_wide(problem) if is_wide(problem) else HopperFused())


def is_wide(problem: Problem) -> bool:
    return max(problem.dim, problem.hidden) > 128


def layers_obstacle(problem: Problem, of_x: bool) -> str:
    """Why the gated layers of a 16-bit update have no Hopper kernels, if they have none."""
    if problem.variant.output == torch.float64:  # A dropout mask can make it so, and then dy is too.
        return hopper_obstacle(problem)
    if problem.dim % 64 or problem.hidden % 64 or problem.dim > 512:
        return "the Hopper backward kernels need widths that are multiples of 64 up to 512"
    if is_wide(problem):  # Only from then on does torch.mm give float32 from 16-bit factors.
        return (
            "" if torch.__version__ >= "2.8" else "above a width of 128 the Hopper backward needs torch 2.8"
        )
    if problem.dim != 128 or problem.hidden != 128:
        return "the Hopper backward kernels need both widths to be 128, or one above"
    return "" if of_x else "at this width the Hopper backward kernels always compute x's gradient"


def hopper_wide(problem: Problem) -> HopperWide:
    def stages(inputs: int) -> int:
        """For each of two warpgroups, beside the weights and its two staging blocks."""
        return min(((HOPPER_SMEM - 4 * KIB) // BLOCK_BYTES - inputs // 64) // 2 - 2, 8)

    def source_gradient(width: int) -> SourceGradient | None:
        """A warpgroup's accumulator must hold a whole row. The weights' stages matter most."""
        return SourceGradient(stages=4, weight_stages=4, staging=2) if width <= 256 else None

    return HopperWide(
        operand_stages=stages(2 * problem.dim),
        result_stages=stages(problem.dim + problem.hidden),
        dx=source_gradient(problem.dim),
        dproduct=source_gradient(problem.hidden),
    )
