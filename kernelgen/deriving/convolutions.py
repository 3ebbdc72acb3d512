"""Handing a convolution's bias and layout to the kernel that follows it."""

import ast
import re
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
            case ast.Assign(
                targets=[ast.Name(id=target)], value=ast.Call(func=callee, args=[x], keywords=[])
            ) if _is_a_convolution(ast.unparse(callee), variables) and ast.unparse(step) not in but:
                y, bias = f"_part{number}_convolved", f"_part{number}_conv_bias"
                first = f"{y}, {bias} = {HELPER}({ast.unparse(callee)}, {ast.unparse(x)})"
                second = f"{target} = ({y} + {bias}).movedim(-1, 1).contiguous()"
                result += map(code.statement, (first, second))
                halves[result[-1]] = ast.unparse(step)
            case _:
                result.append(step)
    return result, halves


def _is_a_convolution(source: str, variables: Mapping[str, Any]) -> bool:
    """One in groups is left alone, as cuDNN may be faster there with the channels first."""
    owner = variables.get("self")
    children = dict(owner.named_modules(prefix="self")) if isinstance(owner, nn.Module) else {}
    child: Any = children.get(re.sub(r"\[(\d+)\]", r".\1", source))
    return type(child) in _KINDS and child.groups == 1
