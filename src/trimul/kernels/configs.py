"""One configuration for each implementation of a pass. Its type says which kernel runs."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple


@dataclass(frozen=True)
class Config:
    pass_name: ClassVar[str]
    label: ClassVar[str] = "portable kernel"
    why: str = field(default="", kw_only=True, compare=False)  # what `explain` says after the label


@dataclass(frozen=True)
class Pack(Config):
    pass_name = "pack"
    rows: int  # of the weights, for each program


@dataclass(frozen=True)
class Project(Config):
    pass_name = "project"
    positions: int
    channels: int
    chunk: int  # columns of x in one product
    warps: int
    stages: int = 1


@dataclass(frozen=True)
class HopperProject(Config):
    pass_name, label = "project", "Hopper kernel"
    num_sms: int
    warpgroups: int  # that multiply
    piece_rows: int  # positions in a piece of x
    x_stages: int  # pieces
    weight_stages: int  # of 128 rows by 64 columns
    staging: int  # blocks on their way out, for each warpgroup


@dataclass(frozen=True)
class Contract(Config):
    pass_name = "contract"
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    precision: Literal["ieee", "tf32"] = "ieee"  # of products in float32


@dataclass(frozen=True)
class CublasContract(Config):
    pass_name, label = "contract", "cuBLAS"
    otherwise: Contract  # once the user has told cuBLAS to accumulate in float16


@dataclass(frozen=True)
class Finish(Config):
    pass_name = "finish"
    positions: int
    outputs: int
    warps: int


@dataclass(frozen=True)
class HopperFinish(Config):
    """Stages are blocks of 64 by 64, for each warpgroup."""

    pass_name, label = "finish", "Hopper kernel"
    num_sms: int
    plane_stages: int  # for the product, and then any stored gate
    x_stages: int  # if the gate is computed from x
    staging: int


class Kernels(NamedTuple):
    pack: Pack
    project: Project | HopperProject
    contract: Contract | CublasContract
    finish: Finish | HopperFinish
