"""The tests that reach each kernel of a shipped file, whatever the model calls."""

from collections.abc import Iterable

from ..core.paths import KERNEL_TESTS


def kernel_tests(shipped: Iterable[str], module: str) -> dict[str, str]:
    """By file name, for those of a package's Triton files that have one."""
    names = (f"test_{path.lstrip('_').replace('/', '_')}" for path in shipped)
    return {
        name: (KERNEL_TESTS / name).read_text().replace("from package.", f"from {module}.")
        for name in names
        if (KERNEL_TESTS / name).is_file()
    }
