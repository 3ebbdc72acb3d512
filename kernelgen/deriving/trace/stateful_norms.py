"""Torch's batch and instance norms. Their `forward` keeps statistics, so it can't be traced."""

from typing import Any

from torch import nn

from ...plan.probing import NoMatch
from ..code import Expr
from . import table
from .recording import Owner, Recording
from .values import Traced, code_of

# With the ranks that each takes as a batch.
BATCH_NORMS = {nn.BatchNorm1d: (2, 3), nn.BatchNorm2d: (4,), nn.BatchNorm3d: (5,)}
RANKS = {**BATCH_NORMS, nn.InstanceNorm1d: (3,), nn.InstanceNorm2d: (4,), nn.InstanceNorm3d: (5,)}


def call_norm(recording: Recording, norm: Owner, x: Any) -> Traced:
    def own(name: str) -> Any:
        return recording.read(f"{norm.source}.{name}", getattr(norm.thing, name))

    def method(name: str, *args: Any) -> Traced:
        return table.call_method(recording, name, args, {})

    kind = type(norm.thing)
    if not isinstance(x, Traced) or len(x.dims) not in RANKS[kind]:
        raise NoMatch(f"it gives {kind.__name__} something other than a batch")
    recording.read_a_shape = True
    keeps_statistics = recording.truth(own("track_running_stats"))
    settings = {"weight": own("weight"), "bias": own("bias"), "eps": own("eps")}
    if kind not in BATCH_NORMS:
        if keeps_statistics:
            raise NoMatch("its instance norm keeps running statistics")
        return table.call_function(recording, nn.functional.instance_norm, [x], settings)
    if not keeps_statistics or norm.source in recording.statistics:
        raise NoMatch("its batch norm runs twice, or keeps no running statistics")

    recording.guards.append(Expr(f"{'not ' * (not recording.training)}{norm.source}.training"))
    recording.statistics[norm.source], running = (), [None, None]
    if recording.training:
        # An empty batch has no statistics, and stock leaves the running ones as they are.
        recording.guards.append(Expr("{0}.numel() > 0", (code_of(recording.inputs_of(x)[0]),)))
        recording.guards.append(Expr(f"{norm.source}.running_mean is not None"))
        wide, dims = method("float", x), (0, *range(2, len(x.dims)))
        found = [method("detach", method(name, wide, dims)) for name in ("mean", "var")]
        recording.statistics[norm.source] = tuple(found)
        for value, name in zip(found, ("batch_mean", "batch_variance"), strict=True):
            recording.names[value.node] = name
    else:
        running = [own("running_mean"), own("running_var")]
    settings["training"] = recording.training
    return table.call_function(recording, nn.functional.batch_norm, [x, *running], settings)
