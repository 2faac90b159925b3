"""The Triton kernels, one file for each pass."""
