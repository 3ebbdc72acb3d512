import pytest

from kernelgen.benchmark import race, saved, workloads


@pytest.fixture
def quick(monkeypatch):
    """Tiny workloads, the fewest samples, and no chart."""
    monkeypatch.setattr(workloads, "SIZES", workloads.Sizes(2, 12, 4, 3, 5, 2))
    monkeypatch.setattr(race, "SAMPLE_SECONDS", 1e-9)
    monkeypatch.setattr(race, "CAPTURE_SECONDS", 0)
    monkeypatch.setattr(race, "MOST_ROUNDS", 2)
    monkeypatch.setattr(saved, "save_chart", lambda project, results: project.root)
