"""The model variant's formula in float64, and its bounds. None of it comes from trimul."""

import torch

DIRECTIONS = ("outgoing", "incoming")
BOUNDS = {torch.float32: 9e-4, torch.float16: 9e-4, torch.bfloat16: 4.3e-3}
"""The most relative error that a result of each dtype may have."""
IEEE_BOUND = 1e-5


def short(value):
    """A parameter's part of a test's id."""
    return str(value).removeprefix("torch.")


def weights_of(layer):
    return {name.replace(".", "_"): parameter for name, parameter in layer.named_parameters()}


def formula(x, direction="outgoing", mask=None, *, eps=1e-5, rows=slice(None), **weights):
    """Some rows of the update, or all. It takes a few columns at a time, to keep its memory small."""
    weights = {name: weight.double() for name, weight in weights.items()}
    mask = (x.new_ones(()) if mask is None else mask).expand(x.shape[:-1])[..., None]

    def norm(name, values):
        centred = values.double() - values.double().mean(-1, keepdim=True)
        scaled = centred / (centred.square().mean(-1, keepdim=True) + eps).sqrt()
        return scaled * weights[f"{name}_weight"] + weights[f"{name}_bias"]

    def linear(name, values):
        return values @ weights[f"{name}_weight"].T + weights.get(f"{name}_bias", 0.0)

    def operand(half, lines):
        index = (
            (..., lines, slice(None), slice(None)) if direction == "outgoing" else (..., lines, slice(None))
        )
        normed = norm("norm_in", x[index])
        both = linear("p_in", normed) * linear("g_in", normed).sigmoid() * mask[index].double()
        return both.chunk(2, -1)[half]

    equation = {"outgoing": "...ikh,...jkh->...ijh", "incoming": "...kih,...kjh->...ijh"}[direction]
    a = operand(0, rows)
    starts = range(0, x.shape[-2], 64)
    z = torch.cat([torch.einsum(equation, a, operand(1, slice(j, j + 64))) for j in starts], -2)
    gate = linear("g_out", norm("norm_in", x[..., rows, :, :])).sigmoid()
    return linear("p_out", norm("norm_out", z)) * gate


def relative_error(got, expected):
    """NaN, which fails any bound, if `got` holds one or both are all zeros."""
    assert got.shape == expected.shape
    got, expected = got.detach().double(), expected.detach().double()
    return ((got - expected).norm() / expected.norm()).item()


class Recorder:
    """A backend for torch.compile that keeps the graphs it is given, and hands them to aot_eager."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs = []

    def __call__(self, graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        self.graphs.append(graph)  # Not before: with a float argument, the first attempt is abandoned.
        return compiled

    def updates(self):
        """How many calls of our custom ops each graph holds."""
        return [sum("trimul." in str(node.target) for node in g.graph.nodes) for g in self.graphs]
