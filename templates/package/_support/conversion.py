"""Checkpoint conversions that Transformers lacks. This module needs Transformers to import."""

from typing import Any, Optional

import torch
from torch import Tensor
from transformers import Chunk, Concatenate


class ConcatenateRows(Concatenate):
    """`Concatenate(dim=0)`, but also right for parts of unequal size and for a sharded model."""

    def __init__(self, sizes: Optional[str] = None) -> None:
        """If the parts can differ in size, `sizes` names the Layout's list of row counts."""
        super().__init__(dim=0)
        self.sizes = sizes

    def convert(
        self, input_dict: dict, source_patterns: list, target_patterns: list, **kwargs: Any
    ) -> dict:
        parts = [part for pattern in source_patterns for part in input_dict[pattern]]
        model, name = kwargs["model"], kwargs["full_layer_name"]
        layer, _, kind = name.rpartition(".")
        target = getattr(model.get_submodule(layer), kind)
        sizes = _row_counts(model, name, self.sizes, len(target), len(parts))
        if not hasattr(target, "placements"):
            found = [len(part) for part in parts]
            if found != sizes and sum(found) == sum(sizes):  # Transformers checks only the total
                raise ValueError(f"The parts of {name} have {found} rows, and should have {sizes}.")
            return {target_patterns[0]: torch.cat(parts)}
        return {target_patterns[0]: _own_shard(parts, sizes, target)}

    @property
    def reverse_op(self) -> Chunk:
        return SplitRows(self.sizes)


class SplitRows(Chunk):
    """The reverse of `ConcatenateRows`, which `save_pretrained` runs."""

    def __init__(self, sizes: Optional[str]) -> None:
        super().__init__(dim=0)
        self.sizes = sizes

    def convert(
        self, input_dict: dict, source_patterns: list, target_patterns: list, **kwargs: Any
    ) -> dict:
        ((merged,),) = input_dict.values()
        model, name = kwargs["model"], kwargs["full_layer_name"]
        if merged.element_size() == 1:
            raise ValueError(
                f"{name} is quantised, so it can't be split into the stock weights. "
                "To save a quantised model, load it without this kernel."
            )
        sizes = _row_counts(model, name, self.sizes, len(merged), len(target_patterns))
        return dict(zip(target_patterns, merged.detach().split(sizes)))

    @property
    def reverse_op(self) -> Concatenate:
        return ConcatenateRows(self.sizes)


def _row_counts(model: Any, name: str, sizes: Optional[str], rows: int, parts: int) -> list[int]:
    if sizes is None:
        return [rows // parts] * parts
    return getattr(model.get_submodule(name.rsplit(".", 2)[0]), sizes)


def _own_shard(parts: list[Tensor], sizes: list[int], target: Any) -> Tensor:
    """This rank's shard of the merged weight.

    Each rank has read its shard of every part. Joining those would give the wrong rows, so the
    parts are gathered, joined and sharded again.
    """
    from torch.distributed.tensor import DTensor, distribute_tensor  # not in every build of torch

    mesh, placements = target.device_mesh, target.placements
    if sum(hasattr(placement, "split_factor") for placement in placements) > 1:
        raise ValueError("FSDP can't shard a `packed_colwise` weight. Use `colwise_gather_output`.")
    whole = []
    for part, rows in zip(parts, sizes):
        like = torch.empty((rows, *target.shape[1:]), device="meta")
        shard = DTensor.from_local(part, mesh, placements, shape=like.shape, stride=like.stride())
        whole.append(shard.full_tensor())
    # Cloned, since a view would keep the other ranks' rows in memory.
    return (
        distribute_tensor(torch.cat(whole), mesh, placements, src_data_rank=None).to_local().clone()
    )
