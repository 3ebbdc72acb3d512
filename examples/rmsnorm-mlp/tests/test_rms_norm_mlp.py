import pytest
from accuracy import DTYPES, assert_matches, linear, random

from rmsnorm_mlp.mlp import activate, project, reference
from rmsnorm_mlp.norm_mlp import norm_project
from rmsnorm_mlp.rms_norm import reference as norm_reference

HIDDEN = 1024
INNER = 200  # the model's is 3072, which is slow under Triton's interpreter


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 37])
def test_the_activation_and_its_gradient_match_the_reference(rows, dtype):
    assert_matches(
        lambda x: activate(x, "silu", gated=True),
        lambda x: reference.activate(x, "silu", gated=True),
        random(rows, 2 * INNER, dtype=dtype),
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 5, 37])
def test_the_projection_matches_the_reference_in_inference(rows, dtype):
    assert_matches(
        lambda x, weight: project(x, linear(weight), "silu", gated=True),
        lambda x, weight: reference.project(x, weight, None, "silu", gated=True),
        random(rows, HIDDEN, dtype=dtype),
        random(2 * INNER, HIDDEN, dtype=dtype) / HIDDEN**0.5,
        grad=False,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "grad"), [(1, False), (5, False), (37, True)])
def test_the_norm_and_the_projection_together_match_the_reference(rows, grad, dtype):
    weight = random(2 * INNER, HIDDEN, dtype=dtype) / HIDDEN**0.5

    def kernel(x, scale):
        return norm_project(x, scale, 1e-06, linear(weight), "silu", gated=True, cast_first=True)

    def plain(x, scale):
        normed = norm_reference.rms_norm(x, scale, 1e-06, cast_first=True)
        return reference.project(normed, weight.to(x.dtype), None, "silu", gated=True)

    x = random(rows, HIDDEN, dtype=dtype)
    assert_matches(kernel, plain, x, random(HIDDEN, dtype=dtype, seed=1), grad=grad)
