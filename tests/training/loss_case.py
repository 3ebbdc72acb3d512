"""A small checkpoint with a fused-loss package, and what the tests of it share."""

from contextlib import contextmanager

from tiny_models import Case, write_checkpoint

import kernelgen


def write_loss_case(root, model_type="qwen3", recipes=("fused-loss",), **changes):
    write_checkpoint(root / "model", model_type, **changes)
    for recipe in recipes:
        kernelgen.new(recipe, model=root / "model", out=root / "project")
    kernelgen.build(root / "project")
    return Case(root / "model", root / "project")


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@contextmanager
def counting(model):
    """A list with an entry for each call of the model's fused loss."""
    calls = []
    with model.fused_loss.register_forward_pre_hook(lambda *_: calls.append(1)):
        yield calls
