"""Mixtures of experts: the experts, and the router beside them."""
