"""Runs a module on test inputs to find out what it computes, whatever its name."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..core.errors import Refused
from .facts import Facts

T = TypeVar("T")


class NoMatch(Exception):
    """A module doesn't fit a recipe. The first argument is the reason, as a clause.

    Further arguments are the words of a kernelgen command to try instead.
    """


@contextmanager
def seeded() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        yield


def close(found: Any, wanted: Tensor, tolerance: float = 1e-5) -> bool:
    """Equal up to float32 rounding. Many modules compute in float32 even with float64 inputs."""
    return (
        isinstance(found, Tensor)
        and found.shape == wanted.shape
        and bool((found - wanted).abs().max() <= tolerance * wanted.abs().max())
    )


def materialised(module: nn.Module) -> nn.Module:
    """A runnable CPU copy of a small meta-device module, with random parameters."""
    real = copy.deepcopy(module).to_empty(device="cpu").float().eval()
    with seeded():
        for parameter in real.parameters():
            parameter.normal_()
    return real


def run(module: Callable[..., Any], *args: Any) -> Any:
    try:
        return module(*args)
    except Exception as error:  # the model's code can raise anything on our test input
        raise NoMatch(f"it doesn't run on a lone tensor ({type(error).__name__})") from error


def require_one_input(cls: Any) -> None:
    if len(inspect.signature(cls.forward).parameters) != 2:
        raise NoMatch("it takes more than one input")


def attribute_behind(module: nn.Module, observe: Callable[[], object]) -> str | None:
    """The dotted name of the float attribute that `observe` depends on, if any."""
    before = observe()
    for path, owner in module.named_modules():
        for name, value in list(vars(owner).items()):
            if type(value) in (float, int) and 0 <= value < 1:
                setattr(owner, name, (value + 0.75) / 2)
                try:
                    changed = observe() != before
                except (NoMatch, TypeError):
                    changed = False
                finally:
                    setattr(owner, name, value)
                if changed:
                    return f"{path}.{name}".lstrip(".")
    return None


def agreed(findings: list[T], what: str) -> T:
    if any(finding != findings[0] for finding in findings):
        raise NoMatch(f"its {what} differs from one instance to another")
    return findings[0]


def choose_class(
    facts: Facts, replaces: str | None, match: Callable[[type], T], what: str, hint: str
) -> tuple[type, T]:
    """The class that the user named, or else the model's main one that `match` accepts."""
    classes = [facts.find_class(replaces)] if replaces else list(facts.paths_by_class)
    reasons = {}
    for cls in classes:
        try:
            return cls, match(cls)
        except NoMatch as reason:
            reasons[cls.__name__] = reason
    likely = [name for name in reasons if replaces or hint in name.lower()]
    if not likely:
        raise Refused(
            f"{facts.model_type} has no {what}.", f"See what it has: {facts.scan_command}"
        )
    why, *command = reasons[likely[0]].args
    command = command or ["new", "my-op", "--replaces", likely[0]]
    raise Refused(
        f"{likely[0]} in {facts.model_type} is no {what} that the recipe reproduces: {why}.",
        f"Try: {facts.command(*command)}",
    )
