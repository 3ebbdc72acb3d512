"""Checks of the built files, with no model."""
