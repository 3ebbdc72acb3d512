"""Where a stock model's time goes."""

import re
import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache

from ..core.errors import KernelgenError
from ..model import ModelSource
from ..model.quiet import quietly
from . import workloads
from .contenders import full_size, load_stock, longest_sequence, random_weights
from .gpu import Call, Gpu, find_gpu

PASSES = 3


def time_shares(
    source: ModelSource, paths: Mapping[str, Sequence[str]], *, gpu: Gpu | None = None
) -> dict[str, tuple[float, float]]:
    """For each label, the share of an eager decode step and of a prefill that its modules take.

    A `*` in a path stands for one segment. Raises KernelgenError if no GPU can hold the model.
    """
    gpu, sizes = gpu or find_gpu(), workloads.SIZES
    try:
        with quietly(), torch.no_grad():
            source = full_size(source)
            model = load_stock(source, random_weights(source, gpu.device), gpu.device)
            groups = {label: _outermost(model, patterns) for label, patterns in paths.items()}
            tokens = longest_sequence(model, sizes.sequence)
            prefill = workloads.prefill_call(model, sizes.batch, tokens)
            decode = workloads.prefill_call(model, 1, 1)
            if not workloads.obstacle("decode", model):
                cache = DynamicCache(config=model.config)
                step = workloads.next_token_call(model, cache, sizes.prompt)
                decode = partial(_then_rewind, step, cache)
            of_decode, of_prefill = (_shares(gpu, call, groups) for call in (decode, prefill))
    except torch.OutOfMemoryError:
        raise KernelgenError(f"{source.name} doesn't fit in the {gpu.name}'s memory.") from None
    return {label: (of_decode[label], of_prefill[label]) for label in paths}


def _then_rewind(step: Call, cache: DynamicCache) -> None:
    step()
    if cache.is_croppable:  # cuDNN plans its attention anew for each new length
        cache.crop(-1)


def _outermost(model: nn.Module, patterns: Sequence[str]) -> list[nn.Module]:
    wanted = re.compile("|".join(re.escape(p).replace(r"\*", r"[^.]+") for p in patterns) or "(?!)")
    found: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        if wanted.fullmatch(path) and not path.startswith(tuple(found)):
            found[f"{path}."] = module
    return list(found.values())


def _shares(gpu: Gpu, call: Call, groups: Mapping[str, Sequence[nn.Module]]) -> dict[str, float]:
    """Measured with CUDA events, so it includes the time that the device waits for the host."""
    marks: dict[str, list[Any]] = {label: [] for label in groups}  # a start, an end, a start...
    passes: dict[str, list[float]] = {label: [] for label in groups}

    def mark(label: str, *_: Any) -> None:
        marks[label].append(gpu.mark())

    call()
    with ExitStack() as hooks:
        for label, modules in groups.items():
            for module in modules:
                hooks.enter_context(module.register_forward_pre_hook(partial(mark, label)))
                hooks.enter_context(module.register_forward_hook(partial(mark, label)))
        for _ in range(PASSES):
            gpu.wait()
            start = gpu.mark()
            call()
            total = gpu.between(start, gpu.mark())
            for label, own in marks.items():
                passes[label].append(sum(map(gpu.between, own[::2], own[1::2])) / total)
                own.clear()
    return {label: statistics.median(shares) for label, shares in passes.items()}
