"""Putting the fused loss into a model, whose own `forward` still runs from start to end.

In a training step with labels, the head returns `Deferred` logits. Every other call is untouched.
"""

import inspect
import sys
import threading
from typing import Any, Optional

import torch
from torch import Tensor, nn

from .._support.holders import for_each_model
from .._support.projection import LINEAR
from .._support.runtime import fall_back, is_transforming
from .._support.stock import Stock, is_stock, is_switched_off
from .deferred import Deferred, HeadInput
from .late import late_logits

_step = threading.local()  # `head` and `loss`, from when a model is called until its head is
_LOSSES = "transformers.loss.loss_utils"
_STOCK_LOSSES = [Stock(f"{_LOSSES}.{name}") for name in ("ForCausalLMLoss", "ForMaskedLMLoss")]


def add_loss(backbone: nn.Module, loss: Any) -> nn.Module:
    """Give `loss` to the model that comes to hold `backbone`, as its child `fused_loss`."""
    waiting = [loss]

    def join(model: Any) -> None:
        def post_init() -> None:  # a model builds its head after its backbone, and then calls this
            del model.post_init
            model.post_init()
            _hook(model)

        if waiting and not hasattr(model, "fused_loss"):
            _give(model, waiting.pop())
            model.post_init = post_init

    for_each_model(backbone, join)
    return backbone


def add_loss_to_loaded(model: Any, loss: Any) -> None:
    _give(model, loss)
    _hook(model)


def _give(model: Any, loss: Any) -> None:
    model.fused_loss = loss
    loss.enabled = True


def _hook(model: Any) -> None:
    arguments = list(inspect.signature(type(model).forward).parameters)[1:]
    if "labels" in arguments and (head := model.get_output_embeddings()) is not None:
        model.fused_loss.labels_position = arguments.index("labels")
        head.register_forward_pre_hook(_before_head)
        model.register_forward_pre_hook(_before_model, with_kwargs=True)
        model.register_forward_hook(_after_model, prepend=True, always_call=True)


def _before_model(model: Any, args: tuple, kwargs: dict) -> None:
    loss, _step.head = model.fused_loss, None
    if not (model.training and loss.enabled) or is_switched_off(loss.__dict__) or is_transforming():
        return
    position = loss.labels_position
    if (args[position] if position < len(args) else kwargs.get("labels")) is None:
        return
    head = model.get_output_embeddings()
    if reason := _obstacle(model, head):
        fall_back(f"the fused loss is off, since {reason}")
        return
    if _before_head not in head._forward_pre_hooks.values():  # the head has been replaced
        head.register_forward_pre_hook(_before_head)
    _step.head, _step.loss = head, loss


def _obstacle(model: Any, head: nn.Module) -> Optional[str]:
    """Why the logits can't be deferred: other code would meet them, or the weight could move."""
    if not (is_stock(model, Stock(), is_running=True) and _has_stock_loss(model)):
        return "the model has a loss function or a forward of its own"
    for module in _path(model, head):
        stock = LINEAR._replace(hooks=(_before_head,)) if module is head else Stock()
        if not is_stock(module, stock):
            return "the head is wrapped, quantised, offloaded, sharded or hooked"
    return None if "weight" in head._parameters else "the model is a replica"


def _has_stock_loss(model: Any) -> bool:
    if "_loss_function" in model.__dict__:
        return False
    table, kind = sys.modules[_LOSSES].LOSS_MAPPING, getattr(model, "loss_type", None)
    function = table[kind if kind in table else "ForCausalLM"]
    return any(is_stock(function, stock) for stock in _STOCK_LOSSES)


def _path(model: Any, head: nn.Module) -> list[nn.Module]:
    """The modules below `model` that the head's output passes through."""
    beside = [child for child in model.children() if child is not model.base_model]
    return [m for child in beside for m in child.modules() if any(n is head for n in m.modules())]


def _before_head(head: nn.Module, args: tuple) -> Optional[tuple]:
    if getattr(_step, "head", None) is not head:
        return None
    loss, _step.head, _step.loss = _step.loss, None, None
    return (HeadInput(args[0], loss),) if args and type(args[0]) is Tensor else None


def _after_model(model: Any, args: tuple, output: Any) -> Any:
    _step.head = _step.loss = None
    if not model.training or output is None:
        return None
    items = output.values() if isinstance(output, dict) else output if type(output) is tuple else ()
    loss = next(iter(items), None)
    if type(output) is tuple:
        return tuple(_returned(item, loss, model) for item in output)
    for name, item in list(output.items()) if isinstance(output, dict) else ():
        if isinstance(item, Deferred):
            output[name] = _returned(item, loss, model)
    return output


def _returned(item: Any, loss: Any, model: Any) -> Any:
    if not isinstance(item, Deferred):
        return item
    if item.computed is not None:
        return item.computed
    if torch.compiler.is_compiling():  # a graph can't return a late tensor
        item.readable = False
        return item
    return late_logits(item, loss, model.get_output_embeddings())
