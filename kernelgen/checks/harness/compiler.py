"""Compiling recorded launches in a child process, because Triton can't while it interprets."""

import io
import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from kernels import get_local_kernel

from ...compare.interpreter import RecordedLaunch
from ...compat import triton
from ...core.processes import Child, Send


@contextmanager
def compiling(
    variant: Path, work: Sequence[tuple[str, RecordedLaunch]]
) -> Iterator[Iterator[dict[str, Any]]]:
    """Start compiling each (target, launch) in the background, and give an iterator of outcomes.

    An outcome has the `shared` memory that the kernel needs, or an `error` and its `place`, or
    the name of a kernel that is `unfound`. If the compiler dies, the iterator raises `ChildFailed`.
    """
    pickled = io.BytesIO()
    _Writer(pickled).dump(work)
    with closing(Child({"TRITON_INTERPRET": "0"})) as child:
        yield child.stream(_compile_all, variant, pickled.getvalue())


def _compile_all(send: Send, variant: Path, pickled: bytes) -> None:
    # Importing Transformers takes seconds, and no kernel needs it.
    sys.modules["transformers"] = None  # type: ignore[assignment]
    get_local_kernel(variant)
    for target, launch in _Reader(io.BytesIO(pickled)).load():
        if (kernel := triton.find_kernel(launch.module, launch.name)) is None:
            send({"unfound": launch.name})
        else:
            send(triton.compile_for(target, kernel, launch.args, launch.kwargs))


class _Writer(pickle.Pickler):
    """Pickles a Triton function that is a kernel's argument by its name."""

    def persistent_id(self, thing: Any) -> tuple[str, str] | None:
        return triton.kernel_name(thing)


class _Reader(pickle.Unpickler):
    def persistent_load(self, name: tuple[str, str]) -> Any:
        return triton.find_kernel(*name)
