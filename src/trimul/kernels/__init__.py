"""The kernels, one file for each pass; their configurations; and their launches."""
