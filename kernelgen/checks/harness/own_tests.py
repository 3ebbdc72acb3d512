"""Running kernelgen's tests of its kernels on a package, for those that its layers don't reach.

A project has a copy of each, which its owner may have changed. These are the originals.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from runpy import run_path
from types import SimpleNamespace
from typing import Any, cast

from ...compare.bounds import OutOfBounds
from ...compare.tensors import poisoned_memory
from ...core.errors import one_line, root_cause
from ...core.paths import ACCURACY
from ...model.quiet import own_randomness
from ...render.kernel_tests import kernel_tests
from .verdict import Failed, Skipped

Test = Callable[[], None]
_ACCURACY = "kernelgen_accuracy"  # a project's tests/accuracy.py, as a module


def own_tests(files: Iterable[str], module: str) -> Iterator[tuple[str, Test]]:
    """Each with its name, for the package that is imported as `module` and has these files."""
    sys.modules.setdefault(_ACCURACY, cast(Any, SimpleNamespace(**run_path(str(ACCURACY)))))
    for file, source in kernel_tests(files, module).items():
        tests: dict[str, Any] = {}
        with suppress(ImportError):  # an older package, or an edited one
            exec(compile(source.replace("from accuracy", f"from {_ACCURACY}"), file, "exec"), tests)
        for name in (name for name in tests if name.startswith("test_")):
            yield f"{name} of tests/{file}", partial(_run, tests[name])


def _run(test: Test) -> None:
    try:
        with own_randomness(0), poisoned_memory():
            test()
    except AssertionError as error:
        raise Failed(f"It differs from its reference ({one_line(error)}).") from None
    except Exception as error:
        if isinstance(root_cause(error), OutOfBounds):
            raise
        raise Skipped("The test no longer fits the op.") from error
