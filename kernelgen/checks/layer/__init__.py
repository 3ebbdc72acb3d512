"""Checks of each kernel alone, against the stock modules that it replaces."""
