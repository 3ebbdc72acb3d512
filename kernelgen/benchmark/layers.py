"""One kernel at one shape, against the modules that it replaces."""

import copy
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..compare.sites import Site
from ..model.nested import map_tensors
from ..plan.spec import Recipe
from .agenda import Shape
from .contenders import DTYPE, Contenders
from .gpu import Call, Gpu
from .race import Entrant, Rules, race
from .referee import floats_in
from .results import Case
from .roofline import Work, limits_of, work_of
from .timed_sites import Arguments, arguments_at, liger_at

CACHES_TO_FILL = 3
MOST_SETS = 64

Steps = Sequence[Callable[..., Any]]


def time_layer(
    gpu: Gpu,
    models: Contenders,
    site: Site,
    recipe: Recipe | None,
    shape: Shape,
    peers: Collection[str],
) -> Case:
    stock = site.stock_modules(models.stock)
    kernel = [site.module]
    problem = _problem_at(gpu, models, site, stock, shape)
    precise = [copy.deepcopy(module).float() for module in stock]
    with torch.set_grad_enabled(shape.backward):
        result = problem.call(precise, dtype=torch.float32)()
    reference = digest_of(result, shape.backward)
    x = floats_in(problem.arguments)[0]
    work = work_of(stock, x, reference[:1], shape.backward)
    sets = min(max(math.ceil(CACHES_TO_FILL * gpu.cache_bytes / work.bytes), 2), MOST_SETS)
    del result, precise

    def calls(steps: Steps, wrap: Callable[[Steps], Steps] = list) -> list[Call]:
        return [problem.call(steps, wrap) for _ in range(sets)]

    entrants = [
        Entrant("stock", "stock", partial(calls, stock)),
        Entrant("kernel", "kernel", partial(calls, kernel)),
    ]
    if "compile" in peers:
        entrants.append(compiled_entrant(partial(calls, stock)))
    if liger := models.liger:
        make = partial(calls, liger_at(liger, site))
        entrants.append(Entrant("Liger", "peer", make, liger.active))
    if (
        "torch" in peers
        and recipe
        and recipe.torch_peer == "RMSNorm"
        and not isinstance(stock[0], nn.RMSNorm)
    ):
        norm = [_as_torch_norm(stock[0], x)]
        entrants.append(Entrant("F.rms_norm", "peer", partial(calls, norm, _bare)))
        entrants.append(Entrant("nn.RMSNorm", "peer", partial(calls, norm)))
    entrants += limits_of(work, [stock, kernel], x, sets)

    digest = partial(digest_of, backward=shape.backward)
    rules = Rules(digest, reference, grad=shape.backward)
    amount, unit = work.rated()
    label = _label(shape, recipe, x, work)
    return Case(site.use.layer, label, work=amount, unit=unit, figures=race(gpu, entrants, rules))


def compiled_entrant(calls: Callable[[Callable[[Steps], Steps]], list[Call]]) -> Entrant:
    torch.compiler.reset()  # past Dynamo's recompile limit, it would silently run eagerly
    compiled = torch.compile(_run, dynamic=False)
    return Entrant(
        "torch.compile", "peer", partial(calls, lambda steps: [partial(compiled, steps)])
    )


@dataclass(frozen=True)
class Problem:
    """The values that every entrant gets a copy of. The first tensor is the layer's input."""

    arguments: Arguments
    gradients: Sequence[Tensor]  # of the outputs; none for a forward pass alone
    shared: Sequence[object]  # objects, such as configs, that copies of a module share
    every_input: bool = False  # gets a gradient, and not only the first
    copies: bool = True

    def call(
        self, steps: Steps, wrap: Callable[[Steps], Steps] = list, dtype: torch.dtype | None = None
    ) -> Call:
        """A call on its own copy of the tensors, since a peer such as Liger overwrites some."""
        if self.copies:
            steps = copy.deepcopy(steps, {id(value): value for value in self.shared})
        modules = nn.ModuleList(step for step in steps if isinstance(step, nn.Module))

        def own(tensor: Tensor) -> Tensor:
            return tensor.detach().to(dtype or tensor.dtype, copy=self.copies)

        args, kwargs = _mapped(self.arguments, own)
        steps = wrap(steps)
        forward = partial(steps[0] if len(steps) == 1 else partial(_run, steps), *args, **kwargs)
        if not self.gradients:
            return forward
        weights = [weight for weight in modules.parameters() if weight.requires_grad]
        inputs = floats_in((args, kwargs))[: None if self.every_input else 1]
        leaves = [*(tensor.requires_grad_() for tensor in inputs), *weights]
        gradients = [own(grad) for grad in self.gradients]

        def both_passes() -> tuple[Tensor, Sequence[Tensor | None]]:
            pairs = zip(floats_in(forward()), gradients, strict=False)
            outputs, incoming = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
            grads = torch.autograd.grad(outputs, leaves, incoming, allow_unused=True)
            return outputs[0].detach(), grads

        return both_passes


def _problem_at(gpu: Gpu, models: Contenders, site: Site, stock: Steps, shape: Shape) -> Problem:
    generator = torch.Generator(gpu.device).manual_seed(1)
    arguments: Arguments
    if shape.widths:
        x = torch.empty(1, shape.rows, shape.widths[0], dtype=DTYPE, device=gpu.device)
        arguments = (x,), {}
    else:
        arguments = _mapped(arguments_at(models.stock, site, shape.rows), torch.clone)
    floats_in(arguments)[0].normal_(generator=generator)
    gradients = []
    if shape.backward:
        with torch.no_grad():
            output = floats_in(_run(stock, *arguments[0], **arguments[1]))[0]
        gradients.append(torch.empty_like(output).normal_(generator=generator))
    loaded = [models.stock, models.kernel, *([models.liger.model] if models.liger else [])]
    configs = [getattr(module, "config", None) for model in loaded for module in model.modules()]
    return Problem(arguments, gradients, configs)


def _run(steps: Steps, /, *args: Any, **kwargs: Any) -> Any:
    result = steps[0](*args, **kwargs)
    for step in steps[1:]:
        result = step(result)
    return result


def _mapped(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    return map_tensors(lambda t: function(t) if t.is_floating_point() else t, value)


def digest_of(result: Any, backward: bool) -> list[Tensor]:
    """A Layout may rearrange the weights, so their gradients are compared by their joint norm."""
    if not backward:
        return floats_in(result)
    output, (of_input, *of_weights) = result
    norms = [grad.norm(dtype=torch.float32) for grad in floats_in(of_weights)]
    return floats_in([output, of_input, torch.stack(norms).norm() if norms else None])


@torch.no_grad()
def _as_torch_norm(stock: nn.Module, x: Tensor) -> nn.RMSNorm:
    """The stock norm maps a row of ones to its scale, whether that is `w` or `1 + w`."""
    norm = nn.RMSNorm(x.shape[-1], eps=1e-6, device=x.device, dtype=x.dtype)
    norm.weight.copy_(stock(x.new_ones(1, 1, x.shape[-1])).flatten())
    return norm if list(stock.parameters()) else norm.requires_grad_(False)


def _bare(steps: Sequence[Any]) -> Steps:
    [norm] = steps
    shape = norm.normalized_shape
    return [partial(functional.rms_norm, normalized_shape=shape, weight=norm.weight, eps=norm.eps)]


def _label(shape: Shape, recipe: Recipe | None, x: Tensor, work: Work) -> str:
    """The shape as `--shape` would take it, where the recipe can be built at any width."""
    widths = [x.shape[-1]]
    if recipe and recipe.widths == 2 and work.matrices:
        widths.append(min(math.prod(matrix) for matrix in work.matrices) // x.shape[-1])
    return str(Shape(work.rows, shape.widths or tuple(widths), shape.backward))
