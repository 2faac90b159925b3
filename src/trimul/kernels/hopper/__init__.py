"""Gluon kernels for Hopper GPUs."""
