"""The formats of quantised weights that a package can read, and which a checkpoint is stored in."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..core.errors import UsageError, suggest

FORMATS = {
    "nf4": "bitsandbytes' NF4 and FP4",
    "w4a16": "compressed-tensors' W4A16",
    "fp8": "FP8",
}
_SPAN = 32  # the kernels need this many inputs in a row to share a scale


class Stored(NamedTuple):
    """Both are empty for a checkpoint that isn't quantised."""

    formats: tuple[str, ...] = ()
    unread: str = ""  # what it is instead, to follow "stored as"

    @property
    def note(self) -> str:
        if self.unread:
            return (
                f"This checkpoint is stored as {self.unread}, which the kernels don't read. Its "
                "quantised layers run their own code."
            )
        return f"Weights in {described(self.formats)} are read in place." * bool(self.formats)


def parse_formats(typed: Iterable[str]) -> tuple[str, ...]:
    text = typed if isinstance(typed, str) else ",".join(typed)
    names = ["nf4" if name == "fp4" else name for name in text.lower().replace(",", " ").split()]
    for name in names:
        if name not in FORMATS:
            raise UsageError(f"There is no quantised format {name!r}.", suggest(name, FORMATS))
    return tuple(name for name in FORMATS if name in names)


def described(formats: Iterable[str]) -> str:
    return " or ".join(FORMATS[name] for name in formats)


def stored_in(config: Any) -> Stored:
    """From the config alone. A package looks at each layer again once it is loaded."""
    parts = (config, config.get_text_config())
    settings = next(filter(None, (getattr(p, "quantization_config", None) for p in parts)), None)
    if settings is None:
        return Stored()
    settings = _table(settings.to_dict() if hasattr(settings, "to_dict") else settings)
    method = settings.get("quant_method")
    if settings.get("load_in_4bit"):
        return Stored(("nf4",))
    if settings.get("load_in_8bit"):
        return Stored(unread="bitsandbytes' int8")
    if method == "fp8":
        fits = _share_scales(settings.get("weight_block_size"))
        return Stored(("fp8",)) if fits else Stored(unread=f"FP8 in blocks narrower than {_SPAN}")
    if method == "compressed-tensors":
        return _compressed(settings)
    return Stored(unread=str(getattr(method, "value", method) or "an unnamed format"))


def _compressed(settings: Mapping[str, Any]) -> Stored:
    """It unpacks all layers or none, so one group in another scheme decides for all."""
    found = [_of_group(_table(group)) for group in _table(settings.get("config_groups")).values()]
    other = next((name for name in found if name not in FORMATS), None)
    if settings.get("kv_cache_scheme"):
        other = "a quantised cache"
    elif not found or settings.get("quantization_status") != "compressed":
        other = "no packed weights"
    if other:
        return Stored(unread=f"compressed-tensors with {other}")
    return Stored(parse_formats(found))


def _of_group(group: Mapping[str, Any]) -> str:
    """The format's name, or else what the scheme has that no format does."""
    weights = _table(group.get("weights"))
    kind = weights.get("type", "int"), weights.get("num_bits", 8)
    if kind not in (("int", 4), ("float", 8)):
        return "{}{} weights".format(*kind)
    if weights.get("actorder") in (True, "group", "dynamic"):
        return "reordered groups"
    if weights.get("symmetric") is False:
        return "zero points"
    if group.get("output_activations") or (kind[0] == "int" and group.get("input_activations")):
        return "quantised activations"
    if not _share_scales(weights.get("block_structure") or [weights.get("group_size")]):
        return f"groups that aren't a multiple of {_SPAN}"
    return "w4a16" if kind[0] == "int" else "fp8"


def _share_scales(block: Any) -> bool:
    """Whether a block's inputs, its last size, do. None and -1 stand for a whole row."""
    width = block[-1] if isinstance(block, list | tuple) and block else None
    return not isinstance(width, int) or width < 0 or width % _SPAN == 0


def _table(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
