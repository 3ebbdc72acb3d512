"""A script that loads a published version as its users will, with `kernels` alone.

Arguments: the repo, the version, its commit, the variants that were pushed, and layer names.
"""

import json
import sys

from kernels import get_kernel, install_kernel


def main(repo_id: str, version: int, commit: str, variants: list[str], layers: list[str]) -> None:
    folder = install_kernel(repo_id, version=version, trust_remote_code=True)  # runs nothing
    if (found := folder.parents[1].name) != commit:
        sys.exit(f"version {version} is now commit {found}: someone else has pushed since")
    # Only the bytes that this push checked are run, never a variant that was built elsewhere.
    if folder.name in variants:
        kernel = get_kernel(repo_id, revision=commit, trust_remote_code=True)
        for layer in layers:
            getattr(kernel.layers, layer)
    print(folder.name)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
