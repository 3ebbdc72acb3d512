import json

import pytest

from kernelgen.model import resolve_model


@pytest.fixture
def model_from(tmp_path):
    """The model of a config file with these fields."""

    def resolve(model_type, **fields):
        path = tmp_path / f"{model_type}-variant.json"
        path.write_text(json.dumps({"model_type": model_type, **fields}))
        return resolve_model(path)

    return resolve
