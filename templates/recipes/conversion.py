"""Checkpoint conversions that Transformers lacks. `layers.py` imports this under its guard."""

from typing import Any

from transformers import Chunk, Concatenate


class ConcatenateUnequal(Concatenate):
    """`Concatenate` saves its parts back as equal chunks, which corrupts unequal ones."""

    def __init__(self, sizes: str) -> None:
        """`sizes` names the Layout's attribute that lists how many rows each part has."""
        super().__init__(dim=0)
        self.sizes = sizes

    @property
    def reverse_op(self) -> Chunk:
        return SplitUnequal(self.sizes)


class SplitUnequal(Chunk):
    def __init__(self, sizes: str) -> None:
        super().__init__(dim=0)
        self.sizes = sizes

    def convert(
        self, input_dict: dict, source_patterns: list, target_patterns: list, **kwargs: Any
    ) -> dict:
        ((merged,),) = input_dict.values()
        layout = kwargs["model"].get_submodule(kwargs["full_layer_name"].rsplit(".", 2)[0])
        parts = merged.detach().split(getattr(layout, self.sizes))
        return dict(zip(target_patterns, parts))

    @property
    def reverse_op(self) -> Concatenate:
        return ConcatenateUnequal(self.sizes)
