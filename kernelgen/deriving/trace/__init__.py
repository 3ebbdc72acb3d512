"""Runs PyTorch source on symbolic tensors, to get a graph of elementwise steps and row sums."""
