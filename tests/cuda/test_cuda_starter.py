import pytest
import torch
from accuracy import random

# One worker, so that it compiles once.
pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("cuda-bodies")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(), (0, 8), (3, 7), (3, 12), (3, 37, 128)], ids=str)
def test_the_starter_op_copies_values_and_gradients(bodies, shape, dtype):
    x, dy = random(*shape, dtype=dtype).requires_grad_(), random(*shape, dtype=dtype, seed=1)
    y = bodies.starter.starter(x)
    assert type(y.grad_fn).__name__ == "_OpBackward"
    assert torch.equal(y, x)
    assert torch.equal(torch.autograd.grad(y, x, dy)[0], dy)
