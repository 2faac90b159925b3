"""Which Triton is installed, and whether it compiles or interprets."""

import os
import re

HOPPER_RELEASES = ((3, 6), (3, 7), (3, 8), (3, 9))
"""The Triton releases on which the Hopper kernels are known to compile. Gluon is still changing."""


def triton_release(parts: int = 2) -> tuple[int, ...] | None:
    try:
        import triton
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise  # It is installed, and broken.
        return None
    return tuple(map(int, re.findall(r"\d+", triton.__version__)[:parts]))


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes")


def has_gluon() -> bool:
    """Whether the Hopper kernels can be imported."""
    return triton_release() in HOPPER_RELEASES and not interpreting()
