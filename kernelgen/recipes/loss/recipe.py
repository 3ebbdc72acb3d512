"""The head and the loss of a language model, fused in training."""

from collections.abc import Iterator

from ...core.card import Use
from ...core.errors import Refused, UsageError
from ...plan.facts import Facts
from ...plan.own_code import is_models_own, why_unknown
from ...plan.probing import NoMatch
from ...plan.spec import KernelSpec, Recipe, Request
from ...plan.stock_code import require_importable
from .match import find_backbone, match_loss

LIMITS = (
    "In `train()` with labels, the output's `logits` are computed only if they are read, which "
    "takes their full memory. Asking for the loss's gradient at them, or reading those of a "
    "compiled model, is an error. `model.fused_loss.enabled = False` goes back to the stock loss.",
    "The loss is right but saves no memory, with one warning, when the head is wrapped (by LoRA "
    "or `modules_to_save`), quantised, offloaded, hooked or sharded on its own, and when the model "
    "has a `loss_function` that you set.",
    "A trainer that computes the loss itself bypasses the fused one: `Trainer` with label "
    "smoothing or `compute_loss_func`, and all of TRL's, which have a chunked loss of their own.",
)


def plan(recipe: Recipe, facts: Facts, request: Request) -> Iterator[KernelSpec]:
    if request.replaces or request.stateless:
        raise UsageError(
            f"The {recipe.name} recipe finds the model's head itself, and needs a Layout.",
            "Leave out --replaces and --stateless.",
        )
    try:
        found = match_loss(facts.twin)
        backbone = find_backbone(facts.skeleton.model)
        if not is_models_own(backbone):
            require_importable(backbone)
        if unknown := why_unknown(facts, facts.source.model_class):
            raise NoMatch(unknown)
    except NoMatch as reason:
        raise Refused(
            f"The {recipe.name} recipe doesn't apply to {facts.model_type}: {reason}.",
            f"See what does: {facts.scan_command}",
        ) from reason
    vocabulary, hidden = facts.skeleton.model.get_output_embeddings().weight.shape
    steps = f" (with {' and '.join(found.steps)})" if found.steps else ""
    yield KernelSpec(
        recipe,
        Use(f"^{backbone.__name__}$", request.name or "FusedLoss"),
        name=recipe.name,
        summary=f"fuses the head{steps} and the cross-entropy, so that a training step holds the "
        "logits of only a chunk of tokens.",
        context={
            "stock": backbone.__name__,
            "home": backbone.__module__,
            "is_own": is_models_own(backbone),
            "found": found,
            "hidden": hidden,
            "vocabulary": vocabulary,
        },
        limits=LIMITS,
    )


def launches_saved(facts: Facts, spec: KernelSpec, paths: list[str]) -> int:
    return 0  # decoding has no loss


def covers(facts: Facts, spec: KernelSpec) -> list[str]:
    head = facts.skeleton.model.get_output_embeddings()
    return [path for path, module in facts.modules.items() if module is head]
