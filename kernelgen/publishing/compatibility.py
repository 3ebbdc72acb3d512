"""Whether code that works with one interface works with another."""

from collections.abc import Iterator

from .interface import Interface, Layer, Signature


def breaks(old: Interface, new: Interface) -> Iterator[str]:
    """Each way in which `new` would fail a user of `old`."""
    for name, signature in old.exports.items():
        if name not in new.exports:
            yield f"{name} is no longer in __all__"
        elif signature and (now := new.exports[name]):
            yield from _changed(name, signature, now, may_grow=True)
    for name, layer in old.layers.items():
        if name not in new.layers:
            yield f"the layer {name} is gone"
            continue
        yield from _layer_breaks(name, layer, new.layers[name])
        if f"{name}Layout" in new.layers.keys() - old.layers.keys():
            yield f"{name} now has a Layout, so its key in a KernelConfig means something else"


def additions(old: Interface, new: Interface) -> list[str]:
    """The names that a user of `new` would miss in `old`."""
    return sorted({*new.exports, *new.layers} - {*old.exports, *old.layers})


def _layer_breaks(name: str, old: Layer, new: Layer) -> Iterator[str]:
    for method, signature in old.methods.items():
        if method not in new.methods:
            yield f"{name}.{method} is gone"
        else:
            # The loader refuses a forward with more arguments than the one it replaces.
            may_grow = method != "forward"
            yield from _changed(f"{name}.{method}", signature, new.methods[method], may_grow)
    if old.parameters != new.parameters:
        before, after = (", ".join(sorted(layer.parameters)) or "none" for layer in (old, new))
        yield f"the parameters of {name} were {before}; now {after}"
    now = dict(new.made_from)
    if changed := sorted(path for path, mark in old.made_from if now.get(path, mark) != mark):
        yield f"{name} is now for a class with another {changed[0]}, so the old one gets no kernel"
    for ability in sorted(old.abilities - new.abilities):
        yield f"{name}.{ability} is no longer true"


def _changed(name: str, old: Signature, new: Signature, may_grow: bool) -> Iterator[str]:
    known = {argument.name for argument in old.arguments}
    kept = [argument for argument in new.arguments if argument.name in known]
    added = [argument for argument in new.arguments if argument.name not in known]
    same = len(kept) == len(old.arguments) and all(
        (was.name, was.kind) == (now.name, now.kind) and was.default in (None, now.default)
        for was, now in zip(old.arguments, kept, strict=True)
    )
    optional = all(argument.default or argument.kind == "rest" for argument in added)
    by_place = _by_place(old)
    unshifted = _by_place(new)[: len(by_place)] == by_place
    if not (same and optional and unshifted) or (added and not may_grow):
        yield f"{name}{old.text} is now {name}{new.text}"


def _by_place(signature: Signature) -> list[str]:
    return [a.name for a in signature.arguments if a.kind != "keyword" and a.name != "**kwargs"]
