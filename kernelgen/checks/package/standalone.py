"""The package imports where Transformers isn't installed."""

import re
import subprocess
import sys

from ..harness.subject import Subject
from ..harness.verdict import Failed
from ..places import in_package

_SCRIPT = """
import os, pathlib, sys
sys.modules["transformers"] = sys.modules["kernelgen"] = None
from kernels import get_local_kernel
get_local_kernel(pathlib.Path(sys.argv[1]))
os._exit(0)
"""


def run(subject: Subject) -> str:
    variant = subject.variant  # it has just been imported here, so it won't hang there
    subject.step("Importing the package without Transformers")
    command = [sys.executable, "-P", "-c", _SCRIPT, str(variant)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        frames = re.findall(r'^  File "(.*)", line (\d+)', done.stderr, re.M)
        place = in_package(subject.package, [(f, int(line)) for f, line in reversed(frames)])
        errors = re.findall(r"^\w+Error: .*", done.stderr, re.M) or ["no message"]
        raise Failed(
            f"It raised {errors[-1]}" + (f"\nAt {place}" if place else ""),
            "a name of Transformers is used outside `try: ... except ImportError`. Building "
            "conversion_mapping needs that guard too.",
        )
    return f"{variant.name} imports without Transformers."
