"""What stock Transformers does to a package and no package can mend, in the card's words."""

PATCHES_STAY = (
    "Stock Transformers keeps this package's class patches and conversion rules registered for "
    "the rest of the process, so a later model loads wrongly unless it asks for the same kernels. "
    "Load one model a process, or use `kernelgen.from_pretrained`, which leaves nothing behind."
)
RECORDERS_CHANGE = (
    "After a load through the stock `KernelConfig`, `output_hidden_states` and "
    "`output_attentions` can come back empty for other models of the same class in the process."
)
NO_PICKLE = "A fused model can't be pickled; `save_pretrained` writes the stock checkpoint."
LAYERS_MAY_SPLIT = (
    "With the stock `KernelConfig`, an automatic `device_map` may split a fused layer across "
    "devices, because `_no_split_modules` doesn't name its class."
)
MERGED_NAMES = (
    "{parts} are merged into `{merged}`: PEFT skips LoRA targets with the old names, and an "
    "adapter trained on the stock model loads without them. Target `{merged}` or `all-linear`. "
    "The model's tensor parallel plan doesn't name it."
)
NOT_IN_TRAINING = (
    "`{layer}` is stateless, so with the stock `KernelConfig` it runs in `eval()` only: "
    "`train()` goes back to the model's own code. `kernelgen.from_pretrained` runs it in both."
)
MOVED = (
    "Projections have new paths, so a PEFT adapter trained on the stock model doesn't find them, "
    "and the model's tensor parallel plan leaves them unsharded."
)
FUSION = (PATCHES_STAY, RECORDERS_CHANGE, LAYERS_MAY_SPLIT, NO_PICKLE, MOVED)


def merged_names(parts: tuple[str, ...], merged: str) -> str:
    *most, last = (f"`{part}`" for part in parts)
    return MERGED_NAMES.format(parts=f"{', '.join(most)} and {last}", merged=merged)
