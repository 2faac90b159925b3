"""The rules for the portable kernels in Triton's interpreter, whose time goes by the number of tiles."""

from dataclasses import replace

from trimul.kernels.backward.configs import BackwardChoice, Fused, GemmTiles, Tiled
from trimul.kernels.configs import AnyContract, CublasContract, Kernels, NormTiles, Pack
from trimul.kernels.rules.portable import portable_backward, portable_forward
from trimul.problem.constants import TILE
from trimul.problem.sizes import Problem
from trimul.runtime.support import Support


def interpreter_forward(problem: Problem, support: Support) -> tuple[Problem, Kernels]:
    problem, kernels = portable_forward(problem, support)
    contract = interpreter_contract(kernels.contract, support)
    return problem, kernels._replace(pack=Pack(rows=TILE), contract=contract)


def interpreter_contract(config: AnyContract, support: Support) -> AnyContract:
    """Our own kernel at every N."""
    ours = config.otherwise if isinstance(config, CublasContract) else config
    return replace(ours, why=f"because {support.reason}")


def interpreter_backward(problem: Problem, support: Support, of_x: bool) -> BackwardChoice:
    choice = portable_backward(problem, support, of_x)
    rows = NormTiles(TILE, warps=4)
    tiles = GemmTiles(128, 128, 128, warps=4, stages=1, per_sm=8)
    fused = max(problem.dim, problem.hidden) <= 128 and not problem.variant.ieee
    return replace(
        choice,
        norm=rows,
        renormalise_product=rows,
        out_norm=rows,
        layers=Fused(64, warps=4, stages=1, per_sm=2) if fused else Tiled(tiles, tiles, tiles),
        contract=interpreter_contract(choice.contract, support),
    )
