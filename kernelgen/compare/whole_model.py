"""Running a whole model with kernels, and comparing it with the stock model."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from ..compat import transformers as internals
from ..model import main_output
from ..model.quiet import own_randomness
from .exact import in_float64
from .outcomes import StockFailed, by_stock
from .routing import following, noting_choices
from .tensors import Tensors, cast, distance, gradients, largest, normal, poisoned_memory
from .tolerance import Reference, jittered_copy, judge, require_usable

OUTPUT = "model's output"
GRADIENT = "gradient of "
DECODE_STEPS = 4  # too few for a CUDA graph, which has a check of its own

Precision = AbstractContextManager[None]
# An action runs a model on inputs, with its forward pass inside the context, and names the results.
Action = Callable[[Any, Tensors, Precision], Tensors]
# A renaming gives the stock model's results the names that they have in the model with kernels.
Renaming = Callable[[Tensors], Tensors]
# The experts that the model with kernels chose. The stock model settles near-ties the same way.
Choices = Sequence[torch.Tensor]


@torch.no_grad()
def prefill(model: Any, inputs: Tensors, precision: Precision) -> Tensors:
    with precision:
        return {OUTPUT: main_output(model(**inputs, **without_cache(model)))}


def decode(model: Any, inputs: Tensors, precision: Precision) -> Tensors:
    """The logits of a few cached steps. Tokens are forced, as a near tie could go either way."""
    forced = inputs["input_ids"][0].tolist() if "input_ids" in inputs else [0]
    with precision:
        generated = model.generate(
            **inputs,
            max_new_tokens=DECODE_STEPS,
            do_sample=False,
            num_beams=1,
            forced_eos_token_id=None,
            prefix_allowed_tokens_fn=lambda _, ids: [forced[len(ids) % len(forced)]],
            output_logits=True,
            return_dict_in_generate=True,
            disable_compile=True,
        )
    return {f"output of step {i + 1}": logits for i, logits in enumerate(generated.logits)}


def with_gradients(model: Any, inputs: Tensors, precision: Precision, seed: int = 0) -> Tensors:
    """The output, and the gradient of every parameter that requires one."""
    with torch.enable_grad(), precision:
        output = main_output(model(**inputs, **without_cache(model)))
    output.backward(normal(output.shape, seed, output.device).to(output.dtype))
    return named(output.detach(), gradients(model))


def named(output: torch.Tensor, by_parameter: Tensors) -> Tensors:
    return {OUTPUT: output} | {GRADIENT + name: tensor for name, tensor in by_parameter.items()}


def gradients_in(results: Tensors) -> Tensors:
    return {name.removeprefix(GRADIENT): t for name, t in results.items() if name != OUTPUT}


def translate(kernel: Any, stock: Any, tensors: Tensors) -> Tensors:
    """Tensors under stock parameter names, converted as `kernel` would convert a checkpoint."""
    return internals.as_loaded(kernel, internals.as_saved(stock, tensors))


def translate_gradients(kernel: Any, stock: Any, results: Tensors) -> Tensors:
    return named(results[OUTPUT], translate(kernel, stock, gradients_in(results)))


def without_cache(model: Any) -> dict[str, bool]:
    parameters = inspect.signature(model.forward).parameters
    return {"use_cache": False} if "use_cache" in parameters or model.can_generate() else {}


def compare(
    kernel: Any, stock: Any, inputs: Tensors, action: Action = prefill, rename: Renaming = dict
) -> float:
    """The worst error as a share of its bound."""
    draw = partial(model_reference, stock, inputs, action, rename)
    first = draw(0)
    got, choices = perform_with_kernels(action, kernel, inputs)
    return judge(got, partial(draw, choices=choices), None if choices else first)


def model_reference(
    stock: Any, inputs: Tensors, action: Action, rename: Renaming, draw: int, choices: Choices = ()
) -> Reference:
    wide = {name: cast(tensor, torch.float64) for name, tensor in inputs.items()}
    with by_stock():
        model = jittered_copy(stock, draw)
        own = rename(perform(action, model, inputs, choices=choices))
        model.zero_grad()
        exact = rename(perform(action, model.double(), wide, in_float64(), choices))
    require_usable(reference := Reference(own, exact))
    output = next(iter(own))
    if distance(own[output], exact[output]) > 0.01 * largest(exact[output]):
        raise StockFailed("The stock model's own float32 and float64 results disagree.")
    return reference


def perform_with_kernels(action: Action, kernel: Any, inputs: Tensors) -> tuple[Tensors, Choices]:
    is_model = isinstance(kernel, torch.nn.Module)  # a sharded run passes its recorded results
    noting: AbstractContextManager[Choices] = (
        noting_choices(kernel) if is_model else nullcontext([])
    )
    with poisoned_memory(), noting as choices:
        return perform(action, kernel, inputs), choices


def perform(
    action: Action,
    model: Any,
    inputs: Tensors,
    precision: Precision | None = None,
    choices: Choices = (),
) -> Tensors:
    """Run `action` from a fixed seed, so that every model draws the same dropout."""
    # Convolutions default to TF32, whose error in a patch embedding can change a router's choice.
    in_float32 = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
    with own_randomness(0), in_float32, following(model, choices, torch.float32):
        if any(tensor.is_cuda for tensor in inputs.values()):
            torch.cuda.manual_seed(0)
        return action(model, inputs, precision or nullcontext())
