"""Which kernels a call would use, and why."""

import inspect
from typing import Any

import torch

from trimul.dispatch.arguments import check_call, check_options, check_writable, is_sharded, weights_by_name
from trimul.dispatch.call import model_variant, with_sum
from trimul.dispatch.decision import Decision, decide
from trimul.dispatch.workspace import copied_bytes, pytorch_lines
from trimul.forward.chunked import divide, workspace_bytes
from trimul.forward.passes import is_dense
from trimul.forward.sharded import shares
from trimul.functional import (
    check_keywords,
    checked_eps,
    is_incoming,
    parse_precision,
    triangle_multiplicative_update,
)
from trimul.hosts.survey import explain_model
from trimul.kernels.backward.configs import BackwardChoice, HopperFused, HopperWide
from trimul.kernels.configs import Config, CublasContract
from trimul.problem.sizes import Problem
from trimul.problem.weights import Mask, Weights

ACCURACY = {
    torch.float32: "float32 throughout",
    torch.float16: "float16 operands summed in float32 (TF32-class)",
    torch.bfloat16: "float16 projections and a bfloat16 contraction, summed in float32",
}


def explain(*args: Any, **kwargs: Any) -> str:
    """Say which kernels `triangle_multiplicative_update` would use for these arguments, and why.

    It refuses what that would refuse, and launches nothing. Given only a model, it lists that model's
    triangle layers and the state of each. The text is for people, and may change.
    """
    if len(args) == 1 and not kwargs and isinstance(args[0], torch.nn.Module):
        return explain_model(args[0])
    given = inspect.signature(triangle_multiplicative_update).bind(*args, **kwargs)
    given.apply_defaults()
    call = given.arguments
    x, mask, add, bound = call["x"], call["mask"], call["add_to_input"], call["max_workspace_bytes"]
    weights = weights_by_name(call)
    residual, dropout = call["residual"], call["dropout_mask"]
    check_keywords(residual, add, bound)
    formula = is_incoming(call["direction"]), checked_eps(call["eps"]), parse_precision(call["precision"])
    variant = with_sum(model_variant(x, *formula), x, dropout, residual, add)
    check_call(x, mask, weights, dropout)
    mesh = x.device_mesh if is_sharded(x) else None
    if mesh is not None:
        from trimul.dispatch.dtensor import local_call

        x, mask, weights, dropout = local_call(x, mask, weights, dropout, add, bound)
    if add:
        check_writable(x)
    check_options(x, mask, weights, dropout, add, bound)

    decision = decide(x, mask, weights, variant, dropout)
    lines = kernel_lines(decision)
    if decision.gradients:
        lines["backward"] = backward_kernels(decision.gradients, decision)
    if bound is not None and x.numel():
        lines["memory"] = schedule(decision, x, mask, weights, dropout, bound)
    fused = ["multiplies by the dropout mask"] * (dropout is not None) + ["adds x"] * (residual and not add)
    if fused and decision.kernels:
        lines["fused"] = f"the finish {' and '.join(fused)}"
    if add and decision.kernels:
        lines["in place"] = (
            "the finish adds the update to x"
            if is_dense(x)
            else "the finish adds the update to a copy, because x is strided or unaligned; x then gets it"
        )
    if mesh is not None:
        lines["sharded"] = sharding(mesh, decision.problem)
    heading = [] if decision.kernels else [f"plain PyTorch, because {decision.reason}"]
    return "\n".join([*heading, *(f"{label + ':':<10}{text}" for label, text in lines.items())])


def describe_kernel(config: Config, decision: Decision) -> str:
    interpreted = "interpreted" if decision.support.family == "interpreter" else ""
    why = f"because {config.fallback}" if config.fallback else config.why
    return ", ".join(filter(None, (config.label, interpreted, why)))


def kernel_lines(decision: Decision) -> dict[str, str]:
    if (kernels := decision.kernels) is None:
        return {}
    passes = kernels.project, kernels.contract, kernels.finish
    lines = {config.pass_name: describe_kernel(config, decision) for config in passes}
    lines["accuracy"] = ACCURACY[decision.problem.plane_dtype]
    return lines


def backward_kernels(choice: BackwardChoice, decision: Decision) -> str:
    if choice.dtype != torch.float32:
        accuracy = f"{str(choice.dtype).removeprefix('torch.')} operands summed in float32"
    elif choice.precision == "ieee":
        accuracy = "float32 throughout"
    else:
        accuracy = "TF32 operands summed in float32"
    kind = "Hopper kernels" if isinstance(choice.layers, HopperFused | HopperWide) else "portable kernels"
    if decision.support.family == "interpreter":
        kind += ", interpreted,"
    text = f"{kind} for the gradients"
    if choice.fallback:
        text += f" ({choice.fallback})"
    if isinstance(choice.contract, CublasContract):
        text += f", contracting with {describe_kernel(choice.contract, decision)}"
    return f"{text}; {accuracy}"


def in_blocks(lines: int, problem: Problem) -> str:
    kind = "columns" if problem.variant.incoming else "rows"
    return f"one operand whole, and the other {min(lines, problem.n)} {kind} at a time"


def schedule(
    decision: Decision, x: torch.Tensor, mask: Mask, weights: Weights, dropout: Mask, bound: int
) -> str:
    problem = decision.problem
    if decision.kernels is None:
        return in_blocks(pytorch_lines(x, weights, problem.variant, bound), problem)
    copies = copied_bytes(x, mask, weights, dropout)
    division = divide(problem, bound, copies)
    if division.lines:
        how = in_blocks(division.lines, problem)
    else:
        how = (
            "everything at once"
            if division.group == problem.batch
            else f"{division.group} of the batch at a time"
        )
    return f"{how}, in at most {copies + workspace_bytes(problem, division)} bytes"


def sharding(mesh: Any, problem: Problem) -> str:
    ranks, rank, n, hidden = mesh.size(), mesh.get_local_rank(), problem.n, problem.hidden
    return (
        f"rank {rank} of {ranks} projects and finishes {shares(n, ranks)[rank]} of {n} rows, and between "
        f"all-to-alls contracts {shares(hidden, ranks)[rank]} of {hidden} channels"
    )
