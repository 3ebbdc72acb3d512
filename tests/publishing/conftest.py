import logging
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import file_download
from huggingface_hub.utils import _http
from loopback_hub import LoopbackHub
from tiny_package import release_of

from kernelgen.hub import failures
from kernelgen.publishing import confirm


@pytest.fixture(autouse=True)
def hub(tmp_path):
    """Every test here talks to this server, whether it asks for it or not."""
    with LoopbackHub(tmp_path / "hf") as server:
        yield server


@pytest.fixture
def clock(monkeypatch):
    """`time` for the modules that retry. The real one stays: locks and child processes poll it."""
    own = SimpleNamespace(**vars(time))
    for module in (failures, confirm, _http, file_download):
        monkeypatch.setattr(module, "time", own)
    return own


@pytest.fixture
def pauses(clock):
    """The seconds that would have been slept before each retry."""
    asked = []
    clock.sleep = asked.append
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
