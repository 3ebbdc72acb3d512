"""Each kernel's module, as the real loader made it, beside the stock modules that it replaces."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from typing import Any

import torch
from torch import nn

from ...compare.sites import Site
from ...compare.tensors import Tensors, normal
from ...compare.whole_model import without_cache
from ...model.nested import map_tensors, tensors_in
from .models import Models
from .setup import Setup
from .verdict import Failed, by_stock, failing_as

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class StockChain(nn.Module):
    """The stock modules of a fusion, in running order. `host` gets the caller's other arguments."""

    def __init__(self, children: Mapping[str, nn.Module], host: str) -> None:
        super().__init__()
        self._host = host
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = tensors_in((args, kwargs))[0]
        for name, child in self.named_children():
            if name == self._host:
                args, kwargs = with_first_tensor((args, kwargs), x)
                x = child(*args, **kwargs)
            else:
                x = child(x)
        return x


@dataclass(frozen=True, eq=False)
class Pair:
    site: Site
    stock: nn.Module
    kernel: nn.Module
    models: Models
    recorded: Callable[..., Arguments]  # what the model passes, given `arguments`' own
    width: int
    # Whether its inputs are activations of one shape, and it treats each row alone. Such a layer
    # can be given random inputs of any shape. Any other gets the arguments that a twin passes it.
    by_row: bool
    note: str = ""  # which of its sizes are true, or aren't
    brief: bool = False  # it gets fewer cases, to save the interpreter's time
    overwrites: bool = False  # the stock code writes to an argument
    # False if it raises on some values, as for probabilities. On a GPU that would end the process.
    takes_any_values: bool = True

    @property
    def setup(self) -> Setup:
        return self.models.setup

    @property
    def label(self) -> str:
        label = f"{self.site.use.layer} at {self.site.place}, width {self.width}"
        return f"{label} ({self.note})" if self.note else label

    @property
    def has_backward(self) -> bool:
        return bool(getattr(self.setup.layers[self.site.use], "has_backward", True))

    @property
    def can_compile(self) -> bool:
        return bool(getattr(self.setup.layers[self.site.use], "can_torch_compile", False))

    def describe(self, case: Any) -> str:
        return f"{self.label}, {case}"

    def running(self, module: nn.Module) -> AbstractContextManager[Any]:
        """Around one forward and backward pass of the stock module or the kernel's."""
        return nullcontext()

    def arguments(self, batch: int, tokens: int, padded: bool = False) -> Arguments:
        if not self.by_row:
            return self.recorded(batch, tokens, *[True] * padded)
        seen = self.recorded(*FIRST_SIZE)
        rank, setup = tensors_in(seen)[0].ndim, self.setup
        rows = (batch * tokens,) if rank == 2 else (batch, tokens, *[1] * (rank - 3))
        seeds = count(setup.options.seed + batch + tokens, 1000)
        shape = (*rows, self.width)
        return map_tensors(
            lambda _: normal(shape, next(seeds), setup.device).requires_grad_(), seen
        )

    def translate(self, tensors: Tensors) -> Tensors:
        """From the names and shapes of the stock parameters to those of the kernel's."""
        path = self.site.path
        prefix = path.rpartition(".")[0] if isinstance(self.stock, StockChain) else path
        converted = self.models.translate({f"{prefix}.{n}": t for n, t in tensors.items()})
        return {name.removeprefix(f"{path}."): tensor for name, tensor in converted.items()}


FIRST_SIZE = (2, 3)


def find_pairs(models: Models) -> list[Pair]:
    """One pair for each kind of place where a kernel runs."""
    models.kernel  # noqa: B018  (its failure is the better message)
    kernel, new_stock = _new_models(models)
    sites = [site for site in models.sites(kernel) if site.use in models.setup.replacements]
    everywhere = [module for site in sites for module in site.stock_modules(models.stock)]
    record = cache(partial(_record, models, everywhere))
    pairs: dict[object, Pair] = {}
    for site in sites:
        modules = site.stock_modules(models.stock)
        calls = record(*FIRST_SIZE)
        if not modules or not all(module in calls for module in modules):
            continue
        given = tensors_in(calls[modules[0]])
        kind = (site.use, *map(_kind, modules), *((t.ndim, t.shape[-1:]) for t in given))
        if given and kind not in pairs:
            stock = _stock_at(site, new_stock, [list(calls).index(module) for module in modules])
            recorded = partial(lambda host, *size: record(*size)[host], modules[0])
            by_row = _treats_rows_alone(stock, calls[modules[0]])
            width = given[0].shape[-1]
            pairs[kind] = Pair(site, stock, site.module, models, recorded, width, by_row)
    if unused := set(models.setup.replacements) - {pair.site.use for pair in pairs.values()}:
        raise Failed(
            f"The model never calls what {', '.join(sorted(u.layer for u in unused))} replaces.",
            "the key names a module that this model doesn't run.",
        )
    return list(pairs.values())


def _new_models(models: Models) -> tuple[nn.Module, nn.Module]:
    """With kernels and without. They are new, since a module that has run may keep a state."""
    kernel, stock = models.load(), models.load_stock()
    _record(models, (), *FIRST_SIZE)
    # At its first short input BigBird swaps its attention, and its layers take none until then.
    if [*map(type, stock.modules())] != [*map(type, models.stock.modules())]:
        with failing_as("", models.setup.package), torch.no_grad():
            for model in (kernel, stock):
                model(**models.inputs(*FIRST_SIZE))
    return kernel, stock


def with_first_tensor(arguments: Arguments, tensor: torch.Tensor) -> Arguments:
    replacements = [tensor]
    return map_tensors(lambda old: replacements.pop() if replacements else old, arguments)


def _record(
    models: Models, modules: Iterable[nn.Module], batch: int, tokens: int, padded: bool = False
) -> dict[nn.Module, Arguments]:
    """The arguments of each module's first call, in the order of those calls."""
    calls: dict[nn.Module, Arguments] = {}

    def keep(module: nn.Module, *arguments: Any) -> None:
        if module not in calls:
            calls[module] = map_tensors(_own_copy, arguments)

    # Autograd only has to mark which tensors need a gradient, so it saves no activation.
    forgetting = torch.autograd.graph.saved_tensors_hooks(lambda _: None, torch.as_tensor)
    with by_stock(), ExitStack() as hooks, torch.enable_grad(), forgetting:
        for module in set(modules):
            hooks.enter_context(module.register_forward_pre_hook(keep, with_kwargs=True))
        # Text alone comes first, because an image's places would lengthen it.
        for media in (False, True)[: 1 + bool(models.twin.feed.media)]:
            inputs = models.inputs(batch, tokens, media)
            if padded and "input_ids" in inputs:
                inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
                inputs["attention_mask"][0, -tokens // 3 :] = 0
            models.stock(**inputs, **without_cache(models.stock))
    return calls


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _kind(module: nn.Module) -> object:
    settings = {k: v for k, v in vars(module).items() if isinstance(v, bool | float | str)}
    return type(module), str(settings), *((n, p.shape) for n, p in module.named_parameters())


def _stock_at(site: Site, model: nn.Module, turns: Sequence[int]) -> nn.Module:
    """The site's stock module, or a chain of them. `turns` says when each one runs."""
    modules = site.stock_modules(model)
    if len(modules) == 1:
        return modules[0]
    names = [path.rpartition(".")[2] for path in site.stock_paths]
    children = sorted(zip(turns, names, modules, strict=True))
    return StockChain({name: module for _, name, module in children}, host=names[0]).eval()


@torch.no_grad()
def _treats_rows_alone(stock: nn.Module, arguments: Arguments) -> bool:
    given = tensors_in(arguments)
    if given[0].ndim < 2 or not given[0].is_floating_point():
        return False
    if not all(other.requires_grad and other.shape == given[0].shape for other in given[1:]):
        return False

    def run(rows: tuple[slice, ...]) -> Any:
        args, kwargs = map_tensors(lambda tensor: tensor[rows].clone(), arguments)
        return copy.deepcopy(stock)(*args, **kwargs)

    last_row = (slice(-1, None),) * (given[0].ndim - 1)
    try:
        whole, alone = run(())[last_row], run(last_row)
        return whole.shape == alone.shape and torch.allclose(whole, alone, rtol=1e-3, atol=1e-3)
    except Exception:  # it only takes the shape that the model gives it
        return False
