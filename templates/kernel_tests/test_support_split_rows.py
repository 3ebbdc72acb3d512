import torch
from accuracy import assert_matches, random

from package._support.split_rows import merge

# How each kind is computed, from all of a total's elements or from one part's.
PLAIN = {
    "sum": lambda x: (x.sum(-1),),
    "max": lambda x: (x.amax(-1),),
    "squares": lambda x: ((x - x.mean(-1, keepdim=True)).square().sum(-1), x.mean(-1)),
    "exps": lambda x: ((x - x.amax(-1, keepdim=True)).exp().sum(-1), x.amax(-1)),
}


def test_merge_parts():
    for kind in PLAIN:
        compare(kind)


def compare(kind):
    def merged(x):
        """`x` is [totals, repeats, width]."""
        parts = [torch.stack(PLAIN[kind](block), 1) for block in x.split(8, -1)]
        parts = torch.stack(parts, -1).flatten(2)
        scratch = parts.expand(-1, 2, -1).unsqueeze(1).contiguous()
        merge(scratch, kind, 0, repeats=x.shape[1], width=x.shape[2], block_cols=8)
        return scratch[:, 0, : parts.shape[1], 0].unbind(1)

    assert_matches(merged, lambda x: PLAIN[kind](x.flatten(1)), random(70, 3, 93), grad=False)
