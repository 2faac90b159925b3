"""AlphaFold's triangle multiplicative update, as fast Triton kernels.

The names in `__all__` are public. Every submodule is private.
"""

from trimul.run import is_launcher

# These imports register torch.ops.trimul, which saved programs need, so they cannot wait for a first use.
# Only `python -m trimul run` goes without: under OMP_PROC_BIND, importing torch binds its job to one core.
if not is_launcher():
    from trimul.explanation import explain
    from trimul.functional import triangle_multiplicative_update
    from trimul.hosts import patch, unpatch
    from trimul.leaderboard import custom_kernel
    from trimul.module import TriangleMultiplication

del is_launcher

__all__ = [
    "TriangleMultiplication",
    "custom_kernel",
    "explain",
    "patch",
    "triangle_multiplicative_update",
    "unpatch",
]
