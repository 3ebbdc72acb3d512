"""The convolution against PyTorch's, at any size, and what the matcher makes of a changed mixer."""

from types import SimpleNamespace

import pytest
import torch
from accuracy import DEVICE, assert_matches, random
from hybrids import config_file
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from transformers.models.qwen3_5 import modeling_qwen3_5

from kernelgen.model import resolve_model
from kernelgen.plan.facts import Facts
from kernelgen.plan.probing import NoMatch
from kernelgen.recipes.decoder.mixer import match_mixer
from kernelgen.templates.package.mixer.convolution import convolve_parts
from kernelgen.templates.package.mixer.span import Parts, in_turns

runs = st.lists(st.integers(1, 9), min_size=1, max_size=4)


@given(runs, st.integers(1, 3), st.integers(0, 5))
def test_parts_in_turns_are_what_a_view_and_a_split_give(runs, turns, start):
    stride = start + turns * sum(runs) + 2
    projected = torch.arange(2 * 3 * stride).view(2, 3, stride)
    wanted = projected[..., start:-2].unflatten(-1, (turns, -1)).split(runs, -1)
    spans = in_turns([turns * run for run in runs], stride, start, turns)
    torch.testing.assert_close([span.of(projected) for span in spans], list(wanted))


@settings(max_examples=8)
@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=3),
    st.integers(1, 5),
    runs.map(lambda r: r[:3]),
)
def test_each_packed_sequence_is_convolved_as_pytorch_does_it_alone(lengths, taps, widths):
    channels, tokens = sum(widths), sum(lengths)
    parts = Parts(in_turns(widths, channels), (), "silu")
    index = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    sequences = index.repeat(2, 1).to(DEVICE)

    def alone(x, weight, bias):
        pieces = (F.pad(piece.mT, (taps - 1, 0)) for piece in x.split(lengths, 1))
        y = torch.cat([F.conv1d(piece, weight, bias, groups=channels) for piece in pieces], 2)
        return F.silu(y).mT.split(widths, -1)

    assert_matches(
        lambda *tensors: convolve_parts(*tensors, None, sequences, None, parts),
        alone,
        random(2, tokens, channels),
        random(channels, 1, taps),
        random(channels),
    )


def test_a_mixer_is_matched_by_what_it_computes(tmp_path, monkeypatch):
    def matched():
        facts = Facts(resolve_model(config_file(tmp_path, "qwen3_5_text")))
        return match_mixer(facts, modeling_qwen3_5.Qwen3_5GatedDeltaNet).how

    found = matched()
    assert found.projections == ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
    assert (found.key_size, found.by_key_head, found.beta_scale) == ("head_k_dim", False, 1)
    monkeypatch.setattr(modeling_qwen3_5, "F", SimpleNamespace(**vars(F) | {"softplus": F.relu}))
    with pytest.raises(NoMatch, match="other steps around its scan"):
        matched()
