"""The code that packages ship: one folder an op, and `_support/`.

It is laid out as a generated package is, so it is linted, imported and tested in place.
"""
