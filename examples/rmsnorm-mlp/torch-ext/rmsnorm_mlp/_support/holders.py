"""Finding the modules that come to hold a Layout, as their model is built.

Transformers gives a Layout neither its parent nor its model. So we listen to Torch's hook for
module registration, from the first Layout's `__init__` until the model starts to load its weights.
"""

import weakref
from collections.abc import Container, Iterable
from typing import Any, Callable, NamedTuple, Optional

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook


class Holder(NamedTuple):
    module: Any
    child: str  # its name for the child that is, or contains, the Layout


# It gets the Layout and its holders so far, innermost first.
Visit = Callable[[nn.Module, list[Holder]], None]


class _Watch:
    """References are weak, so that a Layout which never joins a model can be freed."""

    def __init__(self, layout: nn.Module) -> None:
        self.layout = weakref.ref(layout)
        self.holders: list[tuple[weakref.ref, str]] = []
        self.visits: list[Visit] = []
        self.has_model = False

    def add(self, holder: nn.Module, child: str) -> None:
        self.holders.append((weakref.ref(holder), child))
        self.has_model |= is_model(holder)
        layout, holders = self.layout(), [Holder(ref(), name) for ref, name in self.holders]
        if layout is not None:  # a fusion may have dropped it
            for visit in self.visits:
                visit(layout, holders)


_by_layout: "weakref.WeakKeyDictionary[nn.Module, _Watch]" = weakref.WeakKeyDictionary()
_by_outermost: "weakref.WeakKeyDictionary[nn.Module, list[_Watch]]" = weakref.WeakKeyDictionary()
_torch_hooks: list[Any] = []


def is_model(module: Any) -> bool:
    """Whether it is a `PreTrainedModel`, found without importing Transformers."""
    return hasattr(type(module), "base_model_prefix")


def nearest_model(model: Any, backbone: nn.Module) -> Any:
    """The innermost model that holds `backbone`, which is somewhere in `model`."""
    return [m for m in model.modules() if is_model(m) and backbone in [*m.modules()][1:]][-1]


def for_each_holder(layout: nn.Module, visit: Visit) -> None:
    """Call `visit` each time that another module comes to hold `layout`, from its parent outwards.

    Call this in the Layout's `__init__`. The newest holder's own `__init__` is usually unfinished.
    """
    if not _torch_hooks:
        _torch_hooks.append(register_module_module_registration_hook(_on_registration))
    if layout not in _by_layout:
        _by_layout[layout] = _Watch(layout)
        _by_outermost.setdefault(layout, []).append(_by_layout[layout])
        layout.register_state_dict_pre_hook(_on_state_dict)
    _by_layout[layout].visits.append(visit)


def for_each_model(layout: nn.Module, visit: Callable[[Any], None]) -> None:
    """Call `visit` with each `PreTrainedModel` that comes to hold `layout`. The root is last."""

    def visit_models(_: nn.Module, holders: list[Holder]) -> None:
        if is_model(holders[-1].module):
            visit(holders[-1].module)

    for_each_holder(layout, visit_models)


def announce(model: nn.Module, only: Optional[Container[nn.Module]] = None) -> None:
    """Make the visits for Layouts that have been put into a model that is built already."""
    modules = dict(model.named_modules())
    for path, layout in modules.items():
        watch = _by_layout.pop(layout, None) if only is None or layout in only else None
        while watch is not None and path:
            path, _, name = path.rpartition(".")
            watch.add(modules[path], name)
    stop_listening()


def stop_listening() -> None:
    _by_outermost.clear()
    while _torch_hooks:
        _torch_hooks.pop().remove()


def _on_registration(parent: nn.Module, name: str, child: Optional[nn.Module]) -> None:
    # A model may have filled a ModuleList after attaching it, so look at its other children too.
    earlier = list(parent.named_children()) if is_model(parent) else []
    _collect(parent, earlier if child is None else [*earlier, (name, child)])


def _collect(parent: nn.Module, children: Iterable[tuple[str, nn.Module]]) -> None:
    for name, child in children:
        if not is_model(child) or child not in _by_outermost:
            _collect(child, child.named_children())
        for watch in _by_outermost.pop(child, ()):
            _by_outermost.setdefault(parent, []).append(watch)
            watch.add(parent, name)


def _on_state_dict(layout: nn.Module, prefix: str, *_: Any) -> None:
    """Loading starts with `state_dict()`, so the model is complete and the hook can go."""
    watch = _by_layout.pop(layout, None)
    if watch is None:
        return
    stop_listening()
    if not watch.has_model and prefix.count(".") > len(watch.holders):
        raise RuntimeError(
            f"{type(layout).__name__} at {prefix[:-1]} didn't find its model as that was built, so "
            "its weights could load or shard wrongly. Load this model without this kernel."
        )
