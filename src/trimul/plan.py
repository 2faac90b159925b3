"""From a choice of kernels to their launches."""

from collections.abc import Sequence

from trimul.forward import Forward
from trimul.kernels.contract import plan_contract, plan_cublas
from trimul.kernels.finish import plan_finish
from trimul.kernels.pack import plan_pack
from trimul.kernels.project import plan_project
from trimul.problem import Weights
from trimul.support import Support, has_gluon
from trimul.tiles import Choice, FinishRings, ProjectRings

if has_gluon():
    from trimul.kernels.hopper.finish import plan_hopper_finish
    from trimul.kernels.hopper.project import plan_hopper_project


def plan_forward(choice: Choice, support: Support, weights: Weights, mask_strides: Sequence[int]) -> Forward:
    problem = choice.problem
    pack = plan_pack(problem, weights, mask_strides, choice.pack_rows)
    if isinstance(choice.project, ProjectRings):
        project = plan_hopper_project(problem, choice.project, support.processors)
    else:
        project = plan_project(problem, choice.project)
    contract = plan_contract(problem, choice.contract)
    if isinstance(choice.finish, FinishRings):
        finish = plan_hopper_finish(problem, choice.finish, support.processors)
    else:
        finish = plan_finish(problem, choice.finish)
    return Forward(
        problem, pack, project, plan_cublas(problem, contract) if choice.cublas else contract, finish
    )
