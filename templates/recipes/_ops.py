"""Stands in for the file that a build writes, so that the bodies import in place."""

import torch

ops = torch.ops.kernelgen_recipes


def add_op_namespace_prefix(name: str) -> str:
    return f"kernelgen_recipes::{name}"
