"""What the steps of one backward pass share: its buffers, its two norms and its three gated layers."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from trimul.kernels.backward.configs import BackwardChoice, Fused, GemmTiles, HopperWide, operands_problem
from trimul.kernels.configs import NormTiles, Project
from trimul.problem.constants import TILE
from trimul.problem.gemm import Operand
from trimul.problem.parameters import GROUPS
from trimul.problem.sizes import Planes, Problem
from trimul.problem.tables import lay_out_tables
from trimul.runtime.launch import NOTHING, Buffer, HostStep, Launch, Pointer


class Norm(NamedTuple):
    product: bool  # Its source is the product, and not x.
    width: int
    source: Pointer
    shift: Pointer
    normed: Pointer
    rstd: Pointer
    dnormed: Pointer  # unused if one kernel takes it on through the norm
    dsource: Pointer
    dresidual: Pointer  # what its source's gradient gets besides
    wanted: bool  # the gradient of its source


class Layer(NamedTuple):
    """A gated layer. Its logit comes from the first norm."""

    name: str
    row: int  # its first among the folded rows
    outputs: int
    value_norm: Norm
    grads: Pointer  # of its outputs
    planes: Planes  # the layout of those, or for the result that of the product's gradient
    scales: Pointer  # that an operand's gradient is in
    weights: bool  # as in Needs
    biases: bool
    last: bool = False  # It completes the gradient of the first norm's output.

    @property
    def result(self) -> bool:
        return self.value_norm.product


class Needs(NamedTuple):
    """Which of the folded layers' gradients some parameters' gradients take."""

    weights: bool
    biases: bool  # Any parameter's does.


class Context:
    """`wanted` names the gradients that are asked for: "x", and fields of `Weights`."""

    def __init__(
        self, problem: Problem, choice: BackwardChoice, num_sms: int, wanted: Collection[str]
    ) -> None:
        self.problem = problem
        self.choice = choice
        self.num_sms = num_sms
        self.wanted = wanted
        self.tables = lay_out_tables(problem)
        self.positions = problem.tiles * TILE
        self.buffers: dict[str, Buffer] = {}
        dim, hidden = problem.dim, problem.hidden
        # Each gated layer's first folded row. It has rows for its logit, and as many for its value.
        self.first_rows = {"left": 0, "right": 2 * hidden, "result": 4 * hidden}
        rows = self.first_rows["result"] + 2 * dim
        entries = dim * (5 * hidden + dim)
        self.weights = self.buffer("folded", entries)
        self.bias = self.floats("folded bias", rows)
        self.dweights = self.floats("dfolded", entries)
        self.dbias = self.floats("dfolded bias", rows)
        self.scaled_mask = self.floats("scaled mask", self.positions)
        self.shifts = self.floats("shifts", dim + hidden)
        self.left, self.right = self.describe_operands()
        self.norm = self.describe_norm(product=False, wanted="x" in wanted)
        self.out_norm = self.describe_norm(
            product=True, wanted="x" in wanted or self.needs("operands", "norm").biases
        )

    def buffer(self, name: str, count: int, dtype: torch.dtype | None = None) -> Pointer:
        """It takes memory only from the first step that names it to the last."""
        self.buffers[name] = Buffer((count,), dtype or self.choice.dtype)
        return Pointer(name, 0, dtype or self.choice.dtype)

    def floats(self, name: str, count: int) -> Pointer:
        return self.buffer(name, count, torch.float32)

    def zero(self, start: Pointer, count: int) -> HostStep:
        return HostStep(lambda whole: whole[start.element :][:count].zero_(), [start.tensor])

    def describe_operands(self) -> tuple[Operand, Operand]:
        """Left and right. Right's gradient takes right's place, so apart from it left is freed sooner.

        Hopper's projection writes both to one buffer. For wide layers that holds more: see `wide.dlinear_at`.
        """
        problem = operands_problem(self.problem)
        if isinstance(self.choice.project, Project):
            planes = problem.lay_out(problem.padded_hidden)
            left = self.buffer("planes", planes.elements, problem.plane_dtype)
            right = self.buffer("right planes", planes.elements, problem.plane_dtype)
            return Operand(left, planes), Operand(right, planes)
        count = problem.planes.elements
        if isinstance(self.choice.layers, HopperWide):
            beyond = (2 * problem.hidden + problem.dim) * self.positions
            count = max(count + beyond, (2 * problem.dim + problem.hidden) * self.positions)
        left = self.buffer("planes", count, problem.plane_dtype)
        right = left.plus(problem.padded_hidden * problem.planes.strides[1])
        return Operand(left, problem.planes), Operand(right, problem.planes)

    def needs(self, *groups: str) -> Needs:
        fields = [field for group in groups for field in GROUPS[group] if field in self.wanted]
        return Needs(weights=any(not field.endswith("bias") for field in fields), biases=bool(fields))

    def describe_norm(self, product: bool, wanted: bool) -> Norm:
        name, width = ("product", self.problem.hidden) if product else ("x", self.problem.dim)
        if product and isinstance(self.choice.layers, HopperWide):  # There is room after the result's values.
            dnormed = self.left.start.plus(self.problem.dim * self.positions)
        else:
            dnormed = self.buffer(f"dnormed {name}", self.positions * width)
        return Norm(
            product,
            width,
            source=Pointer(name),
            shift=self.shifts.plus(self.problem.dim if product else 0),
            normed=self.buffer(f"normed {name}", self.positions * width),
            rstd=self.floats(f"rstd of {name}", self.positions),
            dnormed=dnormed,
            dsource=self.buffer("dproduct", self.problem.product.elements) if product else Pointer("dx"),
            dresidual=Pointer("dy") if self.problem.variant.residual and not product else NOTHING,
            wanted=wanted,
        )

    def layout(self, planes: Planes) -> dict[str, int]:
        """How a kernel finds a position, in x and in these planes."""
        row_stride, channel_stride, _ = planes.strides
        return dict(
            n=self.problem.n, positions=self.positions, row_stride=row_stride, channel_stride=channel_stride
        )

    def launch(
        self, kernel: Any, programs: int, tiles: NormTiles | Fused | GemmTiles, **arguments: Any
    ) -> Launch:
        options = {
            "num_warps": tiles.warps,
            "num_stages": 1 if isinstance(tiles, NormTiles) else tiles.stages,
        }
        if isinstance(tiles, GemmTiles) and tiles.registers:
            options["maxnreg"] = tiles.registers
        return Launch(kernel, programs, {"PRECISION": self.choice.precision, **arguments}, options)
