"""Every variant's files are the ones that its digest names. The loader refuses any others."""

from kernels import Metadata

from ..harness.subject import Subject
from ..harness.verdict import Skipped, fail_on


def run(subject: Subject) -> str:
    problems, files = [], 0
    for variant in subject.variants:
        stated = Metadata.read_from_file(variant / "metadata.json").digest
        if stated is None:
            continue
        found = stated.hash_variant(stated.algorithm, variant).files
        for name in sorted(stated.files.keys() | found.keys()):
            if name not in found:
                problems.append(f"{variant.name}/{name} is in the digest, and is missing.")
            elif name not in stated.files:
                problems.append(f"{variant.name}/{name} isn't in the digest.")
            elif found[name] != stated.files[name]:
                problems.append(f"{variant.name}/{name} has changed since the digest was made.")
        files += len(stated.files)
    fail_on(problems, "the build was edited by hand. Edit the sources, and build again.")
    if not files:
        raise Skipped("The metadata has no digest.")
    return f"{files} files match."
