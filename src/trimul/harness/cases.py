"""The leaderboard's test and benchmark cases, and a quick way to draw their inputs."""

import math
from dataclasses import dataclass
from typing import Literal

import torch

Input = tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor], dict[str, int]]


@dataclass(frozen=True)
class Case:
    """The arguments of the harness's `generate_input`, which takes `**dataclasses.asdict(case)`."""

    seqlen: int
    bs: int
    dim: int
    hiddendim: int = 128
    seed: int = 0
    nomask: bool = True
    distribution: Literal["normal", "cauchy"] = "normal"

    @property
    def label(self) -> str:
        """A name such as `N768-B1-D384-masked`, which leaves out the seed and whatever is the default."""
        parts = [f"N{self.seqlen}", f"B{self.bs}", f"D{self.dim}"]
        if self.hiddendim != Case.hiddendim:
            parts.append(f"H{self.hiddendim}")
        if not self.nomask:
            parts.append("masked")
        if self.distribution != Case.distribution:
            parts.append(self.distribution)
        return "-".join(parts)


TESTS = (
    Case(32, 1, 128, seed=9371),
    Case(32, 1, 128, seed=1092, nomask=False),
    Case(64, 2, 256, seed=2291),
    Case(64, 2, 256, seed=210284, nomask=False),
    Case(128, 1, 768, seed=81934),
    Case(256, 1, 128, seed=1932),
    Case(256, 1, 128, seed=10432, nomask=False),
    Case(768, 2, 128, seed=731),
    Case(1024, 1, 384, seed=53121, nomask=False),
    Case(1024, 1, 768, seed=31),
    Case(1024, 1, 768, seed=4921, nomask=False),
    Case(32, 1, 128, seed=937321, distribution="cauchy"),
    Case(64, 2, 256, seed=2291, distribution="cauchy"),
    Case(128, 1, 768, seed=8134, distribution="cauchy"),
    Case(256, 1, 128, seed=932, distribution="cauchy"),
    Case(768, 2, 128, seed=31, distribution="cauchy"),
    Case(1024, 1, 384, seed=5321, nomask=False, distribution="cauchy"),
    Case(1024, 1, 768, seed=491, nomask=False, distribution="cauchy"),
)

BENCHMARKS = (
    Case(256, 2, 128, seed=9371),
    Case(768, 1, 128, seed=381, distribution="cauchy"),
    Case(256, 2, 384, seed=2301, nomask=False),
    Case(512, 1, 128, seed=12819),
    Case(1024, 1, 128, seed=381, distribution="cauchy"),
    Case(768, 1, 384, seed=481, nomask=False),
    Case(1024, 1, 384, seed=23291),
)


def draw_weights(
    dim: int, hidden_dim: int, device: torch.device | str, generator: torch.Generator | None = None
) -> dict[str, torch.Tensor]:
    """Draw weights of the leaderboard's distributions, by default from the device's global generator."""

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device=device)

    weights = {"norm.weight": normal(dim), "norm.bias": normal(dim)}
    for name in ("left_proj", "right_proj", "left_gate", "right_gate", "out_gate"):
        weights[f"{name}.weight"] = normal(hidden_dim, dim) / math.sqrt(hidden_dim)
    weights["to_out_norm.weight"] = normal(hidden_dim)
    weights["to_out.weight"] = normal(dim, hidden_dim) / math.sqrt(dim)
    weights["to_out_norm.bias"] = normal(hidden_dim)
    return weights


def draw(case: Case, device: torch.device | str) -> Input:
    """Draw `(x, mask, weights, config)` on `device`, all of it fixed by the case's seed.

    The distributions are the leaderboard's but the values are not: it draws a Cauchy x on the CPU, which
    takes seconds at the larger shapes.
    """
    generator = torch.Generator(device).manual_seed(case.seed)
    positions = (case.bs, case.seqlen, case.seqlen)
    x = torch.empty(*positions, case.dim, dtype=torch.float32, device=device)
    if case.distribution == "cauchy":
        x.cauchy_(0, 2, generator=generator)
    else:
        x.normal_(generator=generator)
    if case.nomask:
        mask = torch.ones(positions, dtype=torch.float32, device=device)
    else:
        mask = torch.randint(2, positions, generator=generator, device=device)
    weights = draw_weights(case.dim, case.hiddendim, device, generator)
    return x, mask, weights, {"dim": case.dim, "hidden_dim": case.hiddendim}


def clone(data: Input) -> Input:
    x, mask, weights, config = data
    return x.clone(), mask.clone(), {name: weight.clone() for name, weight in weights.items()}, dict(config)
