"""Which family of kernels a device can run."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch

from trimul.runtime.compat import triton_obstacle
from trimul.runtime.launch import ORDINARY_LAUNCH
from trimul.runtime.release import has_gluon, interpreting, triton_release

OLDEST = {100: "3.3", 101: "3.3.1", 120: "3.3.1", 103: "3.6", 121: "3.6", 110: "3.7", 107: "3.9"}
"""The first Triton for each compute capability from Blackwell on. An older one may abort the process."""
Family = Literal["hopper", "portable", "interpreter", "pytorch"]


@dataclass(frozen=True)
class Support:
    family: Family
    reason: str = ""  # why it is not the fastest family
    num_sms: int = 1
    smem_bytes: int = 0  # that one program may have
    tf32: bool = True
    wgmma: bool = False  # Only Hopper has it. A product then takes its operands from shared memory.


@cache
def find_support(device: torch.device) -> Support:
    if device.type != "cuda" and not (device.type == "cpu" and interpreting()):
        return Support("pytorch", f"the tensors are on {device.type}, not on a CUDA or ROCm GPU")
    if (release := triton_release(3)) is None:
        return Support("pytorch", "Triton is not installed")
    name = "Triton " + ".".join(map(str, release))
    if release < (3, 3):
        return Support("pytorch", f"{name} is older than 3.3: install a newer one")
    if interpreting():
        return Support("interpreter", "TRITON_INTERPRET is set")
    card = torch.cuda.get_device_properties(device)
    if not torch.version.hip and card.major < 8:
        return Support("pytorch", f"{card.name} is older than Ampere")
    oldest = OLDEST.get(10 * card.major + card.minor, "3.10")  # None up to 3.9 knows any other card.
    if not torch.version.hip and card.major > 9 and release < tuple(map(int, oldest.split("."))):
        return Support("pytorch", f"{name} is too old for {card.name}: install {oldest} or newer")
    with ORDINARY_LAUNCH:
        if obstacle := triton_obstacle():
            return Support("pytorch", obstacle)
    resources = card.multi_processor_count, getattr(card, "shared_memory_per_block_optin", 0)
    if torch.version.hip or card.major != 9:
        return Support("portable", f"{card.name} is not a Hopper GPU", *resources, tf32=not torch.version.hip)
    if not has_gluon():
        return Support(
            "portable", f"the Hopper kernels are not known to compile on {name}", *resources, wgmma=True
        )
    return Support("hopper", "", *resources, wgmma=True)
