"""Checks that run only under `--with NAME`. A file here needs no registration."""
