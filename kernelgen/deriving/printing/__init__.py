"""Prints traced graphs as Triton kernels and as plain PyTorch."""
