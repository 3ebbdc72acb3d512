"""A router's scores, top-k and renormalisation in one launch. Inputs are contiguous.

A tie goes to the lowest expert, as it does in `torch.topk` on a GPU.
"""

import functools
from typing import Any, Optional

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._support.launch import Launch, cdiv, take_turn
from ..mlp.activation_kernel import logistic
from . import tuning
from .reference import Routing

_TAKEN = tl.constexpr(-(2**31))
_DROPPED = tl.constexpr(1 - 2**31)


@triton.jit
def score(logits: tl.tensor, SCORE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The scores, and each one's slope along its own logit if the softmax's sum is held."""
    if SCORE == "softmax":
        powers = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        scores = powers / tl.sum(powers, 1, keep_dims=True)
        slopes = scores
    else:
        scores, slopes = logistic(logits)
    return scores, slopes


@triton.jit
def rank(merit: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats. Even NaNs have a place, so every choice is an expert."""
    bits = merit.to(tl.int32, bitcast=True)
    ranks = tl.maximum(tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), _DROPPED + 1)
    return tl.where(exists, ranks, _TAKEN)


@triton.jit
def first_best(ranks: tl.tensor, places: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    is_best = ranks == tl.max(ranks, AXIS, keep_dims=True)
    return tl.min(tl.where(is_best, places, 2**30), AXIS, keep_dims=True)


@triton.jit
def in_best_groups(
    merit: tl.tensor,
    exists: tl.tensor,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    GROUP_TOP: tl.constexpr,
    GROUP_LANES: tl.constexpr,
) -> tl.tensor:
    ROWS: tl.constexpr = merit.shape[0]
    LANES: tl.constexpr = merit.shape[1]
    grouped = tl.where(exists, merit, -float("inf")).reshape(
        ROWS, LANES // GROUP_LANES, GROUP_LANES
    )
    worth = tl.max(grouped, 2)
    if GROUP_TOP == 2:
        member = tl.arange(0, GROUP_LANES)[None, None, :]
        others = member != first_best(grouped, member, 2)
        worth += tl.max(tl.where(others, grouped, -float("inf")), 2)
    group = tl.arange(0, LANES // GROUP_LANES)[None, :]
    ranks = rank(worth, group < GROUPS)
    kept = tl.zeros((ROWS, LANES), tl.int1)
    for _ in tl.static_range(KEPT_GROUPS):
        best = first_best(ranks, group, 1)
        ranks = tl.where(group == best, _TAKEN, ranks)
        kept |= tl.arange(0, LANES)[None, :] // GROUP_LANES == best
    return kept


@triton.jit(do_not_specialize=["tokens"])
def route_forward(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    index_ptr: tl.tensor,
    tokens: int,
    eps: float,
    scale: float,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORE: tl.constexpr,
    NORMALISE: tl.constexpr,
    BY_LOGITS: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    GROUP_TOP: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    CHOICES: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each group of experts is padded to `GROUP_LANES`."""
    take_turn(OVERLAP)
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    lane = tl.arange(0, LANES)[None, :]
    group, member = lane // GROUP_LANES, lane % GROUP_LANES
    expert = group * (EXPERTS // GROUPS) + member
    exists = (group < GROUPS) & (member < EXPERTS // GROUPS)
    logits = tl.load(logits_ptr + token * EXPERTS + expert, (token < tokens) & exists, other=0.0)
    logits = tl.where(exists, logits.to(tl.float32), -float("inf"))
    scores, _ = score(logits, SCORE)
    merit = logits if BY_LOGITS else scores
    if bias_ptr is not None:
        merit += tl.load(bias_ptr + expert, exists, other=0.0).to(tl.float32)
    ranks = rank(merit, exists)
    if KEPT_GROUPS < GROUPS:
        kept = in_best_groups(merit, exists, GROUPS, KEPT_GROUPS, GROUP_TOP, GROUP_LANES)
        ranks = tl.where(kept, ranks, tl.minimum(ranks, _DROPPED))

    choice = tl.arange(0, CHOICES)[None, :]
    index = tl.zeros((ROWS, CHOICES), tl.int32)
    weights = tl.zeros((ROWS, CHOICES), tl.float32)
    for turn in tl.static_range(TOP_K):
        best = first_best(ranks, expert, 1)
        taken = exists & (expert == best)
        ranks = tl.where(taken, _TAKEN, ranks)
        index = tl.where(choice == turn, best, index)
        weight = tl.sum(tl.where(taken, scores, 0.0), 1, keep_dims=True)
        weights = tl.where(choice == turn, weight, weights)
    if NORMALISE:
        weights /= tl.sum(weights, 1, keep_dims=True) + eps
    wanted = (token < tokens) & (choice < TOP_K)
    tl.store(weights_ptr + token * TOP_K + choice, weights * scale, mask=wanted)
    tl.store(index_ptr + token * TOP_K + choice, index, mask=wanted)


@triton.jit(do_not_specialize=["tokens"])
def route_backward(
    dweights_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    index_ptr: tl.tensor,
    dlogits_ptr: tl.tensor,
    tokens: int,
    eps: float,
    scale: float,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORE: tl.constexpr,
    NORMALISE: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    expert = tl.arange(0, LANES)[None, :]
    mask = (token < tokens) & (expert < EXPERTS)
    logits = tl.load(logits_ptr + token * EXPERTS + expert, mask, other=0.0).to(tl.float32)
    scores, slopes = score(tl.where(expert < EXPERTS, logits, -float("inf")), SCORE)
    dscores = tl.zeros((ROWS, LANES), tl.float32)
    taken = tl.zeros((ROWS, LANES), tl.int1)
    for turn in tl.static_range(TOP_K):
        best = tl.load(index_ptr + token * TOP_K + turn, token < tokens, other=0)
        dweight = tl.load(dweights_ptr + token * TOP_K + turn, token < tokens, other=0.0)
        dscores = tl.where(expert == best, scale * dweight.to(tl.float32), dscores)
        taken |= expert == best
    if NORMALISE:
        total = tl.sum(tl.where(taken, scores, 0.0), 1, keep_dims=True) + eps
        mean = tl.sum(dscores * scores, 1, keep_dims=True) / total
        dscores = tl.where(taken, (dscores - mean) / total, 0.0)
    if SCORE == "softmax":
        dscores -= tl.sum(dscores * scores, 1, keep_dims=True)
    tl.store(dlogits_ptr + token * EXPERTS + expert, dscores * slopes, mask=mask)


def forward(
    logits: Tensor, bias: Optional[Tensor], routing: Routing, dtype: torch.dtype
) -> list[Tensor]:
    shape = (*logits.shape[:-1], routing.top_k)
    outputs = [logits.new_empty(shape, dtype=kind) for kind in (dtype, torch.int64)]
    _run(route_forward, logits, routing, (logits, bias, *outputs))
    return outputs


def backward(dweights: Tensor, logits: Tensor, index: Tensor, routing: Routing) -> Tensor:
    dlogits = torch.empty_like(logits)
    _run(route_backward, logits, routing, (dweights, logits, index, dlogits))
    return dlogits


def _run(kernel: Any, logits: Tensor, routing: Routing, tensors: tuple) -> None:
    experts = logits.shape[-1]
    tokens = logits.numel() // experts
    launch = _launch(kernel, experts, routing)
    scalars = float(routing.eps), float(routing.scale)
    launch(cdiv(tokens, launch.settings["ROWS"]), tensors, tokens, *scalars)


@functools.cache
def _launch(kernel: Any, experts: int, routing: Routing) -> Launch:
    groups = routing.group_count()
    group_lanes = triton.next_power_of_2(experts // groups)
    constants = {
        "EXPERTS": experts,
        "TOP_K": routing.top_k,
        "SCORE": routing.score,
        "NORMALISE": routing.normalise,
        "BY_LOGITS": routing.by_logits,
        "GROUPS": groups,
        "KEPT_GROUPS": routing.kept_groups if groups > 1 else 1,
        "GROUP_TOP": routing.group_top,
        "GROUP_LANES": group_lanes,
        "CHOICES": triton.next_power_of_2(routing.top_k),
        "LANES": triton.next_power_of_2(groups) * group_lanes,
    }
    taken = {name: value for name, value in constants.items() if name in kernel.arg_names}
    return Launch(kernel, **taken, **tuning.SETTINGS)
