"""The backward pass as a launch list. All that it needs saved is x, the product and the tables.

No sum uses atomics, so the same input gives the same bits.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from trimul.forward.passes import packed_densely
from trimul.kernels.backward.gate import gate_backward_kernel, recompute_operands_kernel
from trimul.kernels.backward.heuristics import GateTiles, NormTiles, choose_backward
from trimul.kernels.backward.norm import norm_backward_kernel, renormalise_kernel
from trimul.kernels.backward.parameters import JOIN_RUN, add_up_kernel, join_kernel
from trimul.kernels.launches import loop_count, point_at_weights
from trimul.kernels.planner import plan_pass
from trimul.problem.constants import TILE
from trimul.problem.gemm import Gemm, Operand
from trimul.problem.parameters import GROUPS, ORDER, field_starts, gradient_dtype
from trimul.problem.sizes import Problem, ceil_div, power_of_two
from trimul.problem.tables import lay_out_tables
from trimul.problem.weights import Weights
from trimul.runtime.launch import NOTHING, Buffer, HostStep, Launch, LaunchList, Pointer, Step, Tensors
from trimul.runtime.support import Support


class Slot:
    """The work buffer is slots, each with room for the product's planes. A d marks a gradient.

    after       0              1               2       3       4 and on
    renormalise normed product
    result      normed product d result value                  d result logit
    out_norm    d product                                      d result logit
    operands    d product      left                    right   d result logit
    contraction                                d left  d right d result logit
    gates       d left logit   d right logit   d left  d right d result logit

    In the last row, d left and d right are from before the gates, so the slots follow the weights' order.
    """

    PRODUCT = DLOGITS = 0
    LEFT = 1
    DLEFT = 2
    RIGHT = 3
    RESULT_DLOGIT = 4


def span(width: int) -> int:
    return max(power_of_two(width), 16)  # the least that a product takes


class Planner:
    """`wanted` names the gradients that are asked for: "x", and fields of `Weights`."""

    def __init__(self, problem: Problem, support: Support, weights: Weights, wanted: Collection[str]) -> None:
        self.problem, self.support, self.weights, self.wanted = problem, support, weights, wanted
        self.choice = choose_backward(problem, support)
        each = ceil_div(problem.dim, problem.hidden)
        self.slots = Slot.RESULT_DLOGIT + each
        self.result_dvalue = Slot.LEFT  # It is done with before left is made.
        if Slot.LEFT + each > Slot.RESULT_DLOGIT:
            self.result_dvalue, self.slots = self.slots, self.slots + each
        self.planes = problem.product  # the layout of a slot
        stride, channel_stride, _ = self.planes.strides
        self.work: dict[str, Any] = dict(
            stride=stride,
            slot_stride=self.planes.elements,
            channel_stride=channel_stride,
            HIDDEN=problem.hidden,
        )
        self.tables = lay_out_tables(problem)
        self.starts = field_starts(problem.dim, problem.hidden)
        self.positions = problem.tiles * TILE
        self.before_product = "x" in wanted or self.wants("norm") or self.wants("operands")
        self.partials = 1  # the most that any step so far needs

    def wants(self, group: str) -> bool:
        return any(field in self.wanted for field in GROUPS[group])

    def steps(self) -> Iterator[Step]:
        if not all(map(self.wants, GROUPS)):  # No step would fill all of it.
            yield HostStep(torch.Tensor.zero_, ["gradients"])
        yield self.join()
        yield from (self.renormalise(second=False), self.renormalise(second=True))
        yield from self.gate_backward(result=True)
        if self.before_product or self.wants("out_norm"):
            yield from self.norm_backward(second=True)
        if self.before_product:
            yield self.recompute_operands()
            yield from self.contractions()
            yield from self.gate_backward(result=False)
        if "x" in self.wanted or self.wants("norm"):
            yield from self.norm_backward(second=False)

    def buffers(self, x: torch.Tensor) -> dict[str, Buffer]:
        """Once the steps are planned."""
        size, dtype = self.starts["end"], self.choice.dtype
        return {
            "parameters": Buffer((size,), dtype),
            "normed": Buffer((self.positions * self.problem.dim,), dtype),  # x after the first norm
            "work": Buffer((self.slots * self.planes.elements,), dtype),
            "moments": Buffer((4 * self.positions,), torch.float32),  # two for each norm and position
            "partials": Buffer((self.partials,), torch.float32),  # each program's share of some gradients
            "gradients": Buffer((size,), gradient_dtype(self.weights)),  # of the parameters
            "dx": Buffer(tuple(x.shape) if "x" in self.wanted else (0,), x.dtype),
        }

    def parameter(self, field: str) -> Pointer:
        return Pointer("parameters", 0, self.choice.dtype).plus(self.starts[field])

    def slot(self, index: int) -> Pointer:
        return Pointer("work", 0, self.choice.dtype).plus(index * self.planes.elements)

    def join(self) -> Launch:
        arguments = dict(joined=Pointer("parameters"), DIM=self.problem.dim, HIDDEN=self.problem.hidden)
        return Launch(
            join_kernel, ceil_div(self.starts["end"], JOIN_RUN), arguments | point_at_weights(self.weights)
        )

    def launch(self, kernel: Any, programs: int, tiles: GateTiles | NormTiles, **arguments: Any) -> Launch:
        arguments |= dict(n=self.problem.n, positions=self.positions, POSITIONS=tiles.positions)
        options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
        if isinstance(tiles, NormTiles) and tiles.registers:
            options["maxnreg"] = tiles.registers
        return Launch(kernel, programs, {"PRECISION": self.choice.precision, **arguments}, options)

    def norm_launch(self, kernel: Any, tiles: NormTiles, second: bool, **arguments: Any) -> Launch:
        width = self.problem.hidden if second else self.problem.dim
        return self.launch(
            kernel,
            ceil_div(self.positions, tiles.positions),
            tiles,
            values=Pointer("product" if second else "x"),
            scales=self.tables.product_affine if second else NOTHING,
            mask_scale=self.tables.mask_scale if second else NOTHING,
            norm=self.parameter("out_norm_weight" if second else "norm_weight"),
            moments=Pointer("moments", 0, torch.float32).plus(2 * self.positions * second),
            source_stride=self.problem.product.strides[0],
            source_channel_stride=self.problem.product.strides[1],
            PRODUCT=second,
            WIDTH=width,
            SPAN=span(width),
            **arguments,
        )

    def renormalise(self, second: bool) -> Launch:
        tiles = self.choice.renormalise_product if second else self.choice.renormalise
        normed = self.slot(Slot.PRODUCT) if second else Pointer("normed")
        return self.norm_launch(
            renormalise_kernel, tiles, second, normed=normed, eps=self.problem.variant.eps
        )

    def norm_backward(self, second: bool) -> Iterator[Launch]:
        dim, hidden = self.problem.dim, self.problem.hidden
        group, tiles = ("out_norm", self.choice.out_norm) if second else ("norm", self.choice.norm)
        if second:
            out = self.slot(Slot.PRODUCT) if self.before_product else NOTHING
        else:
            out = Pointer("dx") if "x" in self.wanted else NOTHING
        launch = self.norm_launch(
            norm_backward_kernel,
            tiles,
            second,
            weights=self.parameter("out" if second else "left_gate"),
            grads=self.slot(self.result_dvalue if second else Slot.DLOGITS),
            out=out,
            partials=Pointer("partials") if self.wants(group) else NOTHING,
            OUTPUTS=dim if second else 4 * hidden + dim,
            DEPTH=tiles.depth,
            **self.work,
        )
        yield launch
        yield from self.add_up(group, launch.programs)

    def add_up(self, group: str, shares: int) -> Iterator[Launch]:
        """From the partial sums of a group's gradients, if any of those is wanted."""
        if not self.wants(group):
            return
        following = (*ORDER, "end")[ORDER.index(GROUPS[group][-1]) + 1]
        start = self.starts[GROUPS[group][0]]
        width = self.starts[following] - start
        self.partials = max(self.partials, shares * width)
        rows, columns = (1024, 8) if group.endswith("norm") else (32, 256)  # tall and thin, or short and wide
        arguments = dict(
            partials=Pointer("partials"),
            total=Pointer("gradients", 0, gradient_dtype(self.weights)).plus(start),
            shares=shares,
            steps=loop_count(ceil_div(shares, rows)),
            WIDTH=width,
            ROWS=rows,
            COLUMNS=columns,
        )
        yield Launch(add_up_kernel, ceil_div(width, columns), arguments, {"num_warps": 8})

    def gate_launch(
        self, kernel: Any, tiles: GateTiles, layer: str, outputs: int, **arguments: Any
    ) -> Launch:
        chunks, runs = ceil_div(outputs, tiles.channels), self.positions // tiles.positions
        # Each split needs room for a copy of the weights' gradients, so a small problem gets few.
        splits = max(1, min(self.support.num_sms * tiles.per_sm // chunks, self.positions // 1024))
        return self.launch(
            kernel,
            splits * chunks,
            tiles,
            normed=Pointer("normed"),
            logit_weights=self.parameter(f"{layer}_gate"),
            logit_bias=self.parameter(f"{layer}_gate_bias"),
            value_weights=self.parameter(layer),
            value_bias=self.parameter(f"{layer}_bias"),
            mask=self.tables.mask,
            splits=splits,
            steps=loop_count(ceil_div(runs, splits)),
            DIM=self.problem.dim,
            DIM_SPAN=span(self.problem.dim),
            OUTPUTS=outputs,
            CHANNELS=tiles.channels,
            STAGES=tiles.stages,
            **self.work,
            **arguments,
        )

    def recompute_operands(self) -> Launch:
        tiles, outputs = self.choice.recompute_operands, 2 * self.problem.hidden
        return self.gate_launch(
            recompute_operands_kernel, tiles, "left", outputs, operands=self.slot(Slot.LEFT)
        )

    def gate_backward(self, result: bool) -> Iterator[Launch]:
        dim, hidden = self.problem.dim, self.problem.hidden
        if result:
            group, tiles, layer, outputs, inputs = "result", self.choice.result, "out", dim, hidden
        else:
            group, tiles, layer, outputs, inputs = "operands", self.choice.operands, "left", 2 * hidden, dim
        wanted = set(self.wanted).intersection(GROUPS[group])
        biases = {field for field in wanted if field.endswith("bias")}

        def partials(field: str) -> Pointer:
            offset = self.starts[field] - self.starts[GROUPS[group][0]]
            return Pointer("partials", 0, torch.float32).plus(offset) if wanted else NOTHING

        launch = self.gate_launch(
            gate_backward_kernel,
            tiles,
            layer,
            outputs,
            normed_product=self.slot(Slot.PRODUCT),
            dy=Pointer("dy") if result else self.slot(Slot.DLEFT),
            dlogits=self.slot(Slot.RESULT_DLOGIT if result else Slot.DLOGITS),
            dvalues=self.slot(self.result_dvalue if result else Slot.DLEFT),
            logit_partials=partials(f"{layer}_gate"),
            logit_bias_partials=partials(f"{layer}_gate_bias"),
            value_partials=partials(layer),
            value_bias_partials=partials(f"{layer}_bias"),
            VALUE_INPUTS=inputs,
            VALUE_SPAN=span(inputs),
            RESULT=result,
            WEIGHTS=wanted != biases,
            BIASES=bool(biases),
        )
        yield launch
        yield from self.add_up(group, launch.arguments["splits"])

    def contractions(self) -> Iterator[Step]:
        """The gradient of left, and then of right."""
        problem, n, (shape, strides) = self.problem, self.problem.n, self.planes
        if n % 8:  # Some of these sum over the spare rows.
            spare = (
                (Slot.RIGHT + 1, shape[0] - n, *shape[1:]),
                (self.planes.elements, *strides),
                n * strides[0],
            )
            yield HostStep(lambda work: work.as_strided(*spare).zero_(), ["work"])

        def at(slot: int, transposed: bool = False) -> Operand:
            return Operand(self.slot(slot), self.planes, transposed)

        if problem.variant.incoming:  # z = left' right
            dleft, dright = (at(Slot.RIGHT), at(Slot.PRODUCT)), (at(Slot.LEFT), at(Slot.PRODUCT, True))
        else:  # z = left right'
            dleft, dright = (
                (at(Slot.PRODUCT), at(Slot.RIGHT, True)),
                (at(Slot.PRODUCT, True), at(Slot.LEFT, True)),
            )
        for factors, out in ((dleft, Slot.DLEFT), (dright, Slot.RIGHT)):
            yield plan_pass(
                self.choice.contract, Gemm(*factors, at(out), problem.hidden, problem.batch, n, n, n)
            )


def plan_backward(
    problem: Problem, support: Support, x: torch.Tensor, weights: Weights, wanted: Collection[str]
) -> Callable[..., Sequence[torch.Tensor]]:
    planner = Planner(problem, support, weights, wanted)
    steps, inputs = list(planner.steps()), ("dy", "x", "product", "tables", *Weights._fields)
    launches = LaunchList(steps, inputs, planner.buffers(x), ("dx", "gradients"), x.device)

    def backward(
        dy: torch.Tensor, x: torch.Tensor, product: torch.Tensor, tables: torch.Tensor, weights: Tensors
    ) -> Sequence[torch.Tensor]:
        """No layout is assumed, since a hook on saved tensors may give them back in another."""
        dense = (None if weight is None else weight.contiguous() for weight in weights)
        return launches(*map(packed_densely, (dy, x, product, tables)), *dense)

    return backward
