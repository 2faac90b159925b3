"""`plan_pass`, with every kernel that this Triton can compile. Importing this imports Triton."""

from trimul.kernels.launches import plan_pass
from trimul.runtime.release import has_gluon

if has_gluon():
    from trimul.kernels.hopper import gate_last_launches, launches  # noqa: F401

__all__ = ["plan_pass"]
