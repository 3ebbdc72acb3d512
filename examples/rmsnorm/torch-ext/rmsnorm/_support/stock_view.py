"""A module with the stock names, over the weights that a Layout has moved.

Stock code runs on it when the kernel may not stand in: see `stands_in`.
"""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Callable, Optional

import torch
from torch import Tensor, nn


def stock_view(module: nn.Module, moved: Mapping[str, Any]) -> Any:
    """A shallow copy of `module`, with these children and other attributes at these paths."""
    view = copy.copy(module)
    view._modules = dict(module._modules)
    view._load_state_dict_pre_hooks = {}  # each needs `module` alive, or a deep copy fails
    for path, value in moved.items():
        name, _, rest = path.partition(".")
        if rest:
            view._modules[name] = stock_view(view._modules[name], {rest: value})
        elif isinstance(value, nn.Module):
            view._modules[name] = value
        else:  # a Layout may have the stock name as an alias of its own parameter
            held = getattr(module, name, None)
            own = (n for n, p in module._parameters.items() if p is held and p is not None)
            vars(view)[next(own, name)] = value
    return view


def unmerged(
    layer: Any, names: Sequence[str], sizes: Optional[Sequence[int]] = None
) -> dict[str, nn.Module]:
    """The layers that were merged into `layer`, by name. They share one call of it."""
    sizes = sizes or [layer.out_features // len(names)] * len(names)
    ends = torch.tensor([0, *sizes], device="cpu").cumsum(0).tolist()
    call = functools.lru_cache(maxsize=1)(lambda x: layer(x))
    return {name: _Part(layer, call, slice(*ends[i : i + 2])) for i, name in enumerate(names)}


class _Part(nn.Module):
    def __init__(self, merged: Any, call: Callable[[Tensor], Tensor], outputs: slice) -> None:
        super().__init__()
        self.merged, self.call, self.outputs = merged, call, outputs

    @property
    def weight(self) -> Tensor:
        return self.merged.weight[self.outputs]

    @property
    def bias(self) -> Optional[Tensor]:
        return None if self.merged.bias is None else self.merged.bias[self.outputs]

    def forward(self, x: Tensor) -> Tensor:
        return self.call(x)[..., self.outputs].clone(memory_format=torch.contiguous_format)


class InTurn(nn.Module):
    """A fusion's modules. Each gets the last one's output, and the `host` any other argument."""

    def __init__(self, *steps: nn.Module, host: int = 1) -> None:
        super().__init__()
        self.steps, self.host = nn.ModuleList(steps), host

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.pop(next(iter(kwargs)))
        for index, step in enumerate(self.steps):
            x = step(x, *args[1:], **kwargs) if index == self.host else step(x)
        return x
