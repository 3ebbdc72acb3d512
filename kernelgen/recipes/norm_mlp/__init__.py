"""A norm fused with the MLP that it feeds."""
