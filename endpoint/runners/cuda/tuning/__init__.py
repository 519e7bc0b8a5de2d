"""Choosing the kernels' settings by trying them on the GPU at hand."""
