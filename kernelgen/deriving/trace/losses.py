"""The table's losses: those that are an elementwise term, and then one sum."""

from ...plan.probing import NoMatch
from ..code import Expr
from .activations import softplus
from .axes import same
from .operations import Operand, absolute, equal, exp, log, operation, square, where
from .reductions import mean, total
from .values import Host, Traced, code_of


def _reduced(terms: Traced, reduction: str) -> Traced:
    if reduction not in ("mean", "sum", "none"):
        raise NoMatch(f"its loss has the reduction {reduction!r}")
    return terms if reduction == "none" else mean(terms) if reduction == "mean" else total(terms)


@operation("mse_loss")
def mse_loss(input: Traced, target: Traced, *, reduction: str = "mean") -> Traced:
    return _reduced(square(input - target), reduction)


@operation("l1_loss")
def l1_loss(input: Traced, target: Traced, *, reduction: str = "mean") -> Traced:
    return _reduced(absolute(input - target), reduction)


def _huber(error: Traced, delta: Operand) -> Traced:
    size = absolute(error)
    return where(size < delta, 0.5 * square(error), delta * (size - 0.5 * delta))


@operation("huber_loss")
def huber_loss(
    input: Traced, target: Traced, reduction: str = "mean", delta: Operand = 1.0
) -> Traced:
    return _reduced(_huber(input - target, delta), reduction)


@operation("smooth_l1_loss")
def smooth_l1_loss(
    input: Traced, target: Traced, *, reduction: str = "mean", beta: float = 1.0
) -> Traced:
    error = input - target
    return _reduced(_huber(error, beta) / beta if beta else absolute(error), reduction)


@operation("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    input: Traced,
    target: Traced,
    weight: Traced | None = None,
    *,
    pos_weight: Traced | None = None,
    reduction: str = "mean",
) -> Traced:
    positive = target if pos_weight is None else target * pos_weight
    terms = positive * softplus(-input) + (1 - target) * softplus(input)
    return _reduced(terms if weight is None else terms * weight, reduction)


@operation("kl_div")
def kl_div(
    input: Traced, target: Traced, *, reduction: str = "mean", log_target: bool = False
) -> Traced:
    if log_target:
        terms = exp(target) * (target - input)
    else:
        terms = target * (log(where(equal(target, 0), 1, target)) - input)
    if reduction != "batchmean":
        return _reduced(terms, reduction)
    given = [
        code_of(x) for x in (input, target) if same(x.dims, input.dims) and not code_of(x).args
    ]
    if not given:
        raise NoMatch("it depends on the shape or the dtype of an intermediate result")
    return total(terms) / Host(1, Expr("{0}.shape[0]", (given[0],), hint="batch_size"))
