"""Keeping a compressed-tensors model packed.

Stock unpacks every weight for good at the model's first call, from a hook. We put that off until
something needs it, such as the merging of an adapter, which reads a layer's `weight`.
"""

import sys
from typing import Any, Callable, Optional

import torch
from torch import Tensor, nn

from .._support import backend
from .._support.projection import READERS, Packing, Projection
from .._support.runtime import autocast_dtype, autocasts, needs_grad, opaque, use_kernel
from .._support.stock import is_intercepted, is_switched_off
from .._support.stock_code import home_of
from .._support.switch import when_loaded
from ..decoder import branch
from ..decoder.reference import Inputs, Settings
from .format import ALL_ROWS

Read = Callable[[Any], Optional[Projection]]
_reads: list[Read] = []  # one for each of this package's formats


def keep_packed(layer: nn.Module, read: Read) -> None:
    """Call this in a Layout's `prepare`. `read` gives None for a layer of another format."""
    READERS[__name__, PackedLinear.__name__] = lambda linear, _: linear.read()
    _reads.extend({read} - {*_reads})
    when_loaded(layer, _take_over)


def blocks_of(layer: Any) -> tuple[int, int]:
    """The outputs and the inputs that share a scale."""
    weights = layer.quantization_scheme.weights
    if weights.strategy == "block":
        return tuple(weights.block_structure)
    rows = ALL_ROWS if weights.strategy == "tensor" else 1
    return rows, weights.group_size if weights.strategy == "group" else layer.in_features


class PackedLinear(nn.Linear):
    _unpacking: "_Unpacking"
    _read: Read

    @property
    def weight(self) -> Tensor:
        """Before the model has run, the packed one. PEFT asks for it as it adds an adapter."""
        if self._unpacking.is_due:
            self._unpacking.run()
        return self._parameters["weight" if "weight" in self._parameters else "weight_packed"]

    def read(self) -> Optional[Projection]:
        self._unpacking.is_due = True
        return self._read(self)

    def forward(self, input: Tensor) -> Tensor:
        layer = self.read()
        is_slow = backend.obstacle(input) or (input.is_cpu and not backend.INTERPRETED)
        if layer is None or is_slow or is_switched_off(self.__dict__):  # it runs as in stock
            own_forward = self._unpacking.forwards[self]
            self._unpacking.run()
            return own_forward(input)
        return (_compiled if torch.compiler.is_compiling() else _multiplied)(input, layer)


class _Unpacking:
    """The hook that was put off, and each layer's own forward."""

    def __init__(self, model: Any, layers: dict[Any, Read]) -> None:
        self.model, self.is_due = model, False
        self.hook = model._forward_pre_hooks[model.ct_decompress_hook.id]
        model.ct_decompress_hook.remove()
        self.forwards = {layer: vars(layer).pop(_place_of_forward(layer)) for layer in layers}
        for layer, read in layers.items():
            layer.__class__ = PackedLinear
            vars(layer).update(_unpacking=self, _read=read)
            if "_hf_hook" in vars(layer):
                layer._old_forward = PackedLinear.forward.__get__(layer)

    def run(self) -> None:
        for layer, forward in self.forwards.items():
            layer.__class__ = nn.Linear
            del layer._unpacking, layer._read
            vars(layer)[_place_of_forward(layer)] = forward
        self.hook(self.model, ())


def _take_over(_: nn.Module, model: Any) -> None:
    """The hook unpacks all layers or none, so every one has to be in a format that we read."""
    hook = vars(model).get("ct_decompress_hook")
    if hook is not None and hook.id in model._forward_pre_hooks:
        layers = {m: _read_for(m) for m in model.modules() if "quantization_scheme" in vars(m)}
        if all(layers.values()):  # with none, the hook would only wrap every module
            _Unpacking(model, layers)


def _read_for(layer: Any) -> Any:
    forward = getattr(vars(layer).get(_place_of_forward(layer)), "__func__", None)
    is_its_own = type(layer) is nn.Linear and home_of(forward).startswith("compressed_tensors.")
    if not is_its_own or layer.quantization_scheme.output_activations is not None:
        return None
    if any(weight.is_meta for weight in layer.parameters()):  # offloaded
        return None
    return next((read for read in _reads if read(layer) is not None), None)


def _place_of_forward(layer: Any) -> str:
    """Accelerate wraps the forward of a model that is on several devices."""
    return "_old_forward" if "_hf_hook" in vars(layer) else "forward"


def _compiled(x: Tensor, layer: Any) -> Tensor:
    """With gradients, the compiler gets the unpacking in PyTorch."""
    if needs_grad(x, layer.bias) or autocasts(x) or not use_kernel(x, layer.bias):
        return layer.linear(x)
    format, (weight, scales) = layer.packing
    place = format.reference.__module__, format.rows, format.group
    return _packed_linear(x.contiguous(), weight, scales, layer.bias, *place)


@opaque(lambda x, weight, *_: x.new_empty(*x.shape[:-1], len(weight)))
def _packed_linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Optional[Tensor],
    home: str,
    rows: int,
    group: int,
) -> Tensor:
    packing = Packing(sys.modules[home].format_of(rows, group), (weight, scales))
    return _multiplied(x, Projection(None, bias, None, packing))


def _multiplied(x: Tensor, layer: Projection) -> Tensor:
    y = None
    if use_kernel(x) and not is_intercepted():
        y = branch.compute(Settings(autocast=autocast_dtype(x)), Inputs(x.contiguous(), (layer,)))
    return layer.linear(x) if y is None else y
