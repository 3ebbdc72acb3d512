import pytest

from kernelgen.checks import warm_worker


@pytest.fixture(scope="session", autouse=True)
def one_worker_for_all_checks():
    with warm_worker():
        yield
