"""A program that is replayed from a tape does what it does in Triton's front end."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelgen.compare.bounds import OutOfBounds
from kernelgen.compare.interpreter import Interpreter

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402

from kernelgen.compat import triton_tapes  # noqa: E402

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")
entered = []


@triton.jit
def note_entry():
    entered.append(1)


@triton.jit
def walk(x, counts, out, calls, scale, SHIFT: tl.constexpr):
    """Adds atomically before each branch, so a step that is done twice shows in `calls`."""
    row, col = tl.program_id(0), tl.arange(0, 4)
    values = tl.load(x + row * 4 + col) * scale + SHIFT
    for step in range(tl.load(counts + row)):
        tl.atomic_add(calls, 1)
        if tl.sum(values) > 0:
            values -= step + tl.argmax(values, 0)
        else:
            even, odd = tl.split(values.reshape(2, 2))
            values = tl.cumsum(tl.join(odd, even).reshape(4), 0) + col
    tl.store(out + row * 4 + col, values)


def walked(values, count):
    for step in range(count):
        if values.sum() > 0:
            values = values - (step + values.argmax())
        else:
            values = values[[1, 0, 3, 2]].cumsum(0) + torch.arange(4)
    return values


ROWS = st.tuples(st.lists(st.integers(-9, 9), min_size=4, max_size=4), st.integers(0, 4))


@given(st.lists(ROWS, min_size=1, max_size=4), st.sampled_from([1, 2, 0.5]), st.integers(0, 1))
def test_branches_and_loops_follow_each_programs_own_data(rows, scale, shift):
    x, counts = (torch.tensor(part) for part in zip(*rows, strict=True))
    out, calls = torch.empty(x.shape), torch.zeros(1, dtype=torch.int32)
    walk[(len(x),)](x.float(), counts, out, calls, scale, shift)
    wanted = [walked(row * scale + shift, n) for row, n in zip(x, counts, strict=True)]
    assert out.tolist() == torch.stack(wanted).tolist() and calls.item() == counts.sum()


@triton.jit
def copy(x, out, HOW: tl.constexpr):
    note_entry()
    at = tl.program_id(0) * 4 + tl.arange(0, 2)[:, None] * 2 + tl.arange(0, 2)[None, :]
    block = tl.load(x + at)
    if HOW == "transposed":
        block = block.T
    elif HOW == "tanh":
        block = libdevice.tanh(block)
    elif HOW == "peeked" and tl.sum(block).handle:  # the truth of a handle is that of its data
        block = -block
    tl.store(out + at, block)


def copied(x, how, programs=None):
    with Interpreter().installed():
        copy[(programs or len(x),)](x, out := torch.empty_like(x), how)
    return out


def test_the_front_end_runs_once_for_each_dtype():
    entered.clear()
    for dtype in (torch.float32, torch.int32, torch.float32):
        x = (torch.randn(5, 2, 2) * 9).to(dtype)
        assert torch.equal(copied(x, "once"), x)
    assert len(entered) == 2


def test_a_transpose_is_replayed():
    entered.clear()
    assert torch.equal(copied(x := torch.randn(3, 2, 2), "transposed"), x.mT) and len(entered) == 1


def test_what_is_computed_outside_the_back_end_is_never_taken_for_a_constant():
    x = torch.randn(3, 2, 2)
    torch.testing.assert_close(copied(x, "tanh"), x.tanh())


def test_a_branch_that_the_tape_cannot_see_is_still_taken():
    x = torch.tensor([[[1.0, -1], [2, -2]], [[1, 2], [3, 4]]])
    assert torch.equal(copied(x, "peeked"), torch.stack([x[0], -x[1]]))


def test_an_error_on_a_tape_comes_from_the_kernels_line():
    with pytest.raises(Exception) as raised:
        copied(torch.randn(3, 2, 2), "plain", programs=4)
    assert isinstance(cause := raised.value.__cause__, OutOfBounds)
    assert "block = tl.load(x + at)" in str(pytest.ExceptionInfo.from_exception(cause).getrepr())


@pytest.mark.parametrize("limit", ["MOST_BYTES_OF_A_PROGRAM", "MOST_BYTES_OF_ALL_TAPES"])
def test_past_a_limit_on_memory_no_tape_is_kept(monkeypatch, limit):
    monkeypatch.setattr(triton_tapes, limit, 1000)
    entered.clear()
    assert torch.equal(copied(x := torch.randn(3, 2, 2), limit), x) and len(entered) == 3
