import pytest

from kernelgen.builder.toolchain import find_nvcc


@pytest.fixture(scope="session", autouse=True)
def nvcc():
    return find_nvcc() or pytest.skip("needs nvcc")


@pytest.fixture(scope="session")
def bodies(tmp_path_factory):
    import every_op

    return every_op.load(every_op.write_project(tmp_path_factory.mktemp("every-op")))
