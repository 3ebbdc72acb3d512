"""The shapes that one image or one clip of sound may have, from a config and a signature.

Transformers names these arguments and fields alike in every model, but their layouts differ, and
no config says which it has. So these are guesses, and `feed.py` keeps the first that runs.
"""

import inspect
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .fields import Values, each_count, is_count, parts

_BANDS = re.compile(
    r"(num|n)_mel(s|_bins)|feature_size|input_feat_(size|per_channel)|.*input_dim|feat_in"
)
_MERGES = re.compile(r"(spatial_)?merge_(kernel_)?size|pooling_kernel_size|downsample_factor")

Shape = tuple[int, ...]
Layouts = Iterator[tuple[Shape, dict[str, Tensor]]]  # each with the arguments that describe it
Arguments = Mapping[str, inspect.Parameter]


class Extent(NamedTuple):
    """Sizes to try for an image or a clip, where the config gives none."""

    patches_a_side: int
    samples: tuple[int, ...]
    frames: tuple[int, ...]


SMALL = Extent(4, (64, 1600, 6400), (32, 100, 400))  # its patches can be merged 2 x 2 or 4 x 4
TYPICAL = Extent(32, (160_000,), (1000,))  # ten seconds of speech


@dataclass(frozen=True)
class Medium:
    """One image or clip. A batch of them is joined along the first dimension."""

    argument: str
    shape: Shape
    companions: Mapping[str, Tensor]  # its grid, its size, its mask
    token: int | None = None  # the id of its placeholder token in the text
    places: int = 0  # how many placeholder tokens it takes

    @property
    def kind(self) -> str:
        return "audio" if re.search("input_(values|features)", self.argument) else "image"

    def draw(self, batch: int, generator: torch.Generator) -> dict[str, Tensor]:
        values = torch.randn(batch * self.shape[0], *self.shape[1:], generator=generator)
        if self.argument == "flattened_patches":  # each starts with its row and its column
            values = values.abs()
        companions = {name: torch.cat([one] * batch) for name, one in self.companions.items()}
        return {self.argument: values, **companions}


def guesses(arguments: Arguments, values: Values, extent: Extent) -> Iterator[list[Medium]]:
    """For each kind of medium that a forward takes, the layouts to try."""
    for names in (_IMAGES, _SOUNDS):
        found = []
        for name in filter(arguments.__contains__, names):
            for shape, described in names[name](values, extent):
                taken = {key: value for key, value in described.items() if key in arguments}
                found += [Medium(name, shape, taken), *[Medium(name, shape, {})] * bool(taken)]
        if found:
            yield sorted(found, key=lambda medium: not medium.companions)


def _images(values: Values, extent: Extent) -> Layouts:
    part = _part_with(values, "patch_size|image_size", prefer="vision|visual")
    channels = _count(part, "(num|in)_chan(nel)?s") or 3
    patch = _count(part, "patch_size") or _count(part, ".*patch_size") or 16
    frames = _count(part, "temporal_patch_size") or 1
    merge = _count(part, _MERGES) or _count(values, _MERGES) or 2
    side = math.ceil(extent.patches_a_side / merge) * merge
    size = part.get("image_size") or (side * patch if "patch_size" in part else 64)
    height, width = size[-2:] if isinstance(size, list | tuple) else (size, size)

    def whole(*leading: int) -> tuple[Shape, dict[str, Tensor]]:
        return (*leading, channels, height, width), {
            "image_sizes": torch.tensor([[height, width]]),
            "aspect_ratio_ids": torch.ones(1, 1, dtype=torch.long),
            "aspect_ratio_mask": torch.ones(leading, dtype=torch.long),
        }

    count, flat = side * side, channels * patch * patch
    rows = torch.arange(side)
    grid = {
        "image_grid_thw": torch.tensor([[1, side, side]]),
        "image_merge_sizes": torch.tensor([merge]),
        **dict.fromkeys(
            ("image_grid_hw", "spatial_shapes", "target_sizes"), torch.tensor([[side, side]])
        ),
        "image_position_ids": torch.cartesian_prod(rows, rows).flip(1)[None],
    }
    masked = grid | {"pixel_attention_mask": torch.ones(1, count, dtype=torch.long)}
    yield whole(1)
    yield (count, frames * flat), grid
    yield (count, channels, patch, patch), grid
    yield (1, count, flat), masked
    yield whole(1, 1)  # one tile
    yield whole(1, 2)  # a thumbnail and a tile
    if tiles := _count(part, "max_num_tiles"):
        yield whole(1, 1, tiles)
    if length := _count(part, "num_frames|frames_per_clip"):
        yield whole(1, length)


def _patches(values: Values, extent: Extent) -> Layouts:
    """Patches that start with their own row and column."""
    part = _part_with(values, "patch_embed_hidden_size", prefer="vision")
    if width := _count(part, "patch_embed_hidden_size"):
        yield (1, extent.patches_a_side**2, 2 + width), {}


def _spectra(values: Values, extent: Extent) -> Layouts:
    part = _part_with(values, _BANDS, prefer="audio|encoder")
    bands = [size for key, size in part.items() if _BANDS.fullmatch(key) and is_count(size)]
    fixed = [2 * _count(part, "max_source_positions"), _count(part, "max_length")]
    for frames in [*(length for length in fixed if 0 < length <= 4096), *extent.frames]:
        for count in dict.fromkeys(bands):
            yield (1, count, frames), _masks(frames)
            yield (1, frames, count), _masks(frames)
    for count, stacked in product(dict.fromkeys(bands), (2, 4)):  # several frames side by side
        yield (1, extent.frames[0], count * stacked), _masks(extent.frames[0])


def _waves(values: Values, extent: Extent) -> Layouts:
    channels = _count(_part_with(values, "audio_channels", prefer="audio"), "audio_channels") or 1
    for samples in extent.samples:
        yield (1, samples), _masks(samples)
        yield (1, channels, samples), _masks(samples)
    yield from _spectra(values, extent)


def _masks(length: int) -> dict[str, Tensor]:
    ones = torch.ones(1, length, dtype=torch.long)
    names = ("feature_attention_mask", "input_values_mask", "padding_mask")
    return {"input_features_mask": ones.bool(), **dict.fromkeys(names, ones)}


_IMAGES = {
    "pixel_values": _images,
    "pixel_values_images": _images,
    "flattened_patches": _patches,
}
_SOUNDS = {"input_features": _spectra, "input_values": _waves}


def _part_with(values: Values, field: str | re.Pattern[str], prefer: str) -> Values:
    """The part of a config that has such a field, and if several do, the likeliest by its name."""
    having = [(where, part) for where, part in parts(values) if _count(part, field)]
    having.sort(key=lambda found: not re.search(prefer, ".".join(found[0])))
    return having[0][1] if having else values


def _count(part: Values, field: str | re.Pattern[str]) -> int:
    for key in part:
        value: Any = part[key]
        value = value[-1] if isinstance(value, list | tuple) and value else value
        if re.fullmatch(field, key) and is_count(value):
            return value
    return 0


def shrink_media(values: Values) -> None:
    """Make the images and clips that a config asks for small."""
    size = None
    for where, part in reversed(list(parts(values))):
        patch = _count(part, "patch_size")
        if where and patch and _count(part, "image_size") > SMALL.patches_a_side * patch:
            size = SMALL.patches_a_side * patch
            is_pair = isinstance(part["image_size"], list | tuple)
            part["image_size"] = [size, size] if is_pair else size
        if size and part.get("image_grid_pinpoints"):
            part["image_grid_pinpoints"] = [[size, size]]
        caps = _CAPS | (_SPECTRUM_CAPS if _count(part, _BANDS) else {})
        for key, cap in caps.items():
            if key in part:
                part[key] = each_count(part[key], partial(min, cap))


_CAPS = {
    **dict.fromkeys(("mm_tokens_per_image", "num_query_tokens", "resampler_n_latents"), 4),
    **dict.fromkeys(("downsampling_ratios", "upsampling_ratios"), 2),
    **dict.fromkeys(("mask_time_length", "mask_feature_length"), 1),
}
_SPECTRUM_CAPS = {"max_source_positions": 8, "max_length": 32}
