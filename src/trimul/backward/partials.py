"""A gated layer's gradients are summed over the positions in splits, whose partials are then added up."""

from trimul.backward.context import Context, Layer
from trimul.kernels.backward.parameters import add_up_kernel
from trimul.kernels.launches import loop_count
from trimul.problem.sizes import ceil_div
from trimul.runtime.launch import Launch, Pointer


def count_splits(context: Context, most: int) -> int:
    """Each needs room for a copy of the weights' gradients, so a small problem gets few."""
    return max(1, min(most, context.positions // 1024))


def partial_size(context: Context, layer: Layer) -> int:
    return layer.outputs * (context.problem.dim + layer.value_norm.width + 2)


def partials_of(context: Context, layer: Layer, splits: int) -> Pointer:
    return context.floats(f"partials of {layer.name}", splits * partial_size(context, layer))


def add_up(context: Context, layer: Layer, partials: Pointer, splits: int, size: int) -> Launch:
    """Each split's partial ends with the biases' gradients, after any of the weights'."""
    rows, columns = 32, 256
    arguments = dict(
        partials=partials,
        dweights=context.dweights.plus(layer.row * context.problem.dim),
        dbias=context.dbias.plus(layer.row),
        splits=splits,
        steps=loop_count(ceil_div(splits, rows)),
        WIDTH=size,
        BIASES=2 * layer.outputs,
        ROWS=rows,
        COLUMNS=columns,
    )
    return Launch(add_up_kernel, ceil_div(size, columns), arguments, {"num_warps": 8})
