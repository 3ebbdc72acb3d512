import pytest
import torch
import triton
import triton.language as tl

from kernelgen.compare.bounds import OutOfBounds
from kernelgen.compare.interpreter import Interpreter

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")


@triton.jit
def pick(x_ptr, index_ptr, y_ptr):
    tl.store(y_ptr, tl.load(x_ptr + tl.load(index_ptr)))


@triton.jit
def follow(table_ptr, y_ptr, offset):
    tl.store(y_ptr, tl.load(tl.load(table_ptr).to(tl.pointer_type(tl.float32)) + offset))


def assert_out_of_bounds(launch):
    with pytest.raises(triton.TritonError) as caught:
        launch()
    assert isinstance(caught.value.__cause__, OutOfBounds)


def test_an_int64_index_past_the_end_is_caught():
    x, y = torch.arange(4.0), torch.zeros(1)
    with Interpreter().installed():
        pick[(1,)](x, torch.tensor([3]), y)
        assert y.item() == 3
        assert_out_of_bounds(lambda: pick[(1,)](x, torch.tensor([4]), y))


def test_a_table_of_pointers_reaches_its_tensors_and_no_further():
    x, y = torch.arange(4.0), torch.zeros(1)
    table = torch.tensor([x.data_ptr()])
    with Interpreter().installed():
        follow[(1,)](table, y, 3)
        assert y.item() == 3
        assert_out_of_bounds(lambda: follow[(1,)](table, y, 4))
