from contextlib import nullcontext

import pytest
from accuracy import DEVICE

from kernelgen.model.recorded_graphs import recorded_graphs
from kernelgen.templates.package import generation


@pytest.fixture(autouse=True)
def _graphs():
    with recorded_graphs(generation) if DEVICE == "cpu" else nullcontext():
        yield


@pytest.fixture
def small_rooms(monkeypatch):
    monkeypatch.setattr(generation.step, "AHEAD", 4)


@pytest.fixture(params=["kept", "too large to keep"])
def _either_size(request, monkeypatch):
    if request.param != "kept":
        monkeypatch.setattr(generation.step, "LARGEST_KEPT", 0)
