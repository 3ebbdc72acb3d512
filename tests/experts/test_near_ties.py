import torch
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from kernelgen.compare.routing import choices_of, following


def taken(logits, choice, dtype):
    """The experts that a stock block with these logits takes, when it is to follow `choice`."""
    sizes = {"hidden_size": 4, "moe_intermediate_size": 4, "num_experts": 4}
    config = Qwen3MoeConfig(**sizes, num_experts_per_tok=2, experts_implementation="eager")
    block = Qwen3MoeSparseMoeBlock(config)
    torch.nn.init.eye_(block.gate.weight)
    with following(block, [torch.tensor([choice])], dtype):
        (index,) = choices_of(block, lambda: block(torch.tensor([[logits]])))
    return index[0].tolist()


def test_a_near_tie_goes_the_kernels_way():
    assert taken([2.0, 1.0, 0.999, 0.0], [2, 0], torch.float16) == [0, 2]


def test_what_is_near_depends_on_the_dtype():
    assert taken([2.0, 1.0, 0.999, 0.0], [0, 2], torch.float32) == [0, 1]


def test_a_wrong_choice_is_not_followed():
    for choice in ([0, 3], [0, 0], [0, 4], [1, 2]):
        assert taken([2.0, 1.0, 0.999, 0.0], choice, torch.float16) == [0, 1]
