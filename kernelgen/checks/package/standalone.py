"""The package imports where Transformers isn't installed."""

import re
from collections.abc import Iterator
from contextlib import closing

from ...core.processes import Child, ChildFailed
from ..harness.bare_import import import_alone
from ..harness.subject import Subject
from ..harness.verdict import Failed
from ..places import in_package


def start(subject: Subject) -> Iterator[bool]:
    """Import it in another process, while other checks run."""
    variant = subject.variant  # this imports it here first, where a hang is reported with its line
    return subject.cleanup.enter_context(closing(Child())).stream(import_alone, variant)


def run(subject: Subject) -> str:
    importing = subject.once(start)
    subject.step("Importing the package without Transformers")
    try:
        if not any(importing):
            raise ChildFailed(0, "")  # it exited midway
    except ChildFailed as failure:
        frames = re.findall(r'^  File "(.*)", line (\d+)', failure.output, re.M)
        place = in_package(subject.package, [(f, int(line)) for f, line in reversed(frames)])
        errors = re.findall(r"^\w+Error: .*", failure.output, re.M) or ["no message"]
        raise Failed(
            f"It raised {errors[-1]}" + (f"\nAt {place}" if place else ""),
            "a name of Transformers is used outside `try: ... except ImportError`. Building "
            "conversion_mapping needs that guard too.",
        ) from None
    return f"{subject.variant.name} imports without Transformers."
