"""From a choice of backward kernels to their launches."""

from functools import partial
from typing import Any

import torch

from trimul.backward import Backward, Buffer, Slot, Wanted, count_slots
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
        self.result_slope, self.slots = count_slots(problem)
        self.planes = problem.product  # the layout of a slot
        stride, channel_stride, _ = self.planes.strides
        self.work: dict[str, Any] = {
            "stride": stride,
            "slot_stride": self.planes.elements,
            "channel_stride": channel_stride,
            "HIDDEN": problem.hidden,
        }
        self.tables = lay_out_tables(problem, Buffer.TABLES)
        self.starts = field_starts(problem.dim, problem.hidden)
        self.positions = problem.tiles * TILE
        self.gradients = Pointer(Buffer.GRADIENTS, 0, gradient_dtype(weights))
        self.partials = 0  # the most that any step so far needs

    def parameter(self, field: str) -> Pointer:
        return Pointer(Buffer.PARAMETERS, 0, self.choice.dtype).plus(self.starts[field])

    def slot(self, index: int) -> Pointer:
        return Pointer(Buffer.WORK, 0, self.choice.dtype).plus(index * self.planes.elements)

    def launch(
        self, kernel: Any, programs: int, tiles: GateTiles | NormTiles, *pointers: Pointer, **constants: Any
    ) -> Launch:
        constants |= {"n": self.problem.n, "positions": self.positions, "POSITIONS": tiles.positions}
        options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
        if isinstance(tiles, NormTiles) and tiles.registers:
            options["maxnreg"] = tiles.registers
        return Launch(kernel, programs, pointers, {"PRECISION": self.choice.precision, **constants}, options)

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
        tiles = self.choice.renormalise_product if second else self.choice.renormalise
        target = self.slot(Slot.PRODUCT) if second else Pointer(Buffer.NORMED)
        return self.norm_launch(renormalise_kernel, tiles, second, target, eps=self.problem.variant.eps)

    def norm_backward(self, second: bool) -> list[Launch]:
        dim, hidden, wanted = self.problem.dim, self.problem.hidden, self.wanted
        if second:
            group, tiles, outputs = "out_norm", self.choice.out_norm, dim
            layer = self.parameter("out"), self.slot(self.result_slope)
            out = self.slot(Slot.PRODUCT) if wanted.before_product else NOTHING
        else:
            group, tiles, outputs = "norm", self.choice.norm, 4 * hidden + dim
            layer = self.parameter("left_gate"), self.slot(Slot.LOGIT_SLOPES)
            out = Pointer(Buffer.X_SLOPE) if wanted.x else NOTHING
        partials = Pointer(Buffer.PARTIALS) if wanted.any_of(group) else NOTHING
        launch = self.norm_launch(
            norm_backward_kernel,
            tiles,
            second,
            *layer,
            out,
            partials,
            OUTPUTS=outputs,
            DEPTH=tiles.depth,
            **self.work,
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
            kernel,
            splits * chunks,
            tiles,
            *(Pointer(Buffer.NORMED), *map(self.parameter, layer), self.tables.mask, *pointers),
            splits=splits,
            steps=loop_count(ceil_div(runs, splits)),
            **self.work,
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
            regate_kernel, self.choice.regate, layer, 2 * self.problem.hidden, self.slot(Slot.LEFT)
        )

    def gate_backward(self, result: bool) -> list[Launch]:
        dim, hidden = self.problem.dim, self.problem.hidden
        if result:
            group, tiles, name, outputs, inputs = "result", self.choice.result, "out", dim, hidden
            upstream, slopes = Pointer(Buffer.UPSTREAM), (Slot.RESULT_LOGIT_SLOPE, self.result_slope)
        else:
            group, tiles, name, outputs, inputs = "operands", self.choice.operands, "left", 2 * hidden, dim
            upstream, slopes = self.slot(Slot.LEFT_SLOPE), (Slot.LOGIT_SLOPES, Slot.LEFT_SLOPE)
        layer = (f"{name}_gate", f"{name}_gate_bias", name, f"{name}_bias")
        offsets = [self.starts[field] - self.starts[GROUPS[group][0]] for field in layer]
        partials = [Pointer(Buffer.PARTIALS, 0, torch.float32).plus(offset) for offset in offsets]
        wanted = self.wanted.fields.intersection(GROUPS[group])
        biases = {field for field in wanted if field.endswith("bias")}
        launch = self.gate_launch(
            *(gate_backward_kernel, tiles, layer, outputs),
            *(self.slot(Slot.PRODUCT), upstream, *map(self.slot, slopes)),
            *(partials if wanted else [NOTHING] * 4),
            VALUE_INPUTS=inputs,
            VALUE_SPAN=span(inputs),
            RESULT=result,
            WEIGHTS=wanted != biases,
            BIASES=bool(biases),
        )
        return [launch, *self.add_up(group, launch.constants["splits"])]

    def contract(self, left: tuple[int, bool], right: tuple[int, bool], out: int) -> Pass:
        """Of slots, each with whether the sum runs down it."""
        left_stack, right_stack, out_stack = (
            Stack(self.planes, slot * self.planes.elements, down)
            for slot, down in (left, right, (out, False))
        )
        problem = self.problem
        products = Products(
            left_stack, right_stack, out_stack, problem.hidden, problem.batch, *[problem.n] * 3
        )
        ours = plan_contract(products, self.choice.dtype, self.choice.contract, self.choice.precision)
        contract = plan_cublas(products, ours) if self.choice.cublas else ours
        return lambda *buffers: contract(*[buffers[Buffer.WORK]] * 3)

    def clear_spare_rows(self) -> list[Pass]:
        """Some of the contractions sum over them."""
        n, (shape, strides) = self.problem.n, self.planes
        spare = (Slot.RIGHT + 1, shape[0] - n, *shape[1:]), (self.planes.elements, *strides), n * strides[0]
        return [lambda *buffers: buffers[Buffer.WORK].as_strided(*spare).zero_()] if n % 8 else []

    def contractions(self) -> tuple[Pass, Pass]:
        """Left's slope, and then right's."""
        if self.problem.variant.incoming:  # z = left' right
            return (
                self.contract((Slot.RIGHT, False), (Slot.PRODUCT, False), Slot.LEFT_SLOPE),
                self.contract((Slot.LEFT, False), (Slot.PRODUCT, True), Slot.RIGHT),
            )
        return (  # z = left right'
            self.contract((Slot.PRODUCT, False), (Slot.RIGHT, True), Slot.LEFT_SLOPE),
            self.contract((Slot.PRODUCT, True), (Slot.LEFT, True), Slot.RIGHT),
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
        Buffer.NORMED: (planner.positions * problem.dim, choice.dtype),
        Buffer.WORK: (planner.slots * planner.planes.elements, choice.dtype),
        Buffer.MOMENTS: (4 * planner.positions, torch.float32),
        Buffer.PARTIALS: (max(planner.partials, 1), torch.float32),
        Buffer.GRADIENTS: (size, gradient_dtype(weights)),
    }
    new = {buffer: allocator(count, dtype, device) for buffer, (count, dtype) in contents.items()}
    if not all(map(wanted.any_of, GROUPS)):  # No step would fill all of it.
        new[Buffer.GRADIENTS] = partial(torch.zeros, size, dtype=gradient_dtype(weights), device=device)
    return Backward(wanted, new, plan_join(problem, weights, size), steps, last_steps)
