"""The parts of a mixer's projection, which its kernels read where they lie."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Optional

from torch import Tensor


@dataclass(frozen=True)  # Triton 3.6 would forget the names of a tuple's fields
class Span:
    """One part's columns in each token's row. Kernels take this as one constant.

    Parts may take turns, a run of each at a time, as Qwen3-Next's do for each key head.
    """

    start: int
    width: int  # all its runs together
    run: int
    pitch: int  # from one run's start to the next one's
    stride: int  # from one token's row to the next one's
    channel: int = 0  # its first in the convolution

    def of(self, projected: Tensor) -> Tensor:
        """From (batch, tokens, stride) to a view of (batch, tokens, runs, run)."""
        end = self.start + (self.width // self.run - 1) * self.pitch + self.run
        return projected[..., self.start : end].unfold(-1, self.run, self.pitch)


class Parts(NamedTuple):
    convolved: tuple[Span, ...]  # up to three
    others: tuple[Span, ...] = ()
    activation: Optional[str] = None  # after the convolution

    def input_of(self, projected: Tensor) -> list[Tensor]:
        """The convolution's input, as (batch, tokens, width) for each part."""
        return [span.of(projected).flatten(2) for span in self.convolved]


def in_turns(
    widths: Sequence[int], stride: int, start: int = 0, turns: int = 1
) -> tuple[Span, ...]:
    """Parts that follow each other from `start`, so many times over."""
    pitch, spans, before = sum(widths) // turns, [], 0
    for width in widths:
        spans.append(Span(start + before // turns, width, width // turns, pitch, stride, before))
        before += width
    return tuple(spans)


def with_span(part: Tensor) -> tuple[Tensor, Span]:
    """For a (batch, tokens, runs, run): a kernel's argument, and where the values lie in it."""
    batch, tokens, runs, run = part.shape
    by_batch, stride, pitch, step = part.stride()
    stride = stride if tokens > 1 else by_batch
    if (run > 1 and step != 1) or (batch > 1 and by_batch != tokens * stride):
        return with_span(part.contiguous())
    return part, Span(0, runs * run, run, pitch, stride)
