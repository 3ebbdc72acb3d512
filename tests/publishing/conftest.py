import logging
import time

import pytest
from loopback_hub import LoopbackHub
from tiny_package import release_of


@pytest.fixture(autouse=True)
def hub(tmp_path):
    """Every test here talks to this server, whether it asks for it or not."""
    with LoopbackHub(tmp_path / "hf") as server:
        yield server


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that would have been slept."""
    asked = []
    monkeypatch.setattr(time, "sleep", asked.append)
    return asked


@pytest.fixture
def said(caplog, monkeypatch):
    """What kernelgen logs, even after the CLI has taken its logger over."""
    logger = logging.getLogger("kernelgen")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    return caplog


@pytest.fixture(scope="session")
def old(tmp_path_factory):
    files = {"torch-ext/tiny/dropped.py": "", "benchmarks/benchmark_dropped.py": ""}
    return release_of(tmp_path_factory.mktemp("old"), "old", files=files)


@pytest.fixture(scope="session")
def new(tmp_path_factory):
    return release_of(tmp_path_factory.mktemp("new"), "new")
