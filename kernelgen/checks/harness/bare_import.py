"""What the `standalone` check runs in a child process. Nothing here may import Transformers."""

import sys
from collections.abc import Callable
from pathlib import Path


def import_alone(send: Callable[[bool], None], variant: Path) -> None:
    """Import a variant as if neither Transformers nor kernelgen were installed."""
    ours = [name for name in sys.modules if name.partition(".")[0] == "kernelgen"]
    sys.modules.update(dict.fromkeys([*ours, "transformers"]))  # type: ignore[arg-type]
    from kernels import get_local_kernel

    get_local_kernel(variant)
    send(True)
