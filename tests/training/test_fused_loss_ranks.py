"""The fused loss in two processes: right under every engine, and fused where the head is whole."""

import pickle

import pytest
import torch
from loss_case import gradients, write_loss_case
from tiny_models import TOKENS, assert_close
from two_ranks import run_on_two_ranks

FUSED = {"ddp": True, "fsdp-root": True, "fsdp-root-resharded": True, "fsdp": False, "tp": False}

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("loss-ranks")]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    root = tmp_path_factory.mktemp("loss-ranks")
    case = write_loss_case(root)
    (root / "case.pickle").write_bytes(pickle.dumps(case))
    run_on_two_ranks("loss_ranks.py", root, *FUSED)
    return case, [torch.load(root / f"rank{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("engine", FUSED)
def test_each_rank_has_the_stock_gradients_and_logits(ranks, engine):
    case, results = ranks
    stock = case.stock()
    stock(TOKENS, labels=TOKENS).loss.backward()
    for found in (rank[engine] for rank in results):
        assert found["fused"] == FUSED[engine]
        assert_close(found["grads"], gradients(stock))
        if engine == "fsdp-root-resharded":
            assert "fused_loss.enabled = False" in found["logits"]
        else:
            assert_close(found["logits"], stock(found["tokens"]).logits)
