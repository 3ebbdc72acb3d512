"""A chain has no code of its own: its forward calls the stock modules."""
