"""The one decision: a checked call's path, its kernels, and why."""

import math
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch

from trimul.dispatch.dropout import describe_dropout
from trimul.kernels.backward.configs import BackwardChoice
from trimul.kernels.configs import Kernels
from trimul.kernels.rules.choose import choose_backward, choose_kernels
from trimul.problem.sizes import Problem, Variant
from trimul.problem.weights import Mask, Weights
from trimul.runtime.compat import constant_when_traced, is_transformed
from trimul.runtime.support import Support, find_support

PLAIN_PYTORCH = "plain PyTorch"
TRANSFORMED = "the kernels cannot serve torch.func or forward-mode differentiation"


class Decision(NamedTuple):
    """What the plans follow, and what `explain`, the warning and `trimul run` report."""

    path: str  # in words
    reason: str  # why some forward pass is not on the fastest path
    surprising: bool  # The caller did not ask for that, and is warned.
    problem: Problem
    support: Support
    kernels: Kernels | None = None  # None for plain PyTorch
    gradients: BackwardChoice | None = None  # if the kernels are to give them

    @property
    def summary(self) -> str:
        return f"{self.path}, because {self.reason}" if self.reason else self.path


def decide(x: torch.Tensor, mask: Mask, weights: Weights, variant: Variant, dropout: Mask = None) -> Decision:
    """It depends on the tensors' signatures, the machine and TRIMUL_KERNELS, and changes nothing."""
    obstacle = dropout_obstacle(dropout) or memory_obstacle((dropout,))
    if dropout is not None and not obstacle:
        variant = variant._replace(dropout=describe_dropout(dropout, x))
    decision = decide_forward(x, mask, weights, variant)
    if decision.kernels and obstacle:
        return Decision(PLAIN_PYTORCH, obstacle, True, decision.problem, decision.support)
    if decision.kernels and wants_gradients((x, *weights)):
        return with_backward(decision, of_x=x.requires_grad)
    return decision


def decide_forward(x: torch.Tensor, mask: Mask, weights: Weights, variant: Variant) -> Decision:
    problem = describe_problem(x, weights, variant)
    support = allowed_support(x.device)
    empty = not problem.batch * problem.n
    obstacle = (
        formula_obstacle(x, mask, weights, variant)
        or ("x is empty" if empty else "")
        or (support.reason if support.family == "pytorch" else "")
        or memory_obstacle((x, mask, *weights))
    )
    if obstacle:
        return Decision(PLAIN_PYTORCH, obstacle, not empty, problem, support)
    problem, kernels = choose_kernels(problem, support)
    reason = kernels.project.fallback or kernels.finish.fallback
    asked = variant.ieee and not support.reason
    return Decision(
        describe_path(kernels, support), reason, bool(reason) and not asked, problem, support, kernels
    )


def with_backward(decision: Decision, of_x: bool) -> Decision:
    return decision._replace(gradients=choose_backward(decision.problem, decision.support, of_x))


def describe_path(kernels: Kernels, support: Support) -> str:
    if support.family == "interpreter":
        return "Triton's interpreter"
    if kernels.project.fallback:
        return "its portable kernels"
    return "its Hopper kernels with a portable finish" if kernels.finish.fallback else "its Hopper kernels"


def traced_obstacle(x: torch.Tensor, mask: Mask, weights: Weights, variant: Variant, dropout: Mask) -> str:
    """The part of the decision that a tracer makes: why no custom op can serve a call, if none can.

    An op makes the rest when it runs. The one that saves for a backward pass cannot then take plain PyTorch.
    """
    if obstacle := formula_obstacle(x, mask, weights, variant) or dropout_obstacle(dropout):
        return obstacle
    if not wants_gradients((x, *weights)):
        return ""
    return "x is empty" if x.numel() == 0 else machine_obstacle(x.device)


@constant_when_traced
def machine_obstacle(device: torch.device) -> str:
    support = allowed_support(device)
    return support.reason if support.family == "pytorch" else ""


def describe_problem(x: torch.Tensor, weights: Weights, variant: Variant) -> Problem:
    biased = any(getattr(weights, field) is not None for field in Weights._field_defaults)
    *batch, _, n, dim = x.shape
    return Problem(math.prod(batch), n, dim, weights.out.shape[1], x.dtype, variant, biased)


def allowed_support(device: torch.device) -> Support:
    """What the device can run, unless TRIMUL_KERNELS asks for less."""
    asked = os.environ.get("TRIMUL_KERNELS", "")
    if asked not in ("", "portable", "pytorch"):
        raise ValueError(f"TRIMUL_KERNELS is {asked!r}; expected 'portable', 'pytorch' or nothing")
    if asked == "pytorch":
        return Support("pytorch", "TRIMUL_KERNELS is pytorch")
    support = find_support(device)
    if asked and support.family == "hopper":
        return replace(support, family="portable", reason="TRIMUL_KERNELS is portable")
    return support


def formula_obstacle(x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant) -> str:
    """Why a call needs plain PyTorch on any machine, if it does. A tracer can follow this."""
    if variant.gate_last and x.dtype == torch.float64:
        return "x is float64, and the kernels compute in float32"
    if is_transformed((x, mask, *weights)):
        return TRANSFORMED
    if not wants_gradients((x, mask, *weights)):
        return ""
    if not variant.gate_last:
        return "custom_kernel was asked for gradients; without them, use torch.no_grad()"
    if wants_gradients((mask,)):
        return "the mask needs a gradient"
    return ""


def dropout_obstacle(dropout: Mask) -> str:
    """As `formula_obstacle`."""
    if dropout is not None and is_transformed((dropout,)):
        return TRANSFORMED
    return "the dropout mask needs a gradient" if wants_gradients((dropout,)) else ""


def memory_obstacle(tensors: Iterable[torch.Tensor | None]) -> str:
    kinds = [type(tensor).__name__ for tensor in tensors if tensor is not None and is_virtual(tensor)]
    return f"a {kinds[0]} among the arguments does not hold its values in plain memory" if kinds else ""


def is_virtual(tensor: torch.Tensor) -> bool:
    """Whether its values are other than those at its address, as for a wrapper or a lazy negation."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or tensor.is_neg():
        return True
    try:
        return tensor.numel() > 0 and not tensor.untyped_storage().data_ptr()  # freed, or standing for zeros
    except RuntimeError:  # It has no storage.
        return True


def wants_gradients(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Inference mode records none even if they are switched on. torch.compile cannot ask about it."""
    wanted = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    return wanted and (torch.compiler.is_dynamo_compiling() or not torch.is_inference_mode_enabled())
