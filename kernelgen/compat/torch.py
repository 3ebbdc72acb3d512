"""The private names of torch."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

without_interception = _disable_current_modes


def intercepting(run: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> TorchDispatchMode:
    """A context in which `run(op, args, kwargs)` is called in the place of each operator."""

    class Interceptor(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return run(op, args, kwargs or {})

    return Interceptor()


def without_matmuls() -> TorchDispatchMode:
    """For a dry run, whose values don't matter: a matmul gives zeros, and takes no time."""

    def run(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.overloadpacket.__name__ not in ("mm", "addmm", "bmm", "addmm_"):
            return op(*args, **kwargs)
        if written := written_by(op, args, kwargs):
            return written[0].zero_()
        *_, a, b = (arg for arg in args if isinstance(arg, torch.Tensor))
        return a.new_zeros(*a.shape[:-1], b.shape[-1])

    return intercepting(run)


def moves_data(op: Any) -> bool:
    """Whether this operator is a launch on a GPU."""
    return not (op.is_view or op.__name__.startswith(("empty", "new_empty", "_unsafe_view")))


def waits_for_values(op: Any, args: tuple[Any, ...]) -> bool:
    """Whether the host would have to read a tensor, for the operator's result or its shape."""
    if op.overloadpacket is torch.ops.aten.index:
        return any(getattr(index, "dtype", None) is torch.bool for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags})


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that the operator changes in place."""
    declared = op._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    return [given.get(a.name) for a in declared if a.alias_info and a.alias_info.is_write]


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def count_operations(action: Callable[[], object]) -> int:
    """The tensor operations of `action` that move data."""
    counted = []

    def run(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        counted.append(moves_data(op))
        return op(*args, **kwargs)

    with intercepting(run):
        action()
    return sum(counted)


def version_of(tensor: torch.Tensor) -> int:
    """A count that rises with each in-place change to the tensor, or to a view of it."""
    return tensor._version


def is_operator(thing: object) -> bool:
    """Whether `thing` is an op under `torch.ops`, or a namespace of them."""
    return type(thing).__module__.startswith("torch._ops")


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """In one launch, if they share a dtype."""
    torch._foreach_copy_(targets, sources)


def decrement_all(tensors: list[torch.Tensor]) -> None:
    """Subtract one from each tensor in place, in a single launch."""
    torch._foreach_sub_(tensors, 1)


def mark_dynamic(tensor: torch.Tensor, axes: list[int]) -> None:
    """Have `torch.compile` treat these sizes as unknown, unless the code fixes them."""
    import_module("torch._dynamo").maybe_mark_dynamic(tensor, axes)


def import_compiler() -> None:
    """Do the slow imports that the first `torch.compile` with a backward pass would."""
    import_module("torch._dynamo.backends.debugging")
    import_module("torch._inductor.pattern_matcher")
