"""AlphaFold's triangle multiplicative update, as fast Triton kernels.

The names in `__all__` are public. Every submodule is private.
"""

from trimul.explanation import explain
from trimul.functional import triangle_multiplicative_update
from trimul.hosts import patch, unpatch
from trimul.leaderboard import custom_kernel
from trimul.module import TriangleMultiplication

__all__ = [
    "TriangleMultiplication",
    "custom_kernel",
    "explain",
    "patch",
    "triangle_multiplicative_update",
    "unpatch",
]
