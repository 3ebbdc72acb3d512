"""Narrowing a config. Each rule goes by what a field is called, never by the model's name."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .fields import Values, Where, is_count, parts

HIDDEN = ("hidden_size", "d_model", "n_embd", "emb_dim", "dim", "embed_dim")
HEADS = re.compile(r"(.*_)?(attention_heads|n_heads?|num_heads)(_per_layer)?|n_mamba_heads")
KEY_HEADS = re.compile(r".*(key_value|kv|kv_n|key)_heads|num_query_groups")
VALUE_HEADS = re.compile(r".*num_value_heads")
HEAD_SIZE = re.compile(r".*head_?(dim|size)|d_head|d_kv|dim_head|kv_channels|rotary_dim")
STATE_SPACE = re.compile(r".*(mamba|ssm).*")
FEED_FORWARD = re.compile(
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|d_ff|dff|dim_ff|[dn]_inner|mlp_dim"
    r"|feed_forward_size|hidden_dim"
)
OTHER_WIDTH = re.compile(
    r".*(_dim|_rank|_lowrank|_width|_channels?|_dimension)|.*hidden_size.*"
    r"|.*(embedding|input|output|proj)_size"
)
VOCABULARY = re.compile(r".*vocab.*|codebook_size")
TOKEN_ID = re.compile(r".*_token_(ids?|index)|.*_idx?_token")
CAPS = {
    re.compile(r".*(num|n)_(local_|routed_)?experts|zero_expert_num"): 4,
    re.compile(
        r"num_experts_per_tok(en)?|moe_(k|top_?k)|top_k_experts|n_group|num_expert_group"
    ): 2,
    re.compile(r"topk_group"): 1,
    re.compile(r".*(state_size|d_state)"): 16,
    re.compile(r"(mamba_)?chunk_size"): 16,
}

SMALL_HIDDEN = 64
SMALL_FEED_FORWARD = 96
SMALL_HEAD = 16
SMALL_HEADS = 4
SMALL_VOCABULARY = 256


@dataclass(frozen=True)
class Strategy:
    """How much of the true model a twin keeps. Sizes are coupled in ways that no field shows."""

    true_head_size: bool = False
    true_hidden: bool = False


STRATEGIES = (Strategy(), Strategy(true_head_size=True))


def hidden_field(part: Values) -> str | None:
    return next((key for key in HIDDEN if is_count(part.get(key))), None)


def narrow(
    values: Values, main: Where, strategy: Strategy, hidden: int | None, intermediate: int | None
) -> None:
    """Edit `values` in place. `hidden` and `intermediate` are asked of the part at `main`."""
    # The main part goes first: a tower's output is as wide as the text model that it feeds.
    widths: dict[int, int] = {}
    for where, part in sorted(parts(values), key=lambda p: (p[0] != main, -len(p[0]))):
        asked = (hidden, intermediate) if where == main else (None, None)
        _Narrowing(part, strategy, widths, *asked).apply(part)
    _shrink_vocabulary(values)


def special_tokens(values: Values) -> set[int]:
    return {
        token
        for _, part in parts(values)
        for key, value in part.items()
        if TOKEN_ID.fullmatch(key)
        for token in (value if isinstance(value, list) else [value])
        if type(token) is int
    }


class _Narrowing:
    """The new sizes of one part of a config. Sizes that were equal mostly stay equal."""

    def __init__(
        self,
        part: Values,
        strategy: Strategy,
        widths: dict[int, int],
        hidden: int | None,
        intermediate: int | None,
    ) -> None:
        self.hidden_field = hidden_field(part)
        self.true_hidden = part[self.hidden_field] if self.hidden_field else 0
        self.true_heads = _first(part, HEADS, prefer="num_attention_heads") or 1
        stated = _first(part, HEAD_SIZE, prefer="head_dim")
        self.true_head = stated or self.true_hidden // self.true_heads or SMALL_HEAD
        keep_head = strategy.true_head_size or self.true_head <= SMALL_HEAD
        self.head = self.true_head if keep_head else SMALL_HEAD
        self.heads = min(self.true_heads, SMALL_HEADS)

        self.hidden = hidden or max(self.heads * self.head, SMALL_HIDDEN)
        if self.true_head * self.true_heads != self.true_hidden and not hidden:
            self.hidden = SMALL_HIDDEN * 3 // 4 if stated else self.hidden
        elif hidden and (strategy.true_head_size or not stated):
            self.heads = max(hidden // self.head, 1)

        self.widths = widths
        self.intermediate = intermediate
        self.main_feed_forward = _first(part, FEED_FORWARD, prefer="intermediate_size")
        self.feed_forward: dict[int, int] = {}
        if self.true_hidden:
            widths.setdefault(self.true_hidden, self.hidden)

    def apply(self, part: Values) -> None:
        for key, value in part.items():
            if key == "per_layer_config" and value:
                for overrides in value.values():
                    self.apply(overrides)
            elif rule := self._rule(key):
                part[key] = _each(value, rule)

    def _rule(self, key: str) -> Callable[[int], int] | None:
        if key == self.hidden_field:
            return lambda _: self.hidden
        if KEY_HEADS.fullmatch(key):
            return self._key_heads
        if HEADS.fullmatch(key) or VALUE_HEADS.fullmatch(key):
            return self._heads
        if HEAD_SIZE.fullmatch(key):
            return lambda size: max(2 * round(size * self.head / self.true_head / 2), 2)
        if FEED_FORWARD.fullmatch(key):
            return self._feed_forward
        for pattern, cap in CAPS.items():
            if pattern.fullmatch(key):
                return lambda count: min(count, cap)
        return self._width if OTHER_WIDTH.fullmatch(key) else None

    def _heads(self, count: int) -> int:
        return self.heads if count <= self.true_heads else 2 * self.heads

    def _key_heads(self, count: int) -> int:
        if count >= self.true_heads:
            return self.heads
        return self.heads // 2 if count > 1 and self.heads % 2 == 0 else 1

    def _feed_forward(self, width: int) -> int:
        if self.intermediate and width == self.main_feed_forward:
            return self.intermediate
        if width not in self.feed_forward:
            taken = {self.hidden, self.head, self.intermediate, *self.feed_forward.values()}
            free = (w for w in range(SMALL_FEED_FORWARD, 1 << 16, 16) if w not in taken)
            self.feed_forward[width] = next(free)
        return self.feed_forward[width]

    def _width(self, width: int) -> int:
        for true, small in ((self.true_hidden, self.hidden), *self.widths.items()):
            if true and width == true:
                return small
        if self.true_hidden and width % self.true_hidden == 0:
            return width // self.true_hidden * self.hidden
        return min(width, 32)


def _first(part: Values, pattern: re.Pattern[str], *, prefer: str) -> int | None:
    keys = [prefer, *(key for key in part if pattern.fullmatch(key))]
    for key in keys:
        value = part.get(key)
        if is_count(value := value[0] if isinstance(value, list) and value else value):
            return value
    return None


def _each(value: Any, rule: Callable[[int], int]) -> Any:
    if isinstance(value, list):
        return [_each(item, rule) for item in value]
    return rule(value) if is_count(value) else value


def _shrink_vocabulary(values: Values) -> None:
    """Cut each vocabulary, and move the special tokens to its end, still distinct and in order."""
    high = sorted(token for token in special_tokens(values) if token >= SMALL_VOCABULARY // 2)
    moved = {token: SMALL_VOCABULARY - len(high) + rank for rank, token in enumerate(high)}
    for _, part in parts(values):
        for key, value in part.items():
            if TOKEN_ID.fullmatch(key):
                part[key] = _each(value, lambda token: moved.get(token, token))
            elif VOCABULARY.fullmatch(key):
                part[key] = _each(value, lambda size: min(size, SMALL_VOCABULARY))
