"""Warp-specialised Gluon forms of the passes, for Hopper GPUs."""
