"""A stand-in with cuEquivariance's two paths to its triangle functions."""

from cuequivariance_torch.primitives.triangle import triangle_attention, triangle_multiplicative_update

__all__ = ["triangle_attention", "triangle_multiplicative_update"]
