"""Limits that stock Transformers imposes on a package, as the card words them."""

NO_PICKLE = "A fused model can't be pickled: use `save_pretrained`."
NO_QUANTISED_SAVE = (
    "A model that is quantised as it loads runs with these kernels, but doesn't save as a stock "
    "checkpoint. To save one, load it without them."
)
MERGED_NAMES = (
    "{parts} are merged into `{merged}`. PEFT silently skips LoRA targets with the old names: "
    "target `{merged}` or `all-linear`. Load an adapter that was trained on the stock model with "
    "`kernelgen.from_pretrained(..., adapter=...)`, since plain PEFT raises."
)
NOT_IN_TRAINING = (
    "`{layer}` is stateless, so with the stock `KernelConfig` it runs in `eval()` only: "
    "`train()` goes back to the model's own code. `kernelize` and `kernelgen.from_pretrained` "
    "run it in both."
)
MOVED = (
    "Fused weights have new paths. PEFT raises for an adapter from the stock model, "
    "which `kernelgen.from_pretrained(..., adapter=...)` loads whole. `Trainer` spares any path "
    "with a norm's name from weight decay: to set that, override `get_decay_parameter_names`."
)
NEW_NAMES = (
    "`state_dict()`, `named_parameters()` and `save_pretrained(save_original_format=False)` have "
    "this package's names for the weights that it moves. Stock Transformers can't load those, and "
    "nor can an inference engine that a trainer syncs weights to. Use plain `save_pretrained`."
)
FUSED_MODULES = (
    "One fused module does the work of all, and the others are `nn.Identity`. So forward hooks on "
    "them see other values than in the stock model, assigning a new module to one of them changes "
    "the maths, and PEFT's `modules_to_save` on the fused module trains all of its weights. If "
    "you need any of these, use kernels that keep the stock modules and names: `kernelgen new "
    "gated-mlp --keep-projections` and `kernelgen new rmsnorm --stateless`."
)
FUSION = (
    FUSED_MODULES,
    NEW_NAMES,
    NO_PICKLE,
    NO_QUANTISED_SAVE,
    MOVED,
)


def stateless(layer: str) -> tuple[str, ...]:
    return (NOT_IN_TRAINING.format(layer=layer),)


def merged_names(parts: tuple[str, ...], merged: str) -> str:
    *most, last = (f"`{part}`" for part in parts)
    return MERGED_NAMES.format(parts=f"{', '.join(most)} and {last}", merged=merged)
