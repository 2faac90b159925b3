"""What a machine can run, and how kernels are launched on it."""
