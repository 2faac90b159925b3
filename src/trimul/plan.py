"""From a choice of kernels to their launches."""

from collections.abc import Sequence

from trimul.forward import Forward
from trimul.kernels.contract import Contract, Products, Stack, plan_contract, plan_cublas
from trimul.kernels.finish import plan_finish
from trimul.kernels.pack import plan_pack
from trimul.kernels.project import plan_project
from trimul.launch import Launch
from trimul.problem import Problem, Weights
from trimul.support import Support, has_gluon
from trimul.tiles import Choice, FinishRings, ProjectRings

if has_gluon():
    from trimul.kernels.hopper.finish import plan_hopper_finish
    from trimul.kernels.hopper.project import plan_hopper_project


def project_pass(choice: Choice, support: Support) -> Launch:
    if isinstance(choice.project, ProjectRings):
        return plan_hopper_project(choice.problem, choice.project, support.processors)
    return plan_project(choice.problem, choice.project)


def contract_pass(choice: Choice, products: Products) -> Contract:
    ours = plan_contract(products, choice.problem.operand, choice.contract)
    return plan_cublas(products, ours) if choice.cublas else ours


def finish_pass(choice: Choice, support: Support) -> Launch:
    if isinstance(choice.finish, FinishRings):
        return plan_hopper_finish(choice.problem, choice.finish, support.processors)
    return plan_finish(choice.problem, choice.finish)


def whole_products(problem: Problem) -> Products:
    left, right = (
        Stack(
            problem.planes, side * problem.padded_hidden * problem.planes.strides[1], problem.variant.incoming
        )
        for side in (0, 1)
    )
    return Products(left, right, Stack(problem.product), problem.hidden, problem.batch, *[problem.n] * 3)


def plan_forward(choice: Choice, support: Support, weights: Weights, mask_strides: Sequence[int]) -> Forward:
    return Forward(
        choice.problem,
        weights.out.device,
        plan_pack(choice.problem, weights, mask_strides, choice.pack_rows),
        project_pass(choice, support),
        contract_pass(choice, whole_products(choice.problem)),
        finish_pass(choice, support),
    )
