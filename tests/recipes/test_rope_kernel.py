"""Every rotary layout, against the reference and against the models that use it."""

from importlib import import_module

import pytest
import torch
from accuracy import DEVICE, DTYPES, assert_matches, random

from kernelgen.recipes.attention.rotation import Style, match_rotation
from kernelgen.templates.package.attention import reference
from kernelgen.templates.package.rope import rope


def plain(cos, sin, *style):
    return lambda *parts: tuple(reference.rotate(x, cos, sin, *style) for x in parts)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("angles", reference.ANGLES)
@pytest.mark.parametrize("pairs", reference.PAIRS)
def test_layouts_with_columns_that_pass_through(pairs, angles, dtype):
    width = 6 if angles == "pairs" else 12
    cos, sin = (random(2, 2, width, dtype=dtype, seed=seed) for seed in range(2))
    assert_matches(
        lambda q, k: rope(q, k, cos, sin, 2, pairs=pairs, angles=angles),
        plain(cos, sin, pairs, angles),
        random(2, 2, 3, 20, dtype=dtype),
        random(2, 2, 1, 20, dtype=dtype),
    )


def test_slices_of_a_projection_and_complex_angles_are_read_in_place():
    cos, sin = random(1, 3, 4, 2).unbind(-1)

    def parts(x):
        return x[:, :, :2, 4:], x[:, :, 2:, :8]

    def kernel(x):
        q, k = (part.transpose(1, 2) for part in parts(x))
        found = rope(q, k, cos, sin, 1, pairs="adjacent", angles="pairs")
        return tuple(part.transpose(1, 2) for part in found)

    wanted = plain(cos, sin, "adjacent", "pairs")
    assert_matches(kernel, lambda x: wanted(*parts(x)), random(2, 3, 3, 12))


def test_one_tensor_with_no_batch():
    cos, sin = (random(3, 8, seed=seed) for seed in range(2))
    assert_matches(lambda q: rope(q, None, cos, sin, 1), plain(cos, sin), random(3, 2, 8))


def test_second_derivatives_come_from_the_reference():
    cos, sin = (random(1, 2, 8, seed=seed) for seed in range(2))

    def second(function):
        q = random(1, 2, 2, 8).requires_grad_()
        (grad,) = torch.autograd.grad(function(q)[0].pow(3).sum(), q, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), q)

    found = second(lambda q: rope(q, None, cos, sin, 2))
    torch.testing.assert_close(found, second(plain(cos, sin)))


@pytest.mark.thorough
@pytest.mark.parametrize("count", [1, 2])
def test_compiles_whole(count):
    cos, sin = random(1, 3, 4, 2).unbind(-1)
    compiled = torch.compile(
        lambda q, k=None: rope(q, k, cos, sin, 2, pairs="adjacent", angles="pairs"),
        fullgraph=True,
        backend="inductor" if DEVICE == "cuda" else "aot_eager",
    )
    tensors = [random(2, 3, heads, 8) for heads in (2, 1)][:count]
    assert_matches(compiled, plain(cos, sin, "adjacent", "pairs"), *tensors)


@pytest.mark.parametrize(
    ("model", "name", "width", "style"),
    [
        ("llama", "apply_rotary_pos_emb", 8, Style()),
        ("gpt_oss", "apply_rotary_pos_emb", 4, Style("halves", "pairs")),
        ("cohere", "apply_rotary_pos_emb", 8, Style("adjacent", "columns")),
        ("glm4", "apply_rotary_pos_emb", 4, Style("adjacent", "first-half")),
        ("deepseek_v3", "apply_rotary_pos_emb_interleave", 8, Style("unzipped", "first-half")),
        ("nanochat", "apply_rotary_pos_emb", 8, None),  # it turns the other way
    ],
)
def test_a_models_function_is_told_by_what_it_computes(model, name, width, style):
    function = getattr(import_module(f"transformers.models.{model}.modeling_{model}"), name)
    heads, angles = torch.empty(2, 3, 3, 8), torch.empty(2, 3, width)
    found = match_rotation(function, [heads, heads, angles, angles])
    assert (found and found.style) == style
