"""The step between an expert's two projections, and finding which one a module has."""

from collections.abc import Sequence
from typing import Any, Callable, NamedTuple, Optional

import torch
from torch import Tensor

from .._support.moe import stock_gate
from ..mlp.reference import ACTIVATIONS


class Gate(NamedTuple):
    name: str  # of an activation, or of a model's own gate
    # Where a gate column's up column lies: "halves" or "interleaved". None if there is no up.
    pairing: Optional[str] = "halves"
    settings: tuple[float, ...] = ()  # the numbers that a model's own gate takes


STANDARD = [
    Gate(name, pairing) for pairing in ("halves", "interleaved", None) for name in ACTIVATIONS
]
_references: dict[str, Callable[..., Tensor]] = {}
_device_functions: dict[str, Any] = {}


def add_gate(name: str, reference: Callable[..., Tensor], device_function: Any) -> str:
    """Register a model's own gate, and return its name. See gate_kernel.py for the signature."""
    _references[name], _device_functions[name] = reference, device_function
    return name


def apply_gate(both: Tensor, gate: Gate) -> Tensor:
    """The gate in plain PyTorch, on the up projection's output."""
    if gate.pairing == "interleaved":
        parts = both[..., ::2], both[..., 1::2]
    else:
        parts = both.chunk(2 if gate.pairing else 1, dim=-1)
    if gate.name in _references:
        return _references[gate.name](*parts, *gate.settings)
    value = ACTIVATIONS[gate.name](parts[0])
    return value * parts[1] if gate.pairing else value


def find_gate(experts: Any, own: Sequence[Gate] = ()) -> Optional[Gate]:
    """The gate, among the standard ones and `own`, that gives the same values as the module's."""
    exact: Any = {"device": "cpu", "dtype": torch.float64}  # whatever the model is built with
    # Far values show a clamp, wherever a config has put it.
    sizes = torch.cat([torch.logspace(-2, 5, 29, **exact), torch.arange(12, **exact)])
    values = torch.cat([sizes, -sizes])
    first, second = torch.cartesian_prod(values, values).unbind(1)
    probe = torch.stack([first, second, second, first.flip(0)], dim=1)
    try:
        wanted = stock_gate(experts)(probe.clone())
    except (RuntimeError, TypeError):  # it has weights, or insists on the model's width
        return None
    numbered = [gate for gate in own if all(type(n) in (int, float) for n in gate.settings)]
    for gate in (*STANDARD, *numbered):
        found = apply_gate(probe, gate)
        if found.shape == wanted.shape and _agree(found, wanted.double(), probe):
            return gate._replace(settings=tuple(map(float, gate.settings)))
    return None


def _agree(found: Tensor, wanted: Tensor, probe: Tensor) -> bool:
    """Up to float32 rounding, since some gates compute in float32 whatever they are given."""
    slack = 1e-5 * wanted.abs() + 1e-6 * probe.abs().amax(1, keepdim=True)
    return bool(((found - wanted).abs() <= slack).all())


def constants(gate: Gate) -> dict[str, Any]:
    """The arguments that put this gate in a kernel."""
    from .gate_kernel import gated, ungated  # which needs Triton

    if gate.name in _device_functions:
        function, settings = _device_functions[gate.name], gate.settings
        return {"GATE": function, "SETTINGS": settings, "PAIRING": gate.pairing}
    function = gated if gate.pairing else ungated
    return {"GATE": function, "SETTINGS": gate.name, "PAIRING": gate.pairing}
