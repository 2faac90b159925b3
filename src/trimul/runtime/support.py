"""Which family of kernels a device can run."""

import functools
import os
import shutil
from dataclasses import dataclass
from typing import Literal

import torch

from trimul.runtime.release import has_gluon, interpreting, triton_release

OLDEST_RELEASE = (3, 3)
Family = Literal["hopper", "portable", "interpreter", "pytorch"]


@dataclass(frozen=True)
class Support:
    family: Family
    reason: str = ""  # why it is not the fastest family
    num_sms: int = 1
    smem_bytes: int = 0  # that one program may have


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
