"""The Hub kernels that Transformers gives a model by itself, under `use_kernels=True`."""

from typing import Any

from torch import nn
from transformers.integrations.hub_kernels import get_kernel_mapping_transformers

from ..compat.kernels import kernel_functions, repo_id_of

# Norms, activations and rotary steps: recipes replace these, so a package needn't fetch them.
_MINOR = {f"kernels-community/{name}" for name in ("activation", "liger-kernels", "rotary")}


def major_defaults(model: nn.Module) -> dict[str, str]:
    """The repos of the default kernels that `model` is far slower without, by layer name."""
    names = {
        getattr(layer, "kernel_layer_name", None)
        for module in model.modules()
        for layer in (module, *kernel_functions(module).values())
    }
    entries = get_kernel_mapping_transformers().items()
    # An entry with no key "cuda" is for particular GPUs only.
    repos = {n: repo_id_of(any_repo(e["cuda"])) for n, e in entries if n in names and "cuda" in e}
    return {name: repo for name, repo in repos.items() if repo not in _MINOR}


def default_repos(model: nn.Module) -> list[str]:
    return sorted(set(major_defaults(model).values()))


def lost_if_replaced(module: nn.Module) -> str | None:
    """Why a new `forward` would slow `module` down. Only the stock one reaches these kernels."""
    functions = kernel_functions(module)
    repos = {repo for name, repo in major_defaults(module).items() if name in functions}
    if not repos:
        return None
    return (
        f"Transformers runs {type(module).__name__} with {' and '.join(sorted(repos))}, and "
        "replacing that class turns those kernels off."
    )


def any_repo(by_mode: Any) -> Any:
    """A device's entry in a mapping is a repository, or one for each mode."""
    return next(iter(by_mode.values())) if isinstance(by_mode, dict) else by_mode
