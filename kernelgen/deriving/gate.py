"""The gate of an experts module, as Triton device functions for use inside a matmul kernel."""

from dataclasses import dataclass
from typing import Any

import torch

from ..plan.probing import NoMatch
from .code import in_order, listing
from .gradients import differentiate
from .op import render
from .printing import reference
from .printing.triton import Expressions, Scalars
from .trace.axes import leaves, same
from .trace.recording import RESERVED, Recording
from .trace.tracer import Tracer
from .trace.values import INPUT, ROUND, Traced, node


@dataclass(frozen=True)
class Gate:
    interleaved: bool  # gate and up alternate in the projection's output, or else are its halves
    scalars: dict[str, str]  # the functions' last arguments, and how a layer computes each
    guards: list[str]  # tests on the layer's `self`, under which the functions are right
    kernel: str  # a file that defines `gate_value` and `gate_gradients` in Triton
    reference: str  # a file that defines `gate_value` in PyTorch


class _GateTracer(Tracer):
    """Follows the one thing that may happen to the projection's output: its split in two."""

    whole = object()

    def __init__(self, recording: Recording, halves: tuple[Traced, ...]) -> None:
        super().__init__(recording)
        self.halves, self.interleaved = halves, set[bool]()

    def attribute(self, owner: Any, name: str) -> Any:
        if owner is not self.whole:
            return super().attribute(owner, name)
        if name != "chunk":
            raise NoMatch(f"its gate uses `{name}` of the projection's output before splitting it")
        return self._chunk

    def _chunk(self, chunks: int, dim: int = 0) -> tuple[Traced, ...]:
        if (chunks, dim) != (2, -1):
            raise NoMatch("its gate doesn't split the last dimension in two")
        self.interleaved.add(False)
        return self.halves

    def item(self, container: Any, index: Any) -> Any:
        if container is not self.whole:
            return super().item(container, index)
        starts = [start for start in (None, 0, 1) if index == (..., slice(start, None, 2))]
        if not starts:
            raise NoMatch("its gate takes parts that are neither halves nor alternate columns")
        self.interleaved.add(True)
        return self.halves[starts[0] or 0]


def derive_gate(experts: Any) -> Gate:
    """Traces `_apply_gate`, or `act_fn` if there is no gate. Raises `NoMatch` if it can't."""
    recording, has_gate = Recording(), getattr(experts, "has_gate", True)
    names = ["gate", "up"] if has_gate else ["up"]
    inputs = tuple(recording.read(name, torch.empty(2, 3)) for name in names)
    inputs[0] * inputs[-1]  # joins their axes
    tracer = _GateTracer(recording, inputs)
    function = tracer.attribute(
        recording.read("self", experts), "_apply_gate" if has_gate else "act_fn"
    )
    result = tracer.call(function, [tracer.whole] if has_gate else inputs, {})
    is_elementwise = isinstance(result, Traced) and same(result.dims, inputs[0].dims)
    if not is_elementwise or result.reduced or list(recording.tensors) != names:
        raise NoMatch("its gate isn't an elementwise function of the projection alone")
    steps = in_order([result.node], lambda step: step.args)
    if recording.jumps and any(step.op is ROUND for step in steps):
        raise NoMatch("its gate compares or rounds a value that depends on the dtype")
    if len(tracer.interleaved) > 1 or any(axis.stated for axis in leaves(*result.dims)):
        raise NoMatch("its gate splits the projection's output in two ways")

    scalars = Scalars(recording.leaves)
    forward = Expressions(recording, scalars)
    lines, (value,) = listing([forward(result.node)], RESERVED | {*scalars.names.values()})
    seed = (result.node, node(INPUT, detail="d_output"), True)
    gradients = differentiate([seed], [tensor.node for tensor in inputs], lambda _: True)
    backward = Expressions(recording, scalars)
    results = backward.gradients([result.node], gradients, [tensor.node for tensor in inputs])
    reserved, finals = {*RESERVED, *recording.leaves}, [f"d_{name}" for name in names]
    back_lines, values = listing(results, reserved, finals)

    # Both files take the module's own numbers, and the device functions derive the others.
    sources = {name: leaf.source for name, leaf in recording.leaves.items()}
    numbers = [name for name in reference.arguments(recording, [result]) if name not in names]
    derived = [f"{name} = {text}" for text, name in scalars.names.items() if name != text]
    if any(mark in line for line in derived for mark in ("math.", "torch.", ".shape")):
        raise NoMatch("its gate computes a constant that a device function can't")
    context = {"tensors": names, "scalars": numbers}
    return Gate(
        interleaved=True in tracer.interleaved,
        scalars={name: sources[name] for name in numbers},
        guards=recording.conditions(sources),
        kernel=render(
            "gate_kernel.py",
            **context,
            formula=reference.formula([result], ["output"]),
            forward=[*derived, *lines, f"return {value}"],
            backward=[*derived, *back_lines, f"return {', '.join(values)}"],
        ),
        reference=render("gate_reference.py", **context, body=reference.body([result], False)),
    )
