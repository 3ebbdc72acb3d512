"""A twin's vocabulary: small, with the special tokens still inside it."""

import re

from .fields import Values, each_count, is_count, parts

VOCABULARY = re.compile(r".*vocab.*|codebook_size")
TOKEN_ID = re.compile(r".*_token_(ids?|index)")
SIZE = 256


def shrink_vocabulary(values: Values) -> None:
    """Cut each vocabulary, and move the special tokens to its end, still distinct and in order."""
    sizes = [part.get("vocab_size") for _, part in parts(values)]
    if not any(is_count(size) and size > SIZE for size in sizes):
        return
    high = sorted(token for token in _special_tokens(values) if token >= SIZE // 2)
    moved = {token: SIZE - len(high) + rank for rank, token in enumerate(high)}
    for _, part in parts(values):
        for key, value in part.items():
            if TOKEN_ID.fullmatch(key):
                part[key] = each_count(value, lambda token: moved.get(token, token))
            elif VOCABULARY.fullmatch(key):
                part[key] = each_count(value, lambda size: min(size, SIZE))


def ordinary_tokens(values: Values, size: int | None) -> list[int]:
    """Ids that stand for plain text: no padding, and no image placeholder."""
    return sorted(set(range(min(size or SIZE, SIZE // 2))) - _special_tokens(values))


def _special_tokens(values: Values) -> set[int]:
    return {
        token
        for _, part in parts(values)
        for key, value in part.items()
        if TOKEN_ID.fullmatch(key)
        for token in (value if isinstance(value, list) else [value])
        if type(token) is int
    }
