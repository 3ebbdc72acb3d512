"""A stand-in for the `_ops.py` that a build writes, so that the ops can be imported from here."""

import torch

ops = torch.ops.kernelgen_recipes


def add_op_namespace_prefix(name: str) -> str:
    return f"kernelgen_recipes::{name}"
