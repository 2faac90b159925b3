"""The same three passes over DTensors that are sharded by rows.

Each rank projects its rows, one operand at a time. An all-to-all for each gives it every row of some
channels, which it contracts. A third brings back every channel of its rows, which it finishes.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard

from trimul.arguments import WEIGHT_NAMES
from trimul.forward import packed_densely
from trimul.launch import Tensors
from trimul.naive import naive_contract, naive_finish, naive_project, weights_as
from trimul.problem import Planes, Variant, Weights, ceil_div, round_up
from trimul.route import (
    find_kernels,
    find_route,
    is_transformed,
    mask_strides,
    prepared,
    wants_gradients,
    wide_dtype,
    without_autocast,
)
from trimul.support import Support
from trimul.tables import lay_out_tables, mask_shares
from trimul.tiles import Choice, choose
from trimul.workspace import check_options, into_x


def shares(total: int, ranks: int) -> list[int]:
    """As DTensor shares things out: the last ranks get fewer, or none."""
    step = ceil_div(total, ranks)
    return [max(0, min(step, total - rank * step)) for rank in range(ranks)]


@dataclass(frozen=True)
class Exchange:
    """Between [this rank's rows, channel, width] and [row, this rank's channels, width].

    Packing is a step of its own, so that a caller can free what was packed before more is allocated.
    """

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

    def pack(self, planes: torch.Tensor) -> torch.Tensor:
        parcels = planes.new_empty(sum(self.by_channels))
        for parcel, place in self.parts(parcels, planes):
            parcel.copy_(place)
        return parcels

    def unpack(self, parcels: torch.Tensor, planes: torch.Tensor) -> None:
        for parcel, place in self.parts(parcels, planes):
            place.copy_(parcel)

    def to_channels(self, parcels: torch.Tensor, group: Any) -> torch.Tensor:
        """From parcels to `every_row`."""
        mine, sizes = parcels.new_empty(self.every_row.shape), self.by_rows
        dist.all_to_all_single(mine.view(-1)[: sum(sizes)], parcels, sizes, self.by_channels, group)
        return mine

    def to_rows(self, mine: torch.Tensor, group: Any) -> torch.Tensor:
        """From `every_row`, with or without the spare rows, to parcels."""
        parcels, sizes = mine.new_empty(sum(self.by_channels)), self.by_rows
        dist.all_to_all_single(parcels, mine.view(-1)[: sum(sizes)], self.by_channels, sizes, group)
        return parcels


def plan_kernels(
    choice: Choice, support: Support, exchange: Exchange, weights: Weights, strides: Sequence[int]
) -> Callable[..., torch.Tensor]:
    from trimul.kernels.contract import Products, Stack
    from trimul.kernels.pack import plan_pack
    from trimul.plan import contract_pass, finish_pass, project_pass

    rows, channels = exchange.rows[exchange.rank], exchange.channels[exchange.rank]
    problem = replace(choice.problem, shard_rows=rows)
    sides = [choose(replace(problem, sides=range(side, side + 1)), support) for side in (0, 1)]
    pack = plan_pack(problem, weights, strides, choice.pack_rows)
    projections = [(side.problem.planes, project_pass(side, support)) for side in sides]
    operand = Stack(exchange.every_row, 0, problem.variant.incoming)
    sizes = channels, problem.batch, problem.n, problem.n, problem.n
    contract = contract_pass(choice, Products(operand, operand, Stack(exchange.every_row), *sizes))
    finish = finish_pass(sides[1], support)  # A stored output gate lies in the second side's planes.
    layout = lay_out_tables(problem, 0)

    def packed_tables(
        x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors, group: Any
    ) -> torch.Tensor:
        tables = x.new_empty(layout.end.offset, dtype=torch.uint8)
        if rows:
            pack(*weights, mask, tables)
        if mask is not None:  # Every rank must scale it alike, and does so by the largest of its peaks.
            peaks = layout.mask_peaks.view([tables])
            assert peaks is not None
            peak = peaks[: mask_shares(problem)].amax(0, keepdim=True) if rows else peaks.new_zeros(1)
            dist.all_reduce(peak, dist.ReduceOp.MAX, group)
            peaks[:1] = peak
        return tables

    def run(x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors, group: Any) -> torch.Tensor:
        # Each buffer is freed as soon as it can be: with the gate computed from x, at most three are alive.
        gate_source = x = packed_densely(x)
        tables = packed_tables(x, mask, weights, group)
        operands: list[torch.Tensor] = []
        for planes_layout, project in projections:
            planes = x.new_empty(planes_layout.elements, dtype=problem.operand)
            if rows:
                project(x, tables, planes)
            parcels = exchange.pack(planes.as_strided(*planes_layout))
            if operands and not problem.regate:
                gate_source = planes
            del planes
            operands.append(exchange.to_channels(parcels, group))
            del parcels

        mine = torch.empty_like(operands[0])
        if channels:
            contract(operands[0], operands[1], mine)
        del operands
        parcels = exchange.to_rows(mine, group)
        del mine
        product = parcels.new_empty(problem.product.elements)
        exchange.unpack(parcels, product.as_strided(*problem.product))
        del parcels

        y = x if problem.variant.add else torch.empty_like(x, dtype=problem.variant.output)
        if rows:
            finish(product, gate_source, tables, y)
        return y

    return run


def in_pytorch_shards(
    variant: Variant,
    exchange: Exchange,
    x: torch.Tensor,
    mask: torch.Tensor | None,
    weights: Tensors,
    group: Any,
) -> torch.Tensor:
    batch, (rows, n, _), hidden = x.shape[:-3].numel(), x.shape[-3:], sum(exchange.channels)

    def as_planes(pairs: torch.Tensor) -> torch.Tensor:
        return pairs.permute(1, 3, 0, 2).flatten(2)

    def as_pairs(planes: torch.Tensor) -> torch.Tensor:
        return planes.unflatten(2, (batch, n)).permute(2, 0, 3, 1)

    def my_channels(side: torch.Tensor) -> torch.Tensor:
        parcels = exchange.pack(as_planes(side.reshape(batch, rows, n, hidden)))
        return as_pairs(exchange.to_channels(parcels, group)[:n])

    dtype = wide_dtype(x, variant)
    with without_autocast(x):
        w = weights_as(Weights._make(weights), dtype)
        normed, left, right = naive_project(x.to(dtype), mask, w, variant)
        left, right = my_channels(left), my_channels(right)
        mine = as_planes(naive_contract(left, right, variant)).contiguous()
        del left, right
        product = mine.new_empty(rows, hidden, batch * n)
        exchange.unpack(exchange.to_rows(mine, group), product)
        del mine
        update = naive_finish(as_pairs(product).reshape(*x.shape[:-1], hidden), normed, w, variant)
        return (update + x if variant.add else update).to(variant.output).contiguous()


def plan_shards(
    whole: DTensor, x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant
) -> Callable[..., torch.Tensor]:
    mesh, n = whole.device_mesh, whole.shape[-2]
    shared_out = mesh.get_local_rank(), shares(n, mesh.size()), shares(weights.out.shape[1], mesh.size())
    kernels = None if x.dtype == torch.float64 else find_kernels(whole, weights, variant)
    if kernels is None:
        return functools.partial(in_pytorch_shards, variant, Exchange(*shared_out, x.shape[:-3].numel() * n))
    choice, support = kernels
    exchange = Exchange(*shared_out, choice.problem.planes.shape[2])
    return prepared(plan_kernels(choice, support, exchange, weights, mask_strides(x, mask)), x, mask, weights)


def local_part(tensor: DTensor) -> torch.Tensor:
    local: Any = tensor.to_local()
    return local.wait() if hasattr(local, "wait") else local  # It may still be on its way.


def local_rows(name: str, tensor: torch.Tensor, axis: int, x: DTensor) -> torch.Tensor:
    """This rank's rows, where `axis` counts from the end."""
    mesh, n, rows = x.device_mesh, x.shape[-2], Shard(max(tensor.dim() + axis, 0))
    expected = f"expected a DTensor with placements ({rows!r},), its rows, on x's one-dimensional mesh"
    if not isinstance(tensor, DTensor):
        raise TypeError(f"{name} is a plain tensor; {expected}")
    if tensor.device_mesh != mesh or mesh.ndim != 1 or tensor.placements not in ((rows,), (Shard(axis),)):
        raise ValueError(f"{name} has placements {tensor.placements} on {tensor.device_mesh}; {expected}")
    if tensor.dim() < -axis or tensor.shape[axis] != n:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}; expected {n} rows, since those are sharded"
        )
    local, count = local_part(tensor), shares(n, mesh.size())[mesh.get_local_rank()]
    if local.shape[axis] != count:
        raise ValueError(
            f"{name} has {local.shape[axis]} rows on this rank; expected {count}, as torch.chunk gives"
        )
    return local


def local_weight(name: str, weight: torch.Tensor | None) -> torch.Tensor | None:
    if not isinstance(weight, DTensor):
        return weight
    if not all(placement.is_replicate() for placement in weight.placements):
        raise ValueError(
            f"{name} has placements {weight.placements}; expected (Replicate(),) or a plain tensor"
        )
    return local_part(weight)


def local_call(
    whole: Any, mask: torch.Tensor | None, weights: Weights, add: bool, bound: int | None
) -> tuple[torch.Tensor, torch.Tensor | None, Weights]:
    """This rank's x, mask and weights, from a checked call whose x, `whole`, is a DTensor."""
    if bound is not None:
        raise ValueError("max_workspace_bytes is given, and x is a DTensor; expected one or the other")
    if wants_gradients((whole, mask, *weights)) or is_transformed():
        raise ValueError(
            "x is a DTensor, for which there is no backward pass; expected torch.no_grad(), or no tensor "
            "that requires a gradient"
        )
    x = local_rows("x", whole, -3, whole)
    mask = None if mask is None else local_rows("mask", mask, -2, whole)
    weights = Weights._make(map(local_weight, WEIGHT_NAMES, weights))
    check_options(x, mask, weights, add, None)
    return x, mask, weights


@torch.compiler.disable  # The launches cannot be traced, so a compiled caller's graph breaks here.
def sharded_update(
    whole: Any, mask: torch.Tensor | None, weights: Weights, variant: Variant, bound: int | None
) -> torch.Tensor:
    x, mask, weights = local_call(whole, mask, weights, variant.add, bound)
    mesh = whole.device_mesh
    key = ("sharded", variant, mesh.size(), mesh.get_local_rank())
    run = find_route(key, (x, mask, *weights), plan_shards, whole, x, mask, weights, variant)

    def route(x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors) -> torch.Tensor:
        return run(x, mask, weights, mesh.get_group())

    if variant.add:
        into_x(route, x, mask, weights)
        if not whole.is_inference():
            torch.autograd.graph.increment_version(whole)
        return whole
    strides = torch.empty(whole.shape, device="meta").stride()
    return DTensor.from_local(
        route(x, mask, weights), mesh, whole.placements, shape=whole.shape, stride=strides
    )
