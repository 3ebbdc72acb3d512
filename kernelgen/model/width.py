"""Narrowing a config. Each rule goes by what a field is called, never by the model's name."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from .fields import Values, Where, each_count, is_count, parts

HIDDEN = ("hidden_size", "d_model", "n_embd", "emb_dim", "dim", "embed_dim")
HEADS = re.compile(r"(.*_)?(attention_heads|n_heads?|num_heads|num_value_heads)(_per_layer)?")
KEY_HEADS = re.compile(r".*(key_value|kv|kv_n|key)_heads|num_query_groups")
HEAD_SIZE = re.compile(r"(?!mamba).*head_?(dim|size)|d_head|d_kv|dim_head|kv_channels")
MAMBA_HEADS = re.compile(r"mamba_(n|num)_heads|n_mamba_heads")
MAMBA_HEAD_SIZE = re.compile(r"mamba_(d_head|head_?dim)")
FEED_FORWARD = re.compile(
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|d_ff|dff|dim_ff|[dn]_inner|mlp_dim"
    r"|feed_forward_size|hidden_dim"
)
OTHER_WIDTH = re.compile(
    r".*(_dim|_rank|_lowrank|_width|_channels?|_dimension|_d_ssm)|.*hidden_size.*"
    r"|.*(embedding|input|output|proj)_size"
)
CAPS = {
    re.compile(r".*(num|n)_(local_|routed_)?experts|zero_expert_num"): 4,
    re.compile(r"num_experts_per_tok(en)?|moe_(k|top_?k)|top_k_experts"): 2,
    re.compile(r"n_group|num_expert_group|(mamba_)?n_?groups"): 2,
    re.compile(r"topk_group"): 1,
    re.compile(r"index(er)?_(n|num)_heads"): 2,
    re.compile(r".*(state_size|d_state)|(mamba_)?chunk_size"): 16,
}

HEAD_COUNT = 4
HEAD = 16
HEADLESS_HIDDEN = 64
FREE_HIDDEN = 48  # where the heads needn't add up to the hidden size, they don't
FIRST_FEED_FORWARD = 96
OTHER = 32
PATCHES_A_SIDE = 3


@dataclass(frozen=True)
class Strategy:
    """How much of the true shape a twin keeps. Sizes are coupled in ways that no field shows."""

    head: int | None = HEAD  # None keeps the true size, and with it any table of rotary factors
    head_count: int | None = HEAD_COUNT
    in_proportion: bool = False  # heads * head size / hidden size stays as it is


STRATEGIES = (
    Strategy(),
    Strategy(in_proportion=True),
    Strategy(head=2 * HEAD, in_proportion=True),
    Strategy(head=None),
    Strategy(head_count=None),
    Strategy(head=None, in_proportion=True),
)


@dataclass(frozen=True)
class Asked:
    """Widths that the caller wants, in place of small ones."""

    hidden: int | None = None
    intermediate: int | None = None
    of_experts_too: bool = False


def hidden_field(part: Values) -> str | None:
    return next((key for key in HIDDEN if is_count(part.get(key))), None)


def narrow(values: Values, main: Where, strategy: Strategy, asked: Asked) -> None:
    """Edit `values` in place. Other parts than `main` are never run, so any size suits them."""
    hidden_sizes: dict[int, int] = {}
    # The main part goes first: a tower's output is as wide as the text model that it feeds.
    for where, part in sorted(parts(values), key=lambda p: (p[0] != main, -len(p[0]))):
        if where == main:
            _Narrowing(part, strategy, asked, hidden_sizes).apply(part)
            size, patch = part.get("image_size"), part.get("patch_size")
            if strategy == Strategy() and is_count(size) and is_count(patch):
                part["image_size"] = min(size, PATCHES_A_SIDE * patch)
        else:
            _Narrowing(part, Strategy(), Asked(), hidden_sizes).apply(part)


class _Narrowing:
    """The new sizes of one part of a config."""

    def __init__(
        self, part: Values, strategy: Strategy, asked: Asked, hidden_sizes: dict[int, int]
    ) -> None:
        self.asked = asked
        self.hidden_field = hidden_field(part)
        self.true_hidden = part[self.hidden_field] if self.hidden_field else 0
        self.true_heads = _first(part, HEADS, prefer="num_attention_heads")
        stated_head = _first(part, HEAD_SIZE, prefer="head_dim")
        derived_head = self.true_hidden // self.true_heads if self.true_heads else 0
        self.true_head = stated_head or derived_head or HEAD
        self.head = min(strategy.head or self.true_head, self.true_head)
        self.heads = strategy.head_count or self.true_heads or HEAD_COUNT

        span, rest = divmod(self.true_heads * self.true_head, self.true_hidden or 1)
        coupled = span > 0 and not rest and (strategy.in_proportion or span == 1)
        if asked.hidden:
            self.hidden = asked.hidden
            if coupled and strategy.in_proportion:
                self.heads = max(span * self.hidden // self.head, 1)
        elif coupled:
            self.hidden = self.heads * self.head
            self.heads *= span
        elif self.true_heads:
            self.hidden = FREE_HIDDEN if strategy == Strategy() else self.heads * self.head
        else:
            self.hidden = HEADLESS_HIDDEN

        # Many models read a head size that their config leaves out. It keeps wide twins light.
        self.states_head = bool(asked.hidden and not stated_head and not strategy.in_proportion)
        self.main_feed_forward = _first(part, FEED_FORWARD, prefer="intermediate_size")
        self.feed_forward: dict[int, int] = {}
        self.hidden_sizes = hidden_sizes
        if self.true_hidden:
            hidden_sizes.setdefault(self.true_hidden, self.hidden)

    def apply(self, part: Values) -> None:
        self._resize(part)
        for overrides in (part.get("per_layer_config") or {}).values():
            self._resize(overrides)
        if self.states_head:
            part["head_dim"] = self.head
        if self.asked.intermediate and not self.main_feed_forward:
            # Left unset, it would be a multiple of the hidden size.
            for key in [key for key in part if FEED_FORWARD.fullmatch(key) and part[key] is None]:
                part[key] = self.asked.intermediate

    def _resize(self, part: Values) -> None:
        true = dict(part)
        for key, value in true.items():
            if rule := self._rule(key, true):
                part[key] = each_count(value, rule)

    def _rule(self, key: str, true: Values) -> Callable[[int], int] | None:
        if key == self.hidden_field:
            return lambda _: self.hidden
        for pattern, cap in CAPS.items():
            if pattern.fullmatch(key):
                return partial(min, cap)
        if MAMBA_HEADS.fullmatch(key):
            if size := _first(true, MAMBA_HEAD_SIZE):
                return lambda count: max(self._width(count * size) // HEAD, 1)
            return partial(min, HEAD_COUNT)
        if MAMBA_HEAD_SIZE.fullmatch(key):
            return lambda _: HEAD
        if KEY_HEADS.fullmatch(key):
            queries = true.get(key.replace("key_value_heads", "attention_heads"))
            if key.endswith("key_value_heads") and is_count(queries):
                return partial(self._key_heads, queries)
            return partial(self._key_heads, self.true_heads)
        if HEADS.fullmatch(key):
            return self._heads
        if HEAD_SIZE.fullmatch(key) or key == "rotary_dim":
            return self._head_size
        if FEED_FORWARD.fullmatch(key):
            return self._feed_forward
        return self._width if OTHER_WIDTH.fullmatch(key) else None

    def _heads(self, count: int) -> int:
        if self.heads == self.true_heads:
            return count
        return self.heads if count <= self.true_heads else 2 * self.heads

    def _key_heads(self, queries: int, count: int) -> int:
        if self.heads == self.true_heads:
            return count
        if count >= queries:
            return self._heads(count)
        return 2 if count > 1 and self.heads > 2 and self.heads % 2 == 0 else 1

    def _head_size(self, size: int) -> int:
        """All by one factor, so that the parts of a head still add up. Rotary pairs need even."""
        if self.head == self.true_head:
            return size
        return max(2 * round(size * self.head / self.true_head / 2), 2)

    def _feed_forward(self, width: int) -> int:
        """Widths that differed still differ, from each other and from the other sizes."""
        asked = self.asked
        if asked.intermediate and (asked.of_experts_too or width == self.main_feed_forward):
            return asked.intermediate
        if width not in self.feed_forward:
            taken = {self.hidden, self.head, asked.intermediate, *self.feed_forward.values()}
            free = (w for w in range(FIRST_FEED_FORWARD, 1 << 16, 16) if w not in taken)
            self.feed_forward[width] = next(free)
        return self.feed_forward[width]

    def _width(self, width: int) -> int:
        if width == self.true_hidden:
            return self.hidden
        if width in self.hidden_sizes:
            return self.hidden_sizes[width]
        if self.true_hidden and width % self.true_hidden == 0:
            return width // self.true_hidden * self.hidden
        return min(width, OTHER)


def _first(part: Values, pattern: re.Pattern[str], prefer: str = "") -> int:
    """The count in the first field of `part` that matches, or 0."""
    for key in (prefer, *filter(pattern.fullmatch, part)):
        value = part.get(key)
        if isinstance(value, list) and value:
            value = value[0]
        if is_count(value):
            return value
    return 0
