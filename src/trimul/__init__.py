"""AlphaFold's triangle multiplicative update, as fast Triton kernels.

The names in `__all__` are public. Every submodule is private.
"""

from trimul.leaderboard import custom_kernel

__all__ = ["custom_kernel"]
