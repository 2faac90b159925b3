"""The tests' one generator of inputs: `Source`, the calls that are drawn from it, and their layouts."""

import math
from typing import NamedTuple

import pytest
import torch

from trimul.runtime.release import interpreting

# Sizes


def pick(*, gpu, interpreter):
    """The interpreter takes seconds over the smallest call, so it gets less to do."""
    return interpreter if interpreting() else gpu


# test_robustness.py asserts the paths of these three.
GPU_N = 133  # three tiles to a row, the last ragged. Only the portable family gives this length to cuBLAS.
GPU_NARROW = (128, 128)  # The leaderboard's Hopper finish recomputes the output gate.
GPU_WIDE = (384, 128)  # The projection stores the output gate.

N = pick(gpu=GPU_N, interpreter=5)
# Each new (dim, hidden) costs seconds of compilation, so tests keep to these where they can.
NARROW = pick(gpu=GPU_NARROW, interpreter=(56, 24))
WIDTHS = pick(gpu=[NARROW, GPU_WIDE], interpreter=[NARROW])
each_width = pytest.mark.parametrize("widths", WIDTHS, ids=str)
DIM, HIDDEN = (64, 128) if torch.cuda.is_available() else (48, 32)
"""Most of the model variant's tests share these, since each new pair is compiled anew.
The interpreter's time grows with HIDDEN."""


class Form(NamedTuple):
    """What the model variant's kernels are compiled for. Each costs seconds on the GPU, so there are few."""

    dim: int
    hidden: int
    dtype: torch.dtype
    bias: bool

    def __str__(self):
        return f"{self.dim}-{self.hidden}"


# The chunked and sharded schedules share these forms and lengths. test_workspace.py asserts their paths.
RESIDENT = Form(128, 128, torch.bfloat16, False)  # The Hopper finish loads its weights once.
RING = Form(192, 128, torch.float32, True)  # It loads them through its ring, for each tile.
STORED = Form(192, 100, torch.float32, True)  # The Hopper projection stores the gate for the portable finish.
ODD = Form(21, pick(gpu=24, interpreter=6), torch.float32, True)  # A position is no multiple of 16 bytes.
TILED = Form(pick(gpu=400, interpreter=130), pick(gpu=72, interpreter=6), torch.float32, True)  # norms apart
GPU_FORMS = (RESIDENT, RING, STORED, ODD, TILED)
# Both are ragged, and neither 2 nor 3 divides them.
HOPPER_N = 203  # The Hopper contraction takes it, in two rows of tiles.
CUBLAS_N = 259  # cuBLAS takes it in either family.


# Values


class Source:
    """Random tensors on `device`, one after another.

    They are drawn on the CPU, so that a test sees the same values on every device, unless `drawn_on` says
    otherwise: that is faster for large ones.
    """

    def __init__(self, seed=0, device="cpu", *, drawn_on="cpu"):
        self.generator, self.device = torch.Generator(drawn_on).manual_seed(seed), device

    def sample(self, function, *arguments, **options):
        drawn = function(*arguments, generator=self.generator, device=self.generator.device, **options)
        return drawn.to(self.device)

    def normal(self, *shape, dtype=torch.float32):
        return self.sample(torch.randn, shape, dtype=dtype)

    def uniform(self, *shape):
        return self.sample(torch.rand, shape)

    def integers(self, low, high, *shape):
        return self.sample(torch.randint, low, high, shape)

    def permutation(self, count):
        return self.sample(torch.randperm, count)

    def matrix(self, *shape):
        """Scaled by its fan-in."""
        return self.normal(*shape) / math.sqrt(shape[-1])


def normal(*shape, seed=0, device="cpu", dtype=torch.float32):
    return Source(seed, device, drawn_on=device).normal(*shape, dtype=dtype)


def random_mask(*shape, seed=1, device="cpu", dtype=torch.float32):
    """Three quarters ones, and neither symmetric nor an outer product."""
    return (normal(*shape, seed=seed, device=device) > -0.67).to(dtype)


def random_dropout(*shape, seed=3, device="cpu", dtype=torch.float32):
    """Zeros, and otherwise all different, so that a value from another place shows."""
    values = normal(*shape, seed=seed, device=device)
    return ((values > -0.67) * (1 + values.abs())).to(dtype)


# The leaderboard's variant


class Data(NamedTuple):
    """What custom_kernel takes."""

    x: torch.Tensor
    mask: torch.Tensor | None
    weights: dict[str, torch.Tensor]
    config: dict[str, int]

    @property
    def tensors(self):
        return [self.x, self.mask, *self.weights.values()]

    def map(self, change):
        weights = {name: change(weight) for name, weight in self.weights.items()}
        return Data(change(self.x), None if self.mask is None else change(self.mask), weights, self.config)


def draw(device, n=N, batch=1, widths=NARROW, seed=0):
    """An input with a float32 mask of zeros and ones.

    Matrices are scaled by their fan-in, which is the leaderboard's scale when dim equals hidden. Its own rule
    would make the gates steep or the result large at other widths, and the tolerance is partly absolute.
    """
    (dim, hidden), source = widths, Source(seed)
    weights = {"norm.weight": source.normal(dim), "norm.bias": source.normal(dim)}
    for name in ("left_proj", "right_proj", "left_gate", "right_gate", "out_gate"):
        weights[f"{name}.weight"] = source.matrix(hidden, dim)
    weights["to_out_norm.weight"] = source.normal(hidden)
    weights["to_out_norm.bias"] = source.normal(hidden)
    weights["to_out.weight"] = source.matrix(dim, hidden)
    mask = (source.uniform(batch, n, n) < 0.75).float()
    data = Data(source.normal(batch, n, n, dim), mask, weights, {"dim": dim, "hidden_dim": hidden})
    return data.map(lambda tensor: tensor.to(device))


# The model variant

LINEAR_BIASES = ("p_in_bias", "g_in_bias", "p_out_bias", "g_out_bias")


def random_parameter(name, shape, seed):
    if len(shape) > 1:
        return Source(seed).matrix(*shape)
    return 0.2 * Source(seed).normal(*shape) + name.endswith("weight")


def random_weights(dim=DIM, hidden=HIDDEN, *, bias=False, seed=0, device="cpu", dtype=torch.float32):
    """Keyword arguments for `triangle_multiplicative_update`."""
    layers = {
        "norm_in": (dim,),
        "p_in": (2 * hidden, dim),
        "g_in": (2 * hidden, dim),
        "norm_out": (hidden,),
        "p_out": (dim, hidden),
        "g_out": (dim, dim),
    }
    shapes = {f"{name}_weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}_bias": shape[:1] for name, shape in layers.items() if bias or len(shape) == 1}
    return {
        name: random_parameter(name, shape, 100 * (seed + 1) + index).to(device, dtype)
        for index, (name, shape) in enumerate(shapes.items())
    }


@torch.no_grad()
def randomise(model, seed=0):
    """Fresh layers of most hosts output exactly zero, which any code would match."""
    for index, (name, parameter) in enumerate(model.named_parameters()):
        parameter.copy_(random_parameter(name, parameter.shape, 1000 * (seed + 1) + index))
    return model.eval()


# The kernels' own arguments


def draw_fields(source, dim, hidden, gates, *, biases=False, joined=False, dtype=torch.float32):
    """Keyword arguments for `Weights`. If `joined`, left's tensors hold right's rows too."""
    sides = {"left": 2 * hidden} if joined else {"left": hidden, "right": hidden}
    shapes = {side + part: (rows, dim) for side, rows in sides.items() for part in ("", "_gate")}
    shapes |= {"out_gate": (gates, dim), "out": (dim, hidden)}
    fields = {name: source.matrix(*shape) for name, shape in shapes.items()}
    if biases:
        fields |= {f"{name}_bias": source.normal(rows) for name, (rows, _) in shapes.items()}
    for norm, width in (("norm", dim), ("out_norm", hidden)):
        fields |= {f"{norm}_{part}": source.normal(width) for part in ("weight", "bias")}
    return {"right": None, "right_gate": None} | {name: field.to(dtype) for name, field in fields.items()}


# Layouts


def strided(tensor):
    """The same values in every other element. Reading a gap gives a wrong result."""
    return torch.stack([tensor, torch.full_like(tensor, 77)], -1)[..., 0]


def transposed(tensor):
    """The same values with the axes stored in reverse order."""
    axes = tuple(reversed(range(tensor.dim())))
    return tensor.permute(axes).contiguous().permute(axes)


def unaligned(tensor):
    """The same values, contiguous, from one element past an aligned address."""
    return torch.cat([tensor.new_full((1,), 77), tensor.flatten()])[1:].view(tensor.shape)


LAYOUTS = (strided, transposed, unaligned)
