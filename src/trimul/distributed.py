"""The same three passes over DTensors that are sharded by rows.

Each rank projects its rows. An all-to-all gives it every row of some channels, which it contracts. A second
brings back every channel of its rows, which it finishes.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard

from trimul.forward import packed_densely
from trimul.launch import Tensors
from trimul.naive import naive_contract, naive_finish, naive_project, weights_as
from trimul.problem import Planes, Variant, Weights, ceil_div, round_up
from trimul.route import (
    find_kernels,
    find_route,
    mask_strides,
    prepared,
    wants_gradients,
    wide_dtype,
    without_autocast,
)
from trimul.support import Support
from trimul.tables import lay_out_tables, mask_shares
from trimul.tiles import Choice
from trimul.workspace import check_options, into_x


def shares(total: int, ranks: int) -> list[int]:
    """As DTensor shares things out: the last ranks get fewer, or none."""
    step = ceil_div(total, ranks)
    return [max(0, min(step, total - rank * step)) for rank in range(ranks)]


@dataclass(frozen=True)
class Exchange:
    """Between [this rank's rows, ..., channel, width] and [row, ..., this rank's channels, width]."""

    rank: int
    rows: Sequence[int]
    channels: Sequence[int]

    def sizes(self, line: int) -> tuple[list[int], list[int]]:
        """Elements for each rank when split by channels, and when by rows, with `line` to a row's channel."""
        rows, channels = self.rows[self.rank], self.channels[self.rank]
        return [rows * count * line for count in self.channels], [
            count * channels * line for count in self.rows
        ]

    def parcel(self, operands: torch.Tensor) -> torch.Tensor:
        """[rows, 2, channel, width], in the order in which it is sent."""
        parcels = operands.new_empty(operands.numel())
        sizes = self.sizes(2 * operands.shape[-1])[0]
        for parcel, part in zip(parcels.split(sizes), operands.split(list(self.channels), 2), strict=True):
            parcel.view(part.shape).copy_(part)
        return parcels

    def to_channels(self, parcels: torch.Tensor, width: int, group: Any) -> torch.Tensor:
        """[row, 2, channels, width], with the planes' spare rows."""
        sent, received = self.sizes(2 * width)
        operands = parcels.new_empty(round_up(sum(self.rows), 8), 2, self.channels[self.rank], width)
        dist.all_to_all_single(operands.view(-1)[: sum(received)], parcels, received, sent, group)
        return operands

    def to_rows(self, mine: torch.Tensor, product: torch.Tensor, group: Any) -> None:
        """From a contiguous [row, channels, width] into [rows, channel, width]."""
        received, sent = self.sizes(mine.shape[-1])
        parcels = mine.new_empty(sum(received))
        dist.all_to_all_single(parcels, mine.view(-1)[: sum(sent)], received, sent, group)
        for parcel, part in zip(parcels.split(received), product.split(list(self.channels), 1), strict=True):
            part.copy_(parcel.view(part.shape))


def plan_kernels(
    choice: Choice, support: Support, exchange: Exchange, weights: Weights, strides: Sequence[int]
) -> Callable[..., torch.Tensor]:
    from trimul.kernels.contract import Products, Stack
    from trimul.kernels.pack import plan_pack
    from trimul.plan import contract_pass, finish_pass, project_pass

    rows, channels = exchange.rows[exchange.rank], exchange.channels[exchange.rank]
    problem = replace(choice.problem, shard_rows=rows)
    choice = replace(choice, problem=problem)
    layout, width, variant = lay_out_tables(problem, 0), problem.planes.shape[2], problem.variant
    pack = plan_pack(problem, weights, strides, choice.pack_rows)
    project, finish = project_pass(choice, support), finish_pass(choice, support)

    def every_row(count: int) -> Planes:
        return Planes((round_up(problem.n, 8), count, width), (count * width, width, 1))

    left, right = (Stack(every_row(2 * channels), first, variant.incoming) for first in (0, channels))
    sizes = channels, problem.batch, problem.n, problem.n, problem.n
    contract = contract_pass(choice, Products(left, right, Stack(every_row(channels)), *sizes))

    def run(x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors, group: Any) -> torch.Tensor:
        x = packed_densely(x)
        tables = x.new_empty(layout.end.offset, dtype=torch.uint8)
        peaks = layout.mask_peaks.view([tables])
        assert peaks is not None
        peaks[:1].zero_()  # for a rank with no rows
        if rows:
            pack(*weights, mask, tables)
        peaks[:1] = peaks[: mask_shares(problem) or 1].amax()
        dist.all_reduce(peaks[:1], dist.ReduceOp.MAX, group)  # Every rank must scale the mask alike.

        planes = x.new_empty(problem.planes.elements, dtype=problem.operand)
        if rows:
            project(x, tables, planes)
        both = planes.as_strided(*problem.planes)[:rows, : problem.operand_channels]
        parcels = exchange.parcel(both.unflatten(1, (2, problem.padded_hidden))[:, :, : problem.hidden])
        gate_source = x if problem.regate else planes
        del planes, both

        operands = exchange.to_channels(parcels, width, group)
        del parcels
        mine = operands.new_empty(every_row(channels).shape)
        if channels:
            contract(operands, operands, mine)
        del operands

        product = mine.new_empty(problem.product.elements)
        exchange.to_rows(mine, product.as_strided(*problem.product)[:rows], group)
        del mine
        y = x if variant.add else torch.empty_like(x, dtype=variant.output)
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
    batch, (rows, n, _) = x.shape[:-3].numel(), x.shape[-3:]
    dtype = wide_dtype(x)
    with without_autocast(x):
        w = weights_as(Weights._make(weights), dtype)
        hidden = w.out.shape[1]
        normed, *sides = naive_project(x.to(dtype), mask, w, variant)
        both = torch.stack(sides).view(2, batch, rows, n, hidden).permute(2, 0, 4, 1, 3).flatten(3)
        operands = exchange.to_channels(exchange.parcel(both), batch * n, group)[:n]
        left, right = operands.unflatten(3, (batch, n)).permute(1, 3, 0, 4, 2)
        mine = naive_contract(left, right, variant).permute(1, 3, 0, 2).flatten(2).contiguous()
        product = mine.new_empty(rows, hidden, batch * n)
        exchange.to_rows(mine, product, group)
        z = product.unflatten(2, (batch, n)).permute(2, 0, 3, 1).reshape(*x.shape[:-1], hidden)
        update = naive_finish(z, normed, w, variant)
        return (update + x if variant.add else update).to(variant.output).contiguous()


def plan_shards(
    whole: DTensor, x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant
) -> Callable[..., torch.Tensor]:
    mesh, n = whole.device_mesh, whole.shape[-2]
    exchange = Exchange(
        mesh.get_local_rank(), shares(n, mesh.size()), shares(weights.out.shape[1], mesh.size())
    )
    kernels = None if x.dtype == torch.float64 else find_kernels(whole, weights, variant)
    if kernels is None:
        return functools.partial(in_pytorch_shards, variant, exchange)
    return prepared(plan_kernels(*kernels, exchange, weights, mask_strides(x, mask)), x, mask, weights)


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


def sharded_update(
    whole: Any,
    mask: torch.Tensor | None,
    weights: Weights,
    names: Sequence[str],
    variant: Variant,
    bound: int | None,
) -> torch.Tensor:
    """For a checked call whose x, `whole`, is a DTensor. `names` are the weights', for errors."""
    if bound is not None:
        raise ValueError("max_workspace_bytes is given, and x is a DTensor; expected one or the other")
    if wants_gradients((whole, mask, *weights)):
        raise ValueError(
            "x is a DTensor, for which there is no backward pass; expected torch.no_grad(), or no tensor "
            "that requires a gradient"
        )
    x = local_rows("x", whole, -3, whole)
    mask = None if mask is None else local_rows("mask", mask, -2, whole)
    weights = Weights._make(map(local_weight, names, weights))
    check_options(x, mask, weights, variant.add, None)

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
