"""Loading a published version as its users will, with `kernels` alone. Runs in a child process."""

from ..core.errors import KernelgenError
from ..hub.time_limits import time_limits


@time_limits()
def load(
    repo_id: str, version: int, commit: str, variants: list[str], layers: list[str]
) -> str | None:
    """The variant that the loader picks here, if any. `variants` are those just pushed."""
    from kernels import get_kernel, install_kernel

    try:
        folder = install_kernel(repo_id, version=version, trust_remote_code=True)  # only downloads
    except FileNotFoundError as error:
        if all(f"{variant}: " in str(error) for variant in variants):  # none fits this machine
            return None
        raise
    if (found := folder.parents[1].name) != commit:
        raise KernelgenError(f"version {version} is now commit {found}: someone else has pushed")
    # Only code that this push checked is run, never a variant that was built elsewhere.
    if folder.name in variants:
        kernel = get_kernel(repo_id, revision=commit, trust_remote_code=True)
        for layer in layers:
            getattr(kernel.layers, layer)
    return folder.name
