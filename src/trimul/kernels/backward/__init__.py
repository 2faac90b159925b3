"""The kernels of the backward pass.

What a contraction reads or writes, or shares a slot with, is planes. Everything else is kept *by position*:
as [position, channel], with the positions padded as in the planes.
"""
