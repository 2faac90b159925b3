"""Each backward kernel against its twin in PyTorch, in one walk over the real plan.

A twin knows buffers by name, and nothing of a kernel's arguments, so it serves any kernel in the same place.
Buffers start as NaN and are followed by more, so whatever a step fails to write shows, as does a stray write.
"""

import importlib
import math
import pkgutil
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from helpers import contracting_by_bmm, contraction
from inputs import Source, draw_fields, pick
from model_helpers import relative_error
from torch.nn.functional import linear, pad

from trimul.dispatch.autograd import SAVED
from trimul.dispatch.decision import decide
from trimul.dispatch.plans import plan_forward
from trimul.naive import naive_update
from trimul.problem.constants import TILE
from trimul.problem.parameters import ORDER, field_starts
from trimul.problem.sizes import Variant
from trimul.problem.weights import Weights
from trimul.runtime.launch import Launch, LaunchList
from trimul.runtime.support import Support

pytest.importorskip("triton")

import trimul.kernels.backward
from trimul.backward import steps
from trimul.backward.context import Context
from trimul.kernels.backward.configs import HopperWide
from trimul.kernels.rules.choose import choose_backward
from trimul.kernels.rules.portable import is_roomy

F32, BF16 = torch.float32, torch.bfloat16
EXACT = 2**-16  # for what is computed and kept in float32
GUARD = 4096  # elements after each buffer
H100 = Support("portable", num_sms=132, smem_bytes=227 * 1024, wgmma=True)
"""The interpreter takes its tiles, since its own would span these widths."""


class Case(NamedTuple):
    dim: int
    hidden: int
    dtype: torch.dtype
    batch: int = pick(gpu=2, interpreter=1)
    n: int = pick(gpu=133, interpreter=3)
    ieee: bool = False
    incoming: bool = False
    centred: bool = True  # Each norm's bias is of the kind that cancels an outlier's offset.


CASES = pick(
    gpu={
        "fused": Case(128, 128, BF16),
        "fused-padded": Case(59, 17, BF16, incoming=True, centred=False),
        "tiled": Case(128, 128, F32, incoming=True),
        "wide": Case(256, 192, BF16),
        "wide-with-cublas": Case(320, 320, BF16),
        "tiled-wide-padded": Case(136, 130, F32, ieee=True, centred=False),
    },
    interpreter={
        # Real values in both runs of a tile, and enough positions for two splits.
        "fused": Case(24, 17, BF16, n=33),
        # Two splits again, and half of the last run lies beyond the positions.
        "tiled": Case(40, 24, F32, batch=3, n=11, incoming=True),
        "tiled-wide-padded": Case(72, 67, F32, n=2, ieee=True, centred=False),
        "tiled-with-cublas": Case(136, 136, BF16, n=2),
    },
)


def draw_weights(case, source):
    """The weights, and the shifts that their norms should get."""
    fields, shifts = draw_fields(source, case.dim, case.hidden, case.dim, biases=True), []
    for norm, width in (("norm", case.dim), ("out_norm", case.hidden)):
        gamma, shift = 1 + source.uniform(width), source.normal(width)
        shift = (shift - shift.mean()) / shift.std()
        beta = gamma * shift * (1 if case.centred else 0.3)
        gamma[0], beta[0], shift[0] = 0.01, 1, 0  # a shut channel, whose bias is no shift
        fields |= {f"{norm}_weight": gamma, f"{norm}_bias": beta}
        shifts.append(shift * case.centred)
    fields["left_gate_bias"] = fields["out_bias"] = None
    return Weights(**fields), torch.cat(shifts)


class Walk:
    """A planned backward pass, with all its tensors."""

    def __init__(self, case, device):
        source, pairs = Source(device=device), (case.batch, case.n, case.n)
        self.weights, self.shifts = draw_weights(case, source)
        self.x, self.dy = (source.normal(*pairs, case.dim).to(case.dtype) for _ in range(2))
        self.mask = source.normal(*pairs).add(0.5).clamp(0, 1)
        self.mask[:, 0, 0] = 1
        self.mask[-1, -1, -1] = -3  # This element's scale is then 4.
        # The large eps would show one that was not passed on, or a wrong scale of the product.
        variant = Variant(case.incoming, gate_last=True, eps=0.1, ieee=case.ieee, output=case.dtype)
        with contracting_by_bmm():  # which the interpreter is far quicker with
            self.decision = decide(self.x, self.mask, self.weights, variant)
        self.problem, support = self.decision.problem, self.decision.support
        if support.family == "interpreter":
            support, choice = H100, choose_backward(self.problem, H100, of_x=True)
            choice = replace(choice, contract=contraction(choice.contract, bmm=case.dtype == BF16))
        else:
            choice = choose_backward(self.problem, support, of_x=True)
        self.context = Context(self.problem, choice, support.num_sms, {"x", *ORDER})
        self.share = 2**-6 if choice.dtype == BF16 else 2**-9 if choice.precision == "tf32" else EXACT

        self.layers, plan_layer = {}, steps.layer_backward

        def noting_the_layer(context, layer):
            for step in plan_layer(context, layer):
                self.layers[id(step)] = layer
                yield step

        with mock.patch.object(steps, "layer_backward", noting_the_layer):
            self.steps = list(steps.backward_steps(self.context, self.weights))

    def allocate(self):
        """Run the forward pass, and make every buffer."""
        forward = plan_forward(self.decision, self.x, self.mask, self.weights, *SAVED)
        _, product, tables = forward(self.x, self.mask, self.weights)
        self.planes(product, self.problem.product)[:, :, self.problem.n :] = math.nan
        sizes = {name: (math.prod(shape), dtype) for name, (shape, dtype) in self.context.buffers.items()}
        sizes["dx"] = self.x.numel(), self.x.dtype
        sizes["gradients"] = field_starts(self.problem.dim, self.problem.hidden)["end"], F32
        self.tensors = dict(self.weights._asdict(), x=self.x, dy=self.dy, product=product, tables=tables)
        self.guards = {}
        for name, (count, dtype) in sizes.items():
            whole = self.x.new_full(((count + GUARD) * dtype.itemsize,), 0xFF, dtype=torch.uint8).view(dtype)
            self.tensors[name], self.guards[name] = whole[:count], bits(whole[count:])

    def run(self, step):
        """Returns the tensors as they were before it, and the names of those that it changed."""
        before = {name: tensor.clone() for name, tensor in self.tensors.items() if tensor is not None}
        LaunchList([step], list(self.tensors), {}, (), self.x.device)(*self.tensors.values())
        overrun = f"{name_of(step)} wrote past a buffer"
        assert [name for name, guard in self.guards.items() if (guard != 0xFF).any()] == [], overrun
        return before, {name for name in before if not bits(before[name]).equal(bits(self.tensors[name]))}

    def planes(self, buffer, layout, start=0):
        """A view as [batch, n, padded n, channel]."""
        rows = buffer.as_strided(layout.shape, layout.strides, 0)[: self.problem.n]
        rows = rows[:, start // layout.strides[1] :][:, : self.problem.hidden]
        return rows.unflatten(2, (self.problem.batch, -1)).permute(2, 0, 3, 1)

    def by_position(self, values):
        """From [batch, n, n or more, channel] to [position, channel], with zeros in the padding."""
        n = self.problem.n
        return pad(values[:, :, :n].double(), (0, 0, 0, -n % TILE)).flatten(0, 2)

    def table(self, name, *shape):
        return getattr(self.context.tables, name).view(self.tensors["tables"])[: math.prod(shape)].view(shape)

    def read(self, name):
        """A buffer, in the form that its twin gives."""
        tensor = self.tensors[name]
        if name == "dproduct":  # with its padding, which the contractions sum over
            return self.planes(tensor, self.problem.product)
        return tensor


def bits(tensor):
    return tensor.view(-1).view(torch.uint8)


def name_of(step):
    return step.kernel.fn.__name__.removesuffix("_kernel") if isinstance(step, Launch) else "host"


# The twins of the parameters' kernels


def join_twin(walk):
    sizes = torch.tensor([*field_starts(walk.problem.dim, walk.problem.hidden).values()]).diff().tolist()
    fields = (getattr(walk.weights, name) for name in ORDER)
    parts = [walk.x.new_zeros(size) if f is None else f for f, size in zip(fields, sizes, strict=True)]
    return torch.cat([part.double().flatten() for part in parts])


def fields_of(walk, joined):
    starts = [*field_starts(walk.problem.dim, walk.problem.hidden).values()]
    return dict(zip(ORDER, joined.tensor_split(starts[1:-1]), strict=True))


def fold_twin(walk, joined, shifts):
    """The folded weights and biases."""
    fields, weights, biases = fields_of(walk, joined), [], []
    shifts = dict(zip(("norm", "out_norm"), shifts.double().tensor_split([walk.problem.dim]), strict=True))
    for name in ("left_gate", "left", "right_gate", "right", "out_gate", "out"):
        norm = "out_norm" if name == "out" else "norm"
        gamma, beta = fields[f"{norm}_weight"], fields[f"{norm}_bias"]
        weight = fields[name].view(-1, len(gamma))
        weights.append((weight * gamma).flatten())
        biases.append(linear(beta - gamma * shifts[norm], weight, fields[f"{name}_bias"]))
    return torch.cat(weights), torch.cat(biases)


def unfold_twin(walk, before):
    joined = before["joined"].double().requires_grad_()
    upstream = before["dfolded"].double(), before["dfolded bias"].double()
    return torch.autograd.grad(fold_twin(walk, joined, before["shifts"]), joined, upstream)[0]


# The twins of the norms' kernels


def shift_of(before, norm):
    return norm.shift.view(before["shifts"])[: norm.width].double()


def renormalise_twin(walk, before, norm):
    problem = walk.problem
    mask_scale = walk.table("mask_scale", problem.batch, 1, 1, 1).double()
    if norm.product:
        scale = walk.table("product_affine", problem.hidden) * mask_scale**2
        rows = walk.by_position(walk.planes(before["product"], problem.product) * scale)
    else:
        rows = walk.by_position(before["x"])
    variance, mean = torch.var_mean(rows, 1, correction=0, keepdim=True)
    rstd = (variance + problem.variant.eps).rsqrt() * walk.by_position(torch.ones_like(walk.x[..., :1]))
    twins = {norm.normed.tensor: (rows - mean) * rstd + shift_of(before, norm), norm.rstd.tensor: rstd}
    return (
        twins
        if norm.product
        else twins | {"scaled mask": walk.by_position(walk.mask[..., None] * mask_scale)}
    )


def normed_of(before, norm):
    return before[norm.normed.tensor].double().view(-1, norm.width)


def norm_backward_twin(walk, before, norm, dnormed):
    rows, rstd = normed_of(before, norm) - shift_of(before, norm), before[norm.rstd.tensor].double()[:, None]
    grad = dnormed - dnormed.mean(1, keepdim=True) - rows * (dnormed * rows).mean(1, keepdim=True)
    grad = (grad * rstd).view(walk.problem.batch, walk.problem.n, -1, norm.width)
    return grad if norm.product else grad[:, :, : walk.problem.n]


# The twins of a gated layer's kernels


def linears_of(walk, before, layer):
    """(input, weight, bias) for the logit, and for the value."""
    outputs, dim = layer.outputs, walk.problem.dim
    for row, norm in ((layer.row, walk.context.norm), (layer.row + outputs, layer.value_norm)):
        weight = before["folded"][row * dim :][: outputs * norm.width].view(outputs, -1)
        yield normed_of(before, norm), weight.double(), before["folded bias"][row:][:outputs].double()


def gate_twin(walk, before, layer):
    """The gradients of the logit and of the value, side by side."""
    if layer.result:
        grad = walk.by_position(before["dy"])
    else:
        grad = walk.by_position(walk.planes(before[layer.grads.tensor], layer.planes, layer.grads.element))
        grad = grad * before["scaled mask"][:, None] * layer.scales.view(before["tables"])[: layer.outputs]
    logit, value = (linear(*each).requires_grad_() for each in linears_of(walk, before, layer))
    return torch.cat(torch.autograd.grad(value * logit.sigmoid(), (logit, value), grad), 1)


def layer_twin(walk, before, layer, done):
    """Whatever a step of this layer may write. It starts from the buffers that the layer has `done`."""
    twins = {}

    def given(name, twin):
        """What later work builds on."""
        twins[name] = twin
        return before[name].double().view_as(twin) if name in done else twin

    dlogit, dvalue = given(f"dlinear of {layer.name}", gate_twin(walk, before, layer)).chunk(2, 1)
    (rows, logit_weight, _), (value_rows, value_weight, _) = linears_of(walk, before, layer)
    twins[f"partials of {layer.name}"] = dlogit.T @ rows, dvalue.T @ value_rows, dlogit.sum(0), dvalue.sum(0)
    dnormed = dlogit @ logit_weight
    if layer.result:
        dproduct = given("dnormed product", dvalue @ value_weight)
        twins["dproduct"] = norm_backward_twin(walk, before, layer.value_norm, dproduct)
    else:
        dnormed = dnormed + dvalue @ value_weight + before["dnormed x"].view_as(dnormed)
    dnormed = given("dnormed x", dnormed)
    if layer.last:
        twins["dx"] = norm_backward_twin(walk, before, layer.value_norm, dnormed)
    return twins


# The comparison


def assert_close(got, want, share, what):
    """Within that share of the largest value, and half of it on average."""
    got, want = got.double().flatten(), want.double().flatten()
    assert want.isfinite().all(), f"{what}: an earlier step left NaN in its input"
    torch.testing.assert_close(
        got, want, rtol=0, atol=share * want.abs().max().item(), msg=lambda text: f"{what}: {text}"
    )
    assert (got - want).norm() <= share / 2 * want.norm(), what


def assert_fields_close(walk, got, want, share, what):
    for (name, field), twin in zip(fields_of(walk, got).items(), fields_of(walk, want).values(), strict=True):
        assert_close(field, twin, share, f"{what}, {name}")


def check_norms_within(walk, before, changed):
    """For a kernel that computes both norms too. The later twins get what it keeps to itself."""
    norm, out_norm = walk.context.norm, walk.context.out_norm
    twins = renormalise_twin(walk, before, norm) | renormalise_twin(walk, before, out_norm)
    for name, share in ((norm.normed.tensor, walk.share), (norm.rstd.tensor, EXACT)):
        assert_close(walk.tensors[name], twins.pop(name), share, f"the norms within, {name}")
        before[name] = walk.tensors[name]
        changed.remove(name)
    for name, twin in twins.items():
        before[name] = walk.tensors[name].copy_(twin.flatten())


def check_layer_step(walk, step, before, changed, done):
    layer, kernel = walk.layers[id(step)], name_of(step)
    if kernel == "result_backward_hopper":
        check_norms_within(walk, before, changed)
    twins, partials = layer_twin(walk, before, layer, done), f"partials of {layer.name}"
    sizes = [twin.numel() for twin in twins[partials]]
    if kernel == "add_up":
        total = before[partials].double().view(-1, sum(sizes)).sum(0).tensor_split([sum(sizes[:2])])
        starts = {"dfolded": layer.row * walk.problem.dim, "dfolded bias": layer.row}
        assert changed == starts.keys()
        for (name, start), twin in zip(starts.items(), total, strict=True):
            part = slice(start, start + len(twin))
            assert_close(walk.tensors[name][part], twin, EXACT, f"add_up, {name}")
            before[name][part] = walk.tensors[name][part]
            assert bits(before[name]).equal(bits(walk.tensors[name])), "add_up wrote to another layer's rows"
        return
    assert changed and changed <= twins.keys(), kernel
    for name in changed - {partials}:
        assert_close(walk.read(name), twins[name], walk.share, f"{kernel}, {name}")
    if partials in changed:
        totals = walk.tensors[partials].double().view(-1, sum(sizes)).sum(0).split(sizes)
        for total, twin in zip(totals, twins[partials], strict=True):
            if not total.isnan().all():  # Another step may write that part, and add_up shows if none does.
                assert_close(total, twin, walk.share, f"{kernel}, {partials}")


def check_wide_gate(walk, step, before, changed):
    from trimul.backward.wide import dlinear_at

    layer, context = walk.layers[id(step)], walk.context
    partials = f"bias partials of {layer.name}"
    assert changed == {"planes", partials}
    twin = gate_twin(walk, before, layer)
    for row, part in zip((layer.row, layer.row + layer.outputs), twin.chunk(2, 1), strict=True):
        place = slice(start := dlinear_at(context, row).element, start + part.numel())
        assert_close(walk.tensors["planes"][place], part.T, walk.share, f"{layer.name}, from row {row}")
        before["planes"][place] = walk.tensors["planes"][place]
    assert bits(before["planes"]).equal(bits(walk.tensors["planes"])), "it wrote to another layer's rows"
    sums = walk.tensors[partials].view(-1, twin.shape[1]).sum(0)
    assert_close(sums, twin.sum(0), walk.share, partials)


def wide_dnormed_twin(walk, before, norm):
    from trimul.backward.wide import dlinear_at

    context, dim = walk.context, walk.problem.dim
    values = context.first_rows["result"] + dim
    first, count = (values, dim) if norm.product else (0, values)
    dlinear = before["planes"][dlinear_at(context, first).element :][: count * context.positions]
    weights = before["folded"][first * dim :][: count * norm.width]
    return dlinear.double().view(count, -1).T @ weights.double().view(count, -1)


def check_wide_step(walk, step, before, changed):
    """cuBLAS's products and the sums of partials have no twins here, and show in the gradients at the end."""
    kernel, context = name_of(step), walk.context
    if kernel == "gate_backward_hopper":
        check_wide_gate(walk, step, before, changed)
    elif kernel in ("norm_backward", "source_gradient_hopper"):
        norm = context.out_norm if "dproduct" in step.tensors else context.norm
        twin = norm_backward_twin(walk, before, norm, wide_dnormed_twin(walk, before, norm))
        assert changed == {norm.dsource.tensor}
        assert_close(walk.read(norm.dsource.tensor), twin, walk.share, kernel)
    elif not changed <= {"dfolded", "dfolded bias", "dnormed x"}:
        check_other_step(walk, step, before, changed)


def check_other_step(walk, step, before, changed):
    kernel, context, after = name_of(step), walk.context, walk.tensors
    if kernel == "join":
        assert changed == {"joined"}
        assert after["joined"].double().equal(join_twin(walk)), "join"
    elif kernel == "fold":
        assert changed == {"folded", "folded bias", "shifts"}
        assert_close(after["shifts"], walk.shifts, walk.share, "fold, shifts")
        assert after["shifts"].equal(after["shifts"].to(context.choice.dtype).float())
        weights, biases = fold_twin(walk, before["joined"].double(), after["shifts"])
        assert_close(after["folded"], weights, walk.share, "fold, weights")
        assert_close(after["folded bias"], biases, EXACT, "fold, biases")
    elif kernel == "renormalise":
        norm = context.out_norm if "product" in step.tensors else context.norm
        twins = renormalise_twin(walk, before, norm)
        assert changed == twins.keys()
        for name, twin in twins.items():
            share = walk.share if name == norm.normed.tensor else EXACT
            assert_close(after[name], twin, share, f"renormalise, {name}")
    elif kernel == "unfold":
        assert changed == {"gradients"}
        assert_fields_close(walk, after["gradients"], unfold_twin(walk, before), EXACT, "unfold")
    else:  # The forward pass's kernels have their twins in test_kernels.py.
        assert kernel.split("_")[0] in ("project", "contract", "host"), f"{kernel} has no twin"
        projected = {"normed", "planes", "right planes", "mask scale", "next tile"}
        assert changed <= projected | {"dproduct", "dleft", "dright"}, kernel


def assert_the_formulas_gradients(walk):
    x = walk.x.double().requires_grad_()
    weights = Weights._make(None if w is None else w.double().requires_grad_() for w in walk.weights)
    naive_update(x, walk.mask, weights, walk.problem.variant).backward(walk.dy.double())
    got = fields_of(walk, walk.tensors["gradients"]) | {"x": walk.tensors["dx"]}
    leaves = {name: leaf for name, leaf in dict(weights._asdict(), x=x).items() if leaf is not None}
    errors = {name: relative_error(got[name], leaf.grad.flatten()) for name, leaf in leaves.items()}
    assert {name: error for name, error in errors.items() if not error <= walk.share} == {}


@pytest.mark.parametrize("case", CASES)
def test_each_step_matches_its_twin(device, family, case):
    walk = Walk(CASES[case], device)
    walk.allocate()
    done = {}  # the buffers that each layer has written
    for step in walk.steps:
        before, changed = walk.run(step)
        if isinstance(walk.context.choice.layers, HopperWide):
            check_wide_step(walk, step, before, changed)
        elif layer := walk.layers.get(id(step)):
            check_layer_step(walk, step, before, changed, done.setdefault(layer.name, set()))
            done[layer.name] |= changed
        else:
            check_other_step(walk, step, before, changed)
    assert_the_formulas_gradients(walk)


def test_the_cases_reach_every_portable_kernel(device, families, use_family):
    use_family(families[-1])
    package = trimul.kernels.backward
    modules = [module.name for module in pkgutil.iter_modules(package.__path__) if not module.ispkg]
    names = {
        name for module in modules for name in vars(importlib.import_module(f"{package.__name__}.{module}"))
    }
    walks = [Walk(case, device) for case in CASES.values()]
    reached = {f"{name_of(step)}_kernel" for walk in walks for step in walk.steps}
    if device.type == "cuda" and not is_roomy(walks[0].decision.support):
        names.remove("layer_backward_kernel")  # It needs more shared memory than this GPU has.
    assert {name for name in names if name.endswith("_kernel")} - reached == set()
