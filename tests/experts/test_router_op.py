import pytest
import torch
from accuracy import DEVICE, assert_matches, random

from kernelgen.templates.package.router import Routing, reference, route

GROUPED = Routing(5, "sigmoid", False, eps=1e-20, scale=2.5, groups=3, kept_groups=2)


@pytest.mark.parametrize(
    ("routing", "experts", "biased"),
    [
        (Routing(8), 128, False),
        (Routing(3, normalise=False), 60, False),
        (GROUPED, 36, True),
        (GROUPED._replace(score="softmax", group_top=1), 36, False),
    ],
)
def test_the_choice_its_weights_and_their_gradient(routing, experts, biased):
    logits, bias = random(70, experts), random(experts) / 10 if biased else None
    _, index = route(logits, bias, routing, logits.dtype)
    assert torch.equal(index, reference.choose(logits, bias, routing, logits.dtype)[1])
    assert_matches(
        lambda logits: route(logits, bias, routing, logits.dtype)[0],
        lambda logits: reference.weigh(logits, index, routing, logits.dtype),
        logits,
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [0.0, torch.nan, -torch.inf])
def test_ties_and_nans_still_choose_distinct_experts(value):
    logits = torch.full((1, 6), value, device=DEVICE)
    assert route(logits, None, Routing(3), logits.dtype)[1].tolist() == [[0, 1, 2]]


def test_too_many_experts_run_the_reference_with_a_warning():
    logits = random(2, 2049)
    with pytest.warns(UserWarning, match="up to 2048 experts"):
        _, index = route(logits, None, Routing(2), logits.dtype)
    assert torch.equal(index, logits.topk(2).indices)
