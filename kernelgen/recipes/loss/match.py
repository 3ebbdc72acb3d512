"""What a model does between its head and its loss, found by running its twin with labels."""

import copy
import inspect
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from transformers import PreTrainedModel

from ...core.errors import one_line
from ...model import Twin
from ...model.quiet import quietly
from ...plan.probing import NoMatch, seeded
from ...templates.package.loss import reference
from ...templates.package.loss.deferred import Deferred, HeadInput


@dataclass(frozen=True)
class Loss:
    bias: bool
    scale: float
    cap: float | None

    @property
    def steps(self) -> list[str]:
        """In words, for the card."""
        steps = ["a bias"] * self.bias + [f"a scale of {self.scale:g}"] * (self.scale != 1)
        return steps + ([] if self.cap is None else [f"a soft cap of {self.cap:g}"])


def match_loss(twin: Twin) -> Loss:
    model: Any = copy.deepcopy(twin.model).train()  # a training step may change its buffers
    if "labels" not in inspect.signature(model.forward).parameters:
        raise NoMatch("it takes no labels")
    head = model.get_output_embeddings()
    if head is None or type(head) is not nn.Linear:
        raise NoMatch("its head isn't one linear layer")
    found: list[Loss] = []

    def loss(*arguments: Any) -> Tensor:
        _, _, bias, _, _, scale, cap = arguments
        found.append(Loss(bias is not None, float(f"{scale:.12g}"), cap))
        return reference.linear_cross_entropy(*arguments)

    inputs = twin.inputs()
    labels = [*inputs.values()][-1]  # the decoder's tokens, if it has its own
    with seeded(), quietly():
        try:
            model(**inputs, labels=labels)
        except Exception as error:  # the model's own code
            raise NoMatch(f"the stock twin fails a training step ({one_line(error)})") from error
        computed = NoMatch("it does more to its logits than add a bias, scale them or cap them")
        with (
            head.register_forward_pre_hook(lambda _, args: HeadInput(args[0], loss)),
            patch.object(Deferred, "compute", side_effect=computed),
        ):
            try:
                model(**inputs, labels=labels)
            except TypeError as error:  # code that takes nothing but a real tensor
                raise computed from error
    if len(found) != 1:
        raise NoMatch("its loss isn't one cross-entropy of its head's output")
    return found[0]


def find_backbone(model: nn.Module) -> type:
    """The class that the package's key names: a model that the root builds as its child."""
    children = [type(child) for child in model.children() if isinstance(child, PreTrainedModel)]
    if not children:
        raise NoMatch("it has no backbone, through which a package could reach it")
    return children[0]
