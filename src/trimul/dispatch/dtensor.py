"""Calls on DTensors that are sharded by rows: what they refuse, and their plans."""

import functools
import weakref
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Shard

from trimul.dispatch.arguments import WEIGHT_NAMES, check_options
from trimul.dispatch.cache import Plan, find_plan
from trimul.dispatch.decision import decide, wants_gradients
from trimul.dispatch.notices import announce
from trimul.dispatch.plans import mask_strides, prepared, with_dropout
from trimul.dispatch.pytorch import result_of, wide_dtype, without_autocast
from trimul.dispatch.workspace import apart_from_x, into_x
from trimul.forward.sharded import Exchange, plan_sharded, shares
from trimul.naive import naive_contract, naive_finish, naive_project, weights_as
from trimul.problem.sizes import Variant
from trimul.problem.weights import Mask, Weights
from trimul.runtime.compat import is_transformed
from trimul.runtime.launch import Tensors


def in_pytorch_shards(
    variant: Variant, exchange: Exchange, x: torch.Tensor, mask: Mask, weights: Tensors, dropout: Mask = None
) -> torch.Tensor:
    batch, (rows, n, _), hidden = x.shape[:-3].numel(), x.shape[-3:], sum(exchange.channels)
    dtype = wide_dtype(x, variant)

    def as_planes(pairs: torch.Tensor) -> torch.Tensor:
        return pairs.permute(1, 3, 0, 2).flatten(2)

    def as_pairs(planes: torch.Tensor) -> torch.Tensor:
        return planes.unflatten(2, (batch, n)).permute(2, 0, 3, 1)

    def my_channels(side: torch.Tensor) -> torch.Tensor:
        parcels, mine = side.new_empty(side.numel()), side.new_empty(exchange.every_row.shape)
        exchange.pack(as_planes(side.reshape(batch, rows, n, hidden)), parcels)
        exchange.to_channels(parcels, mine)
        return as_pairs(mine[:n])

    with without_autocast(x):
        w = weights_as(Weights._make(weights), dtype)
        normed, left, right = naive_project(x.to(dtype), mask, w, variant)
        left, right = my_channels(left), my_channels(right)
        mine = as_planes(naive_contract(left, right, variant)).contiguous()
        del left, right
        product, parcels = mine.new_empty(rows, hidden, batch * n), mine.new_empty(sum(exchange.by_channels))
        exchange.to_rows(mine, parcels)
        exchange.unpack(parcels, product)
        del mine, parcels
        update = naive_finish(as_pairs(product).reshape(*x.shape[:-1], hidden), normed, w, variant)
        return result_of(update, x, dropout, variant)


def plan_shards(
    whole: DTensor, x: torch.Tensor, mask: Mask, weights: Weights, variant: Variant, dropout: Mask
) -> Plan:
    decision, mesh = announce(decide(x, mask, weights, variant, dropout)), whole.device_mesh
    problem, group = decision.problem, weakref.ref(mesh.get_group())
    shared_out = mesh.get_local_rank(), shares(problem.n, mesh.size()), shares(problem.hidden, mesh.size())
    if decision.kernels is None:
        exchange = Exchange(group, *shared_out, problem.batch * problem.n)
        return functools.partial(in_pytorch_shards, variant, exchange)
    exchange = Exchange(group, *shared_out, problem.plane_shape[1])
    launches = plan_sharded(problem, decision.kernels, exchange, x, mask_strides(x, mask))
    return with_dropout(prepared(launches.enter, x, mask, weights), decision, x, dropout)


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


def local_dropout(dropout: torch.Tensor, x: DTensor) -> torch.Tensor:
    """It may be sharded as x is. Most have one row for all, so it may also be whole on every rank."""
    if isinstance(dropout, DTensor):
        if not all(placement.is_replicate() for placement in dropout.placements):
            return local_rows("dropout_mask", dropout, -3, x)
        dropout = local_part(dropout)
    if dropout.dim() < 3 or dropout.shape[-3] == 1:
        return dropout
    mesh = x.device_mesh
    return dropout.split(shares(x.shape[-2], mesh.size()), -3)[mesh.get_local_rank()]


def local_call(
    whole: Any, mask: Mask, weights: Weights, dropout: Mask, in_place: bool, bound: int | None
) -> tuple[torch.Tensor, Mask, Weights, Mask]:
    """This rank's x, mask, weights and dropout mask, from a checked call whose x, `whole`, is a DTensor."""
    if bound is not None:
        raise ValueError("max_workspace_bytes is given, and x is a DTensor; expected one or the other")
    if is_transformed((whole, mask, dropout, *weights)):
        raise ValueError(
            "x is a DTensor under torch.func or forward-mode differentiation; expected x.full_tensor()"
        )
    if wants_gradients((whole, mask, dropout, *weights)):
        raise ValueError(
            "x is a DTensor, for which there is no backward pass; expected torch.no_grad(), or no tensor "
            "that requires a gradient"
        )
    x = local_rows("x", whole, -3, whole)
    mask = None if mask is None else local_rows("mask", mask, -2, whole)
    weights = Weights._make(map(local_weight, WEIGHT_NAMES, weights))
    dropout = None if dropout is None else local_dropout(dropout, whole)
    check_options(x, mask, weights, dropout, in_place, None)
    return x, mask, weights, dropout


@torch.compiler.disable  # The launches cannot be traced, so a compiled caller's graph breaks here.
def sharded_update(
    whole: Any, mask: Mask, weights: Weights, variant: Variant, bound: int | None, dropout: Mask
) -> torch.Tensor:
    x, mask, weights, dropout = local_call(whole, mask, weights, dropout, variant.in_place, bound)
    if variant.in_place:
        (dropout,), _ = apart_from_x(x, dropout)
    mesh = whole.device_mesh
    # A weak reference equals no other once its group has been destroyed.
    options = ("sharded", variant, weakref.ref(mesh.get_group()), dropout is None)
    call = whole, x, mask, weights, variant, dropout
    plan = find_plan(options, (x, mask, *weights, dropout), plan_shards, *call)
    if variant.in_place:
        into_x(plan, x, mask, weights, dropout)
        if not whole.is_inference():
            torch.autograd.graph.increment_version(whole)
        return whole
    strides = torch.empty(whole.shape, device="meta").stride()
    return DTensor.from_local(
        plan(x, mask, weights, dropout), mesh, whole.placements, shape=whole.shape, stride=strides
    )
