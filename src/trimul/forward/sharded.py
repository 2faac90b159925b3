"""The schedule for an x that is sharded by rows.

Each rank projects its rows, one operand at a time. An all-to-all for each gives it every row of some
channels, which it contracts. A third brings back every channel of its rows, which it finishes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from trimul.forward.passes import Block, Schedule, pass_buffers, pass_inputs, passes, result_buffer
from trimul.kernels.configs import Kernels
from trimul.problem.gemm import Gemm, Operand
from trimul.problem.sizes import Planes, Problem, ceil_div, round_up
from trimul.problem.tables import lay_out_tables, mask_splits
from trimul.runtime.launch import Buffer, HostStep, LaunchList, Pointer


def shares(total: int, ranks: int) -> list[int]:
    """As DTensor shares things out: the last ranks get fewer, or none."""
    step = ceil_div(total, ranks)
    return [max(0, min(step, total - rank * step)) for rank in range(ranks)]


@dataclass(frozen=True)
class Exchange:
    """Between [this rank's rows, channel, width] and [row, this rank's channels, width].

    Packing is a step of its own, so that what was packed can be freed before more is allocated.
    """

    group: Callable[[], Any]  # a weak reference to the process group
    rank: int
    rows: Sequence[int]
    channels: Sequence[int]
    width: int

    @property
    def by_channels(self) -> list[int]:
        """The elements of this rank's rows in each rank's channels."""
        return [self.rows[self.rank] * count * self.width for count in self.channels]

    @property
    def by_rows(self) -> list[int]:
        """The elements of this rank's channels in each rank's rows."""
        return [count * self.channels[self.rank] * self.width for count in self.rows]

    @property
    def every_row(self) -> Planes:
        """This rank's channels, with the planes' spare rows."""
        channels = self.channels[self.rank]
        shape = round_up(sum(self.rows), 8), channels, self.width
        return Planes(shape, (channels * self.width, self.width, 1))

    def parts(self, parcels: torch.Tensor, planes: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each rank's parcel, and its place in planes that may have more rows and channels."""
        places = planes[: self.rows[self.rank], : sum(self.channels)].split(list(self.channels), 1)
        pairs = zip(parcels.split(self.by_channels), places, strict=True)
        return [(parcel.view(place.shape), place) for parcel, place in pairs]

    def pack(self, planes: torch.Tensor, parcels: torch.Tensor) -> None:
        for parcel, place in self.parts(parcels, planes):
            parcel.copy_(place)

    def unpack(self, parcels: torch.Tensor, planes: torch.Tensor) -> None:
        for parcel, place in self.parts(parcels, planes):
            place.copy_(parcel)

    def to_channels(self, parcels: torch.Tensor, mine: torch.Tensor) -> None:
        """From parcels to `every_row`."""
        sizes = self.by_rows
        dist.all_to_all_single(mine.view(-1)[: sum(sizes)], parcels, sizes, self.by_channels, self.group())

    def to_rows(self, mine: torch.Tensor, parcels: torch.Tensor) -> None:
        """From `every_row`, with or without the spare rows, to parcels."""
        sizes = self.by_rows
        dist.all_to_all_single(parcels, mine.view(-1)[: sum(sizes)], self.by_channels, sizes, self.group())


def agree_on_mask(problem: Problem, exchange: Exchange) -> HostStep:
    """Every rank must scale a batch element's mask alike, and does so by the largest magnitude on any."""
    table, count = lay_out_tables(problem).mask_amax, mask_splits(problem)

    def agree(mask: torch.Tensor | None, tables: torch.Tensor) -> None:
        if mask is not None:
            found = table.view(tables)[: problem.batch * count].view(problem.batch, count)
            amax = found.amax(1, keepdim=True) if count else found.new_zeros(problem.batch, 1)
            dist.all_reduce(amax, dist.ReduceOp.MAX, exchange.group())
            found[:] = amax

    return HostStep(agree, ("mask", "tables"))


def plan_sharded(
    whole: Problem,
    kernels: Kernels,
    exchange: Exchange,
    x: torch.Tensor,
    strides: Sequence[int],
) -> LaunchList:
    """Called with this rank's `pass_inputs`.

    At most three buffers are alive at once, or five's worth if the finish needs a stored gate or is tiled.
    """
    problem, dtype = replace(whole, shard_rows=exchange.rows[exchange.rank]), whole.plane_dtype
    sides = {"left_rows": replace(problem, sides=range(1)), "right_rows": replace(problem, sides=range(1, 2))}
    buffers = pass_buffers(problem) | result_buffer(problem, x)
    del buffers["planes"]
    for name in ("left", "right", "product"):
        buffers[f"{name}_parcels"] = Buffer((sum(exchange.by_channels),), dtype)
        buffers[f"{name}_channels"] = Buffer((exchange.every_row.elements,), dtype)
    buffers |= {name: pass_buffers(side)["planes"] for name, side in sides.items()}

    def send(name: str) -> list[HostStep]:
        planes, parcels = sides[f"{name}_rows"].planes, f"{name}_parcels"
        return [
            HostStep(
                lambda rows, out: exchange.pack(rows.as_strided(*planes), out), (f"{name}_rows", parcels)
            ),
            HostStep(exchange.to_channels, (parcels, f"{name}_channels")),
        ]

    def unpack(parcels: torch.Tensor, product: torch.Tensor) -> None:
        exchange.unpack(parcels, product.as_strided(*problem.product))

    def channels(name: str, transposed: bool = problem.variant.incoming) -> Operand:
        return Operand(Pointer(f"{name}_channels", 0, dtype), exchange.every_row, transposed)

    after = {
        "tables": [agree_on_mask(problem, exchange)],
        "left_rows": send("left"),
        "right_rows": send("right"),
        "product_channels": [
            HostStep(exchange.to_rows, ("product_channels", "product_parcels")),
            HostStep(unpack, ("product_parcels", "product")),
        ],
    }
    n, count = problem.n, exchange.channels[exchange.rank]
    gemm = Gemm(
        channels("left"), channels("right"), channels("product", False), count, problem.batch, n, n, n
    )
    steps = passes(Schedule(problem, [Block(sides, gemm)], after=after), kernels, strides)
    return LaunchList(steps, pass_inputs(problem), buffers, (problem.variant.target,), x.device)
