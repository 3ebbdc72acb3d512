"""The table's poolings. A kernel's tile gets a third axis, for the taps of each window."""

from collections.abc import Sequence
from math import prod

from ...plan.probing import NoMatch
from ..code import Expr
from .axes import Axis, Dim, leaves
from .operations import equal, operation, primitive, where
from .reductions import mean
from .values import WINDOW_SUM, Primitive, Traced, node

Sizes = int | Sequence[int]
MOST_TAPS = 128  # a tile holds them all

_first = primitive("_first_tap", "pool_windows.first({0}, tap)", boolean=True, hint="is_first")
WINDOW_MAX = Primitive(
    "window_max",
    "pool_windows.largest({0}, in_window)",
    lambda g, y, x: [where(_first(equal(x, y)), g, 0)],
    hint="pooled",
)
POOLS = (WINDOW_SUM, WINDOW_MAX)


def _each(sizes: Sizes, rank: int) -> tuple[int, ...]:
    given = (sizes,) if isinstance(sizes, int) else tuple(sizes)
    return given * rank if len(given) == 1 else given


def _window(rank: int, size: Sizes, stride: Sizes | None, *are_plain: bool) -> tuple[int, ...]:
    window = _each(size, rank)
    if _each(stride or size, rank) != window or not all(are_plain):
        raise NoMatch(
            "its pooling windows overlap, have gaps or are padded, so an element's gradient "
            "doesn't come from exactly one"
        )
    if not 1 < prod(window) <= MOST_TAPS:
        raise NoMatch(f"a kernel pools from 2 to {MOST_TAPS} elements")
    return window


def _positions(x: Traced, rank: int) -> range:
    if len(x.dims) - rank not in (1, 2):
        raise NoMatch("it pools a tensor of another rank")
    return range(-rank, 0)


def _pooled(op: Primitive, x: Traced, window: tuple[int, ...]) -> Traced:
    if x.reduced:
        raise NoMatch("it pools the result of a reduction")
    dims = list(x.dims)
    for index, taps in zip(_positions(x, len(window)), window, strict=True):
        dims[index] = dims[index] if taps == 1 else _windows_of(leaves(dims[index]), taps)
    return x.but(node=node(op, (x * 1).node, detail=window), dims=tuple(dims))


def _windows_of(dim: Dim, taps: int) -> Dim:
    if len(dim) == 1 and not (dim[0].stated or dim[0].taps) and dim[0].size >= taps:
        inner = Axis(taps, [Expr(str(taps))])
        dim[0].parts = Axis(dim[0].size // taps, taps=inner), inner
    windows, *others = leaves(dim) or [Axis(1)]
    if others != [windows.taps] or others[0].size != taps:
        raise NoMatch("it pools a dimension that it has reshaped or pooled")
    return (windows,)


def _add_entries(rank: int) -> None:
    @operation(f"max_pool{rank}d")
    def max_pool(
        x: Traced,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Traced:
        if return_indices:
            raise NoMatch("it needs the indices of its maxima")
        is_dense = {*_each(padding, rank)} == {0} and {*_each(dilation, rank)} == {1}
        return _pooled(WINDOW_MAX, x, _window(rank, kernel_size, stride, is_dense, not ceil_mode))

    @operation(f"avg_pool{rank}d")
    def avg_pool(
        x: Traced,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Traced:
        window = _window(rank, kernel_size, stride, not any(_each(padding, rank)), not ceil_mode)
        return _pooled(WINDOW_SUM, x, window) / (divisor_override or prod(window))

    @operation(f"adaptive_avg_pool{rank}d")
    def adaptive_avg_pool(x: Traced, output_size: Sizes) -> Traced:
        if {*_each(output_size, rank)} != {1}:
            raise NoMatch("its adaptive pooling has windows of several sizes")
        return mean(x, _positions(x, rank), keepdim=True)


for _rank in (1, 2, 3):
    _add_entries(_rank)
