"""Handing a convolution's bias and layout to the kernel that follows it."""

import ast
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ..plan import stock_code as code

HELPER = "convolve_channels_last"  # in `_support/channels_last.py`
_KINDS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def as_on_a_gpu(conv: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    """Stands in for the helper while a forward is traced."""
    y = conv(x).movedim(1, -1).contiguous()
    return y, y.new_zeros(y.shape[-1])


def split_convolutions(
    steps: Sequence[ast.stmt], variables: Mapping[str, Any], but: Collection[str]
) -> tuple[list[ast.stmt], dict[ast.stmt, str]]:
    """The steps, with each convolution as two. And each second half, with the step it came from."""
    result: list[ast.stmt] = []
    halves = {}
    for number, step in enumerate(steps):
        match step:
            case ast.Assign(targets=[ast.Name(id=target)], value=ast.Call(args=[x], keywords=[])):
                name = code.own_attribute(step.value.func)  # type: ignore[attr-defined]
                conv = getattr(variables.get("self"), name or "", None)
                # In groups, cuDNN may be faster with the channels first.
                if type(conv) in _KINDS and conv.groups == 1 and ast.unparse(step) not in but:  # type: ignore[union-attr]
                    y, bias = f"_part{number}_convolved", f"_part{number}_conv_bias"
                    first = f"{y}, {bias} = {HELPER}(self.{name}, {ast.unparse(x)})"
                    second = f"{target} = ({y} + {bias}).movedim(-1, 1).contiguous()"
                    result += map(code.statement, (first, second))
                    halves[result[-1]] = ast.unparse(step)
                    continue
        result.append(step)
    return result, halves
