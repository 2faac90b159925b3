"""Sizes, weights and layouts: what a call asks for, apart from the values in its tensors."""
