from accuracy import HALF, assert_matches, random

from package._support.projection import unflatten
from package.experts import Gate, mix, reference

EXPERTS, HIDDEN, INNER = 4, 72, 40


def compare(tokens, grad):
    shares, index = random(tokens, EXPERTS).softmax(-1).topk(2)
    assert_matches(
        lambda x, shares, *rest: mix(x, index, shares, *unflatten(rest), Gate("silu")),
        lambda x, shares, *rest: reference.mix(x, index, shares, *unflatten(rest), Gate("silu")),
        random(tokens, HIDDEN, dtype=HALF),
        shares.to(HALF),
        random(EXPERTS, 2 * INNER, HIDDEN, dtype=HALF) / HIDDEN**0.5,
        random(EXPERTS, 2 * INNER, dtype=HALF),
        random(EXPERTS, HIDDEN, INNER, dtype=HALF) / INNER**0.5,
        random(EXPERTS, HIDDEN, dtype=HALF),
        grad=grad,
    )


def test_one_token_streams_the_weights():
    compare(1, grad=False)


def test_many_tokens_are_sorted_by_expert():
    compare(130, grad=True)
