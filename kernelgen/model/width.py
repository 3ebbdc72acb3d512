"""Narrowing a config. Each rule goes by what a field is called, never by the model's name."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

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
    r"(?!.*pos_emb_width).*(_dim|_rank|_lowrank|_width|_channels?|_dimension|_d_ssm)"
    r"|.*hidden_size.*|.*(embedding|input|output|proj|projection|bottleneck)_size|upsample_groups"
)
TOWER_OUTPUT = "out_hidden_size"  # the width of the text model that a tower feeds
TOWER_INPUT = "cross_attention_hidden_size"  # the width of the tower that a text model attends to

# The kinds of size that a twin shrinks. A twin can be asked to keep any of them true.
Dimension = Literal[
    "hidden size", "head size", "head count", "MLP width", "experts", "inner sizes", "vocabulary"
]
CAPS: dict[re.Pattern[str], tuple[int, Dimension]] = {
    re.compile(r".*(num|n)_(local_|routed_)?experts|zero_expert_num"): (4, "experts"),
    re.compile(r"num_experts_per_tok(en)?|moe_(k|top_?k)|top_k_experts"): (2, "experts"),
    re.compile(r"n_group|num_expert_group"): (2, "experts"),
    re.compile(r"topk_group"): (1, "experts"),
    re.compile(r"(mamba_)?n_?groups"): (2, "inner sizes"),
    re.compile(r"num_filters"): (4, "inner sizes"),  # doubled at each stage of a codec
    re.compile(r"index(er)?_(n|num)_heads"): (2, "head count"),
    re.compile(r".*(state_size|d_state)|(mamba_)?chunk_size"): (16, "inner sizes"),
}

_HEAD_DIMENSIONS = {"head size", "head count"}

HEAD_COUNT = 4
HEAD = 16
SMALLEST_HEAD_PART = 8  # 16 bytes, as attention on a GPU can crash on a misaligned part
HEADLESS_HIDDEN = 64
FREE_HIDDEN = 48  # differs from heads * head size where the model allows, to expose mix-ups
FIRST_FEED_FORWARD = 96
OTHER = 32
MOST_GROWN_MULTIPLE = 16  # if the twin widens a model, larger multiples of its width don't grow
PATCHES_A_SIDE = 3


@dataclass(frozen=True)
class Strategy:
    """One way to shrink the heads. Several are tried, as a config doesn't show how sizes relate."""

    head: int | None = HEAD  # None keeps the true size, and with it any table of rotary factors
    head_count: int | None = HEAD_COUNT
    in_proportion: bool = False  # heads * head size / hidden size stays as it is
    # Set `mrope_section` for the small head. Some models hard-code a default for the true one.
    sections: bool = field(default=False, compare=False)


STRATEGIES = (
    Strategy(),
    Strategy(sections=True),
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
    true: frozenset[Dimension] = frozenset()  # these stay as they are in the true model


@dataclass(frozen=True)
class Towers:
    """One way to shrink the parts that aren't the text model, and the media that they take."""

    small_media: bool = True
    in_proportion: bool = False  # an MLP that is a multiple of the hidden size stays that multiple
    head: int | None = HEAD
    true: frozenset[Dimension] = frozenset()


TOWERS = (Towers(), Towers(in_proportion=True), Towers(head=None), Towers(small_media=False))


def hidden_field(part: Values) -> str | None:
    return next((key for key in HIDDEN if is_count(part.get(key))), None)


def narrow(
    values: Values, main: Where, strategy: Strategy, asked: Asked, towers: Towers = TOWERS[0]
) -> None:
    """Shrink `values` in place. `strategy` and `asked` are for the `main` part."""
    hidden_sizes: dict[int, int] = {}
    text = dict(parts(values))[main]
    attended = text.get(TOWER_INPUT)
    # The main part goes first: a tower's output is as wide as the text model that it feeds.
    for where, part in sorted(parts(values), key=lambda p: (p[0] != main, -len(p[0]))):
        if where == main:
            narrowing = _Narrowing(part, strategy, asked, hidden_sizes)
            narrowing.apply(part)
            if strategy.sections and where:
                _divide_angles(part, _first(part, HEAD_SIZE) or narrowing.hidden // narrowing.heads)
            size, patch = part.get("image_size"), part.get("patch_size")
            if strategy == Strategy() and is_count(size) and is_count(patch):
                part["image_size"] = min(size, PATCHES_A_SIDE * patch)
        else:
            # A tower's head size follows from its hidden size, so true heads need a wider tower.
            way = Strategy(towers.head, in_proportion=bool(towers.true & _HEAD_DIMENSIONS))
            tower = _Narrowing(part, way, Asked(true=towers.true), hidden_sizes)
            tower.keeps_multiples = towers.in_proportion
            tower.apply(part)
            if is_count(part.get(TOWER_OUTPUT)) and (key := hidden_field(text)):
                part[TOWER_OUTPUT] = text[key]
            if tower.true_hidden == attended:
                text[TOWER_INPUT] = tower.hidden


def _divide_angles(part: Values, head: int) -> None:
    rope = part.get("rope_parameters") or {}
    if "rope_theta" in rope:
        angles = int(head * rope.get("partial_rotary_factor", 1)) // 2
        side = 3 * angles // 8
        rope["mrope_section"] = [angles - 2 * side, side, side]


class _Narrowing:
    """The new sizes of one part of a config."""

    def __init__(
        self, part: Values, strategy: Strategy, asked: Asked, hidden_sizes: dict[int, int]
    ) -> None:
        self.asked = asked
        self.keeps_multiples = False
        self.hidden_field = hidden_field(part)
        self.true_hidden = part[self.hidden_field] if self.hidden_field else 0
        self.true_heads = _first(part, HEADS, prefer="num_attention_heads")
        layers = (part, *(part.get("per_layer_config") or {}).values())
        self.key_heads = {_first(layer, KEY_HEADS) for layer in layers} - {0} or {0}
        stated_head = _first(part, HEAD_SIZE, prefer="head_dim")
        derived_head = self.true_hidden // self.true_heads if self.true_heads else 0
        self.true_head = stated_head or derived_head or HEAD
        keeps_size, keeps_count = "head size" in asked.true, "head count" in asked.true
        head, count = (
            None if keeps_size else strategy.head,
            None if keeps_count else strategy.head_count,
        )
        sizes = [size for key, size in part.items() if HEAD_SIZE.fullmatch(key) and is_count(size)]
        least = SMALLEST_HEAD_PART * self.true_head // min(sizes, default=self.true_head)
        self.head = min(max(head or self.true_head, least), self.true_head)
        self.heads = count or self.true_heads or HEAD_COUNT

        span, rest = divmod(self.true_heads * self.true_head, self.true_hidden or 1)
        coupled = span > 0 and not rest and (strategy.in_proportion or span == 1)
        hidden = self.true_hidden if "hidden size" in asked.true else asked.hidden
        if not hidden and (keeps_size or keeps_count) and strategy == Strategy():
            hidden = -(-FREE_HIDDEN // self.heads) * self.heads  # true heads in a narrow model
        if hidden:
            self.hidden = hidden
            if coupled and strategy.in_proportion and not keeps_count:
                self.heads = max(span * self.hidden // self.head, 1)
        elif coupled and keeps_count:
            self.hidden = self.heads * self.head // span
        elif coupled:
            self.hidden = self.heads * self.head
            self.heads *= span
        elif self.true_heads:
            self.hidden = FREE_HIDDEN if strategy == Strategy() else self.heads * self.head
        else:
            self.hidden = HEADLESS_HIDDEN

        # Many models read a `head_dim` that their config leaves out. Setting it makes the size of
        # the heads independent of the hidden size.
        self.states_head = bool(hidden and not stated_head and not strategy.in_proportion)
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
        for pattern, (cap, dimension) in CAPS.items():
            if pattern.fullmatch(key):
                return None if dimension in self.asked.true else partial(min, cap)
        if MAMBA_HEADS.fullmatch(key) or MAMBA_HEAD_SIZE.fullmatch(key):
            return self._mamba_rule(key, true)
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
            return None if "MLP width" in self.asked.true else self._feed_forward
        return self._width if OTHER_WIDTH.fullmatch(key) else None

    def _mamba_rule(self, key: str, true: Values) -> Callable[[int], int] | None:
        """Mamba's heads have to add up to its inner width, which follows the hidden size."""
        count, size = _first(true, MAMBA_HEADS), _first(true, MAMBA_HEAD_SIZE)
        keeps_size, keeps_count = "head size" in self.asked.true, "head count" in self.asked.true
        if MAMBA_HEAD_SIZE.fullmatch(key):
            if keeps_count and count and not keeps_size:
                return lambda size: max(self._width(count * size) // count, 1)
            return None if keeps_size else lambda _: HEAD
        if keeps_count:
            return None
        if not size:
            return partial(min, HEAD_COUNT)
        return lambda count: max(self._width(count * size) // (size if keeps_size else HEAD), 1)

    def _heads(self, count: int) -> int:
        if self.heads == self.true_heads:
            return count
        return self.heads if count <= self.true_heads else 2 * self.heads

    def _key_heads(self, queries: int, count: int) -> int:
        if self.heads == self.true_heads:
            return count
        if count >= queries:
            return self._heads(count)
        is_fewest = count == min(self.key_heads) < max(self.key_heads)  # which stay distinct
        return 2 if count > 1 and not is_fewest and self.heads > 2 and self.heads % 2 == 0 else 1

    def _head_size(self, size: int) -> int:
        """Scale by one factor, so that the parts of a head still add up. RoPE needs even sizes."""
        if self.head == self.true_head:
            return size
        return max(2 * round(size * self.head / self.true_head / 2), 2)

    def _feed_forward(self, width: int) -> int:
        """A small MLP width. Distinct widths stay distinct, also from the hidden and head sizes."""
        asked = self.asked
        if asked.intermediate and (asked.of_experts_too or width == self.main_feed_forward):
            return asked.intermediate
        if self.keeps_multiples and self.true_hidden and width % self.true_hidden == 0:
            return self._width(width)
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
        multiple, rest = divmod(width, self.true_hidden or width + 1)
        if not rest and (multiple <= MOST_GROWN_MULTIPLE or self.hidden <= self.true_hidden):
            return multiple * self.hidden
        return width if "inner sizes" in self.asked.true else min(width, OTHER)


def _first(part: Values, pattern: re.Pattern[str], prefer: str = "") -> int:
    """The count in the first field of `part` that matches, or 0."""
    for key in (prefer, *filter(pattern.fullmatch, part)):
        value = part.get(key)
        if isinstance(value, list) and value:
            value = value[0]
        if is_count(value):
            return value
    return 0
