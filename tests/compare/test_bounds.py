import numpy as np
import pytest
import torch

from kernelgen.compare.bounds import Bounds, OutOfBounds

TensorDescriptor = pytest.importorskip("triton.tools.tensor_descriptor").TensorDescriptor


def addresses(tensor):
    return tensor.data_ptr() + tensor.element_size() * np.arange(tensor.numel())


def test_a_descriptor_may_span_two_tensors_and_nothing_between_them():
    lower, between, upper = sorted((torch.zeros(4, 8) for _ in range(3)), key=torch.Tensor.data_ptr)
    apart = (upper.data_ptr() - lower.data_ptr()) // 4
    bounds = Bounds([TensorDescriptor(lower, [2, 4, 8], [apart, 8, 1], [2, 4, 8])])
    bounds.check("tl.load", np.concatenate([addresses(lower), addresses(upper)]))
    with pytest.raises(OutOfBounds, match="32 elements"):
        bounds.check("tl.load", addresses(between))
    with pytest.raises(OutOfBounds, match="1 elements"):
        bounds.check("tl.load", addresses(upper) + 4)


def test_a_descriptor_with_too_many_rows_is_out_of_bounds():
    x = torch.zeros(4, 4)
    bounds = Bounds([TensorDescriptor(x, [5, 4], [4, 1], [1, 4])])
    with pytest.raises(OutOfBounds, match="4 elements"):
        bounds.check("tl.load", addresses(x) + 16)
