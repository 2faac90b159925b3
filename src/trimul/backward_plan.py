"""From a choice of backward kernels to their launches."""

from functools import partial
from typing import Any

import torch

from trimul.backward import Backward, Buffer, Wanted, slots_of
from trimul.backward_tiles import BackwardChoice, GateTiles, NormTiles
from trimul.forward import Pass
from trimul.kernels.backward.gate import gate_backward_kernel, regate_kernel
from trimul.kernels.backward.norm import norm_backward_kernel, renormalise_kernel
from trimul.kernels.backward.parameters import JOIN_RUN, add_up_kernel, join_kernel
from trimul.kernels.contract import Products, Stack, loop_count, plan_contract, plan_cublas
from trimul.kernels.pack import point_at_weights
from trimul.launch import Launch, Pointer
from trimul.parameters import GROUPS, ORDER, field_starts, gradient_dtype
from trimul.problem import TILE, Problem, Weights, ceil_div, power_of_two
from trimul.shortcuts import allocator
from trimul.support import Support
from trimul.tables import lay_out_tables

NOTHING = Pointer(Buffer.NONE)


def span(width: int) -> int:
    return max(power_of_two(width), 16)  # the least that a product takes


class Planner:
    """Every launch is called with all the tensors, in the order of `Buffer`."""

    def __init__(
        self, problem: Problem, choice: BackwardChoice, support: Support, weights: Weights, wanted: Wanted
    ) -> None:
        self.problem, self.choice, self.support, self.wanted = problem, choice, support, wanted
        self.slots = slots_of(problem)
        self.normed, self.work = problem.lay_out(problem.dim), problem.lay_out(self.slots.end)
        self.tables = lay_out_tables(problem, Buffer.TABLES)
        self.starts = field_starts(problem.dim, problem.hidden)
        self.positions = problem.tiles * TILE
        self.gradients = Pointer(Buffer.GRADIENTS, 0, gradient_dtype(weights))
        self.partials = 0  # the most that any step so far needs

    def parameter(self, field: str) -> Pointer:
        return Pointer(Buffer.PARAMETERS, 0, self.choice.dtype).plus(self.starts[field])

    def slot(self, channel: int) -> Pointer:
        return Pointer(Buffer.WORK, 0, self.choice.dtype).plus(channel * self.work.strides[1])

    def launch(
        self, kernel: Any, programs: int, tiles: GateTiles | NormTiles, *pointers: Pointer, **constants: Any
    ) -> Launch:
        common = {"n": self.problem.n, "positions": self.positions, "POSITIONS": tiles.positions}
        common |= {"stride": self.work.strides[0], "channel_stride": self.work.strides[1]}
        options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
        return Launch(
            kernel, programs, pointers, {**common, "PRECISION": self.choice.precision, **constants}, options
        )

    def norm_launch(
        self, kernel: Any, tiles: NormTiles, second: bool, *pointers: Pointer, **constants: Any
    ) -> Launch:
        if second:
            source = Pointer(Buffer.PRODUCT), self.tables.product_affine, self.tables.mask_unit
        else:
            source = Pointer(Buffer.X), NOTHING, NOTHING
        moments = Pointer(Buffer.MOMENTS, 0, torch.float32).plus(2 * self.positions * second)
        width = self.problem.hidden if second else self.problem.dim
        return self.launch(
            *(kernel, ceil_div(self.positions, tiles.positions), tiles),
            *(*source, self.parameter("out_norm_weight" if second else "norm_weight"), moments, *pointers),
            source_stride=self.problem.product.strides[0],
            source_channel_stride=self.problem.product.strides[1],
            PRODUCT=second,
            WIDTH=width,
            SPAN=span(width),
            **constants,
        )

    def renormalise(self, second: bool) -> Launch:
        if second:
            tiles, target, layout = self.choice.renormalise_product, self.slot(self.slots.product), self.work
        else:
            tiles, target, layout = self.choice.renormalise, Pointer(Buffer.NORMED), self.normed
        strides = {"stride": layout.strides[0], "channel_stride": layout.strides[1]}
        return self.norm_launch(
            renormalise_kernel, tiles, second, target, eps=self.problem.variant.eps, **strides
        )

    def norm_backward(self, second: bool) -> list[Launch]:
        dim, hidden, wanted = self.problem.dim, self.problem.hidden, self.wanted
        if second:
            group, tiles, outputs = "out_norm", self.choice.out_norm, dim
            layer = self.parameter("out"), self.slot(self.slots.result_slope)
            out = self.slot(self.slots.product) if wanted.before_product else NOTHING
        else:
            group, tiles, outputs = "norm", self.choice.norm, 4 * hidden + dim
            layer = self.parameter("left_gate"), self.slot(self.slots.logit_slopes)
            out = Pointer(Buffer.X_SLOPE) if wanted.x else NOTHING
        partials = Pointer(Buffer.PARTIALS) if wanted.any_of(group) else NOTHING
        launch = self.norm_launch(
            norm_backward_kernel, tiles, second, *layer, out, partials, OUTPUTS=outputs, DEPTH=tiles.depth
        )
        return [launch, *self.add_up(group, launch.programs)]

    def add_up(self, group: str, shares: int) -> list[Launch]:
        """From the partial sums of a group's gradients, if any of those is wanted."""
        if not self.wanted.any_of(group):
            return []
        following = (*ORDER, "end")[ORDER.index(GROUPS[group][-1]) + 1]
        start = self.starts[GROUPS[group][0]]
        width = self.starts[following] - start
        self.partials = max(self.partials, shares * width)
        rows, columns = (1024, 8) if group.endswith("norm") else (32, 256)  # tall and thin, or short and wide
        counts = {"shares": shares, "steps": loop_count(ceil_div(shares, rows))}
        pointers = Pointer(Buffer.PARTIALS), self.gradients.plus(start)
        constants = {**counts, "WIDTH": width, "ROWS": rows, "COLUMNS": columns}
        return [Launch(add_up_kernel, ceil_div(width, columns), pointers, constants, {"num_warps": 8})]

    def gate_launch(
        self,
        kernel: Any,
        tiles: GateTiles,
        layer: tuple[str, ...],
        outputs: int,
        *pointers: Pointer,
        **constants: Any,
    ) -> Launch:
        chunks, runs = ceil_div(outputs, tiles.channels), self.positions // tiles.positions
        # Each split needs room for a copy of the weights' gradients, so a small problem gets few.
        splits = max(1, min(self.support.processors * tiles.per_processor // chunks, self.positions // 1024))
        return self.launch(
            *(kernel, splits * chunks, tiles),
            *(Pointer(Buffer.NORMED), *map(self.parameter, layer), self.tables.mask, *pointers),
            splits=splits,
            steps=loop_count(ceil_div(runs, splits)),
            normed_stride=self.normed.strides[0],
            normed_channel_stride=self.normed.strides[1],
            DIM=self.problem.dim,
            DIM_SPAN=span(self.problem.dim),
            OUTPUTS=outputs,
            CHANNELS=tiles.channels,
            STAGES=tiles.stages,
            **constants,
        )

    def regate(self) -> Launch:
        layer = ("left_gate", "left_gate_bias", "left", "left_bias")
        return self.gate_launch(
            regate_kernel, self.choice.regate, layer, 2 * self.problem.hidden, self.slot(self.slots.left)
        )

    def gate_backward(self, result: bool) -> list[Launch]:
        dim, hidden, slots = self.problem.dim, self.problem.hidden, self.slots
        if result:
            group, tiles, name, outputs, inputs = "result", self.choice.result, "out", dim, hidden
            upstream, slopes = Pointer(Buffer.UPSTREAM), (slots.result_logit_slope, slots.result_slope)
        else:
            group, tiles, name, outputs, inputs = "operands", self.choice.operands, "left", 2 * hidden, dim
            upstream, slopes = self.slot(slots.left_slope), (slots.logit_slopes, slots.left_slope)
        layer = (f"{name}_gate", f"{name}_gate_bias", name, f"{name}_bias")
        partials = Pointer(Buffer.PARTIALS, 0, torch.float32).plus(-self.starts[GROUPS[group][0]])
        kinds = {field.endswith("bias") for field in GROUPS[group] if field in self.wanted.fields}
        launch = self.gate_launch(
            *(gate_backward_kernel, tiles, layer, outputs),
            *(self.slot(slots.product), upstream, *map(self.slot, slopes)),
            *(partials.plus(self.starts[field]) if kinds else NOTHING for field in layer),
            VALUE_INPUTS=inputs,
            VALUE_SPAN=span(inputs),
            RESULT=result,
            WEIGHTS=False in kinds,
            BIASES=True in kinds,
        )
        return [launch, *self.add_up(group, launch.constants["splits"])]

    def contract(self, left: tuple[int, bool], right: tuple[int, bool], out: int) -> Pass:
        stacks = Stack(self.work, *left), Stack(self.work, *right), Stack(self.work, out)
        products = Products(*stacks, self.problem.hidden, self.problem.batch, *[self.problem.n] * 3)
        ours = plan_contract(products, self.choice.dtype, self.choice.contract, self.choice.precision)
        contract = plan_cublas(products, ours) if self.choice.cublas else ours
        return lambda *buffers: contract(*[buffers[Buffer.WORK]] * 3)

    def clear_spare_rows(self) -> list[Pass]:
        """Some of the contractions sum over them."""
        planes, n = self.work, self.problem.n
        return [lambda *buffers: buffers[Buffer.WORK].as_strided(*planes)[n:].zero_()] if n % 8 else []

    def contractions(self) -> tuple[Pass, Pass]:
        """Left's gradient, and then right's."""
        s = self.slots
        if self.problem.variant.incoming:  # z = left' right
            return (
                self.contract((s.right, False), (s.product, False), s.left_slope),
                self.contract((s.left, False), (s.product, True), s.right),
            )
        return (  # z = left right'
            self.contract((s.product, False), (s.right, True), s.left_slope),
            self.contract((s.product, True), (s.left, True), s.right),
        )


def plan_join(problem: Problem, weights: Weights, size: int) -> Launch:
    """Called with (*weights, parameters)."""
    places = dict(zip(Weights._fields, point_at_weights(weights, swap=False), strict=True))
    pointers = (*(places[field] for field in ORDER), Pointer(len(weights)))
    return Launch(
        join_kernel, ceil_div(size, JOIN_RUN), pointers, {"DIM": problem.dim, "HIDDEN": problem.hidden}, {}
    )


def plan_backward(
    problem: Problem, choice: BackwardChoice, support: Support, weights: Weights, wanted: Wanted
) -> Backward:
    planner = Planner(problem, choice, support, weights, wanted)
    steps: list[Pass] = [planner.renormalise(second=False), planner.renormalise(second=True)]
    steps += planner.gate_backward(result=True)
    if wanted.before_product or wanted.any_of("out_norm"):
        steps += planner.norm_backward(second=True)
    if wanted.before_product:
        steps += [planner.regate(), *planner.clear_spare_rows(), *planner.contractions()]
        steps += planner.gate_backward(result=False)
    last_steps = planner.norm_backward(second=False) if wanted.x or wanted.any_of("norm") else []

    size, device = planner.starts["end"], weights.out.device
    contents = {
        Buffer.PARAMETERS: (size, choice.dtype),
        Buffer.NORMED: (planner.normed.elements, choice.dtype),
        Buffer.WORK: (planner.work.elements, choice.dtype),
        Buffer.MOMENTS: (4 * planner.positions, torch.float32),
        Buffer.PARTIALS: (max(planner.partials, 1), torch.float32),
        Buffer.GRADIENTS: (size, gradient_dtype(weights)),
    }
    new = {buffer: allocator(count, dtype, device) for buffer, (count, dtype) in contents.items()}
    if not all(map(wanted.any_of, GROUPS)):  # No step would fill all of it.
        new[Buffer.GRADIENTS] = partial(torch.zeros, size, dtype=gradient_dtype(weights), device=device)
    return Backward(wanted, new, plan_join(problem, weights, size), steps, last_steps)
