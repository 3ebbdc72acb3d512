"""Checks of a whole twin, loaded with the package through `from_pretrained`."""
