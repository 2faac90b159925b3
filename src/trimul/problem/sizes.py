"""A call's formula and sizes, and the layout of its planes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from trimul.problem.constants import TILE


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def power_of_two(value: int) -> int:
    """The least power of two that is at least `value`."""
    return 1 << (value - 1).bit_length()


class Dropout(NamedTuple):
    """A dropout mask as the kernels take it: contiguous, and of size 1 along any axis that shares it."""

    dtype: torch.dtype
    by_batch: bool
    by_row: bool
    by_column: bool
    by_channel: bool


class Variant(NamedTuple):
    """Which formula. The defaults are the leaderboard's."""

    incoming: bool = False
    gate_last: bool = False  # The output gate follows the output projection, as in real models.
    eps: float = 1e-5
    ieee: bool = False  # float32 throughout, instead of float16 operands
    output: torch.dtype = torch.float32
    residual: bool = False  # The result is x plus the update.
    in_place: bool = False  # The result is written over x.
    update: torch.dtype | None = None  # The update's dtype, if the residual or the dropout widens the result.
    dropout: Dropout | None = None  # The update is multiplied by such a mask.

    @property
    def update_dtype(self) -> torch.dtype:
        """It decides the accuracy."""
        return self.update or self.output

    @property
    def target(self) -> str:
        """The name of the tensor that takes the result."""
        return "x" if self.in_place else "y"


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
    biased: bool = False  # Some linear layer has a bias.
    recompute_gate: bool = False  # The finish computes the output gate from x, so none is stored.
    stores_normed: bool = False  # The first norm has a kernel of its own, which writes the buffer "normed".
    late_norm: bool = False  # The finish multiplies the raw product, and is handed x's moments.
    tables_apart: bool = True  # Otherwise they follow the product in its buffer.
    shard_rows: int | None = None  # x holds this many rows instead of n.
    part: Window | None = None  # The passes cover only this, of a batch of one.
    slab: int | None = None  # "normed" holds only this many tiles, so they are projected a slab at a time.
    sides: range = range(2)  # Which of the two packed operands to project. The gate goes with the second.

    @property
    def operand(self) -> torch.dtype:
        """The dtype of the packed weights, and of what they multiply."""
        return torch.float32 if self.variant.ieee else torch.float16

    @property
    def plane_dtype(self) -> torch.dtype:
        """A bfloat16 update gets float32's range throughout."""
        ranged = self.variant.update_dtype == torch.bfloat16 and not self.variant.ieee
        return torch.bfloat16 if ranged else self.operand

    @property
    def tables_tensor(self) -> str:
        return "tables" if self.tables_apart else "product"

    @property
    def height(self) -> int:
        return self.n if self.shard_rows is None else self.shard_rows

    @property
    def window(self) -> Window:
        return self.part or Window(0, 0, self.height, self.n)

    @property
    def tiles(self) -> int:
        """Runs of TILE positions in the window, over the whole batch."""
        return self.batch * self.window.rows * ceil_div(self.window.columns, TILE)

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
        return 0 if self.recompute_gate or 1 not in self.sides else round_up(self.gates, TILE)

    @property
    def stores_moments(self) -> bool:
        return self.late_norm and 1 in self.sides

    @property
    def operand_channels(self) -> int:
        return len(self.sides) * self.padded_hidden

    @property
    def projection_rows(self) -> int:
        """Rows of the packed projection: left and right with their gates, then the output gate."""
        return 4 * self.padded_hidden + round_up(self.gates, 2 * TILE)

    @property
    def projection_steps(self) -> int:
        """Runs of 128 packed rows that these sides take."""
        return ceil_div(2 * self.operand_channels + self.stored_gates, 2 * TILE)

    @property
    def planes(self) -> Planes:
        """What the first pass writes: left, then right, then the output gate."""
        return self.lay_out(self.operand_channels + self.stored_gates)

    @property
    def product(self) -> Planes:
        return self.lay_out(self.hidden)

    @property
    def plane_shape(self) -> tuple[int, int]:
        """The rows and the width of one channel, padding included."""
        # cuBLAS is several times slower unless sizes are multiples of 8, so there are spare rows. They are
        # never written, and what is computed from them lands in padding.
        return round_up(self.window.rows, 8), self.batch * round_up(self.window.columns, TILE)

    def lay_out(self, channels: int) -> Planes:
        rows, width = self.plane_shape
        # Keeping a row's channels together speeds up the first pass. Once planes are very large, spreading
        # each over the whole buffer costs the contraction more than that gains.
        together = rows <= 2048 or self.batch > 1
        strides = (channels * width, width, 1) if together else (width, rows * width, 1)
        return Planes((rows, channels, width), strides)
