"""Attention, as far as its rotary embedding."""
