"""Limits that stock Transformers imposes on a package, as the card words them."""

PATCHES_STAY = (
    "Stock Transformers keeps this package's class patches and conversion rules registered for "
    "the rest of the process, so a later model gets them too, and may load wrongly. "
    "Load one model a process, or use `kernelgen.from_pretrained`, which leaves nothing behind."
)
RECORDERS_CHANGE = (
    "After a load through the stock `KernelConfig`, `output_hidden_states` and "
    "`output_attentions` can come back empty for other models of the same class in the process."
)
NO_PICKLE = "A fused model can't be pickled: use `save_pretrained`."
NO_QUANTISED_SAVE = (
    "A model that is quantised as it loads runs with these kernels, but doesn't save as a stock "
    "checkpoint. To save one, load it without them."
)
MERGED_NAMES = (
    "{parts} are merged into `{merged}`. PEFT silently skips LoRA targets with the old names: "
    "target `{merged}` or `all-linear`. Load an adapter that was trained on the stock model with "
    "`kernelgen.from_pretrained(..., adapter=...)`, since PEFT drops its parts for those layers."
)
NOT_IN_TRAINING = (
    "`{layer}` is stateless, so with the stock `KernelConfig` it runs in `eval()` only: "
    "`train()` goes back to the model's own code. `kernelgen.from_pretrained` runs it in both."
)
MOVED = (
    "Fused weights have new paths. PEFT doesn't find them for an adapter from the stock model, "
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
    PATCHES_STAY,
    RECORDERS_CHANGE,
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
