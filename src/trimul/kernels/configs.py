"""A configuration for each implementation of a pass: its type picks the kernel."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

Precision = Literal["ieee", "tf32", "tf32x3"]  # of products in float32


@dataclass(frozen=True)
class Config:
    pass_name: ClassVar[str]
    label: ClassVar[str] = "portable kernel"
    why: str = field(default="", kw_only=True, compare=False)  # what `explain` says after the label
    fallback: str = field(default="", kw_only=True, compare=False)  # why the pass has no Hopper kernel


@dataclass(frozen=True)
class NormTiles:
    """For a kernel that serves a norm alone."""

    positions: int  # at most TILE
    warps: int


@dataclass(frozen=True)
class Pack(Config):
    pass_name = "pack"
    rows: int  # of the weights, for each program
    dependent: bool = False  # It starts while the last kernel ends, and lets the next do so.
    prefetch: int = 0  # bytes of x, if it is dependent


@dataclass(frozen=True)
class Project(Config):
    pass_name = "project"
    positions: int
    channels: int
    depth: int  # channels of x in one product
    warps: int
    stages: int = 1


@dataclass(frozen=True)
class TiledProject(Project):
    """A kernel for the first norm, and then an ordinary product."""

    norm: NormTiles = field(kw_only=True)
    precision: Precision = "ieee"


@dataclass(frozen=True)
class HopperProject(Config):
    pass_name = "project"
    label = "Hopper kernel"
    num_sms: int
    warpgroups: int  # that multiply
    registers: int  # for each of their threads
    subtile_rows: int  # positions of x in one cp.async group
    row_threads: int  # that normalise one position
    x_stages: int  # subtiles
    weight_stages: int  # of 128 rows by 64 columns
    staging: int  # blocks on their way out, for each warpgroup
    smem_blocks: int  # of a warpgroup's tile, for which there are no registers


@dataclass(frozen=True)
class Contract(Config):
    pass_name = "contract"
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    precision: Precision = "ieee"


@dataclass(frozen=True)
class HopperContract(Config):
    pass_name = "contract"
    label = "Hopper kernel"
    num_sms: int


@dataclass(frozen=True)
class CublasContract(Config):
    pass_name = "contract"
    label = "cuBLAS"
    otherwise: Contract  # once the user has told cuBLAS to accumulate in float16


@dataclass(frozen=True)
class Finish(Config):
    pass_name = "finish"
    positions: int
    outputs: int
    warps: int
    stages: int = 1


@dataclass(frozen=True)
class TiledFinish(Finish):
    """A kernel for the second norm, and then ordinary products. It follows a TiledProject."""

    depth: int = field(kw_only=True)
    norm: NormTiles = field(kw_only=True)
    precision: Precision = "ieee"


@dataclass(frozen=True)
class HopperFinish(Config):
    """Counts are of blocks that are 64 wide."""

    pass_name = "finish"
    label = "Hopper kernel"
    num_sms: int
    warpgroups: int  # 2, or else 1 in each of two programs that share an SM
    staging: int


@dataclass(frozen=True)
class GateFirstFinish(HopperFinish):
    x_stages: int  # if the gate is computed from x
    weight_stages: int


@dataclass(frozen=True)
class GateLastFinish(HopperFinish):
    """Its weights are resident."""

    stages: int  # of 16 bits, for the product and x


@dataclass(frozen=True)
class WideFinish(HopperFinish):
    """It gates last too, and its weights cycle."""

    stages: int  # of 16 bits. A block of the dropout mask and one of the residual may take 4 at once.
    smem_blocks: int  # of the product, for which there are no registers


AnyContract = Contract | HopperContract | CublasContract


class Kernels(NamedTuple):
    pack: Pack
    project: Project | HopperProject
    contract: AnyContract
    finish: Finish | HopperFinish
