"""The backward pass of the model variant."""
