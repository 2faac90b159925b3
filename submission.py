#!POPCORN leaderboard trimul
#!POPCORN gpu H100
"""AlphaFold's triangle multiplicative update, for GPU MODE's `trimul` problem. MIT licence.

Generated from src/trimul by tools/bundle.py: edit the package, not this file.

`custom_kernel` is at the end, and `Forward` shows the passes: pack the weights, project, contract, finish.
"""

import contextlib
import functools
import inspect
import math
import numbers
import operator
import os
import shutil
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl
from torch.autograd import forward_ad
from torch.nn.functional import layer_norm, linear

# ================================================ problem.py ================================================
# What a call asks for, apart from the values in its tensors.


TILE = 64
"""Rows of the planes, and their channels, are padded to a multiple of this."""


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def power_of_two(value: int) -> int:
    """The least power of two that is at least `value`."""
    return 1 << (value - 1).bit_length()


class Weights(NamedTuple):
    """Every parameter, as the caller stores it.

    Without `right` and `right_gate`, the four tensors for left hold right's rows too, in their second halves.
    """

    norm_weight: torch.Tensor
    norm_bias: torch.Tensor
    left: torch.Tensor
    left_gate: torch.Tensor
    right: torch.Tensor | None
    right_gate: torch.Tensor | None
    out_gate: torch.Tensor
    out_norm_weight: torch.Tensor
    out_norm_bias: torch.Tensor
    out: torch.Tensor
    left_bias: torch.Tensor | None = None
    left_gate_bias: torch.Tensor | None = None
    right_bias: torch.Tensor | None = None
    right_gate_bias: torch.Tensor | None = None
    out_gate_bias: torch.Tensor | None = None
    out_bias: torch.Tensor | None = None


class Variant(NamedTuple):
    """Which formula. The defaults are the leaderboard's."""

    incoming: bool = False
    gate_last: bool = False  # The output gate follows the output projection, as in real models.
    eps: float = 1e-5
    ieee: bool = False  # float32 throughout, instead of float16 operands
    output: torch.dtype = torch.float32
    add: bool = False  # The result is x plus the update.


class Planes(NamedTuple):
    """The layout of a [row, channel, batch element and column] array."""

    shape: tuple[int, int, int]
    strides: tuple[int, int, int]

    @property
    def elements(self) -> int:
        return self.shape[0] * self.shape[1] * self.shape[2]


class Window(NamedTuple):
    """A rectangle of positions."""

    row: int
    column: int
    rows: int
    columns: int


@dataclass(frozen=True)
class Problem:
    """x is a contiguous [batch, n, n, dim] of `dtype`, and by default the passes cover all of it."""

    batch: int
    n: int
    dim: int
    hidden: int
    dtype: torch.dtype
    variant: Variant
    regate: bool = False  # The last pass computes the output gate from x, and the first does not store it.
    shard_rows: int | None = None  # x holds this many rows instead of n.
    part: Window | None = None  # The passes cover only this, of a batch of one.
    sides: range = range(2)  # Which of the two packed operands to project. The gate goes with the second.

    @property
    def operand(self) -> torch.dtype:
        """The dtype of the planes and the packed weights."""
        return torch.float32 if self.variant.ieee else torch.float16

    @property
    def height(self) -> int:
        return self.n if self.shard_rows is None else self.shard_rows

    @property
    def window(self) -> Window:
        return self.part or Window(0, 0, self.height, self.n)

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.window.columns, TILE)

    @property
    def tiles(self) -> int:
        """Runs of TILE positions in the window, over the whole batch."""
        return self.batch * self.window.rows * self.row_tiles

    @property
    def mask_tiles(self) -> int:
        """The same in all of x."""
        return self.batch * self.height * ceil_div(self.n, TILE)

    @property
    def padded_dim(self) -> int:
        return round_up(self.dim, TILE)

    @property
    def padded_hidden(self) -> int:
        return round_up(self.hidden, TILE)

    @property
    def gates(self) -> int:
        return self.dim if self.variant.gate_last else self.hidden

    @property
    def stored_gates(self) -> int:
        return 0 if self.regate or 1 not in self.sides else round_up(self.gates, TILE)

    @property
    def operand_channels(self) -> int:
        return len(self.sides) * self.padded_hidden

    @property
    def projection_rows(self) -> int:
        """Rows of the packed projection: left and right with their gates, then the output gate."""
        return 4 * self.padded_hidden + round_up(self.gates, 2 * TILE)

    @property
    def planes(self) -> Planes:
        """What the first pass writes: left, then right, then the output gate."""
        return self.lay_out(self.operand_channels + self.stored_gates)

    @property
    def product(self) -> Planes:
        return self.lay_out(self.hidden)

    @property
    def plane_elements(self) -> int:
        """In one channel, padding included."""
        return round_up(self.window.rows, 8) * self.batch * self.row_tiles * TILE

    def lay_out(self, channels: int) -> Planes:
        # cuBLAS is several times slower unless sizes are multiples of 8, so there are spare rows. They are
        # never written, and what is computed from them lands in padding.
        rows, width = round_up(self.window.rows, 8), self.batch * self.row_tiles * TILE
        # Keeping a row's channels together speeds up the first pass. Once planes are very large, spreading
        # each over the whole buffer costs the contraction more than that gains.
        together = rows <= 2048 or self.batch > 1
        return Planes(
            (rows, channels, width), (channels * width, width, 1) if together else (width, rows * width, 1)
        )


# ================================================= naive.py =================================================
# The formula in plain PyTorch: read this first. It also serves machines that cannot run the kernels.


def naive_update(
    x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant
) -> torch.Tensor:
    """The update of x, [..., N, N, dim], computed in x's dtype."""
    weights = weights_as(weights, x.dtype)
    normed, left, right = naive_project(x, mask, weights, variant)
    return naive_finish(naive_contract(left, right, variant), normed, weights, variant)


def weights_as(weights: Weights, dtype: torch.dtype) -> Weights:
    return Weights._make(None if weight is None else weight.to(dtype) for weight in weights)


def naive_project(
    x: torch.Tensor, mask: torch.Tensor | None, w: Weights, variant: Variant
) -> tuple[torch.Tensor, ...]:
    """Normalised x, left and right."""
    keep = 1.0 if mask is None else mask.to(x.dtype).unsqueeze(-1)
    normed = layer_norm(x, w.norm_weight.shape, w.norm_weight, w.norm_bias, variant.eps)
    left = linear(normed, w.left, w.left_bias) * keep
    left = left * linear(normed, w.left_gate, w.left_gate_bias).sigmoid()
    if w.right is None or w.right_gate is None:
        return normed, *left.chunk(2, -1)
    right = linear(normed, w.right, w.right_bias) * keep
    return normed, left, right * linear(normed, w.right_gate, w.right_gate_bias).sigmoid()


def naive_contract(left: torch.Tensor, right: torch.Tensor, variant: Variant) -> torch.Tensor:
    return torch.einsum("...kih,...kjh->...ijh" if variant.incoming else "...ikh,...jkh->...ijh", left, right)


def naive_finish(z: torch.Tensor, normed: torch.Tensor, w: Weights, variant: Variant) -> torch.Tensor:
    z = layer_norm(z, w.out_norm_weight.shape, w.out_norm_weight, w.out_norm_bias, variant.eps)
    gate = linear(normed, w.out_gate, w.out_gate_bias).sigmoid()
    if variant.gate_last:
        return linear(z, w.out, w.out_bias) * gate
    return linear(z * gate, w.out, w.out_bias)


# ================================================ support.py ================================================
# Which family of kernels a device can run.


HOPPER_RELEASES = ((3, 6), (3, 7), (3, 8), (3, 9))
"""The Triton releases on which the Hopper kernels are known to compile. Gluon is still changing."""
OLDEST_RELEASE = (3, 3)


@dataclass(frozen=True)
class Support:
    family: Literal["hopper", "portable", "interpreter", "pytorch"]
    reason: str = ""  # why it is not the fastest family
    processors: int = 1
    shared_memory: int = 0  # bytes that one program may have


def triton_release() -> tuple[int, ...] | None:
    try:
        import triton
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise  # It is installed, and broken.
        return None
    return tuple(int(part) for part in triton.__version__.split(".")[:2])


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes")


def has_gluon() -> bool:
    """Whether the Hopper kernels can be imported."""
    return triton_release() in HOPPER_RELEASES and not interpreting()


@functools.cache
def find_support(device: torch.device) -> Support:
    if device.type != "cuda" and not (device.type == "cpu" and interpreting()):
        return Support("pytorch", f"the tensors are on {device.type}, not on a CUDA or ROCm GPU")
    release = triton_release()
    if release is None:
        return Support("pytorch", "Triton is not installed")
    name = "Triton " + ".".join(map(str, release))
    if release < OLDEST_RELEASE:
        return Support("pytorch", f"{name} is older than 3.3")
    if interpreting():
        return Support("interpreter", "TRITON_INTERPRET is set")
    card = torch.cuda.get_device_properties(device)
    if not torch.version.hip and card.major < 8:
        return Support("pytorch", f"{card.name} is older than Ampere")
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return Support("pytorch", "Triton needs a C compiler and there is none: install gcc, or set CC")
    resources = card.multi_processor_count, getattr(card, "shared_memory_per_block_optin", 0)
    if torch.version.hip or card.major != 9:
        return Support("portable", f"{card.name} is not a Hopper GPU", *resources)
    if not has_gluon():
        return Support("portable", f"the Hopper kernels are not known to compile on {name}", *resources)
    return Support("hopper", "", *resources)


@functools.cache
def warn_once(path: str, reason: str) -> None:
    warnings.warn(f"trimul is using {path}, because {reason}.", RuntimeWarning, stacklevel=2)


# =============================================== validate.py ================================================
# What is refused, before anything is launched.


MAX_DIM = 1024
MAX_HIDDEN = 512
MAX_POSITIONS = 2**30
"""The kernels count positions in 32 bits, and elements in 64."""
MAX_WIDTH = 2**19
"""cuBLAS takes the distance between a plane's rows, which spans the batch and all channels, in 32 bits."""
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_tensor(name: str, value: object, device: torch.device | None = None) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is {type(value).__name__}; expected a torch.Tensor")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor; expected a dense one")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}; expected {device}, where x is")
    return value


def check_floats(name: str, value: object, device: torch.device | None = None) -> torch.Tensor:
    tensor = check_tensor(name, value, device)
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected float32, bfloat16, float16 or float64")
    return tensor


def check_weight(name: str, value: object, shape: Sequence[int], device: torch.device) -> None:
    got = check_floats(name, value, device).shape
    if got != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(got)}; expected {tuple(shape)}")


def check_mask(value: object, x: torch.Tensor) -> None:
    if value is None:
        return
    mask = check_tensor("mask", value, x.device)
    if mask.is_complex() or mask.is_quantized or (mask.is_floating_point() and mask.dtype not in FLOATS):
        raise TypeError(
            f"mask has dtype {mask.dtype}; expected bool, an integer, or a float of 16 bits or more"
        )
    target = x.shape[:-1]
    pairs = zip(reversed(mask.shape), reversed(target), strict=False)
    if mask.dim() > len(target) or any(size != 1 and size != wanted for size, wanted in pairs):
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}; expected one that broadcasts to {tuple(target)}"
        )


def check_sizes(x: torch.Tensor, hidden: int, hidden_source: str) -> None:
    """x ends in [N, N, dim], and everything is within the kernels' limits."""
    *_, rows, columns, dim = x.shape
    if rows != columns:
        raise ValueError(f"x has shape {tuple(x.shape)}, which is {rows} by {columns}; expected a square")
    if not 1 <= dim <= MAX_DIM:
        raise ValueError(f"x has dim {dim}; expected 1 to {MAX_DIM}")
    if not 1 <= hidden <= MAX_HIDDEN:
        raise ValueError(f"{hidden_source} gives a hidden width of {hidden}; expected 1 to {MAX_HIDDEN}")
    width = math.prod(x.shape[:-3]) * round_up(columns, TILE)
    if width > MAX_WIDTH or width * rows > MAX_POSITIONS:
        raise ValueError(
            f"x has shape {tuple(x.shape)}; expected batch * N at most {MAX_WIDTH} and batch * N * N at most "
            f"{MAX_POSITIONS}, with N rounded up to a multiple of {TILE}"
        )


# =============================================== shortcuts.py ===============================================
# Private entry points of torch and Triton that save host time. Each has an ordinary way to fall back on.
#
# The GPU idles until the projection is launched, so every microsecond before that counts in full.


GUARDS = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
"""What torch.compile's own generated code uses to check its inputs and to allocate."""
DIRECT_RELEASES = ((3, 6), (3, 7))
"""The Triton releases whose C launcher has been called directly on a GPU."""


def recogniser(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A quick test that other tensors have the same shapes, strides, dtypes, devices and `requires_grad`.

    It may say no when they do, and keeps no tensor alive.
    """
    if GUARDS is None or not hasattr(GUARDS, "TensorGuards"):
        return lambda *others: False
    return GUARDS.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def allocator(elements: int, dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    """A function that makes an uninitialised vector. `device` must be the current one when it is called."""
    if device.type == "cuda" and GUARDS is not None and hasattr(GUARDS, "_empty_strided_cuda"):
        return partial(GUARDS._empty_strided_cuda, (elements,), (1,), dtype)
    return partial(torch.empty, elements, dtype=dtype, device=device)


class Runner(NamedTuple):
    run: Callable[[list[Any]], None]  # takes the kernel's arguments
    expand: Callable[[int, Any], list[Any]]  # the arguments that stand for the kernel's i-th descriptor


def make_runner(binary: Any, programs: int) -> Runner:
    grid, launcher = (programs, 1, 1), binary.run
    if (
        triton_release() not in DIRECT_RELEASES
        or binary.metadata.target.backend != "cuda"
        or launcher.global_scratch_size
        or launcher.profile_scratch_size
    ):
        ordinary = binary[grid]
        return Runner(lambda arguments: ordinary(*arguments), lambda index, descriptor: [descriptor])

    from triton.backends.nvidia.driver import make_tensordesc_arg

    in_c = launcher.launch
    if inspect.isfunction(in_c):  # a wrapper that would encode every descriptor again on each launch
        in_c = inspect.getclosurevars(in_c).nonlocals["launcher"]
    kernel = binary.function, launcher.launch_cooperative_grid, launcher.launch_pdl
    no_scratch, no_hooks = (None, None), (None, None, None)
    fixed: tuple[Any, ...]
    if flat := triton_release() == (3, 6):
        fixed = (*kernel, *no_scratch, binary.packed_metadata, *no_hooks)
    else:
        types = launcher.arg_annotations, launcher.kernel_signature
        fixed = (*kernel, binary.packed_metadata, *no_hooks, *no_scratch, *types)

    def start(*given: Any) -> None:
        in_c(*given[:4], *fixed, *(given[-1] if flat else given[-1:]))

    # Triton's own runner still says where the launch goes. It passes that after the grid.
    stand_in = SimpleNamespace(
        run=start,
        function=None,
        packed_metadata=None,
        launch_metadata=lambda *_: None,
        _init_handles=binary._init_handles,  # This also keeps the binary loaded.
    )
    return Runner(
        type(binary).__getitem__(stand_in, grid),
        lambda index, descriptor: make_tensordesc_arg(descriptor, binary.metadata.tensordesc_meta[index]),
    )


# ================================================ launch.py =================================================
# Launching a kernel with little work on the host.
#
# A `Launch` fixes everything but the addresses once, and afterwards skips Triton's inspection of the arguments.


Tensors = Sequence[torch.Tensor | None]

FIRST_LAUNCH = threading.Lock()
"""Triton's interpreter, and its loading of a new kernel, are not safe from several threads."""


class Pointer(NamedTuple):
    """A pointer into one of the tensors that a launch is called with."""

    tensor: int
    offset: int = 0  # in bytes
    dtype: torch.dtype | None = None  # None for the tensor as it is

    def plus(self, elements: int) -> "Pointer":
        assert self.dtype is not None
        return self._replace(offset=self.offset + elements * self.dtype.itemsize)

    def view(self, tensors: Tensors) -> torch.Tensor | None:
        whole = tensors[self.tensor]
        if whole is None or self.dtype is None:
            return whole
        flat = whole.detach().view(-1)
        return (flat if flat.dtype == self.dtype else flat.view(self.dtype))[
            self.offset // self.dtype.itemsize :
        ]


class Descriptor(NamedTuple):
    """A TMA descriptor of the array at `start`."""

    start: Pointer
    build: Callable[[Any], Any]


class Address(int):
    """All that a descriptor needs of its tensor."""

    data_ptr = int.__int__


def rebaser(runner: Runner, index: int, descriptor: Any) -> Callable[[int], list[Any]]:
    """From an address to the arguments for a checked descriptor's array there, with no more checks."""
    fields = {**vars(descriptor), "base": None}

    @functools.lru_cache(maxsize=16)  # The allocator keeps handing out the same few addresses.
    def rebase(address: int) -> list[Any]:
        return runner.expand(index, SimpleNamespace(**fields | {"base": Address(address)}))

    return rebase


@dataclass
class Launch:
    """A kernel whose parameters are descriptors, then pointers, then `constants`.

    Every call must bring tensors of the same dtypes, on the same device, and aligned to 16 bytes unless the
    kernel lists them in `do_not_specialize`. Those that were None on the first call must stay None.
    """

    kernel: Any
    programs: int
    pointers: Sequence[Pointer]
    constants: Mapping[str, Any]
    options: Mapping[str, Any]
    descriptors: Sequence[Descriptor] = ()
    compiled: Callable[[Tensors], None] | None = None

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        if self.compiled is not None:
            self.compiled(tensors)
            return
        descriptors = [build(start.view(tensors)) for start, build in self.descriptors]
        pointers = [pointer.view(tensors) for pointer in self.pointers]
        with FIRST_LAUNCH:
            # Triton's default for fusing multiplies and adds differs between releases.
            binary = self.kernel[(self.programs,)](
                *descriptors, *pointers, **self.constants, **self.options, enable_fp_fusion=True
            )
            if binary is not None:  # The interpreter compiles nothing.
                self.compiled = self.bind(binary, descriptors)

    def bind(self, binary: Any, descriptors: Sequence[Any]) -> Callable[[Tensors], None]:
        """A function that runs `binary` on other tensors. It keeps no tensor alive."""
        runner = make_runner(binary, self.programs)
        arrays = [
            (start.tensor, start.offset, rebaser(runner, index, descriptors[index]))
            for index, (start, _) in enumerate(self.descriptors)
        ]
        places = [(pointer.tensor, pointer.offset) for pointer in self.pointers]
        constants = [self.constants[name] for name in self.kernel.arg_names[len(arrays) + len(places) :]]

        def launch(tensors: Tensors) -> None:
            bases = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
            arguments = []
            for index, offset, rebase in arrays:
                arguments += rebase(bases[index] + offset)
            runner.run(arguments + [bases[index] + offset for index, offset in places] + constants)

        return launch


# ================================================ tables.py =================================================
# The scratch tables that the packing kernel fills on every call, and that the passes read.


MASK_RUN = 32
"""Tiles of the mask that a program packs at a time."""
MASK_SHARES = 512
"""The most programs that share the packing of the mask."""


class Tables(NamedTuple):
    """Where each table lies in their buffer."""

    # [projection_rows, padded_dim]. Runs of TILE value rows and their TILE gate rows, for left and then for
    # right; after them the output gate. The first LayerNorm's weight is folded in.
    projection: Pointer
    bias: Pointer  # [projection_rows]: with the first LayerNorm's bias projected into it
    output: Pointer  # [padded_dim, padded_hidden]: the output projection
    output_affine: Pointer  # [2, padded_dim]: what undoes the scaling of its rows, and its bias
    # [3, padded_hidden]: what undoes the scaling of left and right; the second LayerNorm's weight and bias.
    # If the output gate comes last, those two are folded into the output projection instead.
    product_affine: Pointer
    mask: Pointer  # [mask_tiles, TILE]
    mask_peaks: Pointer  # [MASK_SHARES]: the largest magnitude in each program's share of the mask
    mask_unit: Pointer  # [1]: what undoes the scaling of the mask. The projection writes this and the next.
    next_tile: Pointer  # [1]: the counter from which the Hopper finish deals out its tiles
    end: Pointer


def mask_shares(problem: Problem) -> int:
    return min(ceil_div(problem.mask_tiles, MASK_RUN), MASK_SHARES)


def lay_out_tables(problem: Problem, tensor: int) -> Tables:
    """The tables of a buffer that is a launch's `tensor`-th."""
    rows, dim, hidden = problem.projection_rows, problem.padded_dim, problem.padded_hidden
    contents = (
        (rows * dim, problem.operand),
        (rows, torch.float32),
        (dim * hidden, problem.operand),
        (2 * dim, torch.float32),
        (3 * hidden, torch.float32),
        (problem.mask_tiles * TILE, torch.float32),
        (MASK_SHARES, torch.float32),
        (1, torch.float32),
        (1, torch.int32),
        (0, torch.uint8),
    )
    offsets = accumulate((round_up(count * dtype.itemsize, 1024) for count, dtype in contents), initial=0)
    return Tables(*(Pointer(tensor, at, dtype) for at, (_, dtype) in zip(offsets, contents, strict=False)))


def window_tables(problem: Problem, tensor: int) -> Tables:
    """The same from the problem's first side and from the corner of its window."""
    tables, window = lay_out_tables(problem, tensor), problem.window
    row = 2 * problem.padded_hidden * problem.sides.start
    return tables._replace(
        projection=tables.projection.plus(row * problem.padded_dim),
        bias=tables.bias.plus(row),
        mask=tables.mask.plus(window.row * round_up(problem.n, TILE) + window.column),
    )


def corner_of(problem: Problem, tensor: int, dtype: torch.dtype) -> Pointer:
    """The corner of the window in x or y, which is a launch's `tensor`-th."""
    row, column, *_ = problem.window
    return Pointer(tensor, 0, dtype).plus((row * problem.n + column) * problem.dim)


def extents(problem: Problem) -> dict[str, int]:
    """The arguments from which a kernel finds its positions in x."""
    return {"n": problem.n, "rows": problem.window.rows, "columns": problem.window.columns}


def channel_of(problem: Problem, tensor: int, channel: int) -> Pointer:
    """A channel of the planes that are a launch's `tensor`-th."""
    return Pointer(tensor, 0, problem.operand).plus(channel * problem.planes.strides[1])


# ================================================= tiles.py =================================================
# Which kernel serves each pass, and with what tiles: rules measured on an H100, with no run-time tuning.


KIB = 1024
BLOCK_BYTES = 8 * KIB  # 64 by 64 in float16
HOPPER_SHARED = 227 * KIB - 512  # less the projection's barriers; the finish has twice as many
CUBLAS_ABOVE = 128
"""Up to this length our contraction is as quick as cuBLAS's on the GPU, and quicker to launch."""


@dataclass(frozen=True)
class ProjectTiles:
    positions: int
    channels: int
    chunk: int  # columns of x in one product
    warps: int
    stages: int = 1


@dataclass(frozen=True)
class ProjectRings:
    """How the Hopper projection spends its shared memory."""

    warpgroups: int  # that multiply
    piece_rows: int  # positions in a piece of x
    pieces: int
    weight_slots: int  # of 128 rows by 64 columns
    staging: int  # blocks on their way out, for each warpgroup


@dataclass(frozen=True)
class ContractTiles:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


@dataclass(frozen=True)
class FinishTiles:
    positions: int
    outputs: int
    warps: int


@dataclass(frozen=True)
class FinishRings:
    """How the Hopper finish spends its shared memory, in blocks for each warpgroup."""

    plane_slots: int  # for the product, and then any stored gate
    x_slots: int  # if the gate is computed from x
    staging: int


@dataclass(frozen=True)
class Choice:
    problem: Problem  # with `regate` decided
    pack_rows: int
    project: ProjectTiles | ProjectRings
    contract: ContractTiles
    cublas: bool
    finish: FinishTiles | FinishRings


def choose(problem: Problem, support: Support) -> Choice:
    hopper = support.family == "hopper" and not hopper_obstacle(problem)
    if hopper:
        # A narrow x costs no more to read again than the gate does to write and read.
        problem = replace(problem, regate=problem.dim <= 128 and problem.hidden in (64, 128))
    return Choice(
        problem,
        pack_rows=TILE if support.family == "interpreter" else 4,
        project=project_rings(problem) if hopper else project_tiles(problem, support),
        contract=contract_tiles(problem),
        # Whether torch.bmm keeps to float32 depends on a global setting.
        cublas=problem.n > CUBLAS_ABOVE and support.family != "interpreter" and not problem.variant.ieee,
        finish=(finish_rings(problem) if hopper else None) or finish_tiles(problem),
    )


def hopper_obstacle(problem: Problem) -> str:
    """Why the Hopper kernels cannot serve a problem, if they cannot."""
    if problem.variant.ieee:
        return "the Hopper kernels have no full float32 mode"
    if torch.float64 in (problem.dtype, problem.variant.output):
        return "the Hopper kernels take no float64"
    if problem.dim % 64 or problem.dim > 384:  # A tile of x has to fit a warpgroup's registers.
        return f"the Hopper kernels need a dim that is a multiple of 64 up to 384, not {problem.dim}"
    return ""


def project_rings(problem: Problem) -> ProjectRings:
    chunks, row_bytes = problem.dim // 64, problem.dim * problem.dtype.itemsize
    steps = ceil_div(2 * problem.operand_channels + problem.stored_gates, 128)
    warpgroups = 3 if chunks <= 2 else 2  # as many as have the registers
    piece_rows = 64 if chunks == 1 else 32 if row_bytes <= 512 else 16
    pieces = max(2, min(4, 32 * KIB // (piece_rows * row_bytes)))
    free = HOPPER_SHARED - steps * 512 - pieces * piece_rows * row_bytes - (chunks + warpgroups) * BLOCK_BYTES
    weight_slots = min(steps * chunks, free // (2 * BLOCK_BYTES))  # A deep ring matters most.
    spare = free - weight_slots * 2 * BLOCK_BYTES >= warpgroups * BLOCK_BYTES
    return ProjectRings(warpgroups, piece_rows, pieces, weight_slots, staging=2 if spare else 1)


def finish_rings(problem: Problem) -> FinishRings | None:
    """None unless the weights fit in shared memory, and a tile of the product in registers."""
    dim, hidden, gates = problem.dim, problem.hidden, problem.gates if problem.regate else 0
    if hidden % 64 or hidden > 256:
        return None
    free = HOPPER_SHARED - 512 - 2 * dim * (hidden + gates) - 4 * (2 * dim + 3 * hidden + gates)
    x_bytes, y_bytes = (64 * 64 * dtype.itemsize for dtype in (problem.dtype, problem.variant.output))
    if problem.regate:
        options = [(2, 2, 2), (2, 1, 2), (2, 2, 1), (1, 1, 2), (1, 1, 1)]
    else:  # More loads in flight only get in the way of the stores where the output is wide.
        options = [] if dim > 2 * hidden else [(4, 0, 2), (4, 0, 1), (3, 0, 1)]
        options += [(2, 0, 2), (2, 0, 1)]
    for slots, x_slots, staging in options:
        if 2 * (slots * BLOCK_BYTES + x_slots * x_bytes + staging * y_bytes) <= free:
            return FinishRings(slots, x_slots, staging)
    return None


def project_tiles(problem: Problem, support: Support) -> ProjectTiles:
    dim = problem.padded_dim
    chunk = 64 if dim % 128 else 128
    roomy = support.shared_memory >= 160 * KIB
    if problem.variant.ieee:
        return ProjectTiles(32 if dim <= 256 else 16, 32, 64, warps=4)
    if dim <= 128:
        return ProjectTiles(64, 64, chunk, warps=4, stages=2 if roomy else 1)
    if dim <= 768 and roomy:
        return ProjectTiles(64, 64 if problem.stored_gates % 128 else 128, chunk, warps=8)
    return ProjectTiles(32 if dim <= 512 or roomy else 16, 64, chunk, warps=4)


def contract_tiles(problem: Problem) -> ContractTiles:
    if problem.variant.ieee:
        return ContractTiles(64, 64, 32, warps=4, stages=2)
    if problem.n <= CUBLAS_ABOVE:
        return ContractTiles(64, 64, 64, warps=4, stages=3)
    return ContractTiles(128, 128, 64, warps=4, stages=3)


def finish_tiles(problem: Problem) -> FinishTiles:
    row_bytes = problem.padded_hidden * problem.operand.itemsize
    if row_bytes <= 256:
        return FinishTiles(64, 64, warps=8)
    return FinishTiles(32, 32, warps=4) if row_bytes <= 512 else FinishTiles(16, 16, warps=4)


# ============================================ kernels/common.py =============================================
# Small pieces that the kernels share.


# Compiled kernels can read only globals that are constexprs, and the interpreter mishandles those.
constant = (lambda value: value) if interpreting() else tl.constexpr
BLOCK = constant(TILE)
PEAKS = constant(MASK_SHARES)
HALF_RANGE = 2.0**15
"""Scaled values stay under this: half of float16's range, which leaves room for rounding."""
CEILING = constant(HALF_RANGE)  # It is also what the output gate holds when fully open.


@triton.jit
def unit_above(magnitude: tl.tensor) -> tl.tensor:
    """The least power of two that is at least `magnitude`, kept within 2^-100 and 2^100."""
    bits = magnitude.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    bits = tl.minimum(tl.maximum(bits, (127 - 100) << 23), (127 + 100) << 23)
    return ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def invert_unit(unit: tl.tensor) -> tl.tensor:
    """The exact reciprocal of a power of two."""
    return (0x7F000000 - unit.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def gated(value: tl.tensor, logit: tl.tensor) -> tl.tensor:
    """value * sigmoid(v), where logit is -v / ln 2: gate weights are packed with that factor."""
    return value / (1.0 + tl.exp2(logit))


@triton.jit
def packed_row(channel: tl.tensor) -> tl.tensor:
    return channel + channel // BLOCK * BLOCK


@triton.jit
def padded(columns: tl.tensor) -> tl.tensor:
    return (columns + (BLOCK - 1)) // BLOCK * BLOCK


@triton.jit
def locate(tile: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """A tile's line (batch element * rows + row), its first column, and its row and offset in the planes."""
    row_tiles = (columns + (BLOCK - 1)) // BLOCK
    line = tile // row_tiles
    column = (tile - line * row_tiles) * BLOCK
    element = line // rows
    return line, column, line - element * rows, element * row_tiles * BLOCK + column


@triton.jit
def normalise(
    x: tl.tensor, real: tl.tensor, eps: tl.tensor, dtype: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tuple:
    """LayerNorm without weight or bias of the rows at pointers `x`, as a tuple of [rows, CHUNK] pieces.

    Moments are taken about the row's first element. That is exact for a constant row, and a large offset
    cancels before anything is squared.
    """
    CHUNKS: tl.constexpr = (DIM + CHUNK - 1) // CHUNK
    origin = tl.load(x, real, 0.0).to(tl.float32)[:, None]
    pieces: tl.tuple = ()
    for chunk in tl.static_range(CHUNKS):
        columns = chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
        piece = tl.load(x[:, None] + columns, real[:, None] & (columns < DIM), 0.0).to(tl.float32) - origin
        if (chunk + 1) * CHUNK > DIM:
            piece = tl.where(columns < DIM, piece, 0.0)
        pieces = pieces + (piece,)
    total = pieces[0]
    squares = pieces[0] * pieces[0]
    for chunk in tl.static_range(1, CHUNKS):
        total += pieces[chunk]
        squares += pieces[chunk] * pieces[chunk]
    scale, shift = standardise(tl.sum(total, 1), tl.sum(squares, 1), eps, DIM)
    normed: tl.tuple = ()
    for chunk in tl.static_range(CHUNKS):
        normed = normed + ((pieces[chunk] * scale[:, None] + shift[:, None]).to(dtype),)
    return normed


@triton.jit
def standardise(total: tl.tensor, squares: tl.tensor, eps: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """The scale and shift that give values with these sums zero mean and unit variance."""
    mean = total * (1.0 / COUNT)
    scale = tl.rsqrt(squares * (1.0 / COUNT) - mean * mean + eps)
    return scale, -mean * scale


# ============================================= kernels/pack.py ==============================================
# Pass 0: fold, scale and round the weights to float16, and copy the mask to the planes' layout.
#
# Every scale is a power of two, taken from a bound that holds for any x. docs/accuracy.md has the argument.


RUN = constant(MASK_RUN)
TO_LOGIT = constant(-1 / math.log(2))


@triton.jit
def load_rows(
    matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    inside = (rows < ROWS)[:, None] & (columns < COLUMNS)[None, :]
    return tl.load(matrix + rows[:, None] * COLUMNS + columns[None, :], inside, 0.0).to(tl.float32)


@triton.jit
def load_vector(vector: tl.tensor, indices: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    if vector is None:
        values = tl.zeros(indices.shape, tl.float32)
    else:
        values = tl.load(vector + indices, indices < LENGTH, 0.0).to(tl.float32)
    return values


@triton.jit
def fold(
    matrix: tl.tensor, bias: tl.tensor, norm: tl.tuple, rows: tl.tensor, ROWS: tl.constexpr, DIM: tl.constexpr
) -> tl.tuple:
    """Rows of a projection, with the affine step of the LayerNorm before it folded in: (weight, bias, reach).

    A normalised row is no longer than sqrt(DIM), so every output lies within `reach` of the bias. The
    extra 1% covers rounding both to float16.
    """
    gamma, beta, columns = norm
    weight = load_rows(matrix, rows, columns, ROWS, DIM)
    offset = load_vector(bias, rows, ROWS) + tl.sum(weight * beta[None, :], 1)
    weight *= gamma[None, :]
    unit = unit_above(tl.max(tl.abs(weight), 1))
    small = weight * invert_unit(unit)[:, None]  # The squares of the weights themselves could overflow.
    return weight, offset, tl.sqrt(1.01 * DIM * tl.sum(small * small, 1)) * unit


@triton.jit
def store_rows(
    tables: tl.tuple, rows: tl.tensor, folded: tl.tuple, scale: tl.tensor, PADDED_DIM: tl.constexpr
) -> None:
    projection, bias, columns = tables
    pointers = projection + rows[:, None] * PADDED_DIM + columns[None, :]
    tl.store(pointers, folded[0] * scale[:, None], (columns < PADDED_DIM)[None, :])
    tl.store(bias + rows, folded[1] * scale)


@triton.jit
def store_gate(tables: tl.tuple, rows: tl.tensor, folded: tl.tuple, PADDED_DIM: tl.constexpr) -> tl.tensor:
    """Pack a gate, and return the most that it can open.

    A gate with weights beyond float16's range is a step function, and stays one when scaled down to fit.
    """
    scale = TO_LOGIT * tl.minimum(invert_unit(unit_above(tl.max(tl.abs(folded[0]), 1))) * CEILING, 1.0)
    store_rows(tables, rows, folded, scale, PADDED_DIM)
    return gated(1.0, (folded[1] + folded[2]) * scale)


@triton.jit
def store_operand(
    tables: tl.tuple,
    rows: tl.tensor,
    value: tl.tuple,
    gate: tl.tuple,
    limit: tl.tensor,
    PADDED_DIM: tl.constexpr,
) -> tl.tensor:
    """Pack left or right so that its planes stay within `limit`, and return the unit they are in."""
    opening = store_gate(tables, rows + BLOCK, gate, PADDED_DIM)
    # The floor keeps the weights themselves in range when they make up for a gate that is nearly shut.
    unit = unit_above((tl.abs(value[1]) + value[2]) * tl.maximum(opening / limit, 1.0 / CEILING))
    store_rows(tables, rows, value, invert_unit(unit), PADDED_DIM)
    return unit


@triton.jit
def pack_mask(
    mask: tl.tensor,
    strides: tl.tuple,
    packed: tl.tensor,
    share: tl.tensor,
    shares: tl.tensor,
    sizes: tl.tuple,
) -> tl.tensor:
    """Copy every `shares`-th run of tiles as float32, and return the largest finite magnitude in them."""
    n, height, row_tiles, tiles = sizes
    peak = tl.zeros([RUN, BLOCK], tl.float32)
    first = share * RUN
    while first < tiles:
        tile = first + tl.arange(0, RUN)[:, None]
        row = tile // row_tiles
        column = (tile % row_tiles) * BLOCK + tl.arange(0, BLOCK)[None, :]
        real = (tile < tiles) & (column < n)
        if mask is None:
            values = real.to(tl.float32)
        else:
            source = (row // height).to(tl.int64) * strides[0] + (row % height).to(tl.int64) * strides[1]
            values = tl.load(mask + source + column.to(tl.int64) * strides[2], real, 0).to(tl.float32)
        tl.store(packed + tile * BLOCK + tl.arange(0, BLOCK)[None, :], values, tile < tiles)
        peak = tl.maximum(peak, tl.where(tl.abs(values) < float("inf"), tl.abs(values), 0.0))
        first += shares * RUN
    return tl.max(peak)


@triton.jit(
    do_not_specialize=[
        *Weights._fields,
        *("mask", "batch_stride", "row_stride", "column_stride", "n", "height", "row_tiles", "tiles"),
    ]
)
def pack_kernel(
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    left: tl.tensor,
    left_gate: tl.tensor,
    right: tl.tensor,
    right_gate: tl.tensor,
    out_gate: tl.tensor,
    out_norm_weight: tl.tensor,
    out_norm_bias: tl.tensor,
    out: tl.tensor,
    left_bias: tl.tensor,
    left_gate_bias: tl.tensor,
    right_bias: tl.tensor,
    right_gate_bias: tl.tensor,
    out_gate_bias: tl.tensor,
    out_bias: tl.tensor,
    mask: tl.tensor,
    projection: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    output_affine: tl.tensor,
    product_affine: tl.tensor,
    packed_mask: tl.tensor,
    mask_peaks: tl.tensor,
    batch_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    n: tl.int32,
    height: tl.int32,
    row_tiles: tl.int32,
    tiles: tl.int32,
    limit: tl.float32,
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    GATE_LAST: tl.constexpr,
    DIM_SPAN: tl.constexpr,
    HIDDEN_SPAN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each program packs ROWS rows of one part of the weights, or a share of the mask."""
    PADDED_DIM: tl.constexpr = (DIM + BLOCK - 1) // BLOCK * BLOCK
    PADDED_HIDDEN: tl.constexpr = (HIDDEN + BLOCK - 1) // BLOCK * BLOCK
    GATES: tl.constexpr = DIM if GATE_LAST else HIDDEN
    INPUT_ROWS: tl.constexpr = PADDED_HIDDEN + (GATES + 2 * BLOCK - 1) // (2 * BLOCK) * (2 * BLOCK)
    first = tl.program_id(0) * ROWS
    if first < INPUT_ROWS:
        columns = tl.arange(0, DIM_SPAN)
        norm = (load_vector(norm_weight, columns, DIM), load_vector(norm_bias, columns, DIM), columns)
        tables = (projection, bias, columns)
        if first < PADDED_HIDDEN:
            channels = first + tl.arange(0, ROWS)
            a = fold(left, left_bias, norm, channels, HIDDEN, DIM)
            a_gate = fold(left_gate, left_gate_bias, norm, channels, HIDDEN, DIM)
            b = fold(right, right_bias, norm, channels, HIDDEN, DIM)
            b_gate = fold(right_gate, right_gate_bias, norm, channels, HIDDEN, DIM)
            a_unit = store_operand(tables, packed_row(channels), a, a_gate, limit, PADDED_DIM)
            b_unit = store_operand(tables, packed_row(channels + PADDED_HIDDEN), b, b_gate, limit, PADDED_DIM)
            tl.store(product_affine + channels, a_unit * b_unit)
        else:
            gates = first - PADDED_HIDDEN + tl.arange(0, ROWS)
            gate = fold(out_gate, out_gate_bias, norm, gates, GATES, DIM)
            store_gate(tables, gates + 4 * PADDED_HIDDEN, gate, PADDED_DIM)
    elif first < INPUT_ROWS + PADDED_DIM:
        outputs = first - INPUT_ROWS + tl.arange(0, ROWS)
        hidden = tl.arange(0, HIDDEN_SPAN)
        gamma = load_vector(out_norm_weight, hidden, HIDDEN)
        beta = load_vector(out_norm_bias, hidden, HIDDEN)
        weight = load_rows(out, outputs, hidden, DIM, HIDDEN)
        inside = hidden < PADDED_HIDDEN
        # Whatever the output gate multiplies takes back its factor of CEILING.
        if GATE_LAST:
            offset = load_vector(out_bias, outputs, DIM) + tl.sum(weight * beta[None, :], 1)
            weight *= gamma[None, :]
        else:
            offset = tl.zeros([ROWS], tl.float32)
            norm_unit = unit_above((HIDDEN**0.5 * tl.abs(gamma) + tl.abs(beta)) * (1.0 / CEILING))
            weight *= norm_unit[None, :]
            if first == INPUT_ROWS:
                scale = invert_unit(norm_unit) * (1.0 / CEILING)
                tl.store(product_affine + PADDED_HIDDEN + hidden, gamma * scale, inside)
                tl.store(product_affine + 2 * PADDED_HIDDEN + hidden, beta * scale, inside)
        unit = unit_above(tl.max(tl.abs(weight), 1) * (1.0 / CEILING))
        pointers = output + outputs[:, None] * PADDED_HIDDEN + hidden[None, :]
        tl.store(pointers, weight * invert_unit(unit)[:, None], inside[None, :])
        tl.store(output_affine + outputs, unit * (1.0 / CEILING if GATE_LAST else 1.0))
        tl.store(output_affine + PADDED_DIM + outputs, offset * (1.0 / CEILING))
    else:
        share = tl.program_id(0) - (INPUT_ROWS + PADDED_DIM) // ROWS
        shares = tl.num_programs(0) - (INPUT_ROWS + PADDED_DIM) // ROWS
        strides = (batch_stride, row_stride, column_stride)
        peak = pack_mask(mask, strides, packed_mask, share, shares, (n, height, row_tiles, tiles))
        tl.store(mask_peaks + share, peak)


def point_at_weights(weights: Weights, swap: bool) -> list[Pointer]:
    """The weights where they lie, when they are a launch's first tensors."""
    pointers = {name: Pointer(index) for index, name in enumerate(Weights._fields)}
    for part in ("", "_gate", "_bias", "_gate_bias"):
        left, right = f"left{part}", f"right{part}"
        if weights.right is None and (both := getattr(weights, left)) is not None:
            pointers[right] = Pointer(pointers[left].tensor, both.nbytes // 2, both.dtype)
        if swap:
            pointers[left], pointers[right] = pointers[right], pointers[left]
    return list(pointers.values())


def plan_pack(
    problem: Problem, weights: Weights, mask_strides: Sequence[int], rows: int, swap: bool = False
) -> Launch:
    """Called with (*weights, mask, tables), for weights stored as these are. The mask may be None.

    With `swap`, right is packed first and left second.
    """
    tables = lay_out_tables(problem, len(weights) + 1)
    weight_rows = problem.projection_rows - 3 * problem.padded_hidden + problem.padded_dim
    return Launch(
        pack_kernel,
        programs=weight_rows // rows + mask_shares(problem),
        pointers=(*point_at_weights(weights, swap), Pointer(len(weights)), *tables[:7]),
        constants={
            **dict(zip(("batch_stride", "row_stride", "column_stride"), mask_strides, strict=True)),
            "n": problem.n,
            "height": problem.height,
            "row_tiles": ceil_div(problem.n, TILE),
            "tiles": problem.mask_tiles,
            "limit": math.sqrt(HALF_RANGE / problem.n),  # n products of two such values still fit.
            "DIM": problem.dim,
            "HIDDEN": problem.hidden,
            "GATE_LAST": problem.variant.gate_last,
            "DIM_SPAN": power_of_two(problem.padded_dim),
            "HIDDEN_SPAN": power_of_two(problem.padded_hidden),
            "ROWS": rows,
        },
        options={"num_warps": 4},
    )


# ============================================ kernels/project.py ============================================
# Pass 1: LayerNorm, five projections, gates and mask. Reads x once and writes channel-major planes.


@triton.jit
def project_rows(normed: tl.tuple, weights: tl.tensor, bias: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """[rows, positions]: some rows of the packed projection against the chunks of normalised x."""
    CHUNK: tl.constexpr = normed[0].shape[1]
    total = tl.zeros([rows.shape[0], normed[0].shape[0]], tl.float32)
    for chunk in tl.static_range(len(normed)):
        columns = chunk * CHUNK + tl.arange(0, CHUNK)
        weight = tl.load(weights + rows[:, None] * (len(normed) * CHUNK) + columns[None, :])
        total = tl.dot(weight, tl.trans(normed[chunk]), total, input_precision="ieee")
    return total + tl.load(bias + rows)[:, None]


@triton.jit(do_not_specialize=["n", "rows", "columns", "shares"])
def project_kernel(
    x: tl.tensor,
    planes: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    mask_peaks: tl.tensor,
    mask_unit: tl.tensor,
    next_tile: tl.tensor,
    n: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    row_stride: tl.int64,
    channel_stride: tl.int64,
    shares: tl.int32,
    eps: tl.float32,
    DIM: tl.constexpr,
    OPERANDS: tl.constexpr,
    GATES: tl.constexpr,
    CHUNK: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    start = tl.program_id(0) * POSITIONS
    line, column, row, offset = locate(start // BLOCK, rows, columns)
    steps = start % BLOCK + tl.arange(0, POSITIONS)
    x += (line.to(tl.int64) * n + column + steps) * DIM
    normed = normalise(x, column + steps < columns, eps, planes.dtype.element_ty, DIM, CHUNK)
    unit = unit_above(tl.max(tl.load(mask_peaks + tl.arange(0, PEAKS), tl.arange(0, PEAKS) < shares, 0.0)))
    if tl.program_id(0) == 0:
        tl.store(mask_unit, unit)
        tl.store(next_tile, 0)
    keep = tl.load(mask + line * padded(n) + column + steps) * invert_unit(unit)
    planes += row.to(tl.int64) * row_stride + offset + steps[None, :]

    for first in range(0, OPERANDS, CHANNELS):  # left, then right
        channels = first + tl.arange(0, CHANNELS)
        value = project_rows(normed, weights, bias, packed_row(channels))
        logit = project_rows(normed, weights, bias, packed_row(channels) + BLOCK)
        tl.store(
            planes + channels.to(tl.int64)[:, None] * channel_stride, gated(value * keep[None, :], logit)
        )
    for first in range(OPERANDS, OPERANDS + GATES, CHANNELS):  # the output gate
        channels = first + tl.arange(0, CHANNELS)
        logit = project_rows(normed, weights, bias, channels + OPERANDS)
        tl.store(planes + channels.to(tl.int64)[:, None] * channel_stride, gated(CEILING, logit))


def plan_project(problem: Problem, tiles: ProjectTiles) -> Launch:
    """Called with (x, tables, planes)."""
    tables = window_tables(problem, 1)
    return Launch(
        project_kernel,
        programs=problem.tiles * TILE // tiles.positions,
        pointers=(
            *(corner_of(problem, 0, problem.dtype), Pointer(2, 0, problem.operand)),
            *(
                tables.projection,
                tables.bias,
                tables.mask,
                tables.mask_peaks,
                tables.mask_unit,
                tables.next_tile,
            ),
        ),
        constants={
            **extents(problem),
            "row_stride": problem.planes.strides[0],
            "channel_stride": problem.planes.strides[1],
            "shares": mask_shares(problem),
            "eps": problem.variant.eps,
            "DIM": problem.dim,
            "OPERANDS": problem.operand_channels,
            "GATES": problem.stored_gates,
            "CHUNK": tiles.chunk,
            "POSITIONS": tiles.positions,
            "CHANNELS": tiles.channels,
        },
        options={"num_warps": tiles.warps, "num_stages": tiles.stages},
    )


# =========================================== kernels/contract.py ============================================
# Pass 2: one matrix product for each channel and batch element.


class Stack(NamedTuple):
    """Matrices in planes, from some element of their buffer on."""

    planes: Planes
    start: int = 0
    down: bool = False  # A product sums down their columns instead of along their rows.


class Products(NamedTuple):
    """out[i, j] sums left[i, k] * right[j, k] over k, with the indices of a stack that is `down` swapped.

    The padding of each row must be zeros. So must the spare rows, if just one of the stacks is `down`.
    """

    left: Stack
    right: Stack
    out: Stack
    channels: int
    batch: int
    rows: int
    columns: int
    depth: int

    def strides(self, stack: Stack) -> tuple[int, int]:
        """To the next matrix, of the next batch element or failing that the next channel; to the next row."""
        return stack.planes.strides[1] // self.batch, stack.planes.strides[0]


Contract = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]
"""Called with the buffers that hold left, right and out, each at the start of its storage."""


@triton.jit
def load_lines(
    matrix: tl.tensor, stride: tl.tensor, lines: tl.tensor, k: tl.tensor, sizes: tl.tuple, DOWN: tl.constexpr
) -> tl.tensor:
    count, depth = sizes
    if DOWN:
        values = tl.load(matrix + k.to(tl.int64) * stride + lines, (k < depth) & (lines < padded(count)), 0.0)
    else:
        values = tl.load(matrix + lines.to(tl.int64) * stride + k, lines < count, 0.0)
    return values


@triton.jit(do_not_specialize=["rows", "columns", "depth", "steps"])
def contract_kernel(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    depth: tl.int32,
    steps: tl.int32,
    left_step: tl.int64,
    left_stride: tl.int64,
    right_step: tl.int64,
    right_stride: tl.int64,
    out_step: tl.int64,
    out_stride: tl.int64,
    LEFT_DOWN: tl.constexpr,
    RIGHT_DOWN: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    matrix = (tl.program_id(0) // (down * across)).to(tl.int64)
    left += matrix * left_step
    right += matrix * right_step
    i = tl.program_id(0) // across % down * ROWS + tl.arange(0, ROWS)[:, None]
    j = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(steps):
        k = step * DEPTH + tl.arange(0, DEPTH)
        a = load_lines(left, left_stride, i, k[None, :], (rows, depth), LEFT_DOWN)
        b = load_lines(right, right_stride, j, k[:, None], (columns, depth), RIGHT_DOWN)
        total = tl.dot(a, b, total, input_precision=PRECISION)
    tl.store(
        out + matrix * out_step + i.to(tl.int64) * out_stride + j, total, (i < rows) & (j < padded(columns))
    )


def loop_count(count: int) -> object:
    """Before Triton 3.7, the interpreter cannot loop up to an ordinary argument under NumPy 2.4."""
    return tl.constexpr(count) if interpreting() else count


def plan_contract(
    products: Products, dtype: torch.dtype, tiles: ContractTiles, precision: Literal["ieee", "tf32"] = "ieee"
) -> Launch:
    """A `Contract` on our own kernel. `precision` matters only for float32."""
    stacks = dict(zip(("left", "right", "out"), products[:3], strict=True))
    per_matrix = ceil_div(products.rows, tiles.rows) * ceil_div(products.columns, tiles.columns)
    return Launch(
        contract_kernel,
        programs=products.channels * products.batch * per_matrix,
        pointers=[Pointer(index, 0, dtype).plus(stack.start) for index, stack in enumerate(stacks.values())],
        constants={
            "rows": products.rows,
            "columns": products.columns,
            "depth": products.depth,
            "steps": loop_count(ceil_div(products.depth, tiles.depth)),
            **{f"{name}_step": products.strides(stack)[0] for name, stack in stacks.items()},
            **{f"{name}_stride": products.strides(stack)[1] for name, stack in stacks.items()},
            "LEFT_DOWN": products.left.down,
            "RIGHT_DOWN": products.right.down,
            "PRECISION": precision,
            "ROWS": tiles.rows,
            "COLUMNS": tiles.columns,
            "DEPTH": tiles.depth,
        },
        options={"num_warps": tiles.warps, "num_stages": tiles.stages},
    )


def plan_cublas(products: Products, otherwise: Contract) -> Contract:
    """The same through torch.bmm, unless the user has told that to accumulate in float16."""
    count, rows, columns = products.channels * products.batch, *(round_up(size, 8) for size in products[5:7])
    # A sum down both stacks must stop short of the spare rows.
    depth = products.depth if products.left.down and products.right.down else round_up(products.depth, 8)

    def view(
        stack: Stack, height: int, width: int, turned: bool
    ) -> tuple[tuple[int, ...], tuple[int, ...], int]:
        step, stride = products.strides(stack)
        strides = (step, 1, stride) if turned else (step, stride, 1)
        return (count, height, width), strides, stack.start

    a = view(products.left, rows, depth, products.left.down)
    b = view(products.right, depth, columns, not products.right.down)
    c = view(products.out, rows, columns, False)
    settings = torch.backends.cuda.matmul

    def contract(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
        if settings.allow_fp16_accumulation:
            otherwise(left, right, out)
        else:
            torch.bmm(left.as_strided(*a), right.as_strided(*b), out=out.as_strided(*c))

    return contract


# ============================================ kernels/finish.py =============================================
# Pass 3: LayerNorm over the channels, output gate and output projection.


@triton.jit(do_not_specialize=["n", "rows", "columns"])
def finish_kernel(
    product: tl.tensor,
    gate: tl.tensor,
    y: tl.tensor,
    weights: tl.tensor,
    output_affine: tl.tensor,
    product_affine: tl.tensor,
    mask_unit: tl.tensor,
    n: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    product_stride: tl.int64,
    gate_stride: tl.int64,
    product_channel_stride: tl.int64,
    gate_channel_stride: tl.int64,
    eps: tl.float32,
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    HIDDEN_SPAN: tl.constexpr,
    GATE_LAST: tl.constexpr,
    ADD: tl.constexpr,
    POSITIONS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    PADDED_DIM: tl.constexpr = (DIM + BLOCK - 1) // BLOCK * BLOCK
    PADDED_HIDDEN: tl.constexpr = (HIDDEN + BLOCK - 1) // BLOCK * BLOCK
    start = tl.program_id(0) * POSITIONS
    line, column, row, offset = locate(start // BLOCK, rows, columns)
    steps = start % BLOCK + tl.arange(0, POSITIONS)
    product += row.to(tl.int64) * product_stride + offset + steps[:, None]
    gate += row.to(tl.int64) * gate_stride + offset + steps[:, None]
    hidden = tl.arange(0, HIDDEN_SPAN)
    used = hidden < HIDDEN
    channels = hidden.to(tl.int64)[None, :]

    # Positions in the padding may hold anything. Each row of the tile keeps to itself, and is not stored.
    z = tl.load(product + channels * product_channel_stride, used[None, :], 0.0).to(tl.float32)
    if not GATE_LAST:
        opening = tl.load(gate + channels * gate_channel_stride, used[None, :], 0.0)
    unit = tl.load(mask_unit)
    z *= (tl.load(product_affine + hidden, used, 0.0) * unit * unit)[None, :]
    z -= tl.sum(z, 1)[:, None] * (1.0 / HIDDEN)
    if HIDDEN < HIDDEN_SPAN:
        z = tl.where(used[None, :], z, 0.0)
    z *= tl.rsqrt(tl.sum(z * z, 1)[:, None] * (1.0 / HIDDEN) + eps)
    if not GATE_LAST:
        z *= tl.load(product_affine + PADDED_HIDDEN + hidden, used, 0.0)[None, :]
        z += tl.load(product_affine + 2 * PADDED_HIDDEN + hidden, used, 0.0)[None, :]
        z *= opening.to(tl.float32)
    operand = z.to(weights.dtype.element_ty)

    y += (line.to(tl.int64) * n + column + steps[:, None]) * DIM
    for first in range(0, DIM, OUTPUTS):
        outputs = first + tl.arange(0, OUTPUTS)
        places = outputs[None, :] * PADDED_HIDDEN + hidden[:, None]
        weight = tl.load(weights + places, (hidden < PADDED_HIDDEN)[:, None], 0.0)
        update = tl.dot(operand, weight, input_precision="ieee") * tl.load(output_affine + outputs)[None, :]
        if GATE_LAST:
            update += tl.load(output_affine + PADDED_DIM + outputs)[None, :]
            update *= tl.load(gate + outputs.to(tl.int64)[None, :] * gate_channel_stride).to(tl.float32)
        real = (column + steps < columns)[:, None] & (outputs < DIM)[None, :]
        if ADD:
            update += tl.load(y + outputs[None, :], real).to(tl.float32)
            tl.debug_barrier()  # Several threads may read an element that one of them writes.
        tl.store(y + outputs[None, :], update, real)


def plan_finish(problem: Problem, tiles: FinishTiles) -> Launch:
    """Called with (product, planes, tables, y). To add, y is x."""
    tables = lay_out_tables(problem, 2)
    return Launch(
        finish_kernel,
        programs=problem.tiles * TILE // tiles.positions,
        pointers=(
            *(Pointer(0, 0, problem.operand), channel_of(problem, 1, problem.operand_channels)),
            corner_of(problem, 3, problem.variant.output),
            *(tables.output, tables.output_affine, tables.product_affine, tables.mask_unit),
        ),
        constants={
            **extents(problem),
            "product_stride": problem.product.strides[0],
            "gate_stride": problem.planes.strides[0],
            "product_channel_stride": problem.product.strides[1],
            "gate_channel_stride": problem.planes.strides[1],
            "eps": problem.variant.eps,
            "DIM": problem.dim,
            "HIDDEN": problem.hidden,
            "HIDDEN_SPAN": power_of_two(problem.padded_hidden),
            "GATE_LAST": problem.variant.gate_last,
            "ADD": problem.variant.add,
            "POSITIONS": tiles.positions,
            "OUTPUTS": tiles.outputs,
        },
        options={"num_warps": tiles.warps, "num_stages": 1},
    )


# ========================================= kernels/hopper/gluon.py ==========================================
# Gluon's names, which drift between Triton releases.

if has_gluon():
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia import hopper
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    async_load = (
        getattr(hopper.async_copy, "async_load", None) or hopper.async_copy.async_copy_global_to_shared
    )
    sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
    tma_load = getattr(hopper.tma, "async_load", None) or hopper.tma.async_copy_global_to_shared
    tma_store = getattr(hopper.tma, "async_store", None) or hopper.tma.async_copy_shared_to_global


# ======================================= kernels/hopper/arithmetic.py =======================================
# The LayerNorm and the sigmoid of the Hopper kernels.

if has_gluon():

    @gluon.jit
    def approximate(INSTRUCTION: gl.constexpr, values: gl.tensor) -> gl.tensor:
        return gl.inline_asm_elementwise(
            INSTRUCTION, "=r,r", [values], dtype=gl.float32, is_pure=True, pack=1
        )

    @gluon.jit
    def fast_sigmoid(logit: gl.tensor, SCALE: gl.constexpr) -> gl.tensor:
        """SCALE * sigmoid(v), where logit is -v / ln 2. Unlike tanh.approx, it suits a gate nearly shut."""
        odds = approximate("ex2.approx.ftz.f32 $0, $1;", logit)
        return approximate("rcp.approx.ftz.f32 $0, $1;", odds * (1.0 / SCALE) + 1.0 / SCALE)

    @gluon.jit
    def normalise_chunks(chunks: gl.tuple, eps: gl.tensor) -> gl.tuple:
        """LayerNorm without weight or bias, of float32 rows that are held as chunks of 64 columns.

        Moments are taken about one of the row's elements. That is exact for a constant row, and a large offset
        cancels before anything is squared.
        """
        origin = gl.max(chunks[0], 1)[:, None]
        centred: gl.tuple = ()
        for chunk in gl.static_range(len(chunks)):
            centred = centred + (chunks[chunk] - origin,)
        if len(chunks) > 2 and chunks[0].shape[0] == 64:  # There are no registers for two more such chunks.
            total = gl.sum(centred[0], 1)
            squares = gl.sum(centred[0] * centred[0], 1)
            for chunk in gl.static_range(1, len(chunks)):
                total += gl.sum(centred[chunk], 1)
                squares += gl.sum(centred[chunk] * centred[chunk], 1)
        else:
            sums = centred[0]
            products = centred[0] * centred[0]
            for chunk in gl.static_range(1, len(chunks)):
                sums += centred[chunk]
                products += centred[chunk] * centred[chunk]
            total = gl.sum(sums, 1)
            squares = gl.sum(products, 1)
        scale, shift = standardise(total, squares, eps, 64 * len(chunks))
        normed: gl.tuple = ()
        for chunk in gl.static_range(len(chunks)):
            normed = normed + (centred[chunk] * scale[:, None] + shift[:, None],)
        return normed


# ========================================= kernels/hopper/memory.py =========================================
# How the Hopper kernels move blocks through shared memory: barriers, rings and descriptors.

if has_gluon():

    @gluon.jit
    def await_last_kernel() -> None:
        """A kernel launched with `launch_pdl` may start while the one before it is ending."""
        gl.inline_asm_elementwise(
            "griddepcontrol.wait; // $0", "=r", [], dtype=gl.int32, is_pure=False, pack=1
        )

    @gluon.jit
    def admit_next_kernel() -> None:
        """Let such a kernel have each processor as soon as this one leaves it."""
        text: gl.constexpr = "griddepcontrol.launch_dependents; // $0"
        gl.inline_asm_elementwise(text, "=r", [], dtype=gl.int32, is_pure=False, pack=1)

    @gluon.jit
    def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
        barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], hopper.mbarrier.MBarrierLayout())
        for index in gl.static_range(COUNT):
            hopper.mbarrier.init(barriers.index(index), count=ARRIVALS)
        return barriers

    @gluon.jit
    def signal(barrier: gl.shared_memory_descriptor) -> None:
        sync_warps()  # One thread arrives for all of the role's warps.
        hopper.mbarrier.arrive(barrier)

    @gluon.jit
    def make_ring(slots: gl.shared_memory_descriptor, READERS: gl.constexpr) -> gl.tuple:
        """(slots, ready, empty). Every reader must wait for every use of the ring, in order."""
        return slots, make_barriers(slots.shape[0], 1), make_barriers(slots.shape[0], READERS)

    @gluon.jit
    def place_in_ring(use: gl.tensor, SLOTS: gl.constexpr) -> gl.tuple:
        use &= 0x7FFFFFFF  # Dividing is quicker when the compiler can see that it is not negative.
        return use % SLOTS, use // SLOTS & 1

    @gluon.jit
    def await_empty(ring: gl.tuple, use: gl.tensor) -> gl.tuple:
        """The slot for a ring's `use`-th block once it is free, and the barrier that says that it is full."""
        slots, ready, empty = ring
        slot, phase = place_in_ring(use, slots.shape[0])
        hopper.mbarrier.wait(empty.index(slot), phase ^ 1)
        return slots.index(slot), ready.index(slot)

    @gluon.jit
    def await_ready(ring: gl.tuple, use: gl.tensor) -> gl.tuple:
        """The slot of a ring's `use`-th block once it is full, and the barrier that says that it is free."""
        slots, ready, empty = ring
        slot, phase = place_in_ring(use, slots.shape[0])
        hopper.mbarrier.wait(ready.index(slot), phase)
        return slots.index(slot), empty.index(slot)

    @gluon.jit
    def fill(ring: gl.tuple, use: gl.tensor, source: hopper.tma.tensor_descriptor, corner: gl.tuple) -> None:
        slot, ready = await_empty(ring, use)
        hopper.mbarrier.expect(ready, source.block_type.nbytes)
        tma_load(source, corner, ready, slot)

    @gluon.jit
    def allocate_blocks(
        like: hopper.tma.tensor_descriptor, COUNT: gl.constexpr
    ) -> gl.shared_memory_descriptor:
        return gl.allocate_shared_memory(like.dtype, [COUNT, 1, 64, 64], like.layout)

    @gluon.jit
    def load_vectors(
        source: gl.tensor, COUNT: gl.constexpr, LENGTH: gl.constexpr
    ) -> gl.shared_memory_descriptor:
        """A float32 [COUNT, LENGTH] table in shared memory."""
        table = gl.allocate_shared_memory(gl.float32, [COUNT, LENGTH], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        columns = gl.arange(0, LENGTH, gl.BlockedLayout([1], [32], [4], [0]))
        rows: gl.tuple = ()
        for row in gl.static_range(COUNT):  # All the loads first, so that their latencies overlap.
            rows = rows + (gl.load(source + row * LENGTH + columns),)
        for row in gl.static_range(COUNT):
            table.index(row).store(rows[row])
        return table

    @gluon.jit
    def store_block(
        target: hopper.tma.tensor_descriptor,
        staging: gl.shared_memory_descriptor,
        stored: gl.tensor,
        values: gl.tensor,
        corner: gl.tuple,
        TRANSPOSE: gl.constexpr,
    ) -> gl.tensor:
        """Send [64, 64] values out through the next staging block. `stored` counts them, and is returned."""
        values = values.to(staging.dtype)
        block = staging.index(stored % staging.shape[0])
        hopper.tma.store_wait(staging.shape[0] - 1)
        sync_warps()  # Only the thread that issued the block's last store knows that it has been read.
        if TRANSPOSE:
            block.reshape([64, 64]).permute((1, 0)).store(values)
        else:
            block.reshape([64, 64]).store(values)
        hopper.fence_async_shared()  # The copy engine must see every warp's writes.
        sync_warps()
        tma_store(target, corner, block)
        return stored + 1

    def describe(
        start: Pointer, shape: Sequence[int], block: Sequence[int], strides: Sequence[int] | None = None
    ) -> Descriptor:
        """The array at `start`, contiguous unless it has `strides`, moved in swizzled blocks."""
        steps = list(strides or (math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

        def build(base: torch.Tensor) -> TensorDescriptor:
            layout = gl.NVMMASharedLayout(128, 8 * base.element_size(), len(shape))
            return TensorDescriptor(base, list(shape), steps, list(block), layout)

        return Descriptor(start, build)

    def describe_planes(start: Pointer, planes: Planes) -> Descriptor:
        return describe(start, planes.shape, (1, 64, 64), planes.strides)


# ======================================== kernels/hopper/project.py =========================================
# Pass 1 on Hopper: a persistent kernel whose warps have three roles.
#
# One warpgroup normalises tiles of 64 positions. Two or three others take turns at those: each holds its tile
# in registers and multiplies it by every block of 128 packed rows, one *step* a block. While one gates and
# stores a step, another has the tensor cores. A last warp loads the weights.

if has_gluon():

    @gluon.jit
    def count_turns(tiles: gl.tensor) -> gl.tensor:
        return gl.cdiv(tiles - gl.program_id(0), gl.num_programs(0))

    @gluon.jit
    def tile_of(turn: gl.tensor) -> gl.tensor:
        return turn * gl.num_programs(0) + gl.program_id(0)

    @gluon.jit
    def first_step(turn: gl.tensor, WARPGROUPS: gl.constexpr, STEPS: gl.constexpr) -> gl.tensor:
        """The weights pass by in a cycle, which a tile may join anywhere: the warpgroups join evenly apart."""
        return turn // WARPGROUPS * STEPS + turn % WARPGROUPS * (STEPS // WARPGROUPS)

    @gluon.constexpr_function
    def piece_layout(bits: int) -> gl.BlockedLayout:
        """Eight threads to a row, and 16 bytes to a thread."""
        return gl.BlockedLayout([1, 128 // bits], [4, 8], [4, 1], [1, 0])

    @gluon.jit
    def request_piece(
        x: gl.tensor,
        pieces: gl.shared_memory_descriptor,
        piece: gl.tensor,
        sizes: gl.tuple,
        CHUNKS: gl.constexpr,
    ) -> None:
        """Start copying the program's `piece`-th run of positions. Past the end of a row or of x, it is zeros."""
        n, rows, columns, tiles = sizes
        ROWS: gl.constexpr = pieces.shape[1]
        layout: gl.constexpr = piece_layout(pieces.dtype.primitive_bitwidth)
        tile = tile_of(piece // (64 // ROWS))
        line, column, _, _ = locate(tile, rows, columns)
        run = column + piece % (64 // ROWS) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
        real = ((run < columns) & (tile < tiles))[:, None]
        starts = (line.to(gl.int64) * n + run) * (64 * CHUNKS)
        x += starts[:, None] + gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
        for chunk in gl.static_range(CHUNKS):
            slot = pieces.index(piece % (pieces.shape[0] // CHUNKS) * CHUNKS + chunk)
            async_load(slot, x + chunk * 64, real)
        hopper.async_copy.commit_group()

    @gluon.jit
    def normalise_role(
        x: gl.tensor, pieces: gl.shared_memory_descriptor, handover: gl.tuple, sizes: gl.tuple, eps: gl.tensor
    ) -> None:
        """Each thread copies its own elements of x ahead of time, so loads stay in flight while it computes."""
        normed, ready, empty = handover
        CHUNKS: gl.constexpr = normed.shape[0]
        ROWS: gl.constexpr = pieces.shape[1]
        AHEAD: gl.constexpr = pieces.shape[0] // CHUNKS
        layout: gl.constexpr = piece_layout(pieces.dtype.primitive_bitwidth)
        for turn in range(count_turns(sizes[3])):
            for part in gl.static_range(64 // ROWS):
                piece = turn * (64 // ROWS) + part
                hopper.async_copy.wait_group(AHEAD - 1)
                chunks: gl.tuple = ()
                for chunk in gl.static_range(CHUNKS):
                    chunks = chunks + (
                        pieces.index(piece % AHEAD * CHUNKS + chunk).load(layout).to(gl.float32),
                    )
                request_piece(x, pieces, piece + AHEAD, sizes, CHUNKS)
                chunks = normalise_chunks(chunks, eps)
                if part == 0:
                    hopper.mbarrier.wait(empty, (turn & 1) ^ 1)
                for chunk in gl.static_range(CHUNKS):
                    normed.index(chunk).slice(part * ROWS, ROWS).store(chunks[chunk].to(gl.float16))
            # Each warpgroup has a barrier of its own, so that it cannot mistake another's phase for its own.
            signal(ready.index(turn % ready.shape[0]))
        hopper.async_copy.wait_group(0)

    @gluon.jit
    def load_weights_role(
        weights: hopper.tma.tensor_descriptor,
        ring: gl.tuple,
        steps: gl.tensor,
        CHUNKS: gl.constexpr,
        STEPS: gl.constexpr,
    ) -> None:
        """Weights that fit are loaded once. Otherwise they cycle through the ring, for all warpgroups at once."""
        for use in range(STEPS * CHUNKS if ring[0].shape[0] == STEPS * CHUNKS else steps * CHUNKS):
            fill(ring, use, weights, (use // CHUNKS % STEPS * 128, use % CHUNKS * 64))

    @gluon.jit
    def skip_weights(ring: gl.tuple, first: gl.tensor, last: gl.tensor) -> None:
        """Let slots go by that only other warpgroups need."""
        for use in range(first, last):
            signal(await_ready(ring, use)[1])

    @gluon.jit
    def multiply(
        operands: gl.tuple, ring: gl.tuple, step: gl.tensor, total: gl.tensor, STEPS: gl.constexpr
    ) -> gl.tensor:
        """Add the product of the operands and the weights of the program's `step`-th step to `total`."""
        CHUNKS: gl.constexpr = len(operands)
        if ring[0].shape[0] == STEPS * CHUNKS:
            for chunk in gl.static_range(CHUNKS):
                weight = ring[0].index(step % STEPS * CHUNKS + chunk)
                total = hopper.warpgroup_mma(operands[chunk], weight.permute((1, 0)), total, is_async=True)
            total = hopper.warpgroup_mma_wait(0, (total,))
        else:
            empties: gl.tuple = ()
            for chunk in gl.static_range(CHUNKS):
                weight, empty = await_ready(ring, step * CHUNKS + chunk)
                empties = empties + (empty,)
                total = hopper.warpgroup_mma(operands[chunk], weight.permute((1, 0)), total, is_async=True)
                if chunk > 0:
                    total = hopper.warpgroup_mma_wait(1, (total,))
                    signal(empties[chunk - 1])
            total = hopper.warpgroup_mma_wait(0, (total,))
            signal(empties[CHUNKS - 1])
        return total

    @gluon.jit
    def multiply_role(
        planes: hopper.tma.tensor_descriptor,
        inputs: gl.tuple,
        staging: gl.shared_memory_descriptor,
        WARPGROUP: gl.constexpr,
        PAIRS: gl.constexpr,
        GATES: gl.constexpr,
    ) -> None:
        handover, weight_ring, biases, mask, mask_scale, sizes, steps = inputs
        normed, ready, empty = handover
        n, rows, columns, tiles = sizes
        CHUNKS: gl.constexpr = normed.shape[0]
        WARPGROUPS: gl.constexpr = ready.shape[0]
        STEPS: gl.constexpr = biases.shape[0]
        CYCLING: gl.constexpr = weight_ring[0].shape[0] < STEPS * CHUNKS
        mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16])
        half: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])

        reached = gl.minimum(first_step(WARPGROUP, WARPGROUPS, STEPS), steps)
        if CYCLING:
            skip_weights(weight_ring, 0, reached * CHUNKS)
        else:
            for use in range(STEPS * CHUNKS):
                await_ready(weight_ring, use)
        stored = 0
        for turn in range(WARPGROUP, count_turns(tiles), WARPGROUPS):
            line, column, row, offset = locate(tile_of(turn), rows, columns)
            keep = gl.load(mask + line * padded(n) + column + gl.arange(0, 64, gl.SliceLayout(1, half)))
            hopper.mbarrier.wait(ready.index(WARPGROUP), turn // WARPGROUPS & 1)
            operands: gl.tuple = ()
            for chunk in gl.static_range(CHUNKS):
                operands = operands + (normed.index(chunk).load(gl.DotOperandLayout(0, mma, 2)),)
            signal(empty)

            for step in range(reached, reached + STEPS):
                block = step % STEPS
                bias = biases.index(block).load(gl.SliceLayout(0, mma))
                total = multiply(operands, weight_ring, step, bias[None, :].broadcast_to([64, 128]), STEPS)
                first, second = gl.split(total.reshape([64, 2, 64]).permute((0, 2, 1)))
                first = gl.convert_layout(first, half, assert_trivial=True)
                second = gl.convert_layout(second, half, assert_trivial=True)
                if GATES == 0 or block < PAIRS:  # left or right: 64 values, then their gates
                    values = first * (keep * mask_scale)[:, None] * fast_sigmoid(second, 1.0)
                    stored = store_block(planes, staging, stored, values, (row, block * 64, offset), True)
                else:  # 128 output gates
                    channel = (2 * block - PAIRS) * 64
                    stored = store_block(
                        planes, staging, stored, fast_sigmoid(first, CEILING), (row, channel, offset), True
                    )
                    if GATES % 2 == 0 or block < STEPS - 1:
                        corner = (row, channel + 64, offset)
                        stored = store_block(
                            planes, staging, stored, fast_sigmoid(second, CEILING), corner, True
                        )
            reached += STEPS
        if CYCLING:
            skip_weights(weight_ring, reached * CHUNKS, steps * CHUNKS)
        hopper.tma.store_wait(0)  # Shared memory must outlive the last stores.

    @gluon.jit(do_not_specialize=["n", "rows", "columns", "tiles", "shares"])
    def project_hopper_kernel(
        weights: hopper.tma.tensor_descriptor,
        planes: hopper.tma.tensor_descriptor,
        x: gl.tensor,
        bias: gl.tensor,
        mask: gl.tensor,
        mask_peaks: gl.tensor,
        mask_unit: gl.tensor,
        next_tile: gl.tensor,
        n: gl.int32,
        rows: gl.int32,
        columns: gl.int32,
        tiles: gl.int32,
        shares: gl.int32,
        eps: gl.float32,
        CHUNKS: gl.constexpr,
        PAIRS: gl.constexpr,
        GATES: gl.constexpr,
        WARPGROUPS: gl.constexpr,
        PIECE_ROWS: gl.constexpr,
        PIECES: gl.constexpr,
        WEIGHT_SLOTS: gl.constexpr,
        STAGING: gl.constexpr,
    ) -> None:
        """CHUNKS, PAIRS and GATES count 64s: of x's columns, of left and right together, of stored gates."""
        STEPS: gl.constexpr = PAIRS + (GATES + 1) // 2
        sizes = (n, rows, columns, tiles)
        plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        pieces = gl.allocate_shared_memory(x.dtype.element_ty, [PIECES * CHUNKS, PIECE_ROWS, 64], plain)
        for piece in range(PIECES):  # Before anything else, since these take longest to arrive.
            request_piece(x, pieces, piece, sizes, CHUNKS)
        await_last_kernel()  # It does not write these positions of x.
        admit_next_kernel()

        share = gl.arange(0, PEAKS, gl.BlockedLayout([4], [32], [4], [0]))
        peaks = gl.load(mask_peaks + share, share < shares, 0.0)
        biases = load_vectors(bias, STEPS, 128)
        unit = unit_above(gl.max(peaks, 0))
        if gl.program_id(0) == 0:
            gl.store(mask_unit, unit)
            gl.store(next_tile, 0)

        normed = gl.allocate_shared_memory(gl.float16, [CHUNKS, 64, 64], weights.layout)
        handover = (normed, make_barriers(WARPGROUPS, 1), make_barriers(1, 1).index(0))
        weight_slots = gl.allocate_shared_memory(gl.float16, [WEIGHT_SLOTS, 128, 64], weights.layout)
        weight_ring = make_ring(weight_slots, WARPGROUPS)
        staging: gl.tuple = ()
        for _ in gl.static_range(WARPGROUPS):
            staging = staging + (allocate_blocks(planes, STAGING),)

        steps = first_step(count_turns(tiles) - 1, WARPGROUPS, STEPS) + STEPS
        inputs = (handover, weight_ring, biases, mask, invert_unit(unit), sizes, steps)
        if WARPGROUPS == 2:
            gl.warp_specialize(
                [
                    (normalise_role, (x, pieces, handover, sizes, eps)),
                    (multiply_role, (planes, inputs, staging[0], 0, PAIRS, GATES)),
                    (multiply_role, (planes, inputs, staging[1], 1, PAIRS, GATES)),
                    (load_weights_role, (weights, weight_ring, steps, CHUNKS, STEPS)),
                ],
                [4, 4, 1],
                [192, 192, 24],  # registers; the first role gets the rest
            )
        else:
            gl.warp_specialize(
                [
                    (normalise_role, (x, pieces, handover, sizes, eps)),
                    (multiply_role, (planes, inputs, staging[0], 0, PAIRS, GATES)),
                    (multiply_role, (planes, inputs, staging[1], 1, PAIRS, GATES)),
                    (multiply_role, (planes, inputs, staging[2], 2, PAIRS, GATES)),
                    (load_weights_role, (weights, weight_ring, steps, CHUNKS, STEPS)),
                ],
                [4, 4, 4, 1],
                [128, 128, 128, 24],
            )

    def plan_hopper_project(problem: Problem, rings: ProjectRings, processors: int) -> Launch:
        """Called with (x, tables, planes)."""
        tables = window_tables(problem, 1)
        weight_rows = 2 * problem.operand_channels + round_up(problem.stored_gates, 128)
        return Launch(
            project_hopper_kernel,
            programs=min(processors, problem.tiles),
            descriptors=(
                describe(tables.projection, (weight_rows, problem.dim), (128, 64)),
                describe_planes(Pointer(2, 0, problem.operand), problem.planes),
            ),
            pointers=(
                corner_of(problem, 0, problem.dtype),
                *(tables.bias, tables.mask, tables.mask_peaks, tables.mask_unit, tables.next_tile),
            ),
            constants={
                **extents(problem),
                "tiles": problem.tiles,
                "shares": mask_shares(problem),
                "eps": problem.variant.eps,
                "CHUNKS": problem.dim // 64,
                "PAIRS": problem.operand_channels // 64,
                "GATES": problem.stored_gates // 64,
                "WARPGROUPS": rings.warpgroups,
                "PIECE_ROWS": rings.piece_rows,
                "PIECES": rings.pieces,
                "WEIGHT_SLOTS": rings.weight_slots,
                "STAGING": rings.staging,
            },
            options={"num_warps": 4, "maxnreg": 128 if rings.warpgroups == 2 else 96, "launch_pdl": True},
        )


# ========================================= kernels/hopper/finish.py =========================================
# Pass 3 on Hopper: a persistent kernel of two computing warpgroups and a loading warp.
#
# The weights stay in shared memory. Everything else reaches a warpgroup in blocks of 64 by 64: the product
# and then the stored output gate through one ring, or x, to compute the gate from, through another. The loader
# draws pairs of neighbouring tiles from a counter, so that the whole GPU moves through memory in order, and
# tells each warpgroup its tile in a mailbox.

if has_gluon():

    @gluon.jit
    def post(mailbox: gl.tuple, lap: gl.tensor, tile: gl.tensor) -> None:
        slot, ready = await_empty(mailbox, lap)
        slot.store(gl.full([1], tile, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
        signal(ready)

    @gluon.jit
    def collect(mailbox: gl.tuple, lap: gl.tensor) -> gl.tensor:
        slot, empty = await_ready(mailbox, lap)
        tile = gl.max(slot.load(gl.BlockedLayout([1], [32], [4], [0])), 0)
        signal(empty)
        return tile

    @gluon.jit
    def feed(
        source: hopper.tma.tensor_descriptor,
        rings: gl.tuple,
        places: gl.tuple,
        use: gl.tensor,
        COUNT: gl.constexpr,
        PLANES: gl.constexpr,
    ) -> None:
        """Load COUNT blocks of planes or x for each warpgroup, neighbours together: they share pages."""
        for block in range(COUNT):
            for group in gl.static_range(len(rings)):
                line, column, row, offset, real = places[group]
                if real:
                    corner = (row, block * 64, offset) if PLANES else (line, column, block * 64)
                    fill(rings[group], use + block, source, corner)

    @gluon.jit
    def take(ring: gl.tuple, use: gl.tensor, mma: gl.constexpr, PLANES: gl.constexpr) -> gl.tensor:
        """A ring's `use`-th block, as float32 [positions, channels]."""
        slot, empty = await_ready(ring, use)
        block = slot.reshape([64, 64])
        values = block.permute((1, 0)).load(mma) if PLANES else block.load(mma)
        hopper.fence_async_shared()  # Otherwise the copy engine can refill the slot before a slow read of it.
        signal(empty)
        return values.to(gl.float32)

    @gluon.jit
    def load_role(
        sources: gl.tuple,
        rings: gl.tuple,
        next_tile: gl.tensor,
        sizes: gl.tuple,
        BLOCKS: gl.constexpr,
        GATE_BLOCKS: gl.constexpr,
        REGATE: gl.constexpr,
    ) -> None:
        product, gate_source = sources
        plane_rings, x_rings, mailboxes = rings
        _, rows, columns, tiles = sizes
        WARPGROUPS: gl.constexpr = len(mailboxes)
        lap = 0
        first = WARPGROUPS * gl.program_id(0)
        while first < tiles:
            places: gl.tuple = ()
            for group in gl.static_range(WARPGROUPS):
                post(mailboxes[group], lap, first + group)  # A tile past the end tells the warpgroup to stop.
                line, column, row, offset = locate(first + group, rows, columns)
                places = places + ((line, column, row, offset, first + group < tiles),)
            if REGATE:
                feed(gate_source, x_rings, places, lap * GATE_BLOCKS, GATE_BLOCKS, False)
                feed(product, plane_rings, places, lap * BLOCKS, BLOCKS, True)
            else:
                use = lap * (BLOCKS + GATE_BLOCKS)
                feed(product, plane_rings, places, use, BLOCKS, True)
                feed(gate_source, plane_rings, places, use + BLOCKS, GATE_BLOCKS, True)
            lap += 1
            first = WARPGROUPS * (gl.num_programs(0) + gl.atomic_add(next_tile, 1, sem="relaxed"))
        for group in gl.static_range(WARPGROUPS):
            post(mailboxes[group], lap, tiles)

    @gluon.jit
    def across(table: gl.shared_memory_descriptor, row: gl.tensor, mma: gl.constexpr) -> gl.tensor:
        return table.index(row).load(gl.SliceLayout(0, mma))[None, :]

    @gluon.jit
    def as_operand(chunk: gl.tensor, mma: gl.constexpr) -> gl.tensor:
        return gl.convert_layout(chunk.to(gl.float16), gl.DotOperandLayout(0, mma, 2), assert_trivial=True)

    @gluon.jit
    def start_product(
        operands: gl.tuple,
        weights: gl.shared_memory_descriptor,
        block: gl.tensor,
        total: gl.tensor,
        ADD: gl.constexpr,
    ) -> hopper.warpgroup_mma_accumulator:
        """Start multiplying the operands by the `block`-th 64 rows of the weights."""
        for part in gl.static_range(len(operands)):
            weight = weights.index(block * len(operands) + part).permute((1, 0))
            total = hopper.warpgroup_mma(
                operands[part], weight, total, use_acc=ADD or part > 0, is_async=True
            )
        return total

    @gluon.jit
    def compute_gates(
        ring: gl.tuple, gating: gl.tuple, lap: gl.tensor, eps: gl.tensor, mma: gl.constexpr
    ) -> gl.tuple:
        """The output gate from x, as float16 blocks."""
        weights, bias = gating
        GATES: gl.constexpr = bias.shape[0]
        CHUNKS: gl.constexpr = weights.shape[0] // GATES
        x: gl.tuple = ()
        for chunk in gl.static_range(CHUNKS):
            x = x + (take(ring, lap * CHUNKS + chunk, mma, False),)
        x = normalise_chunks(x, eps)
        operands: gl.tuple = ()
        for chunk in gl.static_range(CHUNKS):
            operands = operands + (as_operand(x[chunk], mma),)
        logits: gl.tuple = ()
        for block in gl.static_range(GATES):
            logits = logits + (
                start_product(
                    operands, weights, block, across(bias, block, mma).broadcast_to([64, 64]), True
                ),
            )
        gates: gl.tuple = ()
        for block in gl.static_range(GATES):
            logit = hopper.warpgroup_mma_wait((GATES - 1 - block) * CHUNKS, (logits[block],))
            gates = gates + (fast_sigmoid(logit, CEILING).to(gl.float16),)
        return gates

    @gluon.jit
    def gate_block(
        computed: gl.tuple, ring: gl.tuple, first: gl.tensor, block: gl.constexpr, mma: gl.constexpr
    ) -> gl.tensor:
        if len(computed) > 0:
            return computed[block].to(gl.float32)
        else:
            return take(ring, first + block, mma, True)

    @gluon.jit
    def load_residual(
        x: gl.tensor,
        line: gl.tensor,
        column: gl.tensor,
        sizes: gl.tuple,
        DIM: gl.constexpr,
        mma: gl.constexpr,
    ) -> gl.tensor:
        run = column + gl.arange(0, 64, gl.SliceLayout(1, mma))
        starts = (line.to(gl.int64) * sizes[0] + run) * DIM
        return gl.load(
            x + starts[:, None] + gl.arange(0, 64, gl.SliceLayout(0, mma))[None, :], (run < sizes[2])[:, None]
        )

    @gluon.jit
    def finish_role(
        y: hopper.tma.tensor_descriptor,
        inputs: gl.tuple,
        rings: gl.tuple,
        staging: gl.shared_memory_descriptor,
        GROUP: gl.constexpr,
        GATE_LAST: gl.constexpr,
        ADD: gl.constexpr,
    ) -> None:
        weights, weights_ready, product_affine, output_affine, gating, x, sizes, eps = inputs
        ring, mailbox = rings[0][GROUP], rings[2][GROUP]
        _, rows, columns, tiles = sizes
        BLOCKS: gl.constexpr = product_affine.shape[0] // (1 if GATE_LAST else 3)
        CHUNKS: gl.constexpr = output_affine.shape[0] // 2
        STORED_GATES: gl.constexpr = 0 if len(gating) > 0 else CHUNKS if GATE_LAST else BLOCKS
        mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
        hopper.mbarrier.wait(weights_ready, 0)
        stored = 0
        lap = 0
        tile = collect(mailbox, lap)
        while tile < tiles:
            gates: gl.tuple = ()
            if len(gating) > 0:
                gates = compute_gates(rings[1][GROUP], gating, lap, eps, mma)
            use = lap * (BLOCKS + STORED_GATES)

            # Positions in the padding may hold anything. Each row keeps to itself, and the store clips those.
            scaled: gl.tuple = ()
            for block in gl.static_range(BLOCKS):
                scaled = scaled + (take(ring, use + block, mma, True),)
            z: gl.tuple = ()
            for block in gl.static_range(
                BLOCKS
            ):  # Within the loop above, the units would crowd the registers.
                z = z + (scaled[block] * across(product_affine, block, mma),)
            z = normalise_chunks(z, eps)
            operands: gl.tuple = ()
            for block in gl.static_range(BLOCKS):
                normed = z[block]
                if not GATE_LAST:
                    normed *= across(product_affine, BLOCKS + block, mma)
                    normed += across(product_affine, 2 * BLOCKS + block, mma)
                    normed *= gate_block(gates, ring, use + BLOCKS, block, mma)
                operands = operands + (as_operand(normed, mma),)

            place = locate(tile, rows, columns)
            line, column = place[0], place[1]
            for chunk in gl.static_range(CHUNKS):
                if ADD:
                    residual = load_residual(x + chunk * 64, line, column, sizes, 64 * CHUNKS, mma)
                total = start_product(operands, weights, chunk, gl.zeros([64, 64], gl.float32, mma), False)
                unit = across(output_affine, chunk, mma)
                update = hopper.warpgroup_mma_wait(0, (total,)) * unit
                if GATE_LAST:
                    update += across(output_affine, CHUNKS + chunk, mma)
                    update *= gate_block(gates, ring, use + BLOCKS, chunk, mma)
                if ADD:
                    update += residual.to(gl.float32)
                stored = store_block(y, staging, stored, update, (line, column, chunk * 64), False)
            lap += 1
            tile = collect(mailbox, lap)
        hopper.tma.store_wait(0)  # Shared memory must outlive the last stores.

    @gluon.jit
    def load_resident(
        source: hopper.tma.tensor_descriptor,
        ready: gl.shared_memory_descriptor,
        DOWN: gl.constexpr,
        ACROSS: gl.constexpr,
    ) -> gl.shared_memory_descriptor:
        blocks = gl.allocate_shared_memory(gl.float16, [DOWN * ACROSS, 64, 64], source.layout)
        hopper.mbarrier.expect(ready, DOWN * ACROSS * source.block_type.nbytes)
        for index in range(DOWN * ACROSS):
            tma_load(source, [index // ACROSS * 64, index % ACROSS * 64], ready, blocks.index(index))
        return blocks

    @gluon.jit(do_not_specialize=["n", "rows", "columns", "tiles"])
    def finish_hopper_kernel(
        product: hopper.tma.tensor_descriptor,
        gate_source: hopper.tma.tensor_descriptor,
        y: hopper.tma.tensor_descriptor,
        weights: hopper.tma.tensor_descriptor,
        gate_weights: hopper.tma.tensor_descriptor,
        x: gl.tensor,
        gate_bias: gl.tensor,
        output_affine: gl.tensor,
        product_affine: gl.tensor,
        mask_unit: gl.tensor,
        next_tile: gl.tensor,
        n: gl.int32,
        rows: gl.int32,
        columns: gl.int32,
        tiles: gl.int32,
        eps: gl.float32,
        CHUNKS: gl.constexpr,
        BLOCKS: gl.constexpr,
        GATE_LAST: gl.constexpr,
        REGATE: gl.constexpr,
        ADD: gl.constexpr,
        PLANE_SLOTS: gl.constexpr,
        X_SLOTS: gl.constexpr,
        STAGING: gl.constexpr,
    ) -> None:
        GATES: gl.constexpr = CHUNKS if GATE_LAST else BLOCKS
        ready = make_barriers(1, 2 if REGATE else 1).index(0)
        resident = load_resident(weights, ready, CHUNKS, BLOCKS)
        gating: gl.tuple = ()
        if REGATE:
            gating = (load_resident(gate_weights, ready, GATES, CHUNKS), load_vectors(gate_bias, GATES, 64))
        product_table = load_vectors(product_affine, BLOCKS * (1 if GATE_LAST else 3), 64)
        output_table = load_vectors(output_affine, 2 * CHUNKS, 64)
        plane_rings: gl.tuple = ()
        x_rings: gl.tuple = ()
        mailboxes: gl.tuple = ()
        staging: gl.tuple = ()
        for _ in gl.static_range(2):
            plane_rings = plane_rings + (make_ring(allocate_blocks(product, PLANE_SLOTS), 1),)
            if REGATE:
                x_rings = x_rings + (make_ring(allocate_blocks(gate_source, X_SLOTS), 1),)
            letters = gl.allocate_shared_memory(gl.int32, [2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
            mailboxes = mailboxes + (make_ring(letters, 1),)
            staging = staging + (allocate_blocks(y, STAGING),)
        # So far this one has read only what pack wrote, and project admits no kernel until pack has ended.
        await_last_kernel()
        unit = gl.load(mask_unit)
        for block in gl.static_range(BLOCKS):
            units = product_table.index(block)
            units.store(units.load(gl.BlockedLayout([1], [32], [4], [0])) * unit * unit)

        sizes = (n, rows, columns, tiles)
        rings = (plane_rings, x_rings, mailboxes)
        inputs = (resident, ready, product_table, output_table, gating, x, sizes, eps)
        GATE_BLOCKS: gl.constexpr = CHUNKS if REGATE else GATES
        gl.warp_specialize(
            [
                (finish_role, (y, inputs, rings, staging[0], 0, GATE_LAST, ADD)),
                (finish_role, (y, inputs, rings, staging[1], 1, GATE_LAST, ADD)),
                (load_role, ((product, gate_source), rings, next_tile, sizes, BLOCKS, GATE_BLOCKS, REGATE)),
            ],
            [4, 1],
            [232, 40],  # registers; the first role gets the rest
        )

    def plan_hopper_finish(problem: Problem, rings: FinishRings, processors: int) -> Launch:
        """Called with (product, gate_source, tables, y), where the gate's source is x or else the planes.

        To add, y is x.
        """
        tables = lay_out_tables(problem, 2)
        shape = (problem.batch * problem.window.rows, problem.window.columns, problem.dim)
        pairs = shape, (1, 64, 64), (problem.n * problem.dim, problem.dim, 1)
        y = corner_of(problem, 3, problem.variant.output)
        gate_row = 4 * problem.hidden
        if problem.regate:
            gate_source = describe(corner_of(problem, 1, problem.dtype), *pairs)
        else:
            rows, _, width = problem.planes.shape
            stored = problem.planes._replace(shape=(rows, problem.gates, width))
            gate_source = describe_planes(channel_of(problem, 1, problem.operand_channels), stored)
        return Launch(
            finish_hopper_kernel,
            programs=min(processors, ceil_div(problem.tiles, 2)),
            descriptors=(
                describe_planes(Pointer(0, 0, problem.operand), problem.product),
                gate_source,
                describe(y, *pairs),
                describe(tables.output, (problem.dim, problem.hidden), (64, 64)),
                describe(
                    tables.projection.plus(gate_row * problem.dim), (problem.gates, problem.dim), (64, 64)
                ),
            ),
            pointers=(
                *(y, tables.bias.plus(gate_row), tables.output_affine, tables.product_affine),
                *(tables.mask_unit, tables.next_tile),
            ),
            constants={
                **extents(problem),
                "tiles": problem.tiles,
                "eps": problem.variant.eps,
                "CHUNKS": problem.dim // 64,
                "BLOCKS": problem.hidden // 64,
                "GATE_LAST": problem.variant.gate_last,
                "REGATE": problem.regate,
                "ADD": problem.variant.add,
                "PLANE_SLOTS": rings.plane_slots,
                "X_SLOTS": rings.x_slots,
                "STAGING": rings.staging,
            },
            options={"num_warps": 4, "maxnreg": 168, "launch_pdl": True},
        )


# ================================================ forward.py ================================================
# The three passes, in order.


Pass = Callable[..., None]


def is_dense(x: torch.Tensor) -> bool:
    """Whether the kernels can read x where it lies."""
    return x.is_contiguous() and not x.data_ptr() % 16


def packed_densely(x: torch.Tensor) -> torch.Tensor:
    return x if is_dense(x) else x.clone(memory_format=torch.contiguous_format)


class Forward:
    """The launches for one problem. It holds sizes and compiled code, and nothing of any call's values."""

    def __init__(
        self, problem: Problem, device: torch.device, pack: Pass, project: Pass, contract: Pass, finish: Pass
    ) -> None:
        self.problem = problem
        self.pack, self.project, self.contract, self.finish = pack, project, contract, finish
        self.new_tables = allocator(lay_out_tables(problem, 0).end.offset, torch.uint8, device)
        self.new_planes = allocator(problem.planes.elements, problem.operand, device)
        self.new_product = allocator(problem.product.elements, problem.operand, device)

    def __call__(self, x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors) -> torch.Tensor:
        return self.run(x, mask, weights)[0]

    def run(self, x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors) -> tuple[torch.Tensor, ...]:
        """The result, and the product and the tables that it came from."""
        x = packed_densely(x)

        # Each buffer is allocated as late as it can be, so that the GPU is already at work.
        tables = self.new_tables()
        self.pack(*weights, mask, tables)

        planes = self.new_planes()  # left, right and any stored output gate
        self.project(x, tables, planes)

        product = self.new_product()
        self.contract(planes, planes, product)

        gate_source = x if self.problem.regate else planes
        del planes  # Unless it holds the gate, y can have its memory.
        y = x if self.problem.variant.add else torch.empty_like(x, dtype=self.problem.variant.output)
        self.finish(product, gate_source, tables, y)
        return y, product, tables


# ================================================= plan.py ==================================================
# From a choice of kernels to their launches.


def project_pass(choice: Choice, support: Support) -> Launch:
    if isinstance(choice.project, ProjectRings):
        return plan_hopper_project(choice.problem, choice.project, support.processors)
    return plan_project(choice.problem, choice.project)


def contract_pass(choice: Choice, products: Products) -> Contract:
    ours = plan_contract(products, choice.problem.operand, choice.contract)
    return plan_cublas(products, ours) if choice.cublas else ours


def finish_pass(choice: Choice, support: Support) -> Launch:
    if isinstance(choice.finish, FinishRings):
        return plan_hopper_finish(choice.problem, choice.finish, support.processors)
    return plan_finish(choice.problem, choice.finish)


def whole_products(problem: Problem) -> Products:
    left, right = (
        Stack(
            problem.planes, side * problem.padded_hidden * problem.planes.strides[1], problem.variant.incoming
        )
        for side in (0, 1)
    )
    return Products(left, right, Stack(problem.product), problem.hidden, problem.batch, *[problem.n] * 3)


def plan_forward(choice: Choice, support: Support, weights: Weights, mask_strides: Sequence[int]) -> Forward:
    return Forward(
        choice.problem,
        weights.out.device,
        plan_pack(choice.problem, weights, mask_strides, choice.pack_rows),
        project_pass(choice, support),
        contract_pass(choice, whole_products(choice.problem)),
        finish_pass(choice, support),
    )


# ================================================= route.py =================================================
# The way from a call's tensors to the kernels, or to plain PyTorch. It is worked out once for each form.


Route = Callable[[torch.Tensor, torch.Tensor | None, Tensors], torch.Tensor]
"""Called with (x, mask, weights)."""
Result = TypeVar("Result")

ROUTES: dict[Hashable, tuple[Callable[..., bool], Any]] = {}
"""Each route with a quick test for its tensors, under the whole form of its call and under an outline."""
MAX_ROUTES = 8192
MALFORMED = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)
"""What looking up a route may raise for arguments that the checks would refuse."""


def is_transformed() -> bool:
    """Under torch.func or forward-mode differentiation, which the kernels would go around."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


TRANSFORMED = "the kernels cannot serve torch.func or forward-mode differentiation"


def is_virtual(tensor: torch.Tensor) -> bool:
    """Whether its values are other than those at its address, as for a wrapper or a lazy negation."""
    wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return wrapper or tensor.is_neg() or tensor._is_zerotensor() or not torch._C._has_storage(tensor)


def unreadable(tensors: Iterable[torch.Tensor | None]) -> str:
    """Why the kernels cannot read these real tensors, if they cannot."""
    kinds = [type(tensor).__name__ for tensor in tensors if tensor is not None and is_virtual(tensor)]
    return f"a {kinds[0]} among the arguments does not hold its values in plain memory" if kinds else ""


def find_route(
    options: Hashable, tensors: tuple[Any, ...], plan: Callable[..., Result], *call: Any
) -> Result:
    """The route that `plan(*call)` gave for tensors of this form, x first, and these options."""
    given = [tensor for tensor in tensors if tensor is not None]
    outline = (options, torch.is_grad_enabled(), is_transformed(), tensors[0].shape, *map(type, tensors))
    latest = ROUTES.get(outline)
    if latest is not None and latest[0](*given):
        return latest[1]
    form = (outline, *[(t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.is_neg()) for t in given])
    known = ROUTES.get(form)
    route = plan(*call) if known is None else known[1]
    if len(ROUTES) >= MAX_ROUTES:
        ROUTES.clear()
    ROUTES[form] = ROUTES[outline] = recogniser(given), route
    return route


def wants_gradients(tensors: Iterable[torch.Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def without_autocast(x: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    device = x.device.type
    casting = device != "meta" and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if casting else contextlib.nullcontext()


def wide_dtype(x: torch.Tensor, variant: Variant) -> torch.dtype:
    """float32 at least, since float16 overflows in the contraction long before the result would."""
    if variant.ieee and x.is_cuda:  # Whether float32 products use TF32 depends on a global setting.
        return torch.float64
    return torch.promote_types(x.dtype, torch.float32)


def in_pytorch(
    variant: Variant, x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors
) -> torch.Tensor:
    with without_autocast(x):
        update = naive_update(x.to(wide_dtype(x, variant)), mask, Weights._make(weights), variant)
        return (update + x if variant.add else update).to(variant.output).contiguous()


def describe_problem(x: torch.Tensor, weights: Weights, variant: Variant) -> Problem:
    hidden = weights.out_norm_weight.shape[0]
    return Problem(math.prod(x.shape[:-3]), x.shape[-2], x.shape[-1], hidden, x.dtype, variant)


def batch_strides(mask: torch.Tensor, x: torch.Tensor) -> tuple[int, ...] | None:
    """The mask's strides as a [batch, n, n], or None if it cannot be seen as one."""
    try:
        return mask.expand(x.shape[:-1]).view(-1, *x.shape[-3:-1]).stride()
    except RuntimeError:
        return None


def find_kernels(x: torch.Tensor, weights: Weights, variant: Variant) -> tuple[Choice, Support] | None:
    """The kernels for a checked call, or None if it takes plain PyTorch. A slower path warns."""
    if x.numel() == 0:
        return None
    support = find_support(x.device)
    if support.family == "pytorch":
        warn_once("plain PyTorch", support.reason)
        return None
    problem = describe_problem(x, weights, variant)
    if reason := support.reason or (not variant.ieee and hopper_obstacle(problem)):
        warn_once(
            "Triton's interpreter" if support.family == "interpreter" else "its portable kernels", reason
        )
    return choose(problem, support), support


def mask_strides(x: torch.Tensor, mask: torch.Tensor | None) -> tuple[int, ...]:
    """Those of the mask that `prepared` passes on."""
    rows, columns = x.shape[-3:-1]
    return (0, 0, 0) if mask is None else batch_strides(mask, x) or (rows * columns, columns, 1)


def prepared(
    run: Callable[..., Result], x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors
) -> Callable[..., Result]:
    """`run`, given dense weights, a mask with three strides and the right device for tensors of this form."""
    dense = all(weight is None or weight.is_contiguous() for weight in weights)
    strided = mask is None or batch_strides(mask, x) is not None
    device = x.get_device() if x.is_cuda and torch.cuda.device_count() > 1 else -1
    if dense and strided and device < 0:
        return run

    def prepare(x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors, *more: Any) -> Result:
        if not dense:
            weights = [None if weight is None else weight.contiguous() for weight in weights]
        if mask is not None and not strided:
            mask = mask.expand(x.shape[:-1]).contiguous()
        if device < 0 or device == torch.cuda.current_device():
            return run(x, mask, weights, *more)
        with torch.cuda.device(device):  # Triton launches on the current device.
            return run(x, mask, weights, *more)

    return prepare


def choose_route(x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant) -> Route:
    """For checked tensors of this form, without gradients."""
    kernels = find_kernels(x, weights, variant)
    if kernels is None:
        return functools.partial(in_pytorch, variant)

    return prepared(plan_forward(*kernels, weights, mask_strides(x, mask)), x, mask, weights)


# ============================================== leaderboard.py ==============================================
# The entry point of GPU MODE's `trimul` problem.


Data = tuple[torch.Tensor, torch.Tensor | None, Mapping[str, torch.Tensor], Mapping[str, int]]

SHAPES = {  # in the order of `Weights`
    "norm.weight": ("dim",),
    "norm.bias": ("dim",),
    "left_proj.weight": ("hidden_dim", "dim"),
    "left_gate.weight": ("hidden_dim", "dim"),
    "right_proj.weight": ("hidden_dim", "dim"),
    "right_gate.weight": ("hidden_dim", "dim"),
    "out_gate.weight": ("hidden_dim", "dim"),
    "to_out_norm.weight": ("hidden_dim",),
    "to_out_norm.bias": ("hidden_dim",),
    "to_out.weight": ("dim", "hidden_dim"),
}
NO_BIASES = (None,) * 6
in_order = operator.itemgetter(*SHAPES)


def custom_kernel(data: Data) -> torch.Tensor:
    """The outgoing triangle multiplicative update of `(x, mask, weights, config)`, as a new float32 tensor.

    x is [batch, N, N, dim]. The mask is None or broadcasts to [batch, N, N]. Raises TypeError or ValueError
    for anything else, before any kernel is launched.
    """
    try:
        x, mask, named, config = data
        weights = in_order(named)
        sizes = operator.index(config["dim"]), operator.index(config["hidden_dim"])
        route = find_route(sizes, (x, mask, *weights), leaderboard_route, data)
    except MALFORMED:
        check_data(data)  # It says what is wrong, if the data is to blame.
        raise
    return route(x, mask, weights + NO_BIASES)


def leaderboard_route(data: Data) -> Route:
    check_data(data)
    x, mask, named, _ = data
    weights = Weights(*in_order(named))
    reason = TRANSFORMED if is_transformed() else unreadable((x, mask, *weights))
    if wants_gradients((x, mask, *weights)):
        reason = "custom_kernel was asked for gradients; without them, use torch.no_grad()"
    if reason:
        warn_once("plain PyTorch", reason)
        return functools.partial(in_pytorch, Variant())
    return choose_route(x, mask, weights, Variant())


def leaderboard_update(
    x: torch.Tensor, mask: torch.Tensor | None, named: Mapping[str, torch.Tensor]
) -> torch.Tensor:
    """The same in plain PyTorch and in x's dtype, to check against."""
    return naive_update(x, mask, Weights(*in_order(named)), Variant())


def check_data(data: object) -> None:
    if not isinstance(data, Sequence) or len(data) != 4:
        got = f"has {len(data)} items" if isinstance(data, Sequence) else f"is {type(data).__name__}"
        raise TypeError(f"data {got}; expected the tuple (x, mask, weights, config)")
    x, mask, weights, config = data
    if check_floats("x", x).dim() != 4:
        raise ValueError(f"x has shape {tuple(x.shape)}; expected [batch, N, N, dim]")
    for name, mapping, keys in (("weights", weights, SHAPES), ("config", config, ("dim", "hidden_dim"))):
        if not isinstance(mapping, Mapping):
            raise TypeError(f"{name} is {type(mapping).__name__}; expected a dict")
        if missing := [key for key in keys if key not in mapping]:
            raise ValueError(f"{name} lacks {', '.join(map(repr, missing))}; expected all of {list(keys)}")
    for key in ("dim", "hidden_dim"):
        if not isinstance(config[key], numbers.Integral):
            raise TypeError(f"config[{key!r}] is {config[key]!r}; expected an int")
    dim, hidden = config["dim"], config["hidden_dim"]
    if dim != x.shape[-1]:
        raise ValueError(f"config['dim'] is {dim}; expected {x.shape[-1]}, the last size of x")
    check_sizes(x, hidden, "config['hidden_dim']")
    check_mask(mask, x)

    # Blame the config if the weights agree among themselves, and otherwise the odd one out.
    tall = [key for key, sizes in SHAPES.items() if sizes[0] == "hidden_dim"]
    heights = {check_floats(f"weights[{key!r}]", weights[key]).shape[:1] for key in tall}
    if len(heights) == 1 and (height := heights.pop()) and height[0] != hidden:
        raise ValueError(f"config['hidden_dim'] is {hidden}; expected {height[0]}, as in the weights")
    for key, sizes in SHAPES.items():
        check_weight(f"weights[{key!r}]", weights[key], [config[size] for size in sizes], x.device)
