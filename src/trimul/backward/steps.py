"""The backward pass as a launch list.

All that it needs saved is x, the product, the tables and any dropout mask. No sum uses atomics, so the same
input gives the same bits.
"""

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from dataclasses import replace

import torch

from trimul.backward.context import Context, Layer
from trimul.backward.layers import layer_backward
from trimul.backward.norms import renormalise
from trimul.forward.passes import normed_buffer, packed_densely
from trimul.kernels.backward.configs import BackwardChoice, HopperFused, HopperWide, operands_problem, span
from trimul.kernels.backward.fold import fold_kernel, unfold_kernel
from trimul.kernels.backward.parameters import JOIN_RUN, join_kernel
from trimul.kernels.planner import plan_pass
from trimul.problem.constants import ProductAffine
from trimul.problem.gemm import Gemm, Operand
from trimul.problem.parameters import GROUPS, field_starts, gradient_dtype
from trimul.problem.sizes import Problem, ceil_div
from trimul.problem.weights import Mask, Weights
from trimul.runtime.launch import NOTHING, Buffer, HostStep, Launch, LaunchList, Pointer, Step, Tensors
from trimul.runtime.release import interpreting


def backward_steps(context: Context, weights: Weights) -> Iterator[Step]:
    # Parameters -> linear layers with the norms' weights and biases folded in.
    yield from fold(context, weights)
    # x, product -> both norms' outputs.
    if not isinstance(context.choice.layers, HopperFused):
        yield from (renormalise(context, context.norm), renormalise(context, context.out_norm))
    # dy -> the product's gradient, and a part of the first norm's.
    layers = [result_layer(context)]
    yield from layer_backward(context, layers[-1])
    if context.out_norm.wanted:
        # x -> left and right -> their gradients -> the rest of the first norm's -> dx.
        layers[:0] = yield from operands_backward(context)
    if isinstance(context.choice.layers, HopperWide):  # Its layers leave their last products for now.
        from trimul.backward.wide import first_norm_products

        yield from first_norm_products(context, layers, context.choice.layers)
    # The folded layers' gradients -> the parameters'.
    yield from unfold(context)


def point_at_weights(weights: Weights) -> dict[str, Pointer]:
    """The weights where they lie."""
    pointers = {name: Pointer(name) for name in Weights._fields}
    for part in ("", "_gate", "_bias", "_gate_bias"):
        if weights.right is None and (both := getattr(weights, f"left{part}")) is not None:
            pointers[f"right{part}"] = Pointer(f"left{part}", both.nbytes // 2, both.dtype)
    return pointers


def fold(context: Context, weights: Weights) -> Iterator[Launch]:
    dim, hidden = context.problem.dim, context.problem.hidden
    size, columns = field_starts(dim, hidden)["end"], span(max(dim, hidden))
    common = dict(joined=context.floats("joined", size), DIM=dim, HIDDEN=hidden)
    yield Launch(join_kernel, ceil_div(size, JOIN_RUN), common | point_at_weights(weights))
    rows = 256 if interpreting() else max(1, 1024 // columns)
    arguments = dict(
        common,
        weights=context.weights,
        bias=context.bias,
        shifts=context.shifts,
        SPAN=columns,
        ROWS=rows,
        PRECISION=context.choice.precision,
    )
    yield Launch(fold_kernel, ceil_div(4 * hidden + dim, rows) + ceil_div(dim, rows), arguments)


def unfold(context: Context) -> Iterator[Step]:
    dim, hidden = context.problem.dim, context.problem.hidden
    if not context.needs(*GROUPS).biases:
        yield HostStep(torch.Tensor.zero_, ["gradients"])
        return
    result = context.first_rows["result"]
    for layer_needed, row, rows, entries in (
        (context.needs("operands", "norm").biases, 0, result, result * dim),
        (result_layer(context).biases, result, 2 * dim, dim * (dim + hidden)),
    ):
        if not layer_needed:  # Even the gradients that nobody asked for must not depend on fresh memory.
            yield context.zero(context.dweights.plus(row * dim), entries)
            yield context.zero(context.dbias.plus(row), rows)
    columns = 128 if interpreting() else 8
    arguments = dict(
        joined=Pointer("joined"),
        shifts=context.shifts,
        dweights=context.dweights,
        dbias=context.dbias,
        gradients=Pointer("gradients"),
        DIM=dim,
        HIDDEN=hidden,
        ROWS=512,
        COLUMNS=columns,
    )
    yield Launch(
        unfold_kernel, ceil_div(dim, columns) + ceil_div(hidden, columns), arguments, {"num_warps": 8}
    )


def result_layer(context: Context) -> Layer:
    needs = context.needs("result", "norm", "out_norm")
    return Layer(
        name="result",
        row=context.first_rows["result"],
        outputs=context.problem.dim,
        value_norm=context.out_norm,
        grads=Pointer("dy"),
        planes=context.problem.product,
        scales=NOTHING,
        weights=needs.weights,
        biases=needs.biases,
    )


def operand_layer(context: Context, name: str, grads: Operand, other: ProductAffine, last: bool) -> Layer:
    """Its gradient comes in the scales of the `other` operand."""
    needs = context.needs("operands", "norm")
    return Layer(
        name=name,
        row=context.first_rows[name],
        outputs=context.problem.hidden,
        value_norm=context.norm,
        grads=grads.start,
        planes=grads.planes,
        scales=context.tables.product_affine.plus(other * context.problem.padded_hidden),
        weights=needs.weights,
        biases=needs.biases,
        last=last,
    )


def operands_backward(context: Context) -> Generator[Step, None, list[Layer]]:
    """It returns left's layer and right's."""
    problem = operands_problem(context.problem)
    left, right = context.left, context.right
    dleft = Operand(context.buffer("dleft", problem.product.elements), problem.product)
    dright = right  # That is done with once dleft is made.
    if problem.plane_dtype != context.choice.dtype:
        dright = Operand(context.buffer("dright", problem.product.elements), problem.product)
    yield from project_again(context, problem)
    yield from contractions(context, (left, right), (dleft, dright))

    layers = [
        operand_layer(context, "left", dleft, ProductAffine.RIGHT_SCALE, last=True),
        operand_layer(context, "right", dright, ProductAffine.LEFT_SCALE, last=False),
    ]
    for layer in reversed(layers):  # Right comes first, so that the planes are freed sooner.
        yield from layer_backward(context, layer)
    return layers


def project_again(context: Context, problem: Problem) -> Iterator[Launch]:
    """What the projection writes to the tables goes elsewhere, since those were saved."""
    context.buffers |= normed_buffer(problem)
    replaced: dict[str, Pointer | int] = {
        "mask_scale": context.floats("mask scale", problem.batch),
        "next_tile": context.buffer("next tile", 1, torch.int32),
    }
    if context.right.start.tensor != context.left.start.tensor:
        row_stride, channel_stride, _ = context.right.planes.strides
        replaced |= {"right": context.right.start, "row_stride": row_stride, "channel_stride": channel_stride}
    for launch in plan_pass(context.choice.project, problem, "planes"):
        assert isinstance(launch, Launch)
        yield replace(
            launch, arguments={name: replaced.get(name, old) for name, old in launch.arguments.items()}
        )


def contractions(context: Context, operands: Sequence[Operand], outs: Sequence[Operand]) -> Iterator[Step]:
    """The gradient of left, and then of right."""
    problem, n = context.problem, context.problem.n
    (left, right), dz = operands, Operand(context.out_norm.dsource, problem.product)

    def turned(operand: Operand) -> Operand:
        return operand._replace(transposed=True)

    if problem.variant.incoming:  # z = left' right
        factors, summed_down = ((right, dz), (left, turned(dz))), dz
    else:  # z = left right'
        factors, summed_down = ((dz, turned(right)), (turned(dz), turned(left))), right
    if n % 8:  # The product with one transposed operand sums over its spare rows.
        (rows, *shape), strides = summed_down.planes
        spare = (rows - n, *shape), strides, n * strides[0]
        yield HostStep(lambda planes: planes.as_strided(*spare).zero_(), [summed_down.start.tensor])
    for pair, out in zip(factors, outs, strict=True):
        yield from plan_pass(
            context.choice.contract, Gemm(*pair, out, problem.hidden, problem.batch, n, n, n)
        )


def plan_backward(
    problem: Problem,
    choice: BackwardChoice,
    num_sms: int,
    x: torch.Tensor,
    weights: Weights,
    wanted: Collection[str],
) -> Callable[..., Sequence[torch.Tensor]]:
    context = Context(problem, choice, num_sms, wanted)
    steps = list(backward_steps(context, weights))
    inputs = ("dy", "x", "product", "tables", *Weights._fields, "dropout")
    used = {name for step in steps for name in step.tensors}
    outputs = {
        "dx": Buffer(tuple(x.shape) if "x" in wanted else (0,), x.dtype),
        "gradients": Buffer((field_starts(problem.dim, problem.hidden)["end"],), gradient_dtype(weights)),
    }
    buffers = {name: buffer for name, buffer in context.buffers.items() if name in used}
    launches = LaunchList(steps, inputs, buffers | outputs, list(outputs), x.device)

    def backward(
        dy: torch.Tensor,
        x: torch.Tensor,
        product: torch.Tensor,
        tables: torch.Tensor,
        weights: Tensors,
        dropout: Mask,
    ) -> Sequence[torch.Tensor]:
        """Only the dropout mask must be dense. A hook on saved tensors may give them back in any layout."""
        dense = (None if weight is None else weight.contiguous() for weight in weights)
        return launches(*map(packed_densely, (dy, x, product, tables)), *dense, dropout)

    return backward
