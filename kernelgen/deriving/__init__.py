"""Derives Triton kernels, forward and backward, from PyTorch code.

`forward` cuts a module's forward into stretches that can be one kernel each, and `stretch` writes
each as a plain `reference.py`. `op` then turns any such reference into an op's other files.
"""
