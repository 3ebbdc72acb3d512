"""Transformers' own `generate`, with each step after the prefill replayed from a CUDA graph.

Its loop asks the model whether the step is compiled, and then for the compiled function. We answer
both questions on the instance, and the function that we give is a `Loop`.

    loop.py        one call of `generate`
    step.py        one step at fixed addresses, and those that are kept between calls
    cache.py       the step's cache, which borrows the contents of the stock one
    graph.py       the capture
    watch.py       what a graph takes for granted about the model
    sampling.py    temperature, top-k, top-p and the draw
"""

import sys
import weakref
from types import FrameType
from typing import Any, Optional

from torch import nn

from .._support.holders import for_each_model
from .._support.own_code import lasting_name
from .graph import Uncapturable
from .loop import Loop
from .step import Shelf

_SEAM = "_valid_auto_compile_criteria", "get_compiled_call"


def decode_in_graphs(layer: nn.Module, home: str) -> None:
    """Call this in a Layout's `__init__`. `home` is the module whose models it is proven for."""

    def join(model: Any) -> None:
        if any(lasting_name(cls.__module__) == home for cls in type(model).__mro__):
            add_decode_graph(model)

    for_each_model(layer, join)


def add_decode_graph(model: Any) -> None:
    if all(hasattr(type(model), name) for name in _SEAM) and "decode_graph" not in vars(model):
        model.decode_graph = graph = DecodeGraph(model)
        vars(model).update(zip(_SEAM, (graph.is_compiled, graph.compiled_call)))


class DecodeGraph:
    """The model's `decode_graph`. Set its `enabled` to False, and `generate` runs eagerly.

    After a call, `replays` counts its steps that came from a graph, and `reason` says why any
    others didn't.
    """

    def __init__(self, model: Any, enabled: bool = True) -> None:
        self.model = weakref.ref(model)  # or `del model` wouldn't free its weights
        self.shelf = Shelf()
        self.enabled = enabled
        self.replays = 0
        self.reason: Optional[str] = None

    def __reduce__(self) -> tuple:
        """A copy or a pickle of the model starts with no graphs."""
        return DecodeGraph, (self.model(), self.enabled)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "enabled" and not value:
            self.shelf = Shelf()

    def is_compiled(self, model_kwargs: dict[str, Any], config: Any) -> Any:
        """Stock's answer if that is yes. Otherwise a `Loop`, if the call can use one."""
        caller = sys._getframe(1)
        model = self._model_of(caller)
        self.replays, self.reason = 0, None
        try:
            if type(model)._valid_auto_compile_criteria(model, model_kwargs, config):
                self.reason = "Transformers compiles a model that has a static cache"
                return True
            if model.kernel_config is not None and not model.use_kernels:
                raise Uncapturable("use_kernels is False")
            if not self.enabled:
                raise Uncapturable("decode_graph.enabled is False")
            return Loop(model, self, caller)
        except Uncapturable as obstacle:
            self.reason = str(obstacle)
            return False

    def compiled_call(self, compile_config: Any = None) -> Any:
        caller = sys._getframe(1)
        model, answer = self._model_of(caller), caller.f_locals.get("is_compiled")
        if isinstance(answer, Loop):
            return answer
        return type(model).get_compiled_call(model, compile_config)

    def _model_of(self, caller: FrameType) -> Any:
        """A shallow copy of the model has this object too."""
        model = caller.f_locals.get("self")
        return model if getattr(model, "decode_graph", None) is self else self.model()
