"""Quantised weights, which the matmuls read where their library has put them."""
