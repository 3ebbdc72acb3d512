"""How the experts' weights lie in memory, which their kernels take as constants."""

from typing import Any, NamedTuple, Optional

from torch import Tensor

from .._support.projection import Projection


class Layout(NamedTuple):
    shape: tuple[int, ...]  # (experts, outputs, inputs)
    strides: tuple[int, ...]
    format: Any  # of FP8 weights, whose bytes are the layer's `weight`. Otherwise None
    device: int

    def constants(self) -> dict[str, Any]:
        unpacking = dict.fromkeys(["PACKED", "VALUES", "SCALES"])
        if self.format is not None:
            unpacking = self.format.constants(self.shape[2], 1, self.device)
        return {"SHAPE": tuple(self.shape), "STRIDES": self.strides, **unpacking}


def layout_of(layer: Projection) -> Layout:
    weight, format = layer.weight, layer.packing and layer.packing.format
    return Layout(weight.shape, weight.stride(), format, weight.get_device())


def scales_of(layer: Projection) -> Optional[Tensor]:
    return None if layer.packing is None else layer.packing.tensors[1]
