"""Which kernels a call would use, and why."""

import inspect
from typing import Any

from trimul.arguments import NAMES, check_call
from trimul.functional import checked_eps, is_ieee, is_incoming, triangle_multiplicative_update
from trimul.op import model_variant, reason_for_pytorch
from trimul.problem import Weights
from trimul.route import describe_problem
from trimul.support import find_support
from trimul.tiles import CUBLAS_ABOVE, FinishRings, ProjectRings, choose, hopper_obstacle


def explain(*args: Any, **kwargs: Any) -> str:
    """Say which kernels `triangle_multiplicative_update` would use for these arguments, and why.

    It refuses what that would refuse, and launches nothing. The text is for people, and may change.
    """
    bound = inspect.signature(triangle_multiplicative_update).bind(*args, **kwargs)
    bound.apply_defaults()
    call = bound.arguments
    x, mask = call["x"], call["mask"]
    weights = Weights._make(call.get(NAMES.get(field, "")) for field in Weights._fields)
    variant = model_variant(
        x, is_incoming(call["direction"]), checked_eps(call["eps"]), is_ieee(call["precision"])
    )
    check_call(x, mask, weights)

    support = find_support(x.device)
    reason = reason_for_pytorch(x, mask, weights) or ("x is empty" if x.numel() == 0 else "")
    if reason or support.family == "pytorch":
        return f"plain PyTorch, because {reason or support.reason}"

    choice = choose(describe_problem(x, weights, variant), support)
    obstacle = support.reason or hopper_obstacle(choice.problem)
    kind = "portable kernel, interpreted" if support.family == "interpreter" else "portable kernel"
    project = "Hopper kernel" if isinstance(choice.project, ProjectRings) else f"{kind}, because {obstacle}"
    if isinstance(choice.finish, FinishRings):
        finish = "Hopper kernel" + (", computing the output gate from x" if choice.problem.regate else "")
    else:
        finish = f"{kind}, because {obstacle or 'the Hopper kernel has no room for these widths'}"
    if choice.cublas:
        contract = f"cuBLAS, which is faster above N = {CUBLAS_ABOVE}"
    elif variant.ieee or support.family == "interpreter":
        contract = f"{kind}, because {'cuBLAS might use TF32' if variant.ieee else support.reason}"
    else:
        contract = f"{kind}, which is faster up to N = {CUBLAS_ABOVE}"
    accuracy = "float32 throughout" if variant.ieee else "float16 operands summed in float32 (TF32-class)"
    return f"project:  {project}\ncontract: {contract}\nfinish:   {finish}\naccuracy: {accuracy}"
