"""Classes with unusual shapes that no default twin runs, so the sweep can't reach them."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from derived_code import Layer, assert_same

pytestmark = pytest.mark.thorough

# The model, the class, its arguments for a width, and its inputs' shapes for that width.
CASES = [
    ("falcon_h1", "FalconH1RMSNormGated", lambda w: (w, 1e-5, 2), lambda w: [(2, 5, w)] * 2),
    ("falcon_h1", "FalconH1RMSNormGated", lambda w: (w, 1e-5, 1, False), lambda w: [(2, 5, w)] * 2),
    ("detr", "DetrFrozenBatchNorm2d", lambda w: (w,), lambda w: [(2, w, 3, w + 1)]),
    ("vitdet", "VitDetLayerNorm", lambda w: (w,), lambda w: [(2, w, 3, 5)]),
    ("eomt", "EomtLayerNorm2d", lambda w: (w,), lambda w: [(2, w, 3, 5)]),
    ("videoprism", "VideoPrismLayerNorm", lambda w: (w,), lambda w: [(2, 3, w)]),
    ("informer", "InformerStdScaler", lambda w: (SimpleNamespace(),), lambda w: [(2, w, 3)] * 2),
    ("informer", "InformerMeanScaler", lambda w: (SimpleNamespace(),), lambda w: [(2, w, 3)] * 2),
    (
        "vits",
        "VitsElementwiseAffine",
        lambda w: (SimpleNamespace(depth_separable_channels=w),),
        lambda w: [(2, w, 7), (2, 1, 7)],
    ),
]


@pytest.mark.parametrize(("model", "name", "settings", "shapes"), CASES)
def test_a_kernel_from_one_width_is_right_at_another(model, name, settings, shapes):
    cls = getattr(import_module(f"transformers.models.{model}.modeling_{model}"), name)

    def made(width):
        torch.manual_seed(0)
        module = cls(*settings(width))
        for tensor in module.state_dict().values():
            tensor.uniform_(0.5, 1.5)
        return module.eval(), *(torch.rand(shape) + 0.1 for shape in shapes(width))

    layer = Layer(*made(12))
    stock, *args = made(20)
    assert_same(layer.on(stock), stock, *args)
