import functools

import pytest
from stock_cases import OWN_MODELS, write_case


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """Gives the case for a recipe, and for a model type if not its usual one."""

    @functools.cache
    def write(recipe, model_type):
        return write_case(tmp_path_factory.mktemp(recipe), recipe, model_type)

    return lambda recipe, model=None: write(recipe, model or OWN_MODELS.get(recipe, "qwen3"))
