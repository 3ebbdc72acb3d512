"""Comparing a kernel with stock code: for the proof before writing, for `check` and for bench."""
