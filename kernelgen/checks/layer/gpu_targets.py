"""Without a GPU, the Triton kernels still compile for three of them."""

from ..harness.compilation import Compilation
from ..harness.subject import Subject
from ..harness.verdict import Failed, Skipped, some
from ..places import in_package

# The most that any of the targets has. A package may well pick smaller tiles on the others.
SHARED_MEMORY = 227 * 1024

start = Compilation


def run(subject: Subject) -> str:
    compilation = subject.once(start)
    unfound = set()
    for (case, _, _), outcome in zip(compilation.work, compilation.outcomes(subject), strict=True):
        subject.step(case)
        if "error" in outcome:
            place = in_package(subject.package, [outcome["place"]])
            raise Failed(
                f"{outcome['error']}\nIn the kernel at {place}",
                "Python that the interpreter runs and the compiler doesn't take, or one GPU's "
                "intrinsic. `backends` in build.toml says which GPUs the package is for.",
            )
        if outcome.get("shared", 0) > SHARED_MEMORY:
            raise Failed(
                f"It needs {outcome['shared']:,} bytes of shared memory; the bound is "
                f"{SHARED_MEMORY:,}.",
                "blocks that are too large, or too many stages.",
            )
        if "unfound" in outcome:
            unfound.add(outcome["unfound"])
    if unfound:
        raise Skipped(f"{some(sorted(unfound))} isn't defined at the top level of a file.")
    kernels = sorted({launch.name for _, _, launch in compilation.work})
    return f"Compiled for {', '.join(compilation.targets)}: {', '.join(kernels)}."
