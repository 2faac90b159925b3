"""Which kernels a call would use, and why."""

import inspect
from typing import Any

import torch

from trimul.arguments import check_call, is_sharded, weights_by_name
from trimul.backward_tiles import choose_backward
from trimul.forward import is_dense
from trimul.functional import (
    check_memory_options,
    checked_eps,
    is_ieee,
    is_incoming,
    triangle_multiplicative_update,
)
from trimul.op import model_variant, reason_for_pytorch
from trimul.problem import Problem, Weights
from trimul.route import describe_problem, unreadable, wants_gradients
from trimul.support import Support, find_support
from trimul.tiles import CUBLAS_ABOVE, Choice, FinishRings, ProjectRings, choose, hopper_obstacle
from trimul.workspace import check_options, check_writable, copied_bytes, pytorch_lines

CUBLAS = f"cuBLAS, which is faster above N = {CUBLAS_ABOVE}"


def explain(*args: Any, **kwargs: Any) -> str:
    """Say which kernels `triangle_multiplicative_update` would use for these arguments, and why.

    It refuses what that would refuse, and launches nothing. The text is for people, and may change.
    """
    given = inspect.signature(triangle_multiplicative_update).bind(*args, **kwargs)
    given.apply_defaults()
    call = given.arguments
    x, mask, add, bound = call["x"], call["mask"], call["add_to_input"], call["max_workspace_bytes"]
    weights = weights_by_name(call)
    variant = model_variant(
        x, is_incoming(call["direction"]), checked_eps(call["eps"]), is_ieee(call["precision"]), add
    )
    check_memory_options(add, bound)
    check_call(x, mask, weights)
    local = x
    if is_sharded(x):
        from trimul.distributed import local_call

        local = local_call(x, mask, weights, add, bound)[0]
    check_options(local, mask, weights, add, bound)
    if add:
        check_writable(local)

    support = find_support(x.device)
    reason = (
        reason_for_pytorch(x, mask, weights)
        or ("" if is_sharded(x) else unreadable((mask, *weights)))
        or ("x is empty" if x.numel() == 0 else "")
    )
    if reason or support.family == "pytorch":
        heading, lines = [f"plain PyTorch, because {reason or support.reason}"], {}
        if bound is not None and x.numel():
            lines["memory"] = in_blocks(
                pytorch_lines(x, weights, variant, bound), x.shape[-2], variant.incoming
            )
    else:
        choice = choose(describe_problem(x, weights, variant), support)
        heading, lines = [], forward_kernels(choice, support)
        if wants_gradients((x, *weights)):
            lines["backward"] = backward_kernels(choice.problem, support)
        if bound is not None:
            lines["memory"] = schedule(choice.problem, bound, copied_bytes(x, mask, weights))
        if add:
            lines["in place"] = (
                "the finish adds the update to x"
                if is_dense(local)
                else "the finish adds the update to a copy, because x is strided or unaligned; x then gets it"
            )
    if is_sharded(x):
        lines["sharded"] = sharding(x, weights)
    return "\n".join([*heading, *(f"{label + ':':<10}{text}" for label, text in lines.items())])


def forward_kernels(choice: Choice, support: Support) -> dict[str, str]:
    ieee, interpreted = choice.problem.variant.ieee, support.family == "interpreter"
    obstacle = support.reason or hopper_obstacle(choice.problem)
    kind = "portable kernel, interpreted" if interpreted else "portable kernel"
    project = "Hopper kernel" if isinstance(choice.project, ProjectRings) else f"{kind}, because {obstacle}"
    if isinstance(choice.finish, FinishRings):
        finish = "Hopper kernel" + (", computing the output gate from x" if choice.problem.regate else "")
    else:
        finish = f"{kind}, because {obstacle or 'the Hopper kernel has no room for these widths'}"
    if choice.cublas:
        contract = CUBLAS
    elif ieee or interpreted:
        contract = f"{kind}, because {'cuBLAS might use TF32' if ieee else support.reason}"
    else:
        contract = f"{kind}, which is faster up to N = {CUBLAS_ABOVE}"
    accuracy = "float32 throughout" if ieee else "float16 operands summed in float32 (TF32-class)"
    return {"project": project, "contract": contract, "finish": finish, "accuracy": accuracy}


def backward_kernels(problem: Problem, support: Support) -> str:
    choice = choose_backward(problem, support)
    if choice.dtype != torch.float32:
        accuracy = f"{str(choice.dtype).removeprefix('torch.')} operands summed in float32"
    elif choice.precision == "ieee":
        accuracy = "float32 throughout"
    else:
        accuracy = "TF32 operands summed in float32"
    kind = "portable kernels, interpreted," if support.family == "interpreter" else "portable kernels"
    return f"{kind} for the gradients{f', contracting with {CUBLAS}' if choice.cublas else ''}; {accuracy}"


def in_blocks(lines: int, n: int, incoming: bool) -> str:
    return f"one operand whole, and the other {min(lines, n)} {'columns' if incoming else 'rows'} at a time"


def schedule(problem: Problem, bound: int, copies: int) -> str:
    from trimul.bounded import buffer_sizes, divide  # Only now is Triton known to be there.

    group, lines = divide(problem, bound, copies)
    if lines:
        how = in_blocks(lines, problem.n, problem.variant.incoming)
    else:
        how = "everything at once" if group == problem.batch else f"{group} of the batch at a time"
    return f"{how}, in at most {copies + sum(buffer_sizes(problem, group, lines))} bytes"


def sharding(x: Any, weights: Weights) -> str:
    from trimul.distributed import shares

    ranks, rank = x.device_mesh.size(), x.device_mesh.get_local_rank()
    n, hidden = x.shape[-2], weights.out.shape[1]
    return (
        f"rank {rank} of {ranks} projects and finishes {shares(n, ranks)[rank]} of {n} rows, and between "
        f"all-to-alls contracts {shares(hidden, ranks)[rank]} of {hidden} channels"
    )
