"""The kernels of the backward pass, which all keep their intermediates as planes."""
