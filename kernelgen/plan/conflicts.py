"""Which kernels can be used in one model, and their order in the `KernelConfig` mapping."""

import re
from collections.abc import Sequence

from ..core.card import Use
from ..core.errors import Refused
from .facts import Facts, is_torch_class
from .spec import KernelSpec


def stateless_use(facts: Facts, cls: type, layer: str) -> Use:
    """A stateless kernel's key is the class's registered name. The snippet registers it if none."""
    name = getattr(cls, "kernel_layer_name", None)
    sharing = [c for c in facts.paths_by_class if getattr(c, "kernel_layer_name", None) == name]
    if name and sharing == [cls]:
        return Use(name, layer)
    module = "torch.nn" if is_torch_class(cls) else cls.__module__
    return Use(cls.__name__, layer, register=f"{module}.{cls.__name__}")


def replaced_paths(facts: Facts, use: Use) -> set[str]:
    """The paths, in the full-size model, of the modules whose `forward` this kernel replaces."""
    if isinstance(use.key, str):
        if use.register:
            classes = [c for c in facts.paths_by_class if c.__name__ == use.key]
        else:
            named = (
                c for c in facts.paths_by_class if getattr(c, "kernel_layer_name", 0) == use.key
            )
            classes = [*facts.classes_caught(use.key), *named]
        return {path for cls in classes for path in facts.paths_by_class[cls]}
    patterns = [pattern.replace("*", r"\w+") for _, pattern in use.key]
    return {path for path in facts.modules if any(re.fullmatch(p, path) for p in patterns)}


def refuse_conflicts(facts: Facts, present: Sequence[Use], spec: KernelSpec) -> None:
    ours = replaced_paths(facts, spec.use)
    for other in present:
        theirs = replaced_paths(facts, other)
        fusions = [not isinstance(use.key, str) for use in (other, spec.use)]
        shared = sorted(ours & theirs)
        if all(fusions) and _parents(ours) & _parents(theirs):
            reason = "Transformers allows one fusion in a layer"
        elif other.key == spec.use.key or (shared and not _only_norms(facts, shared, fusions)):
            reason = f"both replace {shared[0] if shared else other.key}"
        elif other.layer == spec.layer:
            reason = "they have the same name"
        else:
            continue
        raise Refused(
            f"The project has {other.layer} already, and {spec.layer} can't join it: {reason}.",
            "Start another project with --out.",
        )


def with_use(facts: Facts, present: Sequence[Use], new: Use) -> tuple[Use, ...]:
    """Add `new`. Conversion rules apply in order, and leaf modules' match most, so they go last."""

    def is_leaf_kernel(use: Use) -> bool:
        modules = (facts.modules[path] for path in replaced_paths(facts, use))
        return not any(list(module.children()) for module in modules)

    return tuple(sorted([*present, new], key=is_leaf_kernel))


def _only_norms(facts: Facts, shared: list[str], fusions: list[bool]) -> bool:
    """A fusion may include a leaf module, such as a norm, whose class also has a kernel."""
    return any(fusions) and not any(list(facts.modules[path].children()) for path in shared)


def _parents(paths: set[str]) -> set[str]:
    return {path.rpartition(".")[0] for path in paths}
