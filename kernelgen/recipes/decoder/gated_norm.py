"""Finding out which gated RMSNorm a mixer's child computes."""

from contextlib import suppress
from itertools import product
from typing import Any

import torch
from torch import nn

from ...plan.probing import NoMatch, attribute_behind, close, materialised, run, seeded
from ...templates.package.mixer import reference
from ...templates.package.mixer.gated_norm import MixerNorm


def match_gated_norm(module: nn.Module) -> MixerNorm:
    weights = dict(module.named_parameters())
    if len(weights) != 1 or (weight := next(iter(weights.values()))).ndim != 1:
        raise NoMatch("it hasn't just one weight")
    probe, width = materialised(module), len(weight)
    with seeded():
        y, gate = torch.randn(2, 2, 3, width)
        y[0] *= 1e-3  # where eps counts
        eps = attribute_behind(probe, lambda: run(probe, y, gate).tolist())
    if eps is None or "." in eps:
        raise NoMatch("no attribute holds its eps")
    # An attribute is set to give two groups, as with just one it would look unused.
    counts = [name for name, value in vars(module).items() if type(value) is int]
    groupings: list[Any] = [
        *product(["size"], counts, [width // 2]),
        *product(["groups"], counts, [2]),
    ]
    for role, name, value in [*groupings, (None, None, None)]:
        probe = materialised(module)
        vars(probe).update({name: value} if role else {})
        for kind, first in product(reference.GATES, (False, True)):
            how = MixerNorm(eps, kind, first, weight=next(iter(weights)))
            how = how._replace(**{role: name} if role else {})
            with suppress(NoMatch, RuntimeError), seeded():
                found = reference.gated_norm(y, gate[:, :, None], *how.settings(probe))
                if close(run(probe, y, gate), found):
                    return how
    raise NoMatch("it isn't an RMSNorm times a SiLU or a sigmoid")
