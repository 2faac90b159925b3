"""The kernels of the backward pass.

What a contraction reads or writes is planes. Everything else is kept *by position*: as [position, channel],
with the positions padded as in the planes. A d marks a gradient.

Each norm's weight and bias are folded into the linear layers after it, so *normed* values lack them.
"""
