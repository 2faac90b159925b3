"""From a device's family to its rules."""

from trimul.kernels.backward.configs import BackwardChoice
from trimul.kernels.configs import Kernels
from trimul.kernels.rules.hopper import hopper_backward, hopper_forward
from trimul.kernels.rules.interpreter import interpreter_backward, interpreter_forward
from trimul.kernels.rules.portable import portable_backward, portable_forward
from trimul.problem.sizes import Problem
from trimul.runtime.support import Support

FORWARD_RULES = {"hopper": hopper_forward, "portable": portable_forward, "interpreter": interpreter_forward}
BACKWARD_RULES = {
    "hopper": hopper_backward,
    "portable": portable_backward,
    "interpreter": interpreter_backward,
}


def choose_kernels(problem: Problem, support: Support) -> tuple[Problem, Kernels]:
    """The kernels, and the problem with `recompute_gate` and `stores_normed` decided."""
    return FORWARD_RULES[support.family](problem, support)


def choose_backward(problem: Problem, support: Support, of_x: bool) -> BackwardChoice:
    """`of_x` says whether x's gradient is wanted."""
    return BACKWARD_RULES[support.family](problem, support, of_x)
