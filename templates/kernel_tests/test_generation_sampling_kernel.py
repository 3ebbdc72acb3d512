"""Sampling beside Transformers' own warpers, and its draw."""

import torch
import transformers
from accuracy import random

from package.generation.sampling import with_fused_sampling

WARPERS = [
    transformers.TemperatureLogitsWarper(0.7),
    transformers.TopKLogitsWarper(20),
    transformers.TopPLogitsWarper(0.9),
]


def warped(processors):
    return transformers.LogitsProcessorList(processors)(None, random(6, 5003))


def drawn(processors):
    torch.manual_seed(0)
    return torch.multinomial(torch.nn.functional.softmax(warped(processors), dim=-1), 1)


def test_the_same_scores_are_kept():
    ours = with_fused_sampling(WARPERS, returns_scores=True)
    torch.testing.assert_close(warped(ours), warped(WARPERS))


def test_a_seed_draws_the_same_tokens():
    ours = with_fused_sampling(WARPERS, returns_scores=False)
    torch.testing.assert_close(drawn(ours), drawn(WARPERS))
