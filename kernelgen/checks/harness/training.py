"""What the checks of adapters, offloading and sharding have in common."""

from pathlib import Path
from typing import Any

from ...compare.checkpoints import differences, read_checkpoint
from .subject import Subject
from .verdict import by_stock, fail_on, some


def has_backward(subject: Subject) -> bool:
    return all(getattr(layer, "has_backward", True) for layer in subject.layers.values())


def require_stock_checkpoint(subject: Subject, folder: Path, cause: str, **options: Any) -> int:
    """Require `folder` to hold what the stock model saves, and return the number of tensors.

    `options` are for loading the stock model.
    """
    models = subject.models
    with by_stock():
        stock = models.load_stock(**options) if options else models.stock
        expected = read_checkpoint(models.save(stock))
    found = differences(read_checkpoint(folder), expected)
    fail_on([f"The saved checkpoint {how} {some(keys)}." for how, keys in found.items()], cause)
    return len(expected)
