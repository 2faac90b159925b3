"""The ordinary schedule: all of x at once."""

from dataclasses import replace

import torch

from trimul.forward.passes import Block, Schedule, pass_buffers, pass_inputs, passes, result_buffer
from trimul.kernels.configs import Kernels
from trimul.problem.gemm import operand_in, product_gemm
from trimul.problem.sizes import Problem
from trimul.runtime.launch import FastStart, LaunchList, Names, Sizes


def whole_schedule(problem: Problem) -> Schedule:
    left, right = operand_in("planes", problem), operand_in("planes", problem, problem.padded_hidden)
    return Schedule(problem, [Block({"planes": problem}, product_gemm(problem, left, right))])


def plan_whole(
    problem: Problem, kernels: Kernels, x: torch.Tensor, strides: Sizes, saved: Names = ()
) -> LaunchList:
    """Called with `pass_inputs`. It returns the result, and then the `saved` buffers."""
    # A small buffer of their own would move from call to call, and new addresses need new descriptors.
    problem = replace(problem, tables_apart=bool(saved))
    steps = passes(whole_schedule(problem), kernels, strides)
    buffers = pass_buffers(problem) | result_buffer(problem, x)
    # A fast start gives every input to pack, which takes no dropout mask. The projection must follow at once,
    # and write only the planes.
    slow = problem.variant.dropout or problem.stores_normed or problem.late_norm
    fast_start = None if slow else FastStart(tables=problem.tables_tensor, planes="planes")
    outputs = problem.variant.target, *saved
    return LaunchList(steps, pass_inputs(problem), buffers, outputs, x.device, fast_start)
