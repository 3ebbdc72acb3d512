"""The rotary embedding alone."""
