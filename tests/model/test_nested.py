from collections import namedtuple

import torch

from kernelgen.model.nested import map_tensors, tensors_in

Pair = namedtuple("Pair", "first second")


def test_named_tuples_are_searched_and_keep_their_type():
    x = torch.tensor([1.0, 3.0])
    tree = {"pair": Pair(x, [x, None]), "top": x.topk(1), "shape": x.shape}
    assert len(tensors_in(tree)) == 4
    doubled = map_tensors(lambda tensor: 2 * tensor, tree)
    assert doubled["pair"].second[0].tolist() == [2, 6] and doubled["top"].values.item() == 6
    assert type(doubled["shape"]) is torch.Size
