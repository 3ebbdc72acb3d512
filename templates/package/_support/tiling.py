"""Block sizes and the grid for a kernel that takes tiles of rows and columns."""

import functools
from typing import Any, NamedTuple, Optional

import torch
import triton
import triton.language as tl
from torch import Tensor

from .card_table import every, tuned
from .launch import Launch, cdiv, is_hopper, processor_count, shared_bytes
from .partial_sums import new_parts, totals

WARP_COLS = 256  # what one warp loads at once, in 16 bits
CROSSED_ROWS = 32  # a cache line of float32
SHORT_LOOP = 16  # one program does so many tiles sooner than a second launch could add up parts
SPARE_BYTES = 27 * 1024  # of shared memory, that a pipeline has to leave


class Tuning(NamedTuple):
    elements: int  # in one tile, a power of two. A row that has to stay whole may be wider.
    warps: int  # for a tile of that size. The two grow and shrink together.
    # These two are for a backward kernel that loops over rows, to sum a weight's gradient.
    programs_per_sm: int = 1
    stages: int = 1  # of software pipelining, on Hopper


class Grid(NamedTuple):
    launch: Launch
    programs: int
    splits: int  # how many programs divide the rows among them
    col_blocks: int  # and the columns


def _other_tunings(tuning: Tuning, **_: Any) -> list[Tuning]:
    found = every(elements=(1024, 2048, 4096, 8192, 16384), warps=(2, 4, 8, 16))
    tiles = [tuning._replace(**t) for t in found if 256 <= t["elements"] // t["warps"] <= 2048]
    if tuning.stages == 1:
        return tiles
    loops = every(programs_per_sm=(2, 6), stages=(1, tuning.stages))
    return [t._replace(**loop) for t in tiles if t.warps in (4, 8) for loop in loops]


@tuned(_other_tunings, near=["rows", "width", "others"])
def tuning_for(
    kernel: str, tuning: Tuning, rows: int, width: int, others: int, device: int
) -> Tuning:
    return tuning if device >= 0 and is_hopper(device) else tuning._replace(stages=1)


class Tiling:
    def __init__(
        self,
        kernel: Any,
        tuning: Tuning,
        *,
        whole_rows: bool = False,
        crossed: bool = False,
        taps: int = 1,
        loads: int = 1,
        fma: bool = True,
        **constants: Any,
    ) -> None:
        """`loads` counts the tiles that each step of a loop reads, which a pipeline has to hold.
        `crossed` says that a tensor has the rows side by side in memory, in place of the columns.
        `taps` counts the elements that are read for each one of a tile, as by a pooling.

        Turn `fma` off where a product has to be rounded: before a comparison, say, or where its
        mean is taken from it, which would otherwise not give zero for a constant row.
        """
        self.options = constants if fma else {**constants, "enable_fp_fusion": False}
        self.kernel, self.tuning, self.whole_rows, self.loads = kernel, tuning, whole_rows, loads
        self.crossed, self.taps = crossed, triton.next_power_of_2(taps)
        self.grid = functools.lru_cache(maxsize=4096)(self._grid)
        self._launches: dict[tuple, Launch] = {}

    def least_rows(self, rows: int) -> int:
        return min(triton.next_power_of_2(rows), CROSSED_ROWS) if self.crossed else 1

    def _grid(self, rows: int, width: int = 1, others: int = 1, device: int = -1) -> Grid:
        """`others` counts the positions along any further axes, such as groups or channels."""
        tuning = tuning_for(self.kernel.fn.__name__, self.tuning, rows, width, others, device)
        elements, warps, programs_per_sm, stages = tuning
        elements = max(elements // self.taps, min(elements, 32 * warps))  # one for each thread
        cols, least_rows = triton.next_power_of_2(width), self.least_rows(rows)
        if not self.whole_rows:
            cols = min(cols, max(1, elements // least_rows))
        elif cols * least_rows > elements:
            growth, elements = cols * least_rows // elements, cols * least_rows
            warps, programs_per_sm = min(warps * growth, 16), max(1, programs_per_sm // growth)
        elif WARP_COLS < cols < WARP_COLS * warps and not self.crossed:
            # A reduction is slow if the warps divide both a tile's rows and its columns.
            share = WARP_COLS * warps // cols
            elements, warps = max(elements // share, cols), warps // share
            programs_per_sm = programs_per_sm * share * 3 // 4  # fewer fit in the registers
        pipeline_bytes = (stages - 1) * self.loads * self.taps * elements * 4
        if stages > 1 and (device < 0 or pipeline_bytes > shared_bytes(device) - SPARE_BYTES):
            stages = 1
        # An index also has to reach the end of a last tile that is partly empty.
        is_small = rows * width * others < 2**31 and max(rows, width) < 2**30
        settings = {
            "WIDTH": width,
            "INDEX": tl.int32 if is_small else tl.int64,
            "BLOCK": elements,
            "BLOCK_ROWS": max(1, elements // cols),
            "BLOCK_COLS": cols,
            "STAGES": stages,
        }
        splits, col_blocks = cdiv(rows, settings["BLOCK_ROWS"]), cdiv(width, cols)
        settings = {name: settings[name] for name in self.kernel.arg_names if name in settings}
        if "STAGES" in settings:
            resident = programs_per_sm * processor_count(device)
            is_short = splits <= SHORT_LOOP and others * col_blocks == 1
            splits = 1 if is_short else min(splits, cdiv(resident, others * col_blocks))
        key = (*settings.values(), warps)
        if key not in self._launches:
            self._launches[key] = Launch(self.kernel, **settings, **self.options, num_warps=warps)
        return Grid(self._launches[key], splits * others * col_blocks, splits, col_blocks)


def parts_for(weight: Optional[Tensor], count: int) -> Optional[Tensor]:
    """Room for `count` partial sums of a gradient. A single one is the gradient itself."""
    if count == 1 and weight is not None:
        return torch.empty_like(weight)
    return new_parts(count, weight)


def total_of(parts: Any, weight: Optional[Tensor]) -> Optional[Tensor]:
    if weight is None or parts.numel() == weight.numel():
        return parts
    return totals([parts], (weight,))[0]
