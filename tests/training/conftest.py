import functools

import pytest
from tiny_models import write_case


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    """`cases(name)` is a checkpoint and a project: see `write_case` for the names."""
    return functools.cache(lambda name: write_case(name, tmp_path_factory.mktemp(name)))
