import copy
import functools

import pytest
import torch
from hybrids import load, write


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """Gives a kind's checkpoint and project, written once."""

    @functools.cache
    def written(kind):
        folder = tmp_path_factory.mktemp(kind)
        return folder, write(folder, kind)

    return written


@pytest.fixture(scope="session")
def models(hybrid):
    """Gives new copies of a kind's model: with the kernel, and stock."""
    loaded = functools.cache(lambda kind: load(*hybrid(kind)))
    return lambda kind: copy.deepcopy(loaded(kind))


@pytest.fixture(autouse=True)
def _convolutions_in_float32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
